"""Time to first token of a long conversation: recomputed, and restored from each level of KV offload."""

import os
import random
import statistics
import tempfile
from pathlib import Path

import click

from fairlane.engine_api import SamplingParams
from loadtest.inside.engine import engine, model_argument, random_prompt, run

_NEW_TOKENS = 24  # the next turn


def _drop_from_os_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("kv/*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@click.command(context_settings={"show_default": True})
@model_argument
@click.option("--tokens", type=click.IntRange(min=64), default=4000, help="The conversation's length in tokens.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Times that the conversation is restored.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    help="A folder on the disk to measure. Default: a temporary one.",
)
def resume(model: str, tokens: int, rounds: int, folder: str | None) -> None:
    """Time a conversation's restore from host memory and from disk, after another conversation has evicted it."""
    rng = random.Random(0)
    one = SamplingParams(max_tokens=1, temperature=0)
    with engine(model, max_model_len=64) as parts:
        pool_bytes = parts.runner.model.cache.layout.page_bytes * (
            (tokens + _NEW_TOKENS) // parts.settings.block_size + 2
        )
    for offload in ("kv_host_memory", "kv_disk_space"):
        with (
            tempfile.TemporaryDirectory(dir=folder) as data_dir,
            engine(model, kv_cache_memory=pool_bytes, data_dir=data_dir, **{offload: 4 * pool_bytes}) as parts,
        ):
            conversations = [random_prompt(parts, tokens + _NEW_TOKENS, rng) for _ in range(2)]
            computed_s = [run(parts, [prompt], one)[0] for prompt in conversations]
            resumed_s = []
            cached = []
            for turn in range(rounds):
                _drop_from_os_cache(Path(data_dir))
                seconds, deltas = run(
                    parts, [conversations[turn % 2][:tokens] + random_prompt(parts, _NEW_TOKENS, rng)], one
                )
                resumed_s.append(seconds)
                cached += [delta.finish.usage.cached_tokens for delta in deltas if delta.finish]
        again = min(computed_s)
        back = statistics.median(resumed_s)
        click.echo(
            f"{offload}: {back:.2f} s with {min(cached)} tokens restored, against {again:.2f} s: {again / back:.1f}x"
        )
