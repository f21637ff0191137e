"""What an API's adapter gives the pipeline for embeddings or reranking, and the event that ends such a request."""

from collections.abc import Sequence

from msgspec import Struct

from fairlane.gateway.pipeline.events import Finished


class EmbedRequest(Struct, frozen=True, kw_only=True):
    model: str
    inputs: Sequence[str | Sequence[int]]
    is_array: bool = True  # the caller gave an array of inputs, so an error names an index
    dimensions: int | None = None
    prompt_name: str | None = None

    def param(self, index: int | None = None) -> str:
        return f"input[{index}]" if self.is_array and index is not None else "input"


class RerankRequest(Struct, frozen=True, kw_only=True):
    model: str
    query: str
    inputs: Sequence[str]  # the documents

    def param(self, index: int | None = None) -> str:
        return "documents" if index is None else f"documents[{index}]"


PoolRequest = EmbedRequest | RerankRequest


class Pooled(Finished, frozen=True):
    results: Sequence[memoryview]  # one for each input, as little-endian float32: its embedding, or its score
