"""Matches the regular expressions of a PEFT config against a model's module names, in bounded work.

They are a tenant's, and `re` can backtrack for hours while it holds the GIL. So `re` only parses them. The names are
laid end to end, a set of positions is the bits of one integer, and a pattern is applied to all of them at once, from
its end: each part turns the positions where it may stop into those where it may start.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from fairlane.adapters.errors import BadAdapter, UnsupportedAdapter, quoted

_MAX_PATTERN_CHARS = 4096
_MAX_OPERATIONS = 20_000  # for one pattern; those that tools write take a few hundred

_CATEGORIES = {
    "CATEGORY_DIGIT": r"\d",
    "CATEGORY_NOT_DIGIT": r"\D",
    "CATEGORY_SPACE": r"\s",
    "CATEGORY_NOT_SPACE": r"\S",
    "CATEGORY_WORD": r"\w",
    "CATEGORY_NOT_WORD": r"\W",
}


class _TooComplex(Exception):
    pass


class ModuleNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._first_position: dict[str, int] = {}
        self._before: defaultdict[str, int] = defaultdict(int)  # the positions ahead of each character
        self._ends = 0
        position = 0
        for name in names:
            self._first_position[name] = position
            for offset, char in enumerate(name):
                self._before[char] |= 1 << (position + offset)
            position += len(name) + 1
            self._ends |= 1 << (position - 1)
        self._everywhere = (1 << position) - 1
        self._beginnings = (self._ends << 1 | 1) & self._everywhere
        self._operations = 0

    def matching(self, option: str, pattern: str, *, whole: bool, template: str = "{}") -> set[str]:
        """As `re.fullmatch` or `re.match` would with the pattern in its template. `option` is named in a refusal."""
        subject = f"{option} has the pattern {quoted(pattern)}, which"
        self._operations = 0
        try:
            if len(pattern) > _MAX_PATTERN_CHARS:
                raise _TooComplex
            parsed = _parser.parse(template.format(pattern))
            if parsed.state.flags & re.IGNORECASE:
                raise _TooComplex
            starts = self._starts(parsed, self._ends if whole else self._everywhere)
        except (re.error, OverflowError, ValueError) as error:
            raise BadAdapter("config", f"{subject} is not a valid regular expression.") from error
        except (_TooComplex, RecursionError) as error:
            raise UnsupportedAdapter("config", f"{subject} is too complex. List the modules by name.") from error
        bits = f"{starts:0{self._everywhere.bit_length()}b}"[::-1]
        return {name for name, position in self._first_position.items() if bits[position] == "1"}

    def _starts(self, parts: Sequence[tuple[Any, Any]], stops: int) -> int:
        self._count(1 + len(parts))
        for kind, value in reversed(parts):
            stops = self._part_starts(kind.name, value, stops)
        return stops

    def _part_starts(self, kind: str, value: Any, stops: int) -> int:
        match kind, value:
            case "LITERAL", code:
                return stops >> 1 & self._before.get(chr(code), 0)
            case "NOT_LITERAL", code:
                return stops >> 1 & ~self._ends & ~self._before.get(chr(code), 0)
            case "ANY", _:
                return stops >> 1 & ~self._ends
            case "IN", members:
                return stops >> 1 & self._before_class(members)
            case "AT", anchor:
                return stops & self._anchored(anchor.name)
            case "SUBPATTERN", (_, flags, _, parts) if not flags & re.IGNORECASE:
                return self._starts(parts, stops)
            case "BRANCH", (_, branches):
                return reduce(or_, (self._starts(branch, stops) for branch in branches))
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, parts):
                return self._repeat_starts(parts, least, most, stops)
            case "ASSERT", (1, parts):
                return stops & self._starts(parts, self._everywhere)
            case "ASSERT_NOT", (1, parts):
                return stops & ~self._starts(parts, self._everywhere)
        raise _TooComplex  # a lookbehind, a backreference, or a group that never gives back

    def _repeat_starts(self, parts: Sequence[tuple[Any, Any]], least: int, most: int, stops: int) -> int:
        for _ in range(least):
            stops = self._starts(parts, stops)
        new = stops
        for _ in range(most - least):
            if not (new := self._starts(parts, new) & ~stops):
                break
            stops |= new
        return stops

    def _anchored(self, anchor: str) -> int:
        if anchor.startswith("AT_BEGINNING"):
            return self._beginnings
        if anchor.startswith("AT_END"):
            return self._ends
        in_word = self._before_any(r"\w")
        boundaries = in_word ^ in_word << 1
        return boundaries if anchor == "AT_BOUNDARY" else ~boundaries

    def _before_class(self, members: Sequence[tuple[Any, Any]]) -> int:
        found = 0
        for kind, value in members:
            if kind.name == "LITERAL":
                self._count(1)
                found |= self._before.get(chr(value), 0)
            elif kind.name == "RANGE":
                self._count(2)
                found |= reduce(or_, (at for char, at in self._before.items() if value[0] <= ord(char) <= value[1]), 0)
            elif kind.name == "CATEGORY":
                found |= self._before_any(_CATEGORIES[value.name])
        return ~found & ~self._ends if members[0][0].name == "NEGATE" else found

    def _before_any(self, category: str) -> int:
        self._count(4)
        return reduce(or_, (self._before[char] for char in re.findall(category, "".join(self._before))), 0)

    def _count(self, operations: int) -> None:
        self._operations += operations
        if self._operations > _MAX_OPERATIONS:
            raise _TooComplex
