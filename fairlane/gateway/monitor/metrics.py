"""Prometheus metrics of requests. Where vLLM has the same one, the name is its name."""

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest

from fairlane.config import Settings
from fairlane.gateway.monitor.engine_metrics import EngineMetrics
from fairlane.gateway.monitor.request_log import RequestLog
from fairlane.gateway.monitor.token_metrics import TokenMetrics
from fairlane.gateway.monitor.visit import Visit
from fairlane.messages import Capacity, EnginePort

OTHERS, NOBODY = "(other)", "(none)"  # no tenant's id has brackets

_SHORT_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_LONG_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 80, 160, 640)

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    """Latency and goodput leave out batch work, which is meant to wait."""

    def __init__(self, settings: Settings, engine: EnginePort, capacity: Capacity, log: RequestLog) -> None:
        self._settings = settings
        self._registry = registry = CollectorRegistry()
        self._named: set[str] = set()
        self._by_tenant: list[Counter | Histogram] = []
        registry.register(EngineMetrics(engine, capacity, log))
        self._tokens = TokenMetrics(_SHORT_S)
        registry.register(self._tokens)
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            self._by_tenant.append(metric := Counter(f"fairlane:{name}", text, ("tenant", *labels), registry=registry))
            return metric

        def times(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            metric = Histogram(f"fairlane:{name}_seconds", text, labels, buckets=buckets, registry=registry)
            self._by_tenant += [metric] * bool(labels)
            return metric

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens billed.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked for in the cache.")
        self._hits = counter("prefix_cache_hits", "Those that were found.")
        self._successes = counter("request_success", "Choices of completed requests.", "finished_reason")
        self._outcomes = counter("requests", "Requests that reached the ledger.", "outcome")
        self._refusals = counter("request_refusals", "Requests that were refused, by error code.", "reason")
        self._goodput = counter("request_goodput", "Requests completed within both SLOs.")
        self._missed = counter("request_slo_missed", "Requests that were too slow, failed, or were shed.")
        self._ttft = times("time_to_first_token", "From arrival.", _LONG_S, "tenant")
        self._queue = times("request_queue_time", "Until it first has a row.", _LONG_S, "tenant")
        self._duration = times("e2e_request_latency", "Of completed requests.", _LONG_S)
        self._tpot = times("request_time_per_output_token", "Each request's mean.", _SHORT_S)
        self._gateway = times("request_gateway_time", "Outside the engine and the ledger's commit.", _SHORT_S)
        self._ledger = times("ledger_commit", "That a reply waits for its record.", _SHORT_S)
        self._grammar = times("grammar_compile", "To compile a request's grammar, or find it cached.", _SHORT_S)
        self.loop_lag = times("event_loop_lag", "By which a timer of the event loop is late.", _SHORT_S)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def first_token(self, visit: Visit) -> None:
        if visit.tier != "batch":
            self._ttft.labels(self._label(visit.tenant)).observe(visit.ttft_s or 0)

    def made(self, visit: Visit, tokens: int, gap_s: float | None) -> None:
        self._tokens.made[self._label(visit.tenant)] += tokens
        if gap_s is not None and visit.tier != "batch":
            self._tokens.add_gap(gap_s)

    def ended(self, visit: Visit) -> None:
        if visit.outcome and (usage := visit.usage):
            tenant = self._label(visit.tenant)
            self._outcomes.labels(tenant, visit.outcome).inc()
            self._prompt_tokens.labels(tenant).inc(usage.prompt_tokens)
            self._queries.labels(tenant).inc(usage.prompt_tokens)
            self._hits.labels(tenant).inc(usage.cached_tokens)
            for reason in visit.finish_reasons if visit.outcome == "completed" else ():
                self._successes.labels(tenant, reason).inc()
        elif visit.code and (visit.route or "").startswith("/v1/"):
            self._refusals.labels(self._label(visit.tenant), visit.code).inc()
        if visit.submitted_s and visit.tier != "batch":
            self._time(visit, self._label(visit.tenant))

    def forget(self, tenant: str) -> None:
        self._named.discard(tenant)
        del self._tokens.made[tenant]
        for metric in self._by_tenant:
            metric.remove_by_labels({"tenant": tenant})

    def _time(self, visit: Visit, tenant: str) -> None:
        completed = visit.outcome == "completed"
        for histogram, seconds in (
            (self._queue.labels(tenant), visit.queue_s),
            (self._duration, visit.duration_s if completed else None),
            (self._tpot, visit.tpot_s),
            (self._gateway, visit.gateway_s if completed else None),
            (self._ledger, visit.ledger_s),
            (self._grammar, visit.grammar_s),
        ):
            if seconds is not None:
                histogram.observe(seconds)
        waited_s = visit.ttft_s or visit.duration_s or 0  # a caller that gave up waiting counts by how long it waited
        slow = 1000 * waited_s > self._settings.slo_ttft_ms or 1000 * (visit.tpot_s or 0) > self._settings.slo_tpot_ms
        self._goodput.labels(tenant).inc(completed and not slow)
        self._missed.labels(tenant).inc(slow or visit.outcome not in ("completed", "cancelled"))

    def _label(self, tenant: str | None) -> str:
        if tenant and len(self._named) < self._settings.max_metric_tenants:
            self._named.add(tenant)
        return NOBODY if tenant is None else tenant if tenant in self._named else OTHERS
