import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.support.contract import error_of
from tests.support.live import ADMIN_KEY, CHAT, TEXT

TENANT_ROUTES = [("POST", CHAT), ("POST", TEXT), ("GET", "/v1/models"), ("GET", "/v1/models/x"), ("GET", "/v1/usage")]
ADMIN_ROUTES = [
    ("GET", "/admin/status"),
    ("GET", "/admin/tenants"),
    ("POST", "/admin/tenants"),
    ("GET", "/admin/tenants/default"),
    ("GET", "/admin/tenants/default/keys"),
    ("POST", "/admin/tenants/default/keys"),
    ("DELETE", "/admin/tenants/default/keys/x"),
    ("GET", "/admin/tenants/default/usage"),
]


def test_each_route_takes_only_its_own_kind_of_key(live):
    for routes, other_kind in ((TENANT_ROUTES, ADMIN_KEY), (ADMIN_ROUTES, live.key)):
        for method, path in routes:
            for key in ("", "wrong-é", other_kind):
                reply = live.call(method, path, key=key)
                assert error_of(reply, 401)["code"] == "invalid_api_key"
                assert not key or key not in reply.text


def test_usage_is_the_sum_of_what_the_tenants_replies_said(live):
    key = live.new_tenant("acme")
    live.post(CHAT)
    with ThreadPoolExecutor(8) as pool:
        seen = [
            reply.json["usage"] for reply in pool.map(lambda n: live.post(CHAT, key=key, max_tokens=n), range(1, 25))
        ]
    expected = {name: sum(usage[name] for usage in seen) for name in ("prompt_tokens", "completion_tokens")}
    expected |= {"requests": 24, "cached_tokens": sum(u["prompt_tokens_details"]["cached_tokens"] for u in seen)}
    assert expected["cached_tokens"]
    assert live.admin("GET", "/tenants/acme/usage").json == live.call("GET", "/v1/usage", key=key).json == expected
    assert live.call("GET", "/v1/usage").json["requests"] == 1


def test_a_key_is_shown_once_and_stops_working_when_revoked(live):
    made = live.admin("POST", "/tenants/default/keys", {"name": "<b>ci</b>"}).json
    listed = live.admin("GET", "/tenants/default/keys")
    assert (listed.json["data"][-1]["name"], made["key"] in listed.text) == ("<b>ci</b>", False)
    live.new_tenant("other")
    assert error_of(live.admin("DELETE", f"/tenants/other/keys/{made['id']}"), 404)["code"] == "key_not_found"
    assert live.post(CHAT, key=made["key"]).status == 200
    assert live.admin("DELETE", f"/tenants/default/keys/{made['id']}").status == 200
    assert live.post(CHAT, key=made["key"]).status == 401


def test_a_key_expires(live):
    assert error_of(live.admin("POST", "/tenants/default/keys", {"expires_at": 5}), 400)["param"] == "expires_at"
    key = live.admin("POST", "/tenants/default/keys", {"expires_at": int(time.time()) + 2}).json["key"]
    wait_until(lambda: "expired" in live.call("GET", "/v1/models", key=key).text)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        *(({"id": bad}, "id") for bad in ["", "a" * 65, "a b", "../a", "-a", "é", "a\n", 5, None]),
        ({"id": "a", "limits": {"tokens_per_day": 5}}, "limits.tokens_per_day"),
        ({"id": "a", "weight": 2}, "weight"),
        ({"id": "a", "max_service_tier": "priority"}, "max_service_tier"),
        ({"id": "a", "colour": "red"}, "colour"),
    ],
)
def test_a_bad_tenant_or_a_limit_that_would_not_be_enforced_is_refused(live, body, param):
    assert error_of(live.admin("POST", "/tenants", body), 400)["param"] == param
    assert [tenant["id"] for tenant in live.admin("GET", "/tenants").json["data"]] == ["default"]


def test_a_tenant_is_made_once_and_an_unknown_one_is_not_found(live):
    made = live.admin("POST", "/tenants", {"id": "a" * 64, "limits": {}, "weight": 1}).json
    assert live.admin("GET", f"/tenants/{'a' * 64}").json == made
    assert error_of(live.admin("POST", "/tenants", {"id": "a" * 64}), 409)["code"] == "tenant_exists"
    for method, path in (("GET", ""), ("GET", "/usage"), ("POST", "/keys")):
        assert error_of(live.admin(method, f"/tenants/nobody{path}"), 404)["code"] == "tenant_not_found"


def test_a_usage_filter_is_refused_and_not_ignored(live):
    assert error_of(live.admin("GET", "/tenants/default/usage?from=2026-01-01"), 400)["param"] == "from"
    assert error_of(live.call("GET", "/v1/usage?group_by=day"), 400)["param"] == "group_by"
