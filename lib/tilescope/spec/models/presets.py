"""Well-known models, as the few config.json keys that fix their shapes. They go through the same reader."""

from typing import Any


def _decoder(family: str, layers: int, hidden: int, heads: int, kv_heads: int, **keys: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": family, **sizes, "num_key_value_heads": kv_heads, **keys}


def _yarn(factor: float, **keys: float) -> dict[str, Any]:
    ramp = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
    return {"rope_type": "yarn", "factor": factor, **ramp, **keys}


def _llama3_rope(factor: float, high: float) -> dict[str, Any]:
    bands = {"low_freq_factor": 1, "high_freq_factor": high, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "rope_theta": 5e5, "factor": factor, **bands}


# fmt: off
_LLAMA31 = {
    "vocab_size": 128256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "rope_parameters": _llama3_rope(8, high=4),
}
_QWEN3 = {
    "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960, "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
_DEEPSEEK = {
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "max_position_embeddings": 163840, "rms_norm_eps": 1e-6,
}
_DEEPSEEK_V3 = _decoder(
    "deepseek_v3", 61, 7168, 128, 128, **_DEEPSEEK, q_lora_rank=1536, vocab_size=129280,
    intermediate_size=18432, first_k_dense_replace=3, n_routed_experts=256, num_experts_per_tok=8,
    moe_intermediate_size=2048, n_shared_experts=1, rope_parameters=_yarn(40, mscale=1, mscale_all_dim=1),
)
_GPT_OSS = {
    "head_dim": 64, "sliding_window": 128, "intermediate_size": 2880, "num_experts_per_tok": 4,
    "vocab_size": 201088, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "rope_parameters": _yarn(32, rope_theta=1.5e5, truncate=False),
}

MODEL_PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-v3.2": _DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_topk": 2048, "index_head_dim": 128},
    "deepseek-v2-lite": _decoder(
        "deepseek_v2", 27, 2048, 16, 16, **_DEEPSEEK, q_lora_rank=None, vocab_size=102400,
        intermediate_size=10944, first_k_dense_replace=1, n_routed_experts=64, num_experts_per_tok=6,
        moe_intermediate_size=1408, n_shared_experts=2,
        rope_parameters=_yarn(40, mscale=0.707, mscale_all_dim=0.707),
    ),
    "llama-3.1-8b": _decoder("llama", 32, 4096, 32, 8, **_LLAMA31, intermediate_size=14336),
    "llama-3.1-70b": _decoder("llama", 80, 8192, 64, 8, **_LLAMA31, intermediate_size=28672),
    "llama-3.1-405b": _decoder("llama", 126, 16384, 128, 8, **_LLAMA31, intermediate_size=53248),
    "llama-4-scout": _decoder(
        "llama4_text", 48, 5120, 40, 8, head_dim=128, attention_chunk_size=8192, intermediate_size=8192,
        num_local_experts=16, num_experts_per_tok=1, vocab_size=202048, max_position_embeddings=10485760,
        rms_norm_eps=1e-5, rope_parameters=_llama3_rope(16, high=1),
    ),
    "qwen3-0.6b": _decoder(
        "qwen3", 28, 1024, 16, 8, **_QWEN3, intermediate_size=3072, tie_word_embeddings=True,
    ),
    "qwen3-8b": _decoder("qwen3", 36, 4096, 32, 8, **_QWEN3, intermediate_size=12288),
    "qwen3-30b-a3b": _decoder(
        "qwen3_moe", 48, 2048, 32, 4, **_QWEN3, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768, norm_topk_prob=True,
    ),
    "qwen3-next-80b": _decoder(
        "qwen3_next", 48, 2048, 16, 2, head_dim=256, full_attention_interval=4, num_experts=512,
        num_experts_per_tok=10, moe_intermediate_size=512, shared_expert_intermediate_size=512,
        linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128, vocab_size=151936,
        max_position_embeddings=262144, rms_norm_eps=1e-6, rope_theta=1e7, partial_rotary_factor=0.25,
    ),
    "gemma-2-9b": _decoder(
        "gemma2", 42, 3584, 16, 8, head_dim=256, sliding_window=4096, attn_logit_softcapping=50,
        intermediate_size=14336, vocab_size=256000, max_position_embeddings=8192, rms_norm_eps=1e-6,
    ),
    "gemma-3-27b": _decoder(
        "gemma3_text", 62, 5376, 32, 16, head_dim=128, sliding_window=1024, query_pre_attn_scalar=168,
        intermediate_size=21504, vocab_size=262208, max_position_embeddings=131072, rms_norm_eps=1e-6,
        rope_scaling={"rope_type": "linear", "factor": 8},
    ),
    "gemma-4-26b": _decoder(
        "gemma4_text", 30, 2816, 16, 8, head_dim=256, sliding_window=1024, global_head_dim=512,
        num_global_key_value_heads=2, attention_k_eq_v=True, intermediate_size=2112, enable_moe_block=True,
        num_experts=128, top_k_experts=8, moe_intermediate_size=704, vocab_size=262144,
        max_position_embeddings=262144, rms_norm_eps=1e-6,
    ),
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 64, 8, **_GPT_OSS, num_local_experts=32),
    "gpt-oss-120b": _decoder("gpt_oss", 36, 2880, 64, 8, **_GPT_OSS, num_local_experts=128),
    "mistral-7b": _decoder(
        "mistral", 32, 4096, 32, 8, sliding_window=4096, intermediate_size=14336, vocab_size=32000,
        max_position_embeddings=32768, rms_norm_eps=1e-5,
    ),
    "falcon-7b": _decoder("falcon", 32, 4544, 71, 1, multi_query=True, vocab_size=65024),
    "mpt-7b": _decoder(
        "mpt", 32, 4096, 32, 32, attn_config={"alibi": True}, vocab_size=50432, max_seq_len=2048,
    ),
    "gpt2": _decoder("gpt2", 12, 768, 12, 12, vocab_size=50257, n_positions=1024),
}
# fmt: on
