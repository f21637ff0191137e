"""Which layers and KV heads a rank holds."""

import itertools
import json

import pytest

from fairlane.config import Settings
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.memory_plan import plan_memory
from loadtest.gpu.model import LLAMA_8B


def test_every_layer_is_in_one_stage_and_every_stage_has_one():
    for count, stages, head_layers in itertools.product(range(1, 40), range(1, 9), (0, 0.4, 3, 100)):
        if stages <= count:
            parts = [Shard(stage, 1, stages).layers(count, head_layers) for stage in range(stages)]
            assert [layer for part in parts for layer in part] == list(range(count))
            assert len(parts[0]) == min(map(len, parts)) > 0


def test_the_first_stage_has_fewer_layers_for_its_lm_head(smollm_folder):
    config = read_config(smollm_folder)
    assert [len(config.layers_of(Shard(rank, 1, 2))) for rank in range(2)] == [12, 18]


@pytest.mark.parametrize(("heads", "kv_heads"), [(64, 8), (32, 4), (12, 1), (6, 3)])
def test_a_rank_has_just_the_kv_heads_that_its_query_heads_read(heads, kv_heads):
    for size in range(1, heads + 1):
        if heads % size == 0 and max(size, kv_heads) % min(size, kv_heads) == 0:
            for shard in (Shard(rank, size) for rank in range(size)):
                assert set(shard.kv_heads(kv_heads)) == {head // (heads // kv_heads) for head in shard.part(heads)}


def planned(folder, **sizes):
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return plan_memory(Settings(model=str(folder), device="cuda", **sizes), 80 << 30)


def test_the_plan_counts_the_copies_of_kv_heads(tmp_path):
    plan = planned(tmp_path, tensor_parallel_size=16)
    assert plan.kv_bytes_per_token == 32 * 2 * 128 * 2  # one head in each layer, as with eight ranks
    layer = 4096 * (2 * 4096 // 16 + 2 * 128 + 3 * 14336 // 16)
    assert plan.weight_bytes == 2 * (32 * layer + 2 * 128256 * 4096)


def test_the_plan_has_the_kv_of_the_stage_with_the_most_layers(tmp_path):
    plan = planned(tmp_path, pipeline_parallel_size=2)
    assert plan.kv_bytes_per_token == 17 * 2 * 8 * 128 * 2
    assert plan.kv_capacity_tokens == plan.kv_cache_memory // (16 * plan.kv_bytes_per_token) * 16
