"""Sizing real models from their config.json."""

import json
import shutil

import pytest

from fairlane.config import Settings
from fairlane.engine.startup.memory_plan import plan_memory
from fairlane.errors import StartupError
from tests.support.shapes import GEMMA4_26B, QWEN3_5_27B, real_configs, shape

GIB = 1 << 30
# The sizes of the published checkpoints' text models, in GB.
PUBLISHED_GB = {"gpt-oss-20b": 13.8, "DeepSeek-V3": 671, "Meta-Llama-3.1-70B": 141, "Qwen3.5-27B": 53.8}
PUBLISHED_GB |= {"Qwen3.5-35B-A3B": 69.3, "gemma-4-26B-A4B": 50.5, "Qwen3-32B-FP8": 34.3}
GEMMA3_27B = shape("gemma3_text", 5376, 21504, 32, 16, 128, 262208, sliding_window=1024, num_hidden_layers=62)


def plan(folder, config, memory_bytes=141 * GIB, **settings):
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    return plan_memory(Settings(model=str(folder), device="cuda", **settings), memory_bytes)


@pytest.mark.parametrize("path", real_configs(), ids=lambda path: path.stem)
def test_each_is_sized_with_the_tokens_that_its_cache_holds(tmp_path, path):
    shutil.copy(path, tmp_path / "config.json")
    sizing = plan_memory(Settings(model=str(tmp_path), device="cuda", max_model_len=32768), 1200 * GIB)
    assert sizing.kv_capacity_tokens >= sizing.concurrent_sequences * 32768 > 0
    assert sizing.kv_capacity_tokens * sizing.kv_bytes_per_token <= sizing.kv_cache_memory
    if published_gb := PUBLISHED_GB.get(path.stem.partition("--")[2]):
        assert sizing.weight_bytes / 1e9 == pytest.approx(published_gb, rel=0.02)


@pytest.mark.parametrize("config", [GEMMA3_27B, GEMMA4_26B | {"num_hidden_layers": 30}], ids=["gemma3", "gemma4"])
def test_gemma_holds_three_times_the_32k_conversations_that_it_would_with_every_block_kept(tmp_path, config):
    freeing, keeping = (plan(tmp_path, config, max_model_len=32768, kv_host_memory=size) for size in (None, GIB))
    assert freeing.concurrent_sequences >= 3 * (keeping.concurrent_sequences + 1)


def test_a_latent_cache_holds_576_numbers_for_a_token_in_a_layer(tmp_path):
    assert plan(tmp_path, shape("deepseek_v3", 7168, 18432, 128, 128, 64, 129280)).kv_bytes_per_token == 2 * 576 * 2


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [({"kv_cache_memory": 1 << 20}, "raise --kv-cache-memory"), ({"state_snapshot_memory": 200 * GIB}, "lower it")],
)
def test_a_cache_with_no_room_beside_its_states_is_refused_with_the_flag_to_change(tmp_path, settings, remedy):
    with pytest.raises(StartupError, match=remedy):
        plan(tmp_path, QWEN3_5_27B, **settings)


def test_snapshots_have_a_budget_of_their_own_within_the_cache(tmp_path):
    config = QWEN3_5_27B | {"num_hidden_layers": 64, "layer_types": None}
    default, given = (plan(tmp_path, config, state_snapshot_memory=size) for size in (None, GIB))
    assert 144 << 20 < default.state_bytes < 180 << 20
    assert default.state_snapshots == default.kv_cache_memory // 8 // default.state_bytes
    assert given.state_snapshots == GIB // given.state_bytes
    states_bytes = (given.max_num_seqs + given.state_snapshots) * given.state_bytes
    assert states_bytes + given.kv_capacity_tokens * given.kv_bytes_per_token == pytest.approx(
        given.kv_cache_memory, 1e-3
    )
