"""Startup checks of the Redis server: its version, its user's ACL, and the settings that could lose data."""

from contextlib import suppress
from typing import Any

import redis

from fairlane.errors import StartupError
from fairlane.tenancy.stores.redis.schema import FORMAT_KEY, PREFIX
from fairlane.tenancy.stores.redis.watermark import Watermark

# Each command that the store sends or its script calls. The arguments are dummies, with `k` where the key goes.
COMMANDS = (
    *("GET k", "SET k 0", "INCR k", "DEL k", "EXISTS k", "TIME"),
    *("HGET k 0", "HMGET k 0", "HGETALL k", "HVALS k", "HSET k 0 0", "HINCRBY k 0 0", "HDEL k 0"),
    *("ZADD k 0 0", "ZRANGE k 0 0", "ZREM k 0", "XADD k 0 0 0", "XRANGE k 0 0", "XREVRANGE k 0 0", "XDEL k 0"),
    *("EVALSHA 0 1 k", "SCRIPT LOAD 0"),
)
_MOVE_COMMANDS = ("SCAN 0",)
TRIM_COMMANDS = ("XTRIM k MINID 0", "MGET k")  # with --ledger-url

_DURABLE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}

_DENIED_COMMANDS = """
local denied = {}
for _, command in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(command, '%S+') do table.insert(words, word == 'k' and KEYS[1] or word) end
  if redis.acl_check_cmd and not redis.acl_check_cmd(unpack(words)) then
    table.insert(denied, words[1] == 'SCRIPT' and 'SCRIPT|LOAD' or words[1])
  end
end
return denied
"""


def require_version(client: Any) -> None:
    try:
        release = str(client.info("server")["redis_version"])
    except redis.ResponseError:  # INFO is in the ACL category @dangerous; HELLO needs no permission
        greeting = client.execute_command("HELLO", 2)
        release = greeting[greeting.index(b"version") + 1].decode()
    if int(release.split(".")[0]) < 7:
        raise StartupError(f"--redis-url is Redis {release}; Fairlane needs 7.0 or later")


def require_permissions(client: Any, *, moving: bool, trimming: bool) -> None:
    """Redis does not roll back a script that is denied a command halfway, so this must precede the first write."""
    commands = (*COMMANDS, *(_MOVE_COMMANDS if moving else ()), *(TRIM_COMMANDS if trimming else ()))
    try:
        missing = [f"+{name.decode().lower()}" for name in client.eval(_DENIED_COMMANDS, 1, PREFIX, *commands)]
    except redis.exceptions.NoPermissionError:
        missing = [f"+eval or ~{PREFIX}*"]
    if missing:
        raise StartupError(f"the user of --redis-url lacks {' '.join(missing)}; grant that with ACL SETUSER")


def require_no_eviction(client: Any) -> None:
    """Where the settings are hidden, only an LFU policy can be detected: OBJECT FREQ works under no other."""
    if not (policy := _readable_settings(client).get("maxmemory-policy")):
        policy = "noeviction"
        with suppress(redis.ResponseError):
            if client.object("freq", FORMAT_KEY) is not None:
                policy = "allkeys-lfu or volatile-lfu"
    if policy != "noeviction":
        raise StartupError(f"Redis has maxmemory-policy {policy}, which can evict usage records; set it to noeviction")


def require_no_loss(client: Any, watermark: Watermark) -> None:
    commits, lost = client.hmget(PREFIX + "state", "commits", "lost")
    if lost or int(commits or 0) < watermark.commits:
        raise StartupError(watermark.loss_message)


def require_durability(client: Any, *, accept_data_loss: bool) -> list[str]:
    """Refuses settings that would lose bills. Returns a warning if they are accepted, or cannot be read."""
    settings = _readable_settings(client)
    unsafe = {name: safe for name, safe in _DURABLE.items() if settings.get(name, safe) != safe}
    if unsafe:
        found = " and ".join(f"{name} {settings[name]}" for name in unsafe)
        wanted = " and ".join(f"{name} {safe}" for name, safe in unsafe.items())
        problem = f"Redis has {found}, so a crash would lose usage records and key changes; set {wanted}"
        if not accept_data_loss:
            raise StartupError(f"{problem}, or pass --redis-accept-data-loss true")
        return [problem]
    if settings.keys() >= _DURABLE.keys():
        return []
    return [
        "Redis does not show its settings to this user; make sure that it has maxmemory-policy noeviction, "
        "appendonly yes and appendfsync always, or grant +info +config|get to have them checked"
    ]


def _readable_settings(client: Any) -> dict[str, str]:
    """Hosted services deny CONFIG, and some deny INFO too."""
    with suppress(redis.ResponseError):
        is_denied = client.eval(_DENIED_COMMANDS, 1, PREFIX, "CONFIG GET 0")  # trying it would fill the ACL log
        if not is_denied and (settings := client.config_get("*append*", "maxmemory-policy")):
            return dict(settings)
    with suppress(redis.ResponseError):
        info = client.info()
        shown = {"appendonly": {0: "no", 1: "yes"}.get(info.get("aof_enabled"))}
        shown["maxmemory-policy"] = info.get("maxmemory_policy")
        return {name: value for name, value in shown.items() if value}
    return {}
