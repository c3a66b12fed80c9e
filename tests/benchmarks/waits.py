"""Times what users wait for around the kernels: cache writes, packing, planning and checking."""

import time
from itertools import count

import numpy as np

import tilescope as ts
from tilescope.check import reference
from tilescope.plan.attention import plan_attention


def best_ms(call, seconds=0.4):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def report(name, call, beside_name="", beside=None):
    other = f"{beside_name} {best_ms(beside):.3f}" if beside else ""
    print(f"{name:58} {best_ms(call):9.3f}   {other}")


def main():
    rng = np.random.default_rng(0)
    print("Measured, best of several, in ms")

    for tokens in (1, 4096):
        k, slots = rng.standard_normal((tokens, 8, 128), np.float32), rng.permutation(4096)[:tokens]
        pool = np.zeros((2, 4096, 8, 128), np.float16)
        for dtype in ("f16", "bf16", "fp8", "int8", "int4"):
            cache = ts.KVCache(256, 16, 8, 128, dtype)
            scatter = (lambda: pool.__setitem__((slice(None), slots), k)) if dtype == "f16" else None
            report(
                f"write {tokens} tokens, 8 x 128, {dtype}", lambda: cache.write(slots, k, k), "NumPy", scatter
            )

    weights = rng.standard_normal((4096, 4096), np.float32)
    report("quantize 4096 x 4096 to 8 bits", lambda: ts.quantize(weights), "a copy", weights.copy)
    report("quantize 4096 x 4096 to 4 bits, groups of 32", lambda: ts.quantize(weights, 4, 32))

    cache, table, q = (
        ts.KVCache(8, 16, 2, 64),
        np.arange(8, dtype=np.int32)[None],
        np.ones((1, 8, 64), np.float32),
    )
    lengths = count()
    report("attention over 64 keys, planned before", lambda: ts.paged_attention(q, cache, table, [64]))
    report(
        "the same, with a new length each time",
        lambda: ts.paged_attention(q, cache, table, [32 + next(lengths) % 64]),
    )
    x, small = np.ones((1, 64), np.float32), ts.quantize(weights[:64, :64])
    report("W8A8 matmul 1 x 64 x 64", lambda: ts.matmul(x, small, "int8"))
    ragged = ts.Attention(batch=256, kv_len=rng.integers(1, 32768, 256), heads=32, kv_heads=8, head_dim=128)
    report("plan and expand a ragged batch of 256", lambda: plan_attention(ragged).tasks())
    prefill = ragged.replace(batch=1, kv_len=131072, q_len=131072)
    report("plan a prefill of 131,072 tokens", lambda: plan_attention(prefill))

    q, k = rng.normal(size=(1, 32, 128)), rng.standard_normal((4096, 8, 128), np.float32)
    report("float64 reference, one sequence of 4096, 32/8 x 128", lambda: reference.attention(q, k, k))


if __name__ == "__main__":
    main()
