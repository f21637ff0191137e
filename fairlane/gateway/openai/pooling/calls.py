"""Embeddings and rerank requests, as the inference endpoint and a batch's lines see them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, cast

import msgspec
import numpy as np

from fairlane.gateway.errors import invalid
from fairlane.gateway.inference.call import CallParser, Delivery, Document, Reply
from fairlane.gateway.inference.json_parts import encode_in_parts
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.openai.adapter.requests import requested_tier
from fairlane.gateway.openai.pooling.protocol import (
    EMBEDDINGS_PATH,
    MAX_INPUTS,
    RERANK_PATH,
    EmbeddingsBody,
    PoolingFields,
    RerankBody,
)
from fairlane.gateway.pipeline.events import Finished, Output, Started
from fairlane.gateway.pipeline.pooling_request import EmbedRequest, Pooled, PoolRequest, RerankRequest
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.gateway.validation import convert, without_nulls

_Writer = Callable[[Sequence[memoryview]], Document]  # from the results, a reply's own fields


class _Embedding(msgspec.Struct, kw_only=True):
    """Not a dict, so that it is encoded in one call."""

    object: str = "embedding"
    index: int
    embedding: list[float] | memoryview  # bytes are written in base64


@dataclass(frozen=True)
class EmbeddingsCall:
    request: EmbedRequest
    delivery: Delivery
    is_base64: bool

    async def open(self, context: RequestContext) -> tuple[PoolRequest, Reply]:
        def write(results: Sequence[memoryview]) -> Document:
            data = (
                _Embedding(index=index, embedding=result if self.is_base64 else np.frombuffer(result, "<f4").tolist())
                for index, result in enumerate(results)
            )
            return {"object": "list", "data": data}

        return self.request, _PooledReply(write)


@dataclass(frozen=True)
class RerankCall:
    request: RerankRequest
    delivery: Delivery
    top_n: int | None
    returns_documents: bool

    async def open(self, context: RequestContext) -> tuple[PoolRequest, Reply]:
        response_id = context.stats.response_id = f"rerank-{context.stats.request_id}"

        def write(results: Sequence[memoryview]) -> Document:
            scores = np.frombuffer(b"".join(results), "<f4")
            best = np.argsort(-scores, kind="stable")[: self.top_n].tolist()
            return {"id": response_id, "results": (self._result(index, float(scores[index])) for index in best)}

        return self.request, _PooledReply(write)

    def _result(self, index: int, score: float) -> Document:
        document = {"document": {"text": self.request.inputs[index]}} if self.returns_documents else {}
        return {"index": index, "relevance_score": score, **document}


class _PooledReply(Reply):
    """Results stay as bytes, and are encoded a part at a time as the client reads."""

    def __init__(self, write: _Writer) -> None:
        self._write = write
        self._model = ""

    def begin(self, started: Started) -> dict[str, str]:
        self._model = started.model
        return super().begin(started)

    def add(self, output: Output) -> bytes:
        return b""

    async def end(self, finished: Finished) -> Iterator[bytes]:
        assert isinstance(finished, Pooled)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), finished.usage.prompt_tokens)
        return encode_in_parts(self._write(finished.results) | {"model": self._model, "usage": usage})


def parse_embeddings(data: bytes) -> EmbeddingsCall:
    body = convert(without_nulls(decode_object(data)), EmbeddingsBody)
    given: Any = body.input
    if isinstance(given, list) and len(set(map(type, given))) > 1:
        message = "input must be a string, an array of strings, an array of token ids, or an array of such arrays."
        raise invalid("input", message)
    is_array = isinstance(given, list) and not isinstance(given[0], int)
    inputs = cast(list[str | list[int]], given if is_array else [given])
    if len(inputs) > MAX_INPUTS:
        raise invalid("input", f"input has {len(inputs):,} items, and the limit is {MAX_INPUTS:,}. Send fewer at once.")
    if body.prompt_name and not isinstance(inputs[0], str):
        raise invalid("prompt_name", "prompt_name is for text. Token ids are embedded as they are.")
    request = EmbedRequest(
        model=body.model, inputs=inputs, is_array=is_array, dimensions=body.dimensions, prompt_name=body.prompt_name
    )
    return EmbeddingsCall(request, _delivery(body), body.encoding_format == "base64")


def parse_rerank(data: bytes) -> RerankCall:
    body = convert(without_nulls(decode_object(data)), RerankBody)
    documents = [each if isinstance(each, str) else each.text for each in body.documents]
    request = RerankRequest(model=body.model, query=body.query, inputs=documents)
    return RerankCall(request, _delivery(body), body.top_n or None, body.return_documents)


def _delivery(body: PoolingFields) -> Delivery:
    return Delivery(tier=requested_tier(body.service_tier), deadline_ms=body.deadline_ms, user=body.user)


POOLING_PARSERS: Final[dict[str, CallParser]] = {EMBEDDINGS_PATH: parse_embeddings, RERANK_PATH: parse_rerank}
