"""A replica among its peers: it announces itself, answers them, and gives each long prompt a source of KV pages."""

import asyncio
import hashlib

from fairlane.config import Settings
from fairlane.engine_api import EngineRequest, KVSource
from fairlane.gateway.observability.metrics import Metrics
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.peers.discovery import PeerList
from fairlane.gateway.peers.link import PeerLink
from fairlane.gateway.peers.messages import Announcement
from fairlane.gateway.peers.metrics import PeerMetrics
from fairlane.gateway.peers.provider import Provider
from fairlane.gateway.peers.source import Asker, PeerSource
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.offers import Offers
from fairlane.gateway.state import ServerState
from fairlane.gateway.tasks import cancel_until_ended
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.store_api import Store


class Peers:
    def __init__(
        self,
        link: PeerLink,
        settings: Settings,
        store: Store,
        offers: Offers,
        engine_client: EngineClient,
        state: ServerState,
        metrics: Metrics,
    ) -> None:
        peers = PeerList(store.locks, link.transfer)
        self._catalogue = offers.catalogue
        self._asker = Asker(settings, link, peers, PeerMetrics(peers))
        self._provider = Provider(self._asker, offers, Directory(store.directory), engine_client, state, metrics)
        metrics.register(self._asker.metrics.registry)

    def announcement(self) -> Announcement:
        link = self._asker.link
        host, port = link.listener.getsockname()[:2]
        models = [model for model in self._catalogue.models.values() if isinstance(model, GenerativeModel)]
        formats = tuple(model.kv_format.identity.hex() for model in models if model.kv_format)
        key_hash = hashlib.sha256(link.key).hexdigest()[:4]
        return Announcement(self._asker.settings.role, host, port, link.transfer.name, formats, key_hash)

    def source_for(self, model: GenerativeModel, request: EngineRequest, stats: RequestStats) -> KVSource | None:
        if not model.kv_format or len(request.prompt) < self._asker.settings.remote_prefill_tokens:
            return None
        return PeerSource(self._asker, model.kv_format, request, stats)

    def forget(self, tenant_id: str) -> None:
        self._provider.forget(tenant_id)

    async def run(self) -> None:
        tasks = self._asker.tasks

        def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(self._provider.serve(reader, writer))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

        server = await asyncio.start_server(serve, sock=self._asker.link.listener.dup())
        try:
            await self._asker.peers.run()
        finally:
            server.close()
            for task in tasks:
                cancel_until_ended(task)
            await asyncio.gather(*tasks, return_exceptions=True)
