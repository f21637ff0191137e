"""The invariants that must hold after a soak. Each check returns whether it passed, and a line for the report."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fairlane.bench.soak.observations import Observations, Usage

MAX_GROWTH = 0.02
CORRECTION = "correction"  # the outcome of a record that is no request

_GRANT_TOKENS = 128  # the most that a kill may leave unbilled
_TOKEN_COLUMNS = ("prompt_tokens", "cached_tokens", "completion_tokens")

Check = tuple[bool, str]
Record = dict[str, Any]


def memory(samples: Sequence[tuple[float, float]], duration_s: float) -> Check:
    """Each sample is a time and a size. The first third is left out: the kills come in it, and the caches fill."""
    second = [size for at_s, size in samples if duration_s / 3 <= at_s < 2 * duration_s / 3]
    third = [size for at_s, size in samples if 2 * duration_s / 3 <= at_s]
    if not (second and third):
        return False, "memory: the server was down for a whole third of the run; raise --minutes or lower --kills"
    middle = statistics.median(second)
    last = statistics.median(third)
    figures = (
        f"{middle / 2**20:.1f} MiB in the second third and {last / 2**20:.1f} in the last ({last / middle - 1:+.2%})"
    )
    return last <= middle * (1 + MAX_GROWTH), f"memory: {figures}"


def pages(audit: dict[str, Any]) -> Check:
    text = f"pages: {audit['fault'] or 'the audit balances'}, with {audit['kv_used_tokens']} tokens held"
    return audit["balanced"] and not audit["kv_used_tokens"], text


def ledger(observed: Observations, records: Sequence[Record], generated_tokens: float) -> list[Check]:
    """`generated_tokens` is the engine's own count."""
    records = [record for record in records if record["outcome"] != CORRECTION]
    by_id = {record["request_id"]: record for record in records}
    billed = {i: Usage(*(r[name] for name in Usage._fields)) for i, r in by_id.items() if r["outcome"] == "completed"}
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


def retries(observed: Observations, records: Sequence[Record]) -> Check:
    """A try that a kill cut off is refunded, which leaves a record of no tokens."""
    bills = Counter(record["client_request_id"] for record in records if record["prompt_tokens"])
    wrong = [key for key in observed.idempotency_keys if bills[key] != 1]
    return not wrong, f"idempotency keys: {len(wrong)} of {len(observed.idempotency_keys)} were not billed exactly once"


def webhooks(ran_out: set[str], reached: set[str]) -> Check:
    return ran_out <= reached, f"webhooks: {len(ran_out & reached)} of {len(ran_out)} spent limits were announced"


def totals(records: Sequence[Record], reported: Mapping[str, dict[str, Any]]) -> Check:
    """`reported` is each tenant's usage report, which the server takes from its rollups."""
    sums: Counter[tuple[str, str]] = Counter()
    for record in records:
        if record["outcome"] != CORRECTION:
            sums[record["tenant"], "requests"] += 1
        for column in _TOKEN_COLUMNS:
            sums[record["tenant"], column] += record[column]
    columns = ("requests", *_TOKEN_COLUMNS)
    wrong = [tenant for tenant, usage in reported.items() if any(usage[name] != sums[tenant, name] for name in columns)]
    repeats = len(records) - len({record["request_id"] for record in records})
    text = f"totals: {len(wrong)} of {len(reported)} tenants' reports differ from the {len(records)} records"
    return not (wrong or repeats), f"{text}, of which {repeats} repeat a request"


def _least_billed(received_tokens: int, record: Record) -> int:
    return max(0, received_tokens - _GRANT_TOKENS) if record.get("outcome") == "interrupted" else received_tokens


def clients(observed: Observations, wanted_kinds: Iterable[str]) -> Check:
    """A kind of request that never went through has not been tested, so that fails too."""
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(observed.kinds.items()))
    text = f"requests: {kinds}; {observed.batch_lines} batch lines; {observed.quota_refusals} refused for lack of money"
    text += f"; {observed.kills} kills"
    if observed.dropped_arrivals:
        text += f"; {observed.dropped_arrivals} of the trace's were not sent, as the server had fallen too far behind"
    problems = [f"{count} times {fault}" for fault, count in observed.faults.items()]
    if untried := sorted(set(wanted_kinds) - set(observed.kinds)):
        problems.append(f"none went through of {', '.join(untried)}")
    return not problems, "\n  ".join([text, *problems])
