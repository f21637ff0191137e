"""How JSON is spelt in a constrained reply: no whitespace, and one spelling for each character."""

import json
from functools import lru_cache
from typing import Final

from fairlane.grammar.expressions import (
    ANY_TEXT,
    Chars,
    Expr,
    Lexeme,
    Ranges,
    alt,
    chars,
    complement,
    lexeme,
    map_leaves,
    seq,
)

_ESCAPED: Final = (*range(0x20), ord('"'), ord("\\"))


def spell(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def quoted(expr: Expr) -> Expr:
    """The JSON strings whose content matches a regular expression."""
    return seq('"', map_leaves(expr, _escape), '"')


def in_quotes(texts: Lexeme) -> Lexeme:
    return Lexeme(tuple(map(quoted, texts.all_of)), tuple(map(quoted, texts.none_of)))


def _escape(leaf: Expr) -> Expr:
    return _escape_class(leaf.ranges) if isinstance(leaf, Chars) else spell(str(leaf))[1:-1]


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
