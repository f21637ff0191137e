"""The settings file that the tuner writes, which is also all that its trial servers are started with."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from msgspec.structs import asdict

from fairlane.config import Settings

if TYPE_CHECKING:  # every command imports this module, and these import numpy
    from fairlane.bench.metrics import Slo
    from fairlane.tuning.replica import Candidate

FIRST_LINE: Final = "# Written by fairlane tune. report.html beside it has the measurements."

# What decides a replica's speed. No other setting is passed on, so none can lead a trial server to a live store.
ENGINE_SETTINGS: Final = (
    *("served_model_name", "revision", "generation_config", "chat_template", "device", "backend", "dtype", "threads"),
    *("load_format", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_slowdown", "block_size"),
    *("kv_cache_memory", "state_snapshot_memory", "kv_cache_dtype", "cpu_activations", "gpu_memory_utilization"),
    *("quantization", "kv_host_memory", "kv_disk_space", "kv_compression", "kv_compression_tokens", "speculative"),
    *("draft_model", "max_loras", "max_lora_rank", "tensor_parallel_size"),
)
_PATHS: Final = ("model", "chat_template", "draft_model")


def given(settings: Settings) -> dict[str, Any]:
    """Those that are not at their defaults."""
    defaults = asdict(Settings())
    return {name: value for name, value in asdict(settings).items() if value != defaults[name]}


def values_for(settings: Settings, candidate: "Candidate", slo: "Slo") -> dict[str, Any]:
    """Paths become absolute, so that the file works from any folder. The API's name for the model stays."""
    own = given(settings)
    values = {"model": settings.model} | {name: own[name] for name in ENGINE_SETTINGS if name in own}
    for name in _PATHS:
        if name in values and (path := Path(values[name]).expanduser()).exists():
            values[name] = str(path.absolute())
    if values["model"] != settings.model:
        values["served_model_name"] = settings.model_name
    values |= candidate._asdict() | {"slo_ttft_ms": slo.ttft_ms, "slo_tpot_ms": slo.tpot_ms}
    return {name: value for name, value in values.items() if value is not None}


def render(values: Mapping[str, Any], comment: str = "") -> str:
    """JSON's strings and numbers are TOML's too, except that TOML has DEL escaped."""
    lines = [FIRST_LINE, *([f"# {comment}"] if comment else [])]
    lines += [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items()]
    return "\n".join(lines).replace("\x7f", "\\u007f") + "\n"
