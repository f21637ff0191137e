"""A request's time in the engine: it submits the choices, gathers their output, and decides how the request ended."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from fairlane.engine_api import Delta, EngineRequest, FinishReason
from fairlane.gateway.errors import GatewayError, invalid
from fairlane.gateway.observability.metrics import Metrics
from fairlane.gateway.pipeline.billing import Ending
from fairlane.gateway.pipeline.credit import CreditManager
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.engine_run import EngineRun
from fairlane.gateway.pipeline.events import ChoiceDelta
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.kv_sources import KVSources
from fairlane.gateway.pipeline.logits_processors import XARGS
from fairlane.gateway.pipeline.output_processor import Choice
from fairlane.gateway.pipeline.preprocess import PreparedRequest
from fairlane.gateway.pipeline.prompt_logprobs import PromptLogprobReporter
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.gateway.pipeline.router import Selection

logger = logging.getLogger(__name__)

# These fail a request at one token. Those before it are good, and may have come in the same step.
_FAILS_AT_A_TOKEN: Final = ("grammar_failed", "no_token_left", "processor_failed")


class Generation(EngineRun):
    """Inside `submitted`, call `next_deltas` while it is `running`. Afterwards always call `finish`."""

    def __init__(
        self,
        prepared: PreparedRequest,
        context: RequestContext,
        choices: Sequence[Choice],
        credit: CreditManager,
        reporter: PromptLogprobReporter | None,
        engine_client: EngineClient,
        selection: Selection[GenerativeModel],
        metrics: Metrics,
        kv_sources: KVSources | None,
    ) -> None:
        super().__init__(context, credit, engine_client, prepared.request.param("deadline_ms"))
        self._request = prepared.request
        self._spec = prepared.constraints.spec
        self._choices = {choice.request_id: choice for choice in choices}
        self._reporter = reporter
        self._selection = selection
        self._structured_output = selection.model.structured_output
        self._metrics = metrics
        self._kv_sources = kv_sources
        self._unfinished = len(choices)  # choices whose last output has not been handed on
        self._pending: dict[Choice, ChoiceDelta] = {}
        self._being_sent: dict[Choice, int] = {}  # with each one's output tokens at the time
        self._is_draining = False  # it has failed, and its output so far goes before the error

    @property
    def running(self) -> bool:
        if self._ending.error:
            return self._is_draining and (self._has_output or bool(self._being_sent))
        return self._unfinished > 0

    async def next_deltas(self) -> list[ChoiceDelta]:
        """Waits for new output, and may return none. Calling it shows that the client has taken the previous output."""
        for choice, output_tokens in self._being_sent.items():
            self._credit.on_delivered(choice, output_tokens if choice in self._pending else choice.output_tokens)
        self._being_sent = {}
        if not self._has_output and self.running:
            self._changed.clear()
            await self._changed.wait()
        if self._reporter and (part := await self._reporter.next_part()):
            return [part]
        pending = self._take_pending()
        for choice, output in pending.items():
            if not output.finish_reason:
                self._being_sent[choice] = choice.output_tokens
        if finished := len(pending) - len(self._being_sent):
            await self._check_documents([choice for choice in pending if choice.finish_reason == "stop"])
            self._unfinished -= finished
        return list(pending.values())

    @property
    def _has_output(self) -> bool:
        if reporter := self._reporter:
            return reporter.has_parts or any(map(reporter.is_scored, self._pending))
        return bool(self._pending)

    def _take_pending(self) -> dict[Choice, ChoiceDelta]:
        """Output that has come before its prompt's logprobs stays."""
        pending = self._pending
        self._pending = {}
        if reporter := self._reporter:
            self._pending = {choice: pending.pop(choice) for choice in list(pending) if not reporter.is_scored(choice)}
        return pending

    def _submissions(self) -> list[EngineRequest]:
        choices = self._choices.values()
        requests = {choice: self._engine_request(choice) for choice in choices}
        if not self._kv_sources:
            return list(requests.values())
        sources = {
            choice.prompt_index: self._kv_sources.source_for(self._selection.model, requests[choice], self._stats)
            for choice in choices
            if not choice.sample_index
        }
        return [replace(requests[choice], kv_source=sources[choice.prompt_index]) for choice in choices]

    def _engine_request(self, choice: Choice) -> EngineRequest:
        context = self._context
        sampling = choice.prompt.sampling
        if choice.sample_index:
            sampling = replace(sampling, choice=choice.sample_index, prompt_logprobs=None)
        return EngineRequest(
            id=choice.request_id,
            tenant=context.tenant.id,
            prompt=choice.prompt.tokens,
            sampling=sampling,
            cache_namespace=context.cache_namespace(self._request.cache_salt),
            credit_tokens=choice.granted_tokens,
            weight=context.tenant.weight,
            tier=context.tier,
            deadline_s=context.deadline_s,
            matcher=choice.matcher,
            model=self._selection.model.name,
            adapter=self._selection.adapter,
        )

    async def _check_documents(self, choices: list[Choice]) -> None:
        """A strict document that is invalid, or cannot be checked, never ends with `stop`."""
        if documents := [document for choice in choices for document in choice.strict_documents()]:
            try:
                await self._structured_output.validate_output(self._context, self._spec.param, documents)
            except Exception as error:
                self._is_draining = False
                self._interrupt(Ending.after(error))

    def _receive(self, delta: Delta) -> None:
        choice = self._choices[delta.request_id]
        self._record_timing(choice, delta)
        if delta.finish:
            self._in_engine -= 1
            self._changed.set()
        try:
            self._process(choice, delta)
        except Exception:  # other requests' deltas come in the same call, and must still arrive
            logger.exception("Request %s failed in output processing", self._stats.request_id)
            self._interrupt(self._abnormal_ending("error"))

    def _record_timing(self, choice: Choice, delta: Delta) -> None:
        stats = self._stats
        now_s = time.monotonic()
        if delta.tokens:
            if not stats.first_token_s:
                stats.first_token_s = now_s
                self._metrics.on_first_token(stats)
            since_previous_s = now_s - choice.last_token_at_s if choice.last_token_at_s else None
            self._metrics.on_tokens(stats, len(delta.tokens), since_previous_s)
            choice.last_token_at_s = now_s
        if delta.finish:
            stats.left_engine_s = now_s
            stats.scheduled_s = stats.scheduled_s or delta.finish.scheduled_at_s
            stats.longest_choice_tokens = max(stats.longest_choice_tokens, delta.finish.usage.completion_tokens)
            if delta.finish.preemptions:
                stats.preemptions = (stats.preemptions or 0) + delta.finish.preemptions

    def _process(self, choice: Choice, delta: Delta) -> None:
        if delta.kv_compression and not choice.finish_reason:  # the engine may have run on past a stop string
            self._stats.kv_compression = delta.kv_compression
        output = choice.process(delta)
        if self._reporter:
            self._report_prompt_logprobs(self._reporter, choice, delta, output)
        if delta.finish:
            self._credit.on_finished(choice)
        if choice.finish_reason not in (None, "stop", "length"):
            self._is_draining |= choice.finish_reason in _FAILS_AT_A_TOKEN and not self._ending.error
            self._interrupt(self._abnormal_ending(choice.finish_reason))
            if self._is_draining and output is not None and choice.output_tokens:
                self._add_pending(choice, output)
        elif output is not None:
            if choice.finish_reason:
                self._stats.finish_reasons.append(choice.finish_reason)
                if not delta.finish:  # a stop string, which the engine knows nothing of
                    self._engine.abort(choice.request_id)
            self._add_pending(choice, output)
        elif not (choice in self._pending or choice in self._being_sent or choice.finish_reason):
            # Tokens that give no output count as delivered, or a run of them would use up the credit.
            self._credit.on_delivered(choice, choice.output_tokens)

    def _add_pending(self, choice: Choice, output: ChoiceDelta) -> None:
        if (earlier := self._pending.setdefault(choice, output)) is not output:
            earlier.extend(output)
        self._changed.set()

    def _report_prompt_logprobs(
        self, reporter: PromptLogprobReporter, choice: Choice, delta: Delta, output: ChoiceDelta | None
    ) -> None:
        reporter.receive(choice, delta)
        if output:
            reporter.follow_echo(choice, output)
        if reporter.has_parts:
            self._changed.set()
        if delta.finish and choice.out_of_credit and delta.prompt_logprobs and not reporter.is_scored(choice):
            message = "This account's token limit ran out before every prompt was scored. Send fewer prompts at once."
            error = GatewayError(429, message, code="rate_limit_exceeded", retryable=False)
            self._interrupt(Ending("cancelled", error))

    def _abnormal_ending(self, reason: FinishReason | None) -> Ending:
        if reason == "grammar_failed":
            param = self._spec.param
            message = f"{param} is too complex to enforce, or left the reply no way to continue. Simplify it."
            return Ending("cancelled", GatewayError(400, message, param=param, code="grammar_too_complex"))
        if reason == "no_token_left":
            message = f"The request's constraints together ban every token that could come next. Loosen {XARGS}."
            return Ending("cancelled", invalid(XARGS, message, "no_token_left"))
        if reason == "processor_failed":
            logger.error("Request %s failed in a logits processor", self._stats.request_id)
            message = "One of this server's logits processors failed on this request, which is not billed."
            return Ending("failed", GatewayError(500, message, code="logits_processor_failed", retryable=False))
        return super()._abnormal_ending(reason)
