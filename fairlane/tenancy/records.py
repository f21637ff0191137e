"""What a store holds. Times are Unix seconds."""

import hashlib
import secrets
import time
from dataclasses import dataclass
from typing import Literal

from fairlane.messages import Usage

Outcome = Literal["completed", "cancelled", "failed"]


@dataclass(frozen=True, slots=True)
class Tenant:
    id: str
    created_at: int


@dataclass(frozen=True, slots=True)
class Key:
    """An API key, without its secret."""

    id: str
    tenant: str
    secret_hash: str
    name: str | None
    created_at: int
    expires_at: int | None


@dataclass(frozen=True, slots=True)
class LedgerRecord:
    """One request that reached the engine."""

    request_id: str
    tenant: str
    key_id: str
    model: str
    outcome: Outcome
    usage: Usage
    started_at: float
    finished_at: float


@dataclass(frozen=True, slots=True)
class UsageTotals:
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def hash_secret(secret: str) -> str:
    """Secrets are 256 random bits, so a fast hash is enough: there is nothing to guess."""
    return hashlib.sha256(secret.encode()).hexdigest()


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_hex(32)


def new_key(tenant: str, name: str | None = None, expires_at: int | None = None) -> tuple[Key, str]:
    """A key, and its secret, which is never stored."""
    secret = new_secret("fl-")
    return Key(f"key_{secrets.token_hex(8)}", tenant, hash_secret(secret), name, int(time.time()), expires_at), secret
