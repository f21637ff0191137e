"""A further model's settings, as --extra-models, `[[models]]` in the file and POST /admin/models give them."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fairlane.config.fields import FIELDS
from fairlane.config.settings import NEED_DRAFT_MODEL, Settings
from fairlane.config.values import parse_value
from fairlane.errors import StartupError

# These describe one model, so a further model does not take them from the first.
_OWN = (
    *("model", "served_model_name", "revision", "generation_config", "chat_template", "tool_call_parser"),
    *("reasoning_parser", "dtype", "quantization", "max_model_len", "max_num_batched_tokens", "draft_model"),
    *("kv_compression", "kv_compression_tokens"),
)
_INHERITED = (
    *("load_format", "max_num_seqs", "kv_cache_dtype", "cpu_activations", "speculative", "schema_in_prompt"),
    *("max_loras", "state_snapshot_memory"),
)
MODEL_FIELDS = ("name", *(name for name in (*_OWN, *_INHERITED) if name != "served_model_name"))


def parse_models(value: object, source: str) -> tuple[dict[str, Any], ...]:
    """From comma-separated text, or from a list of names or of tables."""
    items = value if isinstance(value, list | tuple) else [value] if isinstance(value, dict) else str(value).split(",")
    tables = (item if isinstance(item, dict) else {"model": str(item).strip()} for item in items if str(item).strip())
    return tuple(parse_model(table, source) for table in tables)


def parse_model(table: Mapping[str, object], source: str) -> dict[str, Any]:
    """The result always has `model` and `name`."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_").lower().replace("served_model_name", "name")
        if name not in MODEL_FIELDS:
            raise StartupError(f"{source}: a model has no setting {key[:80]!r}; it has {', '.join(MODEL_FIELDS)}")
        if name in values:
            raise StartupError(f"{source}: {name} is set twice")
        values[name] = parse_value("served_model_name" if name == "name" else name, value, f"{source}: {key}")
    if "model" not in values:
        raise StartupError(f"{source}: a model needs `model`, its hub name or folder")
    if values.get("speculative") in NEED_DRAFT_MODEL and "draft_model" not in values:
        raise StartupError(f"{source}: speculative {values['speculative']} needs draft_model")
    if "draft_model" in values and values.get("speculative", "auto") not in ("auto", *NEED_DRAFT_MODEL):
        raise StartupError(f"{source}: draft_model is not used with speculative {values['speculative']}")
    if "kv_compression_tokens" in values and values.get("kv_compression", "off") == "off":
        raise StartupError(f"{source}: kv_compression_tokens needs kv_compression snapkv or h2o")
    return {"name": values["model"]} | values


def settings_for(server: Settings, model: Mapping[str, Any]) -> Settings:
    """The settings that a further model is loaded with. KV offload and KV events serve only the first model."""
    first_only = ("kv_host_memory", "kv_disk_space", "kv_events_config", "extra_models")
    values = {name: FIELDS[name].default for name in (*_OWN, *first_only)}
    if server.speculative in (*NEED_DRAFT_MODEL, "mtp") or "draft_model" in model:
        values["speculative"] = "auto"
    return replace(server, **values | as_settings(model))


def as_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    return {"served_model_name" if name == "name" else name: value for name, value in model.items()}
