"""Our kernels, through the public calls with their default schedules."""

import numpy as np

import tilescope as ts
from kernel_race.cases import copies


def attention(case, threads):
    q, sequences = case.data()
    table, kv_lens = case.table(case.page_size), np.array(case.kv_lens)
    q_lens = None if case.q_len == 1 else np.full(len(kv_lens), case.q_len)

    def contender(dtype):
        shape = int(table.max()) + 1, case.page_size, case.kv_heads, case.width
        caches = [ts.KVCache(*shape, dtype, case.layout, latent_dim=case.latent) for _ in range(copies(case))]
        for cache in caches:
            for pages, (k, v) in zip(table, sequences, strict=True):
                cache.write(cache.slots(pages, np.arange(len(k))), k, None if case.latent else v)
        return lambda copy: ts.paged_attention(
            q, caches[copy], table, kv_lens, q_lens, case.scale, threads=threads
        )

    yield "tilescope", contender(case.dtype)
    if case.dtype in ("fp8", "int4"):
        yield "tilescope f16", contender("f16")


def matmul(case, threads):
    x, codes, scales = case.data()
    group, activations = (None, None) if scales is None else (32, "int8")
    weights = [ts.quantize(codes, case.bits, group, scale=scales) for _ in range(copies(case))]
    yield "tilescope", lambda copy: ts.matmul(x, weights[copy], activations, threads=threads)
