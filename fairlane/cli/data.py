"""`fairlane backup` and `fairlane restore`."""

import os
from pathlib import Path

import click

from fairlane.cli.options import config_option
from fairlane.config import load_settings
from fairlane.tenancy import data_folder

_FILE = click.Path(dir_okay=False, path_type=Path)


def _folder(data_dir: str | None, config: Path | None) -> Path:
    settings = load_settings({"data_dir": data_dir}, os.environ, config)
    if settings.redis_url and not data_dir:
        raise click.ClickException("these settings keep the data in Redis; use Redis's own tools, or pass --data-dir")
    return Path(settings.data_dir).expanduser()


@click.command()
@click.argument("file", type=_FILE)
@click.option("--data-dir")
@config_option
def backup(file: Path, data_dir: str | None, config: Path | None) -> None:
    """Copy the data folder's tenants, keys and ledger to FILE. The server may be running."""
    data_folder.backup(_folder(data_dir, config), file)
    click.echo(f"Wrote {file}")


@click.command()
@click.argument("file", type=_FILE)
@click.option("--data-dir")
@config_option
def restore(file: Path, data_dir: str | None, config: Path | None) -> None:
    """Put the backup FILE in the data folder. Stop the server first."""
    kept = data_folder.restore(file, _folder(data_dir, config))
    click.echo(f"Restored {file}" + (f"; what the folder held is now {kept}" if kept else ""))
    click.echo("Keys revoked and tenants deleted or suspended since the backup work again: repeat those changes")
