"""What a replica opens for its peers before it loads a model: the port on which they ask, and NIXL."""

import ipaddress
import socket
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import psutil

from fairlane.config import Settings
from fairlane.errors import StartupError
from fairlane.gateway.peers.transfer import Transfer


@dataclass(frozen=True)
class PeerLink:
    listener: socket.socket
    transfer: Transfer
    key: bytes = field(repr=False)


def open_peer_link(settings: Settings, key: str | None, resources: ExitStack) -> PeerLink | None:
    if not settings.has_peers:
        return None
    if not key:
        raise StartupError(
            f"{settings.peers_flag} needs FAIRLANE_PEER_KEY, a secret that all replicas share; "
            "set it to a random text, such as the output of `openssl rand -hex 32`"
        )
    listener = resources.enter_context(_listen(settings.peer_host, settings.peer_port or 0))
    transfer = Transfer(_interface_of(listener.getsockname()[0]), is_ipv6=listener.family == socket.AF_INET6)
    return PeerLink(listener, resources.enter_context(closing(transfer)), key.encode(errors="surrogateescape"))


def _listen(host: str, port: int) -> socket.socket:
    """On one address only, as that is what the other replicas are told."""
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    wanted = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}.get(host, socket.AF_UNSPEC)
    try:
        family, _, _, _, address = socket.getaddrinfo(name, port, wanted, socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"cannot listen on {name} port {port}: {error}; choose another --peer-host or --peer-port"
        ) from error


def _interface_of(host: str) -> str:
    wanted = ipaddress.ip_address(host.partition("%")[0])
    for interface, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(each.address.partition("%")[0])
                if address == wanted or (address.is_loopback and wanted.is_loopback):
                    return interface
    raise StartupError(f"no network interface has the address {host}; choose another --peer-host")
