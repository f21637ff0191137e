"""What an API's adapter implements: a `Call` reads a request, and a `Reply` writes the pipeline's events."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Annotated, Any, NamedTuple, Protocol

from msgspec import Meta

from fairlane.engine_api import ServiceTier
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.inference.headers import rate_limit_headers, unenforced_header
from fairlane.gateway.pipeline.events import Event, Finished, Output, Started
from fairlane.gateway.pipeline.pooling_request import PoolRequest
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext
from fairlane.json_lines import encode_line

MAX_DEADLINE_MS = 10**9

DeadlineMs = Annotated[float, Meta(gt=0, le=MAX_DEADLINE_MS)]
Document = dict[str, Any]


class Delivery(NamedTuple):
    """How and how soon the caller wants its reply, and for whom."""

    stream: bool = False
    tier: ServiceTier | None = None  # None is the tenant's default
    deadline_ms: float | None = None
    user: str = ""
    prompt_cache_key: str = ""


class Reply(ABC):
    """Gets `begin`, any number of `add`, `end` or `fail`, and `close`. Only a stream gets `keep_alive` and `fail`."""

    def begin(self, started: Started) -> dict[str, str]:
        """The response's headers."""
        return rate_limit_headers(started.limit_status) | unenforced_header(started.unenforced)

    @abstractmethod
    def add(self, output: Output) -> bytes:
        """A stream's next events, with its opening ones the first time. A whole reply keeps the output for `end`."""

    @abstractmethod
    async def end(self, finished: Finished) -> Iterator[bytes]:
        """A stream's last events, or the whole JSON document, in one or more parts, each encoded as it is read."""

    def keep_alive(self) -> bytes:
        """What a silent stream writes, which may be before any output."""
        return b": keep-alive\n\n"

    def fail(self, error: GatewayError) -> bytes:
        """The last events of a stream that fails after its headers have gone."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Frees what `Call.open` took, however the request has ended."""

    async def collect(self, events: AsyncIterator[Event]) -> Finished:
        """For a whole reply: takes a request's events up to its last, and returns that."""
        while not isinstance(event := await anext(events), Finished):
            if isinstance(event, Started):
                self.begin(event)
            else:
                self.add(event)
        return event


class Call(Protocol):
    """A request whose body has been parsed and checked."""

    @property
    def delivery(self) -> Delivery: ...

    async def open(self, context: RequestContext) -> tuple[GenerationRequest | PoolRequest, Reply]:
        """Runs on the event loop before admission. It may fetch what the body refers to, and raise GatewayError."""


CallParser = Callable[[bytes], Call]  # runs on a thread if the body is large


def encode_event(document: Document, name: str = "") -> bytes:
    """A server-sent event."""
    data = b"data: %b\n\n" % encode_line(document)
    return b"event: %b\n%b" % (name.encode(), data) if name else data
