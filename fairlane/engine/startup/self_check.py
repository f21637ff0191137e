"""Checks a backend against the reference, and CUDA graphs against eager launches.

A GPU is checked at each start, and any backend by `fairlane doctor`. Both runners get the same requests, whose tokens a
logit bias fixes, and the logprobs that they report are compared.
"""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from fairlane.config import Settings
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.models.checkpoint import DummyCheckpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.features import NO_TAPS
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.startup.cache_size import CacheSize, longest_sequence, new_kv_cache
from fairlane.engine.startup.runners import ModelSource, load_cpu_runner
from fairlane.engine.startup.token_budget import max_budget_tokens
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import ModelRunner
from fairlane.engine_api import EngineRequest, SamplingParams
from fairlane.errors import StartupError

if TYPE_CHECKING:
    from fairlane.engine.runner.gpu import GpuRunner

LONG_PROMPT_TOKENS = 300  # enough for attention's prefill tiles and for split-KV
_MINIATURE = {"max_num_seqs": 4, "max_num_batched_tokens": 256, "max_model_len": 512}
_MIN_REPLY_TOKENS = 5
_GRAPH_TOLERANCE = 0.1  # the same kernels on the same numbers should not differ at all
# By what is stored in FP8, as a fraction of the mean gap between a random token's logprob and the top one. Emulated on
# an 8B Llama's shape, bfloat16's rounding alone gives 0.002, and FP8 weights give 0.03.
_REFERENCE_TOLERANCE = {"nothing": 0.025, "kv": 0.05, "weights": 0.12}

Logprobs = dict[str, list[float]]


def miniature(config: ModelConfig) -> ModelConfig:
    """One of each kind of layer, with the real attention shapes, small enough for the reference on the CPU."""
    layers = []
    for layer in dict.fromkeys(config.layers):
        size = min(layer.mlp.intermediate_size, 64 if layer.mlp.experts else 1024)
        layers.append(
            replace(layer, mlp=replace(layer.mlp, intermediate_size=size, shared_size=min(layer.mlp.shared_size, 1024)))
        )
    return replace(config, vocab_size=min(config.vocab_size, 5000), layers=(*layers, layers[0]), taps=NO_TAPS)


def check_kernels(
    settings: Settings, config: ModelConfig, load: Callable[[Settings, ModelSource, CacheSize], ModelRunner]
) -> None:
    """`load` makes the runner under test, with a cache of the given size."""
    settings = structs.replace(settings, **_MINIATURE)
    config = replace(miniature(config), context_tokens=_MINIATURE["max_model_len"])
    rows = _MINIATURE["max_num_seqs"]
    pages = len(config.cache_groups) * (2 * -(-config.context_tokens // settings.block_size) + rows)
    size = CacheSize(pages, rows, rows) if config.is_recurrent else CacheSize(pages)
    reference = load_cpu_runner(
        settings, ModelSource(config, DummyCheckpoint(config.hf, config.scheme)), ReferenceBackend(), size
    )
    runner = load(settings, ModelSource(config, DummyCheckpoint(config.hf, config.scheme)), size)
    fp8 = "weights" if settings.quantization else "kv" if settings.kv_cache_dtype == "fp8" else "nothing"
    SelfCheck(settings, config, size).check_kernels(runner, reference, fp8=fp8)


def pages_needed(settings: Settings, config: ModelConfig) -> int:
    """For all of a self-check's requests to run at once."""
    rows = settings.max_num_seqs or 1
    reply_tokens = _MIN_REPLY_TOKENS + rows // 8 + 8
    lengths = [LONG_PROMPT_TOKENS + reply_tokens] * 2 + [reply_tokens] * rows
    return len(config.cache_groups) * sum(-(-tokens // settings.block_size) for tokens in lengths)


class SelfCheck:
    """Requests that end one after another, so that the batch shrinks through the CUDA graphs' buckets.

    One more only has its prompt scored.
    """

    def __init__(
        self, settings: Settings, config: ModelConfig, size: CacheSize, pages: Sequence[int] | None = None
    ) -> None:
        """It touches only `pages`, if they are given."""
        budget_tokens, vocab_size = max_budget_tokens(settings), config.vocab_size
        rows = min(size.rows or settings.max_num_seqs or 1, budget_tokens)
        context_tokens = longest_sequence(settings, config, size._replace(pages=len(pages)) if pages else size)
        self._on_gpu = settings.backend == "triton"
        self._new_kv_cache = partial(new_kv_cache, settings, config, size, pages=pages)
        self._limits = rows, budget_tokens, context_tokens
        rng = random.Random(0)
        self._requests = []
        for row in range(rows):
            endings_before = (rows - 1 - row) // 8 + max(0, min(4, rows - 1) - row)  # the last few end one by one
            reply_tokens = min(_MIN_REPLY_TOKENS + endings_before, context_tokens - 1)
            prompt_tokens = min(row % 3 + 1 if row else LONG_PROMPT_TOKENS, context_tokens - reply_tokens)
            prompt = rng.choices(range(vocab_size), k=prompt_tokens)
            sampling = SamplingParams(reply_tokens, 0, logit_bias={rng.randrange(vocab_size): 1e4}, top_logprobs=1)
            self._requests.append(EngineRequest(str(row), "", prompt, sampling, (str(row),), reply_tokens))
        prompt = rng.choices(range(vocab_size), k=min(LONG_PROMPT_TOKENS // 4, context_tokens))
        self._requests.append(EngineRequest("scored", "", prompt, SamplingParams(0, prompt_logprobs=1), (), 0))

    def check_graphs(self, runner: "GpuRunner") -> None:
        replayed = self._run(runner)
        runner.use_cuda_graphs = False
        eager = self._run(runner)
        runner.use_cuda_graphs = True
        error = max(max(errors) for errors in _errors(replayed, eager))
        self._require(error <= _GRAPH_TOLERANCE, f"CUDA graphs and eager launches differ by {error:.3g} in a logprob")

    def check_kernels(self, runner: ModelRunner, reference: ModelRunner, *, fp8: str) -> None:
        """Compares each request's median error, as rounding may send a token to another expert."""
        expected = self._run(reference)
        spread = statistics.fmean(statistics.fmean(own[1::2]) - statistics.fmean(own[::2]) for own in expected.values())
        error = max(map(statistics.median, _errors(self._run(runner), expected))) / spread
        self._require(
            error <= _REFERENCE_TOLERANCE[fp8],
            f"the kernels and the reference differ by {error:.1%} of the spread of their logprobs",
        )

    def _run(self, runner: ModelRunner) -> Logprobs:
        """By request: for each token, its logprob and then the top token's."""
        rows, budget, context = self._limits
        scheduler = Scheduler(self._new_kv_cache(), rows=rows, budget_tokens=budget, context_tokens=context)
        step_loop = StepLoop(scheduler, runner)
        logprobs = defaultdict[str, list[float]](list)
        deltas = [delta for request in self._requests for delta in scheduler.add(request)]
        while step_loop.has_work:
            deltas += step_loop.step()
        for delta in deltas:
            self._require(
                not delta.finish or delta.finish.reason == "length", "a step failed, or its logits are not finite"
            )
            if delta.prompt_logprobs:
                logprobs[delta.request_id] += delta.prompt_logprobs.logprobs
            for token in delta.tokens:
                logprobs[delta.request_id] += [token.logprob or 0, token.top_logprobs[0][1]]
        return logprobs

    def _require(self, passed: bool, fault: str) -> None:
        if not passed and self._on_gpu:
            raise StartupError(
                f"the GPU's self-check failed, so it is not safe to serve: {fault}; "
                "`make gpu-check` shows which kernel is at fault, and --device cpu serves without the GPU"
            )
        if not passed:
            raise StartupError(f"{fault}; --backend reference serves without these kernels")


def _errors(ours: Logprobs, theirs: Logprobs) -> list[list[float]]:
    """By request and token."""
    each = [[abs(a - b) for a, b in zip(ours[name], theirs[name], strict=True)] for name in theirs]
    return [list(map(max, errors[::2], errors[1::2])) for errors in each]
