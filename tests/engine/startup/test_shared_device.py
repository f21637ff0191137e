"""Real kernels of several families in one small KV arena, with models that join while others step."""

from dataclasses import replace

import pytest

from fairlane.config import Settings
from fairlane.engine.core import Engine
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.build import build_engine
from fairlane.engine.startup.shared_device import SharedDevice
from tests.support import wait_until
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.tiny_models import build, random_tokens, run_to_end, save_tiny

MODELS = {
    "llama": (("Llama", {}), {"kv_cache_dtype": "fp8"}),
    "windows": (FAMILY_CASES["gemma3"], {"kv_cache_dtype": "float32"}),
    "states": (FAMILY_CASES["qwen3_5"], {"kv_cache_dtype": "float16"}),
    "drafted": (("Llama", {"num_hidden_layers": 3}), {"kv_cache_dtype": "bfloat16", "speculative": "draft"}),
}


def requests_for(name):
    return [
        replace(
            make_request(f"{name}{n}", random_tokens(30 + 9 * n, n), tenant=name, max_tokens=40, seed=n), model=name
        )
        for n in range(12)
    ]


@pytest.mark.parametrize("order", [list(MODELS), list(reversed(MODELS))], ids=["forward", "backward"])
def test_each_model_gives_the_tokens_that_it_gives_alone(tmp_path, order):
    engine = Engine()
    shared = SharedDevice(engine.call)
    outputs, finishes, expected, loaded = {}, {}, {}, []

    def receive(deltas):
        for delta in deltas:
            outputs.setdefault(delta.request_id, []).extend(delta.tokens)
            if delta.finish:
                finishes[delta.request_id] = delta.finish.reason

    for name, ((family, config), options) in MODELS.items():
        save_tiny(tmp_path / name, family, **config)
        (tmp_path / name / "tokenizer.json").write_text('{"model": {"vocab": {}}, "added_tokens": []}')
        alone = build(tmp_path / name, kv_cache_dtype=options["kv_cache_dtype"])
        expected |= run_to_end(alone.scheduler, alone.runner, requests_for(name))
    engine.start(receive)
    try:
        for name in order:
            options = MODELS[name][1] | ({"draft_model": str(tmp_path / "llama")} if name == "drafted" else {})
            settings = Settings(device="cpu", threads=2, kv_cache_memory=300_000, max_num_batched_tokens=48, **options)
            loaded.append(build_engine(settings, tmp_path / name, read_config(tmp_path / name), shared))
            engine.add_model(name, loaded[-1].step_loop)
            for request in requests_for(name):
                engine.submit([request])
        wait_until(lambda: len(finishes) == len(expected), 120)
        assert engine.audit().result() is None
    finally:
        engine.stop()
        engine.join(10)
    assert set(finishes.values()) == {"length"}
    assert outputs == expected
    assert engine.stats.kv_bytes <= 300_000
    for parts in loaded:
        parts.close()
    assert not shared.arena.shares
