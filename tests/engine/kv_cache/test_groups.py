"""Cache groups, and what the scheduler holds and reuses of sliding windows and recurrent states."""

import random

import pytest

from fairlane.engine.kv_cache import states
from fairlane.engine.kv_cache.groups import CacheGroups
from fairlane.engine.kv_cache.spec import FullAttentionSpec, RecurrentSpec, SlidingWindowSpec
from tests.support.bench import RecurrentBench, WindowBench, alone
from tests.support.fake_runner import make_request


@pytest.fixture(autouse=True)
def early_snapshots(monkeypatch):
    monkeypatch.setattr(states, "MIN_SNAPSHOT_TOKENS", 16)


def tokens(count, seed):
    return random.Random(seed).choices(range(40), k=count)


def cached_tokens(bench, prompt, name=None, **fields):
    bench.add(request := make_request(name or str(len(bench.finishes)), prompt, **fields))
    bench.drain()
    assert bench.tokens[request.id] == alone(request)[0]
    return bench.finishes[request.id].usage.cached_tokens


def test_five_sliding_layers_to_a_full_one_make_even_groups():
    specs = ([SlidingWindowSpec(4, 64, 512)] * 5 + [FullAttentionSpec(4, 64)]) * 4
    groups = CacheGroups.freeing_windows([*specs, None, RecurrentSpec(1, 1, 1, 1, 1)])
    assert groups.windows == (None, *[512] * 5)
    assert groups.of_layers == (*[1, 2, 3, 4, 5, 0] * 4, None, None)


def test_full_layers_that_are_smaller_than_the_sliding_ones_are_padded_little():
    groups = CacheGroups.freeing_windows(([SlidingWindowSpec(8, 256, 1024)] * 5 + [FullAttentionSpec(2, 512)]) * 5)
    assert groups.windows == (None, *[1024] * 9)  # three sliding layers to a page, of which the full ones fill 5/6


@pytest.mark.parametrize("seed", range(20))
def test_a_sequence_as_long_as_the_pool_allows_runs_without_preemption(seed):
    rng = random.Random(seed)
    bench = WindowBench(pages=rng.randint(30, 60), page_tokens=rng.choice([1, 3, 4]), budget=rng.choice([1, 5, 16]))
    longest = bench.scheduler.kv_cache.longest_sequence(10**6)
    prompt = tokens(rng.randrange(1, longest), seed)
    cached_tokens(bench, prompt, max_tokens=longest - len(prompt))
    assert bench.scheduler.stats().preemptions == 0


def test_a_decoding_sequence_holds_only_its_windows_pages():
    bench = WindowBench(pages=100)
    bench.add(make_request("long", tokens(200, 0), max_tokens=50, credit=41))
    bench.drain()
    assert bench.scheduler.kv_cache.pool.used_pages == 60 + 1 + 2  # windows of 3 and 7 tokens, in pages of 4


def test_pages_that_left_a_window_are_evicted_before_a_conversations_end():
    bench, first = WindowBench(pages=50), tokens(120, 0)
    cached_tokens(bench, first, "first", max_tokens=9)
    cached_tokens(bench, tokens(320, 1))
    assert cached_tokens(bench, [*first, *bench.tokens["first"], 1]) == 128


@pytest.mark.parametrize("bench_class", [WindowBench, RecurrentBench])
def test_a_next_turn_goes_on_from_the_reply_or_from_just_before_the_prompts_end(bench_class):
    bench, prompt = bench_class(pages=200), tokens(100, 0)
    assert cached_tokens(bench, prompt, "first", max_tokens=41) == 0
    assert cached_tokens(bench, [*prompt, *bench.tokens["first"], 1]) == 140
    assert cached_tokens(bench, [*prompt[:-4], 41, 42]) >= 92


def test_a_state_is_kept_where_conversations_branch_and_nowhere_along_the_way():
    bench, system = RecurrentBench(pages=200, rows=8), tokens(64, 0)
    assert [cached_tokens(bench, system + tokens(40, seed)) for seed in (1, 2, 3)] == [0, 0, 64]
    assert cached_tokens(bench, system[:48] + tokens(40, 4)) == 0


def test_requests_that_arrive_together_wait_for_a_snapshot_of_their_prefix():
    bench = RecurrentBench(pages=200, rows=6)
    bench.add(*(make_request(str(n), tokens(96, 0) + tokens(20, n + 1)) for n in range(6)))
    bench.drain()
    assert [finish.usage.cached_tokens for finish in bench.finishes.values()].count(96) == 4


def test_a_flood_evicts_its_own_snapshots_and_a_deleted_tenant_loses_its_own():
    bench, prompt = RecurrentBench(pages=500), tokens(40, 0)
    cached_tokens(bench, prompt, tenant="quiet")
    for seed in range(1, 20):
        cached_tokens(bench, tokens(40, seed))
    assert cached_tokens(bench, prompt, tenant="quiet") == 32
    bench.scheduler.forget("quiet")
    assert cached_tokens(bench, prompt, tenant="quiet") == 0


def test_parked_sequences_give_up_their_states_to_one_that_can_run():
    bench = RecurrentBench(rows=1)
    bench.add(*(make_request(str(n), [n], credit=1, max_tokens=5) for n in range(8)))
    bench.drain()
    assert bench.scheduler.stats().parked == 8
    assert bench.scheduler.stats().preemptions == 5
