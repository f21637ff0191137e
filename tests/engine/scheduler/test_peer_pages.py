"""Sequences whose KV pages come from other replicas, which may be slow, and may stop at any page."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from fairlane.engine.scheduler import preemption
from fairlane.engine_api import PageRun
from tests.engine.scheduler.test_scheduler import random_mix
from tests.support.bench import OffloadBench, OverlapBench, SpeculativeBench, SteppedBench, alone
from tests.support.fake_runner import make_request


class FakeStream:
    """Gives the fake runner's pages, as far as `allowed` lets it."""

    def __init__(self, source, tokens, count):
        entries, digest = [], 0
        for token in tokens:
            entries.append((token, digest))
            digest = hash((digest, token))
        size = source.page_tokens
        self.pages = [entries[start : start + size] for start in range(0, len(entries), size)][-count:]
        self.source = source
        self.is_closed = False

    @property
    def has_ended(self):
        return not self.pages

    def take(self):
        assert not self.is_closed
        count = self.source.allowed(self)
        run, self.pages = self.pages[:count], self.pages[count:]
        self.source.given_pages += len(run)
        return PageRun(run, self.source.was_cached) if run else None

    def close(self):
        assert not self.is_closed
        self.is_closed = True


class FakeSource:
    def __init__(self, page_tokens=4, allowed=lambda stream: 2, *, was_cached=False):
        self.page_tokens, self.allowed, self.was_cached = page_tokens, allowed, was_cached
        self.streams = []
        self.given_pages = 0

    def open(self, tokens, block_hashes):
        self.streams.append(FakeStream(self, tokens, len(block_hashes)))
        return self.streams[-1]


def with_peers(bench_class, *, shares_pages):
    class PeerBench(bench_class):
        def __init__(self, **given):
            super().__init__(**given)
            self.scheduler.kv_cache.peer_copier = self.runner
            rng = random.Random(repr([given[name] for name in ("pages", "rows", "budget")]))

            def allowed(stream):
                if rng.random() < 0.05:  # the peer has died
                    stream.pages = []
                return rng.choice([0, 0, 1, 3])

            self.source = FakeSource(given["page_tokens"], allowed)

        def add(self, *requests):
            for request in requests:
                namespace = request.cache_namespace if shares_pages else (request.id,)
                super().add(replace(request, kv_source=self.source, cache_namespace=namespace))

    return PeerBench


def peer_bench(**given):
    bench = SteppedBench(**given)
    bench.scheduler.kv_cache.peer_copier = bench.runner
    return bench


def remote(name, prompt, source, **fields):
    return replace(make_request(name, prompt, **fields), kv_source=source)


@pytest.mark.parametrize(
    ("bench_class", "shares_pages"), [(OverlapBench, True), (SpeculativeBench, True), (OffloadBench, False)]
)
def test_under_any_mix_tokens_are_the_same_and_no_computed_page_is_cached(monkeypatch, bench_class, shares_pages):
    for name in ("TIME_SLICE_TOKENS", "MIN_LEAD", "STARVATION_STEPS"):
        monkeypatch.setattr(preemption, name, 3)
    seen = Counter()
    for seed in range(60):
        bench, requests, aborted = random_mix(with_peers(bench_class, shares_pages=shares_pages), seed)
        assert bench.finishes.keys() == requests.keys(), f"seed {seed}"
        for name, request in requests.items():
            (expected, reason), tokens, finish = alone(request), bench.tokens[name], bench.finishes[name]
            assert tokens == expected[: len(tokens)], f"seed {seed}"
            if name not in aborted:
                assert (tokens, finish.reason, finish.usage.prompt_tokens) == (expected, reason, len(request.prompt))
            assert shares_pages or not finish.usage.cached_tokens, f"seed {seed}"
        assert all(stream.is_closed for stream in bench.source.streams)
        assert not bench.scheduler.stats().kv_used_tokens
        cut_short = [stream for stream in bench.source.streams if stream.pages]
        seen.update(pages=bench.source.given_pages, cut_short=len(cut_short))
    assert seen["pages"] > 1000
    assert seen["cut_short"] > 20


@pytest.mark.parametrize(("was_cached", "cached_tokens"), [(False, 0), (True, 40)])
def test_only_the_tail_is_computed_and_charged_here(was_cached, cached_tokens):
    bench = peer_bench()
    bench.add(request := remote("r", list(range(42)), FakeSource(was_cached=was_cached), max_tokens=1))
    flow = bench.sequences.by_id["r"].flow
    bench.drain()
    assert bench.tokens["r"] == alone(request)[0]
    assert (bench.runner.computed_tokens, bench.finishes["r"].usage.cached_tokens) == (2, cached_tokens)
    assert flow.virtual_time < 10


def test_a_stream_gets_a_token_in_every_step_while_a_prompt_waits_for_its_pages():
    bench = peer_bench()
    bench.add(remote("long", list(range(100)), FakeSource(allowed=lambda stream: 0)))
    bench.add(make_request("stream", [1, 2], max_tokens=20))
    assert bench.steps_until(lambda: "stream" in bench.finishes) == 20
    assert bench.runner.computed_tokens == 21


def test_one_run_is_copied_in_a_step_and_tenants_take_turns():
    bench = peer_bench(pages=400, rows=8)
    flood, quiet = FakeSource(), FakeSource()
    bench.add(*(remote(f"f{n}", [n, *range(200)], flood) for n in range(5)))
    bench.add(remote("q", list(range(200)), quiet, tenant="b"))
    for _ in range(21):
        bench.step()
    assert (flood.given_pages, quiet.given_pages) == (20, 20)


def test_a_tenant_whose_prompts_wait_for_a_peer_cannot_keep_the_pool_from_another():
    bench = peer_bench(pages=64)
    stalled = FakeSource(allowed=lambda stream: 0)
    bench.add(*(remote(f"f{n}", [n, *range(82)], stalled) for n in range(3)))
    bench.step()
    bench.add(make_request("quiet", list(range(30)), tenant="b"))
    assert bench.steps_until(lambda: "quiet" in bench.finishes, 20)
    assert [stream.is_closed for stream in stalled.streams[:3]] == [False, False, True]


def test_a_request_waits_for_a_prefix_that_its_own_flow_is_receiving_but_not_another_tiers():
    bench = peer_bench(pages=400)
    stalled = FakeSource(allowed=lambda stream: 0)
    bench.add(*(remote(name, list(range(50)), stalled, tier="flex") for name in ("first", "second")))
    bench.step()
    bench.step()
    assert len(stalled.streams) == 1
    bench.add(remote("urgent", list(range(50)), FakeSource(), tier="priority"))
    assert bench.steps_until(lambda: "urgent" in bench.finishes, 20)


def test_a_prompt_with_one_token_beyond_its_pages_gets_its_own_sampling_settings():
    bench = peer_bench(rows=1)
    bench.add(make_request("before", [1, 2], seed=1), request := remote("r", list(range(41)), FakeSource(), seed=2))
    bench.drain()
    assert bench.tokens["r"] == alone(request)[0]
