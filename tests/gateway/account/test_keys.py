"""Keys' own limits, models and scopes, and a tenant's routes to its keys."""

import time

import pytest

from fairlane.gateway.account import keys
from tests.support.contract import error_of
from tests.support.live import TEXT
from tests.support.money import set_prices

MANAGER = {"scopes": ["inference", "usage", "keys"]}


def issue(live, **fields):
    reply = live.admin("POST", "/tenants/default/keys", fields)
    assert reply.status == 201, reply.text
    return reply.json


def test_a_scope_opens_its_routes_and_no_others(live):
    routes = {
        "inference": ["/v1/files", "/v1/batches"],
        "usage": ["/v1/usage", "/v1/invoice", "/v1/credits", "/v1/requests"],
    }
    routes["keys"] = ["/v1/keys"]
    for scope in routes:
        key = issue(live, scopes=[scope])["key"]
        for needed, paths in routes.items():
            assert {live.call("GET", path, key=key).status for path in paths} == {200 if needed == scope else 403}
        assert live.post(TEXT, key=key).status == (200 if scope == "inference" else 403)
        assert ("used" in live.call("GET", "/v1/account", key=key).json) == (scope == "usage")
    assert error_of(live.call("POST", "/v1/keys", {}), 403)["code"] == "insufficient_permissions"


def test_a_model_must_be_allowed_to_both_the_tenant_and_the_key(live):
    for key in (issue(live, models=["other"])["key"], live.new_tenant("acme", models=[])):
        assert error_of(live.post(TEXT, key=key), 404)["code"] == "model_not_found"
        assert live.call("GET", "/v1/models", key=key).json["data"] == []
        assert live.call("GET", "/v1/models", key=key, headers={"anthropic-version": "1"}).json["data"] == []
        assert live.call("GET", "/v1/models/test-model", key=key).status == 404
    assert live.post(TEXT, key=issue(live, models=["test-model"])["key"]).status == 200


def test_a_keys_refusal_takes_nothing_from_its_tenant_and_its_headers_show_the_tighter_limit(redis_url, live):
    live.admin("PATCH", "/tenants/default", {"limits": {"requests_per_minute": 3}})
    key = issue(live, limits={"requests_per_minute": 1})["key"]
    assert live.post(TEXT, key=key).headers["x-ratelimit-limit-requests"] == "1"
    for _ in range(3):
        assert "for this API key" in error_of(live.post(TEXT, key=key), 429)["message"]
    assert [live.post(TEXT).status for _ in range(2)] == [200, 200]


@pytest.mark.parametrize(
    "wider",
    [
        {"scopes": ["adapters"]},
        {"models": ["test-model", "other"]},
        {"expires_at": 4 * 10**9},
        {"limits": {"tokens_per_day": 1001}},
        {"limits": {"tokens_per_day": None}},
        {"limits": {"spend_per_day": "unlimited"}},
        {"limits": {"spend_per_day": "9.000000000000000000000001"}},
    ],
    ids=str,
)
def test_a_key_makes_no_key_wider_than_itself(live, wider):
    narrow = {"models": ["test-model"], "expires_at": int(time.time()) + 999}
    own = issue(live, **MANAGER, **narrow, limits={"tokens_per_day": 1000, "spend_per_day": "9"})
    child = live.call("POST", "/v1/keys", {}, key=own["key"]).json
    assert [child[name] for name in (*narrow, "limits")] == [own[name] for name in (*narrow, "limits")]
    assert (child["scopes"], child["created_by"]) == (["inference", "usage"], own["id"])
    for method, path in (("POST", ""), ("PATCH", f"/{child['id']}"), ("PATCH", f"/{own['id']}")):
        assert error_of(live.call(method, f"/v1/keys{path}", wider, key=own["key"]), 403)["param"].startswith(*wider)
    assert live.call("POST", f"/v1/keys/{own['id']}/rotate", {"expires_at": 4 * 10**9}, key=own["key"]).status == 403


def test_a_key_cannot_take_over_a_key_that_is_wider_or_has_a_budget_of_its_own(live):
    own = issue(live, **MANAGER, limits={"tokens_per_day": 1000})
    live.new_tenant("other")
    foreign = live.admin("GET", "/tenants/other/keys").json["data"][0]
    for other, status in ((issue(live), 403), (issue(live, limits={"tokens_per_day": 5}), 403), (foreign, 404)):
        for method, path in (("POST", "/rotate"), ("PATCH", ""), ("DELETE", "")):
            assert live.call(method, f"/v1/keys/{other['id']}{path}", {}, key=own["key"]).status == status


def test_neither_new_keys_nor_rotation_get_round_a_keys_limit(redis_url, live):
    set_prices(live)
    own = issue(live, **MANAGER, limits={"spend_per_month": "0.2"})
    for _ in range(3):
        child = live.call("POST", "/v1/keys", {}, key=own["key"]).json
        assert live.post(TEXT, key=child["key"]).json["usage"]["completion_tokens"] == 6
        own = live.call("POST", f"/v1/keys/{own['id']}/rotate", {}, key=own["key"]).json
    assert own["limits"]["spend_per_month"] == "0.2"
    assert live.call("GET", "/v1/usage", key=own["key"]).json["remaining"]["spend_per_month"] == "0.017"
    live.admin("PATCH", f"/tenants/default/keys/{own['id']}", {"limits": {"spend_per_month": "0.1"}})
    assert "API key" in error_of(live.post(TEXT, key=child["key"]), 429)["message"]
    entry = live.admin("GET", "/audit?order=desc").json["data"][1]
    assert (entry["action"], entry["actor"]) == ("key.rotate", "tenant default")


def test_a_tenant_makes_changes_and_nests_its_keys_only_so_far(live, monkeypatch):
    first = key = issue(live, **MANAGER, limits={"max_concurrent": 5})["key"]
    for _ in range(keys.MAX_BUDGET_DEPTH - 1):
        key = live.call("POST", "/v1/keys", MANAGER, key=key).json["key"]
    assert "nested" in error_of(live.call("POST", "/v1/keys", {}, key=key), 403)["message"]
    monkeypatch.setattr(keys, "MAX_DAILY_UPDATES", 1)
    path = f"/v1/keys/{live.call('GET', '/v1/account', key=key).json['key']['id']}"
    assert [live.call("PATCH", path, {"name": name}, key=first).status for name in "ab"] == [200, 429]
    monkeypatch.setattr(keys, "MAX_KEYS", 5)
    assert "has had 5 keys" in error_of(live.call("POST", "/v1/keys", {}, key=first), 403)["message"]


def test_a_list_and_a_bill_tell_keys_apart_after_they_are_revoked(redis_url, live):
    made = issue(live, name="production")
    live.post(TEXT, key=made["key"])
    live.admin("DELETE", f"/tenants/default/keys/{made['id']}")
    unused, revoked = live.admin("GET", "/tenants/default/keys?revoked=true").json["data"]
    assert (unused["last_used_at"], unused["status"]) == (None, "active")
    assert (revoked["last_chars"], revoked["status"]) == (made["key"][-4:], "revoked")
    assert revoked["last_used_at"] >= made["created_at"]
    (row,) = live.admin("GET", "/tenants/default/usage?group_by=key").json["data"]
    assert (row["key"], row["key_name"]) == (made["id"], "production")
