"""What an operator's logits processor is written against. docs/logits-processors.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

__all__ = ["LogitsProcessor", "Model", "Row"]


@dataclass(frozen=True)
class Model:
    """The model that one instance of a processor serves."""

    name: str
    tokenizer: Any  # a `tokenizers.Tokenizer`. The server uses it too, so it must not be changed
    vocab_size: int  # the width of the logits, which may exceed the tokenizer's size
    end_tokens: frozenset[int]
    device: str  # of the logits: "cpu" or "cuda"


@dataclass(frozen=True, slots=True)
class Row:
    """One choice of one request, whose next token is about to be sampled."""

    arguments: Any  # what `prepare` returned. The request's choices share it
    prompt: Sequence[int]
    output: Sequence[int]  # every token so far, including those that a grammar has forced
    seed: int  # for random numbers. It follows from the request's seed, the choice and the position


class LogitsProcessor(ABC):
    """Changes the logits of the requests that ask for it, before each token is sampled.

    A row's result must depend only on its logits and its `Row`. The server may call `apply` again for a position, or
    skip one, and tells a processor nothing when a request is preempted or ends.
    """

    Arguments: ClassVar[type[msgspec.Struct]] = msgspec.defstruct("Arguments", [])  # its keys of `vllm_xargs`
    is_always_on: ClassVar[bool] = False  # if not, it applies to the requests that give one of its arguments

    def __init__(self, model: Model) -> None:
        self.model = model

    def prepare(self, arguments: Any) -> Any:
        """Turns a request's `Arguments` into its `Row.arguments`. A ValueError refuses it, with that message.

        It runs once for each request, on a thread of the gateway, and may run beside `apply` and beside itself.
        """
        return arguments

    @abstractmethod
    def apply(self, logits: Any, rows: Sequence[Row]) -> Any:
        """Takes a float32 torch tensor of [row, vocabulary], and returns one like it. It may change its input.

        The input's memory is used again after the call.
        -inf bans a token, and a grammar's illegal tokens come as -inf. NaN and +inf fail the row's request.
        """
