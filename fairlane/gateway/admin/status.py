"""This server at this moment: its status, its KV cache's audit, and where a tenant's recent prompts differ."""

import asyncio
import time
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane import __version__
from fairlane.config import Settings
from fairlane.engine_api import Capacity, EnginePort, EngineStats
from fairlane.gateway.admin.lookup import account_in_path
from fairlane.gateway.errors import engine_unavailable
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.live_settings import LiveSettings
from fairlane.gateway.observability.history import History
from fairlane.gateway.observability.prefix_divergence import RecentPrompts, divergence
from fairlane.gateway.observability.recent_tenants import RecentTenants
from fairlane.gateway.pipeline.catalogue import Catalogue
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.replica_registry import ReplicaRegistry
from fairlane.gateway.state import ServerState
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.store_api import LedgerKeeper

_AUDIT_TIMEOUT_S = 10
_SHOWN_TENANTS = 20


@dataclass(frozen=True, kw_only=True)
class StatusRoutes:
    settings: Settings  # without secrets
    live_settings: LiveSettings
    catalogue: Catalogue
    state: ServerState
    engine: EnginePort
    registry: ReplicaRegistry
    directory: Directory
    recent_prompts: RecentPrompts
    history: History
    recent_tenants: RecentTenants
    keeper: LedgerKeeper | None

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/status", GET=self._status),
            route("/admin/history", GET=self._history),
            route("/admin/performance", GET=self._performance),
            route("/admin/pages", GET=self._audit_pages),
            route("/admin/tenants/{tenant_id}/prefixes", GET=self._prefixes),
        ]

    async def _status(self, request: Request) -> Response:
        settings = self.settings
        stats = self.engine.stats
        grammar_stats = stats.grammar_stats
        models = list(self.catalogue.models.values())
        capacity = next((model.capacity for model in models if model.capacity.kv_tokens), Capacity(0))
        generative = [model for model in models if isinstance(model, GenerativeModel)]
        return json_response(
            {
                "version": __version__,
                "model": next(iter(self.catalogue.models), None),
                "models": list(self.catalogue.models),
                "revision": settings.revision,
                "backend": settings.backend,
                "ready": self.state.ready,
                "kv_capacity_tokens": capacity.kv_tokens,
                "kv_bytes_per_token": capacity.kv_bytes_per_token,
                "weight_bytes": sum(model.capacity.weight_bytes for model in models),
                "load": _load_document(stats),
                "event_loop_s": time.thread_time(),
                "grammar": {
                    "pruned_share": grammar_stats.pruned_rows / max(1, grammar_stats.sampled_rows),
                    "forced_share": grammar_stats.jump_tokens / max(1, grammar_stats.tokens),
                    "invalid_documents": sum(model.structured_output.invalid_documents for model in generative),
                },
                "ledger": self.keeper and self.keeper.status,
                "settings": msgspec.structs.replace(
                    settings, **self.live_settings.changed_for(self.live_settings.first_model)
                ),
                "settings_hash": self.registry.settings_hash,
                **await self.registry.report(),
            }
        )

    async def _history(self, request: Request) -> Response:
        return json_response({"replica": self.registry.id, "now": time.time(), "data": list(self.history.samples)})

    async def _performance(self, request: Request) -> Response:
        return json_response(
            {
                "replica": self.registry.id,
                "slo_ttft_ms": self.settings.slo_ttft_ms,
                "slo_tpot_ms": self.settings.slo_tpot_ms,
                "histograms": self.history.distributions(),
                "tenants": self.recent_tenants.top(_SHOWN_TENANTS),
            }
        )

    async def _audit_pages(self, request: Request) -> Response:
        engine = self.engine
        try:
            fault = await asyncio.wait_for(
                asyncio.wrap_future(engine.audit()), _AUDIT_TIMEOUT_S if engine.healthy else 0
            )
        except TimeoutError as error:
            raise engine_unavailable() from error
        return json_response({"balanced": fault is None, "fault": fault, "kv_used_tokens": engine.stats.kv_used_tokens})

    async def _prefixes(self, request: Request) -> Response:
        tenant = (await account_in_path(request, self.directory)).tenant
        report = await asyncio.to_thread(divergence, self.recent_prompts.of(tenant.id))
        return json_response(report | {"page_tokens": self.settings.block_size})


def _load_document(stats: EngineStats) -> dict[str, Any]:
    """The API's names for the grammar totals are not the engine's."""
    document = asdict(stats)
    for name in ("prefilled_tokens", "kv_used_share", "kv_live_share", "kv_bytes", "queue_wait"):
        del document[name]
    document["guidance"] = document.pop("grammar_stats")
    document["guidance"]["forced_tokens"] = document["guidance"].pop("jump_tokens")
    return document
