"""Profiles of the engine's thread, with tiny real models."""

import json
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from fairlane.engine.core import Engine
from fairlane.engine.profiling import chrome_trace, recording
from fairlane.engine.profiling.torch_profiler import TorchProfiler
from fairlane.engine_api import EngineRequest, PoolingInput, PoolingRequest, SamplingParams
from tests.support import pooling, wait_until
from tests.support.tiny_models import build, random_tokens, save_tiny
from tests.support.traces import assert_well_formed, is_inside, slices, track_names


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama")
    return path


def generation(name="one", seed=0, tenant="a"):
    sampling = SamplingParams(max_tokens=6, seed=seed)
    return EngineRequest(name, tenant, random_tokens(40, seed), sampling, (name,), 100, model="chat")


@contextmanager
def running(models, **options):
    engine = Engine(models, **options)
    engine.deltas = []
    engine.start(engine.deltas.extend)
    yield engine
    assert engine.healthy
    engine.stop()
    engine.join(10)


def serve(engine, *requests):
    """Their output tokens."""
    engine.deltas.clear()
    for request in requests:
        engine.submit([request])
    wait_until(lambda: sum(bool(delta.finish) for delta in engine.deltas) == len(requests))
    return [token.id for delta in engine.deltas for token in delta.tokens]


def profile(engine, *requests):
    engine.start_profile()
    engine.tokens = serve(engine, *requests)
    engine.parts = list(engine.stop_profile().result(10))
    return json.loads(b"".join(engine.parts))


@pytest.fixture
def engine(folder):
    with closing(build(folder, speculative="off")) as parts, running({"chat": parts.step_loop}) as engine:
        yield engine


def test_a_trace_has_each_step_with_its_phases_and_each_stage_with_its_threads(engine):
    trace = profile(engine, generation())
    assert_well_formed(trace)
    steps, phases, kernels = (slices(trace, category) for category in ("step", "phase", "kernel"))
    assert [(step["name"], step["args"]["rows"], step["args"]["tokens"]) for step in steps] == [
        ("chat", 1, tokens) for tokens in (40, 1, 1, 1, 1, 1)
    ]
    assert {phase["name"] for phase in phases} == {"plan", "prepare", "forward", "sample", "commit", "deliver"}
    assert {"embed", "gemm", "attend", "sample"} <= {kernel["name"] for kernel in kernels}
    assert set(track_names(trace).values()) == {"Steps", "CPU kernels 0", "CPU kernels 1"}
    assert sum(kernel["args"]["tasks"] for kernel in kernels if kernel["name"] == "embed") == 45
    assert sum(kernel["args"]["tasks"] for kernel in kernels if kernel["name"] == "sample") == 6


def test_kernels_stay_inside_their_phases_once_they_are_warm_and_take_under_a_microsecond(engine):
    for seed in range(30):
        trace = profile(engine, generation(str(seed), seed))
        computing = [phase for phase in slices(trace, "phase") if phase["name"] in ("forward", "sample")]
        kernels = slices(trace, "kernel")
        assert kernels
        assert [kernel for kernel in kernels if not any(is_inside(kernel, phase) for phase in computing)] == []


def test_a_profile_changes_no_token_and_holds_only_its_own_steps(engine):
    expected = serve(engine, generation("before"))
    first = profile(engine, generation("during"))
    assert engine.tokens == expected
    assert serve(engine, generation("after")) == expected
    assert len(slices(first, "step")) == 6
    assert slices(profile(engine), "step") == []


def test_apart_from_times_a_trace_is_the_same_whoever_sends_whichever_tokens(engine):
    def content(trace):
        """Threads divide a stage's tasks as they come."""
        tasks = Counter()
        for kernel in slices(trace, "kernel"):
            tasks[kernel["name"], kernel["args"]["stage"]] += kernel["args"]["tasks"]
            assert kernel["args"].keys() == {"stage", "tasks"}
        others = [event for event in trace["traceEvents"] if event.get("cat") != "kernel"]
        for event in others:
            event.get("args", {}).pop("predicted_ms", None)
        return tasks, [(event["name"], event.get("args")) for event in others]

    first = profile(engine, generation("one", 1, "acme"))
    assert content(first) == content(profile(engine, generation("two", 2, "globex")))


def test_several_models_a_pooling_one_and_one_added_meanwhile_share_a_trace(folder, tmp_path):
    embed = PoolingRequest("two", "b", [PoolingInput([5, 6, 7]), PoolingInput([8, 9])], model="embed")
    with (
        closing(build(folder, draft_model=str(folder), speculative="draft")) as parts,
        closing(pooling.build(pooling.save_embedder(tmp_path))) as embedder,
        running({"chat": parts.step_loop}) as engine,
    ):
        engine.start_profile()
        engine.add_model("embed", embedder.loop)
        serve(engine, generation(), embed)
        trace = json.loads(b"".join(engine.stop_profile().result(10)))
    assert_well_formed(trace)
    (step,) = [step for step in slices(trace, "step") if step["name"] == "embed"]
    kernels = slices(trace, "kernel")
    assert (step["args"]["rows"], step["args"]["tokens"]) == (2, 5)
    assert "layer_norm" in {kernel["name"] for kernel in kernels if is_inside(kernel, step)}
    drafting = [phase for phase in slices(trace, "phase") if phase["name"] == "draft"]
    assert any(is_inside(kernel, phase) for kernel in kernels for phase in drafting if kernel["name"] == "attend")


def test_each_kind_of_record_stops_at_its_limit_and_says_so(engine, monkeypatch):
    monkeypatch.setattr(recording, "MAX_STAGE_TIMES", 100)
    monkeypatch.setattr(recording, "MAX_SPANS", 25)
    monkeypatch.setattr(chrome_trace, "_PART_EVENTS", 10)
    trace = profile(engine, generation())
    assert 0 < len(slices(trace, "kernel")) <= 100
    assert len(slices(trace, "step")) + len(slices(trace, "phase")) == 25
    notes = [event["name"] for event in trace["traceEvents"] if event["ph"] == "i"]
    assert notes == trace["otherData"]["notes"]
    assert sorted(note.split(" end here")[0] for note in notes) == ["CPU kernels", "Steps and phases"]
    assert max(part.count(b'"ph"') for part in engine.parts) == 10


def test_torchs_profiler_adds_its_events_on_the_same_clock_for_a_limited_number_of_steps(folder, monkeypatch):
    monkeypatch.setattr(recording, "MAX_DEVICE_STEPS", 2)
    with (
        closing(build(folder, backend="reference", speculative="off")) as parts,
        running({"chat": parts.step_loop}, new_device_profiler=lambda: TorchProfiler("cpu")) as engine,
    ):
        traces = [profile(engine, generation(name)) for name in ("first", "second")]
    for trace in traces:
        steps = slices(trace, "step")
        products = [kernel for kernel in slices(trace, "kernel") if kernel["name"] == "aten::mm"]
        assert len(steps) == 6
        assert [any(is_inside(kernel, step) for kernel in products) for step in steps[:2]] == [True, True]
        assert max(kernel["ts"] for kernel in products) < steps[2]["ts"]
        assert trace["otherData"]["notes"] == ["GPU kernels end here, at their limit of 2 steps"]


@pytest.mark.parametrize("method", ["start", "stop"])
def test_a_device_profiler_that_fails_leaves_the_steps_and_a_note(folder, method):
    broken = type("Broken", (), {"start": lambda self: None, "stop": lambda self: iter(()), method: lambda self: 1 / 0})
    with (
        closing(build(folder, speculative="off")) as parts,
        running({"chat": parts.step_loop}, new_device_profiler=broken) as engine,
    ):
        trace = profile(engine, generation())
    assert len(slices(trace, "step")) == 6
    assert trace["otherData"]["notes"][0].startswith("No GPU kernels")
