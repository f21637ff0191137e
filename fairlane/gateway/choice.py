"""One choice of a reply: the engine's deltas in, text and logprobs out."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fairlane.messages import Delta, FinishReason, Request, Token, Usage
from fairlane.tokenize.detokenizer import Detokenizer


class Scored(NamedTuple):
    token: Token
    offset: int  # where its text begins in the choice's text


@dataclass(slots=True)
class Update:
    """New output of one choice."""

    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, later: "Update") -> None:
        self.text += later.text
        self.scored += later.scored
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(self, index: int, request: Request, detokenizer: Detokenizer, echo: str) -> None:
        self.index = index
        self.request = request
        self.finish_reason: FinishReason | None = None  # the text is complete
        self.cut_short = False  # it is being ended for want of credit
        self.read_tokens = 0  # from the engine
        self.taken_tokens = 0  # by the client
        self.granted_tokens = 0
        self.top_up_at = 0  # taken tokens
        self._prompt_usage = Usage()
        self._detokenizer = detokenizer
        self._echo = echo
        self._held: deque[Scored] = deque()  # logprobs wait with their text, or they would give a stop string away

    def usage(self) -> Usage:
        """So far. Tokens that the engine made past a stop string, before it heard of it, are not billed."""
        return replace(self._prompt_usage, completion_tokens=self.read_tokens)

    def absorb(self, delta: Delta) -> Update | None:
        if delta.finish:
            self._prompt_usage = delta.finish.usage
        elif not self.read_tokens:
            self._prompt_usage = Usage(len(self.request.prompt), delta.cached_tokens)
        return None if self.finish_reason else self._read(delta)

    def _read(self, delta: Delta) -> Update | None:
        sampling, detokenizer = self.request.sampling, self._detokenizer
        reason = delta.finish.reason if delta.finish else None
        update = Update(
            self.index, self._echo, finish_reason="length" if reason == "abort" and self.cut_short else reason
        )
        self._echo = ""
        for token in delta.tokens:
            self.read_tokens += 1
            if token.id in sampling.stop_tokens:
                break
            if token.logprob is not None:
                self._held.append(Scored(token, detokenizer.decoded_chars))
            update.text += detokenizer.push(token.id, may_stop=self.read_tokens >= sampling.min_tokens)
            if detokenizer.stopped:
                break
        if delta.finish:
            update.text += detokenizer.flush()
        if detokenizer.stopped:
            update.finish_reason = "stop"
        everything = delta.finish and not detokenizer.stopped
        while self._held and (everything or self._held[0].offset < detokenizer.released_chars):
            update.scored.append(self._held.popleft())
        self.finish_reason = update.finish_reason
        return update if update.text or update.scored or update.finish_reason else None
