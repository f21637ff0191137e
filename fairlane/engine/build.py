"""Puts an engine together from settings: backend, weights, KV pool and token budget."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from fairlane.config import Settings
from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.batch import Batch
from fairlane.engine.forecast import Speed
from fairlane.engine.machine import free_memory_bytes, usable_cores
from fairlane.engine.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from fairlane.engine.models.loader import Loader
from fairlane.engine.models.spec import ModelSpec
from fairlane.engine.pages import PagePool
from fairlane.engine.plan import Chunk, History, StepPlan
from fairlane.engine.runner import Runner
from fairlane.engine.scheduler import Scheduler
from fairlane.errors import StartupError
from fairlane.messages import Sampling

logger = logging.getLogger(__name__)

TARGET_STEP_S = 0.1  # a new request waits for the step in hand, so this bounds what others can cost it
_MOST_BUDGET_TOKENS = 2048
_LEAST_PREFILL_TOKENS = 16  # in a step in which every row decodes
_PROBE_TOKENS = 64
_MOST_DEFAULT_KV_BYTES = 4 << 30


@dataclass(frozen=True)
class EngineParts:
    scheduler: Scheduler
    runner: Runner
    settings: Settings  # with every `auto` and None of the engine's filled in
    kv_capacity_tokens: int
    context_tokens: int  # the longest sequence that both the model and the pool can take


def build_engine(settings: Settings, folder: Path, spec: ModelSpec) -> EngineParts:
    checkpoint: Checkpoint = DummyCheckpoint() if settings.load_format == "dummy" else SafetensorsCheckpoint(folder)
    settings = _resolve(settings, spec, checkpoint)
    pool = PagePool(_page_count(settings, spec), settings.block_size)
    capacity_tokens = pool.page_count * pool.page_tokens
    context_tokens = min(settings.max_model_len or spec.context_tokens, capacity_tokens)
    if context_tokens != settings.max_model_len:
        logger.warning("The KV pool limits the context to %d tokens; raise --kv-cache-memory for more", context_tokens)

    backend = _backend(settings)
    least_budget = settings.max_num_seqs + _LEAST_PREFILL_TOKENS
    decoder = Loader(
        spec,
        checkpoint,
        backend,
        context_tokens=context_tokens,
        page_count=pool.page_count,
        page_tokens=pool.page_tokens,
    ).load()
    batch = Batch(
        max_tokens=settings.max_num_batched_tokens or max(_MOST_BUDGET_TOKENS, least_budget),
        max_rows=settings.max_num_seqs,
        max_pages=pool.pages_for(context_tokens),
    )
    runner = Runner(decoder, batch, pruning=settings.candidate_pruning)
    probe_tokens = min(_PROBE_TOKENS, batch.max_tokens, context_tokens)
    token_s = _time_step(runner, pool, probe_tokens, spec.vocab_size) / probe_tokens
    budget_tokens = settings.max_num_batched_tokens or min(
        batch.max_tokens, max(least_budget, round(TARGET_STEP_S / token_s))
    )
    scheduler = Scheduler(
        pool,
        rows=settings.max_num_seqs,
        budget_tokens=budget_tokens,
        context_tokens=context_tokens,
        queue_depth=settings.max_queue_depth,
        speed=Speed(token_s, step_s=_time_step(runner, pool, 1, spec.vocab_size)),
    )
    settings = replace(settings, max_num_batched_tokens=budget_tokens)
    return EngineParts(scheduler, runner, settings, capacity_tokens, context_tokens)


def _resolve(settings: Settings, spec: ModelSpec, checkpoint: Checkpoint) -> Settings:
    if (settings.max_model_len or 0) > spec.context_tokens:
        raise StartupError(f"--max-model-len {settings.max_model_len} exceeds this model's {spec.context_tokens}")
    return replace(
        settings,
        device="cpu",
        backend="cpu" if settings.backend == "auto" else settings.backend,
        dtype=str(checkpoint.dtype).removeprefix("torch.") if settings.dtype == "auto" else settings.dtype,
        kv_cache_dtype="float16" if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
        threads=settings.threads or usable_cores(),
        max_model_len=settings.max_model_len or spec.context_tokens,
        kv_cache_memory=settings.kv_cache_memory or min(_MOST_DEFAULT_KV_BYTES, free_memory_bytes() // 4),
    )


def _page_count(settings: Settings, spec: ModelSpec) -> int:
    dtype: torch.dtype = getattr(torch, settings.kv_cache_dtype)
    page_bytes = spec.kv_numbers_per_token * settings.block_size * dtype.itemsize
    pool_bytes = settings.kv_cache_memory or 0
    if pool_bytes < page_bytes:
        raise StartupError(f"--kv-cache-memory {pool_bytes} bytes is less than one KV page, which takes {page_bytes}")
    if pool_bytes > (free_bytes := free_memory_bytes()):
        raise StartupError(f"--kv-cache-memory {pool_bytes >> 20}MiB exceeds the {free_bytes >> 20}MiB that are free")
    # The cap keeps the bookkeeping small when the model is tiny.
    return min(pool_bytes // page_bytes, 1 << 20)


def _backend(settings: Settings) -> Backend[Any, Any]:
    dtype, kv_dtype, threads = (
        getattr(torch, settings.dtype),
        getattr(torch, settings.kv_cache_dtype),
        settings.threads or 1,
    )
    torch.set_num_threads(threads)
    if settings.backend == "reference":
        return ReferenceBackend(dtype, kv_dtype)
    logger.info("Loading the CPU kernels; the first start compiles them, which takes some seconds")
    from fairlane.engine.backends.cpu.backend import CpuBackend  # importing it is what compiles them

    return CpuBackend(dtype, kv_dtype, threads)


def _time_step(runner: Runner, pool: PagePool, tokens: int, vocab_size: int) -> float:
    """Runs a prefill a few times, on pages that are still blank, and returns its best time in seconds."""
    prompt = [token % vocab_size for token in range(tokens)]
    history = History(Sampling(max_tokens=1), prompt, ())
    plan = StepPlan([Chunk(0, 0, prompt, range(pool.pages_for(tokens)), samples=True, history=history)])
    times_s: list[float] = []
    while len(times_s) < 3 and sum(times_s) < 2:
        began = time.perf_counter()
        runner.forward(plan)
        if runner.sample().failed_rows:
            raise StartupError("the model's logits are not finite: its weights are damaged, or overflow --dtype")
        times_s.append(time.perf_counter() - began)
    return min(times_s)
