"""Messages and tools in the form that a model's chat template takes."""

import hashlib
import json
from typing import Any

import msgspec

from fairlane.gateway.errors import invalid
from fairlane.gateway.output import read_inner_object
from fairlane.gateway.wire import ChatBody, ChatMessage
from fairlane.grammar.calls import CallFormat
from fairlane.tokenize.template import Conversation

Message = dict[str, Any]

_MISTRAL_ID_CHARS = 9  # its templates refuse any other length
_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write:
{example}
Its result comes back between <tool_response> and </tool_response>. If no function is needed, answer in plain text."""


def conversation_of(body: ChatBody, markup: CallFormat) -> Conversation:
    tools = msgspec.to_builtins(body.tools) if body.tools and body.tool_choice != "none" else []
    for function in (tool["function"] for tool in tools):
        function.pop("strict", None)
        function |= {"description": "", "parameters": {"type": "object", "properties": {}}} | function
    messages: list[Message] = []
    names: dict[str, str] = {}  # of the functions called so far, by the call's id
    for index, given in enumerate(body.messages):
        for call in given.tool_calls:
            names[call.id] = call.function.name
        message = _plain(given)
        if given.role == "tool":
            if given.tool_call_id not in names:
                param = f"messages[{index}].tool_call_id"
                raise invalid(param, f"{param} must be the id of a call in an earlier assistant message")
            _add_result(messages, message | {"name": names[given.tool_call_id]}, given.tool_call_id, markup)
        else:
            messages += _with_calls(message, given, index, markup) if given.tool_calls else [message]
    if markup.name == "generic" and tools:
        return Conversation(_instructed(messages, tools, markup), _options(body))
    return Conversation(messages, _options(body) | ({"tools": tools} if tools else {}))


def _options(body: ChatBody) -> dict[str, Any]:
    return dict(msgspec.to_builtins(body.chat_template_kwargs)) if body.chat_template_kwargs else {}


def _plain(given: ChatMessage) -> Message:
    text = given.content if isinstance(given.content, str) else "\n".join(part.text for part in given.content)
    message = {"role": "system" if given.role == "developer" else given.role, "content": text}
    if given.name:
        message["name"] = given.name
    if reasoning := given.reasoning or given.reasoning_content:
        message["reasoning_content"] = reasoning
    return message


def _template_id(call_id: str, markup: CallFormat) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:_MISTRAL_ID_CHARS] if markup.name == "mistral" else call_id


def _with_calls(message: Message, given: ChatMessage, index: int, markup: CallFormat) -> list[Message]:
    functions = [
        {
            "name": call.function.name,
            "arguments": read_inner_object(
                call.function.arguments, f"messages[{index}].tool_calls[{number}].function.arguments"
            ),
        }
        for number, call in enumerate(given.tool_calls)
    ]
    if markup.name in ("generic", "granite"):  # their templates write only a message's content
        before = message["content"] and message["content"] + "\n"
        return [message | {"content": before + _written(functions, markup)}]
    calls = [
        {"id": _template_id(call.id, markup), "type": "function", "function": function}
        for call, function in zip(given.tool_calls, functions, strict=True)
    ]
    if markup.name == "llama3":  # its template takes one call a message
        return [message | {"tool_calls": [call]} for call in calls]
    return [message | {"tool_calls": calls}]


def _written(functions: list[Message], markup: CallFormat) -> str:
    """Calls as the model writes them."""
    trigger, lead = next(iter(markup.leads.items()))
    calls = (
        function["name"]
        + markup.before_arguments
        + json.dumps(function["arguments"], ensure_ascii=False, separators=(",", ":"))
        for function in functions
    )
    return trigger + lead + markup.between.join(calls) + markup.closing


def _add_result(messages: list[Message], result: Message, call_id: str, markup: CallFormat) -> None:
    if markup.name != "generic":
        messages.append(result | {"tool_call_id": _template_id(call_id, markup)})
        return
    text = f"<tool_response>\n{result['content']}\n</tool_response>"
    if messages[-1]["role"] == "user":  # some templates insist that roles alternate
        text = f"{messages.pop()['content']}\n{text}"
    messages.append({"role": "user", "content": text})


def _instructed(messages: list[Message], tools: list[Message], markup: CallFormat) -> list[Message]:
    text = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=_written([{"name": "FUNCTION", "arguments": {"PARAMETER": "VALUE"}}], markup),
    )
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
