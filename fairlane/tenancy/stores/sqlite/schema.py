"""The SQLite file's format, and the steps that bring an older file up to it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from fairlane.errors import StartupError
from fairlane.tenancy.stores.sqlite.file_system import is_on_network

APPLICATION_ID = int.from_bytes(b"FrLn")

FILE_NAME = "fairlane.db"
BUSY_TIMEOUT_S = 5  # with a rollback journal, a reader such as a backup blocks every write

# Step n takes a file from format n to n + 1. A released step never changes: add another.
# The table `tallies` holds the hourly and daily rollups.
MIGRATIONS = [
    """
    CREATE TABLE documents (kind TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, name)) WITHOUT ROWID;
    CREATE TABLE audit (position INTEGER PRIMARY KEY, entry TEXT NOT NULL);
    CREATE TABLE leases (request_id TEXT PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE ledger (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        request_id TEXT NOT NULL UNIQUE,
        tenant TEXT NOT NULL,
        key_id TEXT NOT NULL, model TEXT NOT NULL, tier TEXT NOT NULL, prices TEXT NOT NULL, outcome TEXT NOT NULL,
        prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
        started_ms INTEGER NOT NULL, finished_ms INTEGER NOT NULL
    );
    CREATE INDEX ledger_by_tenant ON ledger (tenant);
    CREATE INDEX ledger_by_time ON ledger (tenant, finished_ms);
    CREATE TABLE tallies (
        tenant TEXT, period_ms INTEGER, start_ms INTEGER, key_id TEXT, model TEXT, tier TEXT, prices TEXT, outcome TEXT,
        requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER,
        PRIMARY KEY (tenant, period_ms, start_ms, key_id, model, tier, prices, outcome)
    ) WITHOUT ROWID;
    CREATE TRIGGER tally_record AFTER INSERT ON ledger BEGIN
        INSERT INTO tallies
        SELECT new.tenant, period, new.finished_ms / period * period, new.key_id, new.model, new.tier, new.prices,
            new.outcome, 1, new.prompt_tokens, new.cached_tokens, new.completion_tokens
        FROM (SELECT 3600000 AS period UNION ALL SELECT 86400000) WHERE true
        ON CONFLICT (tenant, period_ms, start_ms, key_id, model, tier, prices, outcome) DO UPDATE SET
            requests = requests + 1, prompt_tokens = prompt_tokens + new.prompt_tokens,
            cached_tokens = cached_tokens + new.cached_tokens,
            completion_tokens = completion_tokens + new.completion_tokens;
    END;
    CREATE TRIGGER untally_record AFTER DELETE ON ledger BEGIN
        UPDATE tallies SET
            requests = requests - 1, prompt_tokens = prompt_tokens - old.prompt_tokens,
            cached_tokens = cached_tokens - old.cached_tokens,
            completion_tokens = completion_tokens - old.completion_tokens
        WHERE (tenant, key_id, model, tier, prices, outcome)
            = (old.tenant, old.key_id, old.model, old.tier, old.prices, old.outcome)
            AND start_ms = old.finished_ms / period_ms * period_ms;
    END;
    """,
    # A record from format 1 has no checksum. `commits` counts the durable ones, for witness.py.
    """
    ALTER TABLE ledger ADD COLUMN checksum INTEGER;
    CREATE TABLE commits (count INTEGER NOT NULL);
    INSERT INTO commits VALUES (0)
    """,
    # `daily_sums` has each tenant's records that name a user, and under the tenant '' all records, without their keys.
    """
    ALTER TABLE ledger ADD COLUMN end_user TEXT NOT NULL DEFAULT '';
    ALTER TABLE ledger ADD COLUMN details TEXT NOT NULL DEFAULT '';
    CREATE TABLE daily_sums (
        tenant TEXT, start_ms INTEGER, end_user TEXT, key_id TEXT, model TEXT, tier TEXT, prices TEXT, outcome TEXT,
        requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER,
        PRIMARY KEY (tenant, start_ms, end_user, key_id, model, tier, prices, outcome)
    ) WITHOUT ROWID;
    INSERT INTO daily_sums
    SELECT '', start_ms, '', '', model, tier, prices, outcome,
        sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens)
    FROM tallies WHERE period_ms = 86400000 GROUP BY start_ms, model, tier, prices, outcome;
    CREATE TABLE last_uses (tenant TEXT, key_id TEXT, at_ms INTEGER, PRIMARY KEY (tenant, key_id)) WITHOUT ROWID;
    INSERT INTO last_uses SELECT tenant, key_id, max(start_ms) FROM tallies GROUP BY tenant, key_id;
    CREATE TRIGGER sum_record AFTER INSERT ON ledger BEGIN
        INSERT INTO daily_sums
        SELECT owner, new.finished_ms / 86400000 * 86400000, who, by_key, new.model, new.tier, new.prices, new.outcome,
            1, new.prompt_tokens, new.cached_tokens, new.completion_tokens
        FROM (
            SELECT '' AS owner, '' AS who, '' AS by_key
            UNION ALL SELECT new.tenant, new.end_user, new.key_id WHERE new.end_user != ''
        ) WHERE true
        ON CONFLICT (tenant, start_ms, end_user, key_id, model, tier, prices, outcome) DO UPDATE SET
            requests = requests + 1, prompt_tokens = prompt_tokens + new.prompt_tokens,
            cached_tokens = cached_tokens + new.cached_tokens,
            completion_tokens = completion_tokens + new.completion_tokens;
        INSERT INTO last_uses VALUES (new.tenant, new.key_id, new.finished_ms)
        ON CONFLICT (tenant, key_id) DO UPDATE SET at_ms = max(at_ms, new.finished_ms);
    END;
    CREATE TRIGGER unsum_record AFTER DELETE ON ledger BEGIN
        UPDATE daily_sums SET
            requests = requests - 1, prompt_tokens = prompt_tokens - old.prompt_tokens,
            cached_tokens = cached_tokens - old.cached_tokens,
            completion_tokens = completion_tokens - old.completion_tokens
        WHERE tenant IN ('', old.tenant) AND end_user IN ('', old.end_user) AND key_id IN ('', old.key_id)
            AND start_ms = old.finished_ms / 86400000 * 86400000
            AND (model, tier, prices, outcome) = (old.model, old.tier, old.prices, old.outcome);
    END;
    CREATE TABLE outbox (
        webhook TEXT, id TEXT, created_ms INTEGER NOT NULL, due_ms INTEGER, body TEXT NOT NULL,
        PRIMARY KEY (webhook, id)
    ) WITHOUT ROWID;
    CREATE INDEX outbox_by_age ON outbox (webhook, created_ms);
    CREATE INDEX outbox_by_due ON outbox (webhook, due_ms) WHERE due_ms IS NOT NULL;
    CREATE TABLE outbox_cursors (webhook TEXT PRIMARY KEY, cursor TEXT NOT NULL) WITHOUT ROWID
    """,
]


def sibling(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def definitions_in(connection: sqlite3.Connection) -> set[str]:
    """Of tables, indexes and triggers, without their white space."""
    return {"".join(sql.split()) for (sql,) in connection.execute("SELECT sql FROM sqlite_master") if sql}


def definitions(version: int) -> set[str]:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(";".join(MIGRATIONS[:version]))
        return definitions_in(connection)


def read_version(connection: sqlite3.Connection, path: Path) -> int:
    """0 for an empty file. Refuses a file in a newer format, or another program's."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    (owner,) = connection.execute("PRAGMA application_id").fetchone()
    if owner != APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise StartupError(f"{path} is another program's database")
    if version > len(MIGRATIONS):
        raise StartupError(
            f"{path} has format {version}, and this version of Fairlane reads up to {len(MIGRATIONS)}; upgrade Fairlane"
        )
    return int(version)


def connect_briefly(path: Path, *, read_only: bool = False) -> sqlite3.Connection:
    """A connection for one short task, such as a migration or a backup.

    On a network file system it takes exclusive locks, which keep SQLite from using the WAL's shared-memory index. So
    there a file in WAL mode opens only if no other process has it open, and locks last until the connection closes.
    """
    is_exclusive = is_on_network(path)
    mode = "ro" if read_only and not is_exclusive else "rwc"
    connection = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode={mode}", BUSY_TIMEOUT_S, isolation_level=None, uri=True
    )
    if is_exclusive:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def migrate(path: Path) -> None:
    """Creates or upgrades the file, one transaction for each step. Leaving WAL mode checkpoints the log first."""
    with closing(connect_briefly(path)) as connection:
        version = read_version(connection, path)
        connection.execute(f"PRAGMA journal_mode = {'DELETE' if is_on_network(path) else 'WAL'}")
        for number, step in enumerate(MIGRATIONS[version:], version + 1):
            connection.executescript(
                f"BEGIN; {step}; PRAGMA user_version = {number}; PRAGMA application_id = {APPLICATION_ID}; COMMIT"
            )
