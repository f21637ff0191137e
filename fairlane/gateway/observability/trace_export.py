"""Sends finished requests' spans to an OTLP/HTTP collector. It is imported only if tracing is on."""

import logging
import threading
import time
from collections import deque
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fairlane import __version__
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.observability.spans import record_spans
from fairlane.proxies import proxy_for

logger = logging.getLogger(__name__)

_TRACES_PATH = "/v1/traces"
_MAX_WAITING = 10_000  # requests
_REQUESTS_PER_EXPORT = 100
_EXPORT_EVERY_S = 0.5
_CLOSE_TIMEOUT_S = 2.0
_WARN_EVERY_S = 60.0
# The first has a line for each retry, which may quote a token in the URL. The second quotes a caller's bad tracestate.
_QUIET_LOGGERS = (OTLPSpanExporter.__module__, "opentelemetry.trace.span")


class TraceExport:
    """A thread builds and sends the spans. If the collector stalls, traces are dropped, and the server never waits.

    The SDK's BatchSpanProcessor is not used, because it would wait 30 s for a dead collector at shutdown.
    """

    def __init__(self, url: str) -> None:
        self._session = _CollectorSession(url)
        self._exporter: SpanExporter = OTLPSpanExporter(self._session.url, session=self._session)
        for name in _QUIET_LOGGERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._built = InMemorySpanExporter()
        provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._built))
        self._tracer = provider.get_tracer("fairlane", __version__)
        self._waiting: deque[RequestStats] = deque(maxlen=_MAX_WAITING)
        self._next_warning_s = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fairlane-traces", daemon=True)
        self._thread.start()

    def add(self, stats: RequestStats) -> None:
        if stats.is_inference:
            self._waiting.append(stats)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)
        self._exporter.shutdown()

    def _run(self) -> None:
        self._session.find_proxy()
        while not self._closing.wait(_EXPORT_EVERY_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        """Stops at a failure, so that a collector that is down costs one batch each time and not the backlog."""
        for _ in range(0, len(self._waiting), _REQUESTS_PER_EXPORT):
            if len(self._waiting) == _MAX_WAITING:
                self._warn("requests end faster than their traces can be sent")
            try:
                result = self._export(min(len(self._waiting), _REQUESTS_PER_EXPORT))
            except Exception as error:  # the thread must outlive it
                self._warn(f"they could not be built ({type(error).__name__})")
                return
            if result is SpanExportResult.FAILURE:
                self._warn(self._session.last_result)
                return

    def _export(self, count: int) -> SpanExportResult:
        self._built.clear()
        for _ in range(count):
            record_spans(self._tracer, self._waiting.popleft())
            time.sleep(0)  # hands the GIL to the event loop, if it is waiting
        spans = self._built.get_finished_spans()
        return self._exporter.export(spans) if spans else SpanExportResult.SUCCESS

    def _warn(self, cause: str) -> None:
        if time.monotonic() >= self._next_warning_s:
            self._next_warning_s = time.monotonic() + _WARN_EVERY_S
            logger.warning("Traces for --otlp-traces-endpoint are being dropped: %s", cause)


class _CollectorSession(requests.Session):
    """Keeps the URL's password out of the exporter, and remembers how the last request went."""

    def __init__(self, url: str) -> None:
        super().__init__()
        parts = urlsplit(url)
        path = parts.path.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path).geturl()
        if parts.username is not None:
            self.auth = requests.auth.HTTPBasicAuth(
                unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or "")
            )
        self.trust_env = False  # or loopback would be proxied too
        self.last_result = "they could not be encoded"

    def find_proxy(self) -> None:
        """It may block."""
        if proxy := proxy_for(self.url):
            self.proxies = {"all": proxy}

    def request(self, *args: Any, **kwargs: Any) -> requests.Response:
        try:
            response = super().request(*args, **kwargs)
        except Exception as error:
            self.last_result = f"no answer from the collector ({type(error).__name__}); it must speak OTLP over HTTP"
            raise
        self.last_result = f"the collector answered with status {response.status_code}"
        if response.is_redirect:  # the exporter neither follows it nor counts it as a failure
            raise requests.TooManyRedirects
        return response


def _resource() -> Resource:
    """OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES apply."""
    given = Resource.create()
    is_named = not str(given.attributes.get(SERVICE_NAME)).startswith("unknown_service")
    named = given if is_named else given.merge(Resource({SERVICE_NAME: "fairlane"}))
    return Resource({SERVICE_VERSION: __version__}).merge(named)
