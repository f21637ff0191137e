"""Continuous batching: each sequence is owed tokens, and each step hands out one budget."""

from fairlane.engine.pages import PagePool
from fairlane.engine.plan import Chunk, StepPlan, StepResult
from fairlane.engine.sequence import Sequence
from fairlane.engine.waiting import WaitingQueue
from fairlane.messages import Delta, Finish, FinishReason, Load, Request, Token


class Scheduler:
    """Owns every open request. Each is running (it has a row and pages), waiting, or parked (out of credit).

    Calls alternate between `plan` and `commit`; the other methods are for between steps.
    """

    def __init__(self, pool: PagePool, *, rows: int, budget_tokens: int, context_tokens: int) -> None:
        self._pool = pool
        self._budget_tokens = budget_tokens
        self._context_tokens = min(context_tokens, pool.page_count * pool.page_tokens)
        self._free_rows = list(reversed(range(rows)))
        self._open: dict[str, Sequence] = {}
        self._running: dict[int, Sequence] = {}  # by row, oldest admission first
        self._waiting = WaitingQueue()
        self._parked: set[Sequence] = set()
        self._steps = 0
        self._preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def load(self) -> Load:
        used_tokens = (self._pool.page_count - self._pool.free_pages) * self._pool.page_tokens
        return Load(
            self._steps, len(self._running), len(self._waiting), len(self._parked), self._preemptions, used_tokens
        )

    def audit(self) -> None:
        self._pool.audit(sequence.pages for sequence in self._open.values())

    def add(self, request: Request) -> list[Delta]:
        """Queues a request. One that could never finish would block the queue, so it ends at once."""
        sequence = self._open[request.id] = Sequence(request, self._pool.page_tokens)
        self._set_aside(sequence)
        if not 0 < len(request.prompt) < len(request.prompt) + request.sampling.max_tokens <= self._context_tokens:
            return [self._finish(sequence, "error", [])]
        return []

    def grant(self, request_id: str, tokens: int) -> None:
        if sequence := self._open.get(request_id):
            sequence.credit_tokens += tokens
            if sequence in self._parked:
                self._parked.remove(sequence)
                self._set_aside(sequence)

    def abort(self, request_id: str) -> list[Delta]:
        sequence = self._open.get(request_id)
        return [self._finish(sequence, "abort", [])] if sequence else []

    def plan(self) -> StepPlan:
        crowded = self._grow_running()
        budget = self._budget_tokens
        chunks = []
        for sequence in sorted(self._running.values(), key=lambda sequence: sequence.owed_tokens > 1):
            if budget:
                chunks.append(self._chunk(sequence, budget))
                budget -= len(chunks[-1].tokens)
        if budget and self._waiting and self._free_rows and not crowded:
            self._admit(chunks, budget)
        return StepPlan(chunks)

    def commit(self, plan: StepPlan, result: StepResult) -> list[Delta]:
        self._steps += 1
        deltas = []
        for chunk in plan.chunks:
            sequence = self._running[chunk.row]
            if chunk.row in result.failed_rows:
                deltas.append(self._finish(sequence, "error", []))
                continue
            tokens, reason = sequence.extend(result.tokens.get(chunk.row, []))
            # The last token stays owed even if nothing was sampled after it, or the sequence would stall.
            self._commit_pages(sequence, min(chunk.start + len(chunk.tokens), len(sequence.tokens) - 1))
            if reason:
                deltas.append(self._finish(sequence, reason, tokens))
            elif tokens:
                deltas.append(Delta(sequence.request.id, tokens))
                if not sequence.credit_tokens:
                    self._vacate(sequence)
                    self._set_aside(sequence)
        return deltas

    def _grow_running(self) -> bool:
        """Gives running sequences pages for their new tokens, preempting the newest. Says whether it had to."""
        preemptions = self._preemptions
        for sequence in list(self._running.values()):
            missing = self._pool.pages_for(len(sequence.tokens)) - len(sequence.pages)
            while missing and sequence.row is not None:
                if pages := self._pool.acquire((), missing):
                    sequence.pages += pages
                    break
                newest = next(reversed(self._running.values()))
                self._vacate(newest)
                self._waiting.push_front(newest)
                self._preemptions += 1
        return self._preemptions > preemptions

    def _admit(self, chunks: list[Chunk], budget: int) -> None:
        """Adds chunks for waiting sequences while rows, pages and budget last."""
        page_tokens = self._pool.page_tokens
        underway = {name for chunk in chunks for name in self._names_filled_by(chunk)}
        followers: list[Sequence] = []
        while budget and self._waiting and len(self._free_rows) > len(followers):
            sequence = self._waiting.peek()
            # The last token is always computed, because sampling needs its logits.
            names = sequence.page_names(0, (len(sequence.tokens) - 1) // page_tokens)
            hits = self._pool.find_prefix(names)
            if len(hits) < len(names) and names[len(hits)] in underway:
                # This step computes its next page for another sequence: in one step's time that is a hit.
                followers.append(self._waiting.pop())
                continue
            pages = self._pool.acquire(hits, self._pool.pages_for(len(sequence.tokens)) - len(hits))
            if pages is None:
                break  # nothing overtakes it, or a long prompt could wait for ever
            self._seat(self._waiting.pop(), pages, len(hits) * page_tokens)
            chunks.append(self._chunk(sequence, budget))
            budget -= len(chunks[-1].tokens)
            underway.update(self._names_filled_by(chunks[-1]))
        for sequence in reversed(followers):
            self._waiting.push_front(sequence)

    def _seat(self, sequence: Sequence, pages: list[int], hit_tokens: int) -> None:
        sequence.row = self._free_rows.pop()
        sequence.row_is_new = True
        sequence.pages = pages
        sequence.commit(hit_tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit_tokens
        self._running[sequence.row] = sequence

    def _chunk(self, sequence: Sequence, budget: int) -> Chunk:
        assert sequence.row is not None
        start = sequence.committed_tokens
        tokens = sequence.tokens[start : start + budget]
        history = sequence.history() if sequence.row_is_new else None
        sequence.row_is_new = False
        return Chunk(sequence.row, start, tokens, tuple(sequence.pages), len(tokens) == sequence.owed_tokens, history)

    def _names_filled_by(self, chunk: Chunk) -> list[bytes]:
        page_tokens = self._pool.page_tokens
        end = chunk.start + len(chunk.tokens)
        return self._running[chunk.row].page_names(chunk.start // page_tokens, end // page_tokens)

    def _commit_pages(self, sequence: Sequence, committed_tokens: int) -> None:
        page_tokens = self._pool.page_tokens
        first = sequence.committed_tokens // page_tokens
        for index, name in enumerate(sequence.page_names(first, committed_tokens // page_tokens), first):
            self._pool.publish(sequence.pages[index], name)
        sequence.commit(committed_tokens)

    def _set_aside(self, sequence: Sequence) -> None:
        if sequence.credit_tokens:
            self._waiting.push(sequence)
        else:
            self._parked.add(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """Takes back a row and its pages. Full pages stay cached, so a prompt resume recomputes little."""
        assert sequence.row is not None
        del self._running[sequence.row]
        self._free_rows.append(sequence.row)
        self._pool.release(sequence.pages)
        sequence.row, sequence.pages = None, []
        sequence.commit(0)

    def _finish(self, sequence: Sequence, reason: FinishReason, tokens: list[Token]) -> Delta:
        if sequence.row is not None:
            self._vacate(sequence)
        elif sequence in self._parked:
            self._parked.remove(sequence)
        else:
            self._waiting.remove(sequence)
        del self._open[sequence.request.id]
        return Delta(sequence.request.id, tokens, Finish(reason, sequence.usage()))
