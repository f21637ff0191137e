"""The one owner of the open sequences.

Every change to a sequence is a method here, so its status, its row, its pages and the fair queue's counts always agree.
Which change to make is decided by the scheduler, the planner and the preemptor.
"""

import itertools
import math
import time
from collections.abc import Iterable

from msgspec.structs import replace

from fairlane.engine.kv_cache.compressing_manager import CompressingManager
from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.prefix import NO_HIT, PrefixHit
from fairlane.engine.scheduler.adapter_table import AdapterState, AdapterTable
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.deadlines import min_latency_s
from fairlane.engine.scheduler.fair_queue import OUTPUT_COST, FairQueue
from fairlane.engine.scheduler.sequence import Sequence, Status
from fairlane.engine.step_plan import PLACEHOLDER, Chunk, NewRequestData, Processing, Scoring, StateSlots
from fairlane.engine_api import EngineRequest, PageStream, PromptLogprobs, Token


class SequenceTable:
    def __init__(self, kv_cache: KVCacheManager, rows: int, cost_model: CostModel) -> None:
        self.kv_cache = kv_cache
        self.rows = rows  # that may run at once. An admin may lower it, and any of the first rows stays usable
        self.queue = FairQueue[Sequence]()
        self.adapters = AdapterTable[Sequence]()
        self.by_id: dict[str, Sequence] = {}
        self.running: dict[int, Sequence] = {}  # by row, in order of admission
        self.idle_with_pages: dict[Sequence, None] = {}  # waiting, paging or parked
        self.parked_with_pages: dict[Sequence, None] = {}  # or paging
        self.receiving: dict[Sequence, PageStream] = {}  # running, and waiting for other replicas' pages; in turn
        self._cost_model = cost_model
        self._free_rows = list(reversed(range(rows)))
        self._arrivals = itertools.count()

    @property
    def free_rows(self) -> int:
        return self.rows - len(self.running)

    # Changes of status.

    def add(self, requests: Iterable[EngineRequest]) -> list[Sequence]:
        """Queues the choices of one API request."""
        siblings: list[Sequence] = []
        for request in requests:
            flow = self.queue.open_request(request.tenant, request.tier, request.weight)
            tokens = list(request.prompt)
            kv = self.kv_cache.new_table(flow.tenant, _cache_namespace(request), tokens, request.sampling.max_tokens)
            if siblings and siblings[-1].request.prompt is request.prompt:
                kv.copy_block_hashes(siblings[-1].kv)
                cached_tokens = len(tokens) - siblings[-1].prefill_estimate_tokens
            else:
                cached_tokens = self.kv_cache.cached_tokens(kv)
            scores = None if request.sampling.prompt_logprobs is None else PromptLogprobs()
            if scores and len(tokens) > 1:
                self.kv_cache.want_logits_from(kv, 0)
                cached_tokens = 0
            output_tokens = max(1, request.sampling.min_tokens)
            latency_s = min_latency_s(self._cost_model, cached_tokens, len(tokens), output_tokens)
            latest_start_s = math.inf if request.deadline_s is None else request.deadline_s - latency_s
            queue_key = (latest_start_s, next(self._arrivals))
            sequence = Sequence(request, flow, tokens, kv, 0, queue_key, len(tokens) - cached_tokens, siblings, scores)
            if request.adapter:
                sequence.adapter = self.adapters.open(request.tenant, request.weight, request.adapter)
            siblings.append(sequence)
            self.by_id[request.id] = sequence
            self.grant(sequence, request.credit_tokens if request.sampling.max_tokens else 1)
        return list(siblings)

    def grant(self, sequence: Sequence, tokens: int) -> None:
        sequence.credit_tokens += tokens
        if tokens and sequence.status is Status.PARKED:
            lacks_adapter = sequence.adapter and not sequence.adapter.is_resident
            self._set_status(sequence, Status.PAGING if lacks_adapter else Status.WAITING)

    def set_resident(self, adapter: AdapterState[Sequence], *, is_resident: bool) -> None:
        """Moves an adapter's sequences into the fair queue, or out of it and out of their rows."""
        adapter.is_resident = is_resident
        for sequence in list(adapter.paging if is_resident else adapter.active):
            self._set_status(sequence, Status.WAITING if is_resident else Status.PAGING)

    def admit(self, sequence: Sequence) -> None:
        """Gives a free row to a waiting sequence that has its pages."""
        self._set_status(sequence, Status.RUNNING)
        sequence.needs_row_setup = True
        sequence.length_at_admission = len(sequence.tokens)
        sequence.blocked_at_step = None
        sequence.may_ask_peers = True
        if not sequence.has_run:
            sequence.cached_tokens = sequence.kv.computed_tokens
            sequence.scheduled_at_s = time.monotonic()

    def displace(self, sequence: Sequence) -> None:
        """Takes a running sequence's row. It keeps its pages, and so resumes with nothing to recompute."""
        self._set_status(sequence, Status.WAITING)

    def preempt(self, sequence: Sequence) -> None:
        """Takes a sequence's pages, and its row if it has one."""
        sequence.preemptions += 1
        self._start_over(sequence)

    def _start_over(self, sequence: Sequence) -> None:
        sequence.pays_recompute = sequence.status is Status.PARKED
        if sequence.status is Status.RUNNING:
            self._set_status(sequence, Status.WAITING)
        self._free_pages(sequence)

    def finish(self, sequence: Sequence) -> None:
        if sequence.has_placeholder:
            sequence.tokens.pop()
        self._set_status(sequence, Status.FINISHED)
        self._free_pages(sequence)
        self.queue.close_request(sequence.flow)
        if sequence.adapter:
            self.adapters.close(sequence.adapter)
        del self.by_id[sequence.request.id]
        if all(sibling.status is Status.FINISHED for sibling in sequence.siblings):
            sequence.siblings.clear()  # or the cycle would keep their memory until a garbage collection

    def _set_status(self, sequence: Sequence, status: Status) -> None:
        flow = sequence.flow
        match sequence.status:
            case Status.WAITING:
                self.queue.remove(flow, sequence)
            case Status.RUNNING:
                assert sequence.row is not None
                self._stop_receiving(sequence)
                del self.running[sequence.row]
                flow.remove_running(sequence)
                self._free_rows.append(sequence.row)
                sequence.row = None
                self.idle_with_pages[sequence] = None
            case Status.PARKED:
                self.parked_with_pages.pop(sequence, None)
            case Status.PAGING:
                self.parked_with_pages.pop(sequence, None)
                self.queue.remove_paging(flow, sequence)
        if sequence.adapter:
            self._move_in_adapter(sequence, sequence.adapter, status)
        sequence.status = status
        match status:
            case Status.WAITING:
                self.queue.push(flow, sequence)
            case Status.RUNNING:
                self.idle_with_pages.pop(sequence, None)
                sequence.row = self._free_rows.pop()
                self.running[sequence.row] = sequence
                flow.add_running(sequence)
            case Status.PAGING:
                self.queue.add_paging(flow, sequence)
        if status in (Status.PARKED, Status.PAGING) and sequence.kv.pages:
            self.parked_with_pages[sequence] = None

    def _move_in_adapter(self, sequence: Sequence, adapter: AdapterState[Sequence], status: Status) -> None:
        for members in (adapter.paging, adapter.active, adapter.running):
            members.pop(sequence, None)
        if status is Status.PAGING:
            adapter.paging[sequence] = None
        if status in (Status.WAITING, Status.RUNNING):
            adapter.active[sequence] = None
        if status is Status.RUNNING:
            adapter.running[sequence] = None
        self.adapters.update(adapter)

    # Pages.

    def allocate(self, sequence: Sequence, hit: PrefixHit = NO_HIT, extra_tokens: int = 0) -> bool:
        held_pages = sequence.kv.held_pages
        if not self.kv_cache.allocate(sequence.kv, hit, extra_tokens):
            return False
        sequence.flow.add_pages(sequence.kv.held_pages - held_pages)
        return True

    def mark_blocked(self, sequence: Sequence, step: int) -> None:
        sequence.blocked_at_step = sequence.blocked_at_step or step

    def restore(self, sequence: Sequence) -> list[bytes]:
        """As `KVCacheManager.restore`. Pages that come back before anything is computed count as cached tokens.

        Other replicas are then asked for the rest.
        """
        all_cached = _is_all_cached(sequence)
        awaited = self.kv_cache.restore(sequence.kv, self._cost_model.token_s)
        if all_cached:
            sequence.cached_tokens = sequence.kv.computed_tokens
        return awaited or self._ask_peers(sequence)

    def receive(self) -> None:
        """Before a step is planned: copies in one run of pages from other replicas. Flows take turns."""
        for sequence, stream in self.receiving.items():
            if run := stream.take():
                all_cached = run.was_cached and _is_all_cached(sequence)
                self.kv_cache.load(sequence.kv, run.pages)
                if all_cached:
                    sequence.cached_tokens = sequence.kv.computed_tokens
                else:  # the replica that computed them has charged the flow
                    received_tokens = min(sequence.kv.computed_tokens, len(sequence.request.prompt))
                    sequence.charged_prompt_tokens = max(sequence.charged_prompt_tokens, received_tokens)
                for other in [other for other in self.receiving if other.flow is sequence.flow]:
                    self.receiving[other] = self.receiving.pop(other)
                break
        for sequence in [sequence for sequence, stream in self.receiving.items() if stream.has_ended]:
            self._stop_receiving(sequence)

    def is_arriving(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether its flow is receiving the next page of its prefix. Another flow's may be far back in a queue."""
        own = (other for other in self.receiving if other.flow is sequence.flow)
        return any(each in hit.missing for other in own for each in self.kv_cache.next_block_hashes(other.kv))

    def _ask_peers(self, sequence: Sequence) -> list[bytes]:
        source = sequence.request.kv_source if sequence.may_ask_peers and not sequence.is_decoding else None
        sequence.may_ask_peers = False
        if source and (stream := self.kv_cache.ask(source, sequence.kv)):
            self.receiving[sequence] = stream
            sequence.is_receiving = True
        return self.kv_cache.next_block_hashes(sequence.kv) if sequence.is_receiving else []

    def _stop_receiving(self, sequence: Sequence) -> None:
        if sequence.is_receiving:
            sequence.is_receiving = False
            self.receiving.pop(sequence).close()

    def compact(self, sequence: Sequence, kv_cache: CompressingManager, max_s: float) -> float:
        """As `CompressingManager.compact`. The flow is charged, unless it is recomputing by another's doing."""
        kv, held_pages = sequence.kv, sequence.kv.held_pages
        spent_s = kv_cache.compact(kv, max_s, sequence.cached_tokens)
        if kv.held_pages != held_pages:
            sequence.flow.add_pages(kv.held_pages - held_pages)
        if kv.evicted_tokens:
            sequence.kv_compression = kv_cache.spec.method
        if sequence.pays_recompute or kv.computed_tokens >= sequence.peak_computed_tokens:
            sequence.flow.charge(self._cost_model.cost_of(spent_s))
        return spent_s

    def restart_compressed(self, sequence: Sequence, kv_cache: CompressingManager) -> None:
        """Queues a sequence that has outgrown its cache, to be computed again with its queries scored."""
        self._start_over(sequence)
        sequence.pays_recompute = True
        kv_cache.activate(sequence.kv)

    def _free_pages(self, sequence: Sequence) -> None:
        self.idle_with_pages.pop(sequence, None)
        self.parked_with_pages.pop(sequence, None)
        sequence.peak_computed_tokens = max(sequence.peak_computed_tokens, sequence.kv.computed_tokens)
        sequence.flow.add_pages(-sequence.kv.held_pages)
        self.kv_cache.free(sequence.kv, sequence.cached_tokens)

    def audit(self) -> None:
        page_tables = [sequence.kv for sequence in self.by_id.values()]
        self.kv_cache.audit(page_tables)
        counted = sum(flow.pages for tier in self.queue.tiers for flow in tier.flows)
        if sum(table.held_pages for table in page_tables) != counted:
            raise RuntimeError("page audit failed: the fair queue's counts differ from the page tables")

    # Tokens, in the order of a step.

    def next_chunk(self, sequence: Sequence, max_tokens: int) -> Chunk:
        assert sequence.row is not None
        new_request = None
        if sequence.needs_row_setup:
            request = sequence.request
            output = sequence.tokens[len(request.prompt) :]
            slot = sequence.adapter.slot if sequence.adapter else None
            processing = Processing(request.tenant, sequence.tokens) if request.sampling.processors else None
            constrained = request.matcher is not None
            new_request = NewRequestData(request.sampling, request.prompt, output, constrained, slot, processing)
            sequence.needs_row_setup = False
        start = sequence.kv.computed_tokens
        end, state = self.kv_cache.plan_chunk(sequence.kv, max_tokens)
        samples = end == len(sequence.tokens)
        tokens = sequence.tokens[start:end]
        scoring = _scoring(sequence, start, end)
        kv = sequence.kv
        chunk = Chunk(sequence.row, start, tokens, kv.pages, samples, new_request, scoring=scoring, state=state)
        if kv.compression:
            return replace(chunk, evicted=kv.evicted_tokens, queries=kv.compression.query_slots(start, end))
        return chunk

    def forget_row_setup(self, sequence: Sequence) -> None:
        sequence.needs_row_setup = True

    def charge_prefill(self, sequence: Sequence, chunk: Chunk) -> None:
        """Charges the flow for the chunk's new prompt tokens, and for those that it recomputes by its own doing."""
        prompt_end = min(chunk.end, len(sequence.request.prompt))
        start = max(chunk.start, sequence.charged_prompt_tokens)
        end = prompt_end
        if sequence.pays_recompute:
            start = chunk.start
            end = max(prompt_end, chunk.end - 1)  # the last output token was charged when it was sampled
        if end > start:
            sequence.flow.charge(end - start + self._cost_model.attention_cost(start - chunk.evicted, end - start))
        if chunk.scoring:
            sequence.flow.charge(self._cost_model.scoring_cost(chunk.scored_tokens))
        sequence.charged_prompt_tokens = max(sequence.charged_prompt_tokens, prompt_end)

    def charge_grammar(self, sequence: Sequence, grammar_s: float) -> None:
        sequence.grammar_s = grammar_s
        sequence.flow.charge(self._cost_model.cost_of(grammar_s))

    def charge_processors(self, sequence: Sequence, processor_s: float) -> None:
        sequence.processor_s = processor_s
        sequence.flow.charge(self._cost_model.cost_of(processor_s))

    def launch(self, sequence: Sequence, chunk: Chunk, step: int) -> None:
        """Counts the chunk as computed, so that the next step can be scheduled before this one ends."""
        sequence.last_step = step
        sequence.max_accepted = chunk.max_accepted
        self._set_computed(sequence, chunk.end, chunk.state)
        if chunk.scoring:
            is_done = chunk.end >= len(sequence.request.prompt) - 1
            self.kv_cache.want_logits_from(sequence.kv, None if is_done else chunk.end)
        if chunk.samples:
            sequence.tokens.append(PLACEHOLDER)

    def _set_computed(self, sequence: Sequence, tokens: int, state: StateSlots | None = None) -> None:
        held_pages = sequence.kv.held_pages
        self.kv_cache.set_computed(sequence.kv, tokens, state)
        if sequence.kv.held_pages != held_pages:
            sequence.flow.add_pages(sequence.kv.held_pages - held_pages)

    def append_prompt_logprobs(self, sequence: Sequence, scores: PromptLogprobs) -> None:
        assert sequence.prompt_logprobs
        sequence.prompt_logprobs.extend(scores)

    def append_output(self, sequence: Sequence, tokens: list[Token]) -> None:
        """Puts one or more tokens in the placeholder's position, and parks the sequence if they use up its credit."""
        sequence.tokens[-1:] = [token.id for token in tokens]
        sequence.credit_tokens -= len(tokens)
        kv = sequence.kv
        attention_cost = self._cost_model.attention_cost(kv.computed_tokens - kv.evicted_tokens, len(tokens))
        sequence.flow.charge(
            OUTPUT_COST * len(tokens) + attention_cost + self._cost_model.adapter_cost(sequence.adapter_share)
        )
        if sequence.max_accepted:
            sequence.max_accepted = 0
            if kv.computed_tokens:  # or else it has been preempted since the launch
                self._set_computed(sequence, len(sequence.tokens) - 1)
        if sequence.request.matcher:
            sequence.max_decode_tokens = len(tokens)
        if not sequence.credit_tokens:
            self._set_status(sequence, Status.PARKED)

    def roll_back(self, sequence: Sequence) -> None:
        """Drops the placeholder, so that the last token is computed and its successor sampled again."""
        sequence.tokens.pop()
        self.kv_cache.set_computed(sequence.kv, min(sequence.kv.computed_tokens, len(sequence.tokens) - 1))
        if sequence.request.matcher:
            sequence.needs_row_setup = True  # the runner has counted the discarded token toward its penalties


def _cache_namespace(request: EngineRequest) -> tuple[str, ...]:
    """An adapter changes keys and values, so its content is part of their identity."""
    return (*request.cache_namespace, request.adapter.content_hash) if request.adapter else request.cache_namespace


def _is_all_cached(sequence: Sequence) -> bool:
    """Nothing has been computed for it, here or on another replica."""
    return sequence.cached_tokens == sequence.kv.computed_tokens and not sequence.charged_prompt_tokens


def _scoring(sequence: Sequence, start: int, end: int) -> Scoring | None:
    """For a chunk's prompt tokens. Those that are recomputed after preemption have been scored already."""
    first = sequence.kv.first_wanted_logits
    if first is None or first >= end:
        return None
    request = sequence.request
    return Scoring(first - start, request.prompt[first + 1 : end + 1], request.sampling.prompt_logprobs or 0)
