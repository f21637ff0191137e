"""Each format's grammar and the splitter agree, however the text is cut."""

import json
import random

import pytest

from fairlane.grammar import calls
from fairlane.grammar.spec import Spec, Tools
from fairlane.grammar.splitter import Parts, Splitter
from tests.support.grammars import Built, schema_of

FIND = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
SCHEMAS = {"find": schema_of(FIND), "find_all": schema_of({"type": "object", "additionalProperties": False})}
TRICKY = '{"text":"}\\"</tool_call>[TOOL_CALLS]\\\\"}'
TAGGED = (
    f'<tool_call>\n{{"name": "find", "arguments": {TRICKY}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "find_all", "arguments": {}}\n</tool_call>'
)
LISTED = f'[{{"name": "find", "arguments": {TRICKY}}}, {{"name": "find_all", "arguments": {{}}}}]'
LLAMA = f'{{"name": "find", "parameters": {TRICKY}}}; {{"name": "find_all", "parameters": {{}}}}'
WRITTEN = [
    (calls.HERMES, TAGGED),
    (calls.GRANITE, f"<|tool_call|>{LISTED}"),
    (calls.GRANITE, f"<tool_call>{LISTED}"),
    (calls.MISTRAL, f"[TOOL_CALLS]{LISTED}"),
    (calls.MISTRAL_SPACED, f"[TOOL_CALLS] {LISTED}"),
    (calls.MISTRAL_BARE, f"[TOOL_CALLS]find[ARGS]{TRICKY}[TOOL_CALLS]find_all[ARGS]{{}}"),
    (calls.LLAMA, LLAMA),
    (calls.LLAMA, f"<|python_tag|>{LLAMA}"),
]
BOTH = [("find", TRICKY), ("find_all", "{}")]
each_format = pytest.mark.parametrize(("markup", "text"), WRITTEN, ids=[text[:14] for _, text in WRITTEN])


def split(spec, text, rng=None, cut_short=False):
    splitter, content, parts = Splitter(spec), "", Parts()
    while text:
        size = rng.randint(1, 6) if rng else len(text)
        content, text = content + splitter.feed(text[:size]), text[size:]
        parts.extend(splitter.take())
    content += splitter.flush(cut_short=cut_short)
    parts.extend(splitter.take())
    assert list(parts.calls.values()) == splitter.calls
    return parts.reasoning, content, [(call.name, call.arguments) for call in splitter.calls]


@each_format
@pytest.mark.parametrize("required", [False, True])
def test_calls_are_taken_and_read_alike_in_any_pieces(markup, text, required):
    spec = Spec(None, Tools(markup, SCHEMAS, required, parallel=True), "optional")
    before = "Let me see. <b>\n" if markup.after_text and not required else ""
    built, reply = Built(spec), f"<think>Call {text}?</think>\n\n{before}{text}"
    assert built.takes(reply)
    assert built.takes(text)
    assert built.takes("No call: <tool {.") != required
    assert not built.takes(text.replace('"text"', '"test"'))
    assert not built.takes(text.replace("find_all", "delete"))
    assert not Built(Spec(None, Tools(markup, SCHEMAS, required, parallel=False))).takes(text)
    for seed in range(20):
        assert split(spec, reply, random.Random(seed)) == (f"Call {text}?", before.rstrip(), BOTH)


@each_format
def test_a_reply_cut_anywhere_has_no_markup_in_its_content(markup, text):
    spec = Spec(None, Tools(markup, SCHEMAS, required=True, parallel=True))
    for end in range(len(text)):
        _, content, found = split(spec, text[:end], cut_short=True)
        assert content == ""
        assert all(a == b and whole.startswith(part) for (a, part), (b, whole) in zip(found, BOTH, strict=False))


@each_format
def test_random_required_calls_parse(markup, text):
    spec, rng = Spec(None, Tools(markup, SCHEMAS, required=True, parallel=True)), random.Random(0)
    built = Built(spec)
    for _ in range(10):
        _, content, found = split(spec, built.wander(rng), rng)
        assert (content, bool(found)) == ("", True)
        assert all(list(json.loads(arguments)) == ["text"] * (name == "find") for name, arguments in found)


@pytest.mark.parametrize("markup", [calls.HERMES, calls.LLAMA], ids=["hermes", "llama"])
def test_beside_tools_a_document_that_looks_like_a_call_is_content(markup):
    spec = Spec(schema_of({"type": "object"}), Tools(markup, SCHEMAS, required=False, parallel=True), "open")
    document = '{"name":"<tool_call>"}'
    assert Built(spec).takes(f"Hm.</think>\n{document}")
    assert not Built(spec).takes("Hm.</think>\nHello")
    assert split(spec, f"Hm.</think>\n{document}", random.Random(0)) == ("Hm.", document, [])


@pytest.mark.parametrize("text", ["<thin", "a <think>b</think>", "ends with <tool_", " blanks \n", ""])
def test_text_that_only_resembles_markup_is_kept_whole(text):
    spec = Spec(None, Tools(calls.HERMES, SCHEMAS, required=False, parallel=True), "optional")
    assert Built(spec).takes(text)
    assert split(spec, text, random.Random(0)) == ("", text, [])
