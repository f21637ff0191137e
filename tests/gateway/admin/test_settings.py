"""The step budget and row limit of a live server. Its scripted models start with 4 rows and 64 of 256 tokens."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.support.catalogue import load, unload
from tests.support.command import Fairlane
from tests.support.contract import error_of
from tests.support.live import TEXT

BACK = {"max_num_seqs": None, "max_num_batched_tokens": None}


def change(live, **fields):
    reply = live.admin("PATCH", "/settings", fields)
    assert reply.status == 200, reply.text
    return reply.json


def shown(live):
    entries = live.admin("GET", "/settings").json["data"]
    return {entry["model"]: (entry["max_num_seqs"], entry["max_num_batched_tokens"]) for entry in entries}


def wait_for_engine(live, rows, budget_tokens, model="test-model"):
    scheduler = live.engine._models[model].scheduler
    wait_until(lambda: (scheduler._sequences.rows, scheduler.budget.tokens) == (rows, budget_tokens))


def audited(live):
    return [entry for entry in live.admin("GET", "/audit").json["data"] if entry["action"] == "settings.update"]


def test_a_change_is_audited_and_shown_and_one_call_puts_it_back(live):
    before = live.admin("GET", "/settings").json
    status = live.admin("GET", "/status").json
    assert before["data"][0]["maximum"] == {"max_num_seqs": 4, "max_num_batched_tokens": 256}
    change(live, max_num_seqs=2)
    changed = change(live, max_num_batched_tokens=200)
    assert (changed["max_num_seqs"], changed["max_num_batched_tokens"]) == (2, 200)
    wait_for_engine(live, 2, 200)
    now = live.admin("GET", "/status").json
    assert (now["settings"]["max_num_seqs"], now["settings"]["max_num_batched_tokens"]) == (2, 200)
    assert now["settings_hash"] != status["settings_hash"]
    assert change(live, **BACK) == change(live, **BACK) == before
    wait_for_engine(live, 4, 64)
    assert live.admin("GET", "/status").json["settings_hash"] == status["settings_hash"]
    both = {"max_num_seqs": 2, "max_num_batched_tokens": 200}
    assert [entry["details"]["models"]["test-model"] for entry in audited(live)] == [
        {"from": None, "to": {"max_num_seqs": 2}},
        {"from": {"max_num_seqs": 2}, "to": both},
        {"from": both, "to": None},
    ]


def test_lowering_the_row_limit_under_open_requests_changes_no_reply_and_no_bill(live):
    fields = {"max_tokens": 30, "ignore_eos": True}
    expected = live.post(TEXT, **fields).json["choices"]
    live.runner.hold()
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(live.post, TEXT, **fields) for _ in range(4)]
        wait_until(lambda: len(live.engine._open_ids) == 4)
        live.runner.gate.release(3)
        wait_until(lambda: live.engine.stats.running == 4)
        change(live, max_num_seqs=1)
        live.runner.let_go()
    assert [reply.result().json["choices"] for reply in replies] == [expected] * 4
    assert live.ledger() == [("completed", 1, 30)] * 5
    assert live.engine.stats.displacements == 3


def test_a_bad_change_is_refused_with_its_cause_and_changes_nothing(live):
    for fields, param, words in [
        ({"max_num_seqs": 5}, "max_num_seqs", "from 1 to 4, which is what the buffers of 'test-model' were sized for"),
        ({"max_num_seqs": 1, "max_num_batched_tokens": 257}, "max_num_batched_tokens", "higher --max-num-batched"),
        ({"max_num_seqs": 3, "max_num_batched_tokens": 2}, "max_num_seqs", "max_num_batched_tokens, which is 2"),
        ({"max_num_seqs": 0}, "max_num_seqs", "must be an integer no less than 1."),
        ({"max_num_seqs": True}, "max_num_seqs", "must be an integer no less than 1."),
        ({"max_num_seqs": 10**30}, "max_num_seqs", "from 1 to 4"),
        ({"kv_cache_memory": 1}, "kv_cache_memory", "only with a restart"),
        ({"max_num_seq": 1}, "max_num_seq", "Did you mean max_num_seqs?"),
    ]:
        error = error_of(live.admin("PATCH", "/settings", fields), 400)
        assert error["param"] == param
        assert words in error["message"]
    assert error_of(live.admin("PATCH", "/settings", {"model": "x", **BACK}), 404)["code"] == "model_not_found"
    assert (shown(live), audited(live)) == ({"test-model": (4, 64)}, [])


def test_a_budget_below_the_row_limit_lowers_that_too_as_at_the_start(live):
    assert change(live, max_num_batched_tokens=3)["max_num_seqs"] == 3
    wait_for_engine(live, 3, 3)


def test_a_viewer_reads_an_operator_changes_and_a_tenant_does_neither(live):
    viewer, operator = (live.admin("POST", "/keys", {"name": r, "role": r}).json["key"] for r in ("viewer", "operator"))
    keys = live.key, viewer, operator
    assert [live.call("GET", "/admin/settings", key=key).status for key in keys] == [401, 200, 200]
    assert [live.call("PATCH", "/admin/settings", {"max_num_seqs": 1}, key=key).status for key in keys] == [
        401,
        403,
        200,
    ]
    assert [entry["actor"] for entry in audited(live)] == ["operator"]


def test_a_change_is_for_every_model_or_for_one_and_follows_a_name_through_a_reload(start):
    live = start(more_models=["other"])
    change(live, max_num_seqs=3)
    assert change(live, model="other", max_num_seqs=1)["max_num_seqs"] == 1
    assert shown(live) == {"test-model": (3, 64), "other": (1, 64)}
    unload(live, "other")
    load(live, "other")
    load(live, "new")
    wait_for_engine(live, 1, 64, "other")
    wait_for_engine(live, 4, 64, "new")
    unload(live, "other")
    assert change(live, **BACK)["overrides"] == {}


def test_a_change_outlasts_a_restart_which_logs_it(start, redis_url, caplog):
    change(first := start(), max_num_seqs=2)
    first.stop()
    caplog.clear()
    wait_for_engine(start(), 2, 64)
    assert "an admin has set max_num_seqs to 2" in caplog.text


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
def test_replicas_of_the_same_role_follow_as_far_as_their_own_buffers_go(start, redis_url):
    first, second, small, prefill = start(), start(), start(rows=2), start(role="prefill")
    change(first, max_num_seqs=3, max_num_batched_tokens=32)
    wait_for_engine(second, 3, 32)
    wait_for_engine(small, 2, 32)
    assert shown(prefill) == {"test-model": (4, 64)}
    assert first.gateway.registry.settings_hash == second.gateway.registry.settings_hash
    assert first.gateway.registry.settings_hash != small.gateway.registry.settings_hash
    change(small, **BACK)
    wait_for_engine(first, 4, 64)


def test_the_command_sets_shows_and_resets(live):
    fairlane = Fairlane(live)
    fairlane("settings", "set", "--max-num-seqs", 2, "--max-num-batched-tokens", 100)
    fairlane("settings", "set", "--model", "test-model", "--max-num-seqs", "none")
    assert fairlane.json("settings", "show")["overrides"] == {"test-model": {"max_num_batched_tokens": 100}}
    assert "were sized for" in fairlane("settings", "set", "--max-num-seqs", 9, fails=True)
    assert "give --max-num-seqs" in fairlane("settings", "set", fails=True)
    assert fairlane.json("settings", "reset")["overrides"] == {}
