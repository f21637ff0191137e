"""Aliases over scripted models: weights, prompt lengths, bills and shadow traffic."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairlane.gateway.pipeline import shadow
from fairlane.gateway.pipeline.router import in_order_for
from fairlane.tenancy.catalogue import AliasTarget
from tests.support import wait_until
from tests.support.catalogue import load, names, statuses, text_of, unload
from tests.support.contract import error_of
from tests.support.live import CHAT, END, TEXT, serving


@pytest.fixture
def live(tmp_path, smollm_encoder):
    with serving(tmp_path, smollm_encoder, more_models=["next"]) as live:
        live.say("Hello there, moon!", "next")
        yield live


def put(live, *targets, name="chat", **fields):
    targets = [{"model": each} if isinstance(each, str) else each for each in targets]
    reply = live.admin("PUT", f"/aliases/{name}", {"targets": targets, **fields})
    assert reply.status == 200, reply.text


def report(live):
    return live.admin("GET", "/aliases/chat").json["shadow_report"]


@pytest.mark.parametrize("seed", range(3))
def test_conversations_divide_by_weight_and_move_only_to_a_target_whose_weight_rose(seed):
    rng = random.Random(seed)
    weights = {name: rng.uniform(1, 20) for name in "abc"}

    def chosen(weights):
        targets = [AliasTarget(*each) for each in weights.items()]
        return [in_order_for(f"{seed}-{number}", targets)[0].model for number in range(4000)]

    before = chosen(weights)
    for name, count in Counter(before).items():
        assert count / 4000 == pytest.approx(weights[name] / sum(weights.values()), abs=0.03)
    after = chosen(weights | {"b": 2 * weights["b"]})
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"b"}


def test_a_conversation_keeps_its_target_as_it_grows_and_its_system_prompt_changes(live):
    put(live, "test-model", "next")
    seen = set()
    for number in range(16):
        messages, models = [], set()
        for turn in range(3):
            messages.append({"role": "user", "content": f"Topic {number}, turn {turn}"})
            reply = live.post(CHAT, model="chat", messages=[{"role": "system", "content": f"Time {turn}"}, *messages])
            assert ("moon" in text_of(reply)) == (reply.json["model"] == "next")
            messages.append({"role": "assistant", "content": text_of(reply)})
            models.add(reply.json["model"])
        assert len(models) == 1
        seen |= models
    assert seen == {"test-model", "next"}


def test_every_api_names_the_target_and_stored_conversations_stay_with_theirs(live):
    put(live, "test-model", "next")
    with live.sdk() as sdk:
        for number in range(8):
            first = sdk.responses.create(model="chat", input=f"Topic {number}")
            second = sdk.responses.create(model="chat", input="More", previous_response_id=first.id)
            messages = [{"role": "user", "content": f"Topic {number}"}]
            chunks = list(sdk.chat.completions.create(model="chat", messages=messages, stream=True))
            message = live.call("POST", "/v1/messages", {"model": "chat", "max_tokens": 9, "messages": messages}).json
            assert {second.model, message["model"], *(chunk.model for chunk in chunks)} == {first.model}
            assert ("moon" in second.output_text) == (first.model == "next")


def test_an_alias_may_take_a_models_own_name_and_a_target_of_weight_0_stands_by(live):
    put(live, "next", {"model": "test-model", "weight": 0}, name="test-model")
    assert {live.post(TEXT, user=str(number)).json["model"] for number in range(10)} == {"next"}
    live.admin("DELETE", "/models/next")
    assert live.post(TEXT).json["model"] == "test-model"
    assert live.admin("DELETE", "/aliases/test-model").status == 200
    assert live.admin("GET", "/aliases/test-model").status == 404


def test_prompts_go_by_their_length(live):
    put(
        live,
        {"model": "test-model", "max_prompt_tokens": 10},
        {"model": "next", "min_prompt_tokens": 11, "max_prompt_tokens": 99},
    )
    for tokens, model in [(1, "test-model"), (10, "test-model"), (11, "next"), (99, "next")]:
        for prompt in ([7] * tokens, " a" * tokens, [[7], [7] * tokens]):
            assert live.post(TEXT, model="chat", prompt=prompt).json["model"] == model
    error = error_of(live.post(TEXT, model="chat", prompt=[7] * 100), 400)
    assert (error["code"], "100 tokens > 99 maximum" in error["message"]) == ("context_length_exceeded", True)
    assert live.call("GET", "/v1/models/chat").json["max_model_len"] == 2048


@pytest.mark.parametrize(("gone", "its_tokens", "other_tokens"), [("next", 11, 10), ("test-model", 10, 11)])
def test_a_prompt_whose_target_is_not_loaded_gets_a_503(live, gone, its_tokens, other_tokens):
    def send(tokens):
        return live.post(TEXT, model="chat", prompt=[7] * tokens)

    put(
        live,
        {"model": "test-model", "max_prompt_tokens": 10},
        {"model": "next", "min_prompt_tokens": 11, "max_prompt_tokens": 99},
    )
    unload(live, gone)
    error = error_of(send(its_tokens), 503)
    assert error["code"] == "model_unavailable"
    assert repr(gone) not in error["message"]
    assert send(other_tokens).status == 200
    assert "100 tokens > 99 maximum" in error_of(send(100), 400)["message"]
    with live.loader.held():
        live.admin("POST", "/models", {"model": gone})
        assert error_of(send(its_tokens), 503)["code"] == "model_loading"
    wait_until(lambda: send(its_tokens).status == 200)


def test_an_alias_shows_the_status_of_each_of_its_models(live):
    with live.loader.held():
        live.admin("POST", "/models", {"model": "new"})
        put(live, "test-model", "new", shadow={"model": "next"})
        shown = live.admin("GET", "/aliases/chat").json["model_statuses"]
    assert shown == {"test-model": "ready", "new": "loading", "next": "ready"}
    unload(live, "next")
    assert live.admin("GET", "/aliases/chat").json["model_statuses"]["next"] == "not_loaded"


def test_a_new_model_may_not_be_hidden_by_an_alias_but_one_whose_name_it_took_may_come_back(live):
    put(live, "next")
    error = error_of(live.admin("POST", "/models", {"model": "new", "name": "chat"}), 409)
    assert "The alias 'chat' would hide" in error["message"]
    assert "chat" not in statuses(live)
    put(live, "next", name="test-model")
    unload(live, "test-model")
    assert load(live, "test-model")["status"] == "ready"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"targets": []}, "targets"),
        ({"targets": [{"model": "nothing"}]}, "targets[0].model must be a loaded model"),
        ({"targets": [{"model": "next", "weight": 0}]}, "Give at least one target a weight above 0."),
        ({"targets": [{"model": "next", "weight": -1}]}, "weight"),
        ({"targets": [{"model": "next"}, {"model": "next"}]}, "twice"),
        ({"targets": [{"model": "next", "min_prompt_tokens": 9, "max_prompt_tokens": 8}]}, "above its max"),
        ({"targets": [{"model": "next", "min_prompt_tokens": 10}]}, "No target takes a prompt of length 1."),
        ({"targets": [{"model": "next", "max_prompt_tokens": 8}, {"model": "next", "min_prompt_tokens": 10}]}, "9."),
        ({"targets": [{"model": "next"}], "shadow": {"model": "nothing"}}, "shadow.model"),
        ({"targets": [{"model": "next"}], "shadow": {"model": "next", "share": 10}}, "share"),
    ],
)  # fmt: skip
def test_a_bad_alias_is_refused(live, body, cause):
    assert cause in error_of(live.admin("PUT", "/aliases/chat", body), 400)["message"]
    assert live.admin("GET", "/aliases").json["data"] == []


def test_a_hidden_target_is_named_nowhere_and_costs_its_price_unless_the_alias_has_one(live):
    put(live, "next")
    key = live.new_tenant("narrow", models=["chat"])
    prices = {"next": {"default": {"input": "0", "output": "1000"}}}
    live.admin("PUT", "/prices", {"prices": prices | {"chat": {"flex": {"input": "0", "output": "1"}}}})
    assert names(live, key) == ["chat"]
    assert live.post(CHAT, model="chat", key=key).json["model"] == "chat"
    assert live.post(CHAT, model="next", key=key).status == 404
    live.post(CHAT, model="chat")
    for path in ("/v1/account", "/v1/usage?group_by=model"):
        assert (reply := live.call("GET", path, key=key)).status == 200
        assert '"next"' not in reply.text.replace('"next":', "")
    live.admin("PUT", "/prices", {"prices": prices | {"chat": {"default": {"input": "0", "output": "2000"}}}})
    live.post(CHAT, model="chat")
    bills = [(r["model"], r["alias"], float(r["cost"]) * 1000 / r["completion_tokens"]) for r in live.records()]
    assert bills == [("chat", "chat", 1), ("next", "chat", 1), ("chat", "chat", 2)]


def test_moving_an_alias_and_unloading_its_old_target_fails_no_request(live):
    put(live, "test-model")
    replies = []

    def send():
        while "test-model" in statuses(live):
            replies.append(live.post(CHAT, model="chat"))

    with ThreadPoolExecutor(6) as pool:
        senders = [pool.submit(send) for _ in range(6)]
        wait_until(lambda: len(replies) > 20)
        put(live, "next")
        live.admin("DELETE", "/models/test-model")
    assert [sender.result() for sender in senders] == [None] * 6
    assert {reply.status for reply in replies} == {200}


def test_shadow_copies_are_compared_and_never_billed_or_limited(live):
    put(live, "test-model", shadow={"model": "next", "share": 1})
    key = live.new_tenant("a", limits={"requests_per_minute": 4})
    for _ in range(4):
        assert text_of(live.post(CHAT, model="chat", key=key)) == "Hello there, world!"
    wait_until(lambda: report(live)["compared"] == 4)
    found = report(live)
    assert (found["agreement"], found["prefix_agreement"]) == (0, pytest.approx(len("Hello there, ") / 19))
    assert 0 < found["shadow"]["first_token_p50_ms"] <= found["shadow"]["total_p95_ms"]
    assert found["primary"]["total_p50_ms"] > 0
    records = live.records()
    assert [record["model"] for record in records] == ["test-model"] * 4
    assert live.metric("generation_tokens_total") == sum(record["completion_tokens"] for record in records)


def test_two_copies_of_a_model_agree_at_any_temperature_and_under_stop_strings(live):
    for runner in live.loader.runners.values():
        runner.next_token = lambda output, sampling: (
            END if len(output) > 30 else 300 + hash((sampling.seed, len(output))) % 900
        )
    put(live, "test-model", shadow={"model": "next"})
    for fields in ({}, {"n": 3}, {"stop": "e"}, {"max_tokens": 5, "logprobs": True}, {"stream": True}):
        assert live.post(CHAT, model="chat", temperature=1, **fields).status == 200
    wait_until(lambda: report(live)["compared"] == 5)
    assert report(live)["agreement"] == 1


def test_copies_wait_for_idle_capacity_in_a_bounded_queue_and_do_not_hold_up_an_unload(live, monkeypatch):
    monkeypatch.setattr(shadow, "MAX_WAITING", 3)
    put(live, "test-model", shadow={"model": "next"})
    script = live.runner.next_token
    live.runner.next_token = lambda *given: time.sleep(0.005) or script(*given)
    request = live.raw_request(TEXT, max_tokens=2000, ignore_eos=True, n=2)
    with live.connect(request):
        wait_until(lambda: live.engine.stats.running)
        for _ in range(8):
            live.post(CHAT, model="chat", max_tokens=1)
        assert live.loader.runners["next"].steps_begun <= 4  # only while the long request was waiting for credit
        assert report(live)["dropped"] >= 1
        live.admin("DELETE", "/models/next")
        wait_until(lambda: "next" not in statuses(live))
        assert live.engine.stats.running


def test_only_the_share_is_copied_and_a_new_setting_starts_a_new_report(live):
    put(live, "test-model", shadow={"model": "next", "share": 0.5})
    for _ in range(60):
        live.post(TEXT, model="chat", max_tokens=1)
    live.wait_for_idle()
    assert 10 < report(live)["compared"] < 50
    put(live, "test-model", shadow={"model": "next", "share": 0})
    live.post(TEXT, model="chat")
    assert (report(live)["compared"], report(live)["agreement"]) == (0, None)
