"""The options that `fairlane bench` and `fairlane soak` share: floods, a trace to replay, and files to write."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from fairlane.bench.floods.kinds import FLOODS
from fairlane.bench.traces import Replay, read_trace
from fairlane.cli import values

POSITIVE = values.positive("NUMBER", 1e9)
REPORT = click.Path(dir_okay=False, writable=True, path_type=Path)

_TRACE_OPTIONS = (
    click.option(
        "--trace",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Replay this Azure (CSV) or Mooncake (JSON lines) request trace.",
    ),
    click.option("--speed", type=POSITIVE, default=1.0, help="Replay the trace this many times as fast."),
    click.option(
        "--size-scale", type=POSITIVE, default=1.0, help="Multiply the trace's prompt and reply lengths by this."
    ),
    click.option(
        "--context-tokens",
        type=values.whole("N", 2, 10**9),
        default=8000,
        help="Truncate the trace's requests to this many tokens.",
    ),
)


def flood_option(use: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--flood",
        "floods",
        type=click.Choice(list(FLOODS)),
        multiple=True,
        default=list(FLOODS),
        show_default="all",
        help=f"A kind of flood {use}; repeat the flag for several.",
    )


def trace_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_TRACE_OPTIONS):
        command = option(command)
    return command


def pop_replay(options: dict[str, Any]) -> Replay | None:
    """Takes the values of `trace_options` out of `options`."""
    trace = options.pop("trace")
    scaling = {name: options.pop(name) for name in ("speed", "size_scale", "context_tokens")}
    if not trace and (scaling["speed"], scaling["size_scale"]) != (1, 1):
        raise click.UsageError("--speed and --size-scale need --trace")
    return Replay(trace.name, read_trace(trace), **scaling) if trace else None


def check_outputs(outputs: Mapping[str, Path | None], *, inputs: Mapping[str, Path | None]) -> None:
    """Before a long run, and not after it. Both are by flag."""
    taken = {file.resolve(): flag for flag, file in inputs.items() if file}
    for flag, file in outputs.items():
        if not file:
            continue
        if not file.parent.is_dir():
            raise click.BadParameter(f"{file.parent} is not a folder", param_hint=flag)
        if not file.exists() and not os.access(file.parent, os.W_OK):
            raise click.BadParameter(f"the folder {file.parent} is not writable", param_hint=flag)
        if (other := taken.setdefault(file.resolve(), flag)) != flag:
            raise click.BadParameter(f"it would overwrite {file}, which {other} names too", param_hint=flag)


def write_output(file: Path, data: bytes) -> None:
    try:
        file.write_bytes(data)
    except OSError as error:
        raise click.ClickException(f"cannot write {file}: {error.strerror}") from error
