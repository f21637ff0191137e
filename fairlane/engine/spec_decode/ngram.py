"""Drafts by n-gram lookup: what followed the text's last few tokens when they came before."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.drafter import Draft

_MATCH_TOKENS = (2, 4, 8)
_MAX_LOOKBACK_TOKENS = 1 << 15  # so that a step's cost has a bound, whatever the context
_MAX_MISALIGNED = 16  # matches of the bytes that begin inside a token, which a prompt could be full of
_TOKEN_BYTES = array("i").itemsize


class Match(NamedTuple):
    """An earlier place where the text's last tokens stand."""

    following: int  # the index of the token after it
    tokens: int  # at least so many are the same


class NgramDrafter:
    step_s = 0.0

    def __init__(self) -> None:
        self.matches: dict[Sequence, Match] = {}  # of the latest proposal
        self._texts: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        drafts = {}
        self.matches = {}
        for sequence, count in lengths.items():
            text = self._texts.setdefault(sequence, bytearray())
            text += array("i", sequence.tokens[len(text) // _TOKEN_BYTES :])
            if match := _longest_match(text):
                self.matches[sequence] = match
                run = sequence.tokens[match.following : match.following + count]
                drafts[sequence] = Draft((run * count)[:count])  # a run that reaches the end is a cycle, so it repeats
        return drafts


def _longest_match(text: bytearray) -> Match | None:
    """The latest of them."""
    match = None
    begin = max(0, len(text) - _MAX_LOOKBACK_TOKENS * _TOKEN_BYTES)
    end = len(text) - _TOKEN_BYTES
    for tokens in _MATCH_TOKENS:
        suffix = text[-tokens * _TOKEN_BYTES :]
        for _ in range(_MAX_MISALIGNED):
            if (at := text.rfind(suffix, begin, end)) <= 0 or not at % _TOKEN_BYTES:
                break
            end = at + len(suffix) - 1
        if at < 0 or at % _TOKEN_BYTES:
            break
        end = at + len(suffix)  # a longer match can end no later
        match = Match(end // _TOKEN_BYTES, tokens)
    return match
