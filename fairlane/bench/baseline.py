"""A baseline file: one run's figures and the probes' readings, round by round, and what was measured on what."""

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import click
import msgspec

from fairlane.bench.probes import PROBES, Reading
from fairlane.bench.report import Result
from fairlane.bench.workloads import Workload

FORMAT = "fairlane-bench-baseline"
VERSION = 1
MIN_ROUNDS = 5
MAX_ROUNDS = 1000

THROUGHPUT = "throughput"
TTFT = "ttft_ms"
TPOT = "tpot_ms"

_LEAST = 1e-12  # figures are compared as logarithms
_MAX_BYTES = 16 << 20
_HARDWARE = ("processor", "vector_units", "cores", "memory_gib", "system")
_SETTINGS_OF_ONE_START = ("port", "data_dir", "files_dir")
_Series = Annotated[
    list[Annotated[float, msgspec.Meta(ge=_LEAST, le=1e12)]], msgspec.Meta(min_length=MIN_ROUNDS, max_length=MAX_ROUNDS)
]


class Rounds(msgspec.Struct, forbid_unknown_fields=True):
    """One workload's results. Each series has a value for each round."""

    definition: dict[str, str]
    figures: Annotated[dict[str, _Series], msgspec.Meta(min_length=1)]
    probes: dict[str, _Series]  # the mean of the readings before and after the round. Empty for a remote server

    def __post_init__(self) -> None:
        if len({len(series) for series in (*self.figures.values(), *self.probes.values())}) > 1:
            raise ValueError("its series have different numbers of rounds")
        if not self.figures.keys() <= {THROUGHPUT, TTFT, TPOT} or set(self.probes) not in (set(), set(PROBES)):
            raise ValueError("a figure or a probe is missing or unknown")


class Run(msgspec.Struct, forbid_unknown_fields=True):
    """Descriptions are text, so that a tool that reformats the file cannot respell them."""

    date: str
    machine: dict[str, str]  # this one's hardware, or only `address` for a remote server
    probe_software: dict[str, str]
    server: dict[str, str]  # its version, model and settings. Not its command or URL, which may hold a password
    workloads: Annotated[dict[str, Rounds], msgspec.Meta(min_length=1)]


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: str
    version: int
    checksum: str
    run: Run


def define(load: Workload, *, chat: bool, other_model: str | None) -> dict[str, str]:
    """All that two runs of a workload must share. Defaults are left out, so a new field changes no old definition."""
    given = {
        field.name: value
        for field in dataclasses.fields(load)
        if (value := getattr(load, field.name)) != field.default and field.name not in ("name", "replay")
    }
    others = {"trace": load.replay and load.replay.digest(load.requests), "chat": chat, "other_model": other_model}
    return _as_text(given | {name: value for name, value in others.items() if value})


def rounds_of(load: Workload, definition: dict[str, str], result: Result, readings: Sequence[Reading]) -> Rounds:
    """An open loop's throughput is only the rate at which it sends, so its figures are median latencies."""
    if load.is_open_loop:
        figures = {name: [getattr(each, name).get("p50", 0) for each in result.rounds] for name in (TTFT, TPOT)}
    else:
        figures = {THROUGHPUT: result.rates(load)}
    measured = {name: list(map(_rounded, series)) for name, series in figures.items() if all(series)}
    if not measured:
        raise click.ClickException(f"a round of {load.name} produced nothing, so it cannot be saved or compared")
    probes = {
        name: [_rounded(math.sqrt(before[name] * after[name])) for before, after in itertools.pairwise(readings)]
        for name in (PROBES if readings else ())
    }
    return Rounds(definition, measured, probes)


def describe_run(
    machine: Mapping[str, Any], remote_address: str | None, facts: Mapping[str, Any], workloads: dict[str, Rounds]
) -> Run:
    hardware = {name: machine[name] for name in _HARDWARE} | {"memory_gib": round(machine["memory_gib"])}
    software = {name: machine["versions"].get(name) for name in ("python", "numpy")}
    settings = {name: value for name, value in facts.get("settings", {}).items() if name not in _SETTINGS_OF_ONE_START}
    return Run(
        date=machine["date"],
        machine={"address": remote_address} if remote_address else _as_text(hardware),
        probe_software={} if remote_address else _as_text(software),
        server=_as_text(settings | {"model": facts["model"], "version": facts.get("version")}),
        workloads=workloads,
    )


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{name} was {old.get(name, 'not set')} and is {new.get(name, 'not set')}"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]


def require_same_workloads(saved: Run, definitions: Mapping[str, Mapping[str, str]]) -> None:
    for name, definition in definitions.items():
        if name not in saved.workloads:
            raise _refusal(f"it has no workload {name!r}, only {', '.join(map(repr, saved.workloads))}")
        if changed := differences(saved.workloads[name].definition, definition):
            raise _refusal(f"it was saved with another {name} workload: {'; '.join(changed)}. Give the same flags")


def encode(run: Run) -> bytes:
    return msgspec.json.format(msgspec.json.encode(_File(FORMAT, VERSION, _checksum(run), run))) + b"\n"


def read(path: Path) -> Run:
    again = "Make a new one with --save"
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES)
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        raise _refusal(f"{path} is not JSON, or is cut short, at line {error.lineno}. {again}") from None
    except (ValueError, RecursionError):
        raise _refusal(f"{path} is not a JSON file. {again}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _refusal(f"{path} was not written by --save. A --json report is not a baseline")
    if isinstance(version := document.get("version"), int) and version != VERSION:
        raise _refusal(f"{path} has format version {version}, and this Fairlane reads version {VERSION}. {again}")
    try:
        saved = msgspec.convert(document, _File)
        is_intact = saved.checksum == _checksum(saved.run)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise _refusal(f"{path} is damaged or has been edited ({error}). {again}") from None
    if not is_intact:
        raise _refusal(f"{path} has been edited since it was saved, as its checksum does not match. {again}")
    return saved.run


def _checksum(run: Run) -> str:
    return hashlib.sha256(msgspec.json.encode(run, order="sorted")).hexdigest()[:16]


def _refusal(cause: str) -> click.BadParameter:
    return click.BadParameter(cause, param_hint="--baseline")


def _rounded(value: float) -> float:
    return float(f"{max(value, _LEAST):.5g}")


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in values.items()
        if value is not None
    }
