"""`python -m loadtest.gpu`."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import click
import torch

from fairlane.engine.device.seam import CudaDevice
from fairlane.engine.placement import gpu_obstacle
from loadtest.gpu.figures import Scale, figures

_ROOT = Path(__file__).parents[2]


def run_tests(files: list[Path]) -> bool:
    """Each file in a process of its own, all at once, as compiling is most of their time."""

    def run(file: Path) -> bool:
        # The shared fixtures would import the whole server, and these tests need only the engine. The machine's
        # libraries are not the pinned ones, so their warnings are not errors.
        command = [sys.executable, "-m", "pytest", "--quiet", "--noconftest", "-Wdefault", "--tb=short", str(file)]
        done = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        click.echo(f"{file.name}: {done.stdout if done.returncode else done.stdout.splitlines()[-1]}")
        return done.returncode == 0

    with ThreadPoolExecutor(len(files)) as pool:
        return all(list(pool.map(run, files)))


@click.command()
@click.option("--tests/--no-tests", default=True, help="Run the kernel and engine tests first.")
def main(tests: bool) -> None:
    """Test the Triton backend on this machine's GPU, and measure it on the shape of an 8B Llama."""
    if obstacle := gpu_obstacle():
        raise click.ClickException(f"this needs a GPU, and {obstacle}; `make test` interprets the kernels")
    began_s = time.monotonic()
    click.echo(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, Triton {version('triton')}")
    if tests and not run_tests(sorted((_ROOT / "tests" / "gpu").glob("test_*.py"))):
        raise click.ClickException("tests failed, so speed was not measured")
    for line in figures(CudaDevice(), Scale()):
        click.echo(line)
    click.echo(f"done in {time.monotonic() - began_s:.0f} s")


if __name__ == "__main__":
    main(prog_name="python -m loadtest.gpu")
