"""Adds a head's drafts to steps that overlap. The device verifies them, so no step waits for its commit."""

from msgspec.structs import replace

from fairlane.engine.scheduler.scheduler import LaunchedStep, Scheduler
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.device_head import DeviceHeadDrafter, can_draft
from fairlane.engine.spec_decode.draft_lengths import DraftLengths
from fairlane.engine.spec_decode.speculator import Speculation, Speculator
from fairlane.engine.step_plan import Chunk, StepPlan, StepResult


class DeviceSpeculator(Speculator):
    """A draft is bounded as if all of the running step's will be accepted, so nothing has to be undone but a stop."""

    _drafter: DeviceHeadDrafter

    def __init__(
        self, scheduler: Scheduler, drafter: DeviceHeadDrafter, lengths: DraftLengths, *, max_outputs: int
    ) -> None:
        """The drafter makes a tree only if the runner takes one."""
        super().__init__(
            scheduler, drafter, lengths, max_outputs=max_outputs, takes_trees=True, read_pass=drafter.read_pass
        )

    def add_drafts(self, plan: StepPlan, *, is_overlapped: bool = False) -> Speculation:
        speculation = super().add_drafts(plan)
        if not speculation.drafts:
            return speculation
        chunks = [replace(c, max_accepted=_depth(c)) if c.drafts else c for c in speculation.plan.chunks]
        return speculation._replace(plan=StepPlan(chunks))

    def awaits(self, step: LaunchedStep) -> bool:
        return False

    def record_acceptance(self, speculation: Speculation) -> None:
        self._drafter.read_pass(speculation.plan if speculation.sequences else StepPlan([]), speculation.sequences)

    def record_commit(self, step: LaunchedStep, result: StepResult) -> None:
        for chunk in step.plan.chunks if result.accepted_nodes else ():
            if chunk.drafts:
                nodes, path_nodes = result.accepted_nodes[chunk.row], _first_path_nodes(chunk)
                hits = len([node for node in nodes if node < path_nodes])
                self._drafter.observe(step.sampling[chunk.row], hits, missed=hits < path_nodes)
                self.stats.drafted_tokens += chunk.drafts
                self.stats.accepted_lengths[len(nodes)] += 1

    def _limits(self, plan: StepPlan) -> dict[Sequence, int]:
        limits = {}
        for sequence, limit in super()._limits(plan).items():
            if sequence.has_placeholder:
                limit -= 1 + sequence.max_accepted
            # Stop tokens are banned by the row's bias, so all of a draft must be on one side of `min_tokens`.
            if (banned_tokens := sequence.request.sampling.min_tokens - sequence.output_tokens) > 0:
                limit = min(limit, banned_tokens - 1 - sequence.max_accepted)
            if limit > 0 and can_draft(sequence):
                limits[sequence] = limit
        return limits

    def _spare_slots(self, sequence: Sequence) -> int:
        """For the running step's drafts; and for the next step's root, which the planner then always has a slot for."""
        return sequence.max_accepted + 1


def _depth(chunk: Chunk) -> int:
    """Of its deepest node. Every parent is on the first path, where a node's index is its parent's depth."""
    return max(chunk.parents) + 2 if chunk.parents else chunk.drafts


def _first_path_nodes(chunk: Chunk) -> int:
    return next((node for node, parent in enumerate(chunk.parents or ()) if parent != node - 1), chunk.drafts)
