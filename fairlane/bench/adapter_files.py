"""Random LoRA adapters as PEFT saves them, on all seven projections of a Llama-shaped model."""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save

_SIZE = 0.01  # of a factor's numbers: enough to change replies, and too little to overflow


class AdapterFiles:
    def __init__(self, model: str, rank: int) -> None:
        """`model` is a folder or a hub name."""
        try:
            shapes = _projections(_read_config(model))
        except (LookupError, TypeError) as error:
            raise click.ClickException(f"the config.json of {model} is not that of a Llama-shaped model") from error
        rng = np.random.default_rng(0)
        self._tensors = {
            f"base_model.model.{module}.{factor}.weight": rng.normal(0, _SIZE, shape).astype(np.float16)
            for module, (outputs, inputs) in shapes.items()
            for factor, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank)))
        }
        modules = sorted({module.rpartition(".")[2] for module in shapes})
        self.config = json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules})

    def weights(self, number: int) -> bytes:
        """Every tensor differs from one number to the next. Rotating them is quicker than drawing new ones."""
        return save({name: np.roll(tensor, number) for name, tensor in self._tensors.items()})


def _read_config(model: str) -> Any:
    try:
        path = Path(model, "config.json") if Path(model).is_dir() else Path(hf_hub_download(model, "config.json"))
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot read the config.json of {model}; give its folder with --shapes") from error


def _projections(config: Any) -> dict[str, tuple[int, int]]:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {
        f"model.layers.{layer}.{block}.{name}_proj": shape
        for layer in range(config["num_hidden_layers"])
        for block, shapes in (("self_attn", attention), ("mlp", mlp))
        for name, shape in shapes.items()
    }
