"""Request ids that name their day.

A request with an Idempotency-Key asks whether its id has been billed. For a dated id of today or yesterday, Redis can
say no by itself, although records have moved to PostgreSQL. stores/redis/ledger.lua reads the day back.
"""

import hashlib

_DATED_PREFIX = "req_00000"


def dated_request_id(day: int, name: str) -> str:
    """`day` counts UTC days from 1970. The id has the form of any other."""
    return f"{_DATED_PREFIX}{day:05x}{hashlib.sha256(name.encode()).hexdigest()[:22]}"


def is_dated(request_id: str) -> bool:
    return request_id.startswith(_DATED_PREFIX)
