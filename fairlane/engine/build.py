"""Puts an engine together from settings: backend, weights, KV pool and token budget."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from msgspec.structs import replace

from fairlane.config import Settings
from fairlane.engine import assembly, placement
from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.forecast import Speed
from fairlane.engine.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from fairlane.engine.models.spec import ModelSpec
from fairlane.engine.pages import PagePool
from fairlane.engine.plan import Chunk, History, StepPlan, StepRunner
from fairlane.engine.runner import Runner
from fairlane.engine.scheduler import Scheduler
from fairlane.errors import StartupError
from fairlane.messages import Sampling

if TYPE_CHECKING:
    from fairlane.engine.device.runner import DeviceRunner

logger = logging.getLogger(__name__)

TARGET_STEP_S = 0.1  # a new request waits for the step in hand, so this bounds what others can cost it
_PROBE_TOKENS = {"cpu": 64, "cuda": 2048}  # enough that a step's time is mostly its tokens'


@dataclass(frozen=True)
class EngineParts:
    scheduler: Scheduler
    runner: "Runner | DeviceRunner"
    settings: Settings  # with every `auto` and None of the engine's filled in
    kv_capacity_tokens: int
    context_tokens: int  # the longest sequence that both the model and the pool can take
    interpreted: bool  # a step may then take minutes


def build_engine(settings: Settings, folder: Path, spec: ModelSpec) -> EngineParts:
    settings = placement.place(settings)
    dummy = settings.load_format == "dummy"
    checkpoint: Checkpoint = DummyCheckpoint(settings.device) if dummy else SafetensorsCheckpoint(folder)
    settings = placement.resolve(settings, spec, checkpoint.dtype)
    torch.set_num_threads(settings.threads or 1)
    runner, pool_bytes = _start_runner(settings, spec, checkpoint)

    pool = PagePool(assembly.page_count(pool_bytes, runner.decoder.page_bytes), settings.block_size)
    capacity_tokens = pool.page_count * pool.page_tokens
    context_tokens = min(settings.max_model_len or spec.context_tokens, capacity_tokens)
    if context_tokens != settings.max_model_len:
        logger.warning("The KV pool limits the context to %d tokens; raise --kv-cache-memory for more", context_tokens)
    interpreted = settings.backend == "triton" and settings.device == "cpu"
    speed, budget_tokens = Speed(), runner.max_tokens
    if not interpreted:
        probe_tokens = min(_PROBE_TOKENS[settings.device], runner.max_tokens, context_tokens)
        speed.token_s = _time_step(runner, pool, probe_tokens, spec.vocab_size) / probe_tokens
        speed.step_s = _time_step(runner, pool, 1, spec.vocab_size)
        budget_tokens = settings.max_num_batched_tokens or min(
            budget_tokens, max(assembly.least_budget_tokens(settings), round(TARGET_STEP_S / speed.token_s))
        )
    scheduler = Scheduler(
        pool,
        rows=settings.max_num_seqs or 1,
        budget_tokens=budget_tokens,
        context_tokens=context_tokens,
        queue_depth=settings.max_queue_depth,
        speed=speed,
    )
    settings = replace(settings, max_num_batched_tokens=budget_tokens, kv_cache_memory=pool_bytes)
    return EngineParts(scheduler, runner, settings, capacity_tokens, context_tokens, interpreted)


def _start_runner(settings: Settings, spec: ModelSpec, checkpoint: Checkpoint) -> tuple["Runner | DeviceRunner", int]:
    """Also returns the bytes of its pool. A backend is imported only when it is used, as importing it is slow."""
    if settings.backend == "triton":
        from fairlane.engine.device import build, seam

        if settings.device == "cuda":
            return build.start_on_gpu(settings, spec, checkpoint, seam.CudaDevice())
    pool_bytes = settings.kv_cache_memory or 0
    pages = assembly.page_count(pool_bytes, len(spec.layers) * assembly.kv_layout(settings, spec).page_bytes)
    settings = replace(settings, max_model_len=min(settings.max_model_len or 0, pages * settings.block_size))
    if settings.backend == "triton":
        logger.warning("Triton's kernels are interpreted: this is for testing, and a step takes seconds or minutes")
        return build.load_runner(settings, spec, checkpoint, seam.InterpretedDevice(), pages), pool_bytes
    decoder = assembly.load_decoder(settings, spec, checkpoint, _host_backend(settings), pages)
    return assembly.host_runner(settings, decoder), pool_bytes


def _host_backend(settings: Settings) -> Backend[Any, Any]:
    dtype = getattr(torch, settings.dtype)
    if settings.backend == "reference":
        return ReferenceBackend(dtype, quantized=settings.quantization == "fp8")
    logger.info("Loading the CPU kernels; the first start compiles them, which takes some seconds")
    from fairlane.engine.backends.cpu.backend import CpuBackend

    return CpuBackend(dtype, settings.threads or 1)


def _time_step(runner: StepRunner, pool: PagePool, tokens: int, vocab_size: int) -> float:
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
