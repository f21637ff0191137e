import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.support.batches import line, submit
from tests.support.contract import error_of
from tests.support.live import ADMIN_KEY, CHAT, TEXT, read_until, serving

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
    ("PATCH", "/admin/tenants/default"),
    ("DELETE", "/admin/tenants/default"),
    ("POST", "/admin/tenants/default/keys/x/rotate"),
    ("POST", "/admin/key/rotate"),
    ("GET", "/admin/ledger"),
    ("GET", "/admin/audit"),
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
    period = {"from_inclusive": None, "to_exclusive": None, "time_zone": "UTC"}
    unpriced = {"cost": None, "unpriced_requests": 24, "currency": "USD", "period": period}
    assert live.admin("GET", "/tenants/acme/usage").json == expected | unpriced
    assert live.call("GET", "/v1/usage", key=key).json.items() >= expected.items()
    assert live.call("GET", "/v1/usage").json["requests"] == 1


def test_a_key_is_shown_once_and_stops_working_when_revoked(redis_url, live):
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
        ({"id": "a", "limits": {"tokens_per_day": -5}}, "limits.tokens_per_day"),
        ({"id": "a", "limits": {"tokens_per_hour": 5}}, "limits.tokens_per_hour"),
        ({"id": "a", "limits": {"max_concurrent": 0}}, "limits.max_concurrent"),
        ({"id": "a", "weight": 0}, "weight"),
        ({"id": "a", "deleted": True}, "deleted"),
        ({"id": "a", "prices": {"default": {"input": "NaN", "output": 1}}}, "prices"),
        ({"id": "a", "prices": {"gold": {"input": 1, "output": 1}}}, "prices"),
        ({"id": "a", "max_service_tier": "gold"}, "max_service_tier"),
        ({"id": "a", "colour": "red"}, "colour"),
    ],
)
def test_a_bad_tenant_is_refused(live, body, param):
    assert error_of(live.admin("POST", "/tenants", body), 400)["param"] == param
    assert [tenant["id"] for tenant in live.admin("GET", "/tenants").json["data"]] == ["default"]


def test_a_tenant_is_made_once_and_an_unknown_one_is_not_found(live):
    made = live.admin("POST", "/tenants", {"id": "a" * 64, "limits": {}, "weight": 1}).json
    assert live.admin("GET", f"/tenants/{'a' * 64}").json == made
    assert error_of(live.admin("POST", "/tenants", {"id": "a" * 64}), 409)["code"] == "tenant_exists"
    for method, path in (("GET", ""), ("GET", "/usage"), ("POST", "/keys")):
        assert error_of(live.admin(method, f"/tenants/nobody{path}"), 404)["code"] == "tenant_not_found"


def test_new_tenants_take_the_default_limits_and_a_patch_changes_only_what_it_names(start):
    live = start(default_requests_per_minute=7, default_tokens_per_day=900)
    made = live.admin(
        "POST", "/tenants", {"id": "a", "weight": 2, "limits": {"max_concurrent": 3, "tokens_per_day": None}}
    )
    unset = dict.fromkeys(
        [
            "tokens_per_minute",
            "tokens_per_day",
            "tokens_per_month",
            "spend_per_day",
            "spend_per_month",
            "max_prompt_tokens",
        ]
    )
    assert made.json["limits"] == unset | {"requests_per_minute": 7, "max_concurrent": 3}
    patched = live.admin("PATCH", "/tenants/a", {"limits": {"max_concurrent": None}, "max_service_tier": "fast"}).json
    assert patched == made.json | {
        "limits": made.json["limits"] | {"max_concurrent": None},
        "max_service_tier": "priority",
        "overrides": ["max_service_tier", "weight"],
    }
    assert live.admin("PATCH", "/tenants/a", patched).json == patched
    assert error_of(live.admin("PATCH", "/tenants/a", {"id": "b"}), 400)["param"] == "id"


def test_concurrent_patches_all_take_effect(redis_url, live):
    names = list(live.admin("GET", "/tenants/default").json["limits"])
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda name: live.admin("PATCH", "/tenants/default", {"limits": {name: 99}}), names))
    assert live.admin("GET", "/tenants/default").json["limits"] == {
        name: "99" if "spend" in name else 99 for name in names
    }


@pytest.mark.parametrize("change", [("PATCH", {"suspended": True}), ("DELETE", None)], ids=["suspend", "delete"])
def test_suspending_or_deleting_a_tenant_ends_its_open_streams(redis_url, live, change):
    with live.connect(
        live.raw_request(CHAT, stream=True, ignore_eos=True, logprobs=True, top_logprobs=20)
    ) as connection:
        wait_until(lambda: live.engine.stats.parked)
        assert live.admin(change[0], "/tenants/default", change[1]).status == 200
        assert b"[DONE]" not in read_until(connection, b"tenant_suspended")
    assert live.post(CHAT).status == (403 if change[1] else 401)
    assert [outcome for outcome, *_ in live.ledger()] == ["cancelled"]
    live.admin("PATCH", "/tenants/default", {"suspended": False})
    assert live.post(CHAT).status == (200 if change[1] else 401)


def test_tenants_share_a_cache_only_in_a_group_and_deleting_one_keeps_its_ledger_and_retires_its_id(live):
    keys = {
        name: live.new_tenant(name, cache_group=group)
        for name, group in zip("abcg", ["g", "g", "h", None], strict=True)
    }

    def cached(name):
        return live.post(TEXT, key=keys[name], prompt=[7] * 40).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(name) for name in "abcg"] == [0, 32, 0, 0]
    assert live.admin("DELETE", "/tenants/a").status == 200
    assert [cached(name) for name in "bcg"] == [0, 32, 32]
    assert live.admin("GET", "/tenants/a/usage").json["prompt_tokens"] == 40
    assert [live.admin(*call).status for call in [("GET", "/tenants/a"), ("POST", "/tenants", {"id": "a"})]] == [
        404,
        409,
    ]
    assert [len(live.admin("GET", f"/tenants{query}").json["data"]) for query in ("", "?deleted=true")] == [4, 5]


def test_a_rotated_key_works_for_its_grace_and_every_change_is_audited_without_secrets(redis_url, live):
    first = live.admin("POST", "/tenants/default/keys", {"name": "ci"}).json
    second = live.admin("POST", f"/tenants/default/keys/{first['id']}/rotate", {"grace_seconds": 600}).json
    third = live.admin("POST", f"/tenants/default/keys/{second['id']}/rotate", {}).json
    assert [live.post(TEXT, key=made["key"]).status for made in (first, second, third)] == [200, 401, 200]
    assert third["name"] == "ci"
    live.admin("PATCH", "/tenants/default", {"weight": 3})
    page = live.admin("GET", "/audit?limit=2").json
    rest = live.admin("GET", f"/audit?after={page['next']}").json
    entries = page["data"] + rest["data"]
    assert [e["action"] for e in entries] == [
        "tenant.create",
        "key.create",
        "key.rotate",
        "key.rotate",
        "tenant.update",
    ]
    assert (entries[-1]["details"], page["has_more"], rest["has_more"]) == (
        {"weight": {"from": 1, "to": 3}},
        True,
        False,
    )
    assert "fl-" not in str(entries)


def test_rotation_never_takes_its_expiry_from_a_lapsed_or_replaced_key(live):
    def rotate(key, **body):
        return live.admin("POST", f"/tenants/default/keys/{key['id']}/rotate", body)

    lapsing = live.admin("POST", "/tenants/default/keys", {"expires_at": int(time.time()) + 2}).json
    first = live.admin("POST", "/tenants/default/keys", {}).json
    second = rotate(first, grace_seconds=600).json
    assert second["id"] in error_of(rotate(first, grace_seconds=600), 409)["message"]
    wait_until(lambda: live.post(CHAT, key=lapsing["key"]).status == 401)
    assert "expired" in error_of(rotate(lapsing), 409)["message"]
    assert rotate(lapsing, expires_at=4 * 10**9).json["expires_at"] == 4 * 10**9


def test_the_admin_key_can_be_rotated_unless_the_environment_sets_it(start, tmp_path_factory, smollm_encoder):
    assert "FAIRLANE_ADMIN_KEY" in error_of(start().admin("POST", "/key/rotate"), 409)["message"]
    with serving(tmp_path_factory.mktemp("data"), smollm_encoder, admin_key=None) as live:
        new_key = live.admin("POST", "/key/rotate").json["key"]
        assert [live.call("GET", "/admin/status", key=key).status for key in (live.admin_key, new_key)] == [401, 200]


def test_the_status_does_not_show_the_redis_url(redis_server, start):
    assert redis_server.url not in start(redis_url=redis_server.url).admin("GET", "/status").text


@pytest.mark.parametrize(
    "query",
    [
        *(f"/tenants/default/usage?{q}" for q in ["from=soon", "to=2026", "from=2026-02-01&to=2026-01-01", "to=-1"]),
        *(f"/tenants/default/usage?{q}" for q in ["group_by=colour", "format=xml", "since=1", "to=1&to=2"]),
        *(f"/ledger?{q}" for q in ["after=x", "limit=0", "limit=1001"]),
    ],
)
def test_a_bad_query_is_refused_and_not_ignored(redis_url, live, query):
    assert error_of(live.admin("GET", query), 400)["param"] == query.partition("?")[2].partition("=")[0]


def test_the_status_has_the_released_names_for_the_engines_figures(live):
    load = live.admin("GET", "/status").json["load"]
    assert load.keys() == {
        *("steps", "running", "waiting", "parked", "batch_waiting", "preemptions", "displacements", "retried_steps"),
        *("kv_used_tokens", "kv_live_tokens", "restored_tokens", "guidance", "speculation", "phases_s"),
    }
    assert load["guidance"].keys() == {"sampled_rows", "pruned_rows", "tokens", "forced_tokens", "seconds"}
    assert load["speculation"].keys() == {"drafted_tokens", "accepted_lengths"}


def test_each_role_may_do_what_the_one_below_may_and_the_audit_log_says_who_did(redis_url, live):
    calls = {
        "viewer": [("GET", "/admin/tenants", None), ("GET", "/admin/usage", None), ("GET", "/metrics", None)],
        "operator": [("PATCH", "/admin/tenants/default", {"weight": 2}), ("PUT", "/admin/prices", {})],
        "owner": [("GET", "/admin/webhooks", None), ("POST", "/admin/keys", {"name": "more", "role": "owner"})],
    }
    allowed = []
    for role, own_calls in calls.items():
        made = live.admin("POST", "/keys", {"name": f"the {role}", "role": role}).json
        allowed += own_calls
        for call in (call for each in calls.values() for call in each):
            assert live.call(*call, key=made["key"]).status in ((200, 201) if call in allowed else (403,))
        assert live.call("GET", "/v1/models", key=made["key"]).status == 401
        assert live.admin("DELETE", f"/keys/{made['id']}").status == 200
        assert live.call("GET", "/admin/key", key=made["key"]).status == 401
    audit = live.admin("GET", "/audit")
    assert [entry["actor"] for entry in audit.json["data"] if entry["action"] == "tenant.update"] == ["the operator"]
    assert [key["name"] for key in live.admin("GET", "/keys").json["data"]] == ["more"]
    assert "fl-admin" not in audit.text


def test_every_route_that_changes_something_refuses_a_viewer(live):
    viewer = live.admin("POST", "/keys", {"name": "v", "role": "viewer"}).json["key"]
    routes = live.gateway._admin_routes(None, None)
    changes = [(method, route.path) for route in routes for method in route.methods - {"GET", "HEAD"}]
    assert len(changes) > 15
    assert {live.call(*change, {}, key=viewer).status for change in changes} == {403}


def test_tenants_are_searched_and_paged_and_show_their_refusals_from_any_replica(redis_server, start):
    live, other = (start(redis_url=redis_server.url) for _ in range(2))
    for number in range(7):
        key = live.new_tenant(f"t{number}", name="Straße" if number % 2 else None, limits={"tokens_per_day": 0})

    def listed(query):
        page = live.admin("GET", f"/tenants?{query}").json
        return [tenant["id"] for tenant in page["data"]], page["has_more"]

    assert listed("search=STRASSE&limit=2") == (["t1", "t3"], True)
    assert listed("search=STRASSE&limit=1&after=t3") == (["t5"], False)
    for server in (live, other, other):
        server.post(TEXT, key=key)
    wait_until(lambda: live.admin("GET", "/tenants/t6?used=true").json["refused"]["count"] == 3)
    assert listed("refused=true") == (["t6"], False)
    assert other.admin("GET", "/tenants/t6?used=true").json["refused"]["limit"] == "tokens_per_day"


def test_an_admins_cancelling_of_a_batch_is_audited(live):
    live.runner.hold()
    with live.sdk() as sdk:
        batch = submit(sdk, [line(0)])
    assert [(each["tenant"], each["id"]) for each in live.admin("GET", "/batches").json["data"]] == [
        ("default", batch.id)
    ]
    live.admin("POST", f"/tenants/default/batches/{batch.id}/cancel")
    (entry,) = live.admin("GET", "/audit?order=desc&limit=1").json["data"]
    assert (entry["action"], entry["details"]) == ("batch.cancel", {"batch_id": batch.id})
