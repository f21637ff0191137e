"""With `http_proxy` set, nothing of ours sends a request for this machine to the proxy."""

import json
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from fairlane.cli import main
from fairlane.proxies import proxy_for
from fairlane.server import _banner
from fairlane.tenancy.store_factory import InitialKeys
from tests.support import program
from tests.support.haproxy import DEPLOY


@pytest.fixture
def proxied(monkeypatch):
    """The requests that reach a proxy, which the environment names and which refuses them all."""
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(f"{self.command} {self.path}")
            self.send_error(502)

        do_POST = do_CONNECT = do_GET

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        yield seen
        proxy.shutdown()


def list_tenants(url, key="key"):
    return CliRunner().invoke(main, ["tenants", "list", "--url", url], env={"FAIRLANE_ADMIN_KEY": key})


def test_the_command_goes_straight_to_this_machine_by_any_of_its_names(live, proxied):
    for host in ("127.0.0.1", "localhost", "LOCALHOST", "127.1", "0.0.0.0"):
        assert '"default"' in list_tenants(f"http://{host}:{live.port}", live.admin_key).output
    list_tenants(f"https://127.0.0.1:{live.port}")
    assert proxied == []


@pytest.mark.parametrize("host", ["[::1]", "[::ffff:127.0.0.1]", "127.0.0.2", "api.localhost"])
def test_no_loopback_address_has_a_proxy(proxied, host):
    assert proxy_for(f"http://{host}:8000") is None


def test_a_proxy_needs_no_scheme_and_no_proxy_is_followed(monkeypatch):
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "192.0.2.2")
    assert proxy_for("http://192.0.2.1:8000") == "http://proxy.invalid:3128"
    assert proxy_for("http://192.0.2.2:8000") is None


def test_the_command_still_reaches_other_machines_through_the_proxy(proxied, monkeypatch):
    resolve = socket.getaddrinfo

    def only_the_proxy(host, *arguments):
        if host != "127.0.0.1":
            raise socket.gaierror
        return resolve(host, *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_proxy)
    assert "answered 502" in list_tenants("http://fairlane.invalid").output
    assert proxied == ["GET http://fairlane.invalid/admin/tenants"]


def test_the_printed_curl_line_goes_straight(live, proxied):
    program("curl")
    listeners = SimpleNamespace(main=None, admin=None, url=lambda _: f"http://127.0.0.1:{live.port}")
    curl = re.search(r"curl .*", _banner(live.gateway, InitialKeys(None, live.key), listeners))[0]
    assert '"chat.completion"' in subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
    assert proxied == []


def test_the_images_health_check_goes_straight_and_follows_the_servers_health(live, proxied, monkeypatch):
    python, *arguments = json.loads(re.search(r"HEALTHCHECK.*\n +CMD (.*)", (DEPLOY / "Dockerfile").read_text())[1])
    monkeypatch.setenv("FAIRLANE_PORT", str(live.port))
    assert (python, subprocess.run([sys.executable, *arguments]).returncode) == ("python", 0)
    live.engine.stop()
    assert subprocess.run([sys.executable, *arguments]).returncode == 1
    assert proxied == []
