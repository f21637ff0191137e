"""How JSON is spelt in a constrained reply: no whitespace, and one spelling for each character."""

import json
from functools import lru_cache
from typing import Final

from fairlane.grammar.expressions import (
    ANY_TEXT,
    Alt,
    Chars,
    Expr,
    Lexeme,
    Ranges,
    Repeat,
    Seq,
    alt,
    chars,
    complement,
    lexeme,
    repeat,
    seq,
)

_ESCAPED: Final = (*range(0x20), ord('"'), ord("\\"))


def spell(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def quoted(expr: Expr) -> Expr:
    """The JSON strings whose content matches a regular expression."""
    return seq('"', _escape(expr), '"')


def in_quotes(texts: Lexeme) -> Lexeme:
    return Lexeme(tuple(map(quoted, texts.all_of)), tuple(map(quoted, texts.none_of)))


def _escape(expr: Expr) -> Expr:
    match expr:
        case Chars(ranges):
            return _escape_class(ranges)
        case Seq(parts) | Alt(parts):
            return (seq if isinstance(expr, Seq) else alt)(*map(_escape, parts))
        case Repeat(part, least, most):
            return repeat(_escape(part), least, most)
    return spell(str(expr))[1:-1]


@lru_cache(maxsize=1024)
def _escape_class(ranges: Ranges) -> Expr:
    """One flat choice: with a group inside it, xgrammar's masks in a string take a thousand times longer."""
    endings: dict[str, list[tuple[int, int]]] = {}
    for point in _ESCAPED:
        if any(low <= point <= high for low, high in ranges):
            escape = spell(chr(point))[1:-1]
            endings.setdefault(escape[:-1], []).append((ord(escape[-1]),) * 2)
    plain = complement([*complement(ranges), *((point, point) for point in _ESCAPED)])
    return alt(chars(plain), *(seq(start, chars(last)) for start, last in endings.items()))


ANY_STRING: Final = lexeme(quoted(ANY_TEXT))
