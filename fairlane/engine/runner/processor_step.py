"""Runs the operator's logits processors on one step's logits, on the device and with no host sync.

What they change is added to each row's logit bias, and the logits stay as they are. So every backend's sampler works
unchanged: logprobs are the model's own, and the grammar's mask is applied again afterwards.
"""

import hashlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import torch
from torch import Tensor

from fairlane.engine.backends.sampling_buffers import SamplingBuffers
from fairlane.engine.profiling.recording import current_recording
from fairlane.engine.step_plan import PLACEHOLDER, Processed, Processing, StepResult
from fairlane.engine_api import FinishReason, InstalledProcessor, SamplingParams
from fairlane.logits_processors import Row

logger = logging.getLogger(__name__)

QUICK_S: Final = 0.001  # for a row. A call's time is divided evenly, so tenants share one only while they take less

Timed = Callable[[Callable[[], object]], Callable[[], float]]  # as `Device.timed`


class ProcessedSequence:
    """A row's sequence, if it uses processors."""

    def __init__(self, sampling: SamplingParams, prompt: Sequence[int], processing: Processing) -> None:
        self.tenant = processing.tenant
        self.arguments = dict(sampling.processors)
        self.is_quick = False
        self._sampling = sampling
        self._prompt = tuple(prompt)
        self._tokens = processing.tokens

    def row_for(self, processor: InstalledProcessor) -> Row:
        end = len(self._tokens) - 1 if self._tokens[-1] == PLACEHOLDER else len(self._tokens)
        key = f"processor {self._sampling.seed} {self._sampling.choice} {end}"
        seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") >> 1
        return Row(self.arguments[processor], self._prompt, self._tokens[len(self._prompt) : end], seed)


class ProcessedOutput(NamedTuple):
    sequence: ProcessedSequence
    row: int
    output: int
    logits_row: int
    legal_tokens: int | None  # how many its grammar allows, if it has one
    has_bias: bool  # of its own, which the buffer holds. If not, the buffer holds the last step's changes

    @property
    def is_forced(self) -> bool:
        """Jump-forward would not have sampled this token, so no processor is asked about it here either."""
        return self.legal_tokens == 1


@dataclass(slots=True)
class _Call:
    processor: InstalledProcessor
    members: list[int]  # indices into the step's outputs
    peaks: Tensor | None = None  # each row's greatest result; None if it raised
    elapsed_s: Callable[[], float] = float


class Workspace:
    """Buffers that steps reuse. On a CPU, the page faults of new ones would cost more than the work done in them."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def select(self, name: str, source: Tensor, indices: Tensor) -> Tensor:
        """Those rows of `source`, in the buffer of that name."""
        if name not in self._buffers or len(self._buffers[name]) < len(indices):
            self._buffers[name] = source.new_empty(len(indices), source.shape[1])
        rows = self._buffers[name][: len(indices)]
        torch.index_select(source, 0, indices, out=rows)
        return rows


class ProcessorStep:
    """`launch` comes between the LM head and the sampler, and `collect` after the sampler's results have arrived."""

    def __init__(
        self, outputs: Sequence[ProcessedOutput], buffers: SamplingBuffers, workspace: Workspace, timed: Timed
    ) -> None:
        self._select = workspace.select
        self._outputs = outputs
        self._buffers = buffers
        self._timed = timed
        self._calls: list[_Call] = []
        self._raised: set[int] = set()

    def launch(self, logits: Tensor) -> None:
        with torch.no_grad():
            gather_s = self._timed(lambda: self._gather(logits))
            used = {processor for each in self._outputs for processor in each.sequence.arguments}
            for processor in sorted(used, key=lambda processor: processor.order):
                for members in self._groups(processor):
                    self._apply(processor, members)
            self._overheads_s = gather_s, self._timed(lambda: self._write_bias(logits))

    def collect(self, result: StepResult) -> None:
        """Adds each row's time to the sampler's result, and explains the failures that are not the model's."""
        for member, (each, elapsed_s) in enumerate(zip(self._outputs, self._times_s(), strict=True)):
            failure = self._failure(member) if each.row in result.failed_rows else None
            if failure:
                result.failed_rows.remove(each.row)
            result.processed[each.row] = Processed(elapsed_s, failure)
            if not each.is_forced:
                each.sequence.is_quick = elapsed_s < QUICK_S

    def _gather(self, logits: Tensor) -> None:
        outputs = self._outputs
        self._logits_rows = self._on_device([each.logits_row for each in outputs])
        self._scores = self._select("scores", logits, self._logits_rows)
        self._sums = self._scores.sum(1)  # not finite if the model is at fault
        self._scores.nan_to_num_(0, 0, 0)
        self._has_failed = torch.zeros_like(self._sums, dtype=torch.bool)
        self._ceilings = None
        if any(each.legal_tokens is not None for each in outputs):
            self._ceilings = self._grammar_ceilings()[:, : logits.shape[1]]
            self._scores.clamp_max_(self._ceilings)

    def _grammar_ceilings(self) -> Tensor:
        """+inf for a legal token and -inf for another. On a CPU a table by byte is far faster than boolean masks."""
        buffers = self._buffers
        indices = self._on_device([each.output for each in self._outputs])
        is_masked = buffers.masked.index_select(0, indices)[:, None] != 0
        mask_bytes = torch.where(is_masked, buffers.masks.index_select(0, indices), -1).view(torch.uint8)
        numbers = torch.arange(256, device=indices.device)
        table = ((numbers[:, None] >> numbers[:8] & 1).float() - 0.5) * math.inf
        return self._select("ceilings", table, mask_bytes.flatten().int()).view(len(indices), -1)

    def _groups(self, processor: InstalledProcessor) -> list[list[int]]:
        """All of its rows together, except that a tenant with a new or a slow row has a call of its own."""
        users = {
            member: each.sequence
            for member, each in enumerate(self._outputs)
            if processor in each.sequence.arguments and not (each.is_forced or member in self._raised)
        }
        apart = {sequence.tenant for sequence in users.values() if not sequence.is_quick}
        groups: defaultdict[str | None, list[int]] = defaultdict(list)
        for member, sequence in users.items():
            groups[sequence.tenant if sequence.tenant in apart else None].append(member)
        return list(groups.values())

    def _apply(self, processor: InstalledProcessor, members: list[int]) -> None:
        """A call that raises is repeated in halves, until only the rows at fault are left."""
        self._calls.append(call := _Call(processor, members))
        began_s = time.perf_counter()
        call.elapsed_s = self._timed(lambda: self._attempt(call))
        if recording := current_recording.get():
            recording.add_call(processor.name, began_s)
        if call.peaks is not None:
            return
        if len(members) == 1:
            self._raised.update(members)
        else:
            self._apply(processor, members[: len(members) // 2])
            self._apply(processor, members[len(members) // 2 :])

    def _attempt(self, call: _Call) -> None:
        indices = self._on_device(call.members)
        given = self._select("given", self._scores, indices)
        shape = given.shape
        rows = [self._outputs[member].sequence.row_for(call.processor) for member in call.members]
        try:
            result = _checked(call.processor.instance.apply(given, rows), shape, self._scores.device)
            if result is not given:  # it may be a tensor that the processor keeps
                result = result.to(torch.float32, copy=True)
            if self._ceilings is not None:
                result.nan_to_num_(math.inf, math.inf, -math.inf)  # so that an illegal token's NaN is harmless
                result.clamp_max_(self._select("own ceilings", self._ceilings, indices))
            peaks = result.amax(1)
        except BaseException:  # SystemExit and a Rust panic too
            _log_failure(call.processor, f"failed on logits of {list(shape)}", has_traceback=True)
            return
        self._has_failed.index_copy_(0, indices, self._has_failed.index_select(0, indices) | ~peaks.isfinite())
        self._scores.index_copy_(0, indices, result.nan_to_num_(0, 0, -math.inf))  # for the next processor
        call.peaks = peaks

    def _write_bias(self, logits: Tensor) -> None:
        """A row that has failed gets every token banned, so the sampler gives it none."""
        if self._raised:
            self._has_failed.index_fill_(0, self._on_device(list(self._raised)), True)
        changes = self._scores.sub_(self._select("given", logits, self._logits_rows))
        changes.add_(torch.where(self._has_failed, -math.inf, 0)[:, None])
        bias = self._buffers.bias
        bias.index_fill_(0, self._on_device([each.row for each in self._outputs if not each.has_bias]), 0)
        bias.index_add_(0, self._on_device([each.row for each in self._outputs]), changes)

    def _on_device(self, indices: list[int]) -> Tensor:
        device = self._buffers.bias.device
        on_host = torch.tensor(indices, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        return on_host.to(device, non_blocking=True)

    def _times_s(self) -> list[float]:
        """A call that raised is charged to the rows that made it raise."""
        times_s = [sum(elapsed_s() for elapsed_s in self._overheads_s) / len(self._outputs)] * len(self._outputs)
        for call in self._calls:
            culprits = [member for member in call.members if member in self._raised] if call.peaks is None else []
            payers = culprits or call.members
            share_s = call.elapsed_s() / len(payers)
            for member in payers:
                times_s[member] += share_s
        return times_s

    def _failure(self, member: int) -> FinishReason | None:
        """Why the sampler gave a row no token. It reads from the device, which only a failed row waits for."""
        if not math.isfinite(self._sums[member].item()):
            return None
        for call in self._calls:
            if call.peaks is not None and member in call.members:
                peak = call.peaks[call.members.index(member)].item()
                if peak == -math.inf:
                    return "no_token_left"
                if not math.isfinite(peak):
                    _log_failure(call.processor, "returned NaN or +inf")
                    return "processor_failed"
        return "processor_failed" if member in self._raised else "no_token_left"


def timed_on_host(work: Callable[[], object]) -> Callable[[], float]:
    """By the clock and not the thread's processor time, as a processor that waits holds up the step too."""
    began_s = time.perf_counter()
    work()
    elapsed_s = time.perf_counter() - began_s
    return lambda: elapsed_s


def _checked(result: object, shape: torch.Size, device: torch.device) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"apply must return a tensor, and returned {type(result).__name__}")
    if result.shape != shape or result.device != device or result.layout != torch.strided:
        found = f"{list(result.shape)} on {result.device}"
        raise ValueError(f"apply must return a dense tensor of {list(shape)} on {device}, and returned {found}")
    if not result.is_floating_point():
        raise TypeError(f"apply must return floats, and returned {result.dtype}")
    return result


def _log_failure(processor: InstalledProcessor, what: str, *, has_traceback: bool = False) -> None:
    """A tenant can repeat a fault at will, so it is logged less and less often: the 1st time, the 2nd, the 4th..."""
    processor.failures += 1
    if processor.failures.bit_count() == 1:
        message = "The logits processor %s %s (%d failures so far)"
        logger.error(message, processor.name, what, processor.failures, exc_info=has_traceback)
