"""A request's state inside the engine."""

from dataclasses import dataclass
from enum import Enum, auto

from fairlane.engine.kv_cache.page_table import PageTable
from fairlane.engine.scheduler.adapter_table import AdapterState
from fairlane.engine.scheduler.fair_queue import Flow
from fairlane.engine.step_plan import PLACEHOLDER
from fairlane.engine_api import EngineRequest, KVCompression, PromptLogprobs, Usage


class Status(Enum):
    WAITING = auto()  # in the fair queue: new, preempted or displaced. A displaced sequence still has its pages
    RUNNING = auto()  # it has a row of the input batch, and pages
    PARKED = auto()  # out of credit, until the gateway grants more. It keeps its pages until they are needed
    PAGING = auto()  # it would be waiting, but its adapter is not in a slot. It keeps its pages as if parked
    FINISHED = auto()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Everyone may read a sequence. Only `SequenceTable` writes to it."""

    request: EngineRequest
    flow: "Flow[Sequence]"
    tokens: list[int]  # the prompt, then the output
    kv: PageTable
    credit_tokens: int
    queue_key: tuple[float, int]  # the latest start that meets its deadline, then its order of arrival
    prefill_estimate_tokens: int  # of the prompt, that were not cached when it arrived
    siblings: "list[Sequence]"  # the choices of its API request, itself included
    prompt_logprobs: PromptLogprobs | None = None  # so far, if they are asked for
    adapter: "AdapterState[Sequence] | None" = None
    status: Status = Status.PARKED
    last_step: int = 0  # the latest in which it was launched
    max_accepted: int = 0  # of the draft tokens that the device is verifying: so many may precede its placeholder
    grammar_s: float = 0.0  # that its latest token took in its grammar matcher
    processor_s: float = 0.0  # and in its logits processors
    kv_compression: KVCompression | None = None  # once any of its tokens has been evicted

    # Of the current admission.
    row: int | None = None
    needs_row_setup: bool = False  # the runner has to set the row up before its next chunk
    length_at_admission: int = 0
    max_decode_tokens: int = 1  # that it may be owed and still be decoding: the sampled one, and any jump-forward
    blocked_at_step: int | None = None  # since when it has been first in the queue, but short of pages
    may_ask_peers: bool = False  # for the pages that it lacks. It does so once
    is_receiving: bool = False  # it waits for those, and gets no chunk meanwhile

    # For usage and fairness. Recomputing after preemption is never billed.
    scheduled_at_s: float | None = None
    cached_tokens: int = 0
    preemptions: int = 0
    peak_computed_tokens: int = 0  # up to its last preemption
    charged_prompt_tokens: int = 0
    pays_recompute: bool = False  # in service, as it was preempted while parked, which is its tenant's doing

    @property
    def has_run(self) -> bool:
        return self.scheduled_at_s is not None

    @property
    def adapter_share(self) -> float:
        """Its part of the adapters that a step reads, over the size of the model's weights."""
        return self.adapter.share_for_each_row if self.adapter else 0.0

    @property
    def may_be_shed(self) -> bool:
        """A refusal costs nothing, so no choice of its request may have computed anything."""
        return not any(sibling.has_run for sibling in self.siblings)

    @property
    def owed_tokens(self) -> int:
        """Tokens to compute before the next can be sampled: 1 when decoding, more in prefill or after preemption."""
        return len(self.tokens) - self.kv.computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self.owed_tokens <= self.max_decode_tokens and not self.kv.is_paused

    @property
    def is_compressing(self) -> bool:
        """KV compression scores its queries, or has done so. It then takes no drafts."""
        return self.kv.compression is not None and self.kv.compression.is_active

    @property
    def context_tokens(self) -> int:
        """Those that its last token attends to."""
        return len(self.tokens) - self.kv.evicted_tokens

    @property
    def is_scoring(self) -> bool:
        """Some of its prompt logprobs have yet to be launched."""
        return self.kv.first_wanted_logits is not None

    @property
    def has_placeholder(self) -> bool:
        """Its last token is being sampled, and is not known yet."""
        return bool(self.tokens) and self.tokens[-1] == PLACEHOLDER

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def allowed_tokens(self) -> int:
        """Output tokens that its credit and `max_tokens` still allow. A placeholder is one of them."""
        known_tokens = self.output_tokens - 1 if self.has_placeholder else self.output_tokens
        return min(self.credit_tokens, self.request.sampling.max_tokens - known_tokens)

    @property
    def min_remaining_tokens(self) -> int:
        """Output tokens that it is bound to generate still, whatever the model says."""
        sampling = self.request.sampling
        return max(1, (sampling.min_tokens if sampling.stop_tokens else sampling.max_tokens) - self.output_tokens)

    @property
    def tokens_since_admission(self) -> int:
        return len(self.tokens) - self.length_at_admission

    @property
    def usage(self) -> Usage:
        computed_tokens = max(self.peak_computed_tokens, self.kv.computed_tokens)
        return Usage(min(computed_tokens, len(self.request.prompt)), self.cached_tokens, self.output_tokens)
