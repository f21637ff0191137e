"""Follows one choice through its grammar: which tokens may come next, and which must."""

import codecs
from collections import deque
from collections.abc import Collection
from typing import Final

from fairlane.grammar.matchers import Matcher, MatcherFailed
from fairlane.messages import GuideFailed
from fairlane.tokenize.continuation import Continuation

_MOST_FORCED_BYTES: Final = 256  # tokenized at a time


class GrammarGuide:
    """Its matcher is ahead of the choice by the forced tokens that the engine has yet to take."""

    def __init__(self, matcher: Matcher, end_tokens: Collection[int], text: Continuation | None) -> None:
        """Without `text`, nothing is forced."""
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._end_bits = sum(1 << token for token in end_tokens)
        self._text = text
        self._ahead: deque[int] = deque()
        self._last_spelling = b""
        self._look_ahead()

    @property
    def forced_token(self) -> int | None:
        return self._ahead[0] if self._ahead else None

    def mask(self) -> bytes:
        return (1 << self._ahead[0]).to_bytes(len(self._mask), "little") if self._ahead else self._mask

    def advance(self, token: int) -> bool:
        if self._ahead:
            if token != self._ahead[0]:
                return False
            self._ahead.popleft()
        elif token >= 8 * len(self._mask) or not self._mask[token >> 3] >> (token & 7) & 1:
            return False
        elif token not in self._end_tokens:
            self._look_ahead(token)
        return True

    def _look_ahead(self, token: int | None = None) -> None:
        try:
            if token is not None:
                self._accept(token)
                self._last_spelling = self._text.spellings[token] if self._text else b""
            self._mask = self._matcher.mask()
            if self._text:
                self._force(self._text)
        except MatcherFailed as error:
            raise GuideFailed(str(error)) from error
        legal = int.from_bytes(self._mask, "little")
        if not legal:
            raise GuideFailed("no token can continue the text")
        if self._text and not legal & ~self._end_bits:
            self._ahead.append(min(self._end_tokens))

    def _accept(self, token: int) -> None:
        if not self._matcher.accept(token):
            raise MatcherFailed("it refused a token that it had offered")

    def _force(self, text: Continuation) -> None:
        """Takes the forced bytes' tokens, less any that the tokenizer might cut otherwise for what follows."""
        forced, legal = self._forced_bytes(text)
        if not forced or _is_inside_character(forced):
            return
        whole, size = codecs.utf_8_decode(forced)
        tokens = (text.encode(whole, self._last_spelling) if whole else None) or []
        open_ended = size < len(forced) or size == _MOST_FORCED_BYTES
        if tokens := tokens[: -2 if open_ended else text.settled_count(tokens, legal)]:
            for token in tokens:
                self._accept(token)
            self._ahead += tokens
            self._mask, self._last_spelling = self._matcher.mask(), text.spellings[tokens[-1]]

    def _forced_bytes(self, text: Continuation) -> tuple[bytes, int]:
        """What every continuation begins with, and a bit for each token that is legal after that."""
        forced, legal = b"", int.from_bytes(self._mask, "little")
        while len(forced) < _MOST_FORCED_BYTES and (token := text.common_byte(legal)) is not None:
            self._accept(token)
            forced, legal = forced + text.spellings[token], int.from_bytes(self._matcher.mask(), "little")
        if forced:
            self._matcher.rollback(len(forced))
        return forced, legal


def _is_inside_character(data: bytes) -> bool:
    return b"\x80" <= data[:1] < b"\xc0"
