"""The real page pool's hit rate on a trace, under each eviction policy."""

from pathlib import Path

import click

from fairlane.bench.traces import BLOCK_TOKENS, read_trace
from fairlane.engine.kv_cache.eviction import Retention, lru, recompute_cost
from fairlane.engine.kv_cache.pool import PageOwner, PagePool

_ATTENTION_TOKENS = 26_624  # an 8B Llama's


def _read_prompts(trace: Path) -> list[list[bytes]]:
    """The hashes of each prompt's whole blocks."""
    requests = read_trace(trace)
    prompts = [[b"%d" % block for block in each.blocks[: each.input_tokens // BLOCK_TOKENS]] for each in requests]
    if not any(prompts):
        raise click.ClickException(f"{trace} has no prompt of {BLOCK_TOKENS} tokens with hash_ids")
    return prompts


def _work(blocks: int) -> float:
    return blocks * (1 + blocks * BLOCK_TOKENS / 2 / _ATTENTION_TOKENS)


def replay(prompts: list[list[bytes]], pool_blocks: int, retention: Retention) -> tuple[float, float]:
    """The shares of the prompts' tokens, and of their arithmetic, that the cache saves."""
    pool = PagePool(pool_blocks, BLOCK_TOKENS, retention)
    owner = PageOwner()
    hits = []
    sizes = []
    for prompt in prompts:
        found = pool.find_prefix(block_hashes := prompt[:pool_blocks])
        pages = pool.allocate(owner, found, len(block_hashes) - len(found)) or []
        for page, block_hash in zip(pages, block_hashes, strict=True):
            pool.cache(page, block_hash)
        pool.free(pages, len(found) * BLOCK_TOKENS)
        hits.append(len(found))
        sizes.append(len(prompt))
    return sum(hits) / sum(sizes), sum(map(_work, hits)) / sum(map(_work, sizes))


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--million-tokens",
    "sizes",
    type=click.FloatRange(min=0.001),
    multiple=True,
    default=[0.5, 1, 2, 4, 8, 16],
    help="A KV cache size to try, in millions of tokens; repeat the flag for several.",
)
def eviction(trace: Path, sizes: list[float]) -> None:
    """Measure each eviction policy's prefix cache hit rate.

    TRACE is a Mooncake trace. Its requests run sequentially, as one tenant, on KV caches of several sizes.
    """
    prompts = _read_prompts(trace)
    weighed = recompute_cost(_ATTENTION_TOKENS)
    policies: dict[str, Retention] = {
        "LRU": lru,
        "cost alone": lambda tokens, _: weighed(tokens, tokens),
        "cost and reuse (in use)": weighed,
    }
    for name, retention in policies.items():
        results = [replay(prompts, int(size * 1e6) // BLOCK_TOKENS, retention) for size in sizes]
        shown = (f"{size:g}M {tokens:.1%} ({work:.1%})" for size, (tokens, work) in zip(sizes, results, strict=True))
        click.echo(f"{name}, hits (and work saved): {', '.join(shown)}")
