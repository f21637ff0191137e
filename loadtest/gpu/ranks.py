"""Compares two ranks' logprobs with one's, under each kind of parallelism: `python -m loadtest.gpu.ranks`.

The model has one KV head, which tensor parallelism must replicate. Its KV pool is too small for the prompts, so they
come back from host memory when they are sent again. They are sent together, so a pipeline has micro-batches in flight.
Each server checks its own CUDA graphs as it starts.
"""

import asyncio
import random
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import click
import numpy as np
import uvloop

from fairlane.bench.targets import Target, open_target, prepare, read_status
from loadtest.gpu.model import LLAMA_8B, write_model, write_weights

_CONFIG = LLAMA_8B | {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
_CONFIG |= {"num_attention_heads": 8, "num_key_value_heads": 1}
_PROMPTS = 8
_PROMPT_TOKENS = 200
_REPLY_TOKENS = 8
_POOL_TOKENS = 512  # if a rank has every layer
_TOLERANCE = 0.15  # 16-bit sums round differently on two ranks. A wrong head or page moves a logprob by about 1


class Answers(NamedTuple):
    """The logprobs of every reply's tokens."""

    first: list[float]
    again: list[float]
    restored_tokens: int


def check_ranks(config: Mapping[str, Any], flags: Sequence[str]) -> None:
    """Prints each figure when it has it, and raises with the faults at the end."""
    token_bytes = 4 * config["num_hidden_layers"] * config["hidden_size"] // config["num_attention_heads"]
    flags = [*flags, "--kv-cache-memory", f"{_POOL_TOKENS * token_bytes >> 10}KiB", "--kv-host-memory", "256MiB"]
    flags += ["--max-model-len", "256", "--max-num-seqs", "4", "--max-num-batched-tokens", "128", "--max-loras", "0"]
    found = []
    with tempfile.TemporaryDirectory(prefix="fairlane-gpu-check-") as name:
        write_model(Path(name), config)
        write_weights(Path(name), config)
        one = _ask_server(name, flags)
        for split in ("tensor", "pipeline"):
            two = _ask_server(name, [*flags, f"--{split}-parallel-size", "2"])
            click.echo(
                f"{split}: a logprob is off by {_error(two.first, one.first):.4f} at most; {two.restored_tokens} "
                f"tokens came back from host memory, and then by {_error(two.again, one.first):.4f}"
            )
            found += [f"{split}: {fault}" for fault in faults(two, one)]
    if found:
        raise click.ClickException("\n".join(found))


def faults(two: Answers, one: Answers) -> Iterator[str]:
    if not _error(two.first, one.first) <= _TOLERANCE:
        yield "its logprobs are not one rank's"
    if not _error(two.again, one.first) <= _TOLERANCE:
        yield "its logprobs are not one rank's after KV offload"
    if not two.restored_tokens:
        yield "no page came back from host memory"


def _error(ours: list[float], expected: list[float]) -> float:
    return float(np.abs(np.subtract(ours, expected)).max())


def _ask_server(model: str, flags: Sequence[str]) -> Answers:
    command = [sys.executable, "-m", "fairlane", "serve", model, "--port", "{port}", "--request-log", "false", *flags]
    with open_target("the server", shlex.join(command), key=None) as target:
        try:
            return uvloop.run(_ask_twice(target))
        except aiohttp.ClientError as error:
            raise click.ClickException(f"{error}. The server's last output:\n{target.last_output()}") from error


async def _ask_twice(target: Target) -> Answers:
    async with aiohttp.ClientSession() as session:
        model = (await prepare(session, target, model=None))["model"]

        async def ask(seed: int) -> list[float]:
            *prompt, reply_token = random.Random(seed).choices(range(256), k=_PROMPT_TOKENS + 1)
            body = {"model": model, "prompt": prompt, "max_tokens": _REPLY_TOKENS, "logprobs": 1, "temperature": 0}
            body["logit_bias"] = {reply_token: 100}  # so that a near tie cannot change the text
            async with session.post(f"{target.url}/completions", json=body, headers=target.headers) as reply:
                reply.raise_for_status()
                logprobs: list[float] = (await reply.json())["choices"][0]["logprobs"]["token_logprobs"]
                return logprobs

        async def ask_all() -> list[float]:
            return [logprob for own in await asyncio.gather(*map(ask, range(_PROMPTS))) for logprob in own]

        first = await ask_all()
        again = await ask_all()
        return Answers(first, again, (await read_status(session, target))["load"]["restored_tokens"])


@click.command()
def main() -> None:
    check_ranks(_CONFIG, ["--device", "cuda"])


if __name__ == "__main__":
    main()
