"""A published run of vLLM 0.19 serving Llama-3.1-8B on an RTX 4090 (casys-kaist/LLMServingSim, MIT)."""

import json
from statistics import mean


def vllm_run(data):
    """Its workload's file, its settings under our names, and its mean latencies."""
    run = data / "serving" / "vllm_RTX4090_llama3.1-8b"
    meta = json.loads((run / "meta.json").read_text())
    engine, cache = meta["engine_kwargs"], meta["kv_cache"]
    settings = {
        "pages": cache["num_gpu_blocks"],
        "page_size": cache["block_size"],
        "max_tokens": engine["max_num_batched_tokens"],
        "max_seqs": engine["max_num_seqs"],
        "max_context": engine["max_model_len"],
    }
    rows = [json.loads(line) for line in (run / "requests.jsonl").read_text().splitlines()]
    first = mean(row["first_token_ts"] - row["queued_ts"] for row in rows)
    later = mean((row["last_token_ts"] - row["first_token_ts"]) / (row["output_toks"] - 1) for row in rows)
    return run.parent / "workload.csv", settings, {"ttft_ms_mean": 1e3 * first, "tpot_ms_mean": 1e3 * later}
