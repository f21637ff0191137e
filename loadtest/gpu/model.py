"""A model folder for a machine with no network. Without weights, it is for `--load-format dummy`."""

import itertools
import json
import string
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fairlane.bench.words import WORDS

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}

_SPACE = "\u0120"  # as byte-level BPE writes it
_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def write_model(folder: Path, config: Mapping[str, Any]) -> None:
    tokenizer = _tokenizer(config["vocab_size"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps({**config, "eos_token_id": tokenizer.token_to_id(_END)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END, "chat_template": _TEMPLATE}))


def write_weights(folder: Path, config: Mapping[str, Any]) -> None:
    """Random ones. Dummy weights depend on the order of loading, and so differ between pipeline stages and one rank."""
    hidden, width, vocab_size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv_width = config["num_key_value_heads"] * hidden // config["num_attention_heads"]
    layer = {f"self_attn.{name}_proj": (kv_width if name in "kv" else hidden, hidden) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (vocab_size, hidden))
    norms = ["model.norm"]
    for prefix in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        shapes |= {f"{prefix}.{name}": shape for name, shape in layer.items()}
        norms += [f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"]
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) / shape[1] ** 0.5 for name, shape in shapes.items()}
    tensors |= {name: torch.ones(hidden) for name in norms}
    save_file({f"{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")


def _tokenizer(size: int) -> Tokenizer:
    """Byte-level BPE in which each merge adds a letter. The load test's words merge first, so each is one token."""
    vocabulary = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    specials, merges, pieces = [_START, _END], [], _pieces()
    while len(vocabulary) + len(specials) < size:
        if (piece := next(pieces)) not in vocabulary:
            vocabulary[piece] = len(vocabulary)
            merges.append((piece[:-1], piece[-1]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _pieces() -> Iterator[str]:
    """The words, and then every run of letters, shortest first. Each piece comes after its prefixes."""
    for word in WORDS:
        yield from itertools.accumulate(word, initial=_SPACE)
    for length in itertools.count(1):
        for run in map("".join, itertools.product(string.ascii_lowercase, repeat=length)):
            yield run
            yield _SPACE + run
