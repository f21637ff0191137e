"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from fairlane.config import Settings, choices, description, flag

Command = Callable[..., None]

config_option = click.option(
    "--config", type=click.Path(path_type=Path), envvar="FAIRLANE_CONFIG", help="A TOML file of settings."
)


def setting_options(*names: str) -> Callable[[Command], Command]:
    """An option for each of these settings, or for all. Values stay text, to be checked as variables are."""

    def add(command: Command) -> Command:
        for field in reversed(msgspec.structs.fields(Settings)):
            if field.name in names or not (names or field.name == "model"):
                text = description(field.name)
                shown = text if field.default is None else f"{text} Default: {field.default}."
                metavar = "|".join(choices(field.name)) or "VALUE"
                command = click.option(flag(field.name), metavar=metavar, help=shown)(command)
        return command

    return add
