"""`python -m loadtest.routing`."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import uvloop

from fairlane.bench.workloads import Workload
from loadtest.routing import conversations, shares
from loadtest.routing.fleet import open_fleet

_SHIPPED = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(0, 1e6, min_open=True)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
def main() -> None:
    """Start Redis, three replicas and HAProxy on this machine, and measure them.

    COMMAND starts one Fairlane server, with {port} where its port goes.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops what was started here


@main.command("conversations")
@click.argument("command")
@click.option(
    "--config",
    "configurations",
    type=_FILE,
    multiple=True,
    default=[_SHIPPED],
    show_default="deploy/haproxy.cfg",
    help="An HAProxy configuration; repeat the flag for several.",
)
@click.option("--conversations", type=_COUNT, default=72, help="Conversations on each target.")
@click.option("--clients", type=_COUNT, default=18, help="Conversations that go on at once.")
@click.option("--turns", type=_COUNT, default=5, help="Requests in a conversation.")
@click.option("--system-tokens", type=click.IntRange(min=0), default=256, help="Tokens of the shared system prompt.")
@click.option("--input-tokens", type=_COUNT, default=48, help="Tokens of each user message.")
@click.option("--output-tokens", type=click.IntRange(min=16), default=16, help="Most tokens of each reply.")
@click.option("--think-seconds", type=click.FloatRange(0, 1e6), default=1.0, help="Mean pause before each turn.")
@click.option("--seed", default="0", help="Seed for the prompts.")
def measure_conversations(command: str, configurations: Sequence[Path], seed: str, **sizes: Any) -> None:
    """Compare one tenant's prefix cache hits behind HAProxy with those on one server."""
    traffic = conversations.Traffic(**sizes)

    async def run() -> dict[str, list[conversations.Counts]]:
        async with open_fleet(command) as fleet:
            results = {"One server": (await conversations.run(fleet, fleet.replicas[0], traffic, seed))[:1]}
            for number, configuration in enumerate(configurations):
                async with fleet.behind_haproxy(configuration) as front:
                    results[configuration.name] = await conversations.run(fleet, front, traffic, f"{seed} {number}")
            return results

    click.echo(conversations.render(uvloop.run(run())))


@main.command("shares")
@click.argument("command")
@click.option("--config", type=_FILE, default=_SHIPPED, show_default="deploy/haproxy.cfg", help="For HAProxy.")
@click.option("--weights", type=_POSITIVE, nargs=2, default=(1.0, 1.0), help="The two tenants' weights.")
@click.option(
    "--clients",
    type=_COUNT,
    default=16,
    help="A tenant's open requests for each replica that it reaches. To be backlogged it needs over --max-num-seqs.",
)
@click.option("--input-tokens", type=_COUNT, default=16, help="Prompt length in tokens.")
@click.option("--output-tokens", type=_COUNT, default=16, help="Reply length in tokens.")
@click.option("--warm-up", type=_POSITIVE, default=20.0, help="Seconds of load that are not counted.")
@click.option("--seconds", type=_POSITIVE, default=60.0, help="Seconds of load that are counted.")
def measure_shares(
    command: str, config: Path, weights: tuple[float, float], clients: int, warm_up: float, seconds: float, **sizes: int
) -> None:
    """Measure two backlogged tenants' shares, when one reaches every replica and the other two of the three."""
    load = Workload("shares", clients, 1, sizes["input_tokens"], sizes["output_tokens"])

    async def run() -> list[float]:
        async with open_fleet(command) as fleet:
            return await shares.run(fleet, config, load, weights, warm_up, seconds)

    click.echo(shares.render(uvloop.run(run()), weights, seconds))


if __name__ == "__main__":
    main(prog_name="python -m loadtest.routing")
