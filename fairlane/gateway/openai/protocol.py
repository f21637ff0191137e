"""The bodies of chat and text completion requests. A field is honoured, harmless or refused: none is dropped."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fairlane.gateway.errors import GatewayError, invalid, shorten, unsupported
from fairlane.gateway.inference.call import DeadlineMs
from fairlane.gateway.inference.history import EXAMPLE_MESSAGES, MAX_MESSAGES
from fairlane.gateway.inference.tools import MAX_TOOLS
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.openai.protocol_tools import (
    MessageToolCall,
    ResponseFormat,
    StructuredOutputs,
    TemplateOptions,
    Tool,
    ToolChoice,
)
from fairlane.gateway.pipeline.request import (
    Count,
    Penalty,
    Probability,
    ProcessorArguments,
    ReasoningEffort,
    RepetitionPenalty,
    Stops,
    TokenBudget,
    TopK,
    TopLogprobs,
)
from fairlane.gateway.validation import Lenient, Strict, convert, without_nulls

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"

MAX_LISTED_TOKENS = 1024

Temperature = Annotated[float, Meta(ge=0, le=2)]
RequestedTier = Literal["auto", "default", "flex", "scale", "priority", "fast"]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class SharedFields(Strict, kw_only=True):
    """What Responses has too. None leaves a sampling value to the model's generation_config.json."""

    model: str
    min_tokens: TokenBudget = 0
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stops | None = None
    ignore_eos: bool = False
    vllm_xargs: ProcessorArguments = {}
    stream: bool = False
    cache_salt: Annotated[str, Meta(max_length=256)] = ""
    service_tier: RequestedTier = "auto"
    deadline_ms: DeadlineMs | None = None


class BaseRequest(SharedFields, kw_only=True):
    """What the two routes share."""

    n: Annotated[Count, Meta(description="an integer of 1 or more")] = 1
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_LISTED_TOKENS)] = []
    skip_special_tokens: bool = True
    prompt_logprobs: TopLogprobs | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Labels and hints, which cannot change a reply.
    user: str = ""
    metadata: dict[str, Any] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}
    prediction: dict[str, Any] = {}
    verbosity: Literal["low", "medium", "high"] = "medium"
    store: bool = False


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Meta(min_length=1)] | None  # None only beside tool calls
    name: Annotated[str, Meta(max_length=64)] = ""
    tool_calls: Annotated[list[MessageToolCall], Meta(max_length=MAX_TOOLS)] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""


class ChatFields(BaseRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES, examples=[EXAMPLE_MESSAGES])]
    add_special_tokens: bool = False  # a chat template writes its own
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: TokenBudget | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions | None = None
    schema_in_prompt: bool | None = None


class ChatCompletionRequest(ChatFields, kw_only=True):
    raw_tools: list[dict[str, Any]]  # with their keys in the client's order, which a template keeps


class CompletionRequest(BaseRequest, kw_only=True):
    prompt: Annotated[str | Annotated[list[str | int | list[int]], Meta(min_length=1)], Meta(examples=["Hello"])]
    max_tokens: TokenBudget | None = None
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    echo: bool = False
    best_of: Count | None = None


# OpenAI's and vLLM's fields that this server does not implement, with the values that ask for nothing.
_NO_OP_VALUES: dict[str, list[Any]] = {
    "audio": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "suffix": [""],
    "web_search_options": [],
}
_NO_OP_IN_COMPLETIONS: dict[str, list[Any]] = {
    "parallel_tool_calls": [True, False],
    "reasoning_effort": ["none"],
    "schema_in_prompt": [False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
_NO_OP_IN_MESSAGES: dict[str, list[Any]] = {
    "audio": [],
    "function_call": [],
}


def parse_request(path: str, data: bytes) -> ChatCompletionRequest | CompletionRequest:
    return parse_fields(path, without_nulls(decode_object(data)))


def parse_fields(path: str, fields: dict[str, Any]) -> ChatCompletionRequest | CompletionRequest:
    if isinstance(options := fields.get("stream_options"), dict):
        fields["stream_options"] = without_nulls(options)
    if fields.get("stop") == "":
        del fields["stop"]
    elif isinstance(fields.get("stop"), list):
        fields["stop"] = [stop for stop in fields["stop"] if stop != ""]
    fields = _drop_no_ops(fields, _NO_OP_VALUES)
    body = _parse_chat(fields) if path == CHAT_PATH else _parse_completion(fields)
    if body.stream_options and body.stream_options.include_obfuscation:
        raise unsupported("stream_options.include_obfuscation")
    return body


def _parse_chat(fields: dict[str, Any]) -> ChatCompletionRequest:
    if isinstance(messages := fields.get("messages"), list) and len(messages) <= MAX_MESSAGES:
        fields["messages"] = [_parse_message(m, i) if isinstance(m, dict) else m for i, m in enumerate(messages)]
    if "prompt" in fields:
        raise _wrong_route("prompt", COMPLETIONS_PATH)
    body = convert(fields, ChatFields)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise invalid("max_tokens", "max_tokens and max_completion_tokens differ. Give only one of them.")
    if body.continue_final_message and body.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true."
        raise invalid("continue_final_message", message)
    return ChatCompletionRequest(**msgspec.structs.asdict(body), raw_tools=[*map(_shown, fields.get("tools", ()))])


def _shown(tool: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in tool.items() if name in ("type", "function")}
    return kept | {"function": without_nulls(tool.get("function") or {})}


def _parse_completion(fields: dict[str, Any]) -> CompletionRequest:
    if "messages" in fields:
        raise _wrong_route("messages", CHAT_PATH)
    body = convert(_drop_no_ops(fields, _NO_OP_IN_COMPLETIONS), CompletionRequest)
    if isinstance(body.prompt, list) and len(set(map(type, body.prompt))) > 1:
        message = "prompt must be a string, an array of strings, an array of token ids, or an array of such arrays."
        raise invalid("prompt", message)
    if body.best_of not in (None, body.n):
        raise unsupported("best_of", "Leave it out, or make it equal to n.")
    return body


def _wrong_route(param: str, path: str) -> GatewayError:
    return invalid(param, f"{param} is not a parameter of this route. Send it to {path}.", "unknown_parameter")


def _drop_no_ops(fields: dict[str, Any], no_op_values: dict[str, list[Any]], path: str = "") -> dict[str, Any]:
    for name in fields.keys() & no_op_values.keys():
        if fields.pop(name) not in no_op_values[name]:
            raise unsupported(path + name)
    return fields


def _parse_message(message: dict[str, Any], index: int) -> ChatMessage | dict[str, Any]:
    """Converting all the messages in one call would hold the GIL. An invalid one is left for that call to explain."""
    normalized = _normalize_message(message, index)
    try:
        return msgspec.convert(normalized, ChatMessage)
    except msgspec.ValidationError:
        return normalized


def _normalize_message(message: dict[str, Any], index: int) -> dict[str, Any]:
    path = f"messages[{index}]."
    if message.get("role") == "function":
        raise invalid(f"{path}role", f"{path}role 'function' is not supported. Use 'tool'.", "unsupported_parameter")
    for name, role in (("tool_calls", "assistant"), ("tool_call_id", "tool")):
        if message.get(name) and message.get("role") != role:
            raise invalid(path + name, f"{path}{name} is only for a message whose role is {role!r}.")
    if message.get("role") == "assistant" and message.get("content") in (None, "", []):
        message["content"] = message.get("refusal") or (None if message.get("content") is None else "")
    if message.get("content") is None and any(map(message.get, ("reasoning", "reasoning_content"))):
        message["content"] = None if message.get("tool_calls") else ""
    for number, part in enumerate(message["content"] if isinstance(message.get("content"), list) else ()):
        if isinstance(part, dict) and part.get("type") == "refusal":
            part |= {"type": "text", "text": part.get("refusal")}
        if isinstance(part, dict) and part.get("type", "text") != "text":
            param = f"{path}content[{number}].type"
            raise invalid(
                param,
                f"{param} {shorten(str(part['type']))!r} is not supported. This server reads only text: use 'text'.",
                "unsupported_parameter",
            )
        if isinstance(part, dict):
            message["content"][number] = without_nulls(part)
    kept = _drop_no_ops(without_nulls(message), _NO_OP_IN_MESSAGES, path)
    return {"content": None} | kept if message.get("tool_calls") else kept
