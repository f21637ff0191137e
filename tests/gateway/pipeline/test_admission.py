"""Rate limits, quotas, tiers and deadlines, as a client sees them."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import wait_until
from tests.support.contract import error_of
from tests.support.live import CHAT, HELLO, TEXT, read_until

BULKY = {"stream": True, "logprobs": True, "top_logprobs": 20, "max_tokens": 1500, "ignore_eos": True}


def limit(live, **limits):
    assert live.admin("PATCH", "/tenants/default", {"limits": limits}).status == 200


def together(live, count, path=TEXT, **fields):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: live.post(path, **fields), range(count)))


def own_usage(live):
    usage = live.call("GET", "/v1/usage").json
    return usage["prompt_tokens"] + usage["completion_tokens"], usage["remaining"]


@pytest.mark.parametrize("quota", ["tokens_per_day", "tokens_per_month"])
@pytest.mark.parametrize("n", [1, 4])
def test_parallel_calls_never_pass_a_quota_and_end_with_length(redis_url, live, quota, n):
    limit(live, **{quota: 1000})
    replies = together(live, 10, max_tokens=600, ignore_eos=True, n=n)
    served = [reply.json for reply in replies if reply.status == 200]
    assert {choice["finish_reason"] for reply in served for choice in reply["choices"]} == {"length"}
    assert {error_of(reply, 429)["code"] for reply in replies if reply.status != 200} <= {"insufficient_quota"}
    assert own_usage(live)[0] == sum(reply["usage"]["total_tokens"] for reply in served) == 1000
    refused = live.post(TEXT)
    assert (error_of(refused, 429)["code"], refused.headers["x-should-retry"]) == ("insufficient_quota", "false")


@pytest.mark.parametrize("fields", [{"max_tokens": 200}, {}, {"max_tokens": 200, "n": 4}], ids=str)
def test_tokens_served_stay_within_the_bucket_plus_its_refill(redis_url, start, fields):
    live = start(park_timeout=0.05)
    limit(live, tokens_per_minute=500)
    began = time.monotonic()
    replies = together(live, 20, CHAT, ignore_eos=True, **fields)
    served = sum(reply.json["usage"]["total_tokens"] for reply in replies if reply.status == 200)
    assert 500 - 32 < served == own_usage(live)[0] <= 500 + (time.monotonic() - began) * 500 / 60


def test_a_stream_that_empties_the_bucket_slows_down_and_loses_nothing(redis_url, live):
    limit(live, tokens_per_minute=1800)
    began = time.monotonic()
    *chunks, _ = live.post(TEXT, prompt=[9] * 1790, max_tokens=36, ignore_eos=True, stream=True).events
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Hello there, world!" * 6
    assert time.monotonic() - began >= (1790 + 36 - 1800) / 30


def test_a_huge_max_tokens_that_goes_unused_locks_no_one_out(redis_url, live):
    limit(live, tokens_per_day=2000, tokens_per_minute=2000, max_concurrent=40)
    live.runner.hold()
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(together, live, 40, max_tokens=2000)
        wait_until(lambda: own_usage(live)[1]["max_concurrent"] == 0)
        live.runner.let_go()
    assert {reply.json["choices"][0]["finish_reason"] for reply in replies.result()} == {"stop"}
    used, remaining = own_usage(live)
    assert (used, remaining["tokens_per_day"], remaining["max_concurrent"]) == (40 * 7, 2000 - 40 * 7, 40)


def test_every_way_out_gives_the_slot_back_once(redis_url, live):
    limit(live, max_concurrent=2)
    for count in range(1, 6):
        with live.connect(live.raw_request(CHAT, **BULKY)) as connection:
            assert b"200 OK" in read_until(connection, b"data:")
        wait_until(lambda count=count: len(live.ledger()) == count)
    assert [live.post(TEXT, **fields).status for fields in ({}, {"prompt": ""}, {"deadline_ms": 0.001})] == [
        200,
        400,
        429,
    ]
    with live.connect(live.raw_request(CHAT, **BULKY)), live.connect(live.raw_request(CHAT, **BULKY)):
        wait_until(lambda: live.engine.stats.parked == 2)
        assert "at once: the limit is 2." in error_of(live.post(TEXT), 429)["message"]
    wait_until(lambda: own_usage(live)[1]["max_concurrent"] == 2)


def test_a_refusal_has_true_headers_costs_nothing_and_comes_before_tokenizing(redis_url, live, monkeypatch):
    limit(live, requests_per_minute=1, tokens_per_minute=6, tokens_per_day=100)
    headers = live.post(TEXT, max_tokens=2).headers
    assert {name.removeprefix("x-ratelimit-"): value for name, value in headers.items() if "ratelimit" in name} == {
        **{"limit-requests": "1", "remaining-requests": "0", "reset-requests": "1m0s"},
        **{"limit-tokens": "6", "remaining-tokens": "3", "reset-tokens": "30s"},
    }
    monkeypatch.delattr(type(live.model_files.encoder), "encode_text")
    refused = live.post(TEXT, stream=True)
    assert (error_of(refused, 429)["code"], refused.headers["x-ratelimit-remaining-requests"]) == (
        "rate_limit_exceeded",
        "0",
    )
    assert 0 <= 1000 * int(refused.headers["retry-after"]) - int(refused.headers["retry-after-ms"]) < 1000
    assert 30_000 < int(refused.headers["retry-after-ms"]) <= 60_001
    assert (own_usage(live)[1]["tokens_per_day"], len(live.ledger())) == (97, 1)


def test_the_sdks_one_retry_at_the_stated_time_succeeds(redis_url, live):
    limit(live, tokens_per_minute=1200)
    assert live.post(TEXT, prompt=[9] * 1199, max_tokens=1).status == 200
    with live.sdk() as sdk:
        completions = sdk.with_options(max_retries=1).chat.completions.with_streaming_response
        with completions.create(model="test-model", messages=HELLO, max_completion_tokens=1) as response:
            assert response.retries_taken == 1


def test_a_prompt_larger_than_the_whole_bucket_is_told_so_even_when_it_is_empty(live):
    limit(live, tokens_per_minute=30)
    for _ in range(2):
        refused = live.post(TEXT, prompt=" the" * 30)
        assert "Request too large: the prompt has 30 tokens" in error_of(refused, 429)["message"]
        assert (refused.headers["x-should-retry"], "retry-after" in refused.headers) == ("false", False)
        live.post(TEXT, prompt=[9] * 29, max_tokens=1)


@pytest.mark.parametrize(
    ("ceiling", "asked", "used"),
    [
        ("default", "priority", "default"),
        ("priority", "fast", "priority"),
        ("priority", "auto", "default"),
        ("flex", None, "flex"),
    ],
)
def test_the_tier_is_lowered_to_the_tenants_ceiling_and_named(live, ceiling, asked, used):
    reply = live.post(CHAT, key=live.new_tenant("a", max_service_tier=ceiling), service_tier=asked)
    assert reply.json["service_tier"] == live.records()[0]["tier"] == used


def test_a_priority_call_preempts_flex_work_which_ends_intact_and_is_billed_once(live):
    key = live.new_tenant("a", max_service_tier="priority")
    live.runner.hold()
    with ThreadPoolExecutor() as pool:
        flex = pool.submit(together, live, 4, service_tier="flex", max_tokens=600, ignore_eos=True)
        wait_until(lambda: live.runner.gate.release() or live.engine.stats.running == 4)
        urgent = pool.submit(live.post, TEXT, key=key, service_tier="priority", max_tokens=1)
        wait_until(lambda: live.runner.gate.release() or urgent.done())
        assert (live.engine.stats.displacements, flex.done()) == (1, False)
        live.runner.let_go()
    assert {reply.json["choices"][0]["text"] for reply in flex.result()} == {"Hello there, world!" * 100}
    assert live.ledger() == [("completed", 1, 1), *[("completed", 1, 600)] * 4]


@pytest.mark.parametrize("stream", [False, True])
def test_a_deadline_that_cannot_be_met_is_refused_and_not_retried_and_costs_nothing(live, stream):
    limit(live, requests_per_minute=3)
    live.runner.next_token = lambda output, sampling: time.sleep(0.02) or 19556
    assert live.post(TEXT, max_tokens=5, deadline_ms=60_000).status == 200
    with live.sdk() as sdk, pytest.raises(openai.RateLimitError) as refusal:
        sdk.chat.completions.create(
            model="test-model",
            messages=HELLO,
            stream=stream,
            extra_body={"min_tokens": 1500},
            extra_headers={"X-Deadline-Ms": "5000"},
        )
    assert (refusal.value.code, refusal.value.response.headers["x-should-retry"]) == ("deadline_exceeded", "false")
    assert (len(live.ledger()), own_usage(live)[1]["requests_per_minute"]) == (1, 2)


def test_a_deadline_that_passes_ends_the_request_which_is_billed_for_what_was_made(live):
    live.runner.next_token = lambda output, sampling: time.sleep(0.01) or 19556 + len(output)  # so no draft is right
    reply = live.post(TEXT, max_tokens=1500, deadline_ms=500)
    assert (error_of(reply, 504)["code"], reply.headers["x-should-retry"]) == ("deadline_exceeded", "false")
    *chunks, last = live.post(TEXT, max_tokens=1500, deadline_ms=500, stream=True).events
    assert (last["error"]["code"], {chunk["choices"][0]["finish_reason"] for chunk in chunks}) == (
        "deadline_exceeded",
        {None},
    )
    assert [(outcome, 0 < tokens <= 52) for outcome, _, tokens in live.ledger()] == [("deadline_exceeded", True)] * 2


def test_overload_sheds_the_heaviest_tenant_with_retry_after_and_serves_the_light_one(start):
    live = start(rows=1, max_queue_depth=4)
    other = live.new_tenant("other")
    live.runner.hold()
    with ThreadPoolExecutor(9) as pool:
        flood = [pool.submit(live.post, TEXT, max_tokens=1000, ignore_eos=True) for _ in range(8)]
        wait_until(lambda: live.runner.gate.release() or sum(call.done() for call in flood) == 3)
        light = pool.submit(live.post, TEXT, key=other)
        wait_until(lambda: live.runner.gate.release() or sum(call.done() for call in flood) == 4)
        shed = [call.result() for call in flood if call.done()]
        live.runner.let_go()
    assert {(error_of(reply, 429)["code"], reply.headers["retry-after"]) for reply in shed} == {("queue_full", "1")}
    assert (light.result().status, len(live.ledger())) == (200, 5)


def test_two_replicas_on_one_redis_share_a_quota(redis_server, start):
    one, two = start(redis_url=redis_server.url), start(redis_url=redis_server.url)
    two.key = one.key
    limit(two, tokens_per_day=1500)
    with ThreadPoolExecutor() as pool:
        batches = list(pool.map(lambda live: together(live, 5, max_tokens=600, ignore_eos=True), (one, two)))
    assert sum(r.json["usage"]["total_tokens"] for batch in batches for r in batch if r.status == 200) == 1500


@pytest.mark.parametrize("quota", ["tokens_per_day", "tokens_per_month"])
def test_a_prompt_larger_than_a_whole_quota_is_not_told_to_wait(live, quota):
    limit(live, **{quota: 200})
    reply = live.post(TEXT, prompt=[5] * 300)
    assert "Request too large" in error_of(reply, 429)["message"]
    assert ("retry-after" in reply.headers, reply.headers["x-should-retry"]) == (False, "false")
