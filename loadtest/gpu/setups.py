"""The ways in which the check starts a server, and what /admin/status must show after each has served."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Setup:
    speculation: bool = False
    head: bool = False  # in the model's folder, as `head`
    fp8_kv: bool = False
    split: str | None = None  # "tensor" or "pipeline", over two ranks

    def flags(self, model: Path) -> list[str]:
        """The model is its own draft model, as random weights repeat no text and agree with no other model.

        Dummy weights have a fixed seed, so greedy requests accept most drafts, and sampled ones reject most.
        """
        flags = ["--speculative", "draft", "--draft-model", str(model)] if self.speculation else []
        if self.head:
            flags += ["--speculative", "eagle", "--draft-model", str(model / "head")]
        if self.split:
            flags += [f"--{self.split}-parallel-size", "2"]
        return [*flags, "--kv-cache-dtype", "fp8"] if self.fp8_kv else flags

    def faults(self, status: Mapping[str, Any], config: Mapping[str, Any]) -> Iterator[str]:
        drafted, accepted = _draft_tokens(status)
        if (self.speculation or self.head) and not accepted:
            yield "no draft token was accepted"
        if (self.speculation or self.head) and accepted == drafted:
            yield "no draft token was rejected"
        kv_width = config["num_key_value_heads"] * config["hidden_size"] // config["num_attention_heads"]
        kv_numbers = 2 * config["num_hidden_layers"] * kv_width
        if self.fp8_kv and status["kv_bytes_per_token"] >= 2 * kv_numbers:
            yield "the KV pool is no smaller than a 16-bit one"


SETUPS = {
    "serve": Setup(),
    "serve-speculation": Setup(speculation=True),
    "serve-head": Setup(head=True),
    "serve-fp8-kv": Setup(fp8_kv=True),
}
SPLIT_SETUPS = {f"serve-{split}": Setup(split=split) for split in ("tensor", "pipeline")}
SPLIT_SETUPS["serve-tensor-head"] = Setup(head=True, split="tensor")


def describe(status: Mapping[str, Any]) -> str:
    drafted, accepted = _draft_tokens(status)
    settings = status["settings"]
    return (
        f"status: {status['backend']} backend on {settings['device']}, {settings['kv_cache_dtype']} KV of "
        f"{status['kv_bytes_per_token']:.0f} bytes a token, {accepted} of {drafted} draft tokens accepted"
    )


def _draft_tokens(status: Mapping[str, Any]) -> tuple[int, int]:
    """The numbers of draft tokens that were verified and accepted."""
    speculation = status["load"]["speculation"]
    accepted = sum(length * drafts for length, drafts in enumerate(speculation["accepted_lengths"]))
    return speculation["drafted_tokens"], accepted
