"""The command, and its phases."""

import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import click
import torch

from fairlane.engine.machine import usable_cores
from fairlane.engine.startup.auto_settings import why_no_gpu
from loadtest.gpu import packages
from loadtest.gpu.phases import PASSED, Phase, run_phases
from loadtest.gpu.setups import SETUPS, SPLIT_SETUPS

_SECONDS_PER_GPU = 570
_MAX_WORKERS = 12  # each takes about 1 GiB of the GPU


def pytest_phase(folder: Path) -> Phase:
    """On many cores if pytest-xdist is there, as compiling is most of the tests' time."""
    # The shared fixtures would import the whole server, and these tests need only the engine. The machine's libraries
    # are not the pinned ones, so their warnings are not errors.
    command = [sys.executable, "-m", "pytest", "--quiet", "--noconftest", "-Wdefault", "--tb=short", str(folder)]
    command += ["-m", "not slow and not compiles"]  # what is long under the interpreter is not on a GPU
    if find_spec("xdist"):
        command += ["--numprocesses", str(min(usable_cores(), _MAX_WORKERS)), "--dist", "worksteal"]
    return Phase("tests", command, packages.TESTS, {"OMP_NUM_THREADS": "1"})


# The tests are the last for one GPU, as their time depends most on the machine's cores.
PHASES = [
    Phase("kernels", [sys.executable, "-m", "loadtest.gpu.figures"]),
    *(Phase(name, [sys.executable, "-m", "loadtest.gpu.serving", name], packages.SERVER) for name in SETUPS),
    pytest_phase(packages.ROOT / "tests" / "engine" / "backends" / "triton"),
    Phase("ranks", [sys.executable, "-m", "loadtest.gpu.ranks"], packages.SERVER, gpus=2),
    *(
        Phase(name, [sys.executable, "-m", "loadtest.gpu.serving", name], packages.SERVER, gpus=2)
        for name in SPLIT_SETUPS
    ),
]


@click.command(context_settings={"show_default": True})
@click.option(
    "--phase",
    "names",
    type=click.Choice([phase.name for phase in PHASES]),
    multiple=True,
    help="Run only this phase; repeat it for several. Default: all.",
)
@click.option(
    "--seconds",
    type=click.IntRange(min=1),
    help=f"Seconds after which the remaining phases are given up. Default: {_SECONDS_PER_GPU} for each GPU used.",
)
def main(names: Sequence[str], seconds: int | None) -> None:
    """Measure and test Fairlane on this machine's GPUs. The exit status is 1 if a phase did not pass."""
    if obstacle := why_no_gpu():
        raise click.ClickException(f"this needs a GPU, and {obstacle}; `make test` interprets the kernels")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a running phase is ended too
    click.echo(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, Triton {version('triton')}")
    chosen = [phase for phase in PHASES if not names or phase.name in names]
    gpus = max(1, torch.cuda.device_count())
    skipped = {
        phase.name: f"skipped: it needs {phase.gpus} GPUs, and found {gpus}" for phase in chosen if phase.gpus > gpus
    }
    runnable = [phase for phase in chosen if phase.name not in skipped]
    outcomes = run_phases(runnable, seconds or _SECONDS_PER_GPU * max((phase.gpus for phase in runnable), default=1))
    click.echo("".join(f"\n{name}: {outcome}" for name, outcome in (outcomes | skipped).items()))
    if names:  # one that was asked for by name has to run
        outcomes |= skipped
    if unproven := [name for name, outcome in outcomes.items() if outcome != PASSED]:
        again = " ".join(f"--phase {name}" for name in unproven)
        raise click.ClickException(f'not every phase passed; to repeat those: make gpu-check ARGS="{again}"')
