import subprocess
import sys

import click
import pytest

from fairlane.cli import main


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_listing_the_commands_does_not_import_the_load_generator():
    run = python("-X", "importtime", "-m", "fairlane", "--help")
    assert "  bench " in run.stdout
    assert "aiohttp" not in run.stderr
    assert "fairlane.bench" not in run.stderr


@pytest.mark.parametrize("name", ["bench", "soak"])
def test_a_deferred_command_is_listed_with_its_own_summary(name):
    _, command, _ = main.resolve_command(click.Context(main), [name])
    assert command.params
    assert command.help.splitlines()[0] == main.commands[name].help


@pytest.mark.parametrize(("module", "flag"), [("loadtest", "--workload"), ("loadtest.soak", "--kills")])
def test_a_checkout_runs_both_as_modules(module, flag):
    assert flag in python("-m", module, "--help").stdout
