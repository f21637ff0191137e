"""The `fairlane` command."""

import logging
from importlib import import_module
from typing import Any

import click

from fairlane import __version__
from fairlane.cli.adapters import adapters
from fairlane.cli.admins import admins
from fairlane.cli.aliases import aliases
from fairlane.cli.batch import batch
from fairlane.cli.compare import compare
from fairlane.cli.data import backup, move_to_redis, repair, restore
from fairlane.cli.doctor import doctor
from fairlane.cli.invoice import invoice
from fairlane.cli.keys import keys
from fairlane.cli.models import models
from fairlane.cli.payments import corrections, credit_commands
from fairlane.cli.plan import plan
from fairlane.cli.plans import plans
from fairlane.cli.prices import prices
from fairlane.cli.profile import profile
from fairlane.cli.requests import requests
from fairlane.cli.serve import serve
from fairlane.cli.settings import settings
from fairlane.cli.signals import end_on_sigterm
from fairlane.cli.tenants import tenants
from fairlane.cli.train_draft import train_draft
from fairlane.cli.tune import tune
from fairlane.cli.usage import usage
from fairlane.cli.webhooks import webhooks
from fairlane.errors import StartupError


class _Deferred(click.Command):
    """A command's entry in `--help`. Its module, `fairlane.cli.NAME`, is imported only when it runs."""

    def load(self) -> click.Command:
        command: click.Command = getattr(import_module(f"{__name__}.{self.name}"), str(self.name))
        return command


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        return name, command.load() if isinstance(command, _Deferred) else command, rest

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except StartupError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[
        *(serve, batch, compare, plan, tune, train_draft, doctor, backup, restore, repair, move_to_redis),
        *(tenants, keys, plans, prices, credit_commands, corrections, invoice, usage, requests, admins, webhooks),
        *(models, aliases, adapters, settings, profile),
        _Deferred("bench", help="Measure the speed of OpenAI-compatible servers."),
        _Deferred("soak", help="Check a test server for leaks and billing errors under long, hostile load."),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, prog_name="fairlane")
def main() -> None:
    """An OpenAI-compatible LLM server for many tenants."""
    end_on_sigterm()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fairlane").setLevel(logging.INFO)
