import json
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from fairlane.gateway.observability.ledger_metrics import LedgerMetrics
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.tenancy.store_api import LedgerStatus
from tests.support import program, wait_until
from tests.support.batches import ended, line, submit
from tests.support.contract import error_of
from tests.support.live import CHAT, METRICS_KEY, TEXT

MONITORING = Path(__file__).parents[3] / "deploy" / "monitoring"
STORY = "You are the clerk of a small shop, and you answer each question about its orders in one short line. " * 6


def test_metrics_agree_with_the_ledger(start):
    live = start(slo_ttft_ms=10**6, slo_tpot_ms=10**6)
    other = live.new_tenant("other", limits={"requests_per_minute": 1})
    for _ in range(3):
        live.post(TEXT, prompt=STORY, stream=True)
    assert [live.post(TEXT, key=other, max_tokens=2).status for _ in range(2)] == [200, 429]
    live.post(TEXT, key="wrong")
    live.post(CHAT, structured_outputs={"choice": ["a", "b"]})
    usage, own = live.call("GET", "/v1/usage").json, {"tenant": "default"}
    names = (
        "requests",
        "prompt_tokens",
        "prefix_cache_queries",
        "prefix_cache_hits",
        "generation_tokens",
        "request_goodput",
    )
    counts = ("requests", "prompt_tokens", "prompt_tokens", "cached_tokens", "completion_tokens", "requests")
    assert [live.metric(f"{name}_total", **own) for name in names] == [usage[name] for name in counts]
    assert usage["cached_tokens"] > 200
    assert live.metric("request_success_total", tenant="other", finished_reason="length") == 1
    assert live.metric("request_refusals_total", tenant="other", reason="rate_limit_exceeded") == 1
    assert live.metric("request_refusals_total", tenant="(none)", reason="invalid_api_key") == 1
    for name in (
        "time_to_first_token",
        "request_queue_time",
        "e2e_request_latency",
        "request_gateway_time",
        "ledger_commit",
    ):
        assert (live.metric(f"{name}_seconds_count"), live.metric(f"{name}_seconds_sum") > 0) == (5, True)
    assert (
        live.metric("inter_token_latency_seconds_bucket", le="10.0")
        == live.metric("inter_token_latency_seconds_count")
        >= 3 * 5 + 1
    )
    assert (live.metric("grammar_compile_seconds_count"), live.metric("grammar_mask_seconds_total") > 0) == (1, True)
    wait_until(lambda: live.metric("event_loop_lag_seconds_count"))


def test_a_request_that_waits_shows_in_the_gauges_the_queue_time_and_the_missed_slo(start):
    live = start(rows=1, slo_ttft_ms=200)
    live.runner.hold()
    with live.connect(live.raw_request(TEXT)) as first, live.connect(live.raw_request(TEXT)) as second:
        time.sleep(0.3)
        live.runner.gate.release(2)
        wait_until(lambda: (live.metric("num_requests_running"), live.metric("num_requests_waiting")) == (1, 1))
        assert live.metric("kv_cache_usage_perc") == 16 / 16384
        live.runner.let_go()
        assert all(b" 200 " in connection.recv(4096) for connection in (first, second))
    wait_until(lambda: live.metric("request_slo_missed_total") == 2)
    assert (live.metric("request_goodput_total"), live.metric("request_queue_time_seconds_sum") > 0.2) == (0, True)


def test_batch_work_is_counted_but_not_timed(live):
    with live.sdk() as sdk:
        ended(sdk, submit(sdk, [line(1)]))
    assert (live.metric("generation_tokens_total"), live.metric("requests_total")) == (6, 1)
    assert live.metric("time_to_first_token_seconds_count") == live.metric("request_goodput_total") == 0


def test_the_tenants_that_are_named_are_bounded_and_a_deleted_one_frees_its_label(start):
    live = start(max_metric_tenants=2)
    keys = [live.new_tenant(name) for name in "abcd"]

    def named():
        return set(re.findall(r'tenant="(.*?)"', live.call("GET", "/metrics", key=METRICS_KEY).text))

    for key in keys:
        live.post(TEXT, key=key)
    assert (named(), live.metric("requests_total", tenant="(other)")) == ({"a", "b", "(other)"}, 2)
    live.admin("DELETE", "/tenants/a")
    live.post(TEXT, key=keys[3])
    assert named() == {"b", "d", "(other)"}


def test_a_request_that_outlives_its_tenant_does_not_bring_its_name_back(live):
    live.runner.hold()
    with live.connect(live.raw_request(TEXT)):
        wait_until(lambda: live.runner.steps_begun)
        live.admin("DELETE", "/tenants/default")
        live.runner.let_go()
        wait_until(lambda: live.metric("requests_total"))
    assert live.metric("requests_total", tenant="(other)") == 1
    assert 'tenant="default"' not in live.call("GET", "/metrics", key=METRICS_KEY).text


def test_the_metrics_key_opens_nothing_else(live):
    assert [live.call("GET", "/metrics", key=key).status for key in (METRICS_KEY, live.key, "")] == [200, 401, 401]
    assert [live.call("GET", path, key=METRICS_KEY).status for path in ("/admin/status", "/v1/models")] == [401, 401]


def test_each_request_has_one_log_line_with_its_id_and_none_of_its_text(start, capfd):
    live = start(request_log=True)
    replies = [
        live.post(TEXT, prompt="a secret", stream=True),
        live.post(TEXT, odd_field="a secret"),
        live.call("GET", f"/v1/{live.key}?secret"),
        live.call("GET", "/v1/models/secret"),
    ]
    live.call("GET", "/health")
    live.stop()
    text = capfd.readouterr().out
    lines = [json.loads(data) for data in text.splitlines()]
    assert [(entry["request_id"], entry["status"]) for entry in lines] == [
        (r.headers["x-request-id"], r.status) for r in replies
    ]
    assert {
        "tenant": "default",
        "route": TEXT,
        "outcome": "completed",
        "prompt_tokens": 2,
        "completion_tokens": 6,
    }.items() <= lines[0].items()
    assert 0 < lines[0]["ttft_ms"] < lines[0]["duration_ms"]
    assert (lines[1]["code"], lines[1]["param"]) == ("unknown_parameter", "odd_field")
    assert "secret" not in text
    assert live.key not in text


def test_the_admin_finds_a_timestamp_at_the_top_of_a_system_prompt(live, smollm_encoder):
    def report(name, system):
        key = live.new_tenant(name)
        for minute in range(8):
            messages = [{"role": "system", "content": system.format(minute)}, {"role": "user", "content": str(minute)}]
            live.post(CHAT, key=key, messages=messages)
        return live.admin("GET", f"/tenants/{name}/prefixes").json

    stamped, steady = report("stamped", "It is 10:0{}. " + STORY), report("steady", STORY)
    assert stamped["differ_at_token"] == len(smollm_encoder.tokenizer.encode("<|im_start|>system\nIt is 10:0").ids)
    assert stamped["positions"] == [{"token": stamped["differ_at_token"], "prompts": 7}]
    assert stamped["shared_tokens_after"] > 0.8 * stamped["prompt_tokens"]
    assert (steady["differ_at_token"] > 0.9 * steady["prompt_tokens"], steady["shared_tokens_after"]) == (True, 0)
    assert live.admin("GET", "/tenants/default/prefixes").json["differ_at_token"] is None
    error_of(live.admin("GET", "/tenants/nobody/prefixes"), 404)


def test_the_page_audit_reports_a_fault(live, monkeypatch):
    assert live.admin("GET", "/pages").json == {"balanced": True, "fault": None, "kv_used_tokens": 0}
    with monkeypatch.context() as patch:
        patch.setattr(live.scheduler.kv_cache.pool, "free_pages", 3)
        assert "free pages is wrong" in live.admin("GET", "/pages").json["fault"]


def promtool(*arguments, **options):
    run = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, cwd=MONITORING, **options)
    assert run.returncode == 0, run.stdout + run.stderr


def test_each_alert_fires_when_it_should_and_only_then():
    promtool("test", "rules", "alerts_test.yml")
    promtool("check", "config", "--syntax-only", "prometheus.yml")
    alerts, tested = (
        set(re.findall(r"alert\w*: (Fairlane\w+)", (MONITORING / name).read_text()))
        for name in ("alerts.yml", "alerts_test.yml")
    )
    assert alerts == tested


def test_the_dashboard_and_the_alerts_are_valid_and_name_only_metrics_that_exist(live, tmp_path):
    dashboard = (MONITORING / "dashboard.json").read_text()
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    rules = [
        {"record": f"query{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(queries)
    ]
    (path := tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", path)
    live.post(TEXT)
    live.post(TEXT, n=0)
    served = set(re.findall(r"^fairlane:\w+", live.call("GET", "/metrics", key=METRICS_KEY).text, re.MULTILINE))
    served |= {
        metric.name for metric in LedgerMetrics(SimpleNamespace(status=LedgerStatus(1, 1, 1, None, 1, 1))).collect()
    }
    assert set(re.findall(r"fairlane:\w+", dashboard + (MONITORING / "alerts.yml").read_text())) <= served


def test_deleted_tenants_leave_nothing_in_the_metrics(live):
    def held_bytes(first):
        for number in range(first, first + 1500):
            stats = RequestStats("POST", "/v1/completions", tenant=f"tenant-{number}", code="refused")
            live.gateway.metrics.on_request_end(stats)
            live.gateway.metrics.forget(stats.tenant)
        return sum(map(sys.getsizeof, vars(live.gateway.metrics).values()))

    assert abs(held_bytes(0) - held_bytes(1500)) < 1000
    assert live.metric("request_refusals_total") == 0
