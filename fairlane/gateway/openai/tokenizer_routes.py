"""vLLM's /tokenize and /detokenize. They are not billed, and their time counts toward the tenant's share."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.auth import caller_of
from fairlane.gateway.errors import invalid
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
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.preprocess import MIN_COUNTED_TOKENS
from fairlane.gateway.pipeline.request import GenerationRequest
from fairlane.gateway.pipeline.router import Wanted
from fairlane.gateway.pipeline.sampling import check_token_ids
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.gateway.validation import Lenient, Strict, convert, without_nulls


class _TokenizeOptions(Lenient, kw_only=True):
    prompt: str | None = None
    return_token_strs: bool = False


class TokenizeRequest(_TokenizeOptions, kw_only=True):
    """Either `prompt` or `messages`, with any other field of a text or chat completion."""

    model: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[Tool] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class DetokenizeRequest(Strict):
    tokens: Annotated[list[int], Meta(max_length=MIN_COUNTED_TOKENS)]
    model: str | None = None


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
            counted, with_strings = await self.bodies.read(request, partial(_parse, self._default_model(request)))
            tokens, model = await self.pipeline.tokenize(counted, request_context(request, Delivery()))
            document = {
                "count": len(tokens),
                "max_model_len": model.context_tokens,
                "tokens": tokens,
                "token_strs": map(model.encoder.tokenizer.id_to_token, tokens) if with_strings else None,
            }
            return JsonParts(iter(await self.bodies.run(tenant_id, lambda: [*encode_in_parts(document)])))

    async def _detokenize(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        with self.pipeline.queues.reserve(tenant_id):
            body = await self.bodies.read_as(request, DetokenizeRequest)
            wanted = Wanted(body.model or self._default_model(request), GenerativeModel)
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


def _parse(model_name: str, data: bytes) -> tuple[GenerationRequest, bool]:
    """Also returns whether the tokens' strings are wanted."""
    fields = {"model": model_name} | without_nulls(decode_object(data))
    options = convert(fields, _TokenizeOptions)
    fields.pop("return_token_strs", None)
    if ("prompt" in fields) == ("messages" in fields):
        raise invalid("prompt", "Give either prompt or messages.")
    body = parse_fields(COMPLETIONS_PATH if "prompt" in fields else CHAT_PATH, fields)
    return to_generation_request(body), options.return_token_strs
