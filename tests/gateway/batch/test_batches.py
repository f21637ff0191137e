import time

import openai
import pytest

from fairlane.batches import space
from fairlane.batches.journal import Billed, Journal
from fairlane.gateway.batch import batch_routes, line_runner
from fairlane.tenancy.store_api import StoreUnavailable
from tests.support import wait_until
from tests.support.batches import assert_billed_once, ended, line, once, read, slow_down, submit
from tests.support.contract import check, error_of
from tests.support.live import CHAT, TEXT, serving


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(line_runner, "RETRY_S", 0.02)


def test_a_batch_through_the_sdk_is_answered_in_order_and_billed_at_its_own_price(redis_url, live):
    live.admin(
        "PATCH",
        "/tenants/default",
        {"prices": {"default": {"input": 9, "output": 9}, "batch": {"input": 1, "output": 2}}},
    )
    choice = {"structured_outputs": {"choice": ["yes", "no"]}}
    lines = [
        *(line(n, url=CHAT) for n in range(60)),
        "",
        line("bad", url=CHAT, top_p=7),
        line("s", url=CHAT, stream=True),
        line("g", url=CHAT, **choice),
    ]
    with live.sdk() as sdk:
        made = submit(sdk, "\r\n".join(lines).encode("utf-16"), CHAT, metadata={"job": "<b>"})
        sdk.files.delete(made.input_file_id)
        batch = ended(sdk, made)
        answers, errors = read(sdk, batch.output_file_id), read(sdk, batch.error_file_id)
        assert list(sdk.batches.list()) == [batch]
    check("Batch", live.call("GET", f"/v1/batches/{batch.id}").json)
    check("ListBatchesResponse", live.call("GET", "/v1/batches").json)
    assert (batch.status, batch.metadata, batch.request_counts.to_dict()) == (
        "completed",
        {"job": "<b>"},
        {"total": 63, "completed": 61, "failed": 2},
    )
    assert [answer["custom_id"] for answer in answers] == [*map(str, range(60)), "g"]
    texts = [
        check("CreateChatCompletionResponse", a["response"]["body"])["choices"][0]["message"]["content"]
        for a in answers
    ]
    assert (set(texts[:-1]), texts[-1] in ("yes", "no")) == ({"Hello there, world!"}, True)
    assert [(e["line"], e["response"]["status_code"], e["response"]["body"]["error"]["param"]) for e in errors] == [
        (62, 400, "top_p"),
        (63, 400, "stream"),
    ]
    assert_billed_once(answers, live.records())
    assert {record["output_price"] for record in live.records()} == {"2"}
    assert batch.usage.output_tokens == live.call("GET", "/v1/usage").json["completion_tokens"]
    assert error_of(live.call("POST", f"/v1/batches/{batch.id}/cancel"), 409)["code"] == "batch_ended"


def test_a_file_with_bad_lines_fails_whole_with_their_numbers(live):
    with live.sdk() as sdk:
        batch = ended(sdk, submit(sdk, [line(1), "", "{oops", line(1)]))
    check("Batch", live.call("GET", f"/v1/batches/{batch.id}").json)
    assert (batch.status, [error.line for error in batch.errors.data], live.records()) == ("failed", [3, 4], [])


def test_batch_work_counts_toward_quotas_and_leaves_the_buckets_to_live_requests(redis_url, live):
    limits = {"tokens_per_day": 300, "requests_per_minute": 1, "max_concurrent": 1, "tokens_per_minute": 20}
    with live.sdk(key := live.new_tenant("small", limits=limits)) as sdk:
        batch = ended(sdk, submit(sdk, map(line, range(60))))
        answers, errors = read(sdk, batch.output_file_id), read(sdk, batch.error_file_id)
    assert {error["response"]["body"]["error"]["code"] for error in errors} == {"insufficient_quota"}
    usage = live.call("GET", "/v1/usage", key=key).json
    assert (
        290 <= usage["prompt_tokens"] + usage["completion_tokens"] == 300 - usage["remaining"]["tokens_per_day"] <= 300
    )
    assert [usage["remaining"][name] for name in list(limits)[1:]] == [1, 1, 20]
    assert_billed_once(answers, live.records())


def test_what_is_left_of_a_quota_goes_to_whole_answers(live):
    with live.sdk(live.new_tenant("small", limits={"tokens_per_day": 1000})) as sdk:
        batch = ended(sdk, submit(sdk, [line(n, max_tokens=90, ignore_eos=True) for n in range(10, 50)]), 90)
        answers, errors = read(sdk, batch.output_file_id), read(sdk, batch.error_file_id)
    assert [answer["response"]["body"]["usage"]["total_tokens"] for answer in answers] == [94] * 10
    assert [error["response"]["body"]["error"]["code"] for error in errors] == ["insufficient_quota"] * 30
    assert live.metric("generation_tokens_total") < 2500  # every line's own try would take 3,500
    assert_billed_once(answers, live.records())


def test_lines_go_together_again_once_the_quota_is_raised(live):
    slow_down(live)
    with live.sdk(live.new_tenant("small", limits={"tokens_per_day": 300})) as sdk:
        batch = submit(sdk, [line(n, max_tokens=90, ignore_eos=True) for n in range(10, 200)])
        once(sdk, batch, lambda now: now.request_counts.completed > 1, 90)
        live.admin("PATCH", "/tenants/small", {"limits": {"tokens_per_day": None}})
        wait_until(lambda: live.engine.stats.running == 4, 90)


def test_the_admin_sees_a_batch_and_what_it_holds_and_can_cancel_it(live):
    live.runner.hold()
    with live.sdk() as sdk:
        batch = submit(sdk, [line(1, max_tokens=7)])
        wait_until(lambda: live.runner.steps_begun)
        assert live.admin("GET", "/tenants?used=true").json["data"][0]["used"]["tokens_held"] == 3 + 7
        assert [each["id"] for each in live.admin("GET", "/tenants/default/batches").json["data"]] == [batch.id]
        assert live.admin("POST", f"/tenants/default/batches/{batch.id}/cancel").json["status"] == "cancelling"
        live.runner.let_go()
        assert ended(sdk, batch).status == "cancelled"


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_counts_are_live_and_an_early_end_keeps_what_was_answered(live, monkeypatch, ending):
    monkeypatch.setattr(batch_routes, "COMPLETION_WINDOW_S", 3 if ending == "expired" else 99)
    slow_down(live)
    with live.sdk() as sdk:
        running = once(sdk, submit(sdk, map(line, range(2000))), lambda now: now.request_counts.completed)
        assert (running.status, running.request_counts.total) == ("in_progress", 2000)
        if ending == "cancelled":
            assert sdk.batches.cancel(running.id).status in ("cancelling", "cancelled")
        batch = ended(sdk, running)
        answers, errors = read(sdk, batch.output_file_id), read(sdk, batch.error_file_id)
    assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == (
        ending,
        len(answers),
        len(errors),
    )
    assert sorted(int(output["custom_id"]) for output in answers + errors) == list(range(2000))
    assert {error["error"]["code"] for error in errors} == {f"batch_{ending}"}
    assert_billed_once(answers, live.records())
    live.wait_for_idle()


def test_a_batch_that_waits_behind_another_can_be_cancelled_and_too_many_are_refused(live, monkeypatch):
    monkeypatch.setattr(space, "MAX_OPEN_BATCHES", 2)
    live.runner.hold()
    with live.sdk() as sdk:
        submit(sdk, map(line, range(100)))
        wait_until(lambda: live.runner.steps_begun)
        time.sleep(0.3)
        second = once(sdk, submit(sdk, [line(1)]), lambda now: now.status == "in_progress")
        with pytest.raises(openai.RateLimitError):
            submit(sdk, [line(1)])
        assert ended(sdk, sdk.batches.cancel(second.id)).status == "cancelled"


def test_a_suspended_tenants_batch_waits(live):
    slow_down(live)
    with live.sdk() as sdk:
        batch = submit(sdk, map(line, range(100)))
        live.admin("PATCH", "/tenants/default", {"suspended": True})
        time.sleep(0.3)
        live.wait_for_idle()
        assert len(live.records()) < 100
        live.admin("PATCH", "/tenants/default", {"suspended": False})
        assert_billed_once(read(sdk, ended(sdk, batch).output_file_id), live.records())
    assert len(live.records()) == 100


def test_a_line_on_which_the_engine_fails_is_an_error_that_costs_nothing(live):
    script = live.runner.next_token
    live.runner.next_token = lambda output, sampling: 1 // 0 if sampling.seed == 13 else script(output, sampling)
    with live.sdk() as sdk:
        batch = ended(sdk, submit(sdk, [line(1), line(2, seed=13)]))
        assert [error["response"]["status_code"] for error in read(sdk, batch.error_file_id)] == [500]
        assert_billed_once(read(sdk, batch.output_file_id), live.records())


@pytest.mark.parametrize("cut", ["nowhere", "before the ledger", "after the ledger"])
def test_a_stop_between_the_journal_and_the_ledger_still_bills_each_line_once(
    tmp_path, smollm_encoder, monkeypatch, redis_url, cut
):
    with (
        serving(tmp_path, smollm_encoder, redis_url=redis_url) as first,
        first.sdk() as sdk,
        monkeypatch.context() as patch,
    ):
        slow_down(first)
        batch = once(sdk, submit(sdk, map(line, range(120))), lambda now: now.request_counts.completed)
        add, settle, cut_off = Journal.add, first.gateway.store.ledger.settle, []

        def add_unless_billed(journal, entry):
            if isinstance(entry, Billed):
                raise cut_off.append(entry) or OSError("the disk is full")
            add(journal, entry)

        async def settle_unless_completed(lease, outcome, used):
            if outcome:
                raise cut_off.append(lease) or StoreUnavailable()
            return await settle(lease, outcome, used)

        if cut == "after the ledger":
            patch.setattr(Journal, "add", add_unless_billed)
        if cut == "before the ledger":
            first.gateway.store.ledger.settle = settle_unless_completed
        wait_until(lambda: cut == "nowhere" or cut_off)
        first.stop()
    with serving(tmp_path, smollm_encoder, redis_url=redis_url) as second, second.sdk(first.key) as sdk:
        answers = read(sdk, ended(sdk, batch).output_file_id)
        assert [answer["custom_id"] for answer in answers] == list(map(str, range(120)))
        assert_billed_once(answers, second.records())
        assert 0 < second.metric("requests_total") < 120


@pytest.mark.parametrize(
    "fields", [{"endpoint": "/v1/moderations"}, {"completion_window": "1h"}, {"metadata": {"a": 1}}, {"colour": "red"}]
)
def test_a_bad_batch_request_names_its_field(live, fields):
    body = {"input_file_id": "file-1", "endpoint": TEXT, "completion_window": "24h"} | fields
    error = error_of(live.call("POST", "/v1/batches", body), 400)
    assert (error["param"] in fields, 'must be "24h"' in error["message"]) == (True, "completion_window" in fields)
