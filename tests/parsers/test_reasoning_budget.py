"""A reasoning budget in each format, through the real scheduler, for a model that would reason for ever."""

from dataclasses import replace
from functools import cache, partial

import pytest

from fairlane.engine.spec_decode.drafter import Draft
from fairlane.grammar.reply_grammar import ReplyGrammar
from fairlane.grammar.runtime import GrammarRuntime
from fairlane.grammar.spec import Choices, OutputSpec, Tools
from fairlane.parsers import reasoning
from fairlane.parsers.harmony import Harmony, HarmonyReply
from fairlane.parsers.hermes import Hermes
from fairlane.parsers.parser import ReplyParser
from fairlane.parsers.reasoning_budget import ReasoningBudgetMatcher, ReasoningCounter
from fairlane.parsers.reply_format import ReplyFormat
from fairlane.tokenize.vocabulary import Vocabulary
from tests.support.bench import Bench, OverlapBench, SpeculativeBench
from tests.support.fake_runner import make_request
from tests.support.grammars import schema_of
from tests.support.tiny_tokenizers import tiny_tokenizer

END = 2
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
FORMATS = {  # each with what the model writes before and after its reasoning
    "opened by the prompt": (ReplyFormat(Hermes(), reasoning.THINK, "open"), "", "</think>"),
    "think": (ReplyFormat(Hermes(), reasoning.THINK, "optional"), "<think>", "</think>"),
    "granite": (ReplyFormat(Hermes(), reasoning.GRANITE, "optional"), "<think>", "</think>"),
    "gemma4": (ReplyFormat(Hermes(), reasoning.GEMMA4, "optional"), "<|channel>thought\n", "<channel|>"),
    "harmony": (HarmonyReply(Harmony()), ANALYSIS, FINAL),
}
MARKERS = [*reasoning.GRANITE.markers, *reasoning.GEMMA4.markers, *Harmony.markers]
each_format = pytest.mark.parametrize("name", FORMATS)
each_tokenizer = pytest.mark.parametrize("has_marker_tokens", [True, False], ids=["marker tokens", "plain markers"])


@cache
def runtime_with(has_marker_tokens):
    tokenizer = tiny_tokenizer("byte-level" if has_marker_tokens else "metaspace-first")
    tokenizer.add_special_tokens(MARKERS if has_marker_tokens else [])
    markers = {tokenizer.token_to_id(marker) for marker in MARKERS} - {None}
    return GrammarRuntime(tokenizer, Vocabulary(tokenizer), tokenizer.get_vocab_size(), [END], markers)


class Reply:
    """What becomes of a model that writes `thought`, and then answers once its reasoning has been closed."""

    def __init__(self, name, budget, *, thought="a" * 99, runtime=None, bench=Bench, **constraints):
        self.runtime = runtime = runtime or runtime_with(True)
        reply_format, self.opening, self.ending = FORMATS[name]
        self.thought = thought.encode()
        spec, grammar, hints = OutputSpec(format=reply_format, **constraints), None, {}
        if spec.is_constrained:
            source = ReplyGrammar(spec).source("llguidance")
            hints = source.parse_hints
            grammar = runtime.matcher(
                runtime.backends.load(source)(), source.limits, jump_forward=True, is_json=spec.is_json
            )
        matcher = ReasoningBudgetMatcher(spec, hints, budget, runtime.continuation, grammar)
        engine = bench(next_token=self.next_token, pages=128)
        if hasattr(engine, "drafter"):
            engine.drafter.propose = self.propose
        engine.add(replace(make_request("r", [1], max_tokens=300, stop_tokens=frozenset([END])), matcher=matcher))
        engine.drain()
        assert engine.finishes["r"].reason == "stop"

        parser = ReplyParser(spec, hints)
        counter = ReasoningCounter(parser.reply)
        self.content, self.text = "", b""
        for data in map(runtime.continuation.token_bytes.__getitem__, engine.tokens["r"]):
            fed = self.text.decode(errors="ignore")
            self.text += data
            self.content += parser.feed(self.text.decode(errors="ignore")[len(fed) :])
            counter.add(data)
        self.content += parser.flush(truncated=False)
        self.reasoning, self.calls = parser.reply.take_delta().reasoning, parser.reply.calls
        self.reasoning_tokens = counter.tokens

    def next_token(self, context, sampling):
        """A token for each byte of the thought, so that a budget counts bytes."""
        continuation = self.runtime.continuation
        text = b"".join(continuation.token_bytes[token] for token in context[1:])
        opening, ending = self.opening.encode(), self.ending.encode()
        if (opening + self.thought).startswith(text) and len(opening) <= len(text) < len(opening + self.thought):
            return continuation.byte_tokens((opening + self.thought)[len(text) :])[0]
        whole = opening if len(text) < len(opening) else text[: text.find(ending[:1], len(opening))] + ending + b"Yes"
        if text == opening + self.thought:
            whole = text + ending
        rest = whole[len(text) :].decode() if whole.startswith(text) else ""
        return continuation.encode(rest)[0] if rest else END

    def propose(self, lengths):
        """Drafts that the model agrees with, and that run past the budget."""
        drafts = {}
        for sequence, count in lengths.items():
            context = list(sequence.tokens)
            for _ in range(count):
                context.append(self.next_token(context, None))
            drafts[sequence] = Draft(context[len(sequence.tokens) :])
        return drafts


@each_format
@each_tokenizer
@pytest.mark.parametrize("answer", [None, Choices("choice", ("Yes", "No"))], ids=["free", "grammar"])
def test_reasoning_ends_at_exactly_the_budget_and_the_answer_follows(name, has_marker_tokens, answer):
    for budget in (0, 1, 7):
        reply = Reply(name, budget, runtime=runtime_with(has_marker_tokens), answer=answer)
        assert (reply.reasoning, reply.reasoning_tokens, reply.content) == ("a" * budget, budget, "Yes")


@each_format
@pytest.mark.parametrize(
    "bench",
    [OverlapBench, SpeculativeBench, partial(Bench, tokens_a_step=lambda: 4)],
    ids=["overlap", "drafts", "runs"],
)
@pytest.mark.parametrize("answer", [None, Choices("choice", ("Yes", "No"))], ids=["free", "grammar"])
def test_the_budget_holds_when_the_engine_runs_ahead(name, bench, answer):
    for budget in (0, 5, 6):
        reply = Reply(name, budget, bench=bench, answer=answer)
        assert (reply.reasoning, reply.reasoning_tokens, reply.content) == ("a" * budget, budget, "Yes")


@each_format
@each_tokenizer
def test_reasoning_within_the_budget_is_untouched_even_if_its_marker_straddles_the_limit(name, has_marker_tokens):
    for budget in (3, 4, 5, 50):
        reply = Reply(name, budget, thought="abc", runtime=runtime_with(has_marker_tokens))
        assert (reply.reasoning, reply.reasoning_tokens, reply.content) == ("abc", 3, "Yes")


@pytest.mark.parametrize("name", ["think", "harmony"])
def test_a_required_call_follows_the_budget(name):
    tools = Tools(
        {"clock": schema_of({"type": "object", "additionalProperties": False})}, required=True, parallel=False
    )
    reply = Reply(name, 4, tools=tools)
    assert (reply.reasoning, [call.name for call in reply.calls]) == ("aaaa", ["clock"])


def test_under_a_grammar_a_character_is_finished_before_the_reasoning_is_closed():
    reply = Reply("think", 2, thought="a日本語", answer=Choices("choice", ("Yes",)))
    assert (reply.reasoning, reply.content) == ("a日", "Yes")
