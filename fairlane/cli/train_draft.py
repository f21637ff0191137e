"""`fairlane train-draft`."""

import shlex
from pathlib import Path

import click

from fairlane.cli import values
from fairlane.cli.options import with_settings
from fairlane.config import Settings
from fairlane.engine.machine import require_room_to_start
from fairlane.errors import StartupError

_USEFUL_AGREEMENT = 0.3
_SETTINGS = (
    *("revision", "chat_template", "device", "backend", "dtype", "threads", "quantization"),
    *("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory", "gpu_memory_utilization"),
)


@click.command("train-draft")
@click.argument("model")
@click.option(
    "-o",
    "--output",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="Folder for the head, and for the text that it is trained on. It must be new, empty, or an earlier run's.",
)
@click.option(
    "--tokens",
    type=values.whole("N", 1000, 10**15),
    default=500_000,
    help="Tokens of text for the model to write, at least 1,000. More give a better head, and take more time and "
    "disk. Default: 500,000.",
)
@click.option("--epochs", type=values.whole("N", 1, 1000), default=3, help="Passes over that text. Default: 3.")
@with_settings(*_SETTINGS)
def train_draft(settings: Settings, output: Path, tokens: int, epochs: int) -> None:
    """Train a draft head that speeds up MODEL, on text that MODEL writes for the purpose.

    It reads no tenant's traffic. After an interruption, the same command resumes.
    """
    require_room_to_start()
    from fairlane.training import run  # torch takes seconds to import, and a mistake should not wait for it

    try:
        outcome = run.train_draft(settings, output, tokens, epochs)
    except OSError as error:
        raise StartupError(f"cannot use {error.filename or output}: {error.strerror}") from error
    first, second = outcome.agreement
    revision = ["--revision", settings.revision] if settings.revision else []
    advice = "Serve with it" if first >= _USEFUL_AGREEMENT else "That is too seldom to gain, so add --tokens. To try it"
    click.echo(
        f"Trained on {outcome.tokens:,} tokens. On text that was held out, the head's first guess is the model's "
        f"likeliest token {first:.0%} of the time, and its second {second:.0%}. {advice}:\n"
        f"  {shlex.join(['fairlane', 'serve', settings.model, *revision, '--draft-model', str(output)])}\n"
        f"{output / run.WORK_FOLDER} is needed only to train again with more --tokens or --epochs."
    )
