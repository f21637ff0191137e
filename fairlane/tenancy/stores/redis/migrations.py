"""The steps that upgrade the data in Redis.

A step yields commands, which are applied only while Redis is still in the step's format. It must be safe to repeat, so
that it may be killed, and several replicas may run it together. A server works only with the last format, so the data
stands still from the first step on.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from fairlane.errors import StartupError
from fairlane.money import format_money
from fairlane.tenancy.periods import DAY_MS, HOUR_MS
from fairlane.tenancy.records import Counts, Labels
from fairlane.tenancy.stores.redis.schema import FORMAT_KEY, PREFIX

Command = Sequence[str | int]  # its key lacks the prefix

_COMMANDS_PER_CALL = 500
_APPLY = """#!lua
if (redis.call('GET', KEYS[1] .. 'format') or '0') ~= ARGV[1] then return false end
for _, command in ipairs(cjson.decode(ARGV[2])) do redis.call(command[1], KEYS[1] .. command[2], unpack(command, 3)) end
return true
"""


def _nothing(client: Any) -> Iterable[Command]:
    return ()


def _count_money(client: Any) -> Iterator[Command]:
    """Fills the keys that format 1 lacks, from its rollups, leases and records. The buckets start full."""
    server_sums: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for tenant in map(bytes.decode, client.hgetall(PREFIX + "documents:tenant")):
        yield "ZADD", "tenant_ids", 0, tenant
        yield "DEL", f"meter:{tenant}"
        yield from _sum_days(client, tenant, server_sums)
    for member, sums in server_sums.items():
        yield "ZADD", "sums:", 0, member
        yield "HSET", "sums::counts", member, " ".join(str(sums[column]) for column in range(1, 5))
    yield from _reserve_for_leases(client)
    yield from _index_records(client)


def _sum_days(client: Any, tenant: str, server_sums: defaultdict[str, Counter[int]]) -> Iterator[Command]:
    index = f"{PREFIX}periods:{DAY_MS}:{tenant}"
    days_ms = list(map(int, client.zrange(index, 0, -1)))
    reads = client.pipeline(transaction=False)
    for day_ms in days_ms:
        reads.hgetall(f"{index}:{day_ms}")
    for day_ms, fields in zip(days_ms, reads.execute(), strict=True):
        tokens: Counter[str] = Counter()  # by key id, and the tenant's under none
        spend: Counter[str] = Counter()
        for name, number in fields.items():
            column, outcome, labels_json = name.decode().split(" ", 2)
            labels = msgspec.json.decode(labels_json, type=Labels)
            counts = Counts(*(int(number) if each == int(column) else 0 for each in range(1, 5)))
            for scope in {"", labels.key_id}:
                tokens[scope] += counts.total_tokens
                spend[scope] += labels.terms.cost(*counts)
            keyless = re.sub(r'^\["[^"]*"', '[""', labels_json)
            server_sums[f"{day_ms:015} {outcome} {keyless}\n"][int(column)] += int(number)
        for scope in tokens:
            yield "HSET", f"days:{tenant}/{scope}", day_ms // DAY_MS, f"{tokens[scope]} {format_money(spend[scope])}"


def _reserve_for_leases(client: Any) -> Iterator[Command]:
    """They are reaped later. A meter with no time counts its day and month anew."""
    open_requests: Counter[tuple[str, str]] = Counter()
    held_tokens: Counter[tuple[str, str]] = Counter()
    for request_id in map(bytes.decode, client.zrange(PREFIX + "leases", 0, -1)):
        tenant, labels_json, held = client.hmget(f"{PREFIX}lease:{request_id}", "tenant", "labels", "held")
        if tenant:  # or another replica has finished the step, and reaped it
            labels = msgspec.json.decode(labels_json, type=Labels)
            yield "HSET", f"lease:{request_id}", "held_spend", 0
            for key_id in {"", labels.key_id}:
                open_requests[tenant.decode(), key_id] += 1 if labels.is_rate_limited else 0
                held_tokens[tenant.decode(), key_id] += int(held)
    for scope, tokens in held_tokens.items():
        yield "HSET", f"meters:{scope[0]}", scope[1], f"0 0 0 0 {open_requests[scope]} {tokens} 0 0 0 0 0 0"


def _index_records(client: Any) -> Iterator[Command]:
    """Format 1 found a record by its request id only for a week."""
    last_uses: dict[tuple[str, str], int] = {}
    first = "-"
    while entries := client.xrange(PREFIX + "ledger", first, "+", _COMMANDS_PER_CALL):
        for cursor, fields in entries:
            record = msgspec.json.decode(fields[b"record"])
            lease = msgspec.json.decode(record["lease"])
            yield "SET", f"settled:{lease['request_id']}", cursor.decode()
            if "finished" in record:
                yield "HSET", "state", "last_backdated", cursor.decode()
            last_uses[lease["tenant"], lease["labels"][0]] = int(record.get("finished") or cursor.partition(b"-")[0])
        first = f"({entries[-1][0].decode()}"
    for (tenant, key_id), at_ms in last_uses.items():
        yield "HSET", f"last_uses:{tenant}", key_id, at_ms


# Step n takes the data from format n to n + 1. A released step never changes: add another. The second only keeps out
# the servers of format 1.
STEPS: list[Callable[[Any], Iterable[Command]]] = [_nothing, _nothing, _count_money]


def migrate(client: Any) -> int:
    """Returns the format that it found, which is 0 for an empty Redis."""
    version = int(client.get(FORMAT_KEY) or 0)
    if version > len(STEPS):
        raise StartupError(
            f"Redis holds data in format {version}, and this version of Fairlane reads up to {len(STEPS)}; "
            "upgrade Fairlane"
        )
    if 0 < version < len(STEPS) and _has_live_replicas(client) and int(client.get(FORMAT_KEY)) == version:
        raise StartupError(
            "replicas of an older Fairlane are using this Redis, and upgrading its data would break their requests; "
            "stop all of them first"
        )
    for number, step in enumerate(STEPS[version:], version):
        commands = itertools.chain(step(client), [("INCR", "format")])
        while some := [list(map(str, each)) for each in itertools.islice(commands, _COMMANDS_PER_CALL)]:
            if not client.eval(_APPLY, 1, PREFIX, number, msgspec.json.encode(some)):
                break
    return version


def _has_live_replicas(client: Any) -> bool:
    now_ms = 1000 * client.time()[0]
    expiries_ms = (int(entry.split()[0]) for entry in client.hvals(PREFIX + "replicas"))
    return any(now_ms < expiry_ms < now_ms + HOUR_MS for expiry_ms in expiries_ms)
