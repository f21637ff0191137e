"""`GET /metrics`, in Prometheus's format."""

import time
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from fairlane.gateway.services import services_of
from fairlane.messages import PHASES, Load


class _EngineTotals:
    def __init__(self, load: Load) -> None:
        self._load = load

    def collect(self) -> Iterator[Metric]:
        load, lengths = self._load, self._load.speculation.accepted_lengths
        phases = CounterMetricFamily("fairlane:step_phase_seconds", "The engine thread's time.", labels=["phase"])
        for phase in PHASES:
            phases.add_metric([phase], load.phases_s.get(phase, 0))
        yield phases
        accepted_tokens = sum(length * drafts for length, drafts in enumerate(lengths))
        for name, text, value in (
            ("steps", "Steps planned.", load.steps),
            ("event_loop_seconds", "The gateway's processor time.", time.thread_time()),
            ("kv_restored_tokens", "Tokens brought back from host memory or disk.", load.restored_tokens),
            ("spec_decode_num_drafts", "Drafts checked.", sum(lengths)),
            ("spec_decode_num_draft_tokens", "Their tokens.", load.speculation.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Those that were accepted.", accepted_tokens),
        ):
            yield CounterMetricFamily(f"fairlane:{name}", text, value)
        buckets = [
            *((f"{length}.0", total) for length, total in enumerate(accumulate(lengths))),
            ("+Inf", sum(lengths)),
        ]
        yield HistogramMetricFamily("fairlane:spec_decode_accepted_length", "Of each draft.", buckets, accepted_tokens)


async def metrics(request: Request) -> Response:
    services = services_of(request)
    await services.require_admin(request)
    text = generate_latest(_EngineTotals(services.dispatcher.engine.load))
    return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})
