"""From a model folder to a runner, for the whole model or for this rank's shard. gpu.py adds the GPU's runner."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from fairlane.config import Settings
from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.distributed.communicator import SINGLE_PROCESS, Communicator
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.features import Features
from fairlane.engine.models.heads.base import Head, HeadConfig
from fairlane.engine.models.heads.registry import load_head
from fairlane.engine.models.loader import is_local_tensor, load_model
from fairlane.engine.runner.cpu import CpuRunner
from fairlane.engine.runner.head import CpuHeadRunner
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.startup import auto_settings
from fairlane.engine.startup.cache_size import CacheSize
from fairlane.engine.startup.token_budget import max_budget_tokens
from fairlane.engine_api import MAX_DRAFT_TOKENS

logger = logging.getLogger(__name__)


class ModelSource(NamedTuple):
    """A model that is ready to load."""

    config: ModelConfig
    checkpoint: Checkpoint
    communicator: Communicator = SINGLE_PROCESS
    adapter_slots: int = 0
    saves_queries: bool = False  # for KV compression


def open_model(
    settings: Settings, folder: Path, config: ModelConfig, communicator: Communicator = SINGLE_PROCESS
) -> ModelSource:
    if settings.load_format == "dummy":
        return ModelSource(config, DummyCheckpoint(config.hf, config.scheme, settings.device), communicator)
    checkpoint = SafetensorsCheckpoint(
        folder, config.scheme, partial(is_local_tensor, config, communicator.shard), quiet=bool(communicator.shard.rank)
    )
    return ModelSource(config, checkpoint, communicator)


def limit_context(settings: Settings, config: ModelConfig, max_tokens: int | None = None) -> Settings:
    """Cuts `max_model_len` to the model's context; a draft model's may be shorter than the main model's."""
    limits = settings.max_model_len, config.context_tokens, max_tokens
    return replace(settings, max_model_len=min(filter(None, limits)))


def new_input_batch(settings: Settings, config: ModelConfig) -> InputBatch:
    assert settings.max_num_seqs
    assert settings.max_model_len
    return InputBatch(
        max_tokens=max_budget_tokens(settings),
        max_rows=settings.max_num_seqs,
        page_tokens=settings.block_size,
        groups=len(config.cache_groups),
        max_drafts=2 * MAX_DRAFT_TOKENS,
        max_pages=-(-settings.max_model_len // settings.block_size),
    )


def load_weights(
    settings: Settings, source: ModelSource, backend: Backend[Any, Any], size: CacheSize, pages: Tensor | None = None
) -> CausalLM:
    assert settings.max_model_len
    model = load_model(
        source.config,
        source.checkpoint,
        source.communicator,
        backend,
        formats=auto_settings.weight_formats(settings),
        kv_dtype=auto_settings.kv_cache_dtype(settings),
        page_tokens=settings.block_size,
        max_positions=settings.max_model_len,
    )
    model.cache.allocate(size.pages, size.state_slots, pages)
    if source.saves_queries:
        model.cache.save_queries(max_budget_tokens(settings))
    if source.adapter_slots:
        model.allocate_adapters(source.adapter_slots, settings.max_lora_rank)
    return model


def cpu_backend(settings: Settings) -> Backend[Any, Any]:
    if settings.backend == "reference":
        return ReferenceBackend()
    logger.info("Loading the CPU kernels; the first start compiles them, which takes some seconds")
    from fairlane.engine.backends.cpu.backend import CpuBackend
    from fairlane.engine.backends.cpu.instructions import choose_activations

    return CpuBackend(settings.threads or 1, choose_activations(settings))


def load_cpu_runner(
    settings: Settings, source: ModelSource, backend: Backend[Any, Any], size: CacheSize, pages: Tensor | None = None
) -> CpuRunner:
    model = load_weights(settings, source, backend, size, pages)
    return CpuRunner(model, input_batch_for(settings, model), pruning=settings.candidate_pruning)


def load_cpu_runners(
    models: Sequence[tuple[Settings, ModelSource]], backend: Backend[Any, Any], size: CacheSize, pages: Sequence[Tensor]
) -> tuple[CpuRunner, CpuRunner | CpuHeadRunner | None]:
    """The model's, and that of its draft model or head."""
    runner = load_cpu_runner(*models[0], backend, size, pages[0])
    if len(models) == 1:
        return runner, None
    if isinstance(models[1][1].config, HeadConfig):
        return runner, CpuHeadRunner(*load_head_parts(*models[1], runner.model, size, pages[1]))
    return runner, load_cpu_runner(*models[1], backend, size, pages[1])


def input_batch_for(settings: Settings, model: CausalLM) -> InputBatch:
    """Also gives a model that has a draft head the buffer for its features, which is as large as a batch."""
    batch = new_input_batch(settings, model.config)
    if model.config.taps.layers and model.communicator.shard.rank == 0:
        model.features = Features(model.backend, model.config.taps, model.config.hidden_size, batch)
    return batch


def load_head_parts(
    settings: Settings, source: ModelSource, target: CausalLM, size: CacheSize, pages: Tensor
) -> tuple[Head, Features, InputBatch]:
    """What either kind of head runner is made from."""
    assert isinstance(source.config, HeadConfig)
    assert target.features
    if settings.backend == "cpu" and settings.dtype != "float32" and source.config.kind != "mtp":
        # Reading its weights bounds a head, and their rounding can change only its guesses.
        settings = replace(settings, quantization=settings.quantization or "int8")
    head = load_head(source.config, source.checkpoint, target, auto_settings.weight_formats(settings))
    head.cache.allocate(size.pages, 0, pages)
    return head, target.features, new_input_batch(settings, source.config)
