"""The bodies of Messages requests. A field is honoured, harmless or refused: none is dropped."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, field

from fairlane.gateway.anthropic.protocol_content import Effort, InputMessage, TextBlock, parse_blocks, parse_message
from fairlane.gateway.errors import unsupported
from fairlane.gateway.inference.call import DeadlineMs
from fairlane.gateway.inference.history import EXAMPLE_MESSAGES, MAX_MESSAGES
from fairlane.gateway.inference.tools import MAX_TOOLS, ToolName
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.pipeline.request import MAX_STOPS, Probability, ProcessorArguments, Stop, TokenBudget, TopK
from fairlane.gateway.validation import Lenient, Strict, convert, without_nulls

MESSAGES_PATH = "/v1/messages"
COUNT_TOKENS_PATH = "/v1/messages/count_tokens"


class Tool(Lenient, kw_only=True):
    type: str | None = None  # any but "custom" is a tool that Anthropic defines, which has no schema
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Strict, kw_only=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Lenient, kw_only=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenBudget | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(Strict, kw_only=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Strict, kw_only=True):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: dict[str, Any] | None = None  # advice to a model that was trained on it


class ContextEdit(Lenient, kw_only=True):
    type: str
    keep: Any = None


class ContextManagement(Strict, kw_only=True):
    edits: Annotated[list[ContextEdit], Meta(max_length=16)] | None = None


class _Fields(Strict, kw_only=True):
    """What the two routes share, so that any request can be counted as it is."""

    model: str
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES, examples=[EXAMPLE_MESSAGES])]
    system: str | list[TextBlock] = ""
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older name of output_config.format
    context_management: ContextManagement | None = None
    temperature: Probability | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stream: bool = False
    service_tier: Literal["auto", "standard_only", "priority", "flex"] = "auto"
    # This server's own, as in chat.
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    cache_salt: Annotated[str, Meta(max_length=256)] = ""
    deadline_ms: DeadlineMs | None = None
    schema_in_prompt: bool | None = None
    vllm_xargs: ProcessorArguments = {}
    # Labels and hints, which cannot change a reply.
    metadata: dict[str, Any] = {}
    cache_control: dict[str, Any] = {}
    diagnostics: dict[str, Any] = {}
    speed: Literal["standard", "fast"] = "standard"
    safeguards: list[dict[str, Any]] = []  # Claude Code does these checks itself when a reply has no verdicts


class MessagesRequest(_Fields, kw_only=True):
    max_tokens: TokenBudget


class CountTokensRequest(_Fields, kw_only=True):
    max_tokens: TokenBudget | None = None


Body = TypeVar("Body", MessagesRequest, CountTokensRequest)

# Anthropic's fields that this server does not implement, with the values that ask for nothing.
_NO_OP_VALUES: dict[str, list[Any]] = {
    "thread": [],  # first, as the SDK recovers from its refusal
    "compaction": [],
    "container": [],
    "fallbacks": [[]],
    "inference_geo": ["global"],
    "mcp_servers": [[]],
    "resumption": [],
}


def parse_request(data: bytes, shape: type[Body]) -> Body:
    fields = without_nulls(decode_object(data))
    for name, no_op_values in _NO_OP_VALUES.items():
        if name in fields and fields.pop(name) not in no_op_values:
            raise unsupported(name)
    if isinstance(messages := fields.get("messages"), list) and len(messages) <= MAX_MESSAGES:
        fields["messages"] = [parse_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if "system" in fields:
        fields["system"] = parse_blocks(fields["system"], "system", [TextBlock])
    body = convert(fields, shape)
    _check_context_edits(body.context_management)
    return body


def _check_context_edits(management: ContextManagement | None) -> None:
    """The one edit that is accepted changes nothing. Claude Code sends it with every request."""
    for index, edit in enumerate((management and management.edits) or ()):
        if not (edit.type.startswith("clear_thinking_") and edit.keep in ("all", {"type": "all"})):
            raise unsupported(f"context_management.edits[{index}]", "Shorten the conversation in the client.")
