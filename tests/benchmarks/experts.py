"""The grouped matmul and a block of experts, against a per-expert torch loop and the memory limit.

python tests/benchmarks/experts.py

The sizes are Qwen3-30B-A3B's, with half its experts. Each call has new tokens, so its routing and plan are
new, and the weights do not fit the caches. The contenders take turns, and the median is shown.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from kernel_race.limits import Limits

import peers
import tilescope as ts
from tilescope.plan.defaults import available_threads

sys.path.append(str(peers.FOLDER))
import torch

EXPERTS, PER_TOKEN, HIDDEN, INNER = 64, 8, 2048, 768
BATCHES, REPEATS = (1, 2, 4, 16, 64), 11


def torch_loop(weights, x):
    """The usual eager form: one pair of matmuls for each expert that has tokens."""
    x = torch.from_numpy(x)
    gates, chosen = (x @ weights["gate.weight"].T).softmax(-1).topk(PER_TOKEN)
    gates, out = gates / gates.sum(-1, keepdim=True), torch.zeros_like(x)
    up, down = weights["experts.gate_up_proj"], weights["experts.down_proj"]
    for expert in chosen.unique().tolist():
        tokens, choice = torch.where(chosen == expert)
        gate, value = torch.nn.functional.linear(x[tokens].to(up.dtype), up[expert]).chunk(2, -1)
        result = torch.nn.functional.linear(torch.nn.functional.silu(gate) * value, down[expert])
        out.index_add_(0, tokens, result * gates[tokens, choice, None])
    return out.numpy()


def torch_matmuls(weights, x, rows):
    parts = torch.from_numpy(x).to(weights.dtype).split(rows)
    return torch.cat(
        [torch.nn.functional.linear(part, weights[expert]) for expert, part in enumerate(parts) if len(part)]
    )


def race(title, calls, draw, limits):
    """draw(tokens) gives a call's arguments, and the bytes of bf16 weights that it must read."""
    print(
        f"\n{title}\n{'tokens':>6}",
        *(f"{name:>10}" for name in calls),
        " bf16 over the faster torch; share of the limit",
    )
    for tokens in BATCHES:
        seconds, least_seconds = {name: [] for name in calls}, []
        for _ in range(REPEATS):
            (arguments, size), results = draw(tokens), {}
            least_seconds.append(size / limits.memory())  # in every round, since a shared host's varies
            for name, call in calls.items():
                time.sleep(0.03)  # until the last contender's threads stop spinning
                call(*draw(tokens)[0])  # wakes this one's, on other experts
                start = time.perf_counter()
                results[name] = call(*arguments)
                seconds[name].append(time.perf_counter() - start)
            error = np.abs(results["bf16"] - np.asarray(results["torch f32"])).max()
            assert error < 0.03 * np.abs(results["bf16"]).max()
        median = {name: np.median(times) for name, times in seconds.items()}
        speedup = min(median["torch f32"], median["torch bf16"]) / median["bf16"]
        share = np.median(np.divide(least_seconds, seconds["bf16"]))
        print(
            f"{tokens:6}",
            *(f"{1e3 * took:10.2f}" for took in median.values()),
            f" {speedup:.2f}x; {share:.0%}",
        )


def main():
    rng, limits = np.random.default_rng(0), Limits(available_threads())
    print(f"Measured milliseconds. Memory reads at {limits.memory() / 1e9:.1f} GB/s.")

    def drawn(*shape):
        return torch.randn(shape) * shape[-1] ** -0.5

    router, up = drawn(EXPERTS, HIDDEN), drawn(EXPERTS, 2 * INNER, HIDDEN)
    wide = {"experts.gate_up_proj": up, "experts.down_proj": drawn(EXPERTS, HIDDEN, INNER)}
    narrow = {name: matrix.bfloat16() for name, matrix in wide.items()}

    def routed(tokens):
        x = rng.standard_normal((tokens, HIDDEN), np.float32)
        chosen = ts.route(np.einsum("th,eh->te", x, router.numpy()), PER_TOKEN).experts
        return x, np.bincount(chosen.ravel(), minlength=EXPERTS)

    def for_matmul(tokens):
        rows = routed(tokens)[1]
        x = rng.standard_normal((rows.sum(), HIDDEN), np.float32)
        return (x, rows.tolist()), np.count_nonzero(rows) * 4 * HIDDEN * INNER

    def for_block(tokens):
        x, rows = routed(tokens)
        return (x,), np.count_nonzero(rows) * 6 * HIDDEN * INNER

    narrow_up = narrow["experts.gate_up_proj"]
    calls = {"torch f32": partial(torch_matmuls, up), "torch bf16": partial(torch_matmuls, narrow_up)}
    calls["bf16"] = lambda x, rows: ts.matmul(x, narrow_up, expert_rows=rows)
    race("The grouped matmul of the up projection", calls, for_matmul, limits)

    wide["gate.weight"] = narrow["gate.weight"] = router
    calls = {"torch f32": partial(torch_loop, wide), "torch bf16": partial(torch_loop, narrow)}
    for dtype in ("bf16", "w8a8", "w4a8"):
        layer = ts.ExpertsLayer(experts=EXPERTS, per_token=PER_TOKEN, hidden=HIDDEN, inner=INNER, dtype=dtype)
        calls[dtype] = ts.ExpertsRunner(layer, narrow)
    race("The whole block", calls, for_block, limits)


if __name__ == "__main__":
    main()
