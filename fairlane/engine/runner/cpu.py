"""The synchronous runner, for the CPU and reference backends."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property

import torch

from fairlane.engine.lora.store import SlotStore
from fairlane.engine.models.base import CausalLM
from fairlane.engine.runner.input_batch import InputBatch, OutputLayout
from fairlane.engine.runner.processor_step import ProcessorStep, Workspace, timed_on_host
from fairlane.engine.runner.query_recorder import QueryRecorder
from fairlane.engine.runner.sampling_state import SamplingState
from fairlane.engine.runner.scoring_state import ScoringState
from fairlane.engine.runner.slot_copier import SlotCopier
from fairlane.engine.step_plan import Chunk, Masks, StepPlan, StepResult
from fairlane.engine.step_timer import StepTimer


class CpuRunner:
    """A step is three captured functions of fixed buffers: the forward pass, the LM head and the sampler.

    For prompt logprobs, the LM head and a fourth function, the scorer, first run on each slice of the scored outputs.
    """

    is_async = False

    def __init__(self, model: CausalLM, batch: InputBatch, *, pruning: bool = True) -> None:
        backend = model.backend
        self.model = model
        self.max_tokens = batch.max_tokens
        self.max_outputs = batch.max_outputs
        self.takes_trees = model.takes_trees
        self.timer = StepTimer()
        self.adapter_store = SlotStore(model.adapters, model.weight_bytes) if model.adapters.slots else None
        self._batch = batch
        self._query_recorder = None if model.cache.queries is None else QueryRecorder(model.cache)
        self.forward_pass = backend.capture(batch, lambda: model.forward(batch))
        if (lm_head := model.lm_head) is None:  # only rank 0 samples
            return
        self._in_flight: deque[tuple[OutputLayout, torch.Tensor, Callable[[], object]]] = deque()
        self._hidden = self.forward_pass
        if model.communicator.shard.stages > 1:
            self._hidden = backend.capture(batch, self._returned_hidden)
        self._sampling = SamplingState(batch.max_rows, model.config.vocab_size, backend.head_costs if pruning else None)
        self._last_logits_rows: dict[int, int] = {}  # by row: where the logits of its last output are
        self._workspace = Workspace()
        self._scoring = ScoringState(batch, model.config.vocab_size)
        self._lm_head = backend.capture(batch, lambda: lm_head(batch, backend.select_full(batch, self._hidden.output)))

        def sampler() -> object:
            hidden = backend.select_sampled(batch, self._hidden.output)
            backend.sample(self._lm_head.output, lm_head.candidate_logits(hidden, self._sampling), self._sampling)
            return hidden

        self._sampler = backend.capture(batch, sampler)
        self._scorer = backend.capture(batch, lambda: backend.score(batch, self._lm_head.output, self._scoring))

    def forward(self, plan: StepPlan) -> None:
        self.begin_forward(plan)
        if self.model.communicator.shard.awaits_outputs:
            self.end_forward()

    def begin_forward(self, plan: StepPlan) -> None:
        communicator = self.model.communicator
        with communicator.broadcast_plan(plan):
            self._batch.fill(plan)
            self.timer.lap("prepare")
            self.forward_pass.run(plan.interrupt)
            if self._query_recorder:
                self._query_recorder.store(plan.chunks)
            if communicator.send_outputs:
                communicator.send_outputs(self.model.backend.read(self.forward_pass.output))
            if communicator.shard.awaits_outputs:
                buffer = torch.empty(self._batch.output_count, self.model.config.hidden_size)
                self._in_flight.append((self._batch.save_outputs(), buffer, communicator.recv_outputs(buffer)))
        self.timer.lap("forward")

    def end_forward(self) -> None:
        layout, self._returned, wait = self._in_flight.popleft()
        with self.model.communicator.collective():
            wait()
        self._batch.restore_outputs(layout)
        self._hidden.run()
        self.timer.lap("forward")

    def sample(self, plan: StepPlan, masks: Masks) -> None:
        if plan.verifies_drafts and (copies := self._batch.accepted_copies(plan.chunks)):
            self._slot_copier.copy_on_host(copies)
        sampling = [chunk for chunk in plan.chunks if chunk.samples]
        for outputs in self._scoring.prepare(plan.chunks):
            self._score(outputs)
        self._sampling.prepare(plan.chunks)
        if plan.verifies_drafts and self._last_logits_rows:
            self._sampling.constrain(masks, has_logits=True)
        else:
            self._run_lm_head(sampling, masks)
        self._result = self._scoring.collect(self._run_sampler(sampling))

    def collect(self) -> StepResult:
        return self._result

    def synchronize(self) -> None:
        """Every call has done its work by the time it returns."""

    def logits(self) -> torch.Tensor:
        """A copy of what the last `sample` computed: [output that was not pruned, vocabulary]."""
        return self.model.backend.read(self._lm_head.output)

    def scored_logits(self, plan: StepPlan) -> Iterator[torch.Tensor]:
        """In place of `sample`: the logits of the tokens that the plan scores, some at a time."""
        for outputs in self._scoring.prepare(plan.chunks):
            self._batch.choose_full(outputs)
            self._lm_head.run()
            yield self.logits()

    @cached_property
    def _slot_copier(self) -> SlotCopier:
        return SlotCopier(self.model.cache)

    def _returned_hidden(self) -> object:
        def fill(hidden: torch.Tensor) -> None:
            hidden.copy_(self._returned)

        hidden = self.model.backend.allocate_residual(self._batch, self.model.config.hidden_size, outputs=True)
        self.model.backend.communicate(hidden, fill)
        return hidden

    def _score(self, outputs: list[int]) -> None:
        self._batch.choose_full(outputs)
        self._lm_head.run()
        self.timer.lap("forward")
        self._scorer.run()
        self.timer.lap("sample")

    def _run_lm_head(self, sampling: list[Chunk], masks: Masks) -> None:
        """Unless all rows are pruned, one with drafts gets logits for each now, so that the weights are read once."""
        unpruned = self._sampling.constrain(masks, [chunk.drafts for chunk in sampling])
        full: list[int] = []
        self._last_logits_rows = {}
        for chunk in (sampling[output] for output in unpruned):
            last = self._batch.last_outputs[chunk.row]
            full += range(last - chunk.drafts, last + 1)
            self._last_logits_rows[chunk.row] = len(full) - 1
        self._batch.choose_full(full)
        self.timer.lap("prepare")
        if full:
            self._lm_head.run()
        self.timer.lap("forward")

    def _run_sampler(self, sampling: list[Chunk]) -> StepResult:
        self._batch.choose_sampled([self._batch.last_outputs[chunk.row] - chunk.drafts for chunk in sampling])
        self._sampling.set_full_rows([self._last_logits_rows.get(chunk.row, 0) - chunk.drafts for chunk in sampling])
        self.timer.lap("prepare")
        processors = self._run_processors()
        if sampling:
            self._sampler.run()
        self.timer.lap("sample")
        result = self._sampling.collect()
        if processors:
            processors.collect(result)
        return result

    def _run_processors(self) -> ProcessorStep | None:
        if not (outputs := self._sampling.processed_outputs()):
            return None
        if self.model.backend.name == "cpu" and torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # its threads would spin on the kernels' cores
        processors = ProcessorStep(outputs, self._sampling, self._workspace, timed_on_host)
        logits = self._lm_head.output
        processors.launch(logits if isinstance(logits, torch.Tensor) else logits.view())
        return processors
