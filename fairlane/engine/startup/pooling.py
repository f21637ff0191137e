"""Builds the loop of an embedding or reranking model: memory check, weights, pooler and a first timing."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

import torch

from fairlane.config import Settings
from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.encoder import EncoderBatch
from fairlane.engine.backends.torch_pooling import TorchPoolingBackend
from fairlane.engine.distributed.communicator import SINGLE_PROCESS
from fairlane.engine.layers.context import LayerContext, NamedTensors
from fairlane.engine.layers.embedding import LM_HEAD
from fairlane.engine.machine import free_memory_bytes, host_memory, process_bytes
from fairlane.engine.models.bert import BertConfig, BertModel, classifier_layers
from fairlane.engine.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.hf_config import HFConfig
from fairlane.engine.models.loader import load_model
from fairlane.engine.pooling.jobs import ScratchPages
from fairlane.engine.pooling.loop import PoolingLoop
from fairlane.engine.pooling.piece import Piece, PoolingRunner
from fairlane.engine.pooling.planner import StepLimits
from fairlane.engine.pooling.pooler import DenseModule, Module, Pooler, normalize
from fairlane.engine.pooling.runner import DecoderRunner, EncoderRunner
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.startup import auto_settings
from fairlane.engine.startup.pooling_plan import PoolingPlan, plan_pooling
from fairlane.engine.startup.runners import cpu_backend
from fairlane.engine.startup.shared_device import SharedDevice
from fairlane.engine_api import Capacity, PoolingInput
from fairlane.pooling_config import Activation, Dense, PoolingConfig

logger = logging.getLogger(__name__)

_MAX_PIECES: Final = 256  # in one step
_TIMED_TOKENS: Final = {"cpu": 64, "cuda": 512}
_TIMINGS: Final = 3
_LONG_STEP_S: Final = 5.0


@dataclass(frozen=True)
class PoolingParts:
    loop: PoolingLoop
    settings: Settings  # with what was on `auto` filled in
    capacity: Capacity
    context_tokens: int  # of one input
    vocab_size: int
    buffer_bytes: int  # for activations, and a decoder's KV

    def close(self) -> None:
        self.loop.close()
        if self.settings.device == "cuda":
            torch.cuda.empty_cache()


class _Loaded(NamedTuple):
    runner: PoolingRunner
    weight_bytes: int
    attention_tokens: float  # as the cost model counts pairs: each token with those before it
    classifier: tuple[Module, ...] = ()


class _WithoutHead(SafetensorsCheckpoint):
    """A decoder's LM head is not loaded, even if it was saved."""

    def __contains__(self, name: str) -> bool:
        return not name.startswith(LM_HEAD) and super().__contains__(name)


def build_pooling(
    settings: Settings, folder: Path, pooling: PoolingConfig, shared: SharedDevice | None = None
) -> PoolingParts:
    """It may run on any thread, while other models serve."""
    settings = auto_settings.select_device(settings)
    shared = shared or SharedDevice()
    plan = plan_pooling(settings, folder, pooling, _free_bytes(settings, shared))
    settings, model = plan.settings, plan.model
    if plan.context_tokens < plan.full_context_tokens:
        logger.warning(
            "The KV pool limits an input to %d tokens; raise --kv-cache-memory for more", plan.context_tokens
        )
    shared.set_torch_threads(settings)
    if isinstance(model, BertConfig):
        hf: HFConfig = model
        loaded = _load_encoder(plan, model, folder, pooling)
    else:
        hf = model.hf
        loaded = _load_decoder(plan, model, folder)
    modules: list[Module] = [
        _load_dense(settings, hf, each) if isinstance(each, Dense) else normalize for each in pooling.modules
    ]
    cost_model = _measure(plan, loaded, shared)
    if not plan.pages:
        _warn_of_long_steps(cost_model, plan.context_tokens)
    loop = PoolingLoop(
        loaded.runner,
        Pooler(pooling.modes, [*loaded.classifier, *modules], pooling.dimensions),
        cost_model,
        StepLimits(plan.step_tokens, _MAX_PIECES, settings.max_num_batched_tokens),
        context_tokens=plan.context_tokens,
        queue_depth=settings.max_queue_depth + 1,  # and the one that runs
        pages=ScratchPages(plan.pages, settings.block_size) if plan.pages else None,
    )
    capacity = Capacity(0, 0, loaded.weight_bytes)
    return PoolingParts(
        loop, settings, capacity, plan.context_tokens, hf.vocab_size, plan.activation_bytes + plan.kv_bytes
    )


def _free_bytes(settings: Settings, shared: SharedDevice) -> int:
    """The host counts the KV arena as free until it is touched, but it is promised."""
    if settings.device == "cuda":
        return torch.cuda.mem_get_info()[0]
    promised_bytes = process_bytes() + shared.others_bytes + (shared.arena.size_bytes if shared.arena else 0)
    return min(free_memory_bytes(), host_memory().free_bytes - promised_bytes)


def _load_encoder(plan: PoolingPlan, hf: BertConfig, folder: Path, pooling: PoolingConfig) -> _Loaded:
    settings = plan.settings
    checkpoint: Checkpoint = DummyCheckpoint(hf)
    if settings.load_format != "dummy":
        checkpoint = SafetensorsCheckpoint(folder, is_wanted=lambda name: not hf.is_unused(name), quiet=True)
    formats = auto_settings.weight_formats(settings)
    ctx = LayerContext(_encoder_backend(settings), SINGLE_PROCESS, checkpoint, formats, torch.float32, 1, 0)
    model = BertModel(ctx, hf)
    classifier: tuple[Module, ...] = ()
    if pooling.task == "rerank":
        first, second = (layer.name for layer in classifier_layers(ctx, hf))
        classifier = (
            _dense(checkpoint, first, hf.hidden_size, hf.hidden_size, "Tanh"),
            _dense(checkpoint, second, hf.hidden_size, 1, pooling.score_activation),
        )
    checkpoint.finish()
    with torch.device(settings.device):
        batch = EncoderBatch(max_tokens=plan.step_tokens, max_rows=_MAX_PIECES)
    return _Loaded(EncoderRunner(model, batch), model.weight_bytes, hf.attention_tokens / 2, classifier)


def _encoder_backend(settings: Settings) -> Backend[Any, Any]:
    if settings.backend != "cpu":
        return TorchPoolingBackend(settings.device)
    logger.info("Loading the CPU kernels; the first start compiles them, which takes some seconds")
    from fairlane.engine.backends.cpu.encoder_backend import CpuEncoderBackend
    from fairlane.engine.backends.cpu.instructions import choose_activations

    return CpuEncoderBackend(settings.threads or 1, choose_activations(settings))


def _load_decoder(plan: PoolingPlan, config: ModelConfig, folder: Path) -> _Loaded:
    settings = plan.settings
    checkpoint: Checkpoint = DummyCheckpoint(config.hf, config.scheme)
    if settings.load_format != "dummy":
        checkpoint = _WithoutHead(folder, config.scheme, lambda name: not name.startswith(LM_HEAD))
    model = load_model(
        config,
        checkpoint,
        SINGLE_PROCESS,
        cpu_backend(settings) if settings.backend == "cpu" else TorchPoolingBackend(settings.device),
        formats=auto_settings.weight_formats(settings),
        kv_dtype=auto_settings.kv_cache_dtype(settings),
        page_tokens=settings.block_size,
        max_positions=plan.context_tokens,
    )
    model.cache.allocate(plan.pages, 0)
    max_pages = -(-plan.context_tokens // settings.block_size)
    with torch.device(settings.device):
        batch = BatchLayout(max_tokens=plan.step_tokens, max_rows=_MAX_PIECES, max_pages=max_pages)
    return _Loaded(DecoderRunner(model, batch, settings.block_size), model.weight_bytes, config.attention_tokens)


def _load_dense(settings: Settings, hf: HFConfig, dense: Dense) -> DenseModule:
    is_dummy = settings.load_format == "dummy"
    checkpoint: Checkpoint = DummyCheckpoint(hf) if is_dummy else SafetensorsCheckpoint(dense.folder, quiet=True)
    module = _dense(checkpoint, "linear", dense.inputs, dense.outputs, dense.activation, has_bias=dense.has_bias)
    checkpoint.finish()
    return module


def _dense(
    tensors: NamedTensors, name: str, inputs: int, outputs: int, activation: Activation, *, has_bias: bool = True
) -> DenseModule:
    weight = tensors.tensor(f"{name}.weight", outputs, inputs)
    bias = tensors.tensor(f"{name}.bias", outputs) if has_bias else torch.zeros(outputs)
    return DenseModule(weight.float().numpy().copy(), bias.float().numpy().copy(), activation)


def _warn_of_long_steps(cost_model: CostModel, context_tokens: int) -> None:
    """An encoder cannot take an input in chunks."""
    if (step_s := cost_model.prefill_cost(0, context_tokens, 0) * cost_model.token_s) > _LONG_STEP_S:
        logger.warning(
            "An input of %d tokens would hold up all other requests for about %.0f s; --max-model-len bounds that",
            context_tokens,
            step_s,
        )


def _measure(plan: PoolingPlan, loaded: _Loaded, shared: SharedDevice) -> CostModel:
    """Times a step of one token and one of a short input. Every step then corrects the result."""

    def time_s(tokens: int) -> float:
        pages = range(-(-tokens // plan.settings.block_size))
        piece = Piece(PoolingInput([0] * tokens), range(tokens), range(1), pages)
        began_s = time.perf_counter()
        loaded.runner.run([piece])
        return time.perf_counter() - began_s

    tokens = min(_TIMED_TOKENS[plan.settings.device], plan.context_tokens, plan.step_tokens)
    one_s, many_s = (min(shared.in_turn(partial(time_s, count)) for _ in range(_TIMINGS)) for count in (1, tokens))
    step_s = min(one_s, 0.9 * many_s)
    token_s = (many_s - step_s) / tokens
    return CostModel(token_s=token_s, step_s=step_s, pair_s=token_s / loaded.attention_tokens)
