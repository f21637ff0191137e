"""Runs commands one after another within a time budget. Each is a process, so it frees the GPU when it ends."""

import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import click
import psutil

from loadtest.gpu.packages import ROOT, describe_missing

PASSED = "passed"

_EXIT_WAIT_S = 10


@dataclass(frozen=True)
class Phase:
    name: str
    command: Sequence[str]
    packages: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    gpus: int = 1  # that it needs


def run_phases(phases: Sequence[Phase], budget_s: float) -> dict[str, str]:
    """Each phase's outcome, by name. A phase that fails does not stop the next."""
    deadline_s = time.monotonic() + budget_s
    outcomes = {}
    for phase in phases:
        began_s = time.monotonic()
        click.echo(f"\n== {phase.name}, with {max(0, deadline_s - began_s):.0f} s left")
        outcomes[phase.name] = _run(phase, deadline_s - began_s)
        click.echo(f"== {phase.name}: {outcomes[phase.name]} ({time.monotonic() - began_s:.0f} s)")
    return outcomes


def _run(phase: Phase, left_s: float) -> str:
    if missing := describe_missing(phase.packages):
        return f"not run: {missing}"
    if left_s <= 0:
        return "not run: no time was left"
    # An operator's own settings, such as a Redis that holds real tenants, must not reach the check's servers.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FAIRLANE_")}
    environment = {**inherited, "PYTHONUNBUFFERED": "1", **phase.variables}
    with subprocess.Popen(phase.command, cwd=ROOT, env=environment) as process:
        try:
            status = process.wait(left_s)
        except subprocess.TimeoutExpired:
            return "not finished: the time ran out"
        finally:
            if process.poll() is None:
                _kill_tree(psutil.Process(process.pid))
    return f"failed with status {status}" if status else PASSED


def _kill_tree(root: psutil.Process) -> None:
    tree = [root, *root.children(recursive=True)]
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(tree, _EXIT_WAIT_S)
