"""The SQLite file's format, and the steps that bring an older file up to it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from fairlane.errors import StartupError

APPLICATION_ID = int.from_bytes(b"FrLn")

# Step n takes a file from format n to n + 1. A released step never changes: add another.
MIGRATIONS = [
    """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE tenants (id TEXT PRIMARY KEY, created_at INTEGER NOT NULL);
    CREATE TABLE keys (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL REFERENCES tenants (id),
        secret_hash TEXT NOT NULL UNIQUE,
        name TEXT,
        created_at INTEGER NOT NULL,
        expires_at INTEGER,
        revoked_at INTEGER
    );
    CREATE TABLE ledger (
        position INTEGER PRIMARY KEY,
        request_id TEXT NOT NULL UNIQUE,
        tenant TEXT NOT NULL,
        key_id TEXT NOT NULL,
        model TEXT NOT NULL,
        outcome TEXT NOT NULL,
        prompt_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        completion_tokens INTEGER NOT NULL,
        started_at REAL NOT NULL,
        finished_at REAL NOT NULL
    );
    CREATE INDEX ledger_by_tenant ON ledger (tenant, finished_at);
    """,
]


def migrate(path: Path) -> None:
    """Creates or upgrades the file. One that is newer, or not ours, is refused before anything is written."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        (owner,) = database.execute("PRAGMA application_id").fetchone()
        if owner != APPLICATION_ID and database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StartupError(f"{path} is another program's database; choose another --data-dir")
        if version > len(MIGRATIONS):
            raise StartupError(
                f"{path} has format {version}, and this version of Fairlane reads up to {len(MIGRATIONS)}; upgrade it"
            )
        database.execute("PRAGMA journal_mode = WAL")
        for number, step in enumerate(MIGRATIONS[version:], version + 1):
            database.executescript(
                f"BEGIN; {step}; PRAGMA user_version = {number}; PRAGMA application_id = {APPLICATION_ID}; COMMIT"
            )
