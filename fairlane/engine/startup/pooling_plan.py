"""What an embedding or reranking model will take, from its configuration alone, for `serve`, `plan` and `doctor`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import msgspec
import torch

from fairlane.config import Settings
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.layers.quantization.int4 import Int4
from fairlane.engine.machine import format_size, usable_cores
from fairlane.engine.models.bert import BertConfig
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup import auto_settings, memory_plan
from fairlane.engine.startup.cache_size import CacheCosts
from fairlane.errors import StartupError
from fairlane.files import read_json
from fairlane.pooling_config import ENCODER_TYPES, Dense, PoolingConfig

_STEP_TOKENS: Final = {"cpu": 2048, "cuda": 8192}
_MAX_DEFAULT_KV_BYTES: Final = 4 << 30
_OPEN_INPUTS: Final = 2  # of the longest length, that a decoder has KV pages for


@dataclass(frozen=True)
class PoolingPlan:
    settings: Settings  # with the device, the backend, the dtypes, the threads and `max_model_len` filled in
    model: BertConfig | ModelConfig
    context_tokens: int  # of one input
    full_context_tokens: int  # the same, if there were memory for it
    step_tokens: int
    weight_bytes: int
    activation_bytes: int
    pages: int = 0  # a decoder's
    kv_bytes: int = 0

    @property
    def needs(self) -> dict[str, int]:
        return {"for weights": self.weight_bytes, "for activations": self.activation_bytes, "for KV": self.kv_bytes}


def read_backbone(folder: Path) -> BertConfig | ModelConfig:
    """A decoder's LM head is left out, and all its layers share one page table."""
    raw = read_json(path := folder / "config.json")
    if raw.get("model_type") not in ENCODER_TYPES:
        return replace(read_config(folder), tied_embeddings=True, keeps_all_blocks=True)
    try:
        return BertConfig.parse(raw)
    except (msgspec.ValidationError, StartupError) as error:
        raise StartupError(f"{path}: {error}") from error


def plan_pooling(settings: Settings, folder: Path, pooling: PoolingConfig, free_bytes: int) -> PoolingPlan:
    """Follows `select_device`. Raises unless it fits in the device's `free_bytes`."""
    if settings.ranks > 1:
        raise StartupError("an embedding or reranking model cannot use tensor or pipeline parallelism")
    if settings.draft_model:
        raise StartupError("an embedding or reranking model generates nothing, so it takes no --draft-model")
    if settings.kv_compression != "off":
        raise StartupError("an embedding or reranking model generates nothing, so it takes no --kv-compression")
    backend = "cpu" if settings.backend == "cpu" else "reference"  # there are no Triton kernels for pooling
    if settings.quantization and backend != "cpu":
        raise StartupError("an embedding or reranking model takes --quantization only with --backend cpu")
    settings = msgspec.structs.replace(settings, backend=backend, threads=settings.threads or usable_cores())
    if isinstance(model := read_backbone(folder), BertConfig):
        plan = _plan_encoder(settings, model, pooling)
    else:
        plan = _plan_decoder(settings, folder, model, pooling, free_bytes)
    dense_bytes = sum(4 * each.inputs * each.outputs for each in pooling.modules if isinstance(each, Dense))
    plan = replace(plan, weight_bytes=plan.weight_bytes + dense_bytes)
    if sum(plan.needs.values()) > free_bytes:
        terms = " + ".join(f"{format_size(size)} {name}" for name, size in plan.needs.items() if size)
        raise StartupError(
            f"the model does not fit in memory: it needs {terms}, but only {format_size(max(0, free_bytes))} is free; "
            "try more memory, or a smaller model"
        )
    return plan


def _context_tokens(settings: Settings, pooling: PoolingConfig, positions: int) -> int:
    return min(settings.max_model_len or pooling.max_seq_length or positions, positions)


def _dtype(settings: Settings, stored: torch.dtype) -> str:
    """Float32 weights would be multiplied at half the speed, and 16 bits hardly move an embedding."""
    if settings.dtype != "auto":
        return settings.dtype
    if settings.backend != "cpu":
        return "float32"
    from fairlane.engine.backends.cpu.instructions import choose_activations

    if stored == torch.float32 and choose_activations(settings) != torch.float32:
        return "float16"
    return str(stored).removeprefix("torch.")


def _plan_encoder(settings: Settings, hf: BertConfig, pooling: PoolingConfig) -> PoolingPlan:
    context_tokens = _context_tokens(settings, pooling, hf.context_tokens)
    settings = msgspec.structs.replace(settings, dtype=_dtype(settings, torch.float32), max_model_len=context_tokens)
    formats = auto_settings.weight_formats(settings)
    linear_bytes = formats.linear.bytes_each if isinstance(formats.linear, Int4) else formats.linear.dtype.itemsize
    layer_bytes = hf.layer_parameters * (linear_bytes if settings.backend == "cpu" else 4)
    weight_bytes = int(layer_bytes + hf.table_parameters * formats.unquantized.dtype.itemsize)
    step_tokens = max(context_tokens, settings.max_num_batched_tokens or _STEP_TOKENS[settings.device])
    activation_bytes = 4 * step_tokens * (9 * hf.hidden_size + 2 * hf.intermediate_size)
    return PoolingPlan(settings, hf, context_tokens, context_tokens, step_tokens, weight_bytes, activation_bytes)


def _plan_decoder(
    settings: Settings, folder: Path, config: ModelConfig, pooling: PoolingConfig, free_bytes: int
) -> PoolingPlan:
    full_tokens = _context_tokens(settings, pooling, config.default_context_tokens)
    dtype = _dtype(settings, memory_plan.stored_dtype(folder))
    settings = msgspec.structs.replace(settings, dtype=dtype, max_model_len=full_tokens)
    settings = auto_settings.fill_defaults(settings, config, getattr(torch, dtype))
    weight_bytes = 4 * (config.layer_parameters + config.vocab_size * config.hidden_size)
    if settings.backend == "cpu":
        weight_bytes = memory_plan.weight_bytes(settings, config, Shard())
    step_tokens = settings.max_num_batched_tokens or _STEP_TOKENS[settings.device]
    activation_bytes = 4 * step_tokens * (12 * config.hidden_size + 2 * config.hf.intermediate_size)
    page_bytes, page_tokens = CacheCosts.of(settings, (config, Shard())).page_bytes, settings.block_size
    left_bytes = free_bytes - weight_bytes - activation_bytes
    pool_bytes = settings.kv_cache_memory or min(_MAX_DEFAULT_KV_BYTES, left_bytes // 2)
    wanted_pages = -(-(_OPEN_INPUTS * full_tokens + step_tokens) // page_tokens)
    pages = max(1, min(wanted_pages, pool_bytes // page_bytes))
    context_tokens = min(full_tokens, pages * page_tokens)
    return PoolingPlan(
        msgspec.structs.replace(settings, max_model_len=context_tokens), config, context_tokens, full_tokens,
        step_tokens, weight_bytes, activation_bytes, pages, pages * page_bytes,
    )  # fmt: skip
