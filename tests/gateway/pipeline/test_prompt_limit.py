"""`max_prompt_tokens`, on every API that generates."""

import pytest

from fairlane.tokenize.chunked_encoder import CHUNK_CHARS, ChunkedEncoder
from tests.support.batches import ended, line, read, submit
from tests.support.command import Fairlane
from tests.support.contract import error_of
from tests.support.live import CHAT, TEXT

LONG = [{"role": "user", "content": "word " * 100}]
BODIES = {
    CHAT: {"messages": LONG},
    TEXT: {"prompt": "word " * 100},
    "/v1/responses": {"input": LONG},
    "/v1/messages": {"messages": LONG, "max_tokens": 20},
}


def limit(live, tokens):
    assert live.admin("PATCH", "/tenants/default", {"limits": {"max_prompt_tokens": tokens}}).status == 200


def status_of(live, tokens, key=None):
    return live.post(TEXT, prompt=[7] * tokens, key=key).status


@pytest.mark.parametrize("path", BODIES)
def test_a_prompt_of_the_limit_is_served_and_one_token_more_is_refused_unbilled(live, path):
    body = {"model": live.model, **BODIES[path]}
    assert live.call("POST", path, body).status == 200
    ((_, tokens, _),) = live.ledger()
    limit(live, tokens)
    assert live.call("POST", path, body).status == 200
    limit(live, tokens - 1)
    refused = live.call("POST", path, body | {"stream": True})
    assert refused.status == 400
    assert f"prompt is too long: {tokens} tokens > {tokens - 1} maximum" in refused.json["error"]["message"]
    assert refused.json["error"].get("code", "context_length_exceeded") == "context_length_exceeded"
    assert len(live.ledger()) == 2
    (tenant,) = live.admin("GET", "/tenants?refused=true&used=true").json["data"]
    assert tenant["refused"]["limit"] == "max_prompt_tokens"


def test_it_is_for_each_prompt_and_not_for_replies_or_counting(live):
    limit(live, 10)
    assert live.post(TEXT, prompt=[[7] * 10] * 3, max_tokens=50, ignore_eos=True).status == 200
    assert error_of(live.post(TEXT, prompt=[[7], [7] * 11]), 400)["code"] == "context_length_exceeded"
    assert live.call("POST", "/tokenize", {"prompt": "word " * 100}).json["count"] > 100
    models = live.call("GET", "/v1/models", headers={"anthropic-version": "2023-06-01"}).json["data"]
    assert (models[0]["max_input_tokens"], models[0]["max_tokens"]) == (10, 2047)


def test_a_limit_beyond_the_context_leaves_the_models_own_refusal(live):
    limit(live, 2048)
    assert "for prompt and reply together" in error_of(live.post(TEXT, prompt=[7] * 3000), 400)["message"]


def test_a_huge_prompt_is_refused_without_being_tokenized_whole(start, monkeypatch):
    live = start(context_tokens=200_000)
    limit(live, 100)
    chars = []
    encode = ChunkedEncoder.encode_whole
    monkeypatch.setattr(
        ChunkedEncoder, "encode_whole", lambda self, text: chars.append(len(text)) or encode(self, text)
    )
    assert "over 100 tokens" in error_of(live.post(TEXT, prompt="word " * 50_000), 400)["message"]
    assert sum(chars) < 15 * CHUNK_CHARS


def test_a_default_a_plan_and_the_command_set_it_beside_the_metered_limits(start, redis_url):
    live = start(default_max_prompt_tokens=30, default_tokens_per_day=10_000)
    assert [status_of(live, 30), status_of(live, 31)] == [200, 400]
    fairlane = Fairlane(live)
    fairlane("plans", "create", "small", "--max-prompt-tokens", 20)
    key = live.new_tenant("acme", plan="small")
    assert [status_of(live, 20, key), status_of(live, 21, key)] == [200, 400]
    assert live.call("GET", "/v1/account", key=key).json["limits"]["max_prompt_tokens"] == 20
    fairlane("tenants", "update", "acme", "--max-prompt-tokens", "unlimited")
    assert status_of(live, 1000, key) == 200
    assert "from 1 to" in fairlane("tenants", "update", "acme", "--max-prompt-tokens", 0, fails=True)


def test_a_keys_limit_applies_beside_its_tenants_and_to_the_keys_that_it_makes(start, redis_url):
    live = start(default_max_prompt_tokens=30)
    fields = {"scopes": ["inference", "usage", "keys"], "limits": {"max_prompt_tokens": 20}}
    maker = live.admin("POST", "/tenants/default/keys", fields).json
    assert "for this API key" in error_of(live.post(TEXT, prompt=[7] * 21, key=maker["key"]), 400)["message"]
    assert live.call("POST", "/v1/keys", {"limits": {"max_prompt_tokens": 21}}, key=maker["key"]).status == 403
    made = live.call("POST", "/v1/keys", {}, key=maker["key"]).json["key"]
    assert status_of(live, 20, made) == 200
    live.admin("PATCH", f"/tenants/default/keys/{maker['id']}", {"limits": {"max_prompt_tokens": 10}})
    assert [status_of(live, 10, made), status_of(live, 11, made), status_of(live, 30)] == [200, 400, 200]
    assert live.call("GET", "/v1/account", key=made).json["remaining"]["max_prompt_tokens"] == 10
    limit(live, 5)
    assert "for this account" in error_of(live.post(TEXT, prompt=[7] * 6, key=made), 400)["message"]


def test_a_batchs_long_line_fails_alone(live):
    limit(live, 10)
    with live.sdk() as sdk:
        batch = ended(sdk, submit(sdk, [line("short"), line("long", prompt=[7] * 11)]))
        (failed,) = read(sdk, batch.error_file_id)
    assert (batch.request_counts.completed, failed["custom_id"]) == (1, "long")
    assert failed["response"]["body"]["error"]["code"] == "context_length_exceeded"
    assert len(live.ledger()) == 1


def test_truncation_drops_old_turns_until_the_prompt_is_within_it(live):
    def post(turns):
        return live.call("POST", "/v1/responses", {"model": live.model, "input": LONG * turns, "truncation": "auto"})

    three_turns = post(3).json["usage"]["input_tokens"]
    limit(live, three_turns)
    assert post(8).json["usage"]["input_tokens"] == three_turns
    limit(live, 50)
    assert error_of(post(8), 400)["code"] == "context_length_exceeded"
