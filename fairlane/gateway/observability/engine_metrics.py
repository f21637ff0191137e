"""Prometheus metrics that are read from the engine at each scrape."""

import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fairlane.distribution import Distribution
from fairlane.engine_api import PHASES, EnginePort, StepStats
from fairlane.gateway.observability.histograms import histogram_family
from fairlane.gateway.observability.request_log import RequestLog


class EngineMetrics(Collector):
    def __init__(self, engine: EnginePort, log: RequestLog, statuses: Callable[[], Mapping[str, str]]) -> None:
        """`statuses` gives each model's, by its name."""
        self._statuses = statuses
        self._engine = engine
        self._log = log

    def collect(self) -> Iterator[Metric]:
        """Call it on the event loop's thread, whose processor time it reads."""
        stats = self._engine.stats
        for name, text, value in (
            ("engine_healthy", "1 unless the step loop is stuck or has stopped.", self._engine.healthy),
            ("num_requests_running", "Choices that are running.", stats.running),
            ("num_requests_waiting", "Choices in the queue, not counting batch lines.", stats.waiting),
            ("num_requests_parked", "Choices paused by a tenant's limit or a slow reader.", stats.parked),
            ("num_batch_requests_waiting", "Choices of batch lines in the queue.", stats.batch_waiting),
            (
                "kv_cache_usage_perc",
                "Share of the KV cache in use, from 0 to 1, not counting batch lines.",
                stats.kv_live_share,
            ),
            (
                "kv_cache_waste_perc",
                "Share of the slots in sequences' KV pages that no token is meant for, from 0 to 1.",
                self._engine.kv_waste_share,
            ),
        ):
            yield GaugeMetricFamily(f"fairlane:{name}", text, value)
        yield from self._by_model()
        yield from self._steps()
        phases = CounterMetricFamily("fairlane:step_phase_seconds", "Engine time by step phase.", labels=["phase"])
        for phase in PHASES:
            phases.add_metric([phase], stats.phases_s.get(phase, 0))
        yield phases
        lengths = stats.speculation.accepted_lengths
        accepted_tokens = stats.speculation.accepted_tokens
        for name, text, value in (
            ("queue_wait_seconds", "Time in the queue, so far, of all live choices.", stats.queue_wait.seconds),
            ("queue_departures", "Live choices that have left the queue.", stats.queue_wait.departures),
            ("device_busy_seconds", "Time for which a step has been under way.", self._engine.busy_s),
            ("steps", "Engine steps scheduled.", stats.steps),
            ("step_retries", "Engine steps that were run again because the model runner failed.", stats.retried_steps),
            ("num_preemptions", "Sequences that lost their KV pages, not counting batch lines.", stats.preemptions),
            (
                "num_displacements",
                "Sequences that left the running batch and kept their KV pages.",
                stats.displacements,
            ),
            ("grammar_mask_seconds", "The engine thread's time in grammars.", stats.grammar_stats.seconds),
            ("event_loop_seconds", "The gateway's processor time.", time.thread_time()),
            ("request_log_dropped_lines", "Request log lines that could not be written.", self._log.dropped_lines),
            ("kv_restored_tokens", "Tokens of KV restored from host memory or disk.", stats.restored_tokens),
            ("spec_decode_num_drafts", "Drafts verified.", sum(lengths)),
            ("spec_decode_num_draft_tokens", "Draft tokens proposed.", stats.speculation.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Draft tokens accepted.", accepted_tokens),
        ):
            yield CounterMetricFamily(f"fairlane:{name}", text, value)
        accepted = Distribution(range(len(lengths)), [*lengths, 0], accepted_tokens)
        yield histogram_family("spec_decode_accepted_length", "Tokens accepted from each draft.", [((), accepted)])

    def _steps(self) -> Iterator[Metric]:
        by_model = {model: self._engine.step_stats.get(model) or StepStats() for model in self._statuses()}
        for name, field, text in (
            ("step_time_seconds", "seconds", "Duration of a step."),
            ("step_batch_size", "rows", "Sequences in a step."),
            ("iteration_tokens_total", "tokens", "Tokens in a step: of prompts, of replies and of drafts."),
        ):
            series = [([model], getattr(steps, field)) for model, steps in by_model.items()]
            yield histogram_family(name, text, series, ["model"])

    def _by_model(self) -> Iterator[Metric]:
        statuses = self._statuses()
        status = GaugeMetricFamily("fairlane:model_status", "1 for each model's status.", labels=["model", "status"])
        for labels in statuses.items():
            status.add_metric(labels, 1)
        yield status
        for name, field, text in (
            ("model_requests_running", "running", "A model's choices or inputs that are running."),
            ("model_requests_waiting", "waiting", "A model's queue, not counting batch lines."),
            ("model_kv_bytes", "kv_bytes", "The KV cache memory that a model holds."),
        ):
            gauge = GaugeMetricFamily(f"fairlane:{name}", text, labels=["model"])
            for model in statuses:
                gauge.add_metric([model], getattr(self._engine.stats_of(model), field))
            yield gauge
