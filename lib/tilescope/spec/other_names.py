"""What other tools call our fields. These names are not read, but a refusal suggests ours for them."""

_THEIRS = {
    "batch": "batch_size bs b num_seqs",
    "kv_len": "seq_len seqlen seqlen_k context context_len",
    "q_len": "seqlen_q query_len",
    "heads": "num_heads n_heads q_heads num_q_heads num_attention_heads",
    "kv_heads": "num_kv_heads num_key_value_heads n_kv_heads heads_kv h_kv",
    "head_dim": "head_size",
    "latent_dim": "kv_lora_rank",
    "page_size": "block_size",
    "dtype": "data_type precision kv_dtype kv_cache_dtype gemm_dtype",
    "window": "sliding_window window_size",
    "causal": "is_causal",
    "scale": "sm_scale softmax_scale",
    "softcap": "logits_soft_cap",
    "tile_q": "block_q",
    "tile_kv": "block_kv",
    "tile_m": "block_m block_size_m",
    "tile_n": "block_n block_size_n",
    "tile_k": "block_k block_size_k",
    "swizzle": "group_m group_size_m",
    "stages": "num_stages",
    "warps": "num_warps",
}
OTHER_NAMES = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}
