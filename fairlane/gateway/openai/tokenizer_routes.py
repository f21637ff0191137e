"""vLLM's /tokenize and /detokenize. They are not billed, and their time counts toward the tenant's share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.auth import caller_of
from fairlane.gateway.errors import GatewayError, invalid, unsupported
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import JsonParts
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.inference.call import Delivery
from fairlane.gateway.inference.endpoint import request_context
from fairlane.gateway.inference.json_parts import encode_in_parts
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.openai.adapter.requests import to_generation_request
from fairlane.gateway.openai.protocol import CHAT_PATH, COMPLETIONS_PATH, ChatMessage, parse_fields
from fairlane.gateway.openai.protocol_tools import Tool
from fairlane.gateway.pipeline.catalogue import Task
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.pooling_request import EmbedRequest, PoolRequest, RerankRequest
from fairlane.gateway.pipeline.preprocess import MIN_COUNTED_TOKENS
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext
from fairlane.gateway.pipeline.router import Wanted
from fairlane.gateway.pipeline.sampling import check_token_ids
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.gateway.validation import Lenient, Strict, convert, without_nulls


class _TokenizeOptions(Lenient, kw_only=True):
    prompt: str | None = None
    prompt_name: str | None = None  # for a model that embeds
    query: str | None = None  # for a model that reranks, to which `prompt` is the document
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TokenizeRequest(_TokenizeOptions, kw_only=True):
    """Either `prompt` or `messages`, with any other field of a text or chat completion."""

    model: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class DetokenizeRequest(Strict):
    tokens: Annotated[list[int], Meta(max_length=MIN_COUNTED_TOKENS)]
    model: str | None = None


class _Counted(NamedTuple):
    tokens: Sequence[int]
    context_tokens: int
    token_text: Callable[[int], str | None]


@dataclass(frozen=True)
class TokenizerRoutes:
    bodies: BodyReader
    pipeline: Pipeline

    def routes(self, guard: Guard) -> list[Route]:
        return [
            guarded_route(guard, "/tokenize", None, POST=self._tokenize),
            guarded_route(guard, "/detokenize", None, POST=self._detokenize),
        ]

    async def _tokenize(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        with self.pipeline.queues.reserve(tenant_id):
            parsed, options = await self.bodies.read(request, partial(_parse, self._default_model(request)))
            counted = await self._count(parsed, options, request_context(request, Delivery()))
            document = {
                "count": len(counted.tokens),
                "max_model_len": counted.context_tokens,
                "tokens": counted.tokens,
                "token_strs": map(counted.token_text, counted.tokens) if options.return_token_strs else None,
            }
            return JsonParts(iter(await self.bodies.run(tenant_id, lambda: [*encode_in_parts(document)])))

    async def _count(self, request: GenerationRequest, options: _TokenizeOptions, context: RequestContext) -> _Counted:
        task = (await self.pipeline.offers.require(request.model, context.tenant, context.key)).task
        _check_options(options, task)
        if task == "generate":
            tokens, served = await self.pipeline.tokenize(request, context)
            return _Counted(tokens, served.context_tokens, served.encoder.tokenizer.id_to_token)
        tokens, model = await self.pipeline.pooling.tokenize(_to_pool_request(request.model, options, task), context)
        return _Counted(tokens, model.context_tokens, model.token_text)

    async def _detokenize(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        with self.pipeline.queues.reserve(tenant_id):
            body = await self.bodies.read_as(request, DetokenizeRequest)
            if not (name := body.model or self._default_model(request)):
                raise _model_needed()
            wanted = Wanted(name, GenerativeModel)
            async with self.pipeline.router.route(wanted, request_context(request, Delivery())) as selection:
                text = await self.bodies.run(tenant_id, partial(self._decode, body, selection.model.served))
        return JsonParts(encode_in_parts({"prompt": text}))

    def _default_model(self, request: Request) -> str:
        caller = caller_of(request)
        return self.pipeline.offers.default_name(caller.tenant, caller.key)

    def _decode(self, body: DetokenizeRequest, model: ServedModel) -> str:
        check_token_ids(body.tokens, "tokens", model)
        vocabulary = model.encoder.vocabulary
        if sum(len(vocabulary.token_bytes(token)) for token in body.tokens) > self.bodies.max_bytes:
            message = f"tokens spell more than {self.bodies.max_bytes:,} bytes of text. Send fewer at a time."
            raise invalid("tokens", message)
        return vocabulary.decode(body.tokens)


def _parse(default_model: str, data: bytes) -> tuple[GenerationRequest, _TokenizeOptions]:
    given = without_nulls(decode_object(data))
    if not (default_model or "model" in given):
        raise _model_needed()
    fields = {"model": default_model} | given
    options = convert(fields, _TokenizeOptions)
    for name in ("return_token_strs", "prompt_name", "query"):
        fields.pop(name, None)
    if ("prompt" in fields) == ("messages" in fields):
        raise invalid("prompt", "Give either prompt or messages.")
    body = parse_fields(COMPLETIONS_PATH if "prompt" in fields else CHAT_PATH, fields)
    return to_generation_request(body), options


def _check_options(options: _TokenizeOptions, task: Task) -> None:
    if options.prompt_name is not None and task != "embed":
        raise unsupported("prompt_name", "It is only for a model that makes embeddings.")
    if options.query is not None and task != "rerank":
        raise unsupported("query", "It is only for a model that ranks documents.")


def _to_pool_request(model: str, options: _TokenizeOptions, task: Task) -> PoolRequest:
    if options.prompt is None:
        raise unsupported("messages", "This model does not chat, so give its text as prompt.")
    if options.add_special_tokens is False:
        raise invalid("add_special_tokens", "This model always reads its special tokens. Leave add_special_tokens out.")
    if task == "embed":
        return EmbedRequest(model=model, inputs=[options.prompt], prompt_name=options.prompt_name)
    return RerankRequest(model=model, query=options.query or "", inputs=[options.prompt])


def _model_needed() -> GatewayError:
    message = "model is required, as this API key has no default. GET /v1/models lists the models that it may use."
    return invalid("model", message, "missing_required_parameter")
