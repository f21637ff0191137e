"""A tiny model of each family that is not Llama-shaped, with all of its features, and even enough for two shards."""

from tests.support.tiny_models import MULTIPLIERS

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 8.0]}
GEMMA = {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING], "sliding_window": 9, "head_dim": 12}
GEMMA4 = GEMMA | {"layer_types": [SLIDING, FULL] * 2, "global_head_dim": 24, "final_logit_softcapping": 3.0}
GROUPED = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
GROUPED |= {"moe_intermediate_size": 22, "n_shared_experts": 2, "routed_scaling_factor": 1.7}
LATENT = {"kv_lora_rank": 22, "q_lora_rank": 26, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 14}
LATENT |= {"num_key_value_heads": 6}
QWEN = {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "head_dim": 24, "linear_num_key_heads": 2}
QWEN |= {"linear_num_value_heads": 4, "linear_key_head_dim": 10, "linear_value_head_dim": 14}

FAMILY_CASES = {
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11}),
    "olmo2": ("Olmo2", {"attention_bias": True}),
    "phi3": ("Phi3", {"partial_rotary_factor": 0.6, "sliding_window": 13}),
    "granitemoehybrid": (
        "GraniteMoeHybrid",
        MULTIPLIERS
        | {"layer_types": ["attention"] * 2, "num_local_experts": 4, "shared_intermediate_size": 38}
        | {"mamba_n_heads": 4, "position_embedding_type": "rope"},
    ),
    "gemma3": ("Gemma3", GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "gemma4": (
        "Gemma4",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_key_value_heads": 6}
        | {"num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 22},
    ),
    "gemma4-shared-kv": (
        "Gemma4",
        GEMMA4
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 211}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gpt_oss": (
        "GptOss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 12, "sliding_window": 9, "swiglu_limit": 1.5}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "glm4_moe": ("Glm4Moe", GROUPED | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": (
        "DeepseekV3",
        GROUPED | LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "qwen3_5": ("Qwen3_5", QWEN),
    "qwen3_5_moe": (
        "Qwen3_5Moe",
        QWEN
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
        | {"shared_expert_intermediate_size": 18},
    ),
}
