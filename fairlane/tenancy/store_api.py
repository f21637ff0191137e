"""The five parts of a store. One contract test suite holds SQLite and Redis to them.

A request's tokens pass through three calls: `MeterStore.admit` reserves them, `MeterStore.renew` reserves more, and
`LedgerStore.settle` bills those that were used.
"""

from collections.abc import Mapping, Sequence
from typing import Final, Literal, NamedTuple, Protocol

from msgspec import Struct

from fairlane.engine_api import Usage
from fairlane.money import Money
from fairlane.tenancy.meter import Grant, LimitStatus
from fairlane.tenancy.records import Lease, LedgerRecord, Message, Outcome, Rollup

LEASE_S: Final = 30.0  # a lease that is not renewed for this long expires

# Kinds of document that a store itself knows: its meter or every request reads them, so it may cache them.
TENANT: Final = "tenant"  # by id
KEY: Final = "key"  # by the hash of its secret
PLAN: Final = "plan"  # by id
BUDGET: Final = "budget"  # by key id
CREDITED: Final = "credited"  # by tenant
PRICING: Final = "pricing"  # there is one, with no name


class StoreUnavailable(Exception):
    """The store did not confirm the call. The call may still have taken effect."""


class LedgerUnavailable(StoreUnavailable):
    """The call needed records that have moved to PostgreSQL, and cannot have them. The rest of the store works."""


class BadCursor(Exception):
    """The pagination cursor did not come from this store."""


class Change(NamedTuple):
    """One document's part in a compare-and-swap."""

    kind: str
    name: str
    old: str | None  # None if the document must not exist yet
    new: str


class Posting(NamedTuple):
    """A credit or a correction: an audited swap that also moves money."""

    tenant: str
    changes: Sequence[Change]
    audit_entry: str
    debit: Money  # by which it lowers the balance, which must have that much that no lease holds
    correction: Lease | None  # of the record that it adds to the ledger


Posted = Literal["done", "conflict", "insufficient"]


class Selection(NamedTuple):
    """Which ledger records to read, and in what order."""

    start_ms: int = 0
    end_ms: int = 2**53
    newest_first: bool = False


EVERY_RECORD = Selection()


class LedgerStatus(Struct, frozen=True):
    """How much of Redis the ledger takes, at the last probe. None is unknown, or does not apply."""

    records_in_redis: int | None = None
    backlog: int | None = None  # of records that wait for PostgreSQL
    max_backlog: int | None = None  # at which new requests are refused; None without a --ledger-url
    fault: str | None = None  # why this replica cannot use PostgreSQL
    redis_used_bytes: int | None = None
    redis_max_bytes: int | None = None  # its maxmemory, or else its machine's memory


class DirectoryStore(Protocol):
    """Tenants, keys and settings as documents, with the audit log of their changes."""

    async def get(self, kind: str, name: str) -> str | None: ...

    async def get_many(self, documents: Sequence[tuple[str, str]]) -> list[str | None]:
        """By kind and name. Ask for at most a few hundred at a time."""

    async def get_recent(self, documents: Sequence[tuple[str, str]]) -> list[str | None]:
        """The same, as of the latest `get` that has returned, or later. That can save a round trip."""

    async def scan(self, kind: str) -> list[str]:
        """Every document of a kind."""

    async def tenant_page(self, after: str, limit: int) -> list[str]:
        """The tenants whose ids come after this one, in the order of their bytes."""

    async def swap(self, changes: Sequence[Change], audit_entry: str) -> bool:
        """Durably makes all the changes and logs the entry. If any document differs from its `old`, does nothing."""

    async def audit_log(self, after: str | None, limit: int, newest_first: bool = False) -> list[tuple[str, str]]:
        """(cursor, entry)."""

    async def audit_end(self) -> str | None:
        """A cursor that every later entry comes after."""


class MeterStore(Protocol):
    """Each tenant's and each key's use of its limits, and the leases that open requests hold on them."""

    async def limit_status(self, tenant: str, key_id: str = "") -> LimitStatus:
        """The tenant's limits, and with a key also those that the key counts against."""

    def recent_status(self, tenant: str, key_id: str) -> LimitStatus | None:
        """The same from a few seconds ago, if that saves a round trip and no limit has been changed since."""

    async def admit(self, lease: Lease, prompt_tokens: int, wanted_tokens: int) -> Grant:
        """Opens the lease: counts the request, and reserves its prompt and a first grant of output tokens.

        If any limit has no room, nothing is taken from any.
        """

    async def renew(self, lease: Lease, used: Usage, wanted_tokens: int) -> Grant | None:
        """Durably checkpoints `used`, extends the lease by LEASE_S, and reserves another grant of output tokens.

        None if the lease has been settled. If no tokens are wanted, the grant's meters may be `recent_status`'s.
        """


class LedgerStore(Protocol):
    """One record for each request. Only what is in the ledger is billed."""

    async def settle(self, lease: Lease, outcome: Outcome | None, used: Usage) -> bool:
        """Durably writes the request's record and releases its lease, with the tokens it did not use. Idempotent.

        With no outcome, the request is treated as never admitted. False if it has a record with another outcome,
        except that `failed` replaces any record: a request whose client was sent an error costs nothing. Of
        an open lease, only the details may differ from those at admission.
        """

    async def post(self, posting: Posting) -> Posted: ...

    async def reap(self) -> None:
        """Settles each expired lease for its last checkpoint, with its `outcome_if_expired`."""

    async def find(self, request_id: str) -> LedgerRecord | None:
        """A request's record."""

    async def records(
        self, tenant: str | None, after: str | None, limit: int, selection: Selection = EVERY_RECORD
    ) -> list[LedgerRecord]:
        """In the order written, or its reverse."""

    async def rollups(
        self, tenant: str, period_ms: int | None, start_ms: int, end_ms: int, by_user: bool = False
    ) -> list[Rollup]:
        """The stored hourly or daily sums, for a range of whole periods. With no period, sums the records instead.

        Only the records can be summed by user.
        """

    async def daily_sums(self, start_ms: int, end_ms: int) -> list[Rollup]:
        """Of all tenants' records, without their keys, for each of a range of whole days."""

    async def user_sums(self, tenant: str, start_ms: int, end_ms: int) -> list[Rollup]:
        """Of the records that name a user, over a range of whole days together."""

    async def last_uses(self, tenant: str) -> dict[str, int]:
        """By key id, when its latest record was written, in milliseconds."""


class OutboxStore(Protocol):
    """Each webhook's messages. One stays after its delivery, so that the same event is not sent again."""

    async def add(self, webhook: str, messages: Sequence[Message], cursor: str | None) -> None:
        """Durably adds those whose ids are new. With them it saves `cursor`, if there is one."""

    async def cursor(self, webhook: str) -> str | None:
        """Of the last ledger record whose events have been added."""

    async def update(self, webhook: str, message: Message) -> None: ...

    async def due(self, webhook: str, now_ms: int, limit: int) -> list[Message]: ...

    async def latest(self, webhook: str, limit: int) -> list[Message]: ...

    async def prune(self, webhook: str, before_ms: int) -> None:
        """Deletes the messages that were created earlier."""


class LockStore(Protocol):
    """What replicas hold for a limited time: locks on batch jobs, entries in the registry, and counts of service."""

    async def claim(self, name: str, holder: str, seconds: float) -> bool:
        """Takes or extends a lock, unless another holder has it. Zero seconds releases it."""

    async def heartbeat(self, replica: str, body: str, seconds: float) -> None:
        """Lists a replica as live for this long. Zero seconds removes it."""

    async def replicas(self) -> list[str]:
        """The last heartbeat's body from each live replica."""

    async def add_service(self, replica: str, call: int, service: Mapping[str, int], seconds: float) -> list[int]:
        """Adds to each flow's total over all replicas, and returns the totals. One that is left this long is dropped.

        A replica numbers its calls in rising order, so that one which is repeated adds nothing.
        """


class LedgerKeeper(Protocol):
    """Keeps the ledger from filling a store that lives in memory."""

    @property
    def status(self) -> LedgerStatus: ...

    async def start(self) -> list[str]:
        """Raises StartupError if this server could not read the whole ledger. Returns warnings, which it has logged."""

    async def run(self) -> None:
        """Moves records to PostgreSQL until it is cancelled. Without a --ledger-url it returns."""

    async def flush(self) -> None:
        """For a replica that stops, as it may be the last: moves the latest records, for a short time at most."""


class Store(Protocol):
    """Each call on a part is atomic, and any may raise StoreUnavailable."""

    @property
    def directory(self) -> DirectoryStore: ...

    @property
    def meter(self) -> MeterStore: ...

    @property
    def ledger(self) -> LedgerStore: ...

    @property
    def outbox(self) -> OutboxStore: ...

    @property
    def locks(self) -> LockStore: ...

    @property
    def keeper(self) -> LedgerKeeper | None: ...

    async def probe(self) -> None:
        """Raises StoreUnavailable unless a new request could be admitted. Cheap enough to call every second."""

    async def check(self) -> list[str]:
        """Tests that the store can be written, changing nothing. Returns a warning for each risk of losing data."""

    async def aclose(self) -> None: ...
