"""On a decode replica, prompts take a small share of each step unless they back up."""

from fairlane.engine.scheduler.decode_pacing import DecodePacer
from fairlane.engine_api import DEFAULT_MAX_SLOWDOWN
from tests.support.bench import AttentionBench, true_step_s
from tests.support.fake_runner import make_request


def run(prompts, *, is_paced, streams=8):
    """The time of a step of decodes alone, and of each step until the prompts, of the same tenant, are computed."""
    bench = AttentionBench()
    if is_paced:
        bench.scheduler._planner.decode_pacer = DecodePacer(bench.scheduler.cost_model, DEFAULT_MAX_SLOWDOWN)
    bench.add(*(make_request(f"s{n}", [n, 1], max_tokens=1000) for n in range(streams)))
    alone_s = [true_step_s(bench.step()) for _ in range(3)][-1] if streams else 0
    bench.add(*(make_request(f"p{n}", [n] * tokens, max_tokens=1) for n, tokens in enumerate(prompts)))
    steps_s = []
    while len(bench.finishes) < len(prompts):
        steps_s.append(true_step_s(bench.step()))
    return alone_s, steps_s


def test_a_short_prompt_lengthens_a_step_by_at_most_the_max_slowdown():
    alone_s, steps_s = run([80], is_paced=True)
    assert max(steps_s) <= 1.02 * DEFAULT_MAX_SLOWDOWN * alone_s
    assert max(run([80], is_paced=False)[1]) > 4 * alone_s


def test_a_backlog_of_prompts_is_computed_nearly_as_fast_as_on_a_mixed_replica():
    paced_s, mixed_s = (sum(run([400] * 20, is_paced=is_paced)[1]) for is_paced in (True, False))
    assert paced_s < 1.1 * mixed_s


def test_with_no_stream_a_prompt_has_the_whole_budget():
    assert run([80], is_paced=True, streams=0) == run([80], is_paced=False, streams=0)
