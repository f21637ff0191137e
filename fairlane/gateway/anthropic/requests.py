"""Translates a Messages request into the pipeline's generation request."""

import msgspec

from fairlane.gateway.anthropic.conversation import referenced_tools, to_conversation
from fairlane.gateway.anthropic.protocol import CountTokensRequest, MessagesRequest, Tool, ToolChoice
from fairlane.gateway.errors import invalid, missing, shorten
from fairlane.gateway.inference.history import join_parts
from fairlane.gateway.inference.tools import ToolSet, to_schema
from fairlane.gateway.pipeline.request import ChatInput, FieldName, GenerationRequest, ReasoningEffort, SamplingOptions
from fairlane.gateway.validation import without_nulls
from fairlane.grammar.spec import OutputSpec, Schema, Tools

_Body = MessagesRequest | CountTokensRequest

_FIELD_NAMES: dict[FieldName, str] = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "continue_final_message": "A final assistant message",
    "thinking_token_budget": "thinking.budget_tokens",
}
_TOOL_SEARCH = "tool_search_tool_"
_SKIPPED_TOOL_TYPES = ("advisor_", _TOOL_SEARCH)  # server tools that clients add by themselves


def to_generation_request(body: _Body) -> GenerationRequest:
    tools = _tool_set(body)
    messages = to_conversation(body.system, body.messages)
    thinks = wants_thinking(body)
    chat = ChatInput(
        messages=messages,
        tools=tools.shown,
        schema_in_prompt=body.schema_in_prompt,
        continue_final_message=messages[-1]["role"] == "assistant",
        reasoning_effort=_effort(body) if thinks else "none",
        thinking_token_budget=body.thinking.budget_tokens if body.thinking and thinks else None,
    )
    sampling = SamplingOptions(
        max_tokens=body.max_tokens,
        clamps_max_tokens=True,  # the field is required, so clients fill in a large default
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        stop=body.stop_sequences,
        processor_arguments=body.vllm_xargs,
    )
    return GenerationRequest(
        model=body.model,
        input=chat,
        sampling=sampling,
        output=OutputSpec(_answer(body), _callable(tools, body.tool_choice)),
        cache_salt=body.cache_salt,
        field_names=_FIELD_NAMES,
    )


def wants_thinking(body: _Body) -> bool:
    return body.thinking is not None and body.thinking.type != "disabled"


def _effort(body: _Body) -> ReasoningEffort | None:
    """The latest system message that sets one overrides the request's."""
    configs = [message.output_config for message in reversed(body.messages) if message.role == "system"]
    return next((config.effort for config in configs if config and config.effort), body.output_config.effort)


def _answer(body: _Body) -> Schema | None:
    if body.output_config.format and body.output_format:
        raise invalid("output_format", "Give only one of output_config.format and output_format.")
    if body.output_format:
        return to_schema("output_format.schema", body.output_format.schema, strict=True)
    if body.output_config.format:
        return to_schema("output_config.format.schema", body.output_config.format.schema, strict=True)
    return None


def _tool_set(body: _Body) -> ToolSet:
    tools = ToolSet()
    unloaded = _unloaded_tools(body)
    for index, tool in enumerate(body.tools):
        if tool.name in unloaded:
            continue
        param = f"tools[{index}]"
        if tool.type is None or tool.type == "custom":
            shown = {"type": "function", "function": _function(tool, param)}
            tools.add_function(shown, name_param=f"{param}.name", schema_param=f"{param}.input_schema")
        elif not tool.type.startswith(_SKIPPED_TOOL_TYPES):
            message = f"{param}.type {shorten(tool.type)!r} is not supported. Define the tool with an input_schema."
            raise invalid(f"{param}.type", message, "unsupported_parameter")
    return tools


def _unloaded_tools(body: _Body) -> set[str]:
    """Deferred tools that nothing has asked for. In place of a search by the server, the model is shown them all."""
    deferred = {tool.name for tool in body.tools if tool.name and tool.defer_loading}
    if not deferred or any(tool.type and tool.type.startswith(_TOOL_SEARCH) for tool in body.tools):
        return set()
    return deferred - referenced_tools(body.messages) - {body.tool_choice.name}


def _function(tool: Tool, param: str) -> dict[str, object]:
    if tool.name is None:
        raise missing(f"{param}.name")
    if tool.input_schema is None:
        raise missing(f"{param}.input_schema")
    description = tool.description
    if tool.input_examples:
        examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in tool.input_examples]
        description = join_parts([description, *examples] if description else examples)
    return without_nulls(
        {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    )


def _callable(tools: ToolSet, choice: ToolChoice) -> Tools | None:
    if choice.type == "none":
        return None
    if choice.type != "tool":
        return tools.callable(required=choice.type == "any", parallel=not choice.disable_parallel_tool_use)
    if choice.name is None:
        raise missing("tool_choice.name")
    return tools.callable(required=True, parallel=False, only=[choice.name])
