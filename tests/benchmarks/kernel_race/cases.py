"""What is raced: the named shapes with their targets, random shapes, and the seeded data of each."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilescope.check import reference
from tilescope.sim import get_machine

# Several times the shared cache, so that each call's data comes from DRAM.
ROTATED_BYTES = int(max(160, 3 * get_machine("cpu", measure=False).l2_mib)) << 20
STORED_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "fp8": 1, "int8": 1, "int4": 0.5}


@dataclass(frozen=True)
class Attention:
    kv_lens: tuple
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    dtype: str = "f16"
    latent: int | None = None
    q_len: int = 1
    page_size: int = 16
    layout: str = "nd"
    hot: bool = False  # the data stays in cache

    def __str__(self):
        lens = self.kv_lens
        lengths = (
            f"{len(lens)} x {lens[0]}" if len(set(lens)) == 1 else f"{len(lens)} x {min(lens)}..{max(lens)}"
        )
        kind = "decode" if self.q_len == 1 else "prefill"
        shape = f"{self.heads}/{self.kv_heads} d{self.width}"
        return f"{kind} {lengths} {shape} {self.dtype} page {self.page_size} {self.layout}"

    @property
    def scale(self):
        return (192 if self.latent else self.width) ** -0.5

    @property
    def memory_bytes(self):
        return (
            sum(self.kv_lens)
            * self.kv_heads
            * self.width
            * (1 if self.latent else 2)
            * STORED_BYTES[self.dtype]
        )

    @property
    def operations(self):
        pairs = sum(self.q_len * (length - (self.q_len - 1) / 2) for length in self.kv_lens)
        return "f32", 2 * pairs * self.heads * (self.width + (self.latent or self.width))

    @property
    def tolerance(self):
        """Loose enough for a peer that rounds q and its output to the cache's format."""
        return {"fp8": 0.15, "int8": 0.05, "int4": 0.4}.get(self.dtype, 0.03)

    def data(self):
        """q [tokens, heads, width], and for each sequence k and v [length, kv_heads, width]."""
        rng = np.random.default_rng(0)
        stored = ml_dtypes.bfloat16 if self.dtype == "bf16" else np.float16

        def tensor(*shape):
            return rng.standard_normal(shape, np.float32).astype(stored).astype(np.float32)

        q = tensor(len(self.kv_lens) * self.q_len, self.heads, self.width)
        # Sequences are shifted views of one draw, which is quick to make.
        k, v = (tensor(max(self.kv_lens) + len(self.kv_lens), self.kv_heads, self.width) for _ in "kv")
        v = k[..., : self.latent] if self.latent else v
        return q, [(k[i : i + length], v[i : i + length]) for i, length in enumerate(self.kv_lens)]

    def table(self, page_size):
        """Shuffled pages, padded with -1."""
        counts = -(-np.array(self.kv_lens) // page_size)
        table = np.full((len(counts), counts.max()), -1, np.int32)
        table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(1).permutation(counts.sum())
        return table

    def sampled_rows(self):
        return np.unique(np.linspace(0, self.q_len - 1, 8).astype(int))

    def expected(self):
        q, sequences = self.data()
        queries = q.reshape(len(sequences), self.q_len, *q.shape[1:])
        options = {"scale": self.scale, "tokens": self.sampled_rows()}
        return np.array(
            [
                reference.attention(rows, *kv, **options)[0]
                for rows, kv in zip(queries, sequences, strict=True)
            ]
        )

    def sample(self, out):
        return out.reshape(len(self.kv_lens), self.q_len, self.heads, -1)[:, self.sampled_rows()]


@dataclass(frozen=True)
class Matmul:
    m: int
    n: int
    k: int
    bits: int = 8  # 8 is exact int8; 4 has groups of 32 and float input that is quantised to int8
    hot = False

    def __str__(self):
        return f"W{self.bits}A8 M {self.m} N {self.n} K {self.k}"

    @property
    def memory_bytes(self):
        return self.n * self.k * (1 if self.bits == 8 else 0.5 + 4 / 32)

    @property
    def operations(self):
        return f"int{self.bits}", 2 * self.m * self.n * self.k

    @property
    def tolerance(self):
        return 0 if self.bits == 8 else 0.03

    def data(self):
        """x, codes [n, k] and scales [n, groups] or None."""
        rng, top = np.random.default_rng(0), 2 ** (self.bits - 1)
        codes = rng.integers(-top, top, (self.n, self.k), np.int8)
        if self.bits == 8:
            return rng.integers(-128, 128, (self.m, self.k), np.int8), codes, None
        scales = rng.uniform(0.5, 1, (self.n, -(-self.k // 32))).astype(np.float32)
        return rng.standard_normal((self.m, self.k), np.float32), codes, scales

    def expected(self):
        x, codes, scales = self.data()
        weights = self.sample(codes.T).T
        if scales is not None:
            weights = weights * self.sample(scales.T).T.repeat(32, axis=1)[:, : self.k]
        return reference.matmul(x, weights)

    def sample(self, out):
        return out[:, ::-61]


def copies(case):
    return 1 if case.hot else min(64, max(2, int(-(-ROTATED_BYTES // case.memory_bytes))))


def _mla(heads):
    return Attention((4096,) * 4, heads, 1, 576, "bf16", latent=512, page_size=64)


def _gqa(dtype):
    return Attention((4096,) * 8, dtype=dtype)


# (name, case, the contenders whose names contain this are compared with, the target ratio)
NAMED = [
    ("gqa f16", _gqa("f16"), "", 2),
    ("gqa bf16", _gqa("bf16"), "", 2),
    ("gqa int8", _gqa("int8"), "openvino", 3),
    ("gqa fp8", _gqa("fp8"), "tilescope f16", 1),
    ("gqa int4", _gqa("int4"), "tilescope f16", 1),
    ("mla 16", _mla(16), "paged", 2.3),
    ("mla 128", _mla(128), "paged", 1.55),
    ("prefill", Attention((2048,), q_len=2048), "openvino", 1.15),
    *((f"w8 {m}", Matmul(m, 7168, 16384), "", 1.35 if m <= 4 else 1.1) for m in (1, 4, 32, 256)),
    ("w4 1", Matmul(1, 4096, 4096, bits=4), "", 1.15),
    ("w4 32", Matmul(32, 4096, 4096, bits=4), "", 1.5),
    ("smallest", Attention((64,), hot=True), "torch", 1),
    ("smallest 8 heads", Attention((64,), 8, 2, 64, hot=True), "torch", 1),
]


def random_cases(count, seed):
    """No ratio should be below 1, and no decode's below 1.4."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    for _ in range(count):
        kind = pick("decode", "decode", "decode", "prefill", "matmul", "matmul")
        if kind == "matmul":
            m, (n, k) = pick(1, 2, 3, 5, 7, 13, 33, 101, 255), rng.integers(500, 4000, 2) * 2 + 1
            yield kind, Matmul(m, int(n), int(k), pick(8, 8, 4)), "", 1
            continue
        group, kv_heads = pick(1, 3, 4, 7, 16), pick(1, 2, 4, 8)
        if kind == "prefill":
            lengths = (int(rng.integers(300, 1500)),)
        else:
            ragged = rng.integers(100, 5000, rng.integers(2, 17))
            lengths = pick(rng.integers(8000, 40000, 1), ragged).tolist()
        width = pick(64, 72, 80, 96, 100, 128, 192, 256)
        case = Attention(
            tuple(lengths), group * kv_heads, kv_heads, width, pick("f16", "bf16"),
            q_len=lengths[0] if kind == "prefill" else 1, page_size=pick(1, 2, 4, 16, 24, 64, 256),
            layout=pick("nd", "nd", "nz"),
        )  # fmt: skip
        yield kind, case, "", 1.4 if kind == "decode" else 1
