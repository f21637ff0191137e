"""Finds the models that a soak can use, and says what the server gives it no way to cover."""

from functools import partial
from typing import Any

import aiohttp
import click

from fairlane.bench.adapter_files import AdapterFiles
from fairlane.bench.soak.caller import Models

_ADAPTERS = ("tuned-1", "tuned-2", "tuned-3")
_RANK = 4


def choose_models(listed: list[dict[str, Any]], alias: str, shapes: str | None) -> tuple[Models, list[str]]:
    """`listed` is from /v1/models. `shapes` is the folder or hub name of the first model that generates."""
    first = {model["task"]: model for model in reversed(listed)}
    if "generate" not in first:
        raise click.ClickException("the soak needs a server with a model that generates text")
    text = first["generate"]["id"]
    embed, rerank = (first[task]["id"] if task in first else None for task in ("embed", "rerank"))
    left_out = [
        f"{route}: the server has no such model; add one with --extra-models"
        for route, model in (("embeddings", embed), ("rerank", rerank))
        if not model
    ]
    files = None
    if not first["generate"]["takes_adapters"]:
        left_out.append(f"adapters: {text} takes none")
    else:
        try:
            files = AdapterFiles(shapes or text, _RANK)
        except click.ClickException as error:
            if shapes:
                raise
            left_out.append(f"adapters: {error.message}")
    return Models(text, alias, embed, rerank, _ADAPTERS if files else (), partial(_form, files, text)), left_out


def _form(files: AdapterFiles | None, model: str, name: str, number: int) -> aiohttp.FormData:
    assert files
    form = aiohttp.FormData({"name": name, "model": model})
    form.add_field("config", files.config, filename="adapter_config.json")
    form.add_field("weights", files.weights(number), filename="adapter_model.safetensors")
    return form
