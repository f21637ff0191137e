"""Reading a profile's trace."""

import itertools
from collections import defaultdict


def slices(trace, category):
    return [event for event in trace["traceEvents"] if event["ph"] == "X" and event["cat"] == category]


def track_names(trace):
    return {event["tid"]: event["args"]["name"] for event in trace["traceEvents"] if event["name"] == "thread_name"}


def is_inside(inner, outer):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def assert_well_formed(trace):
    """Each track has a name, its slices of one kind follow each other, and every phase is inside a step."""
    by_kind = defaultdict(list)
    for event in trace["traceEvents"]:
        if event["ph"] == "X":
            by_kind[event["tid"], event["cat"]].append(event)
    assert {track for track, _ in by_kind} <= track_names(trace).keys()
    for events in by_kind.values():
        assert all(event["dur"] >= 0 for event in events)
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(events))
    steps = slices(trace, "step")
    assert all(any(is_inside(phase, step) for step in steps) for phase in slices(trace, "phase"))
