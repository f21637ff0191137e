import pytest

from fairlane.bench.metrics import Slo, meets
from fairlane.tuning.diagnosis import why_unmet
from fairlane.tuning.isolation import isolation
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Request, at_rate
from fairlane.tuning.search import Search
from fairlane.tuning.simulator import simulate
from fairlane.tuning.traffic import Traffic
from tests.support.simulated import machine

MACHINE = machine()
SAMPLE = Traffic("", [Request(0, 90, 8)]).sample(60)


def search_for(slo):
    return Search(MACHINE, SAMPLE, slo, Candidate(), lambda: None)


def is_met(found, slo, factor=1, requests=SAMPLE):
    return all(meets(each, slo) for each in simulate(MACHINE, found.candidate, at_rate(requests, factor * found.rate)))


def test_a_tight_token_gap_is_met_at_a_higher_rate_with_smaller_steps():
    slo = Slo(700, 45)
    search = search_for(slo)
    best = search.best(2, lambda candidate: True)
    assert best[0].rate >= best[-1].rate
    assert best[0].rate > 1.3 * search.base.rate
    for found in (search.base, *best):
        assert is_met(found, slo)
    assert not is_met(best[0], slo, 1.2)
    stretch = search.hard_stretch(best[:1], 24)
    assert len(stretch) in (24, 36, 48)
    assert is_met(best[0], slo, 0.8, stretch)
    assert not is_met(best[0], slo, 1.3, stretch)


def test_a_stretch_grows_until_it_is_long_enough_for_a_queue_to_miss_the_slo():
    slo = Slo(350, 1000)
    search = search_for(slo)
    assert len(stretch := search.hard_stretch([search.base], 3)) > 3
    assert not is_met(search.base, slo, 1.5, stretch)


def test_a_candidate_that_is_not_admitted_is_never_chosen():
    best = search_for(Slo(700, 45)).best(2, lambda candidate: candidate == Candidate(None, 24))
    assert [found.candidate for found in best] == [Candidate(None, 24)]


def test_a_loose_slo_is_bounded_by_throughput():
    base = search_for(Slo(1e7, 1e7)).base
    last = simulate(MACHINE, Candidate(), at_rate(SAMPLE, 1e9))[-1]
    assert base.rate == pytest.approx(0.95 * len(SAMPLE) / (last.ended_s - last.sent_s), rel=0.01)


def test_long_steps_weaken_isolation_and_short_ones_do_not():
    long_prompts = [Request(0, 900, 4)]
    base, short, long = (isolation(MACHINE, Candidate(None, tokens), long_prompts, 1) for tokens in (None, 48, 700))
    assert long.is_weaker_than(base)
    assert not short.is_weaker_than(base)


@pytest.mark.parametrize(
    ("slo", "cause"),
    [
        (Slo(20, 100), "with 90 uncached prompt tokens to compute, and --ttft-ms is 20"),
        (Slo(2000, 5), "between tokens at p99, and --tpot-ms is 5"),
        (Slo(96, 12.6), "too little room for requests that overlap"),
    ],
)
def test_an_slo_that_nothing_meets_is_explained(slo, cause):
    pairs = [request._replace(at_s=number // 2 * 2) for number, request in enumerate(SAMPLE)]
    search = Search(MACHINE, pairs, slo, Candidate(), lambda: None)
    assert search.base.rate == 0
    assert search.best(1, lambda candidate: True) == []
    assert cause in why_unmet(MACHINE, Candidate(), pairs, slo, search.lowest_rate)
