"""PyTorch's attention, in each of the forms that is fastest for some shape."""

from itertools import product

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kernel_race.cases import copies

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def upcast_bmm(q, k, v, scale):
    keys = k.float()
    return (q.float() * scale @ keys.mT).softmax(-1) @ (keys if v is k else v.float())


def attention(case, threads):
    if case.dtype not in DTYPES:
        return
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    q, sequences = case.data()
    q = torch.from_numpy(q)
    # [1, kv_heads, length, width]. MLA passes its whole key as the value, and slices the result.
    sequences = [
        [torch.tensor(part).transpose(0, 1)[None] for part in kv[: 1 if case.latent else 2]]
        for kv in sequences
    ]
    if case.q_len > 1:
        yield "torch f32", _prefill(case, q, sequences)
        return
    for dtype, method in product([DTYPES[case.dtype], torch.float32][: 1 + case.hot], (sdpa, upcast_bmm)):
        # The heads that share a KV head go on the query axis, which is far quicker than enable_gqa.
        grouped = q.view(len(sequences), case.kv_heads, -1, case.width).to(
            dtype if method is sdpa else q.dtype
        )
        name = "sdpa" if method is sdpa else "bmm"
        yield f"torch {name} {str(dtype)[6:]}", _contiguous(case, method, grouped, sequences, dtype)
        if case.latent:
            yield f"torch {name} paged", _paged(case, method, grouped, sequences, dtype)


def _prefill(case, q, sequences):
    q = q.transpose(0, 1)[None].contiguous()
    k, v = (part.repeat_interleave(case.heads // case.kv_heads, 1).contiguous() for part in sequences[0])
    return lambda copy: sdpa(q, k, v, is_causal=True, scale=case.scale).transpose(1, 2)


def _contiguous(case, method, q, sequences, dtype):
    # Upcasting one sequence at a time keeps its floats in cache.
    if len(set(case.kv_lens)) == 1 and method is sdpa:
        sequences = [[torch.cat(parts) for parts in zip(*sequences, strict=True)]]
    caches = [
        [[part.to(dtype).contiguous().clone() for part in kv] for kv in sequences]
        for _ in range(copies(case))
    ]
    queries = q.chunk(len(sequences))

    def call(copy):
        outs = [
            method(rows, kv[0], kv[-1], scale=case.scale)
            for rows, kv in zip(queries, caches[copy], strict=True)
        ]
        out = outs[0] if len(outs) == 1 else torch.cat(outs)
        return out[..., : case.latent] if case.latent else out

    return call


def _paged(case, method, q, sequences, dtype):
    table = torch.from_numpy(case.table(case.page_size)).long()
    pool = torch.empty(table.numel(), case.page_size, case.width, dtype=dtype)
    for pages, (k,) in zip(table, sequences, strict=True):
        pool[pages] = k.reshape(-1, case.page_size, case.width).to(dtype)
    pools = [pool.clone() for _ in range(copies(case))]
    gathered = torch.empty_like(pool[: table.shape[1]])
    k = gathered.view(1, 1, -1, case.width)

    def call(copy):
        outs = []
        for rows, pages in zip(q.split(1), table, strict=True):
            torch.index_select(pools[copy], 0, pages, out=gathered)
            outs.append(method(rows, k, k, scale=case.scale))
        return torch.cat(outs)[..., : case.latent]

    return call
