"""The `fairlane` command."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from fairlane import __version__
from fairlane.config import Settings, choices, description, flag, load_settings
from fairlane.errors import StartupError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="fairlane")
def main() -> None:
    """An OpenAI-compatible LLM server for many tenants."""


def _setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """One option for each setting. Values stay text here, so that flags, variables and the file are checked alike."""
    for field in reversed(msgspec.structs.fields(Settings)):
        if field.name != "model":
            text = description(field.name)
            shown = text if field.default is None else f"{text} Default: {field.default}."
            metavar = "|".join(choices(field.name)) or "VALUE"
            command = click.option(flag(field.name), metavar=metavar, help=shown, hidden=text is None)(command)
    return command


@main.command(epilog="A flag beats its variable, such as FAIRLANE_PORT, which beats the file.")
@click.argument("model", required=False)
@click.option("--config", type=click.Path(path_type=Path), envvar="FAIRLANE_CONFIG", help="A TOML file of settings.")
@_setting_options
def serve(config: Path | None, **flags: str | None) -> None:
    """Serve MODEL, a hub name or a folder. The default is HuggingFaceTB/SmolLM2-360M-Instruct."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fairlane").setLevel(logging.INFO)
    try:
        settings = load_settings(flags, os.environ, config)
        from fairlane import server  # torch takes seconds to import, and --help or a mistake should not wait for it

        server.serve(settings, os.environ.get("FAIRLANE_ADMIN_KEY", "").strip() or None)
    except StartupError as error:
        raise click.ClickException(str(error)) from error
