"""The client through which commands call a running server's admin API."""

import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import click
import httpx2

from fairlane.cli.options import Command
from fairlane.proxies import proxy_for

_TIMEOUT_S = 120


@dataclass(frozen=True)
class AdminClient:
    url: str
    key: str

    def request(self, method: str, *path: str, body: object = None, query: dict[str, Any] | None = None) -> Any:
        """The JSON reply from /admin/PATH. Query parameters that are None are left out."""
        for part in path:
            if "/" in part or part in ("", ".", ".."):  # each would address another resource
                raise click.ClickException(f"{part!r} is not a valid id")
        url = "/".join([self.url.rstrip("/").removesuffix("/v1"), "admin", *(quote(part, safe="") for part in path)])
        params = {name: value for name, value in (query or {}).items() if value is not None}
        content = None if body is None else json.dumps(body)
        try:
            headers = {b"authorization": f"Bearer {self.key}".encode("latin-1"), b"content-type": b"application/json"}
            transport = httpx2.HTTPTransport(proxy=proxy_for(url))
            with httpx2.Client(transport=transport, headers=headers, timeout=_TIMEOUT_S) as client:
                response = client.request(method, url, params=params, content=content)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "set SSL_CERT_FILE to the certificate of the authority that signed the server's"
            else:
                remedy = "start one, or pass --url, with https:// if the server uses TLS"
            cause = str(error).rstrip(".")
            raise click.ClickException(f"cannot reach a server at {self.url}: {cause}; {remedy}") from error
        return _read(response)

    def show(self, method: str, *path: str, body: object = None, query: dict[str, Any] | None = None) -> None:
        click.echo(json.dumps(self.request(method, *path, body=body, query=query), indent=2))

    def paginate(self, path: str, **query: Any) -> Iterator[dict[str, Any]]:
        while (reply := self.request("GET", path, query=query))["data"]:
            yield from reply["data"]
            query["after"] = reply["next"]


def _read(response: httpx2.Response) -> Any:
    try:
        document = response.json()
        if response.is_success:
            return document
        message = str(document["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code}, and is not a Fairlane server"
    raise click.ClickException(message)


def with_admin(command: Command) -> Command:
    """Adds --url, and passes the command an `AdminClient` first.

    The admin key is not a flag, because other users of the machine could read it in the process list.
    """

    @click.option(
        "--url",
        metavar="URL",
        envvar="FAIRLANE_URL",
        default="http://127.0.0.1:8000",
        show_default=True,
        show_envvar=True,
        help="Address of the running server, with its --admin-port if it has one.",
    )
    @functools.wraps(command)
    def wrapped(url: str, **options: Any) -> None:
        key = os.environ.get("FAIRLANE_ADMIN_KEY", "").strip()
        if not (key and key.isprintable()):
            raise click.ClickException(
                "set FAIRLANE_ADMIN_KEY to the admin key; if it is lost, run `fairlane keys reset-admin`"
            )
        command(AdminClient(url, key), **options)

    return wrapped
