"""Prometheus metrics of the KV pages that replicas exchange."""

from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge

from fairlane.gateway.peers.discovery import PeerList
from fairlane.gateway.peers.messages import Fault, Role


class PeerMetrics:
    def __init__(self, peers: PeerList) -> None:
        self.registry = CollectorRegistry()
        kinds = ("prefill", "cached")
        self.received = self._counter("received_tokens", "Tokens of KV received from other replicas.", "kind", kinds)
        self.sent = self._counter("sent_tokens", "Tokens of KV sent to other replicas.", "kind", kinds)
        self.fallbacks = self._counter(
            "fallbacks", "Times that another replica did not give a prompt's KV pages.", "reason", get_args(Fault)
        )
        self.rejected = Counter(
            "fairlane:kv_peer_rejected_connections", "Callers with a wrong peer key.", registry=self.registry
        )
        known = Gauge("fairlane:kv_peers", "Other ready replicas that exchange KV.", ["role"], registry=self.registry)
        for role in get_args(Role):
            known.labels(role).set_function(partial(_count, peers, role))

    def _counter(self, name: str, description: str, label: str, values: tuple[str, ...]) -> Counter:
        counter = Counter(f"fairlane:kv_peer_{name}", description, [label], registry=self.registry)
        for value in values:
            counter.labels(value)
        return counter


def _count(peers: PeerList, role: Role) -> int:
    return len([peer for peer in peers.ready if peer.announced.role == role])
