"""Times prompt logprobs on a long prompt, and checks the last one against the logprob of the same token, generated."""

import random
import time
from collections.abc import Mapping
from typing import Any

import aiohttp
import click

from fairlane.bench.targets import Target

_TOLERANCE = 0.25  # the two come from steps of different shapes, which round differently


async def check_scoring(
    session: aiohttp.ClientSession, target: Target, model: str, config: Mapping[str, Any]
) -> list[str]:
    """Prints its figures, and returns the faults."""

    async def logprobs(**fields: Any) -> list[float]:
        body = {"model": model, "logprobs": 1, "ignore_eos": True} | fields
        async with session.post(f"{target.url}/completions", json=body, headers=target.headers) as reply:
            reply.raise_for_status()
            found: list[float] = (await reply.json())["choices"][0]["logprobs"]["token_logprobs"]
            return found

    tokens = random.Random(0).choices(range(ord("A"), ord("Z")), k=config["max_position_embeddings"] // 2)
    try:
        began_s = time.monotonic()
        scored = await logprobs(prompt=tokens, echo=True, max_tokens=0)
        rate = len(tokens) / (time.monotonic() - began_s)
        (generated,) = await logprobs(prompt=tokens[:-1], max_tokens=1, temperature=0, logit_bias={tokens[-1]: 100})
    except aiohttp.ClientError as error:
        return [f"scoring: a request failed with {error}"]
    difference = abs(scored[-1] - generated)
    click.echo(f"scoring: {rate:.0f} prompt logprobs/s over {len(scored)} tokens; the last is off by {difference:.4f}")
    return [] if difference <= _TOLERANCE else ["scoring: a token's prompt logprob is not its generated one"]
