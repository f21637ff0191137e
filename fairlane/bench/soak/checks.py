"""The invariants that must hold after a soak. Each check returns whether it passed, and a line for the report."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fairlane.bench.soak.clients import Observations

MAX_GROWTH = 0.02

_GRANT_TOKENS = 128  # the most that a kill may leave unbilled
_TOKEN_COLUMNS = ("prompt_tokens", "cached_tokens", "completion_tokens")

Check = tuple[bool, str]


def memory(samples_bytes: Sequence[float]) -> Check:
    """The first third is left out: the kills come in it, and the KV pool and the caches fill."""
    third = len(samples_bytes) // 3
    middle = statistics.median(samples_bytes[third : 2 * third])
    last = statistics.median(samples_bytes[2 * third :])
    figures = (
        f"{middle / 2**20:.1f} MiB in the second third and {last / 2**20:.1f} in the last ({last / middle - 1:+.2%})"
    )
    return last <= middle * (1 + MAX_GROWTH), f"memory: {figures}"


def pages(audit: dict[str, Any]) -> Check:
    text = f"pages: {audit['fault'] or 'the audit balances'}, with {audit['kv_used_tokens']} tokens held"
    return audit["balanced"] and not audit["kv_used_tokens"], text


def ledger(observed: Observations, records: Sequence[dict[str, Any]], generated_tokens: float) -> list[Check]:
    """`generated_tokens` is the engine's own count."""
    by_id = {record["request_id"]: record for record in records}
    billed = {i: (r["prompt_tokens"], r["completion_tokens"]) for i, r in by_id.items() if r["outcome"] == "completed"}
    wrong = [name for name, usage in observed.completed.items() if billed.get(name) != usage]
    outside = [
        name
        for name, (received, max_tokens) in observed.hung_up.items()
        if not _least_billed(received, by_id.get(name, {}))
        <= by_id.get(name, {}).get("completion_tokens", -1)
        <= max_tokens
    ]
    unknown = len(records) - len(observed.completed) - len(observed.hung_up)
    total = sum(r["completion_tokens"] for r in records)
    return [
        (
            bool(observed.completed) and not wrong,
            f"completed replies: {len(wrong)} of {len(observed.completed)} differ from the ledger",
        ),
        (
            not outside,
            f"disconnects: {len(outside)} of {len(observed.hung_up)} billed for too few or too many tokens",
        ),
        (total <= generated_tokens, f"tokens: {total} billed, of {generated_tokens:.0f} generated"),
        (
            len(by_id) == len(records) and unknown <= observed.unnamed_hang_ups,
            f"other records: {unknown}, for {observed.unnamed_hang_ups} clients that left early or were cut off",
        ),
    ]


def totals(records: Sequence[dict[str, Any]], reported: Mapping[str, dict[str, Any]]) -> Check:
    """`reported` is each tenant's usage report, which the server takes from its rollups."""
    sums: Counter[tuple[str, str]] = Counter()
    for record in records:
        sums[record["tenant"], "requests"] += 1
        for column in _TOKEN_COLUMNS:
            sums[record["tenant"], column] += record[column]
    columns = ("requests", *_TOKEN_COLUMNS)
    wrong = [tenant for tenant, usage in reported.items() if any(usage[name] != sums[tenant, name] for name in columns)]
    repeats = len(records) - len({record["request_id"] for record in records})
    text = f"totals: {len(wrong)} of {len(reported)} tenants' reports differ from the {len(records)} records"
    return not (wrong or repeats), f"{text}, of which {repeats} repeat a request"


def _least_billed(received_tokens: int, record: dict[str, Any]) -> int:
    return max(0, received_tokens - _GRANT_TOKENS) if record.get("outcome") == "interrupted" else received_tokens


def clients(observed: Observations) -> Check:
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(observed.kinds.items()))
    return (
        not observed.faults,
        f"requests: {kinds}; {observed.batch_lines} batch lines; {observed.kills} kills"
        + "".join(f"\n  {n} times {fault}" for fault, n in observed.faults.items()),
    )
