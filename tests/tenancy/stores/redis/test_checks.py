"""A real Redis, and users with restricted ACLs."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from fairlane.cli import doctor_checks, main
from fairlane.config import Settings
from fairlane.errors import StartupError
from fairlane.tenancy.stores.redis import checks
from fairlane.tenancy.stores.redis.connection import SCRIPT
from fairlane.tenancy.stores.redis.store import RedisStore
from tests.support.live import TEXT, serving

ROOT = Path(__file__).parents[4]
HOSTED = ["~*", "+@all", "-@dangerous"]
SERVING, MOVING = (
    rules.split()
    for rules in re.findall(r"^ACL SETUSER fairlane (?:on >\w+ )?(.*)", (ROOT / "docs/scaling.md").read_text(), re.M)
)


def user_url(redis_server, rules):
    redis_server.command("ACL", "SETUSER", "fairlane", "reset", "on", ">secret", *rules)
    return redis_server.url.replace("//", "//fairlane:secret@")


@pytest.mark.parametrize("rules", [HOSTED, SERVING + MOVING], ids=["hosted", "documented"])
def test_a_restricted_user_can_move_serve_and_run_the_doctor(tmp_path, smollm_encoder, redis_server, rules):
    with serving(tmp_path / "old", smollm_encoder) as old:
        old.post(TEXT)
    url = user_url(redis_server, rules)
    moved = CliRunner().invoke(main, ["move-to-redis", "--data-dir", str(old.folder), "--redis-url", url])
    assert "Moved 1 tenants and 1 ledger records" in moved.output
    redis_server.command("SCRIPT", "FLUSH")
    url = user_url(redis_server, [rule for rule in rules if rule not in MOVING])
    with serving(tmp_path / "new", smollm_encoder, redis_url=url) as new:
        key = new.new_tenant("acme", limits={"tokens_per_minute": 999})
        assert [new.post(TEXT, key=each).status for each in (old.key, key, "fl-wrong")] == [200, 200, 401]
        paths = ("/tenants?used=true", "/tenants/acme/usage?group_by=day", "/audit", "/status")
        assert [new.admin("GET", path).status for path in paths] == [200] * 4
        assert len(new.records()) == 3
    verdict, text = doctor_checks._store(Settings(redis_url=url))
    assert (verdict, "make sure that it has maxmemory-policy noeviction" in text) == ("warn", True)
    refused = {dict(zip(row[::2], row[1::2], strict=True))[b"object"] for row in acl_log(redis_server)}
    assert refused <= {b"info", b"object|freq", b"client|setinfo"}


def acl_log(redis_server):
    with redis_server.client() as client:
        client.response_callbacks.pop("ACL LOG", None)
        return client.execute_command("ACL LOG", 100)


def test_each_documented_permission_is_needed_and_is_named_at_start_if_it_is_missing(redis_server):
    for permission in SERVING:
        with pytest.raises(StartupError, match=f"the user of --redis-url lacks .*{re.escape(permission)}"):
            RedisStore(user_url(redis_server, [rule for rule in SERVING if rule != permission]))
    with pytest.raises(StartupError, match=f"lacks {re.escape(' '.join(MOVING))};"):
        RedisStore(user_url(redis_server, SERVING), moving=True)
    assert redis_server.command("DBSIZE") == 0


def test_every_command_of_the_script_is_among_those_checked_at_start():
    called = set(re.findall(r"redis\.call\('(\w+)'", SCRIPT))
    assert set() < called <= {call.split()[0] for call in (*checks.COMMANDS, *checks.TRIM_COMMANDS)}


@pytest.mark.parametrize(
    ("rules", "policy"), [(HOSTED, "volatile-lfu"), ([*HOSTED, "+info"], "volatile-lru")], ids=["hidden", "shown"]
)
def test_eviction_is_refused_wherever_the_user_can_tell(redis_server, rules, policy):
    redis_server.command("CONFIG", "SET", "maxmemory-policy", policy)
    for _ in ("empty", "in use"):
        with pytest.raises(StartupError, match=f"{policy}, which can evict usage records"):
            RedisStore(user_url(redis_server, rules))


def test_an_old_redis_is_refused_without_info(redis_server, monkeypatch):
    url = user_url(redis_server, HOSTED)
    with redis_server.client(url) as client:
        send = client.execute_command

        def as_redis_6(*words, **options):
            reply = send(*words, **options)
            reply[reply.index(b"version") + 1] = b"6.2.14"
            return reply

        monkeypatch.setattr(client, "execute_command", as_redis_6)
        with pytest.raises(StartupError, match=r"is Redis 6\.2\.14; Fairlane needs 7\.0"):
            checks.require_version(client)


@pytest.mark.parametrize(
    ("rules", "name", "value"),
    [
        (["~*", "+@all"], "appendonly", "no"),
        (["~*", "+@all"], "appendfsync", "everysec"),
        (["~*", "+@all"], "no-appendfsync-on-rewrite", "yes"),
        ([*HOSTED, "+info"], "appendonly", "no"),
        ([*HOSTED, "+config|get"], "appendfsync", "no"),
    ],
)
def test_a_setting_that_would_lose_bills_is_refused_unless_the_loss_is_accepted(redis_server, rules, name, value):
    redis_server.command("CONFIG", "SET", name, value)
    url = user_url(redis_server, rules)
    with pytest.raises(StartupError, match=f"Redis has {name} {value}, .* --redis-accept-data-loss true"):
        RedisStore(url)
    assert redis_server.command("DBSIZE") == 0
    verdict, text = doctor_checks._store(Settings(redis_url=url, redis_accept_data_loss=True))
    assert verdict == "warn"
    assert f"{name} {value}" in text
