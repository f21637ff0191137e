import json

import pytest
from click.testing import CliRunner

from fairlane.bench.traces import TraceRequest
from loadtest.inside import headroom
from loadtest.inside.headroom import Cell, Outcome


def calls(count, blocks, output_tokens):
    return [TraceRequest(0, 512 * blocks, output_tokens, range(n * blocks, (n + 1) * blocks)) for n in range(count)]


def test_offloading_ahead_spares_streams_the_copy_of_a_prompts_evictions():
    off, on = (
        headroom.run(calls(16, 8, 200), Cell(16_384, 0.3, 1), "offload", 1e9, is_on=is_on) for is_on in (False, True)
    )
    assert on.stalled < off.stalled


def test_the_reserve_spares_streams_that_would_outgrow_the_pool():
    off, on = (headroom.run(calls(4, 2, 200), Cell(2304, 100, 1), "reserve", 1, is_on=is_on) for is_on in (False, True))
    assert off.preemptions > 0
    assert off.recomputed_tokens > 0
    assert (on.preemptions, on.recomputed_tokens) == (0, 0)


@pytest.mark.parametrize(
    ("changes", "wins"),
    [
        ({"goodput": 0.6}, True),
        ({"gap_s": 0.8}, True),
        ({"preemptions": 0}, False),
        ({"goodput": 0.6, "gap_s": 1.1}, False),
    ],
)
def test_a_part_wins_only_by_what_clients_see(changes, wins):
    off = Outcome(0.5, 1, 1, 0, 10, 10)
    assert headroom.verdict([(off, off._replace(**changes))]).startswith("It wins") == wins


def test_the_command_prints_a_row_and_a_verdict_or_names_what_is_wrong(tmp_path):
    line = {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}
    (trace := tmp_path / "trace.jsonl").write_text(f"{json.dumps(line)}\n" * 3)
    for options, expected in [
        ("--skip 0 --cell 4096 1 2", "It does not win"),
        ("--skip 0 --cell 1024 1 1", "does not fit 1,024 tokens"),
        ("", "needs requests after the first 1000"),
    ]:
        assert expected in CliRunner().invoke(headroom.headroom, ["reserve", str(trace), *options.split()]).output
