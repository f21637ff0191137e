"""What the pipeline yields to an API's adapter: one Started, any number of Output, and one Finished."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

from fairlane.engine_api import KVCompression, Usage
from fairlane.gateway.pipeline.scored_tokens import ScoredTokens
from fairlane.grammar.spec import Problem
from fairlane.parsers.parsed_reply import ToolCall
from fairlane.tenancy.meter import LimitStatus
from fairlane.tenancy.records import Lease

ChoiceFinish = Literal["stop", "length", "tool_calls"]


class TokenLogprob(NamedTuple):
    token: bytes  # may be part of a UTF-8 character
    logprob: float
    top_logprobs: Sequence[tuple[bytes, float]]
    text_offset: int  # where the token begins in the choice's text


class ChoiceDelta(Struct):
    """New output of one choice. A model writes reasoning first, then text, then tool calls.

    The `arguments` of a call to one of `Tools.custom` are its input as plain text.
    """

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)  # by index; only a call's first part has its name
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: ChoiceFinish | None = None
    stop_string: str | None = None  # the one that ended the choice
    prompt_logprobs: ScoredTokens | None = None  # such deltas come first, with nothing else but their part of the echo

    def extend(self, later: "ChoiceDelta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for index, part in later.tool_calls.items():
            self.tool_calls.setdefault(index, ToolCall(part.name)).arguments += part.arguments
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.stop_string = later.stop_string


class Started(Struct, frozen=True):
    """The request has been admitted and submitted. The scheduler may still refuse it."""

    model: str  # as the reply names it
    prompt_tokens: int
    limit_status: LimitStatus
    unenforced: Sequence[tuple[str, Problem]]  # keywords of non-strict schemas, each with its schema's field


class Output(Struct, frozen=True):
    """At most one delta for each choice. Asking for the next event shows that the client has taken this one."""

    deltas: list[ChoiceDelta]
    usage: Usage  # of the whole request, so far
    reasoning_tokens: int  # of its completion tokens
    kv_compression: KVCompression | None  # once any choice's output has come from a compressed KV cache

    @property
    def notices(self) -> dict[str, str]:
        """Fairlane's own fields, which every API adds to its reply."""
        return {"kv_compression": self.kv_compression} if self.kv_compression else {}


class Finished(Output, frozen=True):
    """The last output, held back until the request was billed. A batch line is billed later, through `lease`."""

    out_of_credit: bool  # a rate limit or a quota cut a choice short
    lease: Lease


Event = Started | Output | Finished
