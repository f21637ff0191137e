"""How often a request calls Redis, and that what a replica caches to that end hides no change."""

import asyncio
from collections import Counter

import pytest

from fairlane.tenancy.stores.redis.connection import Connection
from tests.support.contract import error_of
from tests.support.live import TEXT
from tests.support.money import PRICE, credit

REQUEST_OPERATIONS = {"get_many", "get_with_changes", "limit_status", "admit", "checkpoint", "renew", "settle"}


@pytest.fixture
def replicas(start, redis_server):
    return [start(redis_url=redis_server.url) for _ in range(2)]


def tenant_on_a_plan(replica):
    """Returns its key."""
    plan = {"id": "plan", "limits": {"tokens_per_day": 10**9}, "prices": {"default": PRICE}}
    assert replica.admin("POST", "/plans", plan).status == 201
    key = replica.new_tenant("acme", plan="plan", prepaid=True)
    credit(replica, "acme", "1000000")
    return key


def test_a_reply_of_256_tokens_makes_at_most_six_calls_even_if_redis_is_slow(start, redis_server, monkeypatch):
    live = start(redis_url=redis_server.url)
    live.runner.next_token = lambda output, sampling: 19556
    key = tenant_on_a_plan(live)
    live.post(TEXT, key=key)
    calls = Counter()
    call = Connection.call

    async def count(self, operation, *arguments, **options):
        if operation in REQUEST_OPERATIONS or (operation == "get" and arguments[0] == "key"):
            calls[operation] += 1
            await asyncio.sleep(0.005)
        return await call(self, operation, *arguments, **options)

    monkeypatch.setattr(Connection, "call", count)
    assert live.post(TEXT, key=key, max_tokens=256, stream=True).status == 200
    assert live.ledger()[-1] == ("completed", 1, 256)
    assert calls.pop("checkpoint", 0) <= 1  # the first top-up may be due before it
    assert calls["renew"] in (1, 2)
    assert calls - Counter(renew=2) == {"get": 1, "admit": 1, "settle": 1}


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("PATCH", "/tenants/acme", {"suspended": True}, 403),
        ("PATCH", "/plans/plan", {"suspended": True}, 403),
        ("DELETE", "/tenants/acme", None, 401),
        ("PATCH", "/tenants/acme", {"models": ["another"]}, 404),
        ("PATCH", "/tenants/acme", {"limits": {"tokens_per_day": 1}}, 429),
        ("PATCH", "/plans/plan", {"limits": {"tokens_per_day": 1}}, 429),
    ],
)
def test_a_change_applies_to_the_next_request_on_every_replica(replicas, method, path, body, status):
    key = tenant_on_a_plan(replicas[0])
    assert [replica.post(TEXT, key=key).status for replica in replicas * 2] == [200] * 4
    assert replicas[0].admin(method, path, body).status < 300
    assert [replica.post(TEXT, key=key).status for replica in reversed(replicas)] == [status] * 2


def test_the_next_request_on_another_replica_is_billed_at_a_new_price(replicas):
    admin, other = replicas
    key = admin.new_tenant("acme")
    costs = []
    for price in ("1000000", "2000000", "3000000"):
        assert admin.admin("PUT", "/prices", {"*": {"default": {"input": "0", "output": price}}}).status == 200
        assert other.post(TEXT, key=key, max_tokens=1).status == 200
        costs.append(other.records()[-1]["cost"])
    assert costs == ["1", "2", "3"]


def test_a_key_that_was_just_used_is_not_trusted_while_redis_is_away(start, redis_server):
    live = start(redis_url=redis_server.url)
    assert live.call("GET", "/v1/models").status == 200
    redis_server.kill()
    assert error_of(live.call("GET", "/v1/models"), 503)["code"] == "store_unavailable"
    redis_server.start()
