"""--kv-compression's cache spec, and the models and settings that it refuses."""

from typing import Final

import torch

from fairlane.config import Settings
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.kv_cache.compression import CompressedSpec, H2OSpec, SnapKVSpec
from fairlane.engine.kv_cache.spec import LatentSpec, PagedSpec
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.startup import auto_settings
from fairlane.errors import StartupError

_SPECS: Final[dict[str, type[CompressedSpec]]] = {"snapkv": SnapKVSpec, "h2o": H2OSpec}
_DEFAULT_KEPT_TOKENS: Final = 2048


def compressed_spec(settings: Settings, config: ModelConfig) -> CompressedSpec | None:
    """Follows `fill_defaults`. None if compression is off."""
    if settings.kv_compression == "off":
        return None
    flag = f"--kv-compression {settings.kv_compression}"
    if settings.ranks > 1:
        raise StartupError(f"{flag} does not work with tensor or pipeline parallelism")
    if obstacle := _obstacle(config):
        raise StartupError(f"{flag} does not work with {obstacle}, as in this model")
    attention: AttentionConfig = config.layers[0].attention
    layout = KvLayout(settings.block_size, 1, attention.head_dim, auto_settings.kv_cache_dtype(settings))
    spec = _SPECS[settings.kv_compression](
        kept_tokens=settings.kv_compression_tokens or _DEFAULT_KEPT_TOKENS,
        group_heads=attention.heads // attention.kv_heads,
        head_dim=attention.head_dim,
        entry_floats=layout.page_bytes // torch.float32.itemsize,
    )
    if not spec.queries_per_page:
        raise StartupError(f"{flag} needs a --block-size of at least 2 with this --kv-cache-dtype")
    return spec


def require_room(spec: CompressedSpec | None, context_tokens: int) -> None:
    if spec and context_tokens <= spec.kept_tokens:
        raise StartupError(
            f"--kv-compression {spec.method} would never compress, as it keeps {spec.kept_tokens} tokens and the "
            f"context is {context_tokens}; lower --kv-compression-tokens, or raise --max-model-len or --kv-cache-memory"
        )


def attention_scales(model: CausalLM) -> list[float]:
    layers = [layer.self_attn.params for layer in model.layers if isinstance(layer.self_attn, Attention)]
    if any(layer.sinks is not None for layer in layers):
        raise StartupError("--kv-compression does not work with attention sinks, as in this model")
    return [layer.scale for layer in layers]


def _obstacle(config: ModelConfig) -> str | None:
    specs = config.cache_specs()
    if config.is_recurrent:
        return "linear attention layers"
    if any(isinstance(spec, LatentSpec) for spec in specs):
        return "latent attention"
    if any(spec.window and spec.window < config.context_tokens for spec in specs if isinstance(spec, PagedSpec)):
        return "sliding windows"
    if None in specs:
        return "layers that share keys and values"
    shapes = {(each.attention.heads, each.attention.kv_heads, each.attention.head_dim) for each in config.layers}
    return "layers whose heads differ in number or size" if len(shapes) > 1 else None
