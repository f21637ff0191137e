"""`fairlane compare`."""

import json
import shutil
import signal
import sys
from pathlib import Path

import click
import msgspec

from fairlane.cli.batch_file import count_valid_lines, first_model
from fairlane.config import Settings, load_settings
from fairlane.engine.machine import require_room_to_start
from fairlane.errors import StartupError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", metavar="FILE", type=_FILE)
@click.option("--base", metavar="A.toml", type=_FILE, required=True, help="Settings file of the configuration in use.")
@click.option("--candidate", metavar="B.toml", type=_FILE, required=True, help="Settings file of the one to try.")
@click.option(
    "--min-agreement",
    metavar="SHARE",
    type=float,
    help="Exit with 1 if the top-1 agreement is below this share, from 0 to 1, such as 0.95. Default: no threshold.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every changed answer, instead of tables.")
def compare(source: Path, base: Path, candidate: Path, min_agreement: float | None, as_json: bool) -> None:
    """Run a FILE of requests, in OpenAI's batch format, with two configurations, and report what changes.

    A settings file that names no model takes the first request's. FAIRLANE_ variables are ignored, as they would
    override both files.
    """
    if min_agreement is not None and not 0 <= min_agreement <= 1:
        raise click.BadParameter("give a share from 0 to 1, such as 0.95 for 95%", param_hint="--min-agreement")
    defaults = {"model": model} if (model := first_model(source)) else {}
    first, second = (load_settings({}, {}, file, defaults) for file in (base, candidate))
    for file, settings in ((base, first), (candidate, second)):
        if settings.kv_compression != "off":
            raise StartupError(f"{file}: kv_compression cannot be compared, as answers are scored with a full KV cache")
    lines = count_valid_lines(source, max(first.max_body_size, second.max_body_size))
    shares_tokenizer = _vocabulary(base, first) == _vocabulary(candidate, second)
    if min_agreement is not None and not shares_tokenizer:
        raise StartupError("--min-agreement needs two models with the same tokenizer; without it, answers are compared")
    require_room_to_start()
    from fairlane.compare import processes, report, tables  # numpy takes long to import, for any other command

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary folder is removed
    runs = processes.run_both(first, second, source, lines, shares_tokenizer=shares_tokenizer)
    found = report.build_report(*runs, shares_tokenizer=shares_tokenizer)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(found), indent=2))
    else:
        click.echo(tables.render(found, shutil.get_terminal_size((120, 24)).columns))
    if min_agreement is not None and (agreement := found.top1_agreement or 0) < min_agreement:
        click.echo(f"The top-1 agreement, {agreement:.4f}, is below --min-agreement {min_agreement:g}", err=True)
        sys.exit(1)


def _vocabulary(file: Path, settings: Settings) -> object:
    """This also finds a mistake in the candidate's name before the base has run."""
    from fairlane.model_folder import find_model, read_vocabulary

    try:
        return read_vocabulary(find_model(settings.model, settings.revision, weights=False))
    except StartupError as error:
        raise StartupError(f"{file}: {error}") from error
