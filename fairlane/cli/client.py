"""The client through which commands call a running server's admin API."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlencode

import click
import httpx2

from fairlane.cli.options import Command
from fairlane.cli.terminal import echo_json, printable
from fairlane.proxies import proxy_for

Query = Mapping[str, str | int | None]  # a parameter that is None or False is left out

_TIMEOUT_S = 120


class SlashedName(str):
    """A model's or an alias's name, as the last part of a path. It may have slashes."""


class AdminClient:
    """Its requests share one connection."""

    def __init__(self, url: str, key: str) -> None:
        self._url = url
        self._key = key
        self._client: httpx2.Client | None = None

    def request(self, method: str, *path: str, body: object = None, query: Query | None = None) -> Any:
        """The JSON reply from /admin/PATH."""
        response = self._send(method, path, body, query or {})
        try:
            return response.json()
        except ValueError as error:
            raise _failure(response) from error

    def show(self, method: str, *path: str, body: object = None, query: Query | None = None) -> None:
        echo_json(self.request(method, *path, body=body, query=query))

    def download(self, *path: str, query: Query) -> str:
        return self._send("GET", path, None, query).text

    def post_for_file(self, *path: str, body: object) -> bytes:
        return self._send("POST", path, body, {}).content

    def pages(self, path: str, query: Query, cursor_field: str = "next") -> Iterator[dict[str, Any]]:
        while True:
            yield (page := self.request("GET", path, query=query))
            if not page["has_more"]:
                return
            query = {**query, "after": page[cursor_field]}

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _send(self, method: str, path: tuple[str, ...], body: object, query: Query) -> httpx2.Response:
        url = self._url.rstrip("/").removesuffix("/v1") + _target(path, query)
        try:
            self._client = self._client or self._new_client()
            response = self._client.request(method, url, content=None if body is None else json.dumps(body))
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "set SSL_CERT_FILE to the certificate of the authority that signed the server's"
            else:
                remedy = "start one, or pass --url, with https:// if the server uses TLS"
            cause = str(error).rstrip(".")
            raise click.ClickException(f"cannot reach a server at {self._url}: {cause}; {remedy}") from error
        if not response.is_success:
            raise _failure(response)
        return response

    def _new_client(self) -> httpx2.Client:
        headers = {b"authorization": f"Bearer {self._key}".encode("latin-1"), b"content-type": b"application/json"}
        transport = httpx2.HTTPTransport(proxy=proxy_for(self._url))
        return httpx2.Client(transport=transport, headers=headers, timeout=_TIMEOUT_S)


def _target(path: tuple[str, ...], query: Query) -> str:
    """A space is sent as %20 and a plus as %2B: after a date, a bare + could begin a time or an offset."""
    for part in path:
        if ("/" in part and not isinstance(part, SlashedName)) or part in (
            "",
            ".",
            "..",
        ):  # each would address another resource
            raise click.ClickException(f"{part!r} is not a valid id")
    given = {name: value for name, value in query.items() if value is not None and value is not False}
    spelled = {name: "true" if value is True else value for name, value in given.items()}
    parameters = urlencode(spelled, quote_via=quote, errors="replace")
    route = "/".join(quote(part, safe="", errors="replace") for part in path)
    return f"/admin/{route}?{parameters}" if parameters else f"/admin/{route}"


def _failure(response: httpx2.Response) -> click.ClickException:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code}, and is not a Fairlane server"
    return click.ClickException(printable(message))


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
        with closing(AdminClient(url, key)) as admin:
            command(admin, **options)

    return wrapped
