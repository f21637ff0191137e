"""Gives a command the server's settings, from its flags, the environment and the settings file."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from fairlane.config import Settings, flag, help_text, load_settings, placeholder

Command = Callable[..., None]
Arguments = Mapping[str, Any]

ALL_SETTINGS = tuple(name for name in Settings.__struct_fields__ if name != "model")  # MODEL is an argument

_config_option = click.option(
    "--config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    envvar="FAIRLANE_CONFIG",
    help="TOML file of settings, whose keys are the flags' names, such as max_num_seqs.",
)


def _joined(_: click.Context, __: click.Parameter, lists: tuple[str, ...]) -> str | None:
    return ",".join(lists) if lists else None


def with_settings(
    *names: str, defaults: Callable[[Arguments], Arguments] = lambda _: {}
) -> Callable[[Command], Command]:
    """Adds --config and a flag for each of these settings, and passes the command a `Settings` first.

    Any other parameter that has a setting's name, such as the argument MODEL, counts as its flag. `defaults` takes the
    remaining parameters, and returns values that replace the settings' own defaults.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapped(config: Path | None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in Settings.__struct_fields__ if name in arguments}
            command(load_settings(flags, os.environ, config, defaults(arguments)), **arguments)

        # Values stay text, so that `load_settings` checks them as it does variables.
        for name in reversed([name for name in ALL_SETTINGS if name in names]):
            repeats: dict[str, Any] = {"multiple": True, "callback": _joined} if placeholder(name) == "LIST" else {}
            click.option(flag(name), metavar=placeholder(name), help=help_text(name), **repeats)(wrapped)
        return _config_option(wrapped)

    return decorate
