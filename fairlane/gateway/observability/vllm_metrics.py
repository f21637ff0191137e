"""The gauges that Kubernetes' inference gateways scrape from vLLM, under vLLM's own names."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fairlane.config import Settings
from fairlane.engine_api import EnginePort


class VllmMetrics(Collector):
    """An endpoint picker reads one series of each name, so each covers all models. None says anything of a tenant."""

    def __init__(self, settings: Settings, engine: EnginePort, kv_tokens: int) -> None:
        self._engine = engine
        self._model = settings.model_name
        self._cache = {"block_size": str(settings.block_size), "num_gpu_blocks": str(kv_tokens // settings.block_size)}

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        model = {"model_name": self._model}
        for name, text, labels, value in (
            ("num_requests_running", "Choices that are running.", model, stats.running),
            ("num_requests_waiting", "Choices in the queue, not counting batch lines.", model, stats.waiting),
            ("kv_cache_usage_perc", "Share of the KV cache that live requests use.", model, stats.kv_live_share),
            ("cache_config_info", "The first model's KV pages: their size in tokens, and number.", self._cache, 1),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
            gauge.add_metric(list(labels.values()), value)
            yield gauge
