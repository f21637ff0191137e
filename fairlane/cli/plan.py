"""`fairlane plan`: the memory that a model needs, and the KV capacity that is left."""

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from fairlane.cli.options import with_settings
from fairlane.config import Settings, parse_size
from fairlane.engine.machine import DoesNotFit, format_size
from fairlane.pooling_config import PoolingConfig, read_pooling_config

if TYPE_CHECKING:
    from fairlane.engine.startup.pooling_plan import PoolingPlan

_SETTINGS = (
    *("revision", "device", "dtype", "quantization", "max_model_len", "max_num_seqs", "block_size"),
    *(
        "speculative",
        "draft_model",
        "extra_models",
        "kv_cache_memory",
        "state_snapshot_memory",
        "kv_cache_dtype",
        "kv_compression",
        "kv_compression_tokens",
        "kv_host_memory",
        "kv_disk_space",
        "gpu_memory_utilization",
        "tensor_parallel_size",
        "pipeline_parallel_size",
    ),
)
_POOLING_SIZES = ("weight_bytes", "activation_bytes", "kv_bytes", "context_tokens")
_POSITIVE = click.FloatRange(0, 1e12, min_open=True)


@click.command()
@click.argument("model", required=False)
@click.option(
    "--memory",
    metavar="SIZE",
    help="Total memory of the device to size, such as 80GB. Default: this machine, as `serve` would size it.",
)
@click.option(
    "--price-per-hour",
    type=_POSITIVE,
    help="The machine's price for an hour, in any currency. Needs --tokens-per-second.",
)
@click.option("--tokens-per-second", type=_POSITIVE, help="The machine's average throughput. Needs --price-per-hour.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@with_settings(*_SETTINGS)
def plan(
    settings: Settings,
    memory: str | None,
    price_per_hour: float | None,
    tokens_per_second: float | None,
    as_json: bool,
) -> None:
    """Size a machine for MODEL, from its configuration alone. --max-model-len is the context of each sequence."""
    cost = price_per_hour / 3600 / tokens_per_second * 1e6 if price_per_hour and tokens_per_second else None
    if (price_per_hour or tokens_per_second) and (cost is None or not math.isfinite(cost)):
        raise click.UsageError("give both --price-per-hour and --tokens-per-second, each as a number above 0")
    memory_bytes = None if memory is None else parse_size(memory, "--memory")
    if memory_bytes is not None and memory_bytes < 1 << 20:
        raise click.BadParameter(f"that is {memory_bytes} bytes; give a unit, as in 24GiB", param_hint="--memory")
    # Imported late: torch takes seconds to import, and a usage error should not wait for it.
    from fairlane.cli.plan_pooling import size_pooling
    from fairlane.engine.startup.further_models import promised_bytes
    from fairlane.engine.startup.memory_plan import plan_memory
    from fairlane.model_folder import find_pooling_config

    folder = find_pooling_config(settings.model, settings.revision)
    if pooling := read_pooling_config(folder):
        _print_pooling(pooling, size_pooling(settings, folder, pooling, memory_bytes), cost, as_json=as_json)
        return
    try:
        sizing = plan_memory(settings, memory_bytes, sum(promised_bytes(settings).values()))
    except DoesNotFit as error:
        raise click.ClickException(f"{error}. To size a different machine, pass --memory") from error
    if as_json:
        click.echo(json.dumps({"model": settings.model, **asdict(sizing), "cost_per_million_tokens": cost}, indent=2))
        return
    ranks_note = f"; sizes are for the largest of {settings.ranks} ranks" if settings.ranks > 1 else ""
    states = f"for {sizing.max_num_seqs} running sequences and {sizing.state_snapshots} snapshots"
    rows = {
        "Model": f"{settings.model}, on {sizing.device}{ranks_note}",
        "Weights": f"{format_size(sizing.weight_bytes)} in {sizing.dtype}",
        **({"Other models": f"{format_size(sizing.other_models_bytes)}, estimated"} if settings.extra_models else {}),
        "Overhead": f"{format_size(sizing.overhead_bytes)}, estimated",
        "KV cache": f"{format_size(sizing.kv_cache_memory)}: --kv-cache-memory {sizing.kv_cache_memory >> 20}MiB",
        "KV per token": f"{sizing.kv_bytes_per_token:,.0f} bytes in {sizing.kv_cache_dtype}",
        "KV capacity": f"{sizing.kv_capacity_tokens:,} tokens",
        **({"States": f"{format_size(sizing.state_bytes)} each, {states}"} if sizing.state_bytes else {}),
        "Sequences": f"{sizing.concurrent_sequences:,} at once, of {sizing.context_tokens:,} tokens each",
        **({"Cost": f"{cost:.4g} per million tokens"} if cost else {}),
    }
    _print_rows(rows)
    if not sizing.concurrent_sequences:
        click.echo(
            f"The server would cut its context to {sizing.longest_sequence_tokens:,} tokens; give it more memory"
        )
    elif sizing.concurrent_sequences > sizing.max_num_seqs:
        click.echo(f"Only {sizing.max_num_seqs} would run in a step, unless you raise --max-num-seqs")
    elif sizing.state_bytes and sizing.max_num_seqs > 2 * sizing.concurrent_sequences:
        click.echo("If most sequences are that long, a lower --max-num-seqs gives them the unused states' memory")


def _print_pooling(pooling: PoolingConfig, sizing: "PoolingPlan", cost: float | None, *, as_json: bool) -> None:
    settings = sizing.settings
    dtype = settings.quantization or settings.dtype
    if as_json:
        names = {"model": settings.model, "task": pooling.task, "device": settings.device, "dtype": dtype}
        sizes = {name: getattr(sizing, name) for name in _POOLING_SIZES} | {"dimensions": pooling.dimensions}
        click.echo(json.dumps(names | sizes | {"cost_per_million_tokens": cost}, indent=2))
        return
    result = f"an embedding of {pooling.dimensions:,} numbers" if pooling.task == "embed" else "a relevance score"
    rows = {
        "Model": f"{settings.model}, on {settings.device}",
        "Weights": f"{format_size(sizing.weight_bytes)} in {dtype}",
        "Activations": f"{format_size(sizing.activation_bytes)}, estimated",
        "KV": f"{format_size(sizing.kv_bytes)}, for inputs in progress" if sizing.kv_bytes else "none",
        "Inputs": f"up to {sizing.context_tokens:,} tokens long. Each gives {result}",
        **({"Cost": f"{cost:.4g} per million tokens"} if cost else {}),
    }
    _print_rows(rows)


def _print_rows(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        click.echo(f"{name:<12} {value}")
