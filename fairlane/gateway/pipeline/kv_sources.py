"""Other replicas, as the pipeline sees them."""

from typing import Protocol

from fairlane.engine_api import EngineRequest, KVSource
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.pipeline.generative_model import GenerativeModel


class KVSources(Protocol):
    def source_for(self, model: GenerativeModel, request: EngineRequest, stats: RequestStats) -> KVSource | None:
        """For all the choices of the request's prompt, unless that is short. It notes what happens in `stats`."""

    def forget(self, tenant_id: str) -> None:
        """Stops sending a deleted tenant's KV pages."""
