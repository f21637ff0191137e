"""A Messages request, as the inference endpoint sees it."""

from dataclasses import dataclass

from fairlane.engine_api import ServiceTier
from fairlane.gateway.anthropic.protocol import MessagesRequest, parse_request
from fairlane.gateway.anthropic.replies import StreamedMessage, ThinkingDisplay, WholeMessage
from fairlane.gateway.anthropic.requests import to_generation_request, wants_thinking
from fairlane.gateway.inference.call import Delivery, Reply
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext

_TIERS: dict[str, ServiceTier | None] = {
    "auto": None,
    "standard_only": "default",
    "priority": "priority",
    "flex": "flex",
}


@dataclass(frozen=True)
class MessagesCall:
    request: GenerationRequest
    delivery: Delivery
    display: ThinkingDisplay

    async def open(self, context: RequestContext) -> tuple[GenerationRequest, Reply]:
        reply_type = StreamedMessage if self.delivery.stream else WholeMessage
        return self.request, reply_type(self.request, context, self.display)


def parse_call(data: bytes) -> MessagesCall:
    body = parse_request(data, MessagesRequest)
    user = body.metadata.get("user_id")
    delivery = Delivery(body.stream, _TIERS[body.service_tier], body.deadline_ms, user if isinstance(user, str) else "")
    return MessagesCall(to_generation_request(body), delivery, _display(body))


def _display(body: MessagesRequest) -> ThinkingDisplay:
    """Some models reason whatever they are told. A program that asked for no thinking expects text first."""
    if not (body.thinking and wants_thinking(body)):
        return "hidden"
    return "omitted" if body.thinking.display == "omitted" else "shown"
