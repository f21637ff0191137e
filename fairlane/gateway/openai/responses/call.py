"""A Responses request, as the inference endpoint and a batch see it."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import msgspec

from fairlane.gateway.errors import GatewayError, RequestAborted, invalid
from fairlane.gateway.http.body import LARGE_BYTES, BodyReader
from fairlane.gateway.inference.call import Delivery, Document, Reply
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.openai.adapter.requests import requested_tier, tier_fields
from fairlane.gateway.openai.responses.items import item_document, new_item_id, new_response_id, type_of
from fairlane.gateway.openai.responses.output import OutputBuilder
from fairlane.gateway.openai.responses.protocol import ResponseRequest, parse_request
from fairlane.gateway.openai.responses.protocol_items import InputItem, Item, ItemReference, MessageItem
from fairlane.gateway.openai.responses.protocol_tools import SkippedTool
from fairlane.gateway.openai.responses.reply import ResponseReply, Result
from fairlane.gateway.openai.responses.requests import Entry, to_generation_request
from fairlane.gateway.openai.responses.store import EarlierItems, EncodedItems, ResponseStore
from fairlane.gateway.openai.responses.tools import DeclaredTools
from fairlane.gateway.openai.responses.truncation import truncate
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext
from fairlane.gateway.pipeline.router import Selection
from fairlane.gateway.tasks import run_until
from fairlane.json_lines import encode_line

_REPLY_SHARE = 8  # truncation leaves this part of the context for a reply that has no max_output_tokens
_ECHOED = (
    *("instructions", "previous_response_id", "store", "truncation", "tool_choice", "parallel_tool_calls"),
    *("text", "max_output_tokens", "max_tool_calls", "top_logprobs"),
    *("metadata", "user", "safety_identifier", "prompt_cache_key"),
)
_ITEM_DECODER = msgspec.json.Decoder(Item)


@dataclass(frozen=True)
class ResponsesAdapter:
    pipeline: Pipeline
    bodies: BodyReader
    store: ResponseStore
    may_store: bool = True  # false where no later request could ask for the response

    def parse(self, data: bytes, **defaults: str) -> "ResponseCall":
        body = parse_request(defaults | decode_object(data))
        body.store = body.store and self.may_store
        return ResponseCall(self, body, len(data))


class ResponseCall:
    def __init__(self, adapter: ResponsesAdapter, body: ResponseRequest, size_bytes: int) -> None:
        user = body.user or body.safety_identifier or ""
        tier = requested_tier(body.service_tier)
        self.delivery = Delivery(body.stream, tier, body.deadline_ms, user, body.prompt_cache_key or "")
        self._pipeline = adapter.pipeline
        self._bodies = adapter.bodies
        self._store = adapter.store
        self._body = body
        self._size_bytes = size_bytes  # with the stored items, once they have been read
        self._id = new_response_id()
        self._tools = DeclaredTools(body)
        given = body.input
        self._items: list[InputItem] = [MessageItem("user", given)] if isinstance(given, str) else given
        self._references = _references(self._items)

    async def open(self, context: RequestContext) -> tuple[GenerationRequest, Reply]:
        body = self._body
        tenant_id = context.tenant.id
        context.stats.response_id = self._id
        with ExitStack() as resources:
            entries = await self._conversation(context, resources)
            request = await self._request(context, entries)
            async with self._pipeline.route(request, context) as selection:  # `generate` will choose the same
                fixed_fields, items = await self._compute(context, partial(self._encode, entries, context, selection))
            if body.store:
                await self._store.require_room(tenant_id, len(fixed_fields) + sum(map(len, items.values())))
            headers = {"x-fairlane-response-id": self._id}  # for a router, which does not read the body
            if skipped := ", ".join(self._tools.skipped):
                headers["x-fairlane-skipped-tools"] = skipped
            return request, ResponseReply(
                fixed_fields=fixed_fields,
                output=OutputBuilder(self._id, self._tools.identities, reasons_in_summary=bool(body.summary)),
                input_items=items,
                stream=body.stream,
                headers=headers,
                compute=partial(self._compute, context),
                save=partial(self._store.put, tenant_id, self._id) if body.store else None,
                resources=resources.pop_all(),
            )

    async def count_tokens(self, context: RequestContext) -> int:
        with ExitStack() as resources:
            return await self._count(context, await self._conversation(context, resources))

    async def _conversation(self, context: RequestContext, resources: ExitStack) -> list[Entry]:
        body = self._body
        offer = await self._pipeline.offers.require(
            body.model, context.tenant, context.key, queued_at=context.queued_at
        )
        earlier = EarlierItems({}, {})
        if body.previous_response_id is not None or self._references:
            reading = self._store.earlier_items(
                context.tenant.id, body.previous_response_id, self._references, context.queue, resources
            )
            if (found := await run_until(reading, context.aborted)) is None:
                raise RequestAborted
            earlier = found
            self._size_bytes += earlier.size_bytes
            self._store.check_size(len(earlier.previous) + len(self._items), self._size_bytes)
        entries = await self._compute(context, partial(self._entries, earlier))
        if body.truncation != "auto":
            return entries
        max_tokens = offer.context_tokens - (body.max_output_tokens or offer.context_tokens // _REPLY_SHARE)
        if limit := await self._pipeline.admission.prompt_limit(context):
            max_tokens = min(max_tokens, limit.tokens)
        return await truncate(entries, partial(self._fits, context, max_tokens))

    def _entries(self, earlier: EarlierItems) -> list[Entry]:
        entries = [
            Entry(_ITEM_DECODER.decode(data), item_id, f"previous_response_id[{index}]")
            for index, (item_id, data) in enumerate(earlier.previous.items())
        ]
        for index, item in enumerate(self._items):
            param = f"input[{index}]"
            if not isinstance(item, ItemReference):
                entries.append(Entry(item, new_item_id(type_of(item), self._id), param))
            elif item.id in earlier.previous:
                raise _repeated(param)
            else:
                entries.append(Entry(_ITEM_DECODER.decode(earlier.referenced[item.id]), item.id, param))
        return entries

    async def _fits(self, context: RequestContext, max_tokens: int, entries: list[Entry]) -> bool:
        try:
            return await self._count(context, entries) <= max_tokens
        except GatewayError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    async def _count(self, context: RequestContext, entries: list[Entry]) -> int:
        tokens, _ = await self._pipeline.tokenize(await self._request(context, entries), context)
        return len(tokens)

    async def _request(self, context: RequestContext, entries: list[Entry]) -> GenerationRequest:
        return await self._compute(context, partial(to_generation_request, self._body, self._tools, entries))

    def _encode(
        self, entries: list[Entry], context: RequestContext, selection: Selection[GenerativeModel]
    ) -> tuple[bytes, EncodedItems]:
        """The reply's fixed fields, and the input items to store."""
        items = {}
        if self._body.store:
            items = {entry.id: encode_line(item_document(entry.item, entry.id)) for entry in entries}
        return encode_line(self._fixed_fields(context, selection)), items

    def _fixed_fields(self, context: RequestContext, selection: Selection[GenerativeModel]) -> Document:
        body = self._body
        defaults = selection.model.served.defaults
        default_temperature = defaults.temperature if defaults.do_sample else 0.0
        return {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": selection.shown_name,
            **{name: getattr(body, name) for name in _ECHOED},
            "tools": [tool for tool in body.tools if not isinstance(tool, SkippedTool)],
            "reasoning": {"effort": body.reasoning.effort, "summary": body.summary},
            "temperature": default_temperature if body.temperature is None else body.temperature,
            "top_p": defaults.top_p if body.top_p is None else body.top_p,
            "background": False,
            **tier_fields(context),
        }

    async def _compute(self, context: RequestContext, work: Callable[[], Result], extra_bytes: int = 0) -> Result:
        """Small work stays on the event loop, as handing it to a thread would cost more."""
        if self._size_bytes + extra_bytes < LARGE_BYTES:
            return work()
        return await self._bodies.run(context.queue, work)


def _references(items: list[InputItem]) -> dict[str, str]:
    """The request's field for each item that it refers to."""
    references: dict[str, str] = {}
    for index, item in enumerate(items):
        if isinstance(item, ItemReference):
            if item.id in references:
                raise _repeated(f"input[{index}]")
            references[item.id] = f"input[{index}]"
    return references


def _repeated(param: str) -> GatewayError:
    return invalid(f"{param}.id", f"{param}.id refers to an item that is in the conversation already.")
