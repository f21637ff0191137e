"""Chooses the model that answers a request, and the name under which it is billed."""

import hashlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from fairlane.engine_api import Adapter
from fairlane.gateway.errors import GatewayError, invalid, shorten
from fairlane.gateway.pipeline.catalogue import HostedModel, Task
from fairlane.gateway.pipeline.offers import Candidate, Offer, Offers
from fairlane.gateway.pipeline.request import RequestContext, may_use_model
from fairlane.tenancy.catalogue import AliasTarget

Model = TypeVar("Model", bound=HostedModel)

_USES: dict[Task, str] = {
    "generate": "generates text. Use it with /v1/chat/completions",
    "embed": "makes embeddings. Use it with /v1/embeddings",
    "rerank": "ranks documents. Use it with /v1/rerank",
}


@dataclass(frozen=True)
class Wanted(Generic[Model]):
    """What routing needs to know of a request."""

    name: str
    kind: type[Model]
    count_tokens: Callable[[Model], Awaitable[int]] | None = None  # of its longest prompt; else limits are ignored
    conversation: Callable[[], str] = str  # equal for the turns of one conversation
    param: str = "model"
    prompt_param: str = "prompt"
    is_pinned: bool = False  # no other target of an alias may stand in for one that is not loaded


@dataclass(frozen=True)
class Selection(Generic[Model]):
    model: Model
    offer: Offer
    shown_name: str  # for the reply
    adapter: Adapter | None = None


class Router:
    def __init__(self, offers: Offers) -> None:
        self.offers = offers

    @asynccontextmanager
    async def route(self, wanted: Wanted[Model], context: RequestContext) -> AsyncIterator[Selection[Model]]:
        """Keeps the model from being unloaded for the length of a block, and notes it in `context.stats`."""
        offer = await self._offer(wanted, context)
        async with AsyncExitStack() as held:
            model = await self._choose(offer, wanted, context)
            held.enter_context(model.in_use())
            stats = context.stats
            stats.model, stats.priced_as = offer.billed_as(model, context.tenant, context.price_tables, context.tier)
            stats.served_by = model.name
            stats.alias = offer.name if offer.alias else None
            stats.adapter = offer.name if offer.adapter else None
            shows_target = offer.alias and may_use_model(context.tenant, context.key, model.name)
            selection = Selection(model, offer, model.name if shows_target else offer.name)
            if offer.adapter and (source := self.offers.adapters):
                adapter = await held.enter_async_context(source.open(context.tenant.id, offer.adapter, model))
                selection = replace(selection, adapter=adapter)
            yield selection

    async def _offer(self, wanted: Wanted[Any], context: RequestContext) -> Offer:
        offer = await self.offers.require(
            wanted.name,
            context.tenant,
            context.key,
            wanted.param,
            queued_at=context.queued_at,
            is_pinned=wanted.is_pinned,
        )
        if not isinstance(offer.usual_model, wanted.kind):
            message = f"The model {shorten(wanted.name)!r} {_USES[offer.task]}."
            raise invalid(wanted.param, message, "unsupported_model")
        return offer

    async def _choose(self, offer: Offer, wanted: Wanted[Model], context: RequestContext) -> Model:
        """The first target, in the conversation's order, that takes the prompt's length."""
        loaded = {target: model for model, target in offer.candidates}
        absent = [target for target in offer.weighted_targets if target not in loaded]
        targets = offer.weighted_targets if wanted.is_pinned else list(loaded)
        if len(targets) > 1:
            targets = in_order_for(f"{offer.name}\0{context.tenant.id}\0{wanted.conversation()}", targets)
        prompt_tokens = 0
        with _holding(offer.candidates):  # or one could be unloaded while another's tokens are counted
            for target in targets:
                model = loaded.get(target, offer.usual_model)  # whose tokenizer counts for an absent target
                assert isinstance(model, wanted.kind)
                if target.is_limited and wanted.count_tokens:
                    prompt_tokens = await wanted.count_tokens(model)
                    if not target.takes(prompt_tokens):
                        continue
                if target in absent:
                    raise self.offers.absent(offer.name, [target.model], wanted.param)
                return model
        if fitting := [target.model for target in absent if target.takes(prompt_tokens)]:
            raise self.offers.absent(offer.name, fitting, wanted.param)
        raise _no_target(offer.name, [*targets, *absent], prompt_tokens, wanted.prompt_param)


def in_order_for(conversation: str, targets: Sequence[AliasTarget]) -> list[AliasTarget]:
    """Weighted rendezvous hashing: replicas agree, and a new weight moves no more conversations than it must."""

    def arrival(target: AliasTarget) -> float:
        text = f"{conversation}\0{target.model}\0{target.min_prompt_tokens}"
        digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=6).digest()
        return -math.log((int.from_bytes(digest) + 1) / 2**48) / (target.weight or 1)

    return sorted(targets, key=arrival)


def _holding(candidates: Sequence[Candidate]) -> ExitStack:
    held = ExitStack()
    for candidate in candidates:
        held.enter_context(candidate.model.in_use())
    return held


def _no_target(name: str, targets: Sequence[AliasTarget], prompt_tokens: int, param: str) -> GatewayError:
    longest = max(target.max_prompt_tokens or math.inf for target in targets)
    if prompt_tokens > longest:
        message = f"The prompt is too long: {prompt_tokens} tokens > {longest} maximum. Shorten {param}."
        return invalid(param, message, "context_length_exceeded")
    message = f"The model {name!r} takes no prompt of {prompt_tokens:,} tokens at the moment."
    return invalid(param, message, "unsupported_prompt_length")
