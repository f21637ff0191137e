"""BERT, RoBERTa and XLM-RoBERTa: bidirectional encoders with learned positions, and a norm after each addition."""

import json
import re
from typing import Any, ClassVar, Final, cast

import msgspec
import torch

from fairlane.engine.backends.encoder import EmbeddingTables, EncoderBackend, EncoderBatch, LayerNormParams
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import ColumnParallelLinear, whole_linear
from fairlane.engine.models.hf_config import Count, HFConfig, Positive
from fairlane.errors import StartupError

# Pretraining's heads, saved buffers, and the classifier, which the pooler reads for a reranker.
_UNUSED: Final = re.compile(r"^(cls|lm_head|classifier)\.|(^|\.)pooler\.|\.(position|token_type)_ids$")


class BertConfig(HFConfig, frozen=True):
    only_values: ClassVar[dict[str, tuple[object, ...]]] = {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
        "quantization_config": (),
    }

    max_position_embeddings: Positive = 512
    type_vocab_size: Positive = 2
    layer_norm_eps: float = 1e-12
    pad_token_id: Count | None = 1

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "BertConfig":
        for key, values in cls.only_values.items():
            if raw.get(key) not in (None, *values):
                supported = " or ".join(map(json.dumps, values or [None]))
                raise StartupError(f"{key} {json.dumps(raw[key])[:80]} is not supported; only {supported} is")
        hf = msgspec.convert(raw, cls)
        if hf.hidden_size % hf.num_attention_heads:
            raise StartupError(f"num_attention_heads {hf.num_attention_heads} must divide hidden_size {hf.hidden_size}")
        return hf

    @property
    def is_roberta(self) -> bool:
        return self.model_type != "bert"

    @property
    def first_position(self) -> int:
        """RoBERTa counts from after its padding token's id."""
        return (self.pad_token_id or 0) + 1 if self.is_roberta else 0

    @property
    def context_tokens(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def layer_parameters(self) -> int:
        return self.num_hidden_layers * self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)

    @property
    def table_parameters(self) -> int:
        return (self.vocab_size + self.max_position_embeddings + self.type_vocab_size) * self.hidden_size

    @property
    def attention_tokens(self) -> float:
        """The length at which an input's attention takes as many FLOPs as its GEMMs."""
        return self.layer_parameters / (self.num_hidden_layers * 2 * self.hidden_size)

    def is_unused(self, tensor_name: str) -> bool:
        return bool(_UNUSED.search(tensor_name))


class BertLayer:
    def __init__(self, ctx: LayerContext, hf: BertConfig) -> None:
        hidden, inner = hf.hidden_size, hf.intermediate_size
        sizes = dict.fromkeys(("query", "key", "value"), hidden)
        self.qkv = ColumnParallelLinear(ctx.at("attention.self"), "qkv", hidden, sizes, bias=True)
        self.attention_output = whole_linear(ctx.at("attention.output.dense"), hidden, hidden, bias=True)
        self.attention_norm = _layer_norm(ctx.at("attention.output.LayerNorm"), hf)
        self.up = whole_linear(ctx.at("intermediate.dense"), hidden, inner, bias=True)
        self.down = whole_linear(ctx.at("output.dense"), inner, hidden, bias=True)
        self.output_norm = _layer_norm(ctx.at("output.LayerNorm"), hf)
        self._heads = hf.num_attention_heads
        self._backend = cast(EncoderBackend[Any, Any], ctx.backend)

    def __call__(self, batch: EncoderBatch, x: Activations, *, outputs_only: bool) -> Activations:
        backend = self._backend
        attended = backend.attend_bidirectional(batch, self.qkv(batch, x), self._heads)
        if outputs_only:
            attended = backend.select_outputs(batch, attended)
            x = backend.select_outputs(batch, x)
        x = backend.layer_norm(self.attention_output(batch, attended), x, self.attention_norm)
        return backend.layer_norm(self.down(batch, backend.gelu(self.up(batch, x))), x, self.output_norm)


class BertModel:
    def __init__(self, ctx: LayerContext, hf: BertConfig) -> None:
        """`ctx` has an `EncoderBackend`."""
        self.hf = hf
        self.backend = cast(EncoderBackend[Any, Any], ctx.backend)
        self._ctx = ctx
        ctx = base_context(ctx, hf)

        def table(name: str, entries: int) -> torch.Tensor:
            stored = ctx.tensor(f"embeddings.{name}_embeddings.weight", entries, hf.hidden_size)
            return ctx.backend.to_device(stored.to(ctx.formats.unquantized.dtype, copy=True))

        self.tables = EmbeddingTables(
            table("word", hf.vocab_size),
            table("position", hf.max_position_embeddings),
            table("token_type", hf.type_vocab_size),
        )
        self.norm = _layer_norm(ctx.at("embeddings.LayerNorm"), hf)
        self.layers = [BertLayer(ctx.at(f"encoder.layer.{index}"), hf) for index in range(hf.num_hidden_layers)]

    def forward(self, batch: EncoderBatch) -> Activations:
        """The hidden states of the batch's outputs."""
        x = self.backend.layer_norm(self.backend.embed_sum(batch, self.tables), None, self.norm)
        for layer in self.layers:
            x = layer(batch, x, outputs_only=layer is self.layers[-1])
        return x

    @property
    def weight_bytes(self) -> int:
        return self.tables.nbytes + sum(matrix.nbytes for matrix in self._ctx.matrices.values())


def base_context(ctx: LayerContext, hf: BertConfig) -> LayerContext:
    """A checkpoint with a head nests the encoder under its family's name."""
    nested = ctx.at("roberta" if hf.is_roberta else "bert")
    return nested if nested.has("embeddings.word_embeddings.weight") else ctx


def classifier_layers(ctx: LayerContext, hf: BertConfig) -> tuple[LayerContext, LayerContext]:
    """ForSequenceClassification's two linear layers. They take the first token, and have a tanh between them."""
    if hf.is_roberta:
        return ctx.at("classifier.dense"), ctx.at("classifier.out_proj")
    return base_context(ctx, hf).at("pooler.dense"), ctx.at("classifier")


def _layer_norm(ctx: LayerContext, hf: BertConfig) -> LayerNormParams:
    weight, bias = (
        ("gamma", "beta") if ctx.has("gamma") else ("weight", "bias")
    )  # TensorFlow's names, in the first BERTs
    return LayerNormParams(ctx.vector(weight, hf.hidden_size), ctx.vector(bias, hf.hidden_size), hf.layer_norm_eps)
