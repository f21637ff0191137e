"""From a model folder to a runner, for the whole model or for this rank's shard. gpu.py adds the GPU's runner."""

import logging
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
from fairlane.engine.models.loader import is_local_tensor, load_model, read_config
from fairlane.engine.runner.cpu import CpuRunner
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.startup import auto_settings
from fairlane.engine.startup.cache_size import CacheSize
from fairlane.engine.startup.token_budget import max_budget_tokens
from fairlane.engine_api import MAX_DRAFT_TOKENS
from fairlane.errors import StartupError
from fairlane.model_folder import find_model, read_vocabulary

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


def find_draft_model(settings: Settings, main_folder: Path, main_config: ModelConfig) -> tuple[Path, ModelConfig]:
    """Finds the draft model, and checks that its token ids mean what the main model's do."""
    name = settings.draft_model or ""
    folder = find_model(name, weights=False)
    config = read_config(folder).as_draft()
    if read_vocabulary(folder) != read_vocabulary(main_folder):
        raise StartupError(f"--draft-model {name} has another tokenizer than the main model; choose one of its family")
    if config.vocab_size != main_config.vocab_size:
        raise StartupError(
            f"--draft-model {name} has vocab_size {config.vocab_size}, "
            f"and needs the main model's {main_config.vocab_size}"
        )
    return find_model(name, weights=settings.load_format != "dummy"), config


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
    return CpuRunner(model, new_input_batch(settings, source.config), pruning=settings.candidate_pruning)
