"""Reads PEFT's adapter_config.json, and refuses every option that would change a result and that we do not apply."""

import json
import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from fairlane.adapters.errors import BadAdapter, UnsupportedAdapter, quoted

MAX_CONFIG_BYTES = 256 << 10

_MAX_PATTERNS = 2048

Rank = Annotated[int, Meta(ge=1, le=1 << 20)]
Alpha = Annotated[float, Meta(ge=-1e30, le=1e30)]
Names = Annotated[list[str], Meta(max_length=_MAX_PATTERNS)]

# They describe the adapter or its training, or act only together with something that is refused.
_WITHOUT_EFFECT = frozenset(
    {
        "astra_config",
        "auto_mapping",
        "base_model_name_or_path",
        "corda_config",
        "ensure_weight_tying",
        "eva_config",
        "fan_in_fan_out",  # PEFT switches it off for a linear layer
        "inference_mode",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "megatron_config",
        "megatron_core",
        "monteclora_config",
        "peft_version",
        "qalora_group_size",
        "revision",
        "runtime_config",
        "velora_config",
    }
)
_NOT_APPLIED = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "repeated layers",
    "lora_bias": "a bias after lora_B",
    "modules_to_save": "modules that are trained in full",
    "target_parameters": "LoRA on parameters, such as experts",
    "trainable_token_indices": "trained token embeddings",
    "use_bdlora": "block-diagonal LoRA",
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
}
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")  # which leave the base weights as they are
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
_EXPECTED = {
    "r": "a positive integer",
    "lora_alpha": "a finite number",
    "use_rslora": "true or false",
    "rank_pattern": f"an object of at most {_MAX_PATTERNS:,} positive integers",
    "alpha_pattern": f"an object of at most {_MAX_PATTERNS:,} finite numbers",
    "target_modules": f"a pattern, or a list of at most {_MAX_PATTERNS:,} names",
    "exclude_modules": f"a pattern, or a list of at most {_MAX_PATTERNS:,} names",
    "layers_to_transform": "a layer's number, or a list of them",
    "layers_pattern": "a name, or a list of at most 16",
}


class LoraConfig(Struct, frozen=True):
    """The options that we apply, with PEFT's defaults."""

    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool | None = False
    rank_pattern: Annotated[dict[str, Rank], Meta(max_length=_MAX_PATTERNS)] | None = field(default_factory=dict)
    alpha_pattern: Annotated[dict[str, Alpha], Meta(max_length=_MAX_PATTERNS)] | None = field(default_factory=dict)
    target_modules: Names | str | None = None
    exclude_modules: Names | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: Annotated[list[str], Meta(max_length=16)] | str | None = None

    def scale(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(data: bytes) -> LoraConfig:
    options = _decode(data)
    _require_plain_lora(options.pop("peft_type", None), options.pop("task_type", None), options.pop("bias", None))
    _require_plain_init(options.pop("init_lora_weights", True))
    for name, value in options.items():
        if value and name not in _EXPECTED and name not in _WITHOUT_EFFECT:
            raise _not_applied(name)
    return LoraConfig(**{name: _checked(name, options[name]) for name in _EXPECTED if name in options})


def _decode(data: bytes) -> dict[str, Any]:
    try:
        options = json.loads(data, object_pairs_hook=_without_repeats, parse_float=_number)
    except json.JSONDecodeError as error:
        where = f"The first error is at line {error.lineno}, column {error.colno}."
        raise BadAdapter("config", f"config is not valid JSON. {where} Send adapter_config.json.") from error
    except (ValueError, RecursionError) as error:
        raise BadAdapter("config", "config is not valid JSON. Send adapter_config.json.") from error
    if not isinstance(options, dict):
        raise BadAdapter("config", "config must be a JSON object. Send adapter_config.json.")
    return options


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value and found[name] != value:
            raise BadAdapter("config", f"config has {quoted(name)} twice, with different values.")
    return found


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _require_plain_lora(peft_type: Any, task_type: Any, bias: Any) -> None:
    if peft_type is None:
        raise BadAdapter("config", "config has no peft_type. Send the adapter_config.json that PEFT saved.")
    if peft_type != "LORA":
        raise UnsupportedAdapter("config", f"peft_type {quoted(str(peft_type))} is not supported. It must be LORA.")
    if task_type not in (None, "CAUSAL_LM"):
        message = f"task_type {quoted(str(task_type))} is not supported. It must be CAUSAL_LM or null."
        raise UnsupportedAdapter("config", message)
    if bias not in (None, "none"):
        raise UnsupportedAdapter("config", f"bias {quoted(str(bias))} is not supported. Train with bias='none'.")


def _require_plain_init(init: Any) -> None:
    if init is None or isinstance(init, bool) or str(init).lower() in _PLAIN_INITS:
        return
    subject = f"init_lora_weights {quoted(str(init))} is not supported"
    if str(init).lower().startswith(_CONVERTIBLE_INITS):
        raise UnsupportedAdapter(
            "config",
            f"{subject}, as it changes the base model's weights. Save the adapter as plain LoRA, with "
            "save_pretrained's path_initial_model_for_weight_conversion.",
        )
    raise UnsupportedAdapter(
        "config",
        f"{subject}, as it may change the base model's weights. It must be true, false or one of "
        f"{', '.join(_PLAIN_INITS)}.",
    )


def _not_applied(name: str) -> UnsupportedAdapter:
    if name in _NOT_APPLIED:
        return UnsupportedAdapter("config", f"{name} ({_NOT_APPLIED[name]}) is not supported. Train without it.")
    return UnsupportedAdapter(
        "config",
        f"The option {quoted(name)} is unknown, so it cannot be applied. If it only concerns training, remove it.",
    )


def _checked(name: str, value: Any) -> Any:
    try:
        return msgspec.convert(value, LoraConfig.__annotations__[name])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadAdapter("config", f"{name} in config must be {_EXPECTED[name]}.") from error
