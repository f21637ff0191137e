"""The grammar of a whole reply: thinking, then an answer or tool calls."""

import json
from collections.abc import Iterable

from fairlane.grammar.calls import MOST_BREAKS_AFTER_THINKING, THINK_END, THINK_START
from fairlane.grammar.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    NOTHING,
    Expr,
    Lexeme,
    Native,
    Rules,
    alt,
    lexeme,
    optional,
    repeat,
    seq,
)
from fairlane.grammar.gbnf import is_gbnf, read_gbnf
from fairlane.grammar.notation import LARK_OPTIONS, suits_xgrammar, to_ebnf, to_lark
from fairlane.grammar.probe import TooComplex, is_empty
from fairlane.grammar.regex import BadRegex, UnsupportedRegex, read_regex
from fairlane.grammar.schema.translate import Translation, translate
from fairlane.grammar.spec import Choices, EngineName, Pattern, Problem, Schema, Source, Spec, Tools, Written, refusal


class ReplyGrammar:
    def __init__(self, spec: Spec) -> None:
        self.document: Translation | None = None  # the answer's schema
        self._spec = spec
        self._rules = Rules()
        self._unenforced: list[tuple[str, Problem]] = []
        answer = NOTHING if spec.tools and spec.tools.required else self._answer()
        body = alt(answer, self._calls(spec.tools) if spec.tools else NOTHING)
        self._trimmed = self._rules.trimmed(seq(self._thinking(), body))

    @property
    def engine(self) -> EngineName:
        """A tenant's own grammar may be ambiguous without bound, and only llguidance limits the work of a mask."""
        return (
            "xgrammar" if not isinstance(self._spec.answer, Written) and suits_xgrammar(self._trimmed) else "llguidance"
        )

    def source(self, engine: EngineName) -> Source:
        text = to_ebnf(self._trimmed) if engine == "xgrammar" else to_lark(self._trimmed)
        if isinstance(self._spec.answer, Written) and not is_gbnf(self._spec.answer.source):
            own = {"name": "answer", "lark_grammar": _own_lark(self._spec.answer.source)}
            text = json.dumps({"grammars": [{"lark_grammar": text}, own]})
        return Source(engine, text, tuple(self._unenforced))

    def _thinking(self) -> Expr:
        if self._spec.thinking == "off":
            return ""
        thought = seq(ANY_TEXT, THINK_END, repeat("\n", 0, MOST_BREAKS_AFTER_THINKING))
        ended_twice = seq(ANY_TEXT, THINK_END, ANY_TEXT, THINK_END, ANY_TEXT)
        if self._spec.thinking == "open":
            return Lexeme((thought,), (ended_twice,))
        return optional(Lexeme((seq(THINK_START, thought),), (ended_twice,)))

    def _answer(self) -> Expr:
        match self._spec.answer:
            case None:
                return optional(Lexeme((seq(ANY_CHAR, ANY_TEXT),), self._not_text(ANY_TEXT)))
            case Schema() as schema:
                self.document = self._translate(schema)
                return self.document.start
            case Pattern(_, source):
                return _whole_match(source)
            case Choices(_, texts):
                return lexeme(alt(*dict.fromkeys(texts)))
            case Written(_, source) if is_gbnf(source):
                if not self._rules.can_finish(root := read_gbnf(source, self._rules)):
                    raise refusal("no text satisfies it")
                return root
        return Native("@answer")

    def _not_text(self, after_trigger: Expr) -> tuple[Expr, ...]:
        """What free text must not be, because it would be read as thinking or as a call."""
        tools, thinks = self._spec.tools, self._spec.thinking == "optional"
        triggers = alt(*tools.format.leads) if tools else NOTHING
        called = seq(ANY_TEXT if tools and tools.format.after_text else "", triggers, after_trigger)
        return _present([called, seq(THINK_START, ANY_TEXT) if thinks else NOTHING])

    def _calls(self, tools: Tools) -> Expr:
        markup, free = tools.format, not (tools.required or self._spec.answer)
        triggers = markup.triggers(beside_json=self._spec.answer is not None)
        if free and markup.after_text:
            past = self._not_text(seq(ANY_CHAR, ANY_TEXT))
            openings = [seq(Lexeme((seq(ANY_TEXT, trigger),), past), markup.leads[trigger]) for trigger in triggers]
        else:
            openings = [seq(trigger, markup.leads[trigger]) for trigger in triggers]
        calls = [
            seq(name + markup.before_arguments, self._translate(schema, arguments=True).start)
            for name, schema in tools.schemas.items()
        ]
        call = self._rules.add(alt(*calls))
        return seq(alt(*openings), call, repeat(seq(markup.between, call)) if tools.parallel else "", markup.closing)

    def _translate(self, schema: Schema, *, arguments: bool = False) -> Translation:
        translation = translate(schema, self._rules, arguments=arguments)
        self._unenforced += [(schema.param, problem) for problem in translation.unenforced]
        return translation


def _present(exprs: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(expr for expr in exprs if expr != NOTHING)


def _whole_match(source: str) -> Expr:
    try:
        if is_empty(texts := read_regex(source, whole=True)):
            raise refusal("no text matches it")
    except BadRegex as error:
        raise refusal(f"it is not a regular expression: {error}") from error
    except UnsupportedRegex as error:
        raise refusal(str(error)) from error
    except (TooComplex, RecursionError) as error:
        raise refusal("it is too complex") from error
    return texts


def _own_lark(source: str) -> str:
    if any(word in source for word in ("%llguidance", "%json", "%lark")):
        raise refusal("a grammar may not set the engine's options or embed another")
    return f"{source}\n{LARK_OPTIONS}"
