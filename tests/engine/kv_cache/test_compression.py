"""KV compression in the real scheduler, on a fake runner and compactor that read and write through real pages."""

import itertools
import random
import statistics
from collections import Counter

import pytest

from fairlane.engine.kv_cache import compression
from fairlane.engine.kv_cache.compressing_manager import CompressingManager
from fairlane.engine.kv_cache.compression import H2OSpec, SnapKVSpec
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.scheduler import preemption
from tests.engine.scheduler.test_peer_pages import with_peers
from tests.engine.scheduler.test_scheduler import random_mix
from tests.support.bench import (
    AttentionBench,
    OffloadBench,
    OffloadOverlapBench,
    OverlapBench,
    SpeculativeBench,
    SteppedBench,
)
from tests.support.fake_runner import FakeAsyncRunner, FakeRunner, hashed_token, make_request
from tests.support.matchers import constrained

KEPT, RUN = 10, 3
SPECS = pytest.mark.parametrize("spec_class", [SnapKVSpec, H2OSpec])


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(compression, "OBSERVATION_TOKENS", RUN)
    monkeypatch.setattr(compression, "EVICTION_INTERVAL_TOKENS", RUN)
    for name in ("TIME_SLICE_TOKENS", "MIN_LEAD", "STARVATION_STEPS"):
        monkeypatch.setattr(preemption, name, 3)


def evict(entries, queries):
    """Any change to the queries, or to their order, changes what is kept."""
    return sorted(entries, key=lambda entry: hash((entry, *queries)))[:KEPT]


def alone(spec_class, request):
    """The output tokens, and how many of them came before the first eviction."""
    tokens, entries, queries, exact = list(request.prompt), [], [], None
    while True:
        position = len(queries)
        if position == len(tokens):
            tokens.append(hashed_token([token for token, _ in entries], request.sampling))
            output = tokens[len(request.prompt) :]
            if len(output) >= request.sampling.max_tokens or output[-1] in request.sampling.stop_tokens:
                return output[: request.sampling.max_tokens], exact or len(output)
        is_snapkv_due = spec_class is SnapKVSpec and position == len(request.prompt) > KEPT
        if is_snapkv_due or (spec_class is H2OSpec and position >= len(request.prompt) and len(entries) >= KEPT + RUN):
            entries = evict(entries, queries[-RUN:] if is_snapkv_due else queries)
            exact = exact or position + 1 - len(request.prompt)
        entries.append((tokens[position], digest_of(entries)))
        queries.append((position, tokens[position]))


def digest_of(entries):
    """As the plain fake runner has it, so that a fake peer's pages fit."""
    digest = 0
    for token, _ in entries:
        digest = hash((digest, token))
    return digest


class CompressedPages:
    """For a fake runner, which is its own compactor. Its first head writes, and the others find nothing changed."""

    heads, parallel_heads, head_s = 3, 1, 0.002

    def _context(self, chunk):
        entries = self._read(chunk.pages, chunk.start - chunk.evicted)
        if entries and not chunk.evicted:
            assert entries[-1][1] == digest_of(entries[:-1]), "this entry was computed after another prefix"
        for token in chunk.tokens:
            entries.append((token, digest_of(entries)))
            self._slots[self._slot(chunk.pages, len(entries) - 1)] = entries[-1]
        if chunk.queries:
            offset, first, pages = chunk.queries
            for place, query in enumerate(list(enumerate(chunk.tokens, chunk.start))[offset:], first):
                self._overwrite(pages[place // self.spec.queries_per_page])
                self._slots[pages[place // self.spec.queries_per_page], "query", place] = query
        return [token for token, _ in entries]

    def run(self, compaction, heads):
        pages, tokens, queries, _, query_pages, score_pages, targets = compaction
        written = [*query_pages, *score_pages, *targets]
        assert not any(self.pool.is_cached(page) or self.pool.is_shared(page) for page in written)
        assert all(map(self.pool.is_used, [*pages, *written]))
        if heads.start == 0:
            scored = self._slots[score_pages[0], "scored"] if score_pages and queries < tokens else []
            places = ((query_pages[place // self.spec.queries_per_page], "query", place) for place in range(queries))
            scored = [*scored, *map(self._slots.pop, places)]
            assert len(score_pages) >= self.spec.score_pages(tokens)
            for page in score_pages:
                self._overwrite(page)
                self._slots[page, "scored"] = scored
            kept = evict(self._read(pages, tokens), scored) if targets else []
            self._slots |= {self._slot(targets, index): entry for index, entry in enumerate(kept)}
            self.under_way[written[0]] = kept
        assert self._read(targets, KEPT if targets else 0) == self.under_way[written[0]]
        self.seen["in pieces"] += heads.start > 0
        self.seen["in place"] += bool(targets) and targets[0] == pages[0] and tokens > KEPT + RUN
        return len(heads) * self.head_s

    def _slot(self, pages, index):
        return pages[index // self._page_tokens], index % self._page_tokens

    def _read(self, pages, count):
        return [self._slots[self._slot(pages, index)] for index in range(count)]

    def _overwrite(self, page):
        for slot in range(self._page_tokens):
            self._slots.pop((page, slot), None)


def compressing(bench_class, spec_class):
    class Runner(CompressedPages, FakeAsyncRunner if bench_class.runner_class.is_async else FakeRunner):
        pass

    class CompressingBench(bench_class):
        runner_class = Runner

        def kv_cache(self, pages, page_tokens):
            runner = self.runner
            runner.spec = spec_class(KEPT, 1, 2, 16 * page_tokens)
            runner.pool = PagePool(pages + runner.spec.most_working_pages(64), page_tokens)
            runner.under_way, runner.seen, self.methods = {}, Counter(), {}
            return CompressingManager(runner.pool, self.offload(), runner)

        def note(self, deltas):
            super().note(deltas)
            self.methods |= {delta.request_id: delta.kv_compression for delta in deltas}

    return CompressingBench


@SPECS
@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize(
    ("bench_class", "has_peers"), [(OffloadOverlapBench, False), (SpeculativeBench, False), (OffloadBench, True)]
)
def test_under_any_mix_each_request_gets_the_tokens_it_gets_alone(spec_class, bench_class, has_peers):
    seen, bench_class = Counter(), compressing(bench_class, spec_class)
    for seed in range(12):
        bench, requests, aborted = random_mix(
            with_peers(bench_class, shares_pages=True) if has_peers else bench_class, seed
        )
        assert bench.finishes.keys() == requests.keys(), f"seed {seed}"
        assert not bench.step_loop.retried_steps, f"seed {seed}"
        for name, request in requests.items():
            (expected, exact), tokens, finish = alone(spec_class, request), bench.tokens[name], bench.finishes[name]
            if finish.reason == "abort":
                assert name in aborted
                assert tokens == expected[: len(tokens)], f"seed {seed}"
            else:
                assert (tokens, finish.usage.prompt_tokens) == (expected, len(request.prompt)), f"seed {seed}"
                assert bench.methods[name] == (spec_class.method if len(tokens) > exact else None), f"seed {seed}"
            seen.update([bench.methods[name], "hit" if finish.usage.cached_tokens else "miss"])
        load = bench.scheduler.stats()
        assert (load.running, load.waiting, load.parked, load.kv_used_tokens) == (0, 0, 0, 0)
        seen.update(bench.runner.seen, preemption=load.preemptions, displacement=load.displacements)
    kinds = spec_class.method, None, "hit", "preemption", "displacement", "in pieces", "in place"
    assert min(seen[kind] for kind in kinds) > 5, seen


@SPECS
@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("bench_class", [SteppedBench, OverlapBench])
def test_jump_forward_tokens_wait_for_the_evictions_that_they_pass(spec_class, bench_class):
    legal, outputs = [range(40), *([token] for token in range(7)), range(40)], []
    for jump_forward in (False, True):
        bench = compressing(bench_class, spec_class)()
        bench.add(constrained("r", legal, range(12), jump_forward=jump_forward, max_tokens=40))
        bench.drain()
        outputs.append(bench.tokens["r"])
    assert len(outputs[0]) == 40
    assert outputs[0] == outputs[1]


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize(("spec_class", "most_pages"), [(SnapKVSpec, 3 + 5), (H2OSpec, 4 + 2)])
def test_an_eviction_returns_pages_to_the_pool_and_caches_none_of_its_own(spec_class, most_pages):
    bench, used = compressing(SteppedBench, spec_class)(), []
    bench.add(make_request("r", list(range(101)), max_tokens=21))
    while bench.has_work:
        bench.step()
        used += [bench.runner.pool.used_pages] if bench.methods.get("r") else []
    assert max(used) == most_pages
    assert sum(map(bench.runner.pool.is_cached, range(bench.runner.pool.page_count))) == 101 // 4


@pytest.mark.usefixtures("short_runs")
def test_a_compaction_that_raises_ends_only_its_request():
    bench = compressing(SteppedBench, SnapKVSpec)()
    bench.runner.run = lambda compaction, heads: 1 / 0
    bench.add(make_request("long", list(range(20))), make_request("short", [1], max_tokens=9))
    bench.drain()
    assert {name: finish.reason for name, finish in bench.finishes.items()} == {"long": "error", "short": "length"}


class TimedBench(AttentionBench):
    """Of a real server's size. Its compactor only takes time."""

    def __init__(self, spec_class, pair_s=1e-8):
        self.spec, self.pair_s = spec_class(512, 3, 64, 1056), pair_s
        super().__init__()

    def kv_cache(self, pages, page_tokens):
        return CompressingManager(PagePool(pages, page_tokens), None, _TimedCompactor(self))

    def step(self):
        plan = self.scheduler.schedule()
        return self.run(plan) if plan.chunks else plan


class _TimedCompactor:
    heads, parallel_heads = 90, 2

    def __init__(self, bench):
        self.spec, self._bench = bench.spec, bench

    def run(self, compaction, heads):
        took_s = len(heads) * compaction.tokens * compaction.queries * self._bench.pair_s
        self._bench.now_s += took_s
        return took_s


def gaps_of_a_stream(bench, prompt_tokens, tokens):
    bench.add(make_request("stream", [1] * prompt_tokens, tenant="quiet", max_tokens=tokens))
    bench.steps_until(lambda: len(bench.tokens["stream"]) > 1)
    rng, times_s = random.Random(0), []
    for number in range(3):
        bench.add(make_request(str(number), rng.choices(range(1000), k=1000), max_tokens=100))
    while "stream" not in bench.finishes:
        known = len(bench.tokens["stream"])
        bench.step()
        times_s += [bench.now_s] * (len(bench.tokens["stream"]) - known)
    return [later - earlier for earlier, later in itertools.pairwise(times_s)]


@SPECS
def test_compression_lengthens_a_neighbours_gaps_no_more_than_prompts_do(spec_class):
    bench = TimedBench(spec_class, pair_s=1e-8 if spec_class is H2OSpec else 5e-8)
    gaps_s, usual_s = gaps_of_a_stream(bench, 8, 500), gaps_of_a_stream(AttentionBench(), 8, 500)
    assert bench.scheduler.kv_cache.compactions_s > 10 * max(usual_s)
    assert max(gaps_s) < 1.2 * max(usual_s)
    assert statistics.fmean(gaps_s) < 1.1 * statistics.fmean(usual_s)


def test_a_compressed_stream_does_not_wait_for_another_tenants_prompts():
    assert max(gaps_of_a_stream(TimedBench(H2OSpec), 2000, 200)) < 0.4


@SPECS
def test_the_time_is_charged_to_the_tenant_and_is_not_learned_as_a_steps(spec_class):
    services, token_times_s = [], []
    for pair_s in (1e-12, 1e-7):
        bench = TimedBench(spec_class, pair_s)
        bench.add(make_request("r", list(range(1000))))
        bench.drain()
        services.append(bench.scheduler.fair_queue.tenants["a"].flows[1].service)
        token_times_s.append(bench.scheduler.cost_model.token_s)
    assert token_times_s[1] == pytest.approx(token_times_s[0], rel=0.01)
    assert services[1] - services[0] == pytest.approx(
        bench.scheduler.kv_cache.compactions_s / token_times_s[1], rel=0.02
    )
