"""Translates the pipeline's events into OpenAI's completions, whole or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import msgspec

from fairlane.gateway.inference.call import Document
from fairlane.gateway.inference.json_parts import EncodedArray, encode_in_parts
from fairlane.gateway.openai.adapter import logprobs as formats
from fairlane.gateway.openai.adapter.requests import tier_fields
from fairlane.gateway.pipeline.events import ChoiceDelta, ChoiceFinish, Finished, Output, TokenLogprob
from fairlane.gateway.pipeline.request import ChatInput, GenerationRequest, RequestContext
from fairlane.gateway.pipeline.scored_tokens import ScoredTokens
from fairlane.parsers.parsed_reply import ToolCall


@dataclass
class _Collected:
    """A choice's deltas so far. Texts stay in pieces, as adding to a string copies it."""

    index: int
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: dict[int, tuple[str, list[str]]] = field(default_factory=dict)  # the name, and the arguments
    logprobs: dict[str, EncodedArray] = field(default_factory=dict)
    scored: list[ScoredTokens] = field(default_factory=list)
    finish_reason: ChoiceFinish | None = None

    def add(self, delta: ChoiceDelta) -> None:
        if delta.prompt_logprobs:
            self.scored.append(delta.prompt_logprobs)
        self.text.append(delta.text)
        self.reasoning.append(delta.reasoning)
        for index, part in delta.tool_calls.items():
            self.tool_calls.setdefault(index, (part.name, []))[1].append(part.arguments)
        self.finish_reason = delta.finish_reason

    def joined(self) -> ChoiceDelta:
        calls = {index: ToolCall(name, "".join(pieces)) for index, (name, pieces) in self.tool_calls.items()}
        return ChoiceDelta(self.index, "".join(self.text), "".join(self.reasoning), calls, [], self.finish_reason)


class ResponseBuilder(ABC):
    """For a whole response, `add` the deltas and call `whole_in_parts`. For a stream, use the three chunk methods."""

    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    _SCORES_EACH_CHOICE: ClassVar[bool]  # or else `prompt_logprobs` is beside the choices
    _EXTRA_LOGPROB_FIELDS: ClassVar[Document] = {}

    def __init__(self, request: GenerationRequest, context: RequestContext, *, include_usage: bool) -> None:
        self._choice_count = request.choice_count
        self._has_logprobs = request.sampling.top_logprobs is not None
        self._echo_logprobs = request.echo_logprobs
        self._prompt_logprobs = request.sampling.prompt_logprobs
        self._include_usage = include_usage
        context.stats.response_id = self._ID_PREFIX + context.stats.request_id
        self._context = context
        self._fields: dict[str, Any] = {
            "id": context.stats.response_id,
            "object": self._OBJECT,
            "created": int(time.time()),
        }
        self._collected: dict[int, _Collected] = {}

    def begin(self, model: str) -> None:
        """Before any other method, once the request has been routed."""
        self._fields |= {"model": model, **tier_fields(self._context)}
        usage = {"usage": None} if self._include_usage else {}
        self._chunk_fields = self._fields | {"object": self._CHUNK_OBJECT} | usage

    def add(self, deltas: Iterable[ChoiceDelta]) -> None:
        """Logprobs are encoded as they come, so as not to stall the event loop. A prompt's stay compact until sent."""
        for delta in deltas:
            collected = self._collected.setdefault(delta.index, _Collected(delta.index))
            collected.add(delta)
            for name, items in self._logprobs(delta).items():
                array = collected.logprobs.setdefault(name, EncodedArray())
                for item in items:
                    array.append(item)

    def whole_in_parts(self, finished: Finished) -> Iterator[bytes]:
        """It is encoded as it is read. A small response has a single part."""
        document = self._fields | {"choices": self._whole_choices(), "usage": self.usage(finished)} | finished.notices
        if not self._SCORES_EACH_CHOICE:
            document |= self._whole_prompt_logprobs(self._collected[0])
        return encode_in_parts(document)

    def first_chunks(self) -> list[Document]:
        return []

    def chunk(self, delta: ChoiceDelta) -> Document:
        scored = delta.prompt_logprobs
        logprobs = self._logprobs(delta)
        if scored and self._echo_logprobs is not None:
            logprobs = {name: formats.echo_column(name, self._echo_logprobs, scored) for name in logprobs}
        choice = self._choice(delta, logprobs, whole=False)
        chunk = self._chunk_fields | {"choices": [choice]}
        if scored and self._prompt_logprobs is not None:
            holder = choice if self._SCORES_EACH_CHOICE else chunk
            holder["prompt_logprobs"] = formats.prompt_logprobs(self._prompt_logprobs, scored)
        return chunk

    def last_chunks(self, finished: Finished) -> list[Document]:
        if not self._include_usage:
            return []
        return [self._chunk_fields | {"choices": [], "usage": self.usage(finished)} | finished.notices]

    def usage(self, output: Output) -> Document:
        usage = output.usage
        document = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if output.reasoning_tokens:
            document["completion_tokens_details"] = {"reasoning_tokens": output.reasoning_tokens}
        return document

    def _whole_choices(self) -> Iterator[Document]:
        for _, collected in sorted(self._collected.items()):
            choice = self._choice(collected.joined(), self._whole_logprobs(collected), whole=True)
            yield choice | self._whole_prompt_logprobs(collected) if self._SCORES_EACH_CHOICE else choice

    def _whole_logprobs(self, collected: _Collected) -> Document:
        if self._echo_logprobs is None:
            return collected.logprobs
        return {
            name: _one_array(map(partial(formats.echo_column, name, self._echo_logprobs), collected.scored), generated)
            for name, generated in collected.logprobs.items()
        }

    def _whole_prompt_logprobs(self, collected: _Collected) -> Document:
        if self._prompt_logprobs is None:
            return {}
        runs = map(partial(formats.prompt_logprobs, self._prompt_logprobs), collected.scored)
        return {"prompt_logprobs": _one_array(runs, EncodedArray())}

    def _logprobs(self, delta: ChoiceDelta) -> formats.Columns:
        return self._format_logprobs(delta.logprobs) if self._has_logprobs else {}

    def _choice(self, delta: ChoiceDelta, logprobs: Document, *, whole: bool) -> Document:
        return {
            "index": delta.index,
            **self._content(delta, whole=whole),
            "logprobs": logprobs | self._EXTRA_LOGPROB_FIELDS if self._has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    @abstractmethod
    def _content(self, delta: ChoiceDelta, *, whole: bool) -> Document: ...

    @abstractmethod
    def _format_logprobs(self, logprobs: list[TokenLogprob]) -> formats.Columns: ...


class _ChatBuilder(ResponseBuilder):
    _ID_PREFIX = "chatcmpl-"
    _OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"
    _SCORES_EACH_CHOICE = False
    _EXTRA_LOGPROB_FIELDS: ClassVar[Document] = {"refusal": None}

    def __init__(self, request: GenerationRequest, context: RequestContext, *, include_usage: bool) -> None:
        super().__init__(request, context, include_usage=include_usage)
        self._custom_tools = request.output.tools.custom if request.output.tools else {}
        self._custom_calls: set[tuple[int, int]] = set()  # the indexes of each one's choice, and of itself

    def first_chunks(self) -> list[Document]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk_fields | {"choices": [{"index": index, **choice}]} for index in range(self._choice_count)]

    def _content(self, delta: ChoiceDelta, *, whole: bool) -> Document:
        extras: Document = {}
        if delta.reasoning:  # clients know it by either name
            extras |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if delta.tool_calls:
            parts = delta.tool_calls.items()
            extras["tool_calls"] = [self._tool_call(delta.index, index, part, whole=whole) for index, part in parts]
        if whole:
            content = delta.text or (None if delta.tool_calls else "")
            return {"message": {"role": "assistant", "content": content, "refusal": None, **extras}}
        return {"delta": {"content": delta.text, **extras} if delta.text else extras}

    def _tool_call(self, choice_index: int, index: int, part: ToolCall, *, whole: bool) -> Document:
        if part.name in self._custom_tools:
            self._custom_calls.add((choice_index, index))
        is_custom = (choice_index, index) in self._custom_calls
        kind = "custom" if is_custom else "function"
        call: Document = {} if whole else {"index": index}
        text = {"input" if is_custom else "arguments": part.arguments}
        if not part.name:
            return call | {kind: text}
        return call | {"id": f"call_{secrets.token_hex(12)}", "type": kind, kind: {"name": part.name, **text}}

    def _format_logprobs(self, logprobs: list[TokenLogprob]) -> formats.Columns:
        return formats.chat_logprobs(logprobs)


class _CompletionBuilder(ResponseBuilder):
    _ID_PREFIX = "cmpl-"
    _OBJECT = "text_completion"
    _CHUNK_OBJECT = _OBJECT
    _SCORES_EACH_CHOICE = True

    def _content(self, delta: ChoiceDelta, *, whole: bool) -> Document:
        return {"text": delta.text}

    def _format_logprobs(self, logprobs: list[TokenLogprob]) -> formats.Columns:
        return formats.text_logprobs(logprobs)


def response_builder(
    request: GenerationRequest, context: RequestContext, *, include_usage: bool = False
) -> ResponseBuilder:
    builder = _ChatBuilder if isinstance(request.input, ChatInput) else _CompletionBuilder
    return builder(request, context, include_usage=include_usage)


def _one_array(runs: Iterable[list[Any]], rest: EncodedArray) -> Iterator[msgspec.Raw]:
    """An array for `encode_in_parts`, with the items of each run, which is made only then, and those of `rest`."""
    for run in runs:
        yield msgspec.Raw(msgspec.json.encode(run)[1:-1])
    yield from (msgspec.Raw(part.removeprefix(b",")) for part in rest.parts if part)
