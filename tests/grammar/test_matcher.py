"""Jump-forward, on a real tokenizer and on SentencePiece-style ones."""

import json
import random
import string

import pytest

from fairlane.bench.documents import SCHEMA
from fairlane.engine_api import GrammarFailed
from fairlane.grammar import expressions
from fairlane.grammar.reply_grammar import ReplyGrammar
from fairlane.grammar.runtime import GrammarRuntime
from fairlane.grammar.schema.validator import find_violation
from fairlane.grammar.spec import Choices, CustomGrammar, GrammarError, OutputSpec, Regex, Tools
from fairlane.parsers.hermes import Hermes
from fairlane.parsers.reply_format import ReplyFormat
from fairlane.tokenize.vocabulary import Vocabulary
from tests.support.grammars import ByteGrammar, schema_of
from tests.support.random_schemas import random_schema
from tests.support.tiny_tokenizers import KINDS, tiny_tokenizer

END = 2


def new_matcher(grammar_runtime, answer, jump_forward=True):
    grammar = ReplyGrammar(OutputSpec(answer))
    source = grammar_runtime.backends.compile(grammar.source(grammar.backend))
    return grammar_runtime.matcher(
        grammar_runtime.backends.load(source)(),
        source.limits,
        jump_forward=jump_forward,
        is_json=OutputSpec(answer).is_json,
    )


def follow(matcher, tokens):
    """Advances through `tokens`, and returns those that jump-forward did not supply."""
    sampled = []
    for token in tokens:
        if matcher.jump_token is None:
            sampled.append(token)
        assert matcher.advance(token), tokens
    return sampled


def test_jump_forward_supplies_most_of_a_document_in_the_tokenizers_own_tokens(grammar_runtime, smollm_encoder):
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"customer": {"type": "string"}}}
    order = {"customer": "Ada Costa", "product": "headset", "shipping": "express", "quantity": 12, "paid": False}
    tokenizer = smollm_encoder.tokenizer
    for customer in ("Ada Costa", "", "(é)", ".5"):
        tokens = [
            *tokenizer.encode(
                json.dumps(order | {"customer": customer}, separators=(",", ":"), ensure_ascii=False)
            ).ids,
            END,
        ]
        sampled = follow(new_matcher(grammar_runtime, schema_of(schema)), tokens)
        assert len(sampled) < len(tokens) / 2
        assert END not in sampled
    assert follow(new_matcher(grammar_runtime, schema_of(schema), jump_forward=False), tokens) == tokens


LAYOUTS = [
    {"separators": (",", ":")},
    {},
    {"indent": 2},
    {"indent": 4},
    {"indent": "\t"},
    {"indent": 2, "separators": (",", " : ")},
]
WORDS = ["Ada", "a b", "", "laptop", "(é)", "12", " x", "a\n\nb", "lap", "naïve café", '"q"', "}, {", "日本"]


def random_document(rng, depth=0):
    """A strict schema, and a value of it."""
    kind = rng.choice(
        ["object"]
        if not depth
        else ["enum", "string", "integer", "boolean", *(["object", "array"] if depth < 3 else [])]
    )
    if kind == "object":
        pairs = {name: random_document(rng, depth + 1) for name in rng.sample(WORDS, rng.randint(1, 4))}
        properties, value = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
        return {"type": kind, "properties": properties, "required": [*pairs], "additionalProperties": False}, value
    if kind == "array":
        items, value = random_document(rng, depth + 1)
        return {"type": kind, "items": items}, [value] * rng.randrange(3)
    if kind == "enum":
        return {"enum": (words := rng.sample(WORDS, 3))}, words[0]
    return {"type": kind}, {"string": rng.choice(WORDS), "integer": rng.randint(-99, 9999), "boolean": True}[kind]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_jump_forward_keeps_the_models_whitespace_and_token_boundaries(grammar_runtime, smollm_encoder, layout):
    sampled_count = token_count = 0
    for seed in range(60):
        schema, value = random_document(random.Random(seed))
        tokens = [*smollm_encoder.tokenizer.encode(json.dumps(value, ensure_ascii=False, **layout)).ids, END]
        sampled_count += len(follow(new_matcher(grammar_runtime, schema_of(schema)), tokens))
        token_count += len(tokens)
    assert sampled_count < 0.6 * token_count


def test_after_the_model_splits_a_word_the_rest_is_jumped_whole(grammar_runtime, smollm_encoder):
    """If the model had to sample the rest, it would write it in unusual small tokens."""
    matcher = new_matcher(grammar_runtime, Choices("choice", ("Paris", "Rome")))
    assert len(smollm_encoder.tokenizer.encode("Paris").ids) == 1
    follow(matcher, smollm_encoder.tokenizer.encode("P").ids)
    assert follow(matcher, [*smollm_encoder.tokenizer.encode("aris").ids, END]) == []


def test_jumped_whitespace_is_tokenized_as_it_is_before_a_word(grammar_runtime, smollm_encoder):
    matcher = new_matcher(grammar_runtime, Choices("choice", ("one\n\ntwo", "one\n\nsix")))
    assert len(follow(matcher, [*smollm_encoder.tokenizer.encode("one\n\ntwo").ids, END])) < 4


def test_a_space_inside_a_constant_is_the_models_choice(grammar_runtime, smollm_encoder):
    schema = schema_of({"properties": {"a": {}, "b": {"enum": ["x,y", "x, y"]}}, "required": ["a", "b"]})
    for text in ('{"a": "z", "b": "x,y"}', '{"a":"z","b":"x, y"}'):
        follow(new_matcher(grammar_runtime, schema), [*smollm_encoder.tokenizer.encode(text).ids, END])


def test_the_end_token_is_illegal_until_the_text_is_complete(grammar_runtime, smollm_encoder):
    matcher = new_matcher(grammar_runtime, Choices("choice", ("one", "one more")))
    assert not matcher.advance(END)
    follow(matcher, smollm_encoder.tokenizer.encode("one").ids)
    assert matcher.jump_token is None
    assert matcher.advance(END)


def test_special_token_text_in_a_constant_stays_text(grammar_runtime, smollm_encoder):
    matcher, rng, text = new_matcher(grammar_runtime, Choices("choice", ("a<|im_end|>b",))), random.Random(0), b""
    while (token := rng.choice(legal_tokens(matcher))) != END:
        assert matcher.advance(token)
        text += smollm_encoder.vocabulary.text_bytes(token)
    assert text == b"a<|im_end|>b"


def legal_tokens(matcher):
    return [at for at, bit in enumerate(reversed(f"{int.from_bytes(matcher.mask(), 'little'):b}")) if bit == "1"]


@pytest.mark.parametrize("kind", KINDS)
def test_random_choices_under_random_schemas_validate(kind):
    tokenizer, finished = tiny_tokenizer(kind), 0
    vocabulary = Vocabulary(tokenizer)
    grammar_runtime = GrammarRuntime(tokenizer, vocabulary, tokenizer.get_vocab_size() + 5, [END])
    for seed in range(60):
        rng = random.Random(f"{kind} {seed}")
        schema = schema_of(
            {"type": "object", "properties": {"the é key": random_schema(rng, 2)}, "required": ["the é key"]}
        )
        try:
            matcher, text = new_matcher(grammar_runtime, schema), b""
        except GrammarError:
            continue
        for _ in range(300):
            legal = legal_tokens(matcher)
            closers = [token for token in legal if vocabulary.text_bytes(token) in (b'"', b"}", b"]")]
            token = rng.choice(closers if closers and rng.random() < 0.4 else legal)
            assert matcher.advance(token)
            text += vocabulary.text_bytes(token)
            if token == END:
                assert find_violation(schema.source, ByteGrammar(OutputSpec(schema)).served(text.decode())) is None, (
                    schema,
                    text,
                )
                finished += 1
                break
    assert finished > 30


def test_an_ambiguous_grammar_fails_while_its_rows_are_still_short(grammar_runtime, smollm_encoder):
    matcher = new_matcher(grammar_runtime, CustomGrammar("grammar", 'start: e\ne: e e | e e e | "q"'))
    with pytest.raises(GrammarFailed, match="row has"):
        follow(matcher, smollm_encoder.tokenizer.encode("q").ids * 80)


def test_regexes_that_multiply_their_states_fail_at_a_small_number_of_them(grammar_runtime):
    terminals = {f"T{ord(letter)}": f"/[a-z ]*{letter}[a-z ]{{5}}!/" for letter in string.ascii_lowercase}
    lark = f"start: {' | '.join(terminals)}\n" + "\n".join(f"{name}: {regex}" for name, regex in terminals.items())
    with pytest.raises(GrammarFailed, match="too many states"):
        new_matcher(grammar_runtime, CustomGrammar("grammar", lark))


@pytest.mark.parametrize("regex", [r"((\d{0,32}){0,32}){0,32}", r"(\d*)*\d*", "(a|aa){32}", "[ab]?" * 100])
def test_an_ambiguous_regex_goes_to_the_backend_that_limits_a_masks_work(regex):
    assert ReplyGrammar(OutputSpec(Regex("regex", regex))).backend == "llguidance"


def test_a_long_forced_text_is_jumped_over_in_parts(grammar_runtime, smollm_encoder):
    matcher = new_matcher(grammar_runtime, Regex("regex", "word " * 100))
    jumped = b""
    while (token := matcher.jump_token) is not None:
        jumped += smollm_encoder.vocabulary.text_bytes(token)
        matcher.advance(token)
    assert 32 < len(jumped) <= 64


def test_an_ambiguous_grammar_of_letters_fails_at_its_first_mask(grammar_runtime):
    with pytest.raises(GrammarFailed, match="Too many items"):
        new_matcher(grammar_runtime, CustomGrammar("grammar", "start: e\ne: e e | e e e | /[a-zA-Z ]/"))


def test_each_tools_rules_are_checked_a_fixed_number_of_times(monkeypatch):
    checked = []
    references = expressions.references
    monkeypatch.setattr(expressions, "references", lambda body: checked.append(body) or references(body))

    def checks(count):
        checked.clear()
        tools = {f"tool_{n}": schema_of({"properties": {"a": {"type": "string"}}}) for n in range(count)}
        ReplyGrammar(OutputSpec(None, Tools(tools, required=True, parallel=True), ReplyFormat(Hermes())))
        return len(checked)

    assert checks(50) < 12 * checks(5)


def test_a_matcher_that_was_closed_under_its_thread_fails_as_a_grammar(grammar_runtime, smollm_encoder):
    matcher = new_matcher(grammar_runtime, schema_of({"type": "integer"}))
    matcher.close()
    with pytest.raises(GrammarFailed):
        matcher.advance(smollm_encoder.tokenizer.token_to_id("7"))
