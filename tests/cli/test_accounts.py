"""Tenants, plans, keys, admins and webhooks."""

import socket
import sys

from tests.support.batches import line, slow_down, submit
from tests.support.live import TEXT


def ids(listing):
    return [each["id"] for each in listing["data"]]


def test_a_tenant_takes_its_plans_settings_unless_it_has_its_own(fairlane):
    limits = ("--tokens-per-day", "1,000,000", "--spend-per-month", "1_000.50")
    fairlane("plans", "create", "pro", *limits, "--discount-percent", "12.5%", "--prepaid", "--weight", 3)
    own = ("--tokens-per-day", "unlimited", "--discount-percent", 0, "--postpaid", "--weight", 2)
    tenant = fairlane.json("tenants", "create", "acme", "--plan", "pro", *own)
    assert (tenant["limits"]["tokens_per_day"], tenant["limits"]["spend_per_month"]) == (None, "1000.5")
    assert (tenant["discount_percent"], tenant["prepaid"], tenant["weight"]) == ("0", False, 2)
    back = ("--tokens-per-day", "none", "--discount-percent", "None", "--weight", "none")
    tenant = fairlane.json("tenants", "update", "acme", *back)
    assert (tenant["limits"]["tokens_per_day"], tenant["discount_percent"], tenant["weight"]) == (10**6, "12.5", 3)
    fairlane("plans", "update", "pro", "--tokens-per-day", "none")
    assert fairlane.json("plans", "show", "pro")["limits"] == {"spend_per_month": "1000.5"}
    assert "is on this plan" in fairlane("plans", "delete", "pro", fails=True)
    fairlane("tenants", "update", "acme", "--plan", "none")
    fairlane("plans", "delete", "pro")
    assert fairlane.json("plans", "list")["data"] == []


def test_each_field_of_a_tenant_is_set_and_reset(fairlane):
    blank = fairlane.json("tenants", "create", "acme")
    fields = {
        "name": ("Acme Ltd", "Acme Ltd"),
        "metadata": ('{"crm": 1.5}', {"crm": 1.5}),
        "max_service_tier": ("Priority", "priority"),
        "default_service_tier": ("flex", "flex"),
        "billing_day": ("15", 15),
        "low_balance": ("0.10", "0.1"),
        "models": ("a, b", ["a", "b"]),
        "cache_group": ("None", "None"),
        "model_prices": (
            '{"a": {"flex": {"input": 123456789.123456789012, "output": 2}}}',
            {"a": {"flex": {"input": "123456789.123456789012", "output": "2", "cached": None}}},
        ),
    }
    for name, (typed, stored) in fields.items():
        flag = "--" + name.replace("_", "-")
        assert fairlane.json("tenants", "update", "acme", flag, typed)[name] == stored
        assert fairlane.json("tenants", "update", "acme", flag, "none") == blank


def test_a_value_that_cannot_be_read_gets_its_cause(fairlane):
    for flag, typed, cause in [
        ("--tokens-per-day", "500.000", "ambiguous"),
        ("--spend-per-day", "1,500", "write 1.500 or 1500"),
        ("--billing-day", "32", "from 1 to 31"),
        ("--models", " ", "empty"),
        ("--metadata", "{crm: 1}", "not valid JSON"),
        ("--metadata", "[]", "object"),
        ("--default-service-tier", "gold", "priority, default, flex"),
    ]:
        message = fairlane("tenants", "update", "default", flag, typed, fails=True)
        assert flag in message
        assert cause in message


def test_tenants_are_found_by_name_plan_and_refusal(live, fairlane):
    fairlane("plans", "create", "pro")
    key = live.new_tenant("a", limits={"tokens_per_day": 0})
    fairlane("tenants", "update", "a", "--name", "Müller & Co")
    live.new_tenant("b", plan="pro")
    assert live.post(TEXT, key=key).status == 429
    assert ids(fairlane.json("tenants", "list", "--search", "müller &")) == ["a"]
    assert ids(fairlane.json("tenants", "list", "--plan", "pro")) == ["b"]
    assert ids(fairlane.json("tenants", "list", "--refused")) == ["a"]
    fairlane("tenants", "delete", "b", "--yes")
    assert ids(fairlane.json("tenants", "list", "--deleted")) == ["a", "b", "default"]
    assert fairlane.json("tenants", "list", "--used")["data"][0]["used"]["balance"] == "0"


def test_a_key_has_its_own_scopes_models_and_limits(live, fairlane):
    options = ("--scopes", "usage,keys", "--models", "test-model", "--spend-per-day", "2.50", "--expires-in-days", 1)
    key = fairlane.json("keys", "create", "default", "--name", "none", *options)
    assert (key["name"], key["scopes"], key["limits"]["spend_per_day"]) == ("none", ["usage", "keys"], "2.5")
    assert live.post(TEXT, key=key["key"]).status == 403
    options = ("--scopes", "none", "--spend-per-day", "unlimited", "--expires-in-days", "none")
    changed = fairlane.json("keys", "update", "default", key["id"], *options)
    assert (changed["models"], changed["limits"]["spend_per_day"]) == (["test-model"], None)
    assert changed["expires_at"] is None
    assert live.post(TEXT, key=key["key"]).status == 200
    fairlane("keys", "revoke", "default", key["id"])
    assert key["id"] not in ids(fairlane.json("keys", "list", "default"))
    assert key["id"] in ids(fairlane.json("keys", "list", "default", "--revoked"))


def test_a_named_admin_acts_within_its_role_and_is_audited(fairlane):
    admin = fairlane.json("admins", "create", "Kim", "--role", "operator")
    assert fairlane.json("admins", "whoami", key=admin["key"])["role"] == "operator"
    fairlane("tenants", "create", "acme", key=admin["key"])
    assert fairlane.lines("tenants", "audit")[-1]["actor"] == "Kim"
    assert "owner" in fairlane("admins", "list", key=admin["key"], fails=True)
    assert ids(fairlane.json("admins", "list")) == [admin["id"]]
    fairlane("admins", "revoke", admin["id"])
    fairlane("admins", "whoami", key=admin["key"], fails=True)


def test_a_webhook_is_created_tested_and_deleted(fairlane):
    with socket.socket() as receiver:
        receiver.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{receiver.getsockname()[1]}/events"
        hook = fairlane.json("webhooks", "create", url, "--events", "balance.low", "--thresholds", "90%, 50")
        assert (hook["url"], hook["events"], hook["thresholds"]) == (url, ["balance.low"], [50, 90])
        message = fairlane.json("webhooks", "test", hook["id"])
        assert ids(fairlane.json("webhooks", "messages", hook["id"])) == [message["id"]]
        fairlane("webhooks", "delete", hook["id"])
    assert fairlane.json("webhooks", "list")["data"] == []


def test_the_unfinished_batches_of_all_tenants_are_listed_across_pages(live, fairlane, monkeypatch):
    monkeypatch.setattr(sys.modules["fairlane.cli.tenants"], "_BATCHES_PER_PAGE", 2)
    slow_down(live)
    lines = [line(str(number), max_tokens=1000, ignore_eos=True) for number in range(8)]
    made = [submit(live.sdk(live.new_tenant(name)), lines).id for name in ("a", "b", "c")]
    assert ids(fairlane.json("tenants", "batches")) == made
    assert "needs TENANT" in fairlane("tenants", "batches", "--cancel", made[0], fails=True)
    assert fairlane.json("tenants", "batches", "a", "--cancel", made[0])["id"] == made[0]
