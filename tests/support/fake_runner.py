"""Runners with no model."""

import threading

from msgspec.structs import replace

from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.step_plan import PLACEHOLDER, StepPlan, StepResult
from fairlane.engine_api import EngineRequest, PromptLogprobs, SamplingParams, Token
from tests.support.trees import paths_of


def hashed_token(context, sampling):
    return hash((*context, sampling.seed, sampling.choice)) % 40


def hashed_logprob(context):
    """Of the context's last token."""
    return -(hash(tuple(context)) % 1000) / 8


def legal_token(wanted, mask, position):
    """The token that is wanted, or else one of the lowest that are legal."""
    bits = int.from_bytes(mask, "little")
    if bits >> wanted & 1:
        return wanted
    for _ in range(hash((wanted, position)) % min(8, bits.bit_count())):
        bits &= bits - 1
    return (bits & -bits).bit_length() - 1


def make_request(
    name, prompt, *, tenant="a", credit=10**6, salt="", weight=1, tier="default", deadline_s=None, **sampling
):
    return EngineRequest(
        name,
        tenant,
        prompt,
        SamplingParams(**{"max_tokens": 4} | sampling),
        (tenant, salt),
        credit,
        weight,
        tier,
        deadline_s,
    )


def fake_kv_cache(pages, page_tokens, offload=None, **layout):
    return KVCacheManager(PagePool(pages, page_tokens), offload, **layout)


class ScriptedRunner:
    """Each token is `next_token(the output so far, sampling)`."""

    is_async = False

    def __init__(self, next_token=hashed_token, tokens_a_step=lambda: 1):
        self.next_token = next_token
        self.tokens_a_step = tokens_a_step
        self.computed_tokens = 0
        self.steps_begun = 0
        self.last_prompt = ()
        self.gate = None  # a semaphore, if a test lets steps through one by one
        self._requests = {}
        self._contexts = {}

    def hold(self):
        self.gate = threading.Semaphore(0)

    def let_go(self):
        gate, self.gate = self.gate, None
        if gate:
            gate.release()

    def forward(self, plan):
        self.steps_begun += 1
        if gate := self.gate:
            gate.acquire()
        self._plan = plan
        for chunk in reversed(plan.chunks):  # chunks may not depend on their order
            if chunk.new_request:
                self._requests[chunk.row] = chunk.new_request
                self.last_prompt = chunk.new_request.prompt
            self._contexts[chunk.row] = self._compute_tree(chunk) if chunk.parents else self._context(chunk)
            self.computed_tokens += len(chunk.tokens)

    def sample(self, plan, masks):
        result = StepResult()
        for chunk in plan.chunks:
            if chunk.scoring:
                result.prompt_logprobs[chunk.row] = self._score(chunk)
            context = self._accept(chunk) if chunk.parents else self._contexts[chunk.row][: -chunk.drafts or None]
            sampling = self._requests[chunk.row].sampling
            mask = masks.get(chunk.row)
            for _ in range(self.tokens_a_step() if chunk.samples else 0):
                token = self.next_token(context, sampling)
                context.append(token := legal_token(token, mask, len(context)) if mask else token)
                mask = None  # the tokens after the first are like drafts, which may be illegal
                top = [(token + rank, -1.0 - rank) for rank in range(sampling.top_logprobs or 0)]
                scored = Token(token) if sampling.top_logprobs is None else Token(token, -1.0, top)
                result.tokens.setdefault(chunk.row, []).append(scored)
        self._result = result

    def collect(self):
        return self._result

    def synchronize(self):
        pass

    def _score(self, chunk):
        """A target's rank is 100 more than its position, and its top tokens are the ids that follow its own."""
        offset, targets, top_logprobs = chunk.scoring
        scores = PromptLogprobs()
        for position, target in enumerate(targets, chunk.start + offset + 1):
            scores.tokens.extend(range(target, target + 1 + top_logprobs))
            scores.logprobs.append(self._logprob(chunk.row, position, target))
            scores.logprobs.extend(-rank / 32 for rank in range(1, 1 + top_logprobs))
            scores.ranks.append(100 + position)
        return scores

    def _logprob(self, row, position, target):
        return -position

    def _context(self, chunk):
        new_request = self._requests[chunk.row]
        output = new_request.output if chunk.new_request else self._contexts[chunk.row]
        first = chunk.start - len(new_request.prompt)
        return [*output[: max(0, first)], *chunk.tokens[max(0, -first) :]]


class FakeRunner(ScriptedRunner):
    """Gives `next_token` the whole context, read through real pages, so that any paging mistake shows."""

    def __init__(self, page_tokens, **script):
        super().__init__(**script)
        self._page_tokens = page_tokens
        self._slots = {}

    page_bytes = 1  # it is its own page copier

    def export(self, pages):
        return [[self._slots[page, slot] for slot in range(self._page_tokens)] for page in pages]

    def load(self, pages, contents):
        for page, content in zip(pages, contents, strict=True):
            self._slots |= {(page, slot): entry for slot, entry in enumerate(content)}

    def _logprob(self, row, position, target):
        return hashed_logprob([*self._contexts[row][:position], target])

    def _compute_tree(self, chunk):
        """Computes each path as a chain, and leaves its last token's entries in the node's slots."""
        stem, drafts = chunk.tokens[: -chunk.drafts], chunk.tokens[-chunk.drafts :]
        entries = []
        for path in paths_of(chunk.parents):
            self._context(replace(chunk, tokens=[*stem, *(drafts[node] for node in path)], drafts=len(path)))
            entries.append([self._slots[slot] for slot in self._slots_at(chunk, chunk.end + len(path) - 1)])
        context = self._context(replace(chunk, tokens=stem, drafts=0))
        for index, own in enumerate(entries, chunk.end):
            self._slots |= zip(self._slots_at(chunk, index), own, strict=True)
        return [*context, *drafts]

    def _accept(self, chunk):
        """Moves the entries of the tokens that were accepted last, and returns the context of the node to sample."""
        nodes, stored = len(chunk.parents), self._contexts[chunk.row]
        first = len(stored) - nodes
        path = [[], *paths_of(chunk.parents)][nodes - chunk.drafts]
        for index, node in enumerate(path, first):
            if index >= chunk.start:
                own = [self._slots[slot] for slot in self._slots_at(chunk, first + node)]
                self._slots |= zip(self._slots_at(chunk, index), own, strict=True)
        return [*stored[:first], *(stored[first + node] for node in path)]

    def _slots_at(self, chunk, index):
        return [(chunk.pages[index // self._page_tokens], index % self._page_tokens)]

    def _context(self, chunk):
        context, digest = [], 0
        for position in range(chunk.start + len(chunk.tokens)):
            slot = (chunk.pages[position // self._page_tokens], position % self._page_tokens)
            if position >= chunk.start:
                self._slots[slot] = (chunk.tokens[position - chunk.start], digest)
            token, written_after = self._slots[slot]
            assert written_after == digest, "this entry was computed after another prefix"
            context.append(token)
            digest = hash((digest, token))
        if chunk.new_request and chunk.samples:
            assert context[: -chunk.drafts or None] == [*chunk.new_request.prompt, *chunk.new_request.output]
        return context


class FakeAsyncRunner(FakeRunner):
    """Like a device, it fills placeholders in for itself."""

    is_async = True

    def forward(self, plan):
        known = [
            replace(chunk, tokens=[self._result.tokens[chunk.row][0].id]) if chunk.tokens[0] == PLACEHOLDER else chunk
            for chunk in plan.chunks
        ]
        super().forward(StepPlan(known))

    def sample(self, plan, masks):
        launched = {chunk.row: chunk for chunk in self._plan.chunks}
        assert plan.verifies_drafts or all(list(c.tokens) == list(launched[c.row].tokens) for c in plan.chunks)
        super().sample(plan, masks)
