"""The EAGLE-3 head in plain torch, to be trained. engine/models/heads/eagle.py serves it."""

from collections.abc import Iterator
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairlane.engine.layers.rope import RopeConfig, cos_sin_cache
from fairlane.engine.models.heads.eagle import TAPS_KEY

_EPS: Final = 1e-5
_HEAD_DIM: Final = 64
_MAX_KV_HEADS: Final = 16  # a token's embedding reaches the head only through the values, so those must be wide
_ROPE: Final = RopeConfig(rope_type="default", rope_theta=100_000.0, original_max_position_embeddings=2048)


class EagleNetwork(nn.Module):
    """Its embedding and LM head are the model's own, and stay as they are."""

    embedding: Tensor
    lm_head: Tensor
    token_ids: Tensor
    feature_scales: Tensor

    def __init__(self, embedding: Tensor, lm_head: Tensor, token_ids: Tensor, feature_scales: Tensor) -> None:
        """Features are multiplied by `feature_scales`, as a model's layers differ in size a hundredfold."""
        super().__init__()
        hidden = embedding.shape[1]
        self.heads = max(1, hidden // _HEAD_DIM)
        self.kv_heads = max(count for count in range(1, _MAX_KV_HEADS + 1) if self.heads % count == 0)
        self.register_buffer("embedding", embedding, persistent=False)
        self.register_buffer("lm_head", lm_head[token_ids].float(), persistent=False)
        self.register_buffer("token_ids", token_ids, persistent=False)
        self.register_buffer("feature_scales", feature_scales, persistent=False)
        self.fc = nn.Linear(len(feature_scales), hidden, bias=False)
        self.input_layernorm = nn.RMSNorm(hidden, _EPS)
        self.hidden_norm = nn.RMSNorm(hidden, _EPS)
        self.q_proj = nn.Linear(2 * hidden, self.heads * _HEAD_DIM, bias=False)
        self.k_proj = nn.Linear(2 * hidden, self.kv_heads * _HEAD_DIM, bias=False)
        self.v_proj = nn.Linear(2 * hidden, self.kv_heads * _HEAD_DIM, bias=False)
        self.o_proj = nn.Linear(self.heads * _HEAD_DIM, hidden, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(hidden, _EPS)
        self.gate_proj = nn.Linear(hidden, 3 * hidden, bias=False)
        self.up_proj = nn.Linear(hidden, 3 * hidden, bias=False)
        self.down_proj = nn.Linear(3 * hidden, hidden, bias=False)
        self.norm = nn.RMSNorm(hidden, _EPS)
        self._start_on_own_token()

    @torch.no_grad()
    def _start_on_own_token(self) -> None:
        """With equal queries and keys, a token attends to itself, which would otherwise take long to learn."""
        keys = self.k_proj.weight.mul_(1.5).view(self.kv_heads, _HEAD_DIM, -1)
        self.q_proj.weight.copy_(keys.repeat_interleave(self.heads // self.kv_heads, 0).flatten(0, 1))
        self.norm.weight.fill_(1 / float((self.lm_head - self.lm_head.mean(0)).norm(dim=1).mean()))

    def forward(self, features: Tensor, tokens: Tensor, depths: int) -> Iterator[Tensor]:
        """At depth `d`, place `i` has the normed state that predicts token `i + d + 2`.

        As in serving, it has seen the model's features up to `i`, and the head's own states after that.
        `tokens` is longer than `features` by `depths`.
        """
        length = features.shape[1]
        angles = cos_sin_cache(_ROPE, _HEAD_DIM, length + depths).to(features.device)
        embedded = self.input_layernorm(self.embedding[tokens].float())
        state = self.fc(features * self.feature_scales).float()
        keys: list[Tensor] = []
        values: list[Tensor] = []
        for depth in range(depths):
            joined = torch.cat([embedded[:, depth + 1 : depth + 1 + length], self.hidden_norm(state)], -1)
            own_angles = angles[depth : depth + length]
            keys.append(_rotated(self._by_head(self.k_proj(joined)), own_angles))
            values.append(self._by_head(self.v_proj(joined)))
            attended = _attend(_rotated(self._by_head(self.q_proj(joined)), own_angles), keys, values)
            state = state + self.o_proj(attended.transpose(1, 2).flatten(2))
            normed = self.post_attention_layernorm(state)
            state = state + self.down_proj(functional.silu(self.gate_proj(normed)) * self.up_proj(normed))
            yield self.norm(state)

    def published_config(self, taps: list[int], context_tokens: int) -> dict[str, Any]:
        vocab_size, hidden = self.embedding.shape
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "vocab_size": vocab_size,
            "draft_vocab_size": len(self.token_ids),
            "hidden_size": hidden,
            "intermediate_size": self.up_proj.out_features,
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": _HEAD_DIM,
            "rms_norm_eps": _EPS,
            "rope_theta": _ROPE.rope_theta,
            "max_position_embeddings": context_tokens,
            TAPS_KEY: taps,
        }

    def published_weights(self) -> dict[str, Tensor]:
        """Under the names that EAGLE-3's makers use."""
        weights = {"lm_head.weight": self.lm_head}
        for name, weight in self.state_dict().items():
            part = name.removesuffix(".weight")
            block = "self_attn." if part[1:] == "_proj" else "mlp." if part.endswith("_proj") else ""
            weights[name if part in ("fc", "norm") else f"midlayer.{block}{name}"] = weight
        weights["fc.weight"] = weights["fc.weight"] * self.feature_scales
        token_ids = self.token_ids.cpu()
        return {name: weight.to("cpu", torch.bfloat16) for name, weight in weights.items()} | {
            "d2t": token_ids - torch.arange(len(token_ids)),
            "t2d": torch.zeros(len(self.embedding), dtype=torch.bool).index_fill_(0, token_ids, value=True),
        }

    def _by_head(self, x: Tensor) -> Tensor:
        heads = torch.unflatten(x, 2, (-1, _HEAD_DIM)).transpose(1, 2)
        return heads if heads.shape[1] == self.heads else heads.repeat_interleave(self.heads // heads.shape[1], 1)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, -1), angles.unbind(1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _attend(queries: Tensor, keys: list[Tensor], values: list[Tensor]) -> Tensor:
    """Over the first depth's keys up to each place, and the later depths' at that place alone."""
    length = queries.shape[2]
    is_visible = torch.ones(length, length, dtype=torch.bool, device=queries.device).tril()
    mask = torch.cat([is_visible, *[is_visible.triu()] * (len(keys) - 1)], 1)
    return functional.scaled_dot_product_attention(queries, torch.cat(keys, 2), torch.cat(values, 2), mask)
