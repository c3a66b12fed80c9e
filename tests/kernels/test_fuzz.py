"""Whatever is passed, a kernel call gives an answer or a ValueError. CI also runs this under ASan."""

import contextlib
import warnings

import ml_dtypes
import numpy as np
import pytest

import tilescope as ts
from attention_cases import make_case

ROUNDS = 250
DTYPES = [
    bool,
    np.int8,
    np.uint8,
    np.int32,
    np.uint64,
    np.float16,
    ml_dtypes.bfloat16,
    ">f4",
    ">i4",
    complex,
    object,
]
NUMBERS = [
    0,
    -1,
    1,
    3,
    2**31 - 1,
    2**31,
    -(2**31),
    2**63 - 1,
    10**30,
    0.5,
    1e-45,
    1e300,
    np.nan,
    np.inf,
    -np.inf,
]
STRANGERS = [None, "x", b"x", True, (), [], [[]], {}, [1, [2]], object(), np.zeros(()), np.zeros((0, 0))]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def misaligned(array):
    raw = np.zeros(array.nbytes + 1, np.uint8)[1:]
    copy = raw.view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def with_one_changed(rng, array):
    changed = array.copy()
    changed.flat[rng.integers(array.size)] = pick(rng, NUMBERS)
    return changed


def spoil(rng, given):
    if not isinstance(given, np.ndarray) or rng.random() < 0.15:
        return pick(rng, NUMBERS + STRANGERS)
    axis = int(rng.integers(given.ndim))
    changes = [
        lambda: given.astype(pick(rng, DTYPES)),
        lambda: np.flip(given, axis),
        lambda: np.asfortranarray(given),
        lambda: given.repeat(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)],
        lambda: np.broadcast_to(given.take([0], axis), given.shape),  # read-only, with a stride of 0
        lambda: given.take(range(rng.integers(given.shape[axis])), axis),
        lambda: given.repeat(2, axis),
        lambda: given.take(0, axis),
        lambda: given[None],
        lambda: misaligned(given),
        lambda: with_one_changed(rng, given),
        lambda: with_one_changed(rng, given),
    ]
    with contextlib.suppress(OverflowError, ValueError, TypeError):
        return pick(rng, changes)()
    return given


def fuzz(function, make_arguments):
    rng, answers = np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        arguments = make_arguments(rng)
        with warnings.catch_warnings(action="ignore"):
            for name in rng.choice(list(arguments), rng.integers(1, 3), replace=False):
                arguments[name] = spoil(rng, arguments[name])
            with contextlib.suppress(ValueError):
                function(**arguments)
                answers += 1
    assert 0.03 * ROUNDS < answers < ROUNDS  # both C and the guards were reached


def some_of(rng, **options):
    return {name: option for name, option in options.items() if rng.random() < 0.25}


def random_cache(rng):
    shape = {"head_dim": int(rng.integers(2, 40)), "latent_dim": pick(rng, [None, 1, 2])}
    dtype = pick(rng, ["f32", "f16", "bf16", "fp8", "int8", "int4"])
    return make_case([9, 14], [1, 6], dtype=dtype, layout=pick(rng, ["nd", "nz"]), **shape)


def test_attention():
    def arguments(rng):
        case = random_cache(rng)
        schedule = ts.Schedule(
            tile_q=pick(rng, [1, 64]), tile_kv=pick(rng, [1, 5, 65536]), split_kv=pick(rng, [0, 3])
        )
        usual = {
            "q": case.q, "cache": case.cache, "block_table": case.table,
            "kv_lens": np.array(case.kv_lens), "q_lens": np.array(case.q_lens), "scale": 0.3,
        }  # fmt: skip
        return usual | some_of(
            rng, window=4, chunk=4, softcap=2.0, schedule=schedule, threads=3, mask=rng.random((7, 14)) < 0.5,
            bias=rng.random((7, 6, 14)), indices=np.tile([0, 3, -1], (7, 1)), active=np.array([True, False]),
            sinks=np.ones(6), alibi_slopes=np.ones(6), logn=np.ones(7), q_scale=np.ones((7, 6)),
            clamp=np.array([-1.0, 1.0]), alibi="left", return_lse=True, causal=True,
        ) | pick(rng, [{}, {}, {"shared_prefix": np.array([5, 5])}])  # fmt: skip

    fuzz(ts.paged_attention, arguments)


def test_cache():
    def use(slots, k, source, target):
        cache.read(slots)
        cache.write(slots, k, None if cache.spec.latent_dim else k)
        cache.copy_pages(source, target)

    def arguments(rng):
        nonlocal cache
        cache = random_cache(rng).cache
        k = rng.normal(size=(3, 2, cache.spec.head_dim))
        return {
            "slots": np.array([3, -1, 20]),
            "k": k,
            "source": np.array([0, 1]),
            "target": np.array([2, 3]),
        }

    cache = None
    fuzz(use, arguments)


def test_constructor():
    def use(**arguments):
        cache = ts.KVCache(**arguments)
        ts.paged_attention(np.ones((1, cache.spec.kv_heads, cache.spec.head_dim)), cache, [[0]], [1], scale=1)

    def arguments(rng):
        usual = {"pages": 2, "page_size": 3, "kv_heads": 2, "head_dim": 6, "dtype": "int8", "layout": "nz"}
        return usual | some_of(rng, v_dim=3, latent_dim=3, offset=True, k_scale=np.ones((2, 6)))

    fuzz(use, arguments)


def test_wrapped_pages():
    def use(**arguments):
        cache = ts.KVCache.from_arrays(**arguments)
        spec, slots = cache.spec, np.arange(cache.pages * cache.page_size)
        for group in (1, 16):
            q = np.ones((1, group * spec.kv_heads, spec.head_dim))
            ts.paged_attention(q, cache, [range(cache.pages)], [len(slots)], scale=1)
        cache.to_layout("nz").read(slots)
        cache.write(slots, *cache.read(slots))

    def arguments(rng):
        k, v = np.ones((2, 3, 4, 2, pick(rng, [3, 16, 35])), pick(rng, [np.float32, np.float16, np.int8]))
        return {"k": k, "v": v} | some_of(rng, order=pick(rng, ["HND", "vllm"]))

    fuzz(use, arguments)


@pytest.mark.parametrize("packed", [False, True])
def test_matmul(packed):
    def use(w, bits=8, group=None, scale=None, **arguments):
        ts.matmul(w=ts.quantize(w, bits, group, scale=scale) if packed else w, **arguments)

    def arguments(rng):
        m, n, k = rng.integers(1, 40, 3)
        x = pick(rng, [rng.normal(size=(m, k)).astype(np.float32), rng.integers(-128, 128, (m, k), np.int8)])
        schedule = ts.Schedule(
            tile_m=pick(rng, [1, 64]), tile_n=5, tile_k=pick(rng, [1, 9]), split_k=pick(rng, [0, 7])
        )
        usual = {"x": x if packed else x.astype(np.float32), "w": rng.normal(size=(n, k)).astype(np.float16)}
        usual |= some_of(
            rng, schedule=schedule, threads=3, bias=np.ones(n), accumulate=np.ones((m, n), np.float32)
        )
        quantised = some_of(rng, bits=4, group=3, scale=np.ones(n), activations="int8", x_scale=np.ones(m))
        return usual | (quantised if packed else {})

    fuzz(use, arguments)


def test_merge():
    fuzz(ts.merge_states, lambda rng: {"outs": rng.normal(size=(3, 2, 4)), "lses": rng.normal(size=(3, 2))})


def row_arguments(rng, quantizer=True):
    """x, and the options that every row operation has. A Quantizer's settings start with "q_"."""
    rows, width = int(rng.integers(1, 6)), 2 * int(rng.integers(1, 30))
    x = rng.normal(size=(rows, 2, width)).astype(pick(rng, [np.float32, np.float16, ml_dtypes.bfloat16]))
    schedule = ts.Schedule(tile_m=pick(rng, [1, 64]), tile_n=pick(rng, [1, 6, 4096]))
    usual = {"x": x} | some_of(rng, schedule=schedule, threads=3)
    if quantizer and rng.random() < 0.4:
        settings = [
            {"q_scale": np.ones((rows, 2, 1))},
            {"q_group": 2},
            {"q_per": "channel"},
            {"q_symmetric": False},
        ]
        return (
            usual
            | {"q_bits": pick(rng, [4, 8])}
            | pick(rng, settings)
            | some_of(rng, q_smoothing=np.ones(width))
        )
    return usual | pick(rng, [{"dtype": "bf16"}, {"out": np.empty(x.shape, np.float32)}, {"out": x}])


def quantising(operation):
    def use(**arguments):
        settings = {name[2:]: arguments.pop(name) for name in list(arguments) if name.startswith("q_")}
        operation(**arguments, **{"quantize": ts.Quantizer(**settings)} if settings else {})

    return use


@pytest.mark.parametrize(
    "name", ["rms_norm", "layer_norm", "softmax", "activation", "swiglu", "cast", "rope"]
)
def test_row_operations(name):
    def arguments(rng):
        usual = row_arguments(rng)
        shape = usual["x"].shape
        if name.endswith("norm"):
            gains = {"gamma": np.ones(shape[-1]), "beta": np.ones(shape[-1], np.float16)}
            return usual | some_of(rng, **gains, eps=1e-6, residual=np.ones(shape), add=np.ones(shape))
        if name == "rope":
            angles = np.ones((2, shape[0], shape[-1] // pick(rng, [1, 2])), np.float32)
            return usual | {"cos": angles[0], "sin": angles[1]} | some_of(rng, pairing="interleaved")
        return usual | (some_of(rng, function="gelu", up=np.ones(shape)) if name == "activation" else {})

    fuzz(quantising(getattr(ts, name)), arguments)


def test_dequantize():
    def arguments(rng):
        usual = row_arguments(rng, quantizer=False)
        codes = usual.pop("x").astype(np.int8)
        grouped = {"group": 2, "scale": np.ones((*codes.shape[:-1], codes.shape[-1] // 2))}
        usual |= {"codes": codes} | pick(rng, [grouped, {"scale": np.ones((*codes.shape[:-1], 1))}])
        return usual | some_of(rng, zero_point=usual["scale"], channel_scale=np.ones(codes.shape[-1]))

    fuzz(ts.dequantize, arguments)


@pytest.mark.parametrize("packed", [False, True])
def test_grouped_matmul(packed):
    def use(w, **arguments):
        ts.matmul(w=ts.quantize(w, 4) if packed else w, **arguments)

    def arguments(rng):
        rows, (n, k) = rng.integers(0, 20, 3), rng.integers(1, 40, 2)
        x, w = rng.normal(size=(rows.sum(), k)), rng.normal(size=(3, n, k)).astype(ml_dtypes.bfloat16)
        schedule = ts.Schedule(tile_m=pick(rng, [1, 64]), tile_n=5, split_k=pick(rng, [0, 7]))
        options = some_of(rng, schedule=schedule, threads=3, bias=np.ones((3, n)))
        options |= some_of(rng, activations="int8-asymmetric") if packed else {}
        return {"x": x, "w": w, "expert_rows": rows} | options

    fuzz(use, arguments)


def test_routing():
    def use(logits, per_token, experts, results, owned=None, limit=None, **settings):
        chosen, gates = ts.route(logits, per_token, **settings)
        ts.combine(results, ts.expert_lists(chosen, experts, owned, limit).places, gates)

    def arguments(rng):
        usual = {"logits": rng.normal(size=(5, 8)), "per_token": 2, "experts": 8, "results": np.ones((10, 3))}
        options = some_of(rng, owned=np.array([1, 4]), limit=2, bias=np.ones(8), gate_scale=2.5)
        return usual | options | pick(rng, [{}, {"groups": 4, "top_groups": 2, "group_best": 2}])

    fuzz(use, arguments)


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"])
def test_collectives(name):
    def use(shards, shares=None, **settings):
        getattr(ts.Links(**settings), name)(shards, *[] if shares is None else [shares])

    def arguments(rng):
        usual = {"shards": rng.normal(size=(3, 6, 5)), "devices": 3, "dtype": pick(rng, ["int8", "bf16"])}
        shares = {"reduce_scatter": np.array([1, 0, 5]), "all_to_all": np.full((3, 3), 2)}
        return usual | some_of(rng, algorithm="direct") | ({"shares": shares[name]} if name in shares else {})

    fuzz(use, arguments)
