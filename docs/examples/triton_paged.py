"""A small paged attention in Triton, and the function that lets Tilescope tune it.

    tilescope tune --model llama-3.1-8b --batch 8 --kv-len 4k --machine h100 --profile triton-paged \\
        --function triton_paged.py:measure --triton configs.py

This example has been run only in Triton's interpreter, on a CPU, and never on a GPU. To do the same, set
TRITON_INTERPRET=1 and choose a tiny problem. The outputs are then checked, but the times mean nothing.
"""

import os
import time

import torch
import triton
import triton.language as tl

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NOT_SERVED = (
    *("window", "chunk", "top_k", "tree", "sparse", "inactive", "latent_dim", "v_dim"),
    *("softcap", "clamp", "alibi", "bias", "sinks", "logn"),
)


@triton.jit
def paged_attention(
    q, k, v, out, block_table, kv_lens, q_lens, q_starts, scale, table_width,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr,
):  # fmt: skip
    """Causal. q and out are [token, head, WIDTH]; k and v are [page, PAGE_SIZE, KV_HEADS, WIDTH].

    A program takes one query tile of one KV head. Its rows are the heads that share it, times tokens.
    """
    tile, kv_head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_len, q_len = tl.load(kv_lens + sequence), tl.load(q_lens + sequence)
    rows, columns = tile * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.arange(0, WIDTH)
    token, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    is_row = (token < q_len)[:, None]
    row_starts = ((tl.load(q_starts + sequence) + token).to(tl.int64) * KV_HEADS * GROUP + head) * WIDTH
    queries = tl.load(q + row_starts[:, None] + columns, mask=is_row, other=0.0)
    position = kv_len - q_len + token  # queries are the last positions

    maximum = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    weighted = tl.zeros([BLOCK_Q, WIDTH], tl.float32)
    # Every row sees key 0, so its maximum is finite from the first KV tile on.
    end = tl.where(tile * BLOCK_Q < q_len * GROUP, tl.minimum(tl.max(position) + 1, kv_len), 0)
    for begin in range(0, end, BLOCK_KV):
        keys = begin + tl.arange(0, BLOCK_KV)
        is_key = keys < end
        page = tl.load(block_table + sequence * table_width + keys // PAGE_SIZE, mask=is_key, other=0)
        key_starts = ((page.to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE) * KV_HEADS + kv_head) * WIDTH
        # Unused slots may hold NaN, and a zero weight would not hide that.
        k_tile = tl.load(k + key_starts[:, None] + columns, mask=is_key[:, None], other=0.0)
        v_tile = tl.load(v + key_starts[:, None] + columns, mask=is_key[:, None], other=0.0)
        scores = tl.dot(queries, tl.trans(k_tile)) * scale
        scores = tl.where(is_key[None, :] & (keys[None, :] <= position[:, None]), scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
        weights, rescale = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total = total * rescale + tl.sum(weights, axis=1)
        weighted = weighted * rescale[:, None] + tl.dot(weights.to(v_tile.dtype), v_tile)
        maximum = new_maximum
    result = weighted / tl.where(total > 0, total, 1.0)[:, None]
    tl.store(out + row_starts[:, None] + columns, result, mask=is_row)


def measure(problem, schedule, tensors):
    """Returns the time in microseconds, and the output."""
    if problem.dtype != "f16" or not problem.causal or any(getattr(problem, name) for name in NOT_SERVED):
        raise ValueError("this kernel is plain causal attention over an f16 cache")
    on = {
        name: torch.from_numpy(array).to("cpu" if INTERPRETED else "cuda") for name, array in tensors.items()
    }
    q_starts = on["q_lens"].cumsum(0) - on["q_lens"]
    tiles = triton.cdiv(int(problem.q_lens.max()) * problem.group, schedule.tile_q)

    def launch():
        paged_attention[tiles, problem.kv_heads, problem.batch](
            on["q"], on["k"], on["v"], on["out"], on["block_table"], on["kv_lens"], on["q_lens"], q_starts,
            problem.softmax_scale, on["block_table"].shape[1],
            KV_HEADS=problem.kv_heads, GROUP=problem.group, WIDTH=problem.head_dim,
            PAGE_SIZE=problem.page_size, BLOCK_Q=schedule.tile_q, BLOCK_KV=schedule.tile_kv,
            num_warps=schedule.warps, num_stages=schedule.stages,
        )  # fmt: skip

    start = time.perf_counter()
    launch()
    seconds, output = time.perf_counter() - start, on["out"].cpu().numpy().copy()
    if INTERPRETED:
        return 1e6 * seconds, output
    return 1e3 * triton.testing.do_bench(launch, warmup=5, rep=20, return_mode="median"), output
