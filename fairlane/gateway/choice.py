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
        self.usage: Usage | None = None  # the engine is done too
        self.read_tokens = 0
        self.granted_tokens = request.credit_tokens
        self._detokenizer = detokenizer
        self._echo = echo
        self._held: deque[Scored] = deque()  # logprobs wait with their text, or they would give a stop string away

    def absorb(self, delta: Delta) -> Update | None:
        update = None if self.finish_reason else self._read(delta)
        if delta.finish:
            # Tokens that the engine made past a stop string, before it heard of it, are not billed.
            self.usage = replace(delta.finish.usage, completion_tokens=self.read_tokens)
        return update

    def _read(self, delta: Delta) -> Update | None:
        sampling, detokenizer = self.request.sampling, self._detokenizer
        update = Update(self.index, self._echo, finish_reason=delta.finish.reason if delta.finish else None)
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
