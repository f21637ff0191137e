"""The hosted models that embed or rerank. They check a request and tokenize its inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Final

from fairlane.engine_api import Capacity, PoolingInput
from fairlane.gateway.errors import GatewayError, invalid, one_of, unsupported
from fairlane.gateway.pipeline.catalogue import HostedModel
from fairlane.gateway.pipeline.pooling_request import EmbedRequest, PoolRequest, RerankRequest
from fairlane.gateway.pipeline.preprocess import MIN_COUNTED_TOKENS, too_long_to_count
from fairlane.gateway.pipeline.prompt_limit import PromptLimit
from fairlane.pooling_config import PoolingConfig
from fairlane.tokenize.input_encoder import InputEncoder, InputTooLong

MAX_REQUEST_TOKENS: Final = 1 << 20  # a query counts once for each document, so the body's size is no bound

_JOB_ITEMS: Final = 16 << 10  # characters or token ids, that one job on the tokenizer's threads takes
_ITEMS_PER_INPUT: Final = 64


class PoolingModel(HostedModel):
    def __init__(
        self,
        name: str,
        config: PoolingConfig,
        encoder: InputEncoder,
        capacity: Capacity,
        *,
        context_tokens: int,
        vocab_size: int,
    ) -> None:
        super().__init__(name=name, context_tokens=context_tokens, capacity=capacity)
        self._config = config
        self._encoder = encoder
        self._vocab_size = vocab_size

    def result_size(self, request: PoolRequest) -> int:
        """The numbers that each input gives."""
        most = self._config.dimensions
        wanted = request.dimensions or most if isinstance(request, EmbedRequest) else most
        if wanted > most:
            raise invalid("dimensions", f"dimensions must be an integer from 1 to {most:,} for this model.")
        return wanted

    async def encode(self, request: PoolRequest, queue: str, limit: int | None = None) -> list[PoolingInput]:
        """In short jobs, so that other tenants' come between them. `limit` is for each input, in tokens."""
        limit = limit or self.context_tokens
        encode = await self._encoder.pool.run(queue, self._encoding, request, limit)
        inputs: list[PoolingInput] = []
        tokens = 0
        for indices in _in_jobs(request):
            encoded = await self._encoder.pool.run(queue, self._encode_some, request, indices, encode, limit)
            inputs += encoded
            tokens += sum(len(each.tokens) for each in encoded)
            if tokens > MAX_REQUEST_TOKENS:
                message = f"The request has over {MAX_REQUEST_TOKENS:,} tokens in all. Send fewer texts at once."
                raise invalid(request.param(), message, "max_tokens_per_request")
        return inputs

    async def encode_within(self, request: PoolRequest, queue: str, limit: PromptLimit | None) -> list[PoolingInput]:
        """Each input is a prompt, and so is a query together with each document."""
        if not limit or limit.tokens >= self.context_tokens:
            return await self.encode(request, queue)
        try:
            return await self.encode(request, queue, limit.tokens)
        except GatewayError as error:
            if not (error.param and isinstance(error.__cause__, InputTooLong)):
                raise
            raise limit.refusal(error.param, error.__cause__.tokens) from error

    async def tokenize(self, request: PoolRequest, queue: str) -> Sequence[int]:
        """The tokens that the request's first input, a text, would be billed for, even if they overflow the context."""
        limit = max(MIN_COUNTED_TOKENS, 2 * self.context_tokens)
        text = request.inputs[0]
        assert isinstance(text, str)
        encode = await self._encoder.pool.run(queue, self._encoding, request, limit)
        try:
            return await self._encoder.pool.run(queue, lambda: list(encode(text).tokens))
        except InputTooLong as error:
            raise too_long_to_count("prompt", limit) from error

    def token_text(self, token: int) -> str | None:
        return self._encoder.token_text(token)

    def _encoding(self, request: PoolRequest, limit: int) -> Callable[[str], PoolingInput]:
        """Does the work that all of a request's texts share."""
        encoder = self._encoder
        prompt = self._prompt(request.prompt_name if isinstance(request, EmbedRequest) else None)
        if isinstance(request, EmbedRequest):
            first_pooled = 0 if self._config.includes_prompt else encoder.prompt_tokens(prompt)
            return lambda text: encoder.single(prompt + text, limit, first_pooled)
        try:
            query = encoder.encode(prompt + request.query, limit)
            encoder.pair(query, "", limit)
        except InputTooLong as error:
            raise _too_long("query", "query", error, limit) from error
        return partial(encoder.pair, query, limit=limit)

    def _prompt(self, name: str | None) -> str:
        prompts = self._config.prompts
        if name is not None and name not in prompts:
            if not prompts:
                raise unsupported("prompt_name", "This model has no named prompts, so leave it out.")
            raise invalid("prompt_name", f"prompt_name must be {one_of(map(repr, prompts))} for this model.")
        return prompts.get(name or self._config.default_prompt_name or "", "")

    def _encode_some(
        self, request: PoolRequest, indices: range, encode: Callable[[str], PoolingInput], limit: int
    ) -> list[PoolingInput]:
        inputs = []
        for index in indices:
            given, param = request.inputs[index], request.param(index)
            try:
                encoded = encode(given) if isinstance(given, str) else self._encoder.as_given(given, limit)
            except InputTooLong as error:
                subject = f"{param} with the query" if isinstance(request, RerankRequest) else param
                raise _too_long(param, subject, error, limit) from error
            if len(encoded.tokens) <= encoded.first_pooled:
                raise invalid(param, f"{param} has no text that this model can read.")
            if max(encoded.tokens) >= self._vocab_size:
                message = f"{param} has a token that this model lacks. Its ids are 0 to {self._vocab_size - 1:,}."
                raise invalid(param, message)
            inputs.append(encoded)
        return inputs


class EmbeddingModel(PoolingModel):
    task = "embed"


class RerankModel(PoolingModel):
    task = "rerank"


def _in_jobs(request: PoolRequest) -> Iterator[range]:
    inputs: Sequence[Sequence[object]] = request.inputs
    each_items = _ITEMS_PER_INPUT + (len(request.query) if isinstance(request, RerankRequest) else 0)
    first = 0
    items = 0
    for end, given in enumerate(inputs, 1):
        items += each_items + len(given)
        if items >= _JOB_ITEMS or end == len(inputs):
            yield range(first, end)
            first = end
            items = 0


def _too_long(param: str, subject: str, error: InputTooLong, limit: int) -> GatewayError:
    size = f"{error.tokens:,} tokens" if error.tokens else "far more"
    message = f"{subject} is too long: this model takes {limit:,} tokens, and it has {size}. Shorten or split it."
    return invalid(param, message, "context_length_exceeded")
