"""`python -m loadtest.accuracy TARGET`."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import aiohttp
import click
import msgspec
import uvloop

from fairlane.bench.targets import Target, open_target, prepare
from loadtest.accuracy import calls, extraction
from loadtest.accuracy.trial import Pair, Question, ask_all

_TEMPERATURES = {"greedy": 0.0, "sampled": 0.8}
_HEAD = (
    "| Task | Questions | Right with the grammar | Right as free text | Only with it | Only without | Tokens a reply |"
)


def _tasks(model: str, bfcl: Path | None, bookings: int) -> Iterator[tuple[str, list[Question]]]:
    if bfcl:
        yield "Tool calls, greedy", list(calls.questions(bfcl, model))
    for shown, name in itertools.product((True, False), _TEMPERATURES) if bookings else ():
        questions = extraction.questions(bookings, shown=shown, temperature=_TEMPERATURES[name])
        yield f"Extraction, schema {'shown' if shown else 'not shown'}, {name}", list(questions)


def _row(task: str, pairs: Sequence[Pair]) -> str:
    constrained = {pair.name for pair in pairs if pair.constrained.is_right}
    free = {pair.name for pair in pairs if pair.free.is_right}
    counts = map(len, (pairs, constrained, free, constrained - free, free - constrained))
    tokens = (
        statistics.mean(p.constrained.output_tokens for p in pairs),
        statistics.mean(p.free.output_tokens for p in pairs),
    )
    return f"| {task} | {' | '.join(map(str, counts))} | {tokens[0]:.0f}; {tokens[1]:.0f} |"


async def _run(target: Target, bfcl: Path | None, bookings: int, replies: TextIO | None) -> None:
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(1800)) as session:
        model = (await prepare(session, target, model=None))["model"]
        click.echo(f"{_HEAD}\n{'|---' * 7}|")
        for task, questions in _tasks(model, bfcl, bookings):
            click.echo(_row(task, pairs := await ask_all(session, target, model, questions)))
            for pair in pairs if replies else ():
                click.echo(msgspec.json.encode({"task": task, **msgspec.to_builtins(pair)}).decode(), replies)


@click.command(context_settings={"show_default": True})
@click.argument("target")
@click.option("--key", help="A tenant's API key, for a server that is already running.")
@click.option(
    "--bfcl",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Function-calling cases, as JSON lines of {id, messages, tool, allowed}.",
)
@click.option("--bookings", type=click.IntRange(min=0), default=50, help="Questions in each extraction task.")
@click.option(
    "--replies", type=click.File("w", "utf-8"), help="Write every pair of replies to this file, as JSON lines."
)
def main(target: str, key: str | None, bfcl: Path | None, bookings: int, replies: TextIO | None) -> None:
    """Count right answers with a grammar and without one.

    TARGET is a Fairlane server's URL, or a command that starts one, with {port} where its port goes.
    """
    with open_target("the server", target, key) as opened:
        uvloop.run(_run(opened, bfcl, bookings, replies))


if __name__ == "__main__":
    main(prog_name="python -m loadtest.accuracy")
