"""The sizes of real models, cut to two layers."""

import json
import os
import tempfile
from pathlib import Path

from fairlane.engine.models.loader import read_config


def shape(model_type, hidden, inner, heads, kv_heads, head_dim, vocab_size, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocab_size, "head_dim": head_dim}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 8192}
    return sizes | {"model_type": model_type, "num_hidden_layers": 2, "tie_word_embeddings": True} | more


LLAMA_8B = shape("llama", 4096, 14336, 32, 8, 128, 128256)
HEADS_OF_96 = shape("qwen2", 4096, 14336, 32, 32, 96, 128256)  # with biases
QWEN3_30B = shape("qwen3_moe", 2048, 768, 32, 4, 128, 151936, num_experts=128)  # with query and key norms
GRANITE = shape("granitemoe", 1024, 512, 16, 8, 64, 49155, num_local_experts=32, num_experts_per_tok=8)
GEMMA4_26B = shape("gemma4_text", 2816, 2112, 16, 8, 256, 262144, sliding_window=1024, final_logit_softcapping=30.0)
GEMMA4_26B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GPT_OSS_20B = shape("gpt_oss", 2880, 2880, 64, 8, 64, 201088, num_local_experts=32)
DEEPSEEK_V3 = shape("deepseek_v3", 7168, 18432, 128, 128, 64, 129280, first_k_dense_replace=1)
QWEN3_5_27B = shape("qwen3_5_text", 5120, 17408, 24, 4, 256, 248320, linear_num_value_heads=48)
QWEN3_5_27B |= {"layer_types": ["linear_attention", "full_attention"]}


def real_configs():
    """Public models' config.json files, from the folder that MODEL_CONFIGS names."""
    folder = os.environ.get("MODEL_CONFIGS")
    return sorted(Path(folder).glob("*.json")) if folder else []


def config_of(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_config(Path(folder))
