"""Small experiments for tests: a strategy that draws them, and a way to judge a run of one."""

from hypothesis import strategies as st

from tilescope.check.diff import judge
from tilescope.run.prepared import prepare
from tilescope.spec.experiment import Experiment


def make(**fields):
    return Experiment().change(**fields)


def kernel_verdict(experiment):
    prepared = prepare(experiment)
    output, lse = prepared.case.call.run(experiment.schedule)
    return judge(output, prepared.expected(), lse)


@st.composite
def caches(draw):
    dtype = draw(st.sampled_from(["f32", "f16", "bf16", "fp8", "int8", "int4"]))
    fields = {
        "dtype": dtype,
        "layout": draw(st.sampled_from(["nd", "nz"])),
        "page_size": draw(st.sampled_from([1, 3, 4, 16, 50])),
        "kv_heads": draw(st.integers(1, 3)),
        "head_dim": draw(st.sampled_from([2, 7, 16, 33, 72])),
    }
    if dtype in ("fp8", "int8", "int4"):
        fields["scaling"] = draw(st.sampled_from(["token", "channel", "key-channel"]))
        fields["offset"] = dtype == "int8" and draw(st.booleans())
    shape = draw(st.sampled_from(["plain", "narrow v", "mla", "rope apart"]))
    if shape == "narrow v":
        fields["v_dim"] = draw(st.sampled_from([1, 9, 40]))
    elif shape != "plain":
        fields["latent_dim"] = draw(st.integers(1, fields["head_dim"] - 1))
    if shape == "rope apart":
        fields["rope_dtype"] = draw(st.sampled_from(["f32", "f16", "bf16"]))
    return fields


@st.composite
def masks(draw, kv_heads):
    """A mask with lengths that suit it."""
    batch = draw(st.integers(1, 3))
    q_lens = draw(st.lists(st.sampled_from([1, 1, 0, 2, 5, 9]), min_size=batch, max_size=batch))
    cached = draw(st.lists(st.sampled_from([37, 0, 1, 15, 16, 17, 70]), min_size=batch, max_size=batch))
    size = draw(st.sampled_from([4, 1, 9, 16, 33]))
    kind = draw(
        st.sampled_from(
            [
                "causal",
                "full",
                "window",
                "ring",
                "chunk",
                "top_k",
                "tree",
                "sparse",
                "prefix",
                "contiguous",
                "keep",
            ]
        )
    )
    if kind == "tree":
        q_lens = [4] * batch
    if kind == "sparse":
        q_lens = [q_len + 12 for q_len in q_lens]
    fields = {
        "causal": {},
        "full": {"causal": False},
        "window": {"window": size},
        "ring": {"window": size, "cache": "ring"},
        "chunk": {"chunk": size},
        "top_k": {"top_k": size},
        "tree": {"tree": [-1, 0, 0, 2]},
        "sparse": {
            "causal": False,
            "sparse": "image_tokens=6,q_images=2,kv_images=2,block=2,before=2,after=4",
        },
        "prefix": {"shared_prefix": [min(size, keys) for keys in cached]},
        "contiguous": {"cache": "contiguous"},
        "keep": {"head_keep": [9 + size * head for head in range(kv_heads)]},
    }[kind]
    if kind != "sparse":
        fields["bias"] = draw(st.booleans())
    fields["inactive"] = draw(st.sampled_from([[], [], [], [batch - 1]]))
    return fields | {"q_len": q_lens, "kv_len": [q + keys for q, keys in zip(q_lens, cached, strict=True)]}


_OPTIONS = {
    "softcap": st.sampled_from([1.0, 50.0]),
    "clamp": st.just((-1.0, 2.0)),
    "alibi": st.sampled_from(["linear", "sqrt", "left"]),
    "sinks": st.just(True),
    "logn": st.just(8),
    "q_dtype": st.just("int8"),
    "scale": st.just(0.3),
    "tile_q": st.sampled_from([1, 3, 8, 17]),
    "tile_kv": st.sampled_from([3, 1, 8, 16, 33]),
    "split_kv": st.sampled_from([0, 5, 16, 40]),
    "task_heads": st.integers(1, 3),
    "order": st.sampled_from(["heads", "queries", "splits", "longest"]),
}
_DATA = {"data": st.sampled_from(["gaussian", "outliers", "large"]), "seed": st.integers(0, 9)}


@st.composite
def attention_experiments(draw):
    fields = draw(caches())
    fields["heads"] = fields["kv_heads"] * draw(st.sampled_from([1, 2, 5]))
    fields |= draw(masks(fields["kv_heads"]))
    return make(**fields, **draw(st.fixed_dictionaries(_DATA, optional=_OPTIONS)))


@st.composite
def matmul_experiments(draw):
    dtype = draw(st.sampled_from(["f32", "f16", "bf16", "w8a8", "w8a16", "w4a16", "w4a8"]))
    size, tile = st.sampled_from([33, 1, 2, 7, 16, 100]), st.sampled_from([5, 1, 16, 64])
    optional = dict.fromkeys(["symmetric", "transpose_x", "transpose_w", "bias", "accumulate"], st.booleans())
    optional |= dict.fromkeys(["tile_m", "tile_n", "tile_k", "split_k"], tile) | {"batch": st.integers(1, 3)}
    if dtype.startswith("w"):
        optional["group"] = st.sampled_from([3, 32, 512])
    if dtype.endswith("a8"):
        optional["static"] = st.booleans()
    fields = draw(st.fixed_dictionaries({"m": size, "n": size, "k": size, **_DATA}, optional=optional))
    return make(op="matmul", dtype=dtype, **fields)
