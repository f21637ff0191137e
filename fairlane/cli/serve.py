"""`fairlane serve`."""

import os
from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from fairlane.config import Settings, choices, description, flag, load_settings

config_option = click.option(
    "--config", type=click.Path(path_type=Path), envvar="FAIRLANE_CONFIG", help="A TOML file of settings."
)


def _setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """One option for each setting. Values stay text here, so that flags, variables and the file are checked alike."""
    for field in reversed(msgspec.structs.fields(Settings)):
        if field.name != "model":
            text = description(field.name)
            shown = text if field.default is None else f"{text} Default: {field.default}."
            metavar = "|".join(choices(field.name)) or "VALUE"
            command = click.option(flag(field.name), metavar=metavar, help=shown, hidden=text is None)(command)
    return command


@click.command(epilog="A flag beats its variable, such as FAIRLANE_PORT, which beats the file.")
@click.argument("model", required=False)
@config_option
@_setting_options
def serve(config: Path | None, **flags: str | None) -> None:
    """Serve MODEL, a hub name or a folder. The default is HuggingFaceTB/SmolLM2-360M-Instruct."""
    settings = load_settings(flags, os.environ, config)
    from fairlane import server  # torch takes seconds to import, and --help or a mistake should not wait for it

    server.serve(settings, os.environ.get("FAIRLANE_ADMIN_KEY", "").strip() or None)
