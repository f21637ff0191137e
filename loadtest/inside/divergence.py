"""A number format's KL divergence on the very tokens for which llama.cpp's `llama-perplexity` gives its own."""

from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from tqdm import tqdm

from fairlane.compare.distributions import forced_logits
from loadtest.inside.engine import engine, model_argument


def _read_texts(path: Path) -> list[list[int]]:
    """The file begins with eight letters, then the tokens of a text, the vocabulary's size and the number of texts."""
    with path.open("rb") as file:
        if file.read(8) != b"_logits_":
            raise click.ClickException(f"{path} was not written by llama-perplexity's --kl-divergence-base")
        length, _, count = np.fromfile(file, np.int32, 3)
        texts: list[list[int]] = np.fromfile(file, np.int32, length * count).reshape(count, length).tolist()
    return texts


@click.command(context_settings={"show_default": True})
@click.argument("logits", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@model_argument
@click.option("--quantization", default="int4", help="Weight format to compare with the 16-bit one.")
@click.option("--cpu-activations", help="As for `fairlane serve`.")
def divergence(logits: Path, model: str, **tried: Any) -> None:
    """KL from 16 bits and top-1 agreement, over the second half of each text in llama-perplexity's LOGITS file."""
    texts, resources = _read_texts(logits), click.get_current_context()
    engines = [resources.with_resource(engine(model, kv_cache_memory="512MiB", **own)) for own in ({}, tried)]
    agreed, divergences = [], []
    for text in tqdm(texts, "Texts", leave=False):
        first = len(text) // 2 + 1
        wide, narrow = (
            torch.cat([*forced_logits(each, text[:first], text[first:])]).log_softmax(1) for each in engines
        )
        agreed += (wide.argmax(1) == narrow.argmax(1)).tolist()
        divergences += (wide.exp() * (wide - narrow)).sum(1).tolist()
    click.echo(
        f"over {len(agreed)} positions: mean KL {np.mean(divergences):.4f}, top-1 agreement {np.mean(agreed):.1%}"
    )
