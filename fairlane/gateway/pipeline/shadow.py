"""Shadow traffic: runs some of an alias's requests again on another model, on idle capacity, and compares the replies.

A copy never meets the meter, the ledger or the tenant's metrics, and its text is dropped once it has been compared.
"""

import asyncio
import logging
import os
import random
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, quantiles
from typing import Any, NamedTuple

from msgspec.structs import replace

from fairlane.engine_api import Delta, EngineRequest
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.pipeline.catalogue import Catalogue
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.events import ChoiceDelta
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.output_processor import Choice, create_choices
from fairlane.gateway.pipeline.preprocess import PreparedRequest
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext, TextInput
from fairlane.gateway.tasks import background
from fairlane.tenancy.catalogue import Alias
from fairlane.tenancy.records import BATCH_TIER

logger = logging.getLogger(__name__)

MAX_WAITING = 64
_MAX_WAITING_TOKENS = 1 << 18  # of their prompts
_WORKERS = 2
_WEIGHT = 0.001  # so that batch jobs come first, and no stream waits for a copy's step on another model
_KEPT_COMPARISONS = 1000
_EXTRA_TOKENS = 64  # that a copy may generate beyond twice the original's
_UNLOAD_POLL_S = 0.25


def shadow_tenant(tenant_id: str) -> str:
    """Copies have a queue, grammars and cached pages apart from their tenant's own."""
    return f"{tenant_id}/shadow"


class _Timing(NamedTuple):
    """From a request's first step, so that a copy's wait for idle capacity is left out."""

    first_token_s: float
    total_s: float


class _Comparison(NamedTuple):
    is_equal: bool
    common_share: float
    primary: _Timing
    shadow: _Timing


@dataclass
class _Tally:
    alias: Alias
    compared: int = 0
    dropped: int = 0
    failed: int = 0
    latest: deque[_Comparison] = field(default_factory=lambda: deque(maxlen=_KEPT_COMPARISONS))


@dataclass
class Sample:
    """A request that will be copied, with its first choice's reply so far."""

    tally: _Tally
    prepared: PreparedRequest
    context: RequestContext
    reply: ChoiceDelta = field(default_factory=lambda: ChoiceDelta(0))

    def add(self, deltas: Iterable[ChoiceDelta]) -> None:
        for delta in deltas:
            if delta.index == 0 and not delta.prompt_logprobs:
                self.reply.extend(replace(delta, logprobs=[]))


class ShadowTraffic:
    def __init__(self, catalogue: Catalogue, engine_client: EngineClient) -> None:
        self._catalogue = catalogue
        self._engine_client = engine_client
        self._tallies: dict[str, _Tally] = {}
        self._waiting: deque[Sample] = deque()
        self._arrived = asyncio.Event()

    def sample(self, alias: Alias | None, prepared: PreparedRequest, context: RequestContext) -> Sample | None:
        """Decides whether a request is to be copied."""
        if not (alias and alias.shadow and random.random() < alias.shadow.share):
            return None
        if not prepared.prompts[0].sampling.max_tokens or prepared.prompts[0].echo:
            return None
        return Sample(self._tally(alias), prepared, context)

    def offer(self, sample: Sample) -> None:
        """Once the original has completed."""
        self._waiting.append(sample)
        tokens = sum(each.prepared.prompt_tokens for each in self._waiting)
        if len(self._waiting) > MAX_WAITING or (len(self._waiting) > 1 and tokens > _MAX_WAITING_TOKENS):
            self._waiting.pop().tally.dropped += 1
        self._arrived.set()

    def forget(self, tenant_id: str) -> None:
        self._waiting = deque(sample for sample in self._waiting if sample.context.tenant.id != tenant_id)

    def report(self, alias: Alias) -> dict[str, Any]:
        """Since the alias was last set. Agreement and latency are of the latest comparisons."""
        tally = self._tally(alias)
        latest = tally.latest
        return {
            "compared": tally.compared,
            "dropped": tally.dropped,
            "failed": tally.failed,
            "agreement": fmean(each.is_equal for each in latest) if latest else None,
            "prefix_agreement": fmean(each.common_share for each in latest) if latest else None,
            "primary": _latency([each.primary for each in latest]),
            "shadow": _latency([each.shadow for each in latest]),
        }

    async def run(self) -> None:
        async with background(*(self._work() for _ in range(_WORKERS))) as workers:
            await asyncio.wait(workers)

    def _tally(self, alias: Alias) -> _Tally:
        if alias.name not in self._tallies or self._tallies[alias.name].alias.updated_at < alias.updated_at:
            self._tallies = {name: tally for name, tally in self._tallies.items() if name in self._catalogue.aliases}
            self._tallies[alias.name] = _Tally(alias)
        tally = self._tallies[alias.name]
        return tally if tally.alias == alias else _Tally(alias)  # a request from before the change counts nowhere

    async def _work(self) -> None:
        while True:
            while self._waiting:
                await self._copy(self._waiting.popleft())
            self._arrived.clear()
            await self._arrived.wait()

    async def _copy(self, sample: Sample) -> None:
        tally = sample.tally
        assert tally.alias.shadow
        model = self._catalogue.models.get(tally.alias.shadow.model)
        if not isinstance(model, GenerativeModel) or self._catalogue.aliases.get(tally.alias.name) != tally.alias:
            tally.dropped += 1
            return
        try:
            with model.in_use():
                reply, timing = await self._generate(model, sample)
        except Exception as error:
            if not isinstance(error, GatewayError):
                logger.exception("The shadow copy of request %s failed", sample.context.stats.request_id)
            tally.failed += 1
            return
        texts = _text(sample.reply), _text(reply)
        common_chars = len(os.path.commonprefix(texts))  # noqa: RUF071
        common_share = common_chars / max(map(len, texts)) if any(texts) else 1
        tally.latest.append(_Comparison(texts[0] == texts[1], common_share, _timing(sample.context.stats), timing))
        tally.compared += 1

    async def _generate(self, model: GenerativeModel, sample: Sample) -> tuple[ChoiceDelta, _Timing]:
        tenant = replace(sample.context.tenant, id=shadow_tenant(sample.context.tenant.id), cache_group=None)
        stats = RequestStats("POST", tier=BATCH_TIER)
        context = RequestContext(stats=stats, tenant=tenant, key_id="", tier=BATCH_TIER, aborted=asyncio.Event())
        request = _copy_of(sample)
        model.preprocessor.validate(request)
        (choice,) = create_choices(await model.preprocessor.prepare(request, context), model.served, stats.request_id)
        choice.granted_tokens = choice.prompt.sampling.max_tokens
        deltas: asyncio.Queue[tuple[float, Delta]] = asyncio.Queue()
        engine_request = EngineRequest(
            id=choice.request_id,
            tenant=tenant.id,
            prompt=choice.prompt.tokens,
            sampling=choice.prompt.sampling,
            cache_namespace=context.cache_namespace(request.cache_salt),
            credit_tokens=choice.granted_tokens,
            weight=_WEIGHT,
            tier=BATCH_TIER,
            matcher=choice.matcher,
            model=model.name,
        )
        self._engine_client.submit([engine_request], lambda delta: deltas.put_nowait((time.monotonic(), delta)))
        async with background(self._abort_on_unload(model, choice)):
            return await self._collect(choice, deltas, stats), _timing(stats)

    async def _collect(
        self, choice: Choice, deltas: asyncio.Queue[tuple[float, Delta]], stats: RequestStats
    ) -> ChoiceDelta:
        reply = ChoiceDelta(0)
        while not stats.left_engine_s:
            at_s, delta = await deltas.get()
            stats.first_token_s = stats.first_token_s or at_s
            if output := choice.process(delta):
                reply.extend(output)
            if delta.finish:
                stats.scheduled_s = delta.finish.scheduled_at_s
                stats.left_engine_s = at_s
            elif choice.finish_reason:  # a stop string
                self._engine_client.engine.abort(choice.request_id)
        if choice.finish_reason not in ("stop", "length"):
            raise GatewayError(500, "The copy did not finish.", code="engine_error")
        return reply

    async def _abort_on_unload(self, model: GenerativeModel, choice: Choice) -> None:
        """On a busy server a copy may wait for ever, and must not hold up a drain."""
        while self._catalogue.models.get(model.name) is model:
            await asyncio.sleep(_UNLOAD_POLL_S)
        self._engine_client.engine.abort(choice.request_id)


def _copy_of(sample: Sample) -> GenerationRequest:
    """The first choice, with the same random numbers, so that two copies of one model agree at any temperature."""
    request = sample.prepared.request
    first = sample.prepared.prompts[0].sampling
    sampling = replace(
        request.sampling,
        seed=first.seed,
        max_tokens=min(first.max_tokens, 2 * sample.context.stats.longest_choice_tokens + _EXTRA_TOKENS),
        clamps_max_tokens=True,
        top_logprobs=None,
        prompt_logprobs=None,
    )
    given = request.input
    one_prompt = replace(given, prompts=given.prompts[:1]) if isinstance(given, TextInput) else given
    return replace(request, input=one_prompt, n=1, sampling=sampling)


def _text(reply: ChoiceDelta) -> str:
    return "".join([reply.reasoning, reply.text, *(f"{c.name}({c.arguments})" for c in reply.tool_calls.values())])


def _timing(stats: RequestStats) -> _Timing:
    ended_s = stats.left_engine_s or 0
    began_s = stats.scheduled_s or ended_s
    return _Timing((stats.first_token_s or ended_s) - began_s, ended_s - began_s)


def _latency(timings: Sequence[_Timing]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {}
    for index, name in enumerate(("first_token", "total")):
        values_ms = [1000 * timing[index] for timing in timings]
        cuts = quantiles(values_ms, n=20, method="inclusive") if len(values_ms) > 1 else 19 * values_ms
        for label, cut in (("p50", 9), ("p95", 18)):
            figures[f"{name}_{label}_ms"] = round(cuts[cut], 1) if cuts else None
    return figures
