import base64
import itertools
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from fairlane.gateway.observability import trace_export
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.observability.trace_export import TraceExport
from tests.support import wait_until
from tests.support.batches import ended, line, submit
from tests.support.live import CHAT, HELLO, TEXT

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_ID = "00f067aa0ba902b7"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.headers, self.rfile.read(int(self.headers["content-length"]))))
        self.server.answering.wait()
        self.send_response(self.server.status)
        self.send_header("location", "/elsewhere")
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts = []
        self.status = 200
        self.answering = threading.Event()
        self.answering.set()

    def resources(self):
        return [each for *_, data in self.posts for each in ExportTraceServiceRequest.FromString(data).resource_spans]

    def spans(self, kind):
        spans = (span for each in self.resources() for scope in each.scope_spans for span in scope.spans)
        return [span for span in spans if span.kind == kind]

    def requests(self, count):
        wait_until(lambda: len(self.spans(Span.SPAN_KIND_SERVER)) >= count)
        return self.spans(Span.SPAN_KIND_SERVER)


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(trace_export, "_EXPORT_EVERY_S", 0.02)
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.answering.set()
        server.shutdown()


def attributes(span):
    def plain(value):
        kind = value.WhichOneof("value")
        return [*map(plain, value.array_value.values)] if kind == "array_value" else getattr(value, kind)

    return {each.key: plain(each.value) for each in span.attributes}


def refusal():
    return RequestStats("POST", CHAT, status=401, code="invalid_api_key", is_inference=True)


def export_one(url):
    export = TraceExport(url)
    export.add(refusal())
    export.close()


def test_a_request_is_a_server_span_that_continues_its_callers_trace(collector, start):
    live = start(otlp_traces_endpoint=collector.url)
    body = live.body(CHAT, max_tokens=3, temperature=0, top_k=5, seed=7, n=2)
    began_ns = time.time_ns()
    headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "a=b"}
    reply = live.call("POST", CHAT, body, headers=headers)
    (span,) = collector.requests(1)
    assert (span.name, span.trace_state) == ("chat test-model", "a=b")
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert began_ns <= span.start_time_unix_nano < span.end_time_unix_nano <= time.time_ns()
    (record,) = live.records()
    assert attributes(span) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "fairlane",
        "gen_ai.request.model": "test-model",
        "gen_ai.request.choice.count": 2,
        "gen_ai.request.max_tokens": 3,
        "gen_ai.request.temperature": 0,
        "gen_ai.request.top_k": 5,
        "gen_ai.request.seed": 7,
        "gen_ai.response.id": reply.json["id"],
        "gen_ai.response.model": "test-model",
        "gen_ai.response.finish_reasons": ["length", "length"],
        "gen_ai.usage.input_tokens": record["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": record["cached_tokens"],
        "gen_ai.usage.output_tokens": 6,
        "http.request.method": "POST",
        "http.route": CHAT,
        "http.response.status_code": 200,
        "fairlane.request.id": reply.headers["x-request-id"],
        "fairlane.tenant.id": "default",
        "fairlane.key.id": live.admin("GET", "/tenants/default/keys").json["data"][0]["id"],
        "fairlane.tier": "default",
        "fairlane.outcome": "completed",
    }
    phases = collector.spans(Span.SPAN_KIND_INTERNAL)
    assert [phase.name for phase in phases] == ["prepare", "queue", "prefill", "decode", "finish"]
    assert {(phase.trace_id, phase.parent_span_id) for phase in phases} == {(span.trace_id, span.span_id)}
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in itertools.pairwise(phases))
    assert attributes(collector.resources()[0].resource)["service.name"] == "fairlane"


def test_each_api_is_traced_with_its_replys_id_and_none_of_its_text(collector, start):
    live = start(otlp_traces_endpoint=collector.url)
    live.say("private reply")
    messages = [{"role": "user", "content": "private prompt"}]
    bodies = {
        CHAT: {"messages": messages, "stop": "private stop", "user": "private user", "cache_salt": "private"},
        TEXT: {"prompt": "private prompt"},
        "/v1/responses": {"input": "private prompt", "metadata": {"a": "private"}},
        "/v1/messages": {"messages": messages, "max_tokens": 9, "metadata": {"user_id": "private"}},
    }
    ids = [live.call("POST", path, {"model": live.model, **body}).json["id"] for path, body in bodies.items()]
    assert live.post(CHAT, private_field=1).status == 400
    *served, _ = map(attributes, collector.requests(5))
    assert [each["gen_ai.response.id"] for each in served] == ids
    assert [each["gen_ai.operation.name"] for each in served] == ["chat", "text_completion", "chat", "chat"]
    sent = b"".join(data for *_, data in collector.posts)
    assert b"private" not in sent
    assert live.key.encode() not in sent


def test_refusals_and_batch_lines_are_traced_and_other_routes_are_not(collector, start):
    live = start(otlp_traces_endpoint=collector.url)
    live.call("POST", CHAT, {"messages": HELLO}, key="wrong", headers={"traceparent": "nonsense"})
    live.post(CHAT, model="other")
    with live.sdk() as sdk:
        batch = ended(sdk, submit(sdk, [line(1, max_tokens=1), line(2, top_p=7)]))
    spans = {attributes(span).get("error.type"): span for span in collector.requests(4)}
    assert {code: (span.name, span.status.code) for code, span in spans.items()} == {
        "invalid_api_key": ("chat", Status.STATUS_CODE_ERROR),
        "model_not_found": ("chat", Status.STATUS_CODE_ERROR),
        "invalid_value": ("text_completion", Status.STATUS_CODE_ERROR),
        None: ("text_completion test-model", Status.STATUS_CODE_UNSET),
    }
    assert len(collector.requests(4)) == 4
    assert attributes(spans[None]).items() >= {"fairlane.batch.id": batch.id, "fairlane.tier": "batch"}.items()


@pytest.mark.parametrize(
    ("given", "path"),
    [("", "/v1/traces"), ("/", "/v1/traces"), ("/v1/traces/", "/v1/traces"), ("/otlp?a=b", "/otlp/v1/traces?a=b")],
)
def test_the_url_may_leave_out_the_path(collector, given, path):
    export_one(collector.url + given)
    assert [(at, headers["content-type"]) for at, headers, _ in collector.posts] == [(path, "application/x-protobuf")]


def test_credentials_reach_the_collector_and_no_proxy_or_status(collector, monkeypatch, start):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b")
        live = start(otlp_traces_endpoint=collector.url.replace("//", "//me:hunter%402@"))
        live.post(TEXT)
        collector.requests(1)
    headers = collector.posts[0][1]
    assert headers["x-team"] == "a b"
    assert headers["authorization"] == "Basic " + base64.b64encode(b"me:hunter@2").decode()
    assert "hunter" not in live.admin("GET", "/status").text
    assert "hunter" not in repr(live.gateway.registry._entry)


def test_another_host_is_reached_through_the_proxy(collector, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setattr(trace_export, "proxy_for", lambda _: collector.url)
        export_one(url)
    assert collector.posts[0][0] == f"{url}/v1/traces"


def test_a_stalled_collector_delays_no_request(collector, start):
    collector.answering.clear()
    live = start(otlp_traces_endpoint=collector.url)
    live.post(TEXT)
    collector.requests(1)
    assert [live.post(TEXT).status for _ in range(3)] == [200] * 3
    assert len(collector.posts) == 1
    collector.answering.set()
    assert len(collector.requests(4)) == 4


def test_a_stalled_collector_bounds_the_backlog_and_the_shutdown(collector, monkeypatch):
    monkeypatch.setattr(trace_export, "_MAX_WAITING", 10)
    monkeypatch.setattr(trace_export, "_CLOSE_TIMEOUT_S", 0.1)
    collector.answering.clear()
    export = TraceExport(collector.url)
    export.add(refusal())
    collector.requests(1)
    for _ in range(100):
        export.add(refusal())
    assert len(export._waiting) == 10
    began_s = time.monotonic()
    export.close()
    assert time.monotonic() - began_s < 5


@pytest.mark.parametrize("status", [401, 308])
def test_a_refusing_collector_gives_one_warning_and_is_used_again_once_it_accepts(collector, caplog, status):
    collector.status = status
    export = TraceExport(f"{collector.url}?token=hunter2")
    for count in (1, 2):
        export.add(refusal())
        collector.requests(count)
    collector.status = 200
    export.add(refusal())
    export.close()
    assert len(collector.requests(3)) == 3
    assert caplog.messages == [
        f"Traces for --otlp-traces-endpoint are being dropped: the collector answered with status {status}"
    ]


def test_a_callers_malformed_tracestate_is_dropped_and_not_logged(collector, start, caplog):
    live = start(otlp_traces_endpoint=collector.url)
    headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "not valid"}
    live.call("POST", TEXT, live.body(TEXT), headers=headers)
    (span,) = collector.requests(1)
    assert (span.trace_id.hex(), span.trace_state) == (TRACE_ID, "")
    assert "not valid" not in caplog.text


def test_with_tracing_off_the_tracing_sdk_is_not_imported():
    modules = {"opentelemetry.sdk.trace", "opentelemetry.exporter", "google.protobuf"}
    code = f"import sys, fairlane.server; sys.exit(bool({modules} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
