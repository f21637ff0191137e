"""Writes shapes as grammar rules.

Where a shape cannot be written exactly, it is narrowed: the rules then accept fewer documents, never an invalid one.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Final

from fairlane.grammar.expressions import (
    ANY_CHAR,
    NOTHING,
    Expr,
    Lexeme,
    Ref,
    Rules,
    alt,
    lexeme,
    optional,
    repeat,
    seq,
)
from fairlane.grammar.json_text import quoted, spell
from fairlane.grammar.probe import TooComplex, is_cheap, is_empty
from fairlane.grammar.schema.algebra import MOST_CASES, Algebra, allows, join, multiples
from fairlane.grammar.schema.numbers import number_grammar, spell_number
from fairlane.grammar.schema.shapes import ANYTHING, Array, Node, Number, Object, Place, Shape, String, Word

MOST_RULES: Final = 60_000
MOST_UNIQUE_VALUES: Final = 10  # a rule is written for each set of them

_MOST_COUNTED: Final = 10_000  # characters, items or properties. A larger upper bound is lowered to this
_ALWAYS_COUNTED: Final = 500  # characters. Above this, a bound is lowered while it is too costly beside a pattern
_MOST_NAME_CLASSES: Final = 32
_MOST_WITNESSES: Final = 4


class Writer:
    def __init__(self, rules: Rules, algebra: Algebra, note: Callable[[Place, str], None], *, closed: bool) -> None:
        """If `closed`, an object that lists properties and says nothing of others gets no others."""
        self._rules = rules
        self._algebra = algebra
        self._note = note
        self._closed = closed
        self._known: dict[Hashable, Ref] = {}
        self._unwritten: list[tuple[Ref, Callable[[], Expr]]] = []

    def write(self, node: Node) -> Expr:
        start = self._value(node)
        while self._unwritten:
            rule, body = self._unwritten.pop()
            self._rules.bodies[rule.rule] = body()
        return start

    def _rule(self, key: Hashable, body: Callable[[], Expr]) -> Ref:
        if key not in self._known:
            if len(self._rules.bodies) >= MOST_RULES:
                raise TooComplex
            self._known[key] = self._rules.add()
            self._unwritten.append((self._known[key], body))
        return self._known[key]

    def _value(self, node: Node) -> Expr:
        return self._rule(node, lambda: self._union(self._algebra.shapes(node)))

    def _union(self, shapes: list[Shape]) -> Expr:
        written = [self._shape(shape) for shape in shapes]
        pairs = list(zip(shapes, written, strict=True))
        kept_types = {type(shape) for shape, expr in pairs if expr not in (None, NOTHING)}
        for shape, expr in pairs:
            if expr is None and shape.cause and shape.cause.keyword and type(shape) not in kept_types:
                self._note(shape.cause, "no grammar can be written for it here")
        return alt(*dict.fromkeys(expr for expr in written if expr is not None))

    def _shape(self, shape: Shape) -> Expr | None:
        """None if it may have values, but none can be written."""
        match shape:
            case Word(text):
                return text
            case Number():
                return number_grammar(shape)
            case String():
                return _string(shape)
            case Array():
                return self._array(shape)
        cases = [expr for case in self._witnessed(shape) if (expr := self._object(case)) is not None]
        return alt(*cases) if cases else None

    def _array(self, shape: Array) -> Expr | None:
        if shape.repeats or len(shape.some) > _MOST_WITNESSES or shape.least > _MOST_COUNTED:
            return None
        if shape.unique and shape.most not in (0, 1):
            values = None if shape.prefix or shape.some else self._listed(shape.rest)
            if values is not None:
                return seq("[", self._distinct(shape, tuple(values), 0), "]")
            self._note(shape.unique, f"it is enforced only for items from a list of up to {MOST_UNIQUE_VALUES} values")
        return seq("[", self._items(shape, 0, shape.some), "]")

    def _items(self, shape: Array, index: int, unmet: tuple[tuple[int, Node], ...]) -> Expr:
        """From this index on."""
        comma, most = "," if index else "", None if shape.most is None else min(shape.most, _MOST_COUNTED)
        if most is None:  # past this, one index is like the next
            index = min(index, max(1, shape.least, len(shape.prefix), *(start for start, _ in unmet)))

        def body() -> Expr:
            end = "" if index >= shape.least and not unmet else NOTHING
            if index == most:
                return end
            if index and index >= len(shape.prefix) and not unmet:
                return repeat(seq(",", self._value(shape.rest)), max(0, shape.least - index), most and most - index)
            steps = []
            for met in _subsets([need for need in unmet if need[0] <= index]):
                item = self._value(join(shape.item(index), *(node for _, node in met)))
                steps.append(seq(comma, item, self._items(shape, index + 1, tuple(n for n in unmet if n not in met))))
            return alt(end, *steps)

        return self._rule((shape, index, unmet), body)

    def _listed(self, node: Node) -> list[str] | None:
        """The spellings of a node's values, if they are few."""
        values: list[str] = []
        for shape in self._algebra.shapes(node):
            if isinstance(shape, Word):
                values.append(shape.text)
            elif isinstance(shape, String) and shape.values is not None:
                values += [spell(text) for text in shape.values if allows(shape, text, surely=True)]
            elif isinstance(shape, Number) and shape.low and shape.low == shape.high:
                values.append(spell_number(shape.low.value))
            elif isinstance(shape, Number) and shape.step and not shape.not_steps and (counted := multiples(shape)):
                values += [spell_number(index * shape.step) for index in counted[: MOST_UNIQUE_VALUES + 1]]
            else:
                return None
        return list(join(values)) if len(set(values)) <= MOST_UNIQUE_VALUES else None

    def _distinct(self, shape: Array, left: tuple[str, ...], count: int) -> Expr:
        def body() -> Expr:
            steps = (
                seq("," if count else "", value, self._distinct(shape, tuple(v for v in left if v != value), count + 1))
                for value in (left if count != shape.most else ())
            )
            return alt("" if count >= shape.least else NOTHING, *steps)

        return self._rule((shape, left), body)

    def _witnessed(self, shape: Object) -> list[Object]:
        """Where some property must break another schema's rule, it is one of those that are declared."""
        cases = [replace(shape, some=())]
        for names, values in shape.some:
            witnesses = [
                Object(properties=((name, values),), required=(name,))
                for name in shape.declared
                if self._algebra.has_name(names, name, surely=True)
            ]
            cases = self._algebra.with_any(cases, witnesses)
        return cases

    def _object(self, shape: Object) -> Expr | None:
        needed = set(shape.required)
        members = [
            (name in needed, seq(spell(name), ":", self._value(self._algebra.child(shape, name, surely=False))))
            for name in shape.declared
        ]
        extra: Expr = self._rule((shape, "extra"), lambda: self._extra_member(shape))
        if shape.least > len(members) + 1:
            return None  # undeclared names may repeat, so only the first of them counts
        if shape.most == len(needed):
            members, extra = [member for member in members if member[0]], NOTHING
        elif shape.most is not None or shape.least > max(1, len(needed)):
            return seq("{", self._counted(shape, members, extra), "}")
        some, _, _ = self._in_order([*members, (False, seq(extra, repeat(seq(",", extra))))])
        return seq("{", some if needed or shape.least else optional(some), "}")

    def _in_order(self, members: list[tuple[bool, Expr]]) -> tuple[Expr, Expr, bool]:
        """Members as the first in an object, and as following others; and whether any is required.

        They are halved and not chained, because llguidance's stack grows with the depth of a grammar.
        """
        if len(members) == 1:
            ((required, member),) = members
            return member, seq(",", member) if required else optional(seq(",", member)), required
        left_first, left, left_required = self._in_order(members[: len(members) // 2])
        right_first, right, right_required = self._in_order(members[len(members) // 2 :])
        first = alt(seq(left_first, right), NOTHING if left_required else right_first)
        return self._rules.add(first), self._rules.add(seq(left, right)), left_required or right_required

    def _counted(self, shape: Object, members: list[tuple[bool, Expr]], extra: Expr) -> Expr:
        most = None if shape.most is None else min(shape.most, _MOST_COUNTED)
        cap, key = max(1, shape.least, most or 0), object()  # a count beyond `cap` changes nothing

        def rest(index: int, count: int) -> Expr:
            return self._rule((key, index, count), lambda: body(index, count))

        def body(index: int, count: int) -> Expr:
            comma = "," if count else ""
            if index == len(members):
                more = repeat(seq(",", extra), 0, None if most is None else most - count - 1)
                some = seq(comma, extra, more) if count + 1 >= shape.least else NOTHING
                return optional(some) if count >= shape.least else some
            required, member = members[index]
            present = NOTHING if count == most else seq(comma, member, rest(index + 1, min(count + 1, cap)))
            return present if required else alt(present, rest(index + 1, count))

        return rest(0, 0)

    def _extra_member(self, shape: Object) -> Expr:
        """A property that is not declared. Names fall into classes, by the rules that cover them."""
        if self._closed and shape.properties and not shape.every:
            return NOTHING
        algebra, place = self._algebra, Place("", "")
        classes: list[tuple[Shape, Node]] = [(String(not_values=tuple(shape.declared)), ANYTHING)]
        for names, values in shape.every:
            covered, split = algebra.shapes(names), []
            for name_class, node in classes:
                if algebra.shapes(ruled := join(node, values)):
                    split += [(inside, ruled) for inside in algebra.both([name_class], covered)]
                split += [(outside, node) for outside in algebra.without([name_class], covered, place)]
            classes = [(name_class, node) for name_class, node in split if _names(name_class) != NOTHING]
            classes = classes[-_MOST_NAME_CLASSES:]
        return alt(*(seq(_names(name_class), ":", self._value(node)) for name_class, node in classes))


def _subsets(items: list[tuple[int, Node]]) -> Iterator[tuple[tuple[int, Node], ...]]:
    return itertools.chain.from_iterable(itertools.combinations(items, size) for size in range(len(items) + 1))


def _names(shape: Shape) -> Expr:
    assert isinstance(shape, String)
    return _string(shape) or NOTHING


def _string(shape: String) -> Expr | None:
    if shape.values is not None:
        rest = replace(shape, values=None)
        return lexeme(alt(*(spell(text) for text in shape.values if allows(rest, text, surely=True))))
    most = None if shape.most is None else max(shape.least, min(shape.most, _MOST_COUNTED))
    all_of = [expr for language in shape.languages for expr in language.inner.all_of]
    if shape.least or most is not None or not all_of:
        all_of.append(quoted(repeat(ANY_CHAR, shape.least, most)))
    none_of = [expr for language in shape.languages for expr in language.inner.none_of]
    none_of += [alt(*map(spell, shape.not_values))] if shape.not_values else []
    # Outside an intersection is outside one of its parts, or inside one of its exclusions.
    ways = [[(all_of, none_of)]]
    for outer in (language.outer for language in shape.not_languages):
        ways.append([*(([], [expr]) for expr in outer.all_of), *(([expr], []) for expr in outer.none_of)])
    cases = [
        Lexeme(join(*(sides[0] for sides in way)), tuple(e for sides in way for e in sides[1] if e != NOTHING))
        for way in itertools.islice(itertools.product(*ways), MOST_CASES)
    ]
    if shape.languages and most and most > max(shape.least, _ALWAYS_COUNTED) and not all(map(is_cheap, cases)):
        return _string(replace(shape, most=max(shape.least, _ALWAYS_COUNTED, most // 2)))
    written = alt(*(case for case in cases if not is_empty(case)))
    exactly = all(language.inner is language.outer for language in (*shape.languages, *shape.not_languages))
    return None if written == NOTHING and not exactly else written
