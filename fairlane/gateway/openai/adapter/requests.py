"""Translates OpenAI's request bodies into the pipeline's generation requests."""

from typing import Any

import msgspec

from fairlane.engine_api import SERVICE_TIERS, ServiceTier
from fairlane.gateway.errors import GatewayError, invalid, missing, one_of, shorten
from fairlane.gateway.inference.history import ChatHistory, join_parts
from fairlane.gateway.inference.tools import ANY_OBJECT, ToolSet, to_schema
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.openai.protocol import (
    BaseRequest,
    ChatCompletionRequest,
    ChatMessage,
    CompletionRequest,
    RequestedTier,
    SharedFields,
)
from fairlane.gateway.openai.protocol_tools import CustomTool, StructuredOutputs, Tool, ToolChoice
from fairlane.gateway.pipeline.request import (
    ChatInput,
    FieldName,
    GenerationRequest,
    RequestContext,
    SamplingOptions,
    TextInput,
)
from fairlane.grammar.spec import AnswerConstraint, Choices, CustomGrammar, OutputSpec, Regex, Tools
from fairlane.parsers.tool_format import Message
from fairlane.prices import find_price

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions
_SERVICE_TIERS: dict[str, ServiceTier] = {"priority": "priority", "fast": "priority", "flex": "flex"}


def to_generation_request(body: ChatCompletionRequest | CompletionRequest) -> GenerationRequest:
    field_names: dict[FieldName, str] = {}
    if isinstance(body, ChatCompletionRequest):
        tools = _tool_set(body)
        output = OutputSpec(_answer(body), _callable_tools(tools, body))
        given: ChatInput | TextInput = _chat_input(body, tools)
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        sampling = _sampling(body, body.max_completion_tokens or body.max_tokens, None, top_logprobs)
        field_names["prompt"] = "messages"
        if body.max_completion_tokens:
            field_names["max_tokens"] = "max_completion_tokens"
    else:
        output = OutputSpec(_answer(body))
        given = _text_input(body)
        sampling = _sampling(body, body.max_tokens, _COMPLETION_MAX_TOKENS, body.logprobs)
    return GenerationRequest(
        model=body.model,
        input=given,
        sampling=sampling,
        output=output,
        n=body.n,
        skip_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
        field_names=field_names,
    )


def requested_tier(name: RequestedTier) -> ServiceTier | None:
    return None if name == "auto" else _SERVICE_TIERS.get(name, "default")


def tier_fields(context: RequestContext) -> dict[str, str | None]:
    """A batch line names the tier whose price it is billed at. OpenAI's types allow no `batch` in `service_tier`."""
    if context.tier in SERVICE_TIERS:
        return {"service_tier": context.tier}
    found = find_price(context.price_tables, context.stats.priced_as, context.tier)
    billed = found.tier if found else "default"
    return {"service_tier": billed if billed in SERVICE_TIERS else None, "billed_tier": billed}


def shared_sampling(body: SharedFields) -> SamplingOptions:
    return SamplingOptions(
        min_tokens=body.min_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        seed=body.seed,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        ignore_eos=body.ignore_eos,
        processor_arguments=body.vllm_xargs,
    )


def _sampling(
    body: BaseRequest, max_tokens: int | None, default_max_tokens: int | None, top_logprobs: int | None
) -> SamplingOptions:
    for key in body.logit_bias:
        if not (key.isascii() and key.isdigit() and len(key) <= 10):
            raise invalid("logit_bias", f"logit_bias has the key {shorten(key)!r}. Its keys must be token ids.")
    return msgspec.structs.replace(
        shared_sampling(body),
        max_tokens=max_tokens,
        default_max_tokens=default_max_tokens,
        logit_bias={int(key): bias for key, bias in body.logit_bias.items()},
        stop_token_ids=body.stop_token_ids,
        top_logprobs=top_logprobs,
        prompt_logprobs=body.prompt_logprobs,
    )


def _text_input(body: CompletionRequest) -> TextInput:
    is_one_prompt = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts: Any = [body.prompt] if is_one_prompt else body.prompt
    return TextInput(prompts=prompts, echo=body.echo, add_special_tokens=body.add_special_tokens)


def _chat_input(body: ChatCompletionRequest, tools: ToolSet) -> ChatInput:
    named_schema = body.response_format.json_schema if body.response_format else None
    return ChatInput(
        messages=_messages(body.messages),
        tools=tools.shown,
        template_variables=msgspec.to_builtins(body.chat_template_kwargs) if body.chat_template_kwargs else {},
        # The server's default applies to response_format, and not to structured_outputs.
        schema_in_prompt=body.schema_in_prompt if named_schema else bool(body.schema_in_prompt),
        schema_description=(named_schema.description or "") if named_schema else "",
        add_special_tokens=body.add_special_tokens,
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=body.continue_final_message,
        reasoning_effort=body.reasoning_effort,
        thinking_token_budget=body.thinking_token_budget,
    )


def _messages(given: list[ChatMessage]) -> list[Message]:
    history = ChatHistory()
    for index, message in enumerate(given):
        content = message.content
        text = join_parts(part.text for part in content) if isinstance(content, list) else content
        if message.role == "tool":
            history.add_result(message.tool_call_id, text or "", f"messages[{index}].tool_call_id")
            continue
        history.add(message.role, text, name=message.name, reasoning=message.reasoning or message.reasoning_content)
        for number, call in enumerate(message.tool_calls):
            param = f"messages[{index}].tool_calls[{number}].{call.type}"
            if call.type == "custom" and call.custom:
                history.add_custom_call(call.id, call.custom.name, call.custom.input)
            elif call.type == "function" and call.function:
                arguments = history.parse_arguments(call.function.arguments, f"{param}.arguments")
                history.add_call(call.id, call.function.name, arguments)
            else:
                raise missing(param)
    return history.messages


def _answer(body: BaseRequest) -> AnswerConstraint | None:
    response_format = body.response_format
    param = "response_format.json_schema"
    if response_format and (response_format.type == "json_schema") != (response_format.json_schema is not None):
        raise invalid(param, f"{param} is required when the type is json_schema, and not allowed otherwise.")
    if response_format is None or response_format.type == "text":
        return to_constraint(body.structured_outputs) if body.structured_outputs else None
    if body.structured_outputs:
        raise invalid("structured_outputs", "Give only one of structured_outputs and response_format.")
    if (named := response_format.json_schema) is None:
        return to_schema("response_format", ANY_OBJECT, strict=True)
    return to_schema(f"{param}.schema", ANY_OBJECT if named.schema is None else named.schema, strict=named.strict)


def to_constraint(options: StructuredOutputs) -> AnswerConstraint:
    given = {name: value for name, value in msgspec.structs.asdict(options).items() if value is not None}
    if len(given) != 1:
        message = f"structured_outputs must have exactly one of {one_of(options.__struct_fields__)}."
        raise invalid("structured_outputs", message)
    ((name, value),) = given.items()
    param = f"structured_outputs.{name}"
    match name:
        case "regex":
            return Regex(param, value)
        case "choice":
            return Choices(param, tuple(value))
        case "grammar":
            return CustomGrammar(param, value)
        case "json_object":
            return to_schema(param, ANY_OBJECT, strict=True)
    try:
        schema = decode_object(value.encode(), subject=param) if isinstance(value, str) else value
    except GatewayError as error:
        raise invalid(param, error.message) from error
    return to_schema(param, schema, strict=True)


def _tool_set(body: ChatCompletionRequest) -> ToolSet:
    tools = ToolSet()
    for index, (tool, raw) in enumerate(zip(body.tools, body.raw_tools, strict=True)):
        param = f"tools[{index}].{tool.type}"
        if tool.type == "custom" and (custom := tool.custom):
            grammar = _custom_grammar(custom, f"{param}.format.grammar")
            tools.add_custom(custom.name, custom.description or "", grammar, name_param=f"{param}.name")
        elif tool.type == "function" and tool.function:
            tools.add_function(raw, name_param=f"{param}.name", schema_param=f"{param}.parameters")
        else:
            raise missing(param)
    return tools


def _custom_grammar(tool: CustomTool, param: str) -> Regex | CustomGrammar | None:
    if tool.format is None or tool.format.type == "text":
        return None
    if (grammar := tool.format.grammar) is None:
        raise missing(param)
    return (Regex if grammar.syntax == "regex" else CustomGrammar)(f"{param}.definition", grammar.definition)


def _callable_tools(tools: ToolSet, body: ChatCompletionRequest) -> Tools | None:
    choice = body.tool_choice
    parallel = body.parallel_tool_calls
    if isinstance(choice, str):
        return None if choice == "none" else tools.callable(required=choice == "required", parallel=parallel)
    if choice.type != "allowed_tools":
        return tools.callable(required=True, parallel=False, only=[_name(choice, "tool_choice")])
    if (allowed := choice.allowed_tools) is None:
        raise missing("tool_choice.allowed_tools")
    names = [_name(tool, f"tool_choice.allowed_tools.tools[{index}]") for index, tool in enumerate(allowed.tools)]
    return tools.callable(required=allowed.mode == "required", parallel=parallel, only=names)


def _name(tool: Tool | ToolChoice, param: str) -> str:
    if named := tool.custom if tool.type == "custom" else tool.function:
        return named.name
    raise missing(f"{param}.{tool.type}")
