"""An EAGLE-3 head for a model with random weights, and requests whose replies it often guesses."""

import asyncio
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
import click
import torch
from safetensors.torch import save_file

from fairlane.bench.targets import Target

_DRAFT_VOCABULARY = 32000
_GUESSED = '!"#'  # the vocabulary's first tokens
_PROMPT = list(range(40, 70))
_REPLY_TOKENS = 96
_STREAMS = 1, 4
_TOLERANCE = 0.25  # the two come from steps of different shapes, which round differently


def write_head(folder: Path, config: Mapping[str, Any]) -> None:
    """Of a real head's size. Its LM head is 0, so all tokens tie, and it guesses the first ones."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    kv_width = config["num_key_value_heads"] * hidden // config["num_attention_heads"]
    vocab_size = min(_DRAFT_VOCABULARY, config["vocab_size"])
    layer = {f"self_attn.{name}_proj": (hidden if name == "q" else kv_width, 2 * hidden) for name in "qkv"}
    layer |= {"self_attn.o_proj": (hidden, hidden), "mlp.down_proj": (hidden, width)}
    layer |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden)}
    shapes = {"fc": (hidden, 3 * hidden)} | {f"midlayer.{name}": shape for name, shape in layer.items()}
    norms = ["norm", *(f"midlayer.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"))]
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) / shape[1] ** 0.5 for name, shape in shapes.items()}
    tensors |= {name: torch.ones(hidden) for name in norms} | {"lm_head": torch.zeros(vocab_size, hidden)}
    stored = {f"{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}
    folder.mkdir()
    save_file(stored | {"d2t": torch.zeros(vocab_size, dtype=torch.int64)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1, "draft_vocab_size": vocab_size}))


async def check_head(session: aiohttp.ClientSession, target: Target, model: str) -> list[str]:
    """Times replies of only the guessed tokens, and scores each again as a prompt, which takes no drafts.

    It prints its figures, and returns the faults.
    """

    async def complete(**fields: Any) -> tuple[str, list[float]]:
        body = {"model": model, "logprobs": 1, "ignore_eos": True} | fields
        async with session.post(f"{target.url}/completions", json=body, headers=target.headers) as reply:
            reply.raise_for_status()
            (choice,) = (await reply.json())["choices"]
            return choice["text"], choice["logprobs"]["token_logprobs"]

    sampling = {"max_tokens": _REPLY_TOKENS, "temperature": 2, "logit_bias": dict.fromkeys(range(len(_GUESSED)), 100)}
    rates, errors = [], []
    try:
        for streams in _STREAMS:
            began_s = time.monotonic()
            replies = await asyncio.gather(*(complete(prompt=_PROMPT, seed=n, **sampling) for n in range(streams)))
            rates.append(f"{streams * _REPLY_TOKENS / (time.monotonic() - began_s):.0f} tokens/s in {streams}")
            for text, generated in replies:
                _, scored = await complete(prompt=[*_PROMPT, *map(_GUESSED.index, text)], echo=True, max_tokens=0)
                errors += [abs(a - b) for a, b in zip(generated, scored[len(_PROMPT) :], strict=True)]
    except aiohttp.ClientError as error:
        return [f"head: a request failed with {error}"]
    click.echo(f"head: {' and '.join(rates)} streams; a logprob is off by {max(errors):.4f} at most")
    is_right = all(error <= _TOLERANCE for error in errors)
    return [] if is_right else ["head: a reply's logprobs are not those of the same text as a prompt"]
