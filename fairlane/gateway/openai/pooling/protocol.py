"""The bodies of embeddings and rerank requests. A field is honoured or refused: none is dropped."""

from typing import Annotated, Final, Literal

from msgspec import Meta

from fairlane.gateway.inference.call import DeadlineMs
from fairlane.gateway.openai.protocol import RequestedTier
from fairlane.gateway.pipeline.request import Count, TokenBudget
from fairlane.gateway.validation import Lenient, Strict

EMBEDDINGS_PATH: Final = "/v1/embeddings"
RERANK_PATH: Final = "/v1/rerank"

MAX_INPUTS: Final = 2048

Text = Annotated[str, Meta(min_length=1)]
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenIds = Annotated[list[TokenId], Meta(min_length=1)]


class PoolingFields(Strict, kw_only=True):
    model: str
    user: str = ""
    service_tier: RequestedTier = "auto"
    deadline_ms: DeadlineMs | None = None


class EmbeddingsBody(PoolingFields, kw_only=True):
    input: Annotated[Text | Annotated[list[Text | TokenId | TokenIds], Meta(min_length=1)], Meta(examples=["Hello"])]
    dimensions: Annotated[Count, Meta(description="an integer of 1 or more")] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: Text | None = None


class TextDocument(Lenient):
    text: str


class RerankBody(PoolingFields, kw_only=True):
    query: Text
    documents: Annotated[list[str | TextDocument], Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[TokenBudget, Meta(description="an integer of 1 or more, or 0 for all")] = 0
    return_documents: bool = False
