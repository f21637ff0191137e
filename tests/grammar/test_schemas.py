"""Keywords that grammar libraries are known to skip, refusals, and the layout."""

import pytest

from fairlane.grammar.spec import GrammarRefusal, Spec
from tests.support.grammars import Built, schema_of

DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{draft}/schema#"} for draft in (4, 7))
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"not": {"enum": ["a", 1]}}, ["b", 2, 1.5, None], ["a", 1]),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 2}, "else": {"const": 1}} | INTEGER, [1, 6], [2, 7]),
        ({"items": {"enum": ["a", "b", 3]}, "uniqueItems": True}, [["b", 3, "a"], []], [["a", "b", "a"]]),
        ({"type": "array", "contains": STRING}, [[1, "a", 2]], [[], [1]]),
        ({"dependentRequired": {"a": ["b"]}}, [{"b": 1, "a": 1}, {"b": 1}], [{"a": 1}]),
        (DRAFT_4 | {"dependencies": {"a": {"required": ["b"]}}}, [{"a": 1, "b": 1}, {}], [{"a": 1}]),
        ({"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": INTEGER}}, [5], [6, "a"]),
        (DRAFT_7 | {"$ref": "#/definitions/n", "maximum": 5, "definitions": {"n": INTEGER}}, [6], ["a"]),
        ({"anyOf": [INTEGER, STRING], "maxLength": 1}, [10, "a"], ["ab"]),
        ({"enum": ["a", "bb", 3], "type": "string", "minLength": 2}, ["bb"], ["a", 3]),
        ({"required": ["a"], "properties": {"b": INTEGER}}, [{"a": None}], [{"b": 1}]),
        (DRAFT_4 | {"enum": ["a", "a", {"b": 1}], "required": ["b", "b"]}, ["a", {"b": 1}], ["b"]),
        ({"minimum": 3}, [3, "a"], [2.9]),
        ({"format": "date", "pattern": "^2024"}, ["2024-02-29"], ["2023-01-01", "2024-02-30", "2024"]),
        ({"format": "email", "maxLength": 8}, ["a@bc.org"], ["ab@cd.org", "abc"]),
        ({"format": "a name of our own"}, ["anything"], []),
        ({"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": {"minimum": 2}}}]}, [{"a": 2}], [{"a": 1}]),
        ({"multipleOf": 7} | INTEGER, [0, -14, 7000007], [1, -15]),
        ({"pattern": "b", "minLength": 2, "maxLength": 3}, ["ab", "\nb\t"], ["b", "aa", "abcd"]),
        ({"oneOf": [{"minimum": 2}, {"maximum": 5}]} | INTEGER, [1, 6], [2, 5]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, {}, 3]),
        ({"maxLength": 2}, ['"\\', "\t🌊", "\0"], ["abc"]),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True, "items": [INTEGER]}, [2, [1, "a"]], [1, ["a"]]),
        ({"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, [{"b": "x", "a": 1}], [{"a": "x"}, {"b": 1}]),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}}, [{"ab": 5, "c": []}], [{"ab": 4}, {"ab": 5.5}]),
        ({"propertyNames": {"enum": ["a", "b"]}, "minProperties": 1}, [{"b": 1}], [{"c": 1}, {}]),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
        ({"const": {"b": [1, {}], "a": None}}, [{"a": None, "b": [1.0, {}]}], [{"a": None}, {"a": None, "b": [1, []]}]),
        (
            {"anyOf": [closed(a=INTEGER, b=INTEGER), closed(b=STRING, a=STRING)]},
            [{"a": "", "b": ""}],
            [{"a": 1, "b": ""}],
        ),
        ({"properties": {"next": {"$ref": "#"}}, "type": "object"}, [{"next": {"next": {}}}], [{"next": {"next": 1}}]),
        ({"x-guidance": {"lenient": True, "whitespace_flexible": True}} | INTEGER, [1], ["a"]),
    ],
    ids=str,
)
def test_a_keyword_is_enforced(schema, valid, invalid):
    built = Built(schema)
    assert [value for value in valid + invalid if built.admits(value)] == valid


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (closed(tags={"items": STRING, "uniqueItems": True}), "#/properties/tags/uniqueItems"),
        (closed(**{"a/b": {"pattern": r"(a)\1"}}), "#/properties/a~1b/pattern"),
        ({"items": {"$ref": "http://127.0.0.1:9/other.json"}}, "#/items/$ref"),
        ({"contains": INTEGER, "maxContains": 2}, "#/maxContains"),
        ({"type": "object", "minProperties": 3}, "#/minProperties"),
        ({"type": "number", "multipleOf": 0.3}, "#/multipleOf"),
        ({"anyOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, "#/unevaluatedProperties"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_named_if_not(schema, place):
    with pytest.raises(GrammarRefusal) as refused:
        Built(schema)
    lax = Built(Spec(schema_of(schema, strict=False)))
    assert [problem.place() for problem in refused.value.problems] == [place]
    assert [problem.place() for _, problem in lax.source.unenforced] == [place]
    assert not lax.takes("{x")


def test_a_lax_schema_keeps_what_can_be_enforced():
    lax = Built(Spec(schema_of(closed(tags={"type": "array", "items": STRING, "uniqueItems": True}), strict=False)))
    assert [lax.admits({"tags": tags}) for tags in (["a", "a"], [1])] == [True, False]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("schema", "place", "cause"),
    [
        ({"pattern": "(["}, "#/pattern", "regular expression|regex"),
        (closed(a={"$ref": "#/$defs/gone"}), "#/properties/a/$ref", "points to nothing"),
        ({"$ref": "#"}, "#/$ref", "leads back"),
        (closed(a={"type": "str"}), "#/properties/a/type", "not well formed"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "#/$schema", "drafts"),
        ({"minimum": 2, "maximum": 1} | INTEGER, "#", "no document"),
        (closed(again={"$ref": "#"}), "#", "no document"),
        ({"$ref": "#/x/y", "x": {"y": {"minLength": []}}}, "#/$ref", "not well formed"),
    ],
    ids=str,
)
def test_a_broken_schema_is_refused_in_either_mode(schema, place, cause, strict):
    with pytest.raises(GrammarRefusal, match=cause) as refused:
        Built(Spec(schema_of(schema, strict=strict)))
    assert refused.value.problems[0].place() == place


@pytest.mark.parametrize("engine", ["xgrammar", "llguidance"])
def test_there_is_one_layout(engine):
    built = Built(closed(b=STRING, a={"type": "array", "items": {"type": "number"}}), engine)
    assert built.grammar.engine == "xgrammar"
    assert built.spell({"a": [1.0, -2.5e-7], "b": "é\n"}) == '{"b":"é\\n","a":[1,-0.00000025]}'
    assert built.takes('{"b":"é\\n","a":[1,-2.5e-7]}')
    wrong = ['{"a":[],"b":""}', '{"b": "","a":[]}', ' {"b":"","a":[]}', '{"b":"","a":[]}\n', '{"b":"\t","a":[]}']
    wrong += ['{"b":"","a":[]', '{"b":"\\ud800","a":[]}', f'{{"b":"","a":[{"1" * 21}]}}', '{"b":"","a":[1e999]}']
    assert not list(filter(built.takes, wrong))


def test_an_open_bound_holds_after_rounding_to_a_double():
    built = Built({"type": "number", "exclusiveMaximum": 1})
    assert (built.takes("0.9999999999999999"), built.takes("0.99999999999999999")) == (True, False)


def test_a_count_of_words_with_a_long_length_bound_can_be_followed():
    matcher = Built({"type": "string", "pattern": r"^$|^(\S+\s+){0,99}\S+$", "maxLength": 5000}).new_matcher()
    assert all(matcher.mask() and matcher.accept(byte) for byte in b'"%b."' % (b"a few words " * 30))


@pytest.mark.parametrize("required", [True, False])
def test_openais_largest_strict_schemas_compile(required):
    names = [f"field_{number}" for number in range(5000)]
    schema = closed(**dict.fromkeys(names, INTEGER) | {names[-1]: {"enum": names[:1000]}})
    built = Built(schema if required else schema | {"required": []})
    assert any(built.new_matcher().mask())
    assert built.admits(dict.fromkeys(names[:: 1 if required else 999], 1) | {names[-1]: names[999]})
