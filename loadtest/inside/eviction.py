"""The real page pool's hit rate on a trace, under each eviction policy."""

from pathlib import Path

import click
import msgspec

from fairlane.engine.eviction import Credit, no_credit, rebuild_credit
from fairlane.engine.pages import Owner, PagePool
from fairlane.errors import StartupError
from fairlane.files import read_text

_BLOCK_TOKENS = 512  # that each of the trace's hashes stands for
_ATTENTION_TOKENS = 26_624  # an 8B Llama's


class _Call(msgspec.Struct):
    input_length: int
    hash_ids: list[int]


def _read_prompts(trace: Path) -> list[list[bytes]]:
    """The names of each prompt's whole blocks."""
    prompts = []
    try:
        for number, line in enumerate(read_text(trace).splitlines(), 1):  # noqa: B007
            if line.strip():
                call = msgspec.json.decode(line, type=_Call)
                prompts.append([b"%d" % block for block in call.hash_ids[: call.input_length // _BLOCK_TOKENS]])
    except StartupError as error:
        raise click.ClickException(str(error)) from error
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{trace}, line {number}: {error}") from error
    if not any(prompts):
        raise click.ClickException(f"{trace} has no prompt of {_BLOCK_TOKENS} tokens")
    return prompts


def _work(blocks: int) -> float:
    return blocks * (1 + blocks * _BLOCK_TOKENS / 2 / _ATTENTION_TOKENS)


def replay(prompts: list[list[bytes]], pool_blocks: int, credit: Credit) -> tuple[float, float]:
    """The shares of the prompts' tokens, and of their arithmetic, that the cache saves."""
    pool, owner, hits, sizes = PagePool(pool_blocks, _BLOCK_TOKENS, credit), Owner(), [], []
    for prompt in prompts:
        found = pool.find_prefix(names := prompt[:pool_blocks])
        pages = pool.acquire(owner, found, len(names) - len(found)) or []
        for page, name in zip(pages, names, strict=True):
            pool.publish(page, name)
        pool.release(pages, len(found) * _BLOCK_TOKENS)
        hits.append(len(found))
        sizes.append(len(prompt))
    return sum(hits) / sum(sizes), sum(map(_work, hits)) / sum(map(_work, sizes))


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--million-tokens", "sizes", type=click.FloatRange(min=0.001), multiple=True, default=[0.5, 1, 2, 4, 8, 16]
)
def eviction(trace: Path, sizes: list[float]) -> None:
    """TRACE is a Mooncake trace. Its requests run one after another, for one tenant, on pools of several sizes."""
    prompts, weighed = _read_prompts(trace), rebuild_credit(_ATTENTION_TOKENS)
    policies: dict[str, Credit] = {
        "LRU": no_credit,
        "cost alone": lambda tokens, _: weighed(tokens, tokens),
        "cost and reuse (in use)": weighed,
    }
    for name, credit in policies.items():
        results = [replay(prompts, int(size * 1e6) // _BLOCK_TOKENS, credit) for size in sizes]
        shown = (f"{size:g}M {tokens:.1%} ({work:.1%})" for size, (tokens, work) in zip(sizes, results, strict=True))
        click.echo(f"{name}, hits (and work saved): {', '.join(shown)}")
