"""`fairlane backup`, `restore`, `repair` and `move-to-redis`."""

import asyncio
from pathlib import Path

import click
from msgspec.structs import replace

from fairlane.backup import redis_store, sqlite_folder
from fairlane.backup.report import Report
from fairlane.cli.options import with_settings
from fairlane.config import Settings
from fairlane.tenancy import sqlite_to_redis
from fairlane.tenancy.store_factory import ledger_options
from fairlane.tenancy.stores.sqlite.data_folder import noted_files_folder

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("file", type=_FILE)
@with_settings("data_dir", "files_dir", "redis_url", "ledger_url")
def backup(settings: Settings, file: Path) -> None:
    """Copy tenants, keys, usage, files and batches to FILE. The server may be running."""
    settings = _with_servers_files(settings)
    if settings.files_dir and not settings.files_folder.is_dir():
        raise click.ClickException(f"there is no folder {settings.files_folder}; give the server's --files-dir")
    if settings.redis_url:
        redis_store.backup(settings.redis_url, settings, file)
    else:
        sqlite_folder.backup(settings.data_folder, settings.files_folder, file)
    shared = "Redis and PostgreSQL" if settings.ledger_url else "Redis"
    store = shared if settings.redis_url else settings.data_folder
    files = "the files in" if settings.files_folder.is_dir() else "no files, as there is no folder"
    click.echo(f"Wrote {file}, with the store in {store} and {files} {settings.files_folder}")


@click.command()
@click.argument("file", type=_FILE)
@click.option("--yes", is_flag=True, help="Go ahead without asking, even if something would be lost.")
@with_settings("data_dir", "files_dir", "redis_url", "redis_accept_data_loss", "ledger_url")
def restore(settings: Settings, file: Path, yes: bool) -> None:
    """Restore the backup FILE, keeping newer bills, revocations, tenants and files. Stop the server first."""

    def accept(report: Report) -> None:
        _show(report, "Would be lost")
        if report.losses and not yes:
            click.confirm("Restore anyway? (--yes skips this question)", abort=True)

    settings = _with_servers_files(settings)
    kept = None
    if settings.redis_url:
        asyncio.run(redis_store.restore(file, settings.redis_url, settings, accept))
    else:
        kept = sqlite_folder.restore(file, settings.data_folder, settings.files_folder, accept)
    click.echo(f"Restored {file}" + (f"; the previous database is kept as {kept}" if kept else ""))


@click.command()
@with_settings("data_dir", "files_dir")
def repair(settings: Settings) -> None:
    """Rebuild a damaged database in --data-dir from all that can still be read. Stop the server first."""
    settings = _with_servers_files(settings)
    if settings.redis_url:
        raise click.ClickException("these settings keep the data in Redis; `fairlane restore` can restore it")
    if not (repaired := sqlite_folder.repair(settings.data_folder, settings.files_folder)):
        click.echo(f"The database in {settings.data_folder} is intact")
        return
    report, kept = repaired
    _show(report, "Lost")
    click.echo("Repaired" + (f"; the damaged database is kept as {kept}" if kept else ""))


@click.command()
@with_settings("data_dir", "redis_url", "redis_accept_data_loss", "ledger_url")
def move_to_redis(settings: Settings) -> None:
    """Copy tenants, keys, the audit log and usage from --data-dir into an empty Redis. Stop the server first."""
    if not settings.redis_url:
        raise click.UsageError("give the Redis to move to, with --redis-url")
    move = sqlite_to_redis.move(
        settings.data_folder,
        settings.redis_url,
        accept_data_loss=settings.redis_accept_data_loss,
        ledger=ledger_options(settings),
    )
    moved = asyncio.run(move)
    click.echo(f"Moved {moved.tenants} tenants and {moved.records} ledger records; usage totals match the originals")
    if moved.last_cursor:
        click.echo(f"Ledger cursors have changed: resume an up-to-date export with --after {moved.last_cursor}")
    urls = "--redis-url and --ledger-url" if settings.ledger_url else "--redis-url"
    click.echo(f"Start every replica with {urls}, and with a --files-dir that shares {settings.files_folder}")


def _with_servers_files(settings: Settings) -> Settings:
    if settings.files_dir or settings.redis_url:
        return settings
    return replace(settings, files_dir=noted_files_folder(settings.data_folder))


def _show(report: Report, heading: str) -> None:
    for note in report.notes:
        click.echo(note)
    click.echo("\n  ".join([f"{heading}:", *report.losses]) if report.losses else f"{heading}: nothing")
