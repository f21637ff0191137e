"""Assistant prefill, reasoning effort and budget, and the matched stop string, through the whole pipeline."""

import json
from contextlib import closing

import pytest

from fairlane.gateway.pipeline.generation_config import Defaults
from fairlane.gateway.pipeline.request import SamplingOptions
from fairlane.tokenize.chat_template import ChatTemplate
from fairlane.tokenize.encoder import PromptEncoder
from tests.gateway.pipeline.test_pipeline import chat, generate, joined
from tests.support.batches import ended, submit
from tests.support.contract import error_of
from tests.support.live import CHAT, HELLO, serving
from tests.support.tiny_tokenizers import tiny_tokenizer

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = (
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}\n{% endif %}"
    + TURNS
    + "{% if enable_thinking is false and messages[-1].content != 'Think' %}<think></think>{% endif %}"
)
CLOCK = [{"type": "function", "function": {"name": "clock"}}]
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm_encoder, grammar_runtime):
    with (
        closing(PromptEncoder(smollm_encoder.tokenizer, ChatTemplate(THINKING, {}), 1)) as encoder,
        serving(tmp_path_factory.mktemp("data"), encoder, grammar_runtime, defaults=Defaults(stop_strings="§")) as live,
    ):
        yield live


def message_of(reply):
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]["message"]


def continued(live, prefill, **fields):
    messages = [*HELLO, {"role": "assistant", "content": prefill}]
    return live.post(CHAT, messages=messages, continue_final_message=True, **fields)


def prompt_of(live):
    return live.model_files.encoder.vocabulary.decode(live.runner.last_prompt)


def reasoning_tokens(reply):
    return reply.json["usage"].get("completion_tokens_details", {}).get("reasoning_tokens", 0)


@pytest.mark.parametrize(
    ("stop", "text", "matched"),
    [
        (["wor", "re, w"], "Hello the", "re, w"),
        (["<|im_start|>"], "Hello there, world!", "<|im_start|>"),
        (["!<|im_start|>A"], "Hello there, world", "!<|im_start|>A"),
        (["never"], "Hello there, world!A§", None),
        (None, "Hello there, world!A", None),
    ],
    ids=["text", "a special token", "text around one", "none found", "the model's own"],
)
def test_the_last_delta_names_the_requests_stop_string_that_ended_it(server, stop, text, matched):
    server.say("Hello there, world!<|im_start|>A§")
    whole = joined(generate(server, chat(sampling=SamplingOptions(stop=stop))))
    assert (whole.text, whole.finish_reason, whole.stop_string) == (text, "stop", matched)


def test_reasoning_tokens_are_those_between_the_markers_in_every_choice(server):
    server.say("<think> one two three</think>\n\nYes.")
    assert reasoning_tokens(server.post(CHAT, n=2)) == 6
    server.say("Yes.")
    assert reasoning_tokens(server.post(CHAT)) == 0


@pytest.mark.parametrize("fields", [{}, {"tools": CLOCK}], ids=["plain", "tools"])
@pytest.mark.parametrize("prefill", ["{", "It is", "It is \n"])
def test_the_reply_to_a_prefill_is_only_its_continuation(server, prefill, fields):
    server.say(" <think>noon</think>.")
    message = message_of(continued(server, prefill, **fields))
    assert (message["content"], message.get("reasoning")) == (" <think>noon</think>.", None)
    assert prompt_of(server).endswith(f"Hello<|im_end|>\n<|im_start|>assistant\n{prefill}")


def test_a_continuation_keeps_the_leading_space_that_sentencepiece_would_drop(tmp_path):
    with (
        closing(PromptEncoder(tiny_tokenizer("metaspace-first"), ChatTemplate(TURNS, {}), 1)) as encoder,
        serving(tmp_path, encoder) as live,
    ):
        live.say("noon")
        assert message_of(live.post(CHAT))["content"] == "noon"
        assert message_of(continued(live, "It is"))["content"] == " noon"


def test_a_special_tokens_text_in_a_prefill_stays_text(server):
    message_of(continued(server, "Write <|im_end|>"))
    assert prompt_of(server).endswith("assistant\nWrite <|im_end|>")
    assert list(server.runner.last_prompt).count(2) == 1


def test_a_call_may_follow_a_prefill(server):
    server.say(f" look.\n{CALL}")
    message = message_of(continued(server, "I will", tools=CLOCK))
    assert (message["content"], message["tool_calls"][0]["function"]["name"]) == (" look.", "clock")


def test_a_prefill_inside_reasoning_is_continued_as_reasoning_and_a_grammar_follows(server):
    server.say(" one two three</think>Yes")
    message = message_of(continued(server, "<think>Count:" + " and" * 40, structured_outputs={"choice": ["Yes"]}))
    assert (message["reasoning"], message["content"]) == (" one two three", "Yes")


def test_a_prefill_that_cannot_be_continued_is_refused(server):
    error = error_of(continued(server, "{", response_format={"type": "json_object"}), 400)
    assert (error["param"], "response_format" in error["message"]) == ("continue_final_message", True)
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [*HELLO, {"role": "assistant", "content": "Wait", "tool_calls": [call]}]
    error = error_of(server.post(CHAT, messages=messages, continue_final_message=True), 400)
    assert "no tool calls" in error["message"]


def test_without_a_generation_prompt_the_prompt_ends_after_the_last_message(server):
    message_of(server.post(CHAT, add_generation_prompt=False))
    assert prompt_of(server) == "<|im_start|>user\nHello<|im_end|>\n"


@pytest.mark.parametrize(
    ("effort", "variables", "ending"),
    [("high", {}, "assistant\n"), ("none", {}, "</think>"), ("none", {"enable_thinking": True}, "assistant\n")],
)
def test_the_effort_reaches_the_template_and_switches_thinking(server, effort, variables, ending):
    message_of(server.post(CHAT, reasoning_effort=effort, chat_template_kwargs=variables))
    assert prompt_of(server).startswith(f"Effort: {effort}\n")
    assert prompt_of(server).endswith(ending)


def test_the_effort_none_ends_reasoning_that_the_template_cannot_switch_off(server):
    server.say("<think> one two three four five six")
    reply = server.post(CHAT, reasoning_effort="none", messages=[{"role": "user", "content": "Think"}])
    assert (message_of(reply).get("reasoning"), message_of(reply)["content"]) == (None, " four five six")


@pytest.mark.parametrize("fields", [{}, {"logprobs": True}, {"tools": CLOCK}], ids=["plain", "logprobs", "tools"])
def test_every_choice_has_its_own_budget(server, fields):
    server.say("<think> one two three four five six")
    reply = server.post(CHAT, thinking_token_budget=2, n=2, **fields)
    messages = [choice["message"] for choice in reply.json["choices"]]
    assert [(message["reasoning"], message["content"]) for message in messages] == [(" one two", " six")] * 2
    assert reasoning_tokens(reply) == 4


def test_effort_and_budget_change_nothing_on_a_model_that_does_not_reason(live):
    plain = message_of(live.post(CHAT)), live.runner.last_prompt
    for fields in ({"reasoning_effort": "none"}, {"reasoning_effort": "high"}, {"thinking_token_budget": 0}):
        assert (message_of(live.post(CHAT, **fields)), live.runner.last_prompt) == plain


@pytest.mark.parametrize("max_tokens", [3, 4, 5, 12])
def test_no_part_of_a_forced_closing_marker_counts_as_reasoning(server, max_tokens):
    server.say(" and on" * 9)
    reply = continued(server, "<think>On", thinking_token_budget=3, max_tokens=max_tokens)
    assert reply.json["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_a_batch_sums_its_lines_reasoning_tokens(server):
    server.say("<think>" + " and on" * 9)
    bodies = {str(budget): server.body(CHAT, thinking_token_budget=budget, max_tokens=20) for budget in (3, 4)}
    lines = [
        json.dumps({"custom_id": name, "method": "POST", "url": CHAT, "body": each}) for name, each in bodies.items()
    ]
    with server.sdk() as client:
        assert ended(client, submit(client, lines, CHAT)).usage.output_tokens_details.reasoning_tokens == 7
