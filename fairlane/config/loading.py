"""Gathers the settings from flags, variables and the file, and checks them against each other."""

import difflib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fairlane.config.fields import FIELDS, flag
from fairlane.config.models import as_settings, parse_models
from fairlane.config.settings import NEED_DRAFT_MODEL, Settings
from fairlane.config.toml_file import read_toml
from fairlane.config.values import parse_value
from fairlane.errors import StartupError

logger = logging.getLogger(__name__)

_SECRETS = ("admin_key", "metrics_key", "peer_key")  # variables only, to stay out of files and process lists
_CLI_VARIABLES = ("config", "url")


def load_settings(
    flags: Mapping[str, object],
    environment: Mapping[str, str],
    file: Path | None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Flags that are None, and variables that are empty, count as not given."""
    in_file = _read_file(file) if file else {}
    values = {**(defaults or {}), **in_file}
    for name in FIELDS:
        variable = f"FAIRLANE_{name.upper()}"
        if flags.get(name) is not None:
            values[name] = _parse(name, flags[name], flag(name))
        elif environment.get(variable):
            values[name] = _parse(name, environment[variable], variable)
    for variable in environment:
        name = variable.removeprefix("FAIRLANE_").lower()
        if variable.startswith("FAIRLANE_") and name not in (*FIELDS, *_SECRETS, *_CLI_VARIABLES):
            logger.warning("%s is not a setting, and is ignored%s", variable, _hint(name, "FAIRLANE_"))
    names_model = "model" in in_file or flags.get("model") is not None or environment.get("FAIRLANE_MODEL")
    if not names_model and (listed := in_file.get("extra_models")) and listed == values["extra_models"]:
        values |= _first_of_listed(listed, values.get("model"))
    settings = Settings(**values)
    _check_combinations(settings)
    return settings


def _first_of_listed(listed: Sequence[dict[str, Any]], default: str | None) -> dict[str, Any]:
    """One of the file's `[[models]]` stands in for the default model: the first, unless a command wants another."""
    first = next((model for model in listed if default in (None, model["name"])), None)
    others = tuple(model for model in listed if model is not first)
    return as_settings(first) | {"extra_models": others} if first else {}


def _check_combinations(settings: Settings) -> None:
    if settings.ranks > 1 and settings.extra_models:
        raise StartupError("a server with tensor or pipeline parallelism serves one model; remove --extra-models")
    names = [settings.model_name, *(model["name"] for model in settings.extra_models)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise StartupError(f"two models are named {twice}; give each its own `name` under [[models]] in the file")
    if settings.speculative in NEED_DRAFT_MODEL and not settings.draft_model:
        raise StartupError(f"--speculative {settings.speculative} needs --draft-model")
    if settings.draft_model and settings.speculative not in ("auto", *NEED_DRAFT_MODEL):
        raise StartupError(f"--draft-model is not used with --speculative {settings.speculative}; remove one of them")
    if settings.kv_compression_tokens and settings.kv_compression == "off":
        raise StartupError("--kv-compression-tokens needs --kv-compression snapkv or h2o")
    if settings.ledger_url and not settings.redis_url:
        raise StartupError("--ledger-url needs --redis-url; without Redis, usage records are on disk in --data-dir")
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    if settings.admin_port and settings.admin_port == settings.port:
        raise StartupError("--admin-port must differ from --port")
    if settings.has_peers and not settings.redis_url:
        raise StartupError(f"{settings.peers_flag} needs --redis-url, through which replicas find each other")
    if settings.has_peers and settings.ranks > 1:
        raise StartupError(f"{settings.peers_flag} does not work with tensor or pipeline parallelism")
    if settings.peer_port and settings.peer_port in (settings.port, settings.admin_port):
        raise StartupError("--peer-port must differ from --port and --admin-port")


def _hint(name: str, variable_prefix: str = "") -> str:
    """Suggests the nearest name to a misspelt one: as a variable if there is a prefix, and else as a file's key."""
    for match in difflib.get_close_matches(name, [*FIELDS, *_SECRETS], 1):
        if match in _SECRETS and not variable_prefix:
            return f"; set the variable FAIRLANE_{match.upper()} instead"
        return f"; did you mean {variable_prefix + match.upper() if variable_prefix else match}?"
    return ""


def _read_file(file: Path) -> dict[str, Any]:
    values = {}
    for key, value in read_toml(file).items():
        name = key.replace("-", "_").lower()
        name = "extra_models" if name == "models" else name
        if name not in FIELDS:
            raise StartupError(f"{file}: there is no setting {key!r}{_hint(name)}")
        if name in values:
            raise StartupError(f"{file}: {name} is set twice")
        values[name] = _parse(name, value, f"{file}: {key}")
    return values


def _parse(name: str, value: object, source: str) -> object:
    return parse_models(value, source) if name == "extra_models" else parse_value(name, value, source)
