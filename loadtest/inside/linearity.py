"""Whether a request's CPU time and memory are linear in its size: each input is run at a size and at ten times it."""

import asyncio
import gc
import json
import sys
import threading
import time
import tracemalloc
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Final, NamedTuple

import click

from fairlane.engine_api import Usage
from fairlane.gateway.inference.call import Delivery
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.openai.adapter.call import CompletionCall
from fairlane.gateway.openai.adapter.requests import to_generation_request
from fairlane.gateway.openai.protocol import CHAT_PATH, COMPLETIONS_PATH, StreamOptions, parse_request
from fairlane.gateway.pipeline.events import ChoiceDelta, Event, Finished, Output, TokenLogprob
from fairlane.gateway.pipeline.preprocess import conversations
from fairlane.gateway.pipeline.request import ChatInput, GenerationRequest, RequestContext
from fairlane.grammar.reply_grammar import ReplyGrammar
from fairlane.grammar.runtime import GrammarRuntime
from fairlane.grammar.spec import OutputSpec, Schema, SchemaHints, Tools
from fairlane.model_folder import find_model
from fairlane.parsers.hermes import Hermes
from fairlane.parsers.parser import ReplyParser
from fairlane.parsers.reasoning import THINK
from fairlane.parsers.registry import detect_formats
from fairlane.parsers.reply_format import ReplyFormat
from fairlane.tenancy.records import Tenant
from fairlane.tokenize.chunked_encoder import PromptTooLong
from fairlane.tokenize.detokenizer import Detokenizer
from fairlane.tokenize.encoder import PromptEncoder, load_encoder

_MAX_RATIO: Final = 25  # linear is 10, and quadratic 100
_MIN_JUDGED_S: Final = 0.02  # smaller figures are mostly noise
_MIN_JUDGED_BYTES: Final = 1 << 20
_USER: Final = {"role": "user", "content": "Hello"}

Work = Callable[[], object]


class _Case(NamedTuple):
    name: str
    size: int  # the larger of the two, at or near the limit
    prepare: Callable[[int], Work]


class _Cost(NamedTuple):
    cpu_s: float
    peak_bytes: int
    gil_s: float


def _calls(count: int, arguments: str = "{}") -> dict[str, Any]:
    calls = [{"id": "c", "function": {"name": "f", "arguments": arguments}}] * count
    return {"role": "assistant", "tool_calls": calls}


def _tools(count: int, **parameters: Any) -> list[dict[str, Any]]:
    schema = {"type": "object", "properties": {"city": {"type": "string"}}} | parameters
    return [{"type": "function", "function": {"name": f"tool_{n}", "parameters": schema}} for n in range(count)]


def _said(content: Any) -> dict[str, Any]:
    return {"messages": [_USER | {"content": content}]}


_PROMPTS: Final[dict[str, tuple[int, Callable[[int], dict[str, Any]]]]] = {
    "message: bytes of words": (4_000_000, lambda n: _said("some words" * (n // 10))),
    "message: bytes without a space": (4_000_000, lambda n: _said("-" * n)),
    "message: bytes of special tokens": (1_000_000, lambda n: _said("<|im_end|>" * (n // 10))),
    "message: text parts": (90_000, lambda n: _said([{"type": "text", "text": "a"}] * n)),
    "messages": (4090, lambda n: {"messages": [_USER] * n}),
    "tool results with an emoji": (
        4090,
        lambda n: {
            "messages": [_USER, _calls(1), *[{"role": "tool", "tool_call_id": "c", "content": "x" * 950 + "😀"}] * n]
        },
    ),
    "past calls": (56_000, lambda n: {"messages": [_USER, *[_calls(400)] * (n // 400)]}),
    "past call: values": (290_000, lambda n: {"messages": [_USER, _calls(1, json.dumps({"a": [0.1] * n}))]}),
    "past call: truncated bytes": (2_000_000, lambda n: {"messages": [_USER, _calls(1, '{"a": "' + "\\n" * (n // 2))]}),
    "tools": (510, lambda n: {"messages": [_USER], "tools": _tools(n)}),
    "tool: values": (200_000, lambda n: {"messages": [_USER], "tools": _tools(1, examples=[0.1] * n)}),
    "prompt: bytes": (4_000_000, lambda n: {"prompt": "some words" * (n // 10)}),
    "prompt: token ids, echoed": (290_000, lambda n: {"prompt": [1000] * n, "echo": True}),
    "logit_bias and stop_token_ids": (
        1020,
        lambda n: {"prompt": "a", "logit_bias": dict.fromkeys(range(n), 1), "stop_token_ids": [*range(n)]},
    ),
}
_GRAMMARS: Final[dict[str, tuple[int, Callable[[int], dict[str, Any]]]]] = {
    "compile: properties": (
        5000,
        lambda n: {"structured_outputs": {"json": {"properties": {f"key_{i}": {"type": "string"} for i in range(n)}}}},
    ),
    "compile: enum values": (10_000, lambda n: {"structured_outputs": {"json": {"enum": [f"v{i}" for i in range(n)]}}}),
    "compile: choices": (10_000, lambda n: {"structured_outputs": {"choice": [f"v{i}" for i in range(n)]}}),
    "compile: tools": (510, lambda n: {"tools": _tools(n)}),
}
# The text that begins a reply, and the token that it then repeats.
_REPLIES: Final = {
    "reply: leading blank tokens": ("", " " * 16),
    "reply: trailing blank tokens": ("Well", " " * 16),
    "reply: reasoning tokens": ("<think>", " word"),
    "reply: argument tokens": ('<tool_call>{"name": "f", "arguments": {"a": "', " internationally"),
}


def _body(fields: dict[str, Any]) -> bytes:
    return json.dumps({"model": "model"} | fields, ensure_ascii=False, separators=(",", ":")).encode()


def _request(body: bytes, *, is_chat: bool = True) -> GenerationRequest:
    return to_generation_request(parse_request(CHAT_PATH if is_chat else COMPLETIONS_PATH, body))


class _Stages:
    """Each method prepares an input, and returns the work that the server does for it."""

    def __init__(self, encoder: PromptEncoder, grammars: GrammarRuntime, context_tokens: int) -> None:
        self._encoder = encoder
        self._grammars = grammars
        self._context_tokens = context_tokens
        self._formats = detect_formats(encoder.template)

    def cases(self) -> Iterator[_Case]:
        for stage, inputs in ((self._prompt, _PROMPTS), (self._compile, _GRAMMARS)):
            for name, (size, fields) in inputs.items():
                yield _Case(name, size, partial(stage, fields))
        for name, (start, token) in _REPLIES.items():
            yield _Case(name, 50_000, partial(_parse_reply, start, token))
        yield _Case("stop: characters of 16 near matches", 250, self._match_stops)
        yield _Case("whole reply: tokens after an echo", 50_000, partial(_build_reply, 0))
        yield _Case("whole reply: tokens with 20 logprobs", 10_000, partial(_build_reply, 20))

    def _prompt(self, fields: Callable[[int], dict[str, Any]], size: int) -> Work:
        given = fields(size)
        body = _body(given)

        async def encode() -> None:
            request = _request(body, is_chat="messages" in given)
            with suppress(PromptTooLong):
                if isinstance(request.input, ChatInput):
                    variants = conversations(request.input, request.output, self._formats, "")
                    await self._encoder.encode_first(variants, self._context_tokens)
                elif isinstance(prompt := request.input.prompts[0], str):
                    await self._encoder.encode_text(prompt, self._context_tokens)
                else:
                    await self._encoder.decode(prompt)

        return lambda: asyncio.run(encode())

    def _compile(self, fields: Callable[[int], dict[str, Any]], size: int) -> Work:
        spec = _request(_body({"messages": [_USER]} | fields(size))).output
        spec = OutputSpec(spec.answer, spec.tools, self._formats.reply_format("", has_tools=bool(spec.tools)))
        backends = self._grammars.backends

        def compile_and_mask() -> None:
            grammar = ReplyGrammar(spec)
            backends.load(backends.compile(grammar.source(grammar.backend)))().mask()

        return compile_and_mask

    def _match_stops(self, chars: int) -> Work:
        stops = [f"{'x' * (chars // 2)}{letter}{'x' * (chars // 2)}" for letter in "ABCDEFGHIJKLMNOP"]
        tokens = self._encoder.tokenizer.encode("x", add_special_tokens=False).ids * 5000
        return lambda: [*map(Detokenizer(self._encoder.vocabulary, stops).push, tokens)]


def _parse_reply(start: str, token: str, count: int) -> Work:
    tools = Tools({"f": Schema("", b"{}", strict=False)}, required=False, parallel=True)
    spec = OutputSpec(None, tools, ReplyFormat(Hermes(), THINK, "optional"))

    def parse() -> None:
        parser = ReplyParser(spec, {"f": SchemaHints()})
        for text in (start, *[token] * count):
            parser.feed(text)
            parser.reply.take_delta()
        parser.flush(truncated=True)

    return parse


def _build_reply(top_logprobs: int, count: int) -> Work:
    request = _request(_body({"messages": [_USER], "logprobs": bool(top_logprobs), "top_logprobs": top_logprobs}))
    context = RequestContext(
        stats=RequestStats("POST"), tenant=Tenant("a", 0), key_id="", tier="default", aborted=asyncio.Event()
    )
    logprobs = [TokenLogprob(b" word", -1.5, [(b" word", -1.5)] * top_logprobs, 0)] if top_logprobs else []
    lease: Any = None

    async def events() -> AsyncIterator[Event]:
        yield Output([ChoiceDelta(0, "some words" * count)], Usage(), 0, None)
        for _ in range(count):
            yield Output([ChoiceDelta(0, " word", logprobs=logprobs)], Usage(), 0, None)
        yield Finished([], Usage(1, 0, count), 0, None, out_of_credit=False, lease=lease)

    async def build() -> int:
        _, reply = await CompletionCall(request, Delivery(), StreamOptions()).open(context)
        return sum(map(len, await reply.end(await reply.collect(events()))))

    return lambda: asyncio.run(build())


@contextmanager
def _gil_waits() -> Iterator[list[float]]:
    """The CPU time that passes each time that another thread asks for the GIL."""
    waits_s = [0.0]
    done = threading.Event()

    def watch() -> None:
        while not done.is_set():
            began_s = time.process_time()
            time.sleep(0.001)
            waits_s.append(time.process_time() - began_s)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield waits_s
    finally:
        done.set()
        watcher.join()


def _measure(work: Work, rounds: int) -> _Cost:
    """Times are the least of the rounds. Memory has its own round, as tracing slows the work."""
    cpu_s = []
    gil_s = []
    for _ in range(rounds):
        gc.collect()
        with _gil_waits() as waits_s:
            began_s = time.process_time()
            work()
            cpu_s.append(time.process_time() - began_s)
        gil_s.append(max(waits_s))
    tracemalloc.start()
    try:
        work()
        return _Cost(min(cpu_s), tracemalloc.get_traced_memory()[1], min(gil_s))
    finally:
        tracemalloc.stop()


def _is_superlinear(small: _Cost, large: _Cost) -> bool:
    is_slow = large.cpu_s > max(_MIN_JUDGED_S, _MAX_RATIO * small.cpu_s)
    return is_slow or large.peak_bytes > max(_MIN_JUDGED_BYTES, _MAX_RATIO * small.peak_bytes)


@click.command(context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The model whose tokenizer is used.")
@click.option("--chat-template", type=click.Path(exists=True), help="A chat template to use in place of the model's.")
@click.option("--context-tokens", type=click.IntRange(min=1), default=131_072, help="Longer prompts are refused.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Times that each input is timed.")
@click.option("--only", default="", help="Run only the inputs whose names contain this text.")
def linearity(model: str, chat_template: str | None, context_tokens: int, rounds: int, only: str) -> None:
    """CPU time, Python's peak memory and the longest wait for the GIL at each limit, and their ratios to a tenth of it.

    Fails if a ratio is over 25. The server compiles in other processes, so those rows do not hold its GIL.
    """
    superlinear = []
    with closing(load_encoder(find_model(model, weights=False), 1, chat_template)) as encoder:
        end_tokens = [min(encoder.vocabulary.special_ids)]
        grammars = GrammarRuntime(encoder.tokenizer, encoder.vocabulary, encoder.tokenizer.get_vocab_size(), end_tokens)
        sys.setswitchinterval(0.001)  # these two as in the server
        gc.freeze()
        click.echo(f"{'input':38}{'size':>10}{'CPU ms':>9}{'ratio':>7}{'MiB':>8}{'ratio':>7}{'GIL ms':>8}")
        for name, size, prepare in _Stages(encoder, grammars, context_tokens).cases():
            if only in name:
                small, large = (_measure(prepare(each), rounds) for each in (size // 10, size))
                click.echo(
                    f"{name:38}{size:10,}{1000 * large.cpu_s:9.1f}{large.cpu_s / small.cpu_s:7.1f}"
                    f"{large.peak_bytes / 2**20:8.1f}{large.peak_bytes / small.peak_bytes:7.1f}"
                    f"{1000 * large.gil_s:8.1f}"
                )
                superlinear += [name] if _is_superlinear(small, large) else []
    if superlinear:
        raise click.ClickException(f"not linear: {'; '.join(superlinear)}")
