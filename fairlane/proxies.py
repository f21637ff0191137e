"""Which proxy an outgoing request goes through."""

import ipaddress
import socket
from urllib.request import getproxies, proxy_bypass

import httpx2


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names, except for this machine.

    It may block. A proxy would see the request's secrets, and would connect to its own loopback address.
    """
    target = httpx2.URL(url)
    proxy = getproxies().get(target.scheme)
    if not proxy or proxy_bypass(target.netloc.decode()) or _is_loopback(target.host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    """Goes by the host's addresses, because 127.1, 0.0.0.0 and often the machine's own name lead to loopback too."""
    if f".{host.rstrip('.')}".endswith(".localhost"):
        return True
    try:
        found = socket.getaddrinfo(host, None)
    except OSError:  # the proxy may be able to resolve the name
        return False
    addresses = [ipaddress.ip_address(socket_address[0]) for *_, socket_address in found]
    addresses = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    return any(address.is_loopback or address.is_unspecified for address in addresses)
