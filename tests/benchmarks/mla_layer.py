"""Races the MLA layer against the same maths in torch on a paged cache.

    uv run python tests/benchmarks/mla_layer.py [PRESET] [--int8] [--rounds N] [--threads N]

torch gets, for each of its matmuls and for attention, the fastest of several forms that is correct.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np

import peers
import tilescope as ts
from tilescope.check.diff import judge
from tilescope.plan.defaults import available_threads
from tilescope.run.layer import steps_of
from tilescope.run.prepared import prepare
from tilescope.run.progress import quiet

if not importlib.util.find_spec("torch"):
    sys.path.append(str(peers.install("torch")))
import torch
from torch.nn import functional

TARGET = 2.0
CALLS = 5  # in each turn of a contestant
SETTLE_SECONDS = 0.05  # lets the last contestant's threads stop spinning
EVICTOR = torch.ones(1 << 25)  # larger than the CPU's caches


def seconds_of(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


class Fastest:
    """On its first call, keeps the quickest of the forms that agree with the first one."""

    def __init__(self, **forms):
        self.forms, self.name = forms, None

    def __call__(self, *arguments):
        if self.name is None:
            wanted, times = next(iter(self.forms.values()))(*arguments).float(), {}
            for name, form in self.forms.items():
                if (form(*arguments).float() - wanted).abs().max() <= 4e-3 * wanted.abs().max():
                    times[name] = min((EVICTOR.sum(), seconds_of(form, *arguments))[1] for _ in range(3))
            self.name = min(times, key=times.get)
            self.forms = {self.name: self.forms[self.name]}
        return self.forms[self.name](*arguments)


def float_product(w):
    """x [..., m, k] by w [..., n, k], to f16."""
    half = torch.tensor(w)
    single = half.float()
    across = single.mT.contiguous()
    return Fastest(
        f32=lambda x: (x.float() @ single.mT).half(),
        f32_transposed=lambda x: (x.float() @ across).half(),
        f32_swapped=lambda x: (single @ x.float().mT).mT.half(),
        f16=lambda x: x.contiguous() @ half.mT,
        f16_swapped=lambda x: (half @ x.contiguous().mT).mT,
    )


def int8_product(w, channel_scale, smoothing=1):
    codes, channel_scale = torch.tensor(w), torch.tensor(channel_scale)
    single, ones = codes.float(), torch.ones(len(codes), dtype=torch.bfloat16)
    sums = Fastest(
        f32=lambda x: x @ single.T,
        f32_swapped=lambda x: (single @ x.T).T,
        int_mm=lambda x: torch._int_mm(x.to(torch.int8), codes.T),
        int8pack=lambda x: torch._weight_int8pack_mm(x, codes, ones.float()),
        int8pack_bf16=lambda x: torch._weight_int8pack_mm(x.bfloat16(), codes, ones),
    )

    def call(x):
        x = x.float().contiguous() * smoothing
        gain = 127 / x.abs().amax(-1, keepdim=True)
        return (sums((x * gain).round_()).float() / gain * channel_scale).half()

    call.inner = sums
    return call


class TorchLayer:
    def __init__(self, layer, case):
        self.layer, given = layer, case.weights.unpacked
        self.small = {
            name: torch.tensor(case.tensors[name]) for name in ("q_gamma", "kv_gamma", "cos", "sin", "slots")
        }
        self.products = {}
        for name in ("q_down", "q_up", "absorb", "kv_down", "v_up", "o"):
            w, scale = given[f"w_{name}"], given.get(f"w_{name}_scale")
            smoothing = torch.tensor(given["smoothing"]) if name == "q_up" and layer.smoothing else 1
            self.products[name] = float_product(w) if scale is None else int8_product(w, scale, smoothing)
        cache = case.tensors["cache"]
        rows = cache.read(np.arange(cache.pages * cache.page_size))[0]
        self.pages = torch.tensor(rows).half().reshape(cache.pages, cache.page_size, -1)
        self.table = torch.tensor(case.tensors["block_table"]).long()
        self.gathered = torch.empty(self.table.shape[1], *self.pages.shape[1:], dtype=torch.float16)
        self.attention = Fastest(
            upcast_matmul=lambda q: self.each_sequence(q, self.by_matmul),
            sdpa=lambda q: self.each_sequence(q, self.by_sdpa),
            upcast_sdpa=lambda q: self.each_sequence(q.float(), self.by_sdpa),
            batched=lambda q: self.by_matmul(q, self.pages[self.table].flatten(1, 2)[:, : layer.kv_len]),
        )

    def each_sequence(self, q, attend):
        results = []
        for heads, pages in zip(q, self.table, strict=True):
            torch.index_select(self.pages, 0, pages, out=self.gathered)
            results.append(attend(heads, self.gathered.flatten(0, 1)[: self.layer.kv_len]))
        return torch.stack(results)

    def by_matmul(self, q, keys):
        keys = keys.float()
        return (q.float() @ keys.mT).mul_(self.layer.scale).softmax(-1) @ keys[..., : self.layer.kv_lora_rank]

    def by_sdpa(self, q, keys):
        """The heads lie on the query axis, and the whole cache row is V."""
        keys = keys.to(q.dtype)[None, None]
        out = functional.scaled_dot_product_attention(q[None, None], keys, keys, scale=self.layer.scale)
        return out[0, 0, :, : self.layer.kv_lora_rank]

    def norm(self, x, name):
        return functional.rms_norm(x.float(), x.shape[-1:], self.small[name], self.layer.eps).half()

    def rope(self, x):
        cos, sin = self.small["cos"][:, None], self.small["sin"][:, None]
        even, odd = x[..., 0::2].float(), x[..., 1::2].float()
        return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1).half()

    def __call__(self, x):
        layer, products = self.layer, self.products
        nope, latent = layer.nope_dim, layer.kv_lora_rank
        q = products["q_up"](self.norm(products["q_down"](x), "q_gamma")).reshape(len(x), layer.heads, -1)
        absorbed = products["absorb"](q[..., :nope].transpose(0, 1)).transpose(0, 1)
        kv = products["kv_down"](x)
        new = torch.cat([self.norm(kv[:, :latent], "kv_gamma"), self.rope(kv[:, None, latent:])[:, 0]], -1)
        self.pages.flatten(0, 1)[self.small["slots"]] = new
        out = self.attention(torch.cat([absorbed, self.rope(q[..., nope:])], -1)).half()
        return products["o"](products["v_up"](out.transpose(0, 1)).transpose(0, 1).flatten(1))

    def choices(self):
        parts = self.products | {"attention": self.attention}
        return ", ".join(f"{name} {getattr(part, 'inner', part).name}" for name, part in parts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="mla-low-latency")
    parser.add_argument("--int8", action="store_true", help="the int8 query path, with smoothing")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--threads", type=int, default=available_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)

    experiment = ts.make_experiment(options.preset, int8_query=options.int8, smoothing=options.int8)
    layer, case = experiment.problem, prepare(experiment).case
    x, *where = (case.tensors[name] for name in ("x", "cache", "block_table", "kv_lens"))
    tables = {name: case.tensors[name] for name in ("cos", "sin")}  # both sides are given them
    published = {name: step.schedule for name, step in steps_of(experiment).items()}
    runners = {
        "the original's tiles": ts.MlaRunner(layer, case.weights.named, schedules=published),
        "default tiles": ts.MlaRunner(layer.replace(original_tiles=False), case.weights.named),
    }
    theirs, half = TorchLayer(layer, case), torch.tensor(x).half()
    contestants = {"torch": lambda: theirs(half)}
    for name, runner in runners.items():
        contestants[name] = lambda runner=runner: runner(x, *where, **tables, threads=options.threads)

    for name, call in contestants.items():
        if not (verdict := judge(np.asarray(call()), case.expect_output(quiet))).ok:
            sys.exit(f"{name}: {verdict.summary}")
    times = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, call in contestants.items():
            time.sleep(SETTLE_SECONDS)
            times[name] += [seconds_of(call) for _ in range(CALLS)]

    print(f"{options.preset} on {ts.isa()}, {options.threads} threads. Measured, in ms; all are correct.")
    print(f"torch chose: {theirs.choices()}\n{'':22} {'best':>8} {'median':>8}   times as fast as torch")
    for name, seconds in times.items():
        ratios = [summary(times["torch"]) / summary(seconds) for summary in (min, median)]
        line = f"{name:22} {min(seconds) * 1e3:8.2f} {median(seconds) * 1e3:8.2f}"
        missed = "" if ratios[0] >= TARGET else f"  MISSED the target of {TARGET:g}"
        print(line if name == "torch" else f"{line}   {ratios[0]:.2f} best, {ratios[1]:.2f} median{missed}")


if __name__ == "__main__":
    main()
