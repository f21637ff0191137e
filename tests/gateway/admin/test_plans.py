"""Plans, and prices as stored data."""

from decimal import Decimal

import pytest

from fairlane.prices import Price
from tests.support.contract import error_of
from tests.support.live import TEXT, serving
from tests.support.money import PRICE, set_prices


def in_force(live, tenant="default"):
    rows = live.admin("GET", f"/tenants/{tenant}/prices").json["data"]
    return {row["tier"]: (row["input"], row["source"]) for row in rows}


@pytest.mark.parametrize("path", ["/prices", "/tenants/default", "/plans/pro"])
def test_a_change_of_prices_keeps_what_it_does_not_name(live, path):
    live.admin("POST", "/plans", {"id": "pro"})

    def change(prices):
        document = live.admin("PATCH", path, {"prices": prices}).json["prices"]
        return document["*"] if path == "/prices" else document

    change({"default": PRICE, "flex": {"input": "0.0000001", "output": 2}})
    flex = {"input": "0.0000001", "output": "2", "cached": None}
    assert change({"default": {"input": 5, "output": 6}}) == {
        "default": PRICE | {"input": "5", "output": "6"},
        "flex": flex,
    }
    assert change({"default": None}) == {"flex": flex}
    assert (
        live.admin("PATCH", path, {"prices": {"batch": {"input": 1}}})
        .json["error"]["message"]
        .endswith("batch needs both input and output.")
    )


def test_prices_stay_without_the_settings_and_only_a_changed_setting_changes_them(redis_url, tmp_path, smollm_encoder):
    def restart(edit=None, **settings):
        with serving(tmp_path, smollm_encoder, redis_url=redis_url, **settings) as live:
            edit and live.admin("PUT", "/prices", edit)
            document = live.admin("GET", "/prices").json
            actors = [
                each["actor"] for each in live.admin("GET", "/audit").json["data"] if each["action"] == "prices.update"
            ]
        return {tier: price["input"] for tier, price in document["prices"]["*"].items()}, document["currency"], actors

    one, two = (Price(Decimal(number), Decimal(number)) for number in (1, 2))
    first = {"default": one, "flex": one}
    assert restart(prices=first, currency="EUR") == ({"default": "1", "flex": "1"}, "EUR", ["settings"])
    edited = ({"default": "7", "flex": "1"}, "EUR", ["settings", "admin"])
    assert restart({"default": {"input": 7}}) == edited
    assert restart(prices=first) == edited
    assert restart(prices={"default": one, "batch": two})[0] == {"default": "7", "batch": "2"}


def test_the_price_is_the_tenants_then_its_plans_then_the_servers_and_a_change_reaches_every_replica(
    redis_server, start
):
    live, other = (start(redis_url=redis_server.url) for _ in range(2))
    set_prices(live)
    live.admin(
        "PUT",
        "/prices",
        {"test-model": {"priority": {"input": 1, "output": 0}}, "other": {"default": PRICE | {"input": 9}}},
    )
    live.admin(
        "POST", "/plans", {"id": "pro", "prices": {name: {"input": 2, "output": 0} for name in ("flex", "batch")}}
    )
    live.admin(
        "PATCH",
        "/tenants/default",
        {"plan": "pro", "model_prices": {"test-model": {"batch": {"input": 3, "output": 0}}}},
    )
    assert in_force(other) == {
        "priority": ("1", "server"),
        "default": ("1000", "server"),
        "flex": ("2", "plan"),
        "batch": ("3", "tenant"),
    }
    other.post(TEXT, key=live.key)
    live.admin("PUT", "/prices", {"default": {"output": 0}})
    other.post(TEXT, key=live.key)
    assert [record["cost"] for record in live.records()] == ["0.061", "0.001"]


def test_a_tenant_follows_its_plan_except_where_it_has_set_its_own(redis_url, live):
    def patch(fields):
        return live.admin("PATCH", "/tenants/acme", fields).json

    plan = {
        "id": "pro",
        "weight": 3,
        "default_service_tier": "flex",
        "limits": {"tokens_per_day": 0, "max_concurrent": 2},
    }
    assert live.admin("POST", "/plans", plan).json.items() >= plan.items()
    key = live.new_tenant("acme", plan="pro", limits={"max_concurrent": 7})
    assert live.post(TEXT, key=key).status == 429
    tenant = patch(live.admin("GET", "/tenants/acme").json | {"name": "Acme"})
    assert (tenant["weight"], tenant["limits"]["max_concurrent"], tenant["overrides"]) == (
        3,
        7,
        ["limits.max_concurrent"],
    )
    assert patch({"limits": {"tokens_per_day": "unlimited", "max_concurrent": None}})["limits"]["max_concurrent"] == 2
    assert [live.post(TEXT, key=key, **asked).json["service_tier"] for asked in ({}, {"service_tier": "default"})] == [
        "flex",
        "default",
    ]
    patch({"limits": None})
    assert live.post(TEXT, key=key).status == 429
    live.admin("PATCH", "/plans/pro", {"weight": None, "limits": {"tokens_per_day": 99}})
    assert (live.post(TEXT, key=key).status, patch({})["weight"]) == (200, 1)
    assert error_of(live.admin("DELETE", "/plans/pro"), 409)["code"] == "plan_in_use"
    patch({"plan": None})
    assert [live.admin(method, "/plans/pro").status for method in ("DELETE", "GET")] == [200, 404]
    assert error_of(live.admin("PATCH", "/tenants/acme", {"plan": "pro"}), 400)["param"] == "plan"


@pytest.mark.parametrize(
    "fields",
    [
        *({"discount_percent": value} for value in ("101", "-1", "0.00001", "10%")),
        *({"billing_day": 32}, {"prepaid": "yes"}, {"models": "all"}, {"metadata": {"a": "b" * 9000}}, {"limits": 5}),
        *(
            {"limits": {"spend_per_day": "1,5"}},
            {"limits.max_concurrent": 1},
            {"model_prices": {"m": {"gold": {"input": 1}}}},
        ),
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_field_is_refused_by_name_for_a_tenant_and_a_plan(live, fields):
    for path in ("/tenants", "/plans"):
        assert error_of(live.admin("POST", path, {"id": "new"} | fields), 400)["param"].startswith(*fields)
