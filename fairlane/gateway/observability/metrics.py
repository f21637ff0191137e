"""Prometheus metrics of requests. A metric that vLLM also has takes vLLM's name."""

from collections import deque
from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.registry import Collector

from fairlane.config import Settings
from fairlane.distribution import Distribution, powers_of_two
from fairlane.engine_api import Usage
from fairlane.gateway.observability.histograms import RequestHistograms
from fairlane.gateway.observability.history import LiveTotals
from fairlane.gateway.observability.request_stats import RequestStats

# Label values that cannot clash with a tenant's id, which has no brackets.
_OTHER_TENANTS = "(other)"
_NO_TENANT = "(none)"

_KEPT_DELETIONS = 1000

_SHORT_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_LONG_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    """Latency and goodput leave out the Batch API's requests, which are meant to wait."""

    def __init__(self, settings: Settings, *collectors: Collector) -> None:
        self._settings = settings
        slo_ttft_s = settings.slo_ttft_ms / 1000
        slo_tpot_s = settings.slo_tpot_ms / 1000
        # With an SLO as a bucket's bound, whether a quantile is above it does not depend on interpolation.
        ttft_bounds = sorted({*_LONG_S, slo_ttft_s})
        self.totals = LiveTotals(
            first_token_s=Distribution.over(ttft_bounds),
            output_token_s=Distribution.over(sorted({*_SHORT_S, slo_tpot_s})),
            prompt_lengths=Distribution.over(powers_of_two(262_144)),
            output_lengths=Distribution.over(powers_of_two(65_536)),
        )
        self._labelled_tenants: set[str] = set()
        self._deleted_tenants: deque[str] = deque(maxlen=_KEPT_DELETIONS)  # their last requests may end later
        self._per_tenant: list[Counter | Histogram] = []
        self._generated_by_label: dict[str, Counter] = {}  # saves the library's label check on every token
        self._registry = CollectorRegistry()
        for collector in (*collectors, RequestHistograms(self.totals)):
            self._registry.register(collector)
        ProcessCollector(registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        Gauge("fairlane:slo_ttft_seconds", "The value of --slo-ttft-ms.", registry=self._registry).set(slo_ttft_s)
        Gauge("fairlane:slo_tpot_seconds", "The value of --slo-tpot-ms.", registry=self._registry).set(slo_tpot_s)

        counter = self._counter
        self._generated = counter("generation_tokens", "Output tokens generated.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens billed.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._successes = counter("request_success", "Choices of completed requests.", "finished_reason")
        self._outcomes = counter("requests", "Requests written to the ledger.", "outcome")
        self._refusals = counter("request_refusals", "Requests refused, by error code.", "reason")
        self._goodput = counter("request_goodput", "Requests completed within both SLOs.")
        self._slo_missed = counter("request_slo_missed", "Requests that were too slow, failed, or were shed.")
        self._preemptions = counter("tenant_preemptions", "Preemptions of requests that have ended.")

        histogram = self._histogram
        self._ttft = histogram("time_to_first_token", "Time from arrival to the first token.", ttft_bounds, "tenant")
        self._itl = histogram("inter_token_latency", "Time between deliveries of a choice's tokens.", _SHORT_S)
        self._queue = histogram("request_queue_time", "Time until a request is first scheduled.", _LONG_S, "tenant")
        self._duration = histogram("e2e_request_latency", "Duration of completed requests.", _LONG_S)
        self._gateway = histogram("request_gateway_time", "Time outside the engine and the ledger write.", _SHORT_S)
        self._ledger = histogram("ledger_commit", "Time that a reply waits for its ledger record.", _SHORT_S)
        self._grammar = histogram("grammar_compile", "Time to compile a grammar, or find it cached.", _SHORT_S)
        self.loop_lag = histogram("event_loop_lag", "Time by which an event loop timer is late.", _SHORT_S)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def on_queue_wait(self, tenant: str, seconds: float) -> None:
        """Of a prompt that runs here for another replica's request."""
        self._queue.labels(self._label(tenant)).observe(seconds)

    def on_preemptions(self, tenant: str | None, count: int) -> None:
        self._preemptions.labels(self._label(tenant)).inc(count)

    def on_first_token(self, stats: RequestStats) -> None:
        if not stats.is_batch:
            self._ttft.labels(self._label(stats.tenant)).observe(stats.ttft_s or 0)
            self.totals.first_token_s.observe(stats.ttft_s or 0)

    def on_tokens(self, stats: RequestStats, tokens: int, since_previous_s: float | None) -> None:
        self.totals.output_tokens += tokens
        label = self._label(stats.tenant)
        if label not in self._generated_by_label:
            self._generated_by_label[label] = self._generated.labels(label)
        self._generated_by_label[label].inc(tokens)
        if since_previous_s is not None and not stats.is_batch:
            self._itl.observe(since_previous_s)
            self.totals.gaps += 1
            self.totals.gaps_s += since_previous_s

    def on_request_end(self, stats: RequestStats) -> None:
        if stats.outcome and (usage := stats.usage):
            tenant = self._label(stats.tenant)
            self._outcomes.labels(tenant, stats.outcome).inc()
            self._prompt_tokens.labels(tenant).inc(usage.prompt_tokens)
            self._cache_queries.labels(tenant).inc(usage.prompt_tokens)
            self._cache_hits.labels(tenant).inc(usage.cached_tokens)
            self._observe_lengths(usage)
            if stats.outcome == "completed":
                for reason in stats.finish_reasons:
                    self._successes.labels(tenant, reason).inc()
        elif stats.code and (stats.route or "").startswith("/v1/"):
            self._refusals.labels(self._label(stats.tenant), stats.code).inc()
        if stats.submitted_s and not stats.is_batch:
            self._observe_latency(stats, self._label(stats.tenant))
            self.on_preemptions(stats.tenant, stats.preemptions or 0)

    def forget(self, tenant: str) -> None:
        self._labelled_tenants.discard(tenant)
        self._deleted_tenants.append(tenant)
        self._generated_by_label.pop(tenant, None)
        for metric in self._per_tenant:
            metric.remove_by_labels({"tenant": tenant})

    def _observe_lengths(self, usage: Usage) -> None:
        self.totals.cached_tokens += usage.cached_tokens
        if usage.prompt_tokens:
            self.totals.prompt_lengths.observe(usage.prompt_tokens)
        if usage.completion_tokens:
            self.totals.output_lengths.observe(usage.completion_tokens)

    def _observe_latency(self, stats: RequestStats, tenant: str) -> None:
        completed = stats.outcome == "completed"
        if (queue_s := stats.queue_s) is not None:
            self._queue.labels(tenant).observe(queue_s)
        if (tpot_s := stats.tpot_s) is not None:
            self.totals.output_token_s.observe(tpot_s)
        for histogram, seconds in (
            (self._duration, stats.duration_s if completed else None),
            (self._gateway, stats.gateway_s if completed else None),
            (self._ledger, stats.ledger_s),
            (self._grammar, stats.grammar_s),
        ):
            if seconds is not None:
                histogram.observe(seconds)
        waited_s = stats.ttft_s or stats.duration_s or 0  # a caller that gave up counts by how long it waited
        slow = 1000 * waited_s > self._settings.slo_ttft_ms or 1000 * (stats.tpot_s or 0) > self._settings.slo_tpot_ms
        # Adding zero creates the series, so that a ratio of the two is defined from a tenant's first request.
        self._goodput.labels(tenant).inc(1 if completed and not slow else 0)
        self._slo_missed.labels(tenant).inc(1 if slow or stats.outcome not in ("completed", "cancelled") else 0)

    def _label(self, tenant: str | None) -> str:
        """The first --max-metric-tenants tenants are labelled with their own ids."""
        if tenant is None:
            return _NO_TENANT
        if tenant not in self._labelled_tenants:
            if len(self._labelled_tenants) >= self._settings.max_metric_tenants or tenant in self._deleted_tenants:
                return _OTHER_TENANTS
            self._labelled_tenants.add(tenant)
        return tenant

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        counter = Counter(f"fairlane:{name}", description, ("tenant", *labels), registry=self._registry)
        self._per_tenant.append(counter)
        return counter

    def _histogram(self, name: str, description: str, buckets: Sequence[float], *labels: str) -> Histogram:
        histogram = Histogram(f"fairlane:{name}_seconds", description, labels, buckets=buckets, registry=self._registry)
        if "tenant" in labels:
            self._per_tenant.append(histogram)
        return histogram
