"""Checks a request against the served model, and prepares its prompts' token ids, its sampling and its grammar."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from fairlane.config import Settings
from fairlane.engine_api import ProcessorUse, SamplingParams
from fairlane.gateway.errors import GatewayError, invalid
from fairlane.gateway.pipeline.logits_processors import LogitsProcessors
from fairlane.gateway.pipeline.prompt_limit import PromptLimit
from fairlane.gateway.pipeline.request import ChatInput, FieldName, GenerationRequest, RequestContext, TextInput
from fairlane.gateway.pipeline.sampling import check_token_ids, resolve_sampling, resolve_stops
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.gateway.pipeline.structured_output import Constraints, StructuredOutput, check_grammar_size
from fairlane.grammar.spec import OutputSpec, Schema
from fairlane.parsers.prompt import conversation_variants
from fairlane.parsers.registry import ChatFormats
from fairlane.parsers.reply_format import ReplyFormat
from fairlane.tokenize.chat_template import ChatTemplateError, Conversation, PromptEnding
from fairlane.tokenize.chunked_encoder import PromptTooLong

MIN_COUNTED_TOKENS = 1 << 18  # that a prompt may have if it is only counted, or twice the context if that is more

_PROMPT_TAIL_TOKENS = 24  # in which a chat template may open the reasoning, or open and close it
_MAX_TEMPLATE_ERROR_CHARS = 300
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # chat templates' names for one variable
# Shown one of these, a small model writes a schema instead of its answer.
_EMPTY_SCHEMAS = (b"true", b"{}", b'{"type":"object"}')


class Prompt(Struct, frozen=True):
    tokens: Sequence[int]
    sampling: SamplingParams
    echo: str = ""  # text that each of its choices begins with


class PreparedRequest(Struct, frozen=True):
    request: GenerationRequest
    prompts: Sequence[Prompt]
    stops: Sequence[str]
    constraints: Constraints

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)


class Preprocessor:
    def __init__(
        self, model: ServedModel, structured_output: StructuredOutput, processors: LogitsProcessors, settings: Settings
    ) -> None:
        self._processors = processors
        self._model = model
        self._structured_output = structured_output
        self._max_choices = min(settings.max_choices, settings.max_tenant_queue_depth)
        self._schema_in_prompt = settings.schema_in_prompt

    def validate(self, request: GenerationRequest) -> None:
        """The checks that need no tokenizing."""
        if request.choice_count > self._max_choices:
            param = request.param("prompt" if request.prompt_count > self._max_choices else "n")
            message = (
                f"{param} is too large: the request asks for {request.choice_count:,} choices in all, "
                f"and the limit is {self._max_choices:,}."
            )
            raise invalid(param, message)
        self._processors.check_keys(request.sampling.processor_arguments)
        if request.output.tools and self._model.formats.tool_format is None:
            param = request.param("tools")
            message = (
                f"{param} cannot be used with this model, because its tool-call format is not recognised. "
                "The server's operator can name the format with --tool-call-parser."
            )
            raise invalid(param, message, "unsupported_parameter")
        if isinstance(request.input, ChatInput) and request.input.continue_final_message:
            _check_prefill(request, request.input, self._model.formats)
        if request.output.is_constrained:
            _check_stopping_under_grammar(request)
            check_grammar_size(request.output.param, msgspec.msgpack.encode(request.output))

    async def prepare(
        self, request: GenerationRequest, context: RequestContext, limit: PromptLimit | None = None
    ) -> PreparedRequest:
        if limit and limit.tokens >= self._model.context_tokens:
            limit = None
        tenant_id = context.tenant.id
        queue = context.queue
        stops = resolve_stops(request, self._model)
        if isinstance(request.input, ChatInput):
            prompt, spec = await self._chat_prompt(request, request.input, stops, limit, queue)
            prompts = [prompt]
        else:
            prompts = await self._text_prompts(request, request.input, stops, limit, queue)
            spec = request.output
        if processors := await self._processors.prepare(request.sampling.processor_arguments, queue):
            prompts = [_with_processors(prompt, processors) for prompt in prompts]
        constraints = Constraints(spec)
        if spec.is_constrained:
            began_s = time.monotonic()
            constraints = await self._structured_output.compile(tenant_id, spec, request.choice_count)
            context.stats.grammar_s = time.monotonic() - began_s
        if (budget_tokens := _reasoning_budget(request, spec)) is not None:
            param = request.param("thinking_token_budget")
            constraints = self._structured_output.limit_reasoning(
                constraints, budget_tokens, request.choice_count, param
            )
        return PreparedRequest(request, prompts, stops, constraints)

    async def tokenize(self, request: GenerationRequest, queue: str) -> Sequence[int]:
        given = request.input
        limit = max(MIN_COUNTED_TOKENS, 2 * self._model.context_tokens)
        try:
            if isinstance(given, TextInput):
                return await self._encode_text(given, given.prompts[0], limit, queue)
            note = schema_note(given, request.output, by_default=self._schema_in_prompt)
            tokens = await self._encode_chat(request, given, note, limit, queue)
        except PromptTooLong as error:
            raise too_long_to_count(request.param("prompt"), limit) from error
        return self._model.encoder.add_special_tokens(tokens) if given.add_special_tokens else tokens

    async def _chat_prompt(
        self, request: GenerationRequest, chat: ChatInput, stops: Sequence[str], limit: PromptLimit | None, queue: str
    ) -> tuple[Prompt, OutputSpec]:
        """Also returns the output spec with the reply's format, which depends on how the prompt ends."""
        encoder = self._model.encoder
        formats = self._model.formats
        note = schema_note(chat, request.output, by_default=self._schema_in_prompt)
        try:
            with self._refusing_too_long(request, limit) as counted_tokens:
                tokens = await self._encode_chat(request, chat, note, counted_tokens, queue)
            tail = encoder.vocabulary.decode(tokens[-_PROMPT_TAIL_TOKENS:]) if formats.reasoning else ""
            if chat.add_special_tokens:
                tokens = encoder.add_special_tokens(tokens)
            # The markers of reasoning and of tool calls are left for the reply's parser to read.
            prompt = self._prompt(request, tokens, [stop for stop in stops if stop not in formats.markers], limit)
        except GatewayError as error:
            if note and error.code == "context_length_exceeded":
                hint = f"The prompt includes the schema; set {request.param('schema_in_prompt')} to false to omit it."
                message = f"{error.message} {hint}"
                raise GatewayError(
                    400, message, param=request.param("prompt"), code=error.code, limit=error.limit
                ) from error
            raise
        prefill = chat.messages[-1]["content"] if chat.continue_final_message else None
        reply_format = formats.reply_format(tail, has_tools=bool(request.output.tools), prefill=prefill)
        return prompt, msgspec.structs.replace(request.output, format=reply_format)

    async def _encode_chat(
        self, request: GenerationRequest, chat: ChatInput, note: str, limit: int, queue: str
    ) -> list[int]:
        model = self._model
        # A template may leave out most of an assistant's message, such as its reasoning.
        shown_chars = sum(len(message["content"]) for message in chat.messages if message["role"] != "assistant")
        variants = conversations(chat, request.output, model.formats, note)
        try:
            model.encoder.check_length(shown_chars, limit)
            return await model.encoder.encode_first(variants, limit, tenant=queue)
        except ChatTemplateError as error:
            message = f"The model's chat template refused these messages: {str(error)[:_MAX_TEMPLATE_ERROR_CHARS]}"
            raise invalid(request.param("prompt"), message) from error

    async def _encode_text(self, text: TextInput, prompt: str | Sequence[int], limit: int, queue: str) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        encoder = self._model.encoder
        tokens = await encoder.encode_text(prompt, limit, tenant=queue)
        return encoder.add_special_tokens(tokens) if text.add_special_tokens else tokens

    async def _text_prompts(
        self, request: GenerationRequest, text: TextInput, stops: Sequence[str], limit: PromptLimit | None, queue: str
    ) -> list[Prompt]:
        encoder = self._model.encoder
        prompts = []
        for given in text.prompts:
            with self._refusing_too_long(request, limit) as counted_tokens:
                tokens = await self._encode_text(text, given, counted_tokens, queue)
            prompt = self._prompt(request, tokens, stops, limit)
            if text.echo:
                echo = given if isinstance(given, str) else await encoder.decode(given, tenant=queue)
                prompt = msgspec.structs.replace(prompt, echo=echo)
            prompts.append(prompt)
        return prompts

    def _prompt(
        self, request: GenerationRequest, tokens: Sequence[int], stops: Sequence[str], limit: PromptLimit | None
    ) -> Prompt:
        param = request.param("prompt")
        if not tokens:
            raise invalid(param, f"{param} is empty. It needs at least one token.")
        if limit and len(tokens) > limit.tokens:
            raise limit.refusal(param, len(tokens))
        reply_tokens = 0 if request.sampling.max_tokens == 0 else 1
        if len(tokens) + reply_tokens > self._model.context_tokens:
            raise self._too_long(request, len(tokens))
        check_token_ids((min(tokens), max(tokens)), param, self._model)
        return Prompt(tokens, resolve_sampling(request, len(tokens), stops, self._model))

    @contextmanager
    def _refusing_too_long(self, request: GenerationRequest, limit: PromptLimit | None) -> Iterator[int]:
        """Yields the tokens after which the encoder may give up."""
        context_tokens = self._model.context_tokens
        try:
            yield min(limit.counted_tokens, context_tokens) if limit else context_tokens
        except PromptTooLong as error:
            raise (limit.refusal(request.param("prompt"), None) if limit else self._too_long(request, None)) from error

    def _too_long(self, request: GenerationRequest, prompt_tokens: int | None) -> GatewayError:
        """`prompt_tokens` is None if the tokenizer gave up counting."""
        param = request.param("prompt")
        limit = self._model.context_tokens
        # LiteLLM, LangChain and Claude Code recognise this wording, and read the two numbers.
        size = f"{prompt_tokens} tokens > {limit - 1} maximum" if prompt_tokens else f"over {limit} tokens"
        message = (
            f"The prompt is too long: {size}. The maximum context length is {limit:,} tokens for prompt and reply "
            f"together. Shorten {param}."
        )
        return invalid(param, message, "context_length_exceeded")


def conversations(chat: ChatInput, spec: OutputSpec, formats: ChatFormats, note: str) -> Iterator[Conversation]:
    """The forms of a conversation to offer the chat template, best first. Tools that cannot be called are left out."""
    tools = chat.tools if spec.tools else []
    ending: PromptEnding = "generation_prompt" if chat.add_generation_prompt else "closed"
    if chat.continue_final_message:
        ending = "continued"
    return conversation_variants(formats, chat.messages, tools, _template_variables(chat), note, ending)


def schema_note(chat: ChatInput, spec: OutputSpec, *, by_default: bool) -> str:
    """The text that shows the model its answer's schema, or nothing."""
    is_shown = by_default if chat.schema_in_prompt is None else chat.schema_in_prompt
    if not (is_shown and isinstance(spec.answer, Schema)) or (spec.tools and spec.tools.required):
        return ""
    if spec.answer.source in _EMPTY_SCHEMAS:
        return ""
    lines = ["Give your answer as JSON that follows this JSON Schema:", spec.answer.source.decode()]
    return "\n".join([*lines, chat.schema_description] if chat.schema_description else lines)


def _with_processors(prompt: Prompt, processors: Sequence[ProcessorUse]) -> Prompt:
    if not prompt.sampling.max_tokens:
        return prompt
    return msgspec.structs.replace(prompt, sampling=replace(prompt.sampling, processors=processors))


def _template_variables(chat: ChatInput) -> dict[str, Any]:
    """As in vLLM, a reasoning effort also switches thinking on or off, unless the request's own variables do."""
    given = chat.template_variables
    if chat.reasoning_effort is None:
        return {**given}
    switches = () if any(name in given for name in _THINKING_SWITCHES) else _THINKING_SWITCHES
    return {
        **dict.fromkeys(switches, chat.reasoning_effort != "none"),
        **given,
        "reasoning_effort": chat.reasoning_effort,
    }


def _reasoning_budget(request: GenerationRequest, spec: OutputSpec) -> int | None:
    """None if there is no limit, or no reasoning. The effort "none" is a budget of 0 where the template ignores it."""
    chat = request.input
    if not (
        isinstance(chat, ChatInput) and isinstance(spec.format, ReplyFormat) and spec.format.reasoning_endings(spec)
    ):
        return None
    is_switched_on = any(chat.template_variables.get(name) for name in _THINKING_SWITCHES)
    return 0 if chat.reasoning_effort == "none" and not is_switched_on else chat.thinking_token_budget


def _check_prefill(request: GenerationRequest, chat: ChatInput, formats: ChatFormats) -> None:
    param = request.param("continue_final_message")
    final = chat.messages[-1]
    if final["content"] is None or final.get("tool_calls") or final["role"] not in ("assistant", "user"):
        message = (
            "The final message can be continued only if it is the assistant's or the user's text, with no tool calls."
        )
        raise invalid(param, message)
    if request.output.answer and formats.answer_in(final["content"]):
        message = (
            f"A prefilled answer cannot be continued under {request.output.param}, which constrains the answer from "
            "its first character. Remove one of the two."
        )
        raise invalid(param, message, "unsupported_parameter")


def _check_stopping_under_grammar(request: GenerationRequest) -> None:
    """Each of these could end a document early, or keep a finished one from ending."""
    names: list[FieldName] = ["ignore_eos", "min_tokens", "stop_token_ids"]
    if request.output.answer:
        names.append("stop")
    for name in names:
        if getattr(request.sampling, name):
            param = request.param(name)
            message = f"{param} cannot be used with {request.output.param}, which decides where the reply ends."
            raise invalid(param, message, "unsupported_parameter")


def too_long_to_count(param: str, limit: int) -> GatewayError:
    message = f"The prompt is too long: over {limit} tokens, which is the most that can be counted."
    return invalid(param, message, "context_length_exceeded")
