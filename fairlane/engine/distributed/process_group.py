"""The ranks' process groups: activations go by NCCL on GPUs and by gloo on CPUs, and all else by gloo."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from fairlane.engine.distributed import plan_codec
from fairlane.engine.distributed.communicator import Collective, Communicator
from fairlane.engine.distributed.mailbox import Inbox, Outbox
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.step_plan import RunnerLost, StepPlan

_HEARTBEAT_TIMEOUT_S = 10  # a silent rank then counts as lost. One that exits is noticed at the next heartbeat
_LOADING_TIMEOUT_S = 120
_HEARTBEAT_S = 0.25
_NO_TIMEOUT = timedelta(days=3650)  # a rank may wait for a download, or for work


class GroupCommunicator(Communicator):
    def __init__(self, shard: Shard, *, on_gpu: bool, store: Any = None) -> None:
        """Without a `store`, the rendezvous is the one in torchrun's environment variables."""
        super().__init__()
        self.shard = shard
        self.failure_reason: str | None = None  # why a rank was lost
        self.on_loss: Callable[[], None] = lambda: None
        self.ended = threading.Event()  # by rank 0's `end`, or by the loss of a rank
        self._on_gpu = on_gpu
        self._ending = False
        self._held_plan: bytes | None = None
        self.loaded = False
        self._aborted = threading.Lock()  # acquired once, and never released
        # torch's abort needs its NCCL watchdog to abort nothing itself. It also needs NCCL in the default group: only
        # then does it abort all communicators in one NCCL group call, without which they can deadlock each other.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        backends = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backends, timeout=_NO_TIMEOUT, world_size=shard.ranks, rank=shard.rank, store=store)
        size, backend = shard.tensor_size, "nccl" if on_gpu else "gloo"
        # Every rank must take part in making every group.
        self._stage_groups = [
            dist.new_group(list(range(first, first + size)), _NO_TIMEOUT, backend)
            for first in range(0, shard.ranks, size)
        ]
        self._pipeline_group = dist.new_group(timeout=_NO_TIMEOUT, backend=backend)
        # Apart from the pipeline's, in whose order a stage that returns one step would wait for the next to be sent.
        self._outputs_group = dist.new_group(timeout=_NO_TIMEOUT, backend=backend)
        self._heartbeat_group = dist.new_group(timeout=_NO_TIMEOUT, backend="gloo")
        self._side_group = dist.new_group(timeout=_NO_TIMEOUT, backend="gloo")
        orders_group = dist.new_group(timeout=_NO_TIMEOUT, backend="gloo")
        self._inbox = Inbox(0, orders_group) if shard.rank else None
        self.outboxes = {} if shard.rank else {rank: Outbox(rank, orders_group) for rank in range(1, shard.ranks)}
        self._bind_collectives(shard)
        self._heartbeat_thread = threading.Thread(target=self._heartbeat, name="fairlane-heartbeat", daemon=True)
        self._heartbeat_thread.start()

    def _bind_collectives(self, shard: Shard) -> None:
        rank, size = shard.rank, shard.tensor_size
        if size > 1:
            self.all_reduce = _in_place(self._all_reduce)
            self.recv = _in_place(partial(dist.broadcast, src=0, group=self._stage_groups[0]))
        if shard.stage:
            self.recv = self._receiver(rank - size)
        if not shard.is_last_stage:
            self.send = self._sender(rank + size)
        elif shard.stage and not shard.tensor_rank:
            self.send_outputs = partial(dist.send, dst=0, group=self._outputs_group)

    def recv_outputs(self, buffer: Tensor) -> Callable[[], object]:
        work = dist.irecv(buffer, self.shard.ranks - self.shard.tensor_size, self._outputs_group)
        assert work
        return work.wait

    def _receiver(self, rank: int) -> Collective:
        if self._on_gpu:
            return _in_place(partial(dist.recv, src=rank, group=self._pipeline_group))
        inbox = Inbox(rank, self._pipeline_group)
        return lambda x: np.copyto(x.numpy(), np.frombuffer(inbox.get(), np.float32).reshape(x.shape))

    def _sender(self, rank: int) -> Collective:
        """Of a residual, which is float32. On the CPU it does not wait for the next stage to end an earlier step."""
        if self._on_gpu:
            return _in_place(partial(dist.send, dst=rank, group=self._pipeline_group))
        outbox = Outbox(rank, self._pipeline_group)

        def send(x: Tensor) -> None:
            self._send_held_plan()
            outbox.put(x.numpy().tobytes())

        return send

    def _all_reduce(self, part: Tensor) -> None:
        group = self._stage_groups[self.shard.stage]
        if self._on_gpu:
            dist.all_reduce(part, group=group)
            return
        # gloo's all-reduce sums ranks in an order that depends on a row's index, which would break batch invariance.
        parts = part.new_empty(self.shard.tensor_size, *part.shape)
        dist.all_gather(list(parts), part, group)
        part.copy_(parts[0])
        for other in parts[1:]:
            part += other

    def broadcast(self, data: bytes) -> None:
        """From rank 0, to every other rank's `recv_order`. It does not wait for one that is busy."""
        for outbox in self.outboxes.values():
            outbox.put(data)

    def recv_order(self) -> bytearray:
        """On any other rank: rank 0's next message."""
        assert self._inbox
        return self._inbox.get()

    def reply(self, data: bytes) -> None:
        """On any other rank: answers an order."""
        with self.collective():
            dist.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), 0)

    def recv_reply(self, rank: int, size_bytes: int) -> memoryview:
        dist.recv(reply := torch.empty(size_bytes, dtype=torch.uint8), rank)
        return reply.numpy().data

    def gather_aside(self, data: bytes) -> list[bytes]:
        """Every rank's, in a process group that steps do not use. One thread at a time may call it."""
        lengths = torch.zeros(self.shard.ranks, 1, dtype=torch.int64)
        dist.all_gather(list(lengths), torch.tensor([len(data)]), self._side_group)
        own = torch.frombuffer(bytearray(data.ljust(int(lengths.max()) + 1)), dtype=torch.uint8)
        dist.all_gather(list(everyone := own.new_empty(self.shard.ranks, len(own))), own, self._side_group)
        return [each.numpy().tobytes()[: int(length)] for each, length in zip(everyone, lengths, strict=True)]

    def all_reduce_min(self, number: int) -> int:
        with self.collective():
            work = dist.all_reduce(tensor := torch.tensor([number]), dist.ReduceOp.MIN, async_op=True)
            while not work.is_completed():  # `wait` would notice neither Ctrl-C nor a lost rank
                if self.ended.wait(0.01):
                    raise RunnerLost
            work.wait()
        return int(tensor)

    @contextmanager
    def broadcast_plan(self, plan: StepPlan) -> Iterator[None]:
        """A send gives up the GIL, which the gateway then keeps while it writes out the last step's tokens.

        So if no other rank computes in the first stage, the plan is held until that stage's kernels have run.
        """
        with self.collective():
            if not self.shard.rank:
                self._held_plan = plan_codec.encode(plan)
            if self._on_gpu or self.shard.tensor_size > 1:
                self._send_held_plan()
            yield

    def _send_held_plan(self) -> None:
        if self._held_plan:
            self.broadcast(self._held_plan)
            self._held_plan = None

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Wraps collective calls. A failure leaves the ranks out of sync, so it is fatal and never retried."""
        if self.ended.is_set():
            raise RunnerLost(self.failure_reason or "the ranks have shut down")
        try:
            yield
        except Exception as error:
            self._record_loss(error)
            raise RunnerLost(self.failure_reason) from error

    def wait_until_loaded(self) -> None:
        """Called when this rank has loaded its shard. It returns when all have."""
        self.all_reduce_min(0)
        self.loaded = True

    def end(self) -> None:
        """Called on rank 0. All ranks learn of the shutdown in the same heartbeat."""
        self._ending = True
        self._heartbeat_thread.join(_HEARTBEAT_TIMEOUT_S)

    def close(self) -> None:
        """On GPUs it aborts: NCCL's clean shutdown needs every rank, and the others have exited."""
        if self._on_gpu:
            self._abort()
        else:
            dist.destroy_process_group()

    def _abort(self) -> None:
        if self._aborted.acquire(blocking=False):
            self.free_graphs()
            dist.distributed_c10d._abort_process_group()

    def _heartbeat(self) -> None:
        try:
            while not self.ended.wait(_HEARTBEAT_S):
                ending = torch.tensor([int(self._ending)])
                dist.all_reduce(ending, group=self._heartbeat_group, async_op=True).wait(
                    timedelta(seconds=_HEARTBEAT_TIMEOUT_S if self.loaded else _LOADING_TIMEOUT_S)
                )
                if ending:
                    self.ended.set()
        except Exception as error:
            self._record_loss(error)
        if self.failure_reason and self._on_gpu and not self.shard.rank:  # the other ranks just exit
            self._abort()  # frees a step whose NCCL kernel waits for the lost rank

    def _record_loss(self, error: Exception) -> None:
        if not self.ended.is_set():
            self.failure_reason = str(error).split("] ", 1)[-1].split(". ")[0][:300] or type(error).__name__
            self.ended.set()
            self.on_loss()


def _in_place(operation: Callable[[Tensor], object]) -> Collective:
    def collective(x: Tensor) -> None:
        if len(x):  # a step may have no outputs
            operation(contiguous := x.contiguous())
            x.copy_(contiguous)

    return collective
