"""The collectives that a model and its runner use. This base class is for a single process, which has none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from fairlane.engine.distributed.shard import Shard
from fairlane.engine.step_plan import StepPlan

Collective = Callable[[Tensor], None]  # reads or writes [row, width] in place


class Communicator:
    """A collective is None on a rank that takes no part in it."""

    shard = Shard()
    recv: Collective | None = None  # every token's residual, from rank 0's embedding or the previous stage
    all_reduce: Collective | None = None  # a row-parallel layer's partial sums, within the stage
    send: Collective | None = None  # the residual, to the next stage
    send_outputs: Collective | None = None  # the outputs' hidden states, from the last stage to rank 0

    def __init__(self) -> None:
        # Called before NCCL's communicators are aborted, which waits for as long as a CUDA graph refers to one.
        self.free_graphs: Callable[[], None] = lambda: None

    def recv_outputs(self, buffer: Tensor) -> Callable[[], object]:
        """On rank 0, with several stages: starts to receive the next outputs. Returns a function that waits."""
        raise NotImplementedError

    def broadcast_plan(self, plan: StepPlan) -> AbstractContextManager[None]:
        """Wraps a forward pass, and has the other ranks run the same plan."""
        return nullcontext()

    def collective(self) -> AbstractContextManager[None]:
        """Wraps any other call that waits for a rank."""
        return nullcontext()

    def all_reduce_min(self, number: int) -> int:
        """The smallest of all ranks' numbers."""
        return number


SINGLE_PROCESS = Communicator()
