"""Builds the gateway's parts, gives each what it uses, and mounts their routes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from fairlane.config import Settings
from fairlane.engine_api import EnginePort
from fairlane.gateway.account.keys import KeyManager
from fairlane.gateway.account.routes import AccountRoutes
from fairlane.gateway.account.statements import Statements
from fairlane.gateway.adapters.routes import AdapterRoutes
from fairlane.gateway.adapters.source import StoredAdapters
from fairlane.gateway.adapters.upload import AdapterUploads
from fairlane.gateway.admin.adapters import AdminAdapterRoutes
from fairlane.gateway.admin.aliases import AliasRoutes
from fairlane.gateway.admin.batches import AdminBatchRoutes
from fairlane.gateway.admin.keys import KeyRoutes
from fairlane.gateway.admin.models import ModelRoutes
from fairlane.gateway.admin.openapi import admin_description_route
from fairlane.gateway.admin.payments import PaymentRoutes
from fairlane.gateway.admin.plans import PlanRoutes
from fairlane.gateway.admin.profile import ProfileRoutes
from fairlane.gateway.admin.records import RecordRoutes
from fairlane.gateway.admin.settings import SettingsRoutes
from fairlane.gateway.admin.status import StatusRoutes
from fairlane.gateway.admin.tenants import TenantRoutes
from fairlane.gateway.admin.webhooks import WebhookRoutes
from fairlane.gateway.anthropic import errors as anthropic_errors
from fairlane.gateway.anthropic.routes import AnthropicRoutes, is_anthropic
from fairlane.gateway.auth import Authenticator
from fairlane.gateway.batch.batch_routes import BatchRoutes
from fairlane.gateway.batch.file_routes import FileRoutes
from fairlane.gateway.batch.line_runner import LineDependencies
from fairlane.gateway.batch.storage import BatchStorage
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.cors import with_cors
from fairlane.gateway.http.listeners import Listeners
from fairlane.gateway.http.middleware import RequestMiddleware, stats_of
from fairlane.gateway.http.server import HttpServer
from fairlane.gateway.inference.endpoint import InferenceEndpoint
from fairlane.gateway.inference.idempotency.attempts import Attempts
from fairlane.gateway.inference.idempotency.keyed_requests import KeyedRequests
from fairlane.gateway.live_settings import LiveSettings
from fairlane.gateway.model_keeper import Loader, ModelKeeper
from fairlane.gateway.observability.engine_metrics import EngineMetrics
from fairlane.gateway.observability.history import History
from fairlane.gateway.observability.ledger_metrics import LedgerMetrics
from fairlane.gateway.observability.metrics import Metrics
from fairlane.gateway.observability.prefix_divergence import RecentPrompts
from fairlane.gateway.observability.recent_tenants import RecentTenants
from fairlane.gateway.observability.recorder import RequestRecorder
from fairlane.gateway.observability.refusals import Refusals
from fairlane.gateway.observability.request_log import RequestLog
from fairlane.gateway.observability.server_metrics import ServerMetrics
from fairlane.gateway.observability.settings_metrics import SettingsMetrics
from fairlane.gateway.observability.vllm_metrics import VllmMetrics
from fairlane.gateway.openai.adapter.errors import error_response
from fairlane.gateway.openai.responses.call import ResponsesAdapter
from fairlane.gateway.openai.responses.items import RESPONSE_PREFIX
from fairlane.gateway.openai.responses.routes import ResponseRoutes
from fairlane.gateway.openai.responses.store import ResponseStore
from fairlane.gateway.openai.routes import OpenAIRoutes
from fairlane.gateway.openai.tokenizer_routes import TokenizerRoutes
from fairlane.gateway.openapi import description_routes
from fairlane.gateway.pages.routes import console_routes, portal_routes
from fairlane.gateway.peers.link import PeerLink
from fairlane.gateway.peers.service import Peers
from fairlane.gateway.pipeline.admission import Admission, TenantQueues
from fairlane.gateway.pipeline.billing import Billing
from fairlane.gateway.pipeline.catalogue import Catalogue, HostedModel
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.offers import Offers
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.revocations import Revocations
from fairlane.gateway.pipeline.router import Router as ModelRouter
from fairlane.gateway.pipeline.shadow import ShadowTraffic
from fairlane.gateway.probes import health_routes, metrics_route, picker_route
from fairlane.gateway.replica_registry import ReplicaRegistry, shared_settings
from fairlane.gateway.state import ServerState
from fairlane.gateway.stored_objects import StoredObjects
from fairlane.gateway.webhooks.notifier import Notifier
from fairlane.tenancy.adapter_names import AdapterNames
from fairlane.tenancy.admin_keys import AdminKeys
from fairlane.tenancy.catalogue import StoredCatalogue
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.ledger_writer import LedgerWriter
from fairlane.tenancy.payments import Payments
from fairlane.tenancy.plans import Plans
from fairlane.tenancy.pricing import PriceList
from fairlane.tenancy.step_settings import StoredStepSettings
from fairlane.tenancy.store_api import Store
from fairlane.tenancy.webhooks import Webhooks
from fairlane.throttle import Throttle

if TYPE_CHECKING:
    from fairlane.gateway.observability.trace_export import TraceExport

# Of a core, that one tenant may take outside the engine while others are present.
_MAX_GATEWAY_SHARE = 0.5
_GATEWAY_SHARE_PER_THREAD = 0.075  # on a CPU, where it is taken from the kernels


class Gateway:
    """The composition root. Only what starts and stops a server holds it; no route or pipeline stage does."""

    def __init__(
        self,
        settings: Settings,
        models: Sequence[HostedModel],
        engine: EnginePort,
        store: Store,
        *,
        admin_key: str | None = None,
        metrics_key: str | None = None,
        loader: Loader | None = None,
        given_settings: Settings | None = None,
        peer_link: PeerLink | None = None,
    ) -> None:
        """`given_settings` are the settings as they were before the engine measured some of them."""
        self.settings = settings
        self.state = ServerState(engine)
        self.catalogue = Catalogue(models)
        self._stored_catalogue = StoredCatalogue(store.directory)
        self.models = ModelKeeper(self.catalogue, self._stored_catalogue, loader, settings.models_by_name(), self.state)
        self.live_settings = LiveSettings(StoredStepSettings(store.directory), settings.role, self.catalogue, engine)
        self._storage = BatchStorage(settings)
        adapter_names = AdapterNames(store.directory)
        adapters = StoredAdapters(self._storage, adapter_names, self.catalogue, settings.max_lora_rank)
        self._offers = Offers(self.catalogue, adapters)
        self.store = store
        self.directory = Directory(store.directory)
        self._admin_keys = AdminKeys(store.directory)
        self.auth = Authenticator(
            self.directory, self._admin_keys, admin_key, metrics_key, settings.max_tenant_queue_depth
        )
        self.ledger_writer = LedgerWriter(store.ledger)
        self.engine_client = EngineClient(engine)
        self.throttle = Throttle(_gateway_share(settings))
        self._bodies = BodyReader(settings.max_body_size, settings.body_timeout)
        self._request_log = RequestLog(enabled=settings.request_log)
        self._vllm_metrics = VllmMetrics(settings, engine, models[0].capacity.kv_tokens)
        self.metrics = Metrics(
            settings,
            EngineMetrics(engine, self._request_log, self.models.statuses),
            ServerMetrics(self.state),
            LedgerMetrics(store.keeper),
            self._vllm_metrics,
        )
        self.history = History(self.metrics.totals, engine)
        self.notifier = Notifier(store)
        refusals = Refusals()
        self._recent_tenants = RecentTenants()
        observers = [self.metrics.on_request_end, self._request_log.add, refusals.add, self.notifier.on_request_end]
        observers.append(self._recent_tenants.add)
        self._traces = _trace_export(settings)
        tracing = [self._traces.add] if self._traces else []
        self.recorder = RequestRecorder(*observers, *tracing, is_tracing=bool(tracing))
        self.peers = None
        if peer_link:
            self.peers = Peers(peer_link, settings, store, self._offers, self.engine_client, self.state, self.metrics)
        self.pipeline = self._build_pipeline()
        self._statements = Statements(store, self._offers)
        self._tenant_keys = KeyManager(self._bodies, self.directory, store.ledger, self.pipeline.revocations)
        uploads = AdapterUploads(settings, self._storage, adapter_names, adapters, self._offers, self.pipeline.queues)
        self._adapter_routes = AdapterRoutes(self._storage, adapter_names, self.catalogue, adapters.bases, uploads)
        self.stored_responses = StoredObjects(self._storage, RESPONSE_PREFIX, 86_400 * settings.response_lifetime_days)
        self._responses = ResponsesAdapter(
            self.pipeline, self._bodies, ResponseStore(self.stored_responses, settings.max_body_size)
        )
        self.line_dependencies = LineDependencies(
            self.pipeline, self.directory, store.meter, self._storage, self.recorder, self.throttle, self._responses
        )
        shared = shared_settings(settings, given_settings or settings)
        self.registry = ReplicaRegistry(
            store.locks,
            self._storage,
            self.state,
            shared,
            self.auth.fixed_admin_hash,
            refusals,
            self.live_settings.changed,
        )
        self.registry.announcements["role"] = lambda: settings.role
        self.metrics.register(SettingsMetrics(settings.role, self.registry, self.live_settings))
        if self.peers:
            self.registry.announcements["peer"] = self.peers.announcement
        attempts = Attempts(store.locks, self.pipeline.billing, self.registry.all_share_files)
        self._keyed = KeyedRequests(self._storage, attempts, self.directory, self.pipeline.revocations, self.state)

    def http_server(self, listeners: Listeners) -> HttpServer:
        admin_port = listeners.admin.getsockname()[1] if listeners.admin else None
        return HttpServer(self._app(admin_port), listeners, self.settings, self.state, error_response)

    def close(self) -> None:
        """Blocks until the parts' threads have ended."""
        self.models.close()
        self._bodies.close()
        self._storage.close()
        self._request_log.close()
        if self._traces:
            self._traces.close()

    def _build_pipeline(self) -> Pipeline:
        settings = self.settings
        return Pipeline(
            router=ModelRouter(self._offers),
            queues=TenantQueues(settings.max_tenant_queue_depth),
            admission=Admission(self.store.meter, self.ledger_writer),
            meter=self.store.meter,
            park_timeout_s=settings.park_timeout,
            engine_client=self.engine_client,
            billing=Billing(self.store.ledger, self.ledger_writer),
            metrics=self.metrics,
            recent_prompts=RecentPrompts(),
            revocations=Revocations(self.directory),
            shadow_traffic=ShadowTraffic(self.catalogue, self.engine_client),
            kv_sources=self.peers,
        )

    def _app(self, admin_port: int | None) -> ASGIApp:
        """With an admin port, each listener has only its own routes, and the probes."""
        bodies = self._bodies
        batches = BatchRoutes(self._storage, self.pipeline.queues, bodies, self._offers)
        tenant_routes = self._tenant_routes(bodies, batches)
        tenant_routes += description_routes(tuple(tenant_routes))
        tenant_routes += portal_routes()
        if self.settings.picker_metrics:
            tenant_routes.append(picker_route(self._vllm_metrics))
        admin_routes = self._admin_routes(bodies, batches)
        admin_routes.append(admin_description_route(tuple(admin_routes), self.auth.admin_guard("viewer")))
        if admin_port is None:
            return self._mount([*tenant_routes, *admin_routes])
        tenant_app = self._mount(tenant_routes)
        admin_app = self._mount(admin_routes)

        async def by_port(scope: Scope, receive: Receive, send: Send) -> None:
            await (admin_app if scope["server"][1] == admin_port else tenant_app)(scope, receive, send)

        return by_port

    def _mount(self, routes: list[Route]) -> ASGIApp:
        def middleware(app: ASGIApp) -> ASGIApp:
            return RequestMiddleware(app, self.state, self.throttle, self.recorder, _error_response)

        router = Router([*routes, *health_routes(self.state)], redirect_slashes=False)
        return with_cors(router, middleware, self.settings.allowed_origins)

    def _tenant_routes(self, bodies: BodyReader, batches: BatchRoutes) -> list[Route]:
        guard = self.auth.tenant_guard("inference")
        any_scope = self.auth.tenant_guard(None)
        keep_alive_s = self.settings.keep_alive_interval
        endpoint = InferenceEndpoint(self.auth, bodies, self.pipeline, self._keyed, self.state, keep_alive_s)
        return [
            *AnthropicRoutes(endpoint, bodies, self.pipeline).routes(guard, any_scope),
            *OpenAIRoutes(endpoint, bodies, self.pipeline).routes(guard, any_scope),
            *ResponseRoutes(endpoint, self._responses).routes(guard),
            *TokenizerRoutes(bodies, self.pipeline).routes(guard),
            *AccountRoutes(self._statements, self._tenant_keys, self.store.meter).routes(self.auth),
            *FileRoutes(self._storage, self.pipeline.queues, self.settings).routes(guard),
            *batches.routes(guard),
            *self._adapter_routes.routes(self.auth.tenant_guard("adapters")),
        ]

    def _admin_routes(self, bodies: BodyReader, batches: BatchRoutes) -> list[Route]:
        guard = self.auth.admin_guard("operator")
        store = self.store
        directory = self.directory
        plans = Plans(store.directory)
        stored = self._stored_catalogue
        status = StatusRoutes(
            settings=self.settings.redacted(),
            live_settings=self.live_settings,
            catalogue=self.catalogue,
            state=self.state,
            engine=self.engine_client.engine,
            registry=self.registry,
            directory=self.directory,
            recent_prompts=self.pipeline.recent_prompts,
            history=self.history,
            recent_tenants=self._recent_tenants,
            keeper=store.keeper,
        )
        tenants = TenantRoutes(
            settings=self.settings,
            bodies=bodies,
            directory=directory,
            plans=plans,
            meter=store.meter,
            registry=self.registry,
            pipeline=self.pipeline,
            storage=self._storage,
        )
        return [
            *tenants.routes(guard),
            *AdminBatchRoutes(directory, batches).routes(guard),
            *AdminAdapterRoutes(directory, self._adapter_routes).routes(guard),
            *PlanRoutes(bodies, directory, plans, PriceList(store.directory)).routes(guard),
            *PaymentRoutes(bodies, store, directory, Payments(store), self._statements).routes(guard),
            *KeyRoutes(self.auth, bodies, directory, self._admin_keys, self._tenant_keys).routes(),
            *WebhookRoutes(bodies, store, Webhooks(store.directory)).routes(self.auth.admin_guard("owner", "owner")),
            *RecordRoutes(directory, store.directory, self._statements).routes(guard),
            *ModelRoutes(self.settings, bodies, stored, self.models, self.catalogue, self.engine_client.engine).routes(
                guard
            ),
            *AliasRoutes(bodies, stored, self.models, self.catalogue, self.pipeline.shadow_traffic).routes(guard),
            *status.routes(guard),
            *SettingsRoutes(bodies, self.live_settings, self.catalogue).routes(guard),
            *ProfileRoutes(bodies, directory, self.engine_client.engine, self.state, self.registry.id).routes(guard),
            metrics_route(self.metrics, self.auth.require_metrics_key),
            *console_routes(),
        ]


def _error_response(error: GatewayError, request: Request) -> Response:
    if is_anthropic(request.scope):
        return anthropic_errors.error_response(error, stats_of(request).request_id)
    return error_response(error)


def _trace_export(settings: Settings) -> "TraceExport | None":
    if not settings.otlp_traces_endpoint:
        return None
    from fairlane.gateway.observability.trace_export import TraceExport  # OpenTelemetry's SDK is slow to import

    return TraceExport(settings.otlp_traces_endpoint)


def _gateway_share(settings: Settings) -> float:
    if settings.device == "cpu" and settings.threads:
        return min(_MAX_GATEWAY_SHARE, _GATEWAY_SHARE_PER_THREAD * max(2, settings.threads))
    return _MAX_GATEWAY_SHARE
