"""The figures that say why a server is slow, against what the engine and the ledger did."""

import csv
import json
import time
from decimal import Decimal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fairlane.engine_api import Usage
from fairlane.gateway.observability.recent_tenants import RecentTenants
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.prices import Price
from tests.support import wait_until
from tests.support.batches import ended, line, submit
from tests.support.contract import error_of
from tests.support.live import CHAT, METRICS_KEY, TEXT, read_until

STORY = "You are the clerk of a small shop, and you answer each question about its orders in one short line. " * 6
BY_KEY = "usage?group_by=prompt_cache_key"


def log_lines(live, capfd):
    live.stop()
    return [json.loads(data) for data in capfd.readouterr().out.splitlines()]


def test_the_histograms_of_lengths_agree_with_the_ledger(live):
    for prompt_tokens, max_tokens in ((3, 1), (4, 2), (100, 5)):
        live.post(TEXT, prompt=[7] * prompt_tokens, max_tokens=max_tokens)
    live.post(TEXT, n=0)
    usage = live.call("GET", "/v1/usage").json
    assert live.metric("request_prompt_tokens_sum") == usage["prompt_tokens"]
    assert live.metric("request_generation_tokens_sum") == usage["completion_tokens"]
    assert [live.metric("request_prompt_tokens_bucket", le=le) for le in ("2.0", "4.0", "128.0")] == [0, 2, 3]
    assert [live.metric("request_generation_tokens_bucket", le=le) for le in ("1.0", "4.0", "+Inf")] == [1, 2, 3]


def test_each_models_steps_are_counted_by_time_and_size(start):
    live = start(more_models=["other"])
    live.post(TEXT, prompt=[[1, 2, 3], [4, 5, 6, 7]], max_tokens=3)
    live.wait_for_idle()
    own = {"model": "test-model"}
    assert live.metric("step_time_seconds_count", **own) == live.runner.steps_begun == 3
    assert [live.metric("step_batch_size_bucket", le=le, **own) for le in ("1.0", "2.0")] == [0, 3]
    assert live.metric("iteration_tokens_total_sum", **own) == live.runner.computed_tokens
    assert live.metric("step_time_seconds_count", model="other") == 0
    shown = live.admin("GET", "/performance").json["histograms"]
    assert (shown["batch_size"]["counts"][:3], shown["prompt_tokens"]["total"]) == ([0, 3, 0], 7)


def test_the_device_is_busy_during_a_step_and_not_between_requests(live):
    assert live.metric("device_busy_seconds_total") == 0
    live.runner.hold()
    with live.connect(live.raw_request(TEXT)) as connection:
        wait_until(lambda: live.metric("device_busy_seconds_total") > 0.05)
        live.runner.let_go()
        read_until(connection, b"usage")
    live.wait_for_idle()
    busy_s = live.metric("device_busy_seconds_total")
    assert busy_s == pytest.approx(live.metric("step_time_seconds_sum"))
    time.sleep(0.02)
    assert live.metric("device_busy_seconds_total") == busy_s


def test_kv_waste_is_the_empty_part_of_the_pages_in_use(live):
    live.runner.hold()
    with live.connect(live.raw_request(TEXT, prompt=list(range(19)))):
        live.runner.gate.release()
        wait_until(lambda: live.runner.steps_begun == 2)
        assert live.metric("kv_cache_waste_perc") == (32 - 20) / 32
        live.runner.let_go()
    live.wait_for_idle()
    assert live.metric("kv_cache_waste_perc") == 0


def test_preemptions_are_counted_for_the_tenant_and_the_request_that_suffered_them(start, capfd):
    live = start(request_log=True)
    live.post(TEXT, key=live.new_tenant("calm"))
    pool = live.scheduler.kv_cache.pool
    live.engine.call(lambda: pool.remove_pages(range(8, pool.page_count)))
    assert live.post(TEXT, prompt=[[1] * 20, [2] * 20], max_tokens=80, ignore_eos=True).status == 200
    total = live.metric("num_preemptions_total")
    assert total > 0
    assert live.metric("tenant_preemptions_total", tenant="default") == total
    assert 'fairlane:tenant_preemptions_total{tenant="calm"} 0.0' in live.call("GET", "/metrics", key=METRICS_KEY).text
    assert [record["preemptions"] for record in live.records()] == [None, total]
    shown = live.admin("GET", "/performance").json["tenants"]
    assert [(row["tenant"], row["preemptions"]) for row in shown] == [("default", total), ("calm", 0)]
    assert [entry.get("preemptions") for entry in log_lines(live, capfd) if entry["route"] == TEXT] == [None, total]


def test_a_tenants_recent_figures_end_after_ten_minutes():
    now_s = 0
    recent = RecentTenants(lambda: now_s)
    for minute in range(30):
        now_s = 60 * minute
        for tenant in ("steady", f"once-{minute}"):
            recent.add(RequestStats("POST", tenant=tenant, outcome="completed", usage=Usage(5, 1, 2)))
    assert [(row["tenant"], row["requests"]) for row in recent.top(1)] == [("steady", 11)]
    assert len(recent.top(100)) == 12
    now_s += 660
    assert recent.top(100) == []


def test_each_slo_is_a_gauge_and_a_buckets_bound(start):
    live = start(slo_ttft_ms=333_000, slo_tpot_ms=77_000)
    live.post(TEXT)
    assert (live.metric("slo_ttft_seconds"), live.metric("slo_tpot_seconds")) == (333, 77)
    assert live.metric("time_to_first_token_seconds_bucket", le="333.0") == 1
    assert live.metric("request_time_per_output_token_seconds_bucket", le="77.0") == 1


def settings_in_metrics(live):
    families = text_string_to_metric_families(live.call("GET", "/metrics", key=METRICS_KEY).text)
    (family,) = (each for each in families if each.name == "fairlane:setting_info")
    return {(sample.labels["setting"], sample.labels["value"], sample.labels["role"]) for sample in family.samples}


def test_the_metrics_name_the_settings_that_differ_and_show_no_address_secret_or_price(start, redis_server, tmp_path):
    first = start(redis_url=redis_server.url)
    same = start(redis_url=redis_server.url, admin_key="another-admin-key", files_dir=str(tmp_path / "own"))
    odd = start(redis_url=redis_server.url, max_choices=3, prices={"default": Price(Decimal("0.4242"), Decimal(1))})
    assert settings_in_metrics(first) == settings_in_metrics(same)
    found = {setting: value for setting, value, _ in settings_in_metrics(odd) - settings_in_metrics(first)}
    assert (set(found), found["max_choices"]) == ({"max_choices", "prices"}, "3")
    for hidden in ("redis://", "127.0.0.1", str(tmp_path), "0.4242", "admin_key"):
        assert hidden not in str(settings_in_metrics(odd))


def test_the_settings_in_the_metrics_follow_a_live_change_and_its_undoing(live):
    before = settings_in_metrics(live)
    assert (live.metric("max_num_seqs"), live.metric("max_num_batched_tokens")) == (4, 64)
    live.admin("PATCH", "/settings", {"max_num_seqs": 2, "max_num_batched_tokens": 32})
    changed = {("max_num_seqs", "2", "mixed"), ("max_num_batched_tokens", "32", "mixed")}
    assert settings_in_metrics(live) - before == changed
    assert (live.metric("max_num_seqs"), live.metric("max_num_batched_tokens")) == (2, 32)
    assert live.metric("settings_info", hash=live.admin("GET", "/status").json["settings_hash"]) == 1
    live.admin("PATCH", "/settings", {"max_num_seqs": None, "max_num_batched_tokens": None})
    assert settings_in_metrics(live) == before


def test_a_prompt_cache_key_reaches_the_log_and_the_ledger_from_each_api_and_from_batches(start, capfd):
    live = start(request_log=True)
    live.post(TEXT, prompt_cache_key="text")
    live.post(CHAT, prompt_cache_key="chat", stream=True)
    live.post(CHAT, prompt_cache_key=None)
    asked = {"model": live.model, "input": "Hi"}
    with live.sdk() as sdk:
        sdk.responses.create(**asked, prompt_cache_key="response")
        ended(sdk, submit(sdk, [line(1, prompt_cache_key="line")]))
        body = asked | {"prompt_cache_key": "response line"}
        entry = {"custom_id": "1", "method": "POST", "url": "/v1/responses", "body": body}
        ended(sdk, submit(sdk, [json.dumps(entry)], "/v1/responses"))
    expected = ["text", "chat", None, "response", "line", "response line"]
    assert [record["prompt_cache_key"] for record in live.records()] == expected
    assert [entry.get("prompt_cache_key") for entry in log_lines(live, capfd) if "outcome" in entry] == expected


def test_hit_rates_are_grouped_by_prompt_cache_key_for_each_tenant_alone(live):
    other = live.new_tenant("other")
    for number in range(4):
        live.post(TEXT, prompt=STORY, prompt_cache_key="steady")
        live.post(TEXT, prompt=f"{number} {STORY}", prompt_cache_key="stamped")
    live.post(TEXT)
    live.post(TEXT, key=other, prompt_cache_key="steady")
    rows = live.call("GET", f"/v1/{BY_KEY}").json["data"]
    assert [(row["prompt_cache_key"], row["requests"]) for row in rows] == [("", 1), ("stamped", 4), ("steady", 4)]
    assert rows[1]["hit_rate"] == 0
    assert rows[2]["hit_rate"] == round(rows[2]["cached_tokens"] / rows[2]["prompt_tokens"], 4) > 0.6
    assert live.admin("GET", f"/tenants/default/{BY_KEY}").json["data"] == rows
    assert [row["requests"] for row in live.call("GET", f"/v1/{BY_KEY}", key=other).json["data"]] == [1]
    error_of(live.admin("GET", f"/{BY_KEY}"), 400)


def test_a_prompt_cache_key_stays_short_text_and_out_of_the_metrics(start, capfd):
    live = start(request_log=True)
    keys = ["=1+1", 'a"\n{"forged": 1}\u2028\x1b\0', "k" * 256, "k" * 100_000, "k" * 100_001]
    assert [live.post(TEXT, prompt_cache_key=key).status for key in keys] == [200] * 5
    stored = [record["prompt_cache_key"] for record in live.records()]
    assert (stored[0], stored[2]) == (keys[0], keys[2])
    assert len(set(stored)) == 5
    assert all(len(key) <= 256 and key.isprintable() for key in stored)
    for path in (BY_KEY + "&", "requests?"):
        rows = list(csv.DictReader(live.call("GET", f"/v1/{path}format=csv").text.splitlines()))
        assert {row["prompt_cache_key"] for row in rows} == {"'=1+1", *stored[1:]}
    assert "kkkk" not in live.call("GET", "/metrics", key=METRICS_KEY).text
    assert [entry["prompt_cache_key"] for entry in log_lines(live, capfd) if "outcome" in entry] == stored


def test_a_prompt_cache_key_is_never_taken_for_the_row_of_older_requests(live):
    live.post(TEXT, prompt_cache_key="(older)")
    (row,) = live.call("GET", f"/v1/{BY_KEY}").json["data"]
    assert row["prompt_cache_key"].startswith("(older)#")
