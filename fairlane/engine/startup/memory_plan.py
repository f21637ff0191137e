"""Memory accounting: the size of the KV pool, and whether the server fits on the host and on the GPU.

`serve`, `plan` and `doctor` share these sums, so they accept and refuse the same settings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace

from fairlane.config import Settings
from fairlane.engine.backends.base import WeightFormat
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.distributed.torchrun import local_ranks, torchrun_rank
from fairlane.engine.kv_cache.offload.disk import MAX_UNWRITTEN_BYTES
from fairlane.engine.layers.quantization.int4 import Int4
from fairlane.engine.machine import HostMemory, format_size, host_memory, process_bytes
from fairlane.engine.models.config import ModelConfig, WeightSizes, require_even_split
from fairlane.engine.models.loader import read_config
from fairlane.engine.runner.device import Memory
from fairlane.engine.startup import adapter_slots, auto_settings
from fairlane.engine.startup.cache_size import CacheCosts, CacheSize, longest_sequence
from fairlane.engine.startup.compression import compressed_spec, require_room
from fairlane.engine.startup.drafts import read_drafts
from fairlane.engine.startup.shared_device import SharedDevice
from fairlane.engine.startup.token_budget import max_budget_tokens
from fairlane.errors import StartupError
from fairlane.files import read_json
from fairlane.model_folder import find_config, text_config

FURTHER_MODEL_BYTES = 128 << 20  # on the host, beside its weights: its tokenizer and its buffers

_MAX_DEFAULT_KV_BYTES = 4 << 30
_CUDA_GRAPH_BYTES = 256 << 20  # for the graphs themselves and for fragmentation
_CONTAINER_SPARE_BYTES = 32 << 20  # a container is also charged for the kernel's page tables and for health probes


def weight_bytes(settings: Settings, config: ModelConfig, shard: Shard) -> int:
    formats = auto_settings.weight_formats(settings)
    linear = expert = _bytes_each(settings, formats.linear)
    if config.scheme:
        expert = config.scheme.typical.bytes_each(has_compact_scales=settings.backend == "triton")
        linear = linear if config.scheme.typical.only_experts else expert
    router, table = (_bytes_each(settings, each) for each in (formats.unquantized, formats.embedding))
    return config.weight_bytes(WeightSizes(linear, expert, router, table), shard)


def _bytes_each(settings: Settings, weight_format: WeightFormat | Int4) -> float:
    if isinstance(weight_format, Int4):
        return weight_format.bytes_each
    if settings.backend != "cpu":
        return weight_format.dtype.itemsize
    from fairlane.engine.backends.cpu.encodings import choose_encoding
    from fairlane.engine.backends.cpu.instructions import choose_activations

    encoding = choose_encoding(weight_format.dtype, choose_activations(settings))
    return weight_format.dtype.itemsize * encoding.stored_line_bytes / encoding.line_bytes


def resolve_settings(
    settings: Settings,
    config: ModelConfig,
    checkpoint_dtype: torch.dtype,
    drafts: Sequence[ModelConfig] = (),
    shared: SharedDevice | None = None,
) -> Settings:
    """Follows `select_device`. Only the token budget and a GPU's KV pool are then left to be measured."""
    settings = auto_settings.fill_defaults(settings, config, checkpoint_dtype)
    require_room(compressed_spec(settings, config), settings.max_model_len or 0)
    others_bytes = shared.others_bytes if shared else 0
    if shared and shared.arena:
        settings = replace(settings, kv_cache_memory=shared.arena.size_bytes)
        others_bytes += _state_bytes(settings, config)
    return replace(settings, kv_cache_memory=fit_host_memory(settings, config, drafts, host_memory(), others_bytes))


def further_model_bytes(settings: Settings, folder: Path) -> int:
    """What a model is likely to take of the device apart from the KV arena, from its config.json."""
    config = read_config(folder).served_with(settings)
    settings = auto_settings.fill_defaults(settings, config, stored_dtype(folder))
    drafts = read_drafts(settings, folder, config)
    weights = sum(weight_bytes(settings, each, Shard()) for each in (config, *drafts))
    overhead_bytes = _gpu_overhead_bytes(settings, config) if settings.device == "cuda" else FURTHER_MODEL_BYTES
    states = 2 * (settings.max_num_seqs or 1) * CacheCosts.of(settings, (config, Shard())).state_bytes
    return weights + overhead_bytes + states


def _state_bytes(settings: Settings, config: ModelConfig) -> int:
    costs = CacheCosts.of(settings, (config, Shard()))
    return costs.state_bytes * costs.beside_others(settings, settings.kv_cache_memory or 0).state_slots


def fit_host_memory(
    settings: Settings, config: ModelConfig, drafts: Sequence[ModelConfig], memory: HostMemory, others_bytes: int = 0
) -> int | None:
    """Raises unless all of this machine's ranks fit. Returns the size of each rank's KV pool; on a GPU, as given.

    Call it after `fill_defaults`, and under torchrun on the machine's first rank.
    """
    ranks, first = local_ranks(settings), torchrun_rank(settings) or 0
    remedy = _host_remedy(settings, config)
    needs = {"for the process" if ranks == 1 else f"for {ranks} ranks' processes": ranks * process_bytes()}
    if not first:  # rank 0 keeps every rank's offloaded pages
        needs |= _offload_needs(settings)
    if settings.device == "cuda":
        memory.require(needs, remedy)
        return settings.kv_cache_memory
    shards = [Shard.of(settings, rank) for rank in range(first, first + ranks)]
    needs["for weights"] = sum(weight_bytes(settings, config, shard) for shard in shards)
    needs["for --draft-model" if settings.draft_model else "for the MTP layer"] = sum(
        weight_bytes(settings, draft, Shard()) for draft in drafts
    )
    needs["for other models"] = others_bytes
    if settings.kv_cache_memory:
        memory.require(needs | {"for --kv-cache-memory": ranks * settings.kv_cache_memory}, remedy)
        return settings.kv_cache_memory
    one_page = max(CacheCosts.of(settings, *_models_of(shard, config, drafts)).min_bytes for shard in shards)
    memory.require(needs | {"for one KV page": ranks * one_page}, remedy)
    left_bytes = memory.free_bytes - sum(needs.values())  # half stays free for activations, requests and grammars
    return max(one_page, min(_MAX_DEFAULT_KV_BYTES, memory.free_bytes // 4, left_bytes // 2) // ranks)


def _models_of(shard: Shard, config: ModelConfig, drafts: Sequence[ModelConfig]) -> list[tuple[ModelConfig, Shard]]:
    return [(config, shard), *((draft, Shard()) for draft in drafts if shard.rank == 0)]


def _offload_needs(settings: Settings) -> dict[str, int]:
    return {
        "for --kv-host-memory": settings.kv_host_memory or 0,
        "for the write buffer of --kv-disk-space": min(settings.kv_disk_space or 0, MAX_UNWRITTEN_BYTES),
    }


def _host_remedy(settings: Settings, config: ModelConfig) -> str:
    remedies = ["more memory"]
    if settings.kv_host_memory:
        remedies.append("a lower --kv-host-memory")
    if settings.device == "cpu":
        if settings.kv_cache_memory:
            remedies.append("a lower --kv-cache-memory")
        if not config.scheme and settings.quantization != "int4":
            remedies.append("--quantization int4" if settings.quantization else "--quantization int8")
        remedies.append("a smaller model")
    return f"try {', or '.join(remedies)}"


class GpuMemoryBudget:
    """What this server may take of a GPU. `memory` is read before the weights are loaded."""

    def __init__(
        self, memory: Memory, settings: Settings, *, is_stored_quantized: bool = False, has_pool: bool = False
    ) -> None:
        """If an earlier model `has_pool` already, this one may take whatever is free."""
        self._has_pool = has_pool
        self._free_bytes = memory.free_bytes
        self._fixed_pool_bytes = settings.kv_cache_memory
        self._quantized = is_stored_quantized or settings.quantization is not None
        utilization = settings.gpu_memory_utilization or 1.0
        self._bytes = int(utilization * memory.total_bytes)
        self._source = f"--gpu-memory-utilization {utilization} of the GPU's {format_size(memory.total_bytes)}"
        if self._fixed_pool_bytes or has_pool or memory.free_bytes < self._bytes:
            self._bytes = memory.free_bytes
            self._source = f"what is free of the GPU's {format_size(memory.total_bytes)}"

    def require(self, needs: dict[str, int]) -> None:
        if sum(needs.values()) > self._bytes:
            raise self.refusal(needs)

    def refusal(self, needs: dict[str, int]) -> StartupError:
        terms = " + ".join(f"{format_size(size)} {name}" for name, size in needs.items())
        total = f" = {format_size(sum(needs.values()))}" if len(needs) > 1 else ""
        remedies = [
            *([] if self._quantized else ["--quantization fp8"]),
            "a lower --kv-cache-memory"
            if self._fixed_pool_bytes or self._has_pool
            else "a higher --gpu-memory-utilization",
            "a lower --max-num-seqs or --max-num-batched-tokens",
            "a lower --max-loras or --max-lora-rank",
        ]
        return StartupError(
            f"the model does not fit: it needs {terms}{total}, but the limit is {format_size(self._bytes)}, "
            f"{self._source}; try {', '.join(remedies)}, or a smaller model"
        )

    def pool_bytes(self, loaded: Memory, activation_bytes: int, page_bytes: int, others_bytes: int = 0) -> int:
        """The largest step's `activation_bytes` count twice, as CUDA graphs and eager steps cannot share memory."""
        needs = {
            "for weights and buffers": self._free_bytes - loaded.free_bytes,
            "for activations and CUDA graphs": 2 * activation_bytes + _CUDA_GRAPH_BYTES,
        }
        if self._has_pool:
            self.require(needs)
            return 0
        if others_bytes:
            needs["for other models"] = others_bytes
        if self._fixed_pool_bytes:
            self.require(needs | {"for --kv-cache-memory": self._fixed_pool_bytes})
            return self._fixed_pool_bytes
        self.require(needs | {"for one KV page": page_bytes})
        return self._bytes - sum(needs.values())


@dataclass(frozen=True)
class MemoryPlan:
    """What `fairlane plan` reports. With several ranks, each size is the largest that any has."""

    device: str
    dtype: str
    kv_cache_dtype: str
    weight_bytes: int
    other_models_bytes: int
    overhead_bytes: int
    kv_cache_memory: int
    kv_bytes_per_token: float
    kv_capacity_tokens: int
    context_tokens: int
    concurrent_sequences: int  # of `context_tokens` each
    longest_sequence_tokens: int  # `context_tokens`, or less if the pool cannot hold that
    max_num_seqs: int
    state_bytes: int  # of linear attention, for a sequence or a snapshot
    state_snapshots: int


def stored_dtype(folder: Path) -> torch.dtype:
    config = text_config(read_json(folder / "config.json"))
    name = config.get("dtype") or config.get("torch_dtype")
    return torch.float32 if name == "float32" else torch.float16 if name == "float16" else torch.bfloat16


def plan_memory(settings: Settings, memory_bytes: int | None, others_bytes: int = 0) -> MemoryPlan:
    """Sizes a device of `memory_bytes` from config.json alone. With None, sizes this machine as `serve` would."""
    folder = find_config(settings.model, settings.revision)
    config = read_config(folder).served_with(settings)
    settings = auto_settings.assume_device(settings)
    require_even_split(settings, config)
    settings = auto_settings.fill_defaults(settings, config, stored_dtype(folder))
    drafts = read_drafts(settings, folder, config)
    stages = [_models_of(shard, config, drafts) for shard in Shard.stages_of(settings)]
    weights = max(sum(weight_bytes(settings, *model) for model in models) for models in stages)
    overhead_bytes = _gpu_overhead_bytes(settings, config) if settings.device == "cuda" else process_bytes()
    if memory_bytes is None and (settings.device == "cpu" or not auto_settings.why_no_gpu()):
        pool_bytes = fit_host_memory(settings, config, drafts, host_memory(), others_bytes)
        settings = replace(settings, kv_cache_memory=pool_bytes)
    elif settings.device == "cpu":
        overhead_bytes += _CONTAINER_SPARE_BYTES + sum(_offload_needs(settings).values())
    if settings.device == "cuda":
        overhead_bytes += _adapter_slots_bytes(settings, config, memory_bytes)
    pool_bytes = _pool_bytes(settings, memory_bytes, weights + others_bytes, overhead_bytes)
    groups, context_tokens = config.cache_groups, settings.max_model_len
    costs = [CacheCosts.of(settings, *models) for models in stages]
    size = CacheSize(*map(min, zip(*(each.divide(settings, pool_bytes) for each in costs), strict=True)))
    assert context_tokens
    longest_tokens = longest_sequence(settings, config, size)
    require_room(compressed_spec(settings, config), longest_tokens)
    tokens_per_page = groups.tokens_per_page(longest_tokens, settings.block_size)
    # One of the sequences may be in its prefill, and hold a step's tokens beyond its windows.
    spare_pages = size.pages - groups.pages_for(context_tokens, settings.block_size, max_budget_tokens(settings))
    sequences = max(0, 1 + spare_pages // groups.pages_for(context_tokens, settings.block_size))
    return MemoryPlan(
        device=settings.device,
        dtype=config.scheme.name if config.scheme else settings.quantization or settings.dtype,
        kv_cache_dtype=settings.kv_cache_dtype,
        weight_bytes=weights,
        other_models_bytes=others_bytes,
        overhead_bytes=overhead_bytes,
        kv_cache_memory=pool_bytes,
        kv_bytes_per_token=max(each.page_bytes for each in costs) / tokens_per_page,
        kv_capacity_tokens=int(size.pages * tokens_per_page),
        max_num_seqs=size.rows or settings.max_num_seqs or 1,
        context_tokens=context_tokens,
        concurrent_sequences=min(sequences, size.rows or sequences),
        longest_sequence_tokens=longest_tokens,
        state_bytes=max(each.state_bytes for each in costs),
        state_snapshots=size.snapshots,
    )


def _gpu_overhead_bytes(settings: Settings, config: ModelConfig) -> int:
    """An estimate: a layer's activations in the largest step, twice, and the logits and penalty counts of every row."""
    intermediate = max(layer.mlp.active_parameters // (3 * config.hidden_size) for layer in config.layers)
    heads = max(layer.attention.pair_parameters for layer in config.layers) // settings.tensor_parallel_size
    step_bytes = max_budget_tokens(settings) * (16 * config.hidden_size + max(6 * intermediate, 4 * heads))
    hidden_bytes = 2 * max_budget_tokens(settings) * config.hidden_size  # kept for the LM head
    if settings.pipeline_parallel_size > 1:
        hidden_bytes *= 1 + settings.pipeline_parallel_size  # and received for each step in flight
    if settings.kv_compression != "off":
        hidden_bytes += max_budget_tokens(settings) * config.pair_parameters  # every layer's queries, in 16 bits
    return _CUDA_GRAPH_BYTES + 2 * step_bytes + hidden_bytes + 16 * (settings.max_num_seqs or 1) * config.vocab_size


def _adapter_slots_bytes(settings: Settings, config: ModelConfig, memory_bytes: int | None) -> int:
    if memory_bytes is None:
        memory_bytes = 0 if auto_settings.why_no_gpu() else torch.cuda.mem_get_info()[1]
    return adapter_slots.on_gpu(settings, config, memory_bytes) * adapter_slots.slot_bytes(settings, config)


def _pool_bytes(settings: Settings, memory_bytes: int | None, weight_bytes: int, overhead_bytes: int) -> int:
    if memory_bytes is None and settings.kv_cache_memory:
        return settings.kv_cache_memory
    if memory_bytes is None:
        if auto_settings.why_no_gpu():
            raise StartupError("give the GPU's size with --memory, such as --memory 80GB")
        memory_bytes = torch.cuda.mem_get_info()[1]
    usable_bytes = int(memory_bytes * (settings.gpu_memory_utilization or 1 if settings.device == "cuda" else 1))
    left_bytes = usable_bytes - weight_bytes - overhead_bytes
    if left_bytes < (settings.kv_cache_memory or 1):
        needs = {"weights": weight_bytes, "overhead": overhead_bytes, "KV cache": settings.kv_cache_memory or 0}
        terms = " + ".join(f"{format_size(size)} of {name}" for name, size in needs.items() if size)
        raise StartupError(
            f"the model does not fit: it needs {terms}, but the limit is {format_size(usable_bytes)}; "
            "try --quantization, --tensor-parallel-size, or more --memory"
        )
    return settings.kv_cache_memory or left_bytes
