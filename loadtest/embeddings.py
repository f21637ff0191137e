"""`python -m loadtest.embeddings NAME=TARGET...`: embeddings a second, on texts of mixed lengths."""

import asyncio
import base64
import random
import signal
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import click
import numpy as np
import uvloop
from numpy.typing import NDArray

from fairlane.bench.report import describe_machine
from fairlane.bench.targets import Target, open_target, prepare
from fairlane.bench.words import some_words

MAX_WORDS = 250

_LOG_WORDS = 3.8, 0.9  # the mean and deviation of a length's logarithm, for a median of 45 words
_WARM_UP_TEXTS = 32

Vectors = NDArray[np.float32]
Embedder = Callable[[Sequence[str]], Awaitable[Vectors]]


class Load(NamedTuple):
    texts: int  # in a round
    per_request: int
    clients: int
    rounds: int


def mixed_texts(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    return [some_words(rng, min(MAX_WORDS, 1 + int(rng.lognormvariate(*_LOG_WORDS)))) for _ in range(count)]


async def _over_http(
    session: aiohttp.ClientSession, target: Target, model: str, load: Load, texts: Sequence[str]
) -> Vectors:
    clients = asyncio.Semaphore(load.clients)

    async def ask(inputs: Sequence[str]) -> list[Any]:
        body = {"model": model, "input": inputs, "encoding_format": "base64"}
        async with clients, session.post(f"{target.url}/embeddings", json=body, headers=target.headers) as reply:
            if not reply.ok:
                raise click.ClickException(f"{target.name} answered {reply.status}: {(await reply.text())[:300]}")
            data = sorted((await reply.json())["data"], key=lambda each: each["index"])
        return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]

    firsts = range(0, len(texts), load.per_request)
    return np.concatenate(await asyncio.gather(*(ask(texts[first : first + load.per_request]) for first in firsts)))


def _in_process(name: str, batch_sizes: Sequence[int]) -> dict[str, Embedder]:
    """It gets a round's texts in one call, so it can sort them by length, and pays nothing for HTTP."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name)

    async def encode(batch_size: int, texts: Sequence[str]) -> Vectors:
        return np.asarray(model.encode(list(texts), batch_size=batch_size), np.float32)

    return {f"sentence-transformers, batches of {size}": partial(encode, size) for size in batch_sizes}


def _least_cosine(first: Vectors, second: Vectors) -> float:
    return float(((first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)).min())


async def _measure(embedders: dict[str, Embedder], load: Load) -> str:
    """Each round has new texts, the same for all, and begins with another embedder."""
    names = list(embedders)
    rates: dict[str, list[float]] = {name: [] for name in names}
    cosines = dict.fromkeys(names, 1.0)
    for embed in embedders.values():
        await embed(mixed_texts(0, min(load.texts, _WARM_UP_TEXTS)))
    for number in range(load.rounds):
        texts, vectors = mixed_texts(1 + number, load.texts), {}
        for name in names[number % len(names) :] + names[: number % len(names)]:
            began_s = time.perf_counter()
            vectors[name] = await embedders[name](texts)
            rates[name].append(len(texts) / (time.perf_counter() - began_s))
        cosines = {name: min(cosines[name], _least_cosine(vectors[name], vectors[names[0]])) for name in names}
    medians = {name: statistics.median(own) for name, own in rates.items()}
    lines = [f"| Target | Embeddings/s | Rounds | Least cosine with {names[0]} |", "|---|---|---|---|"]
    for name in names:
        rounds = ", ".join(f"{rate:.1f}" for rate in rates[name])
        lines.append(f"| {name} | {medians[name]:.1f} | {rounds} | {cosines[name]:.6f} |")
    if fastest := max(names[1:], key=medians.__getitem__, default=None):
        lines += ["", f"{names[0]} is {medians[names[0]] / medians[fastest]:.2f} times the fastest other, {fastest}."]
    return "\n".join(lines)


async def _run(targets: Sequence[Target], model: str | None, libraries: dict[str, Embedder], load: Load) -> str:
    connector = aiohttp.TCPConnector(force_close=True)  # a server would close a connection during another's round
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(1800)) as session:
        embedders: dict[str, Embedder] = {}
        for target in targets:
            served = (await prepare(session, target, model, tenants=1))["model"]
            embedders[target.name] = partial(_over_http, session, target, served, load)
        return await _measure(embedders | libraries, load)


@click.command(context_settings={"show_default": True})
@click.argument("targets", nargs=-1, required=True, metavar="NAME=TARGET...")
@click.option("--key", help="An API key, for servers that are already running.")
@click.option("--model", help="The model to ask for. Default: the first that each server lists.")
@click.option("--sentence-transformers", "library_model", metavar="MODEL", help="Also run this model in that library.")
@click.option(
    "--batch-size",
    "batch_sizes",
    type=click.IntRange(min=1),
    multiple=True,
    default=[8, 16, 32],
    help="Texts in one of sentence-transformers' batches. Repeat it to try several.",
)
@click.option("--texts", type=click.IntRange(min=1), default=512, help="Texts in each round.")
@click.option("--per-request", type=click.IntRange(min=1), default=32, help="Texts in each request.")
@click.option("--clients", type=click.IntRange(min=1), default=4, help="Requests in progress at once.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Rounds, whose median is reported.")
def main(
    targets: Sequence[str],
    key: str | None,
    model: str | None,
    library_model: str | None,
    batch_sizes: Sequence[int],
    **sizes: int,
) -> None:
    """Measure embeddings a second, and compare the first target with the fastest other.

    A TARGET is a server's URL, or a command that starts one, with {port} where its port goes.
    """
    sources = dict(target.partition("=")[::2] for target in targets)
    if len(sources) < len(targets) or not all(sources.values()):
        raise click.UsageError("give each target as NAME=TARGET, with a name of its own")
    load = Load(**sizes)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops the servers started here
    with ExitStack() as running:
        opened = [running.enter_context(open_target(name, source, key)) for name, source in sources.items()]
        libraries = _in_process(library_model, batch_sizes) if library_model else {}
        table = uvloop.run(_run(opened, model, libraries, load))
    machine = describe_machine()
    words = statistics.mean(text.count(" ") for text in mixed_texts(1, load.texts))
    click.echo(f"{machine['processor']} ({', '.join(machine['vector_units'])}), {machine['cores']} cores")
    click.echo(f"{load.texts} texts of 1 to {MAX_WORDS} words, {words:.0f} on average", nl=False)
    click.echo(f"; {load.clients} clients, with {load.per_request} texts in a request\n\n{table}")


if __name__ == "__main__":
    main(prog_name="python -m loadtest.embeddings")
