"""A finished request as OpenTelemetry spans, named by the GenAI semantic conventions. They hold no text of it."""

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from fairlane.gateway.observability.request_stats import RequestStats, TraceNotes

_PROPAGATOR = TraceContextTextMapPropagator()
_OPERATIONS = {"/v1/completions": "text_completion", "/v1/embeddings": "embeddings", "/v1/rerank": "rerank"}

_Attributes = dict[str, AttributeValue | None]


def record_spans(tracer: Tracer, stats: RequestStats) -> None:
    """A server span, with a child for each phase that the request reached."""
    notes = stats.trace or TraceNotes()
    operation = _OPERATIONS.get(stats.route or "", "chat")
    attributes = _request_attributes(stats, notes, operation) | _result_attributes(stats)
    span = tracer.start_span(
        f"{operation} {stats.served_by}" if stats.served_by else operation,  # a caller must not coin names
        _PROPAGATOR.extract(notes.headers, Context()),
        SpanKind.SERVER,
        {name: value for name, value in attributes.items() if value is not None},
        start_time=_epoch_ns(stats, stats.arrived_s),
    )
    if stats.code:
        span.set_status(StatusCode.ERROR)  # with no message, as an error's may quote the request
    parent = set_span_in_context(span, Context())
    ended_s = stats.ended_s or stats.arrived_s
    for name, began_s, until_s in _phases(stats, ended_s):
        phase = tracer.start_span(name, parent, start_time=_epoch_ns(stats, began_s))
        phase.end(_epoch_ns(stats, until_s))
    span.end(_epoch_ns(stats, ended_s))


def _phases(stats: RequestStats, ended_s: float) -> list[tuple[str, float, float]]:
    """Each lasts until the next one that the request reached. A request that never got to the engine has none."""
    if stats.submitted_s is None:
        return []
    starts = {
        "prepare": stats.arrived_s,
        "queue": stats.submitted_s,
        "prefill": stats.scheduled_s,
        "decode": stats.first_token_s,
        "finish": stats.left_engine_s,
    }
    phases = []
    until_s = ended_s
    for name, began_s in reversed(starts.items()):
        if began_s is not None:
            phases.append((name, min(began_s, until_s), until_s))
            until_s = min(began_s, until_s)
    return phases[::-1]


def _request_attributes(stats: RequestStats, notes: TraceNotes, operation: str) -> _Attributes:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "fairlane",
        "gen_ai.request.model": notes.model,
        "gen_ai.request.choice.count": None if notes.choices == 1 else notes.choices,
        **{f"gen_ai.request.{name}": value for name, value in notes.sampling.items()},
        "http.request.method": stats.method,
        "http.route": stats.route,
        "fairlane.request.id": stats.request_id,
        "fairlane.request.retry_of": stats.retry_of,
        "fairlane.tenant.id": stats.tenant,
        "fairlane.key.id": stats.key_id or None,
        "fairlane.tier": stats.tier,
        "fairlane.batch.id": stats.batch_id,
    }


def _result_attributes(stats: RequestStats) -> _Attributes:
    attributes: _Attributes = {
        "http.response.status_code": stats.status or None,
        "error.type": stats.code,
        "fairlane.outcome": stats.outcome,
        "fairlane.limit": stats.limit,
        "fairlane.throttled_s": stats.throttled_s,
        "fairlane.peer.id": stats.peer,
        "fairlane.peer.prefill_tokens": stats.remote_prefill_tokens,
        "fairlane.peer.cached_tokens": stats.remote_cached_tokens,
        "fairlane.peer.fallback": stats.peer_fallback,
    }
    if stats.usage:
        attributes |= {
            "gen_ai.response.id": stats.response_id,
            "gen_ai.response.model": stats.served_by,
            "gen_ai.response.finish_reasons": stats.finish_reasons or None,
            "gen_ai.usage.input_tokens": stats.usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": stats.usage.cached_tokens,
            "gen_ai.usage.output_tokens": stats.usage.completion_tokens,
        }
    return attributes


def _epoch_ns(stats: RequestStats, monotonic_s: float) -> int:
    return round(stats.arrived_at * 1e9) + round((monotonic_s - stats.arrived_s) * 1e9)
