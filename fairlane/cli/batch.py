"""`fairlane batch`."""

import sys
from pathlib import Path

import click

from fairlane.cli.batch_file import count_valid_lines, first_model
from fairlane.cli.options import Arguments, with_settings
from fairlane.config import Settings
from fairlane.engine.machine import require_room_to_start

_SETTINGS = (
    *("revision", "generation_config", "chat_template", "tool_call_parser", "reasoning_parser", "cpu_activations"),
    *("served_model_name", "device", "backend", "dtype", "threads", "load_format", "quantization", "max_model_len"),
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "kv_cache_memory", "kv_cache_dtype"),
    *("gpu_memory_utilization", "speculative", "draft_model", "max_body_size", "max_choices", "grammar_timeout"),
    *("kv_compression", "kv_compression_tokens"),
    *("tensor_parallel_size", "pipeline_parallel_size", "logits_processors"),
)
_MAX_FAILURES_SHOWN = 20


def _model_from_file(arguments: Arguments) -> dict[str, str]:
    """The first model that the file names. It is also the name to serve, so that --model can stand in for it."""
    model = first_model(arguments["source"])
    return {"model": model, "served_model_name": model} if model else {}


@click.command()
@click.argument("source", metavar="IN.jsonl", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    metavar="OUT.jsonl",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="File for the results: one line for each request, in the input's order.",
)
@click.option(
    "--overwrite", is_flag=True, help="Replace the output file if it exists, once the new results are complete."
)
@click.option(
    "--model",
    metavar="NAME",
    help="Hub name or folder of a model to run in place of the one that the requests name. "
    "Default: the first request's model.",
)
@with_settings(*_SETTINGS, defaults=_model_from_file)
def batch(settings: Settings, source: Path, output: Path, overwrite: bool) -> None:
    """Run a file of requests in OpenAI's batch format, with no server.

    After an interruption, the same command resumes. The exit status is 1 if any request failed.
    """
    if not output.parent.is_dir():
        raise click.ClickException(f"{output.parent} is not a folder")
    if output.exists() and output.samefile(source):
        raise click.ClickException("the output would overwrite the input; choose another -o")
    if not overwrite and output.is_file() and output.stat().st_size:
        raise click.ClickException(f"{output} exists; choose another -o, or add --overwrite to replace it")
    lines = count_valid_lines(source, settings.max_body_size)
    require_room_to_start()
    from fairlane.cli import offline_batch  # torch takes seconds to import, and a mistake should not wait for it

    failures = offline_batch.run_batch_file(settings, source, output, lines, overwrite=overwrite)
    for number, message in failures[:_MAX_FAILURES_SHOWN]:
        click.echo(f"{source}, line {number}: {message}", err=True)
    click.echo(f"Wrote {output}: {lines - len(failures)} succeeded, {len(failures)} failed", err=True)
    sys.exit(1 if failures else 0)
