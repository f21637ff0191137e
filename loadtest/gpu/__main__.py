"""`python -m loadtest.gpu`."""

import os
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import click
import torch

from fairlane.engine.device.seam import CudaDevice
from fairlane.engine.machine import usable_cores
from fairlane.engine.placement import gpu_obstacle
from loadtest.gpu.figures import Scale, figures

_ROOT = Path(__file__).parents[2]
_MOST_WORKERS = 12  # each takes about 1 GiB of the GPU


def run_tests(folder: Path) -> bool:
    """On many cores if pytest-xdist is there, as compiling is most of their time."""
    # The shared fixtures would import the whole server, and these tests need only the engine. The machine's libraries
    # are not the pinned ones, so their warnings are not errors.
    command = [sys.executable, "-m", "pytest", "--quiet", "--noconftest", "-Wdefault", "--tb=short", str(folder)]
    if find_spec("xdist"):
        command += ["--numprocesses", str(min(usable_cores(), _MOST_WORKERS)), "--dist", "worksteal"]
    return subprocess.run(command, cwd=_ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode == 0


@click.command()
@click.option("--tests/--no-tests", default=True, help="Run the kernel and engine tests first.")
def main(tests: bool) -> None:
    """Test the Triton backend on this machine's GPU, and measure it on the shape of an 8B Llama."""
    if obstacle := gpu_obstacle():
        raise click.ClickException(f"this needs a GPU, and {obstacle}; `make test` interprets the kernels")
    began_s = time.monotonic()
    click.echo(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, Triton {version('triton')}")
    if tests and not run_tests(_ROOT / "tests" / "gpu"):
        raise click.ClickException("tests failed, so speed was not measured")
    for line in figures(CudaDevice(), Scale()):
        click.echo(line)
    click.echo(f"done in {time.monotonic() - began_s:.0f} s")


if __name__ == "__main__":
    main(prog_name="python -m loadtest.gpu")
