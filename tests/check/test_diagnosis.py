import numpy as np
import pytest

import tilescope as ts
from other_kernels import appending, flash, rotating, sdpa, textbook

SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 32, "dtype": "f32", "window": None, "softcap": None}
MLA = {"kv_heads": 1, "head_dim": 48, "latent_dim": 32, "scale": 24**-0.5 * (1 + 0.1 * np.log(40)) ** 2}
WINDOW, CAP = {"window": 37}, {"softcap": 5.0}

KNOWN = [
    ("causal-top-left", flash("top-left", dtype="bf16"), {}),
    ("causal-top-left", textbook("tril"), WINDOW),
    ("window-too-wide", flash("wide", block_n=128, dtype="bf16"), {"window": 4096, "q_len": 1}),
    ("window-too-wide", textbook("left-size", "f16"), WINDOW),
    ("window-too-narrow", flash("narrow", block_n=48), WINDOW | {"dtype": "fp8"}),
    ("stray-window", flash("stray", block_n=64), {}),
    ("cap-after-mask", flash("cap-late", block_m=8, block_n=48, dtype="f16"), CAP | WINDOW),
    ("cap-after-mask", textbook("cap-last", "bf16"), {"softcap": 50.0}),
    ("unused-slots", flash("poison", block_n=64), {}),
    ("unused-slots", textbook("whole-pages", "f16"), {"page_size": 32}),
    ("consecutive-reads", flash("counts-on"), {"page_size": 4}),
    ("consecutive-reads", textbook("no-table", "bf16"), {}),
    ("consecutive-writes", appending("counts-on"), {}),
    ("padding-slot-wraps", appending("wraps"), {"dtype": "f16"}),
    ("zero-scale", flash("zero-scale", block_n=128), {}),
    ("rotation-not-undone", flash("hadamard", block_n=128, dtype="f16"), {}),
    ("rope-pairing", rotating(True, dtype="bf16"), MLA),
    ("rope-pairing", rotating(False), {"rope": "interleaved"}),
    ("scale-from-cache-width", flash("cache-width", dtype="bf16"), MLA),
    ("scale-without-yarn", flash("no-yarn", dtype="f16"), MLA),
    ("finite-maximum", flash("floor", dtype="bf16"), {}),
    ("finite-maximum", flash("floor-0"), {}),
    ("finite-maximum", textbook("half-min", "f16"), {}),
    ("finite-mask", flash("floor-both", block_n=48), {}),
    ("finite-mask", textbook("minus-1e9"), {"bias": True}),
    ("masked-tile-nan", flash("no-guard", block_n=64, dtype="bf16"), WINDOW),
    ("masked-tile-nan", flash("no-guard", block_n=16, skip=False), WINDOW),
    ("empty-sequence", flash("empty-0/0"), {}),
    ("empty-split", flash("split-0/0", split=96), {}),
    ("empty-split", flash("split-0/0", splits=8, dtype="f16"), {}),
    ("empty-merge", flash("merge-nan", split=128), WINDOW),
    ("empty-lse", flash("lse-inf", with_lse=True), {}),
    ("merge-base-2", flash("base-2", block_n=40, split=120, dtype="bf16"), {}),
    ("merge-base-2", flash("exp2-merge", splits=5), {"q_len": 1}),
    ("merge-base-2", textbook("log2", "f16"), WINDOW),
    ("lse-base-2", flash("lse-2", with_lse=True, dtype="bf16"), {}),
]
UNKNOWN = [
    *((flash(bug, block_n=64), WINDOW) for bug in ("wide-by-3", "all-nan")),
    *(
        (flash(bug, block_n=64, dtype="bf16"), {})
        for bug in ("drops-last", "no-rescale", "heads-modulo", "nan-head")
    ),
    (flash("scale-10%", block_n=128, dtype="f16"), MLA),
    (textbook("sees-next"), {}),
    (textbook("no-max"), {}),
]
CORRECT = [
    *(
        (flash(block_n=48, split=96, dtype=dtype, with_lse=True), WINDOW | CAP)
        for dtype in ("f32", "f16", "bf16")
    ),
    *((flash(splits=3), {"dtype": dtype}) for dtype in ("f16", "bf16", "fp8", "int8")),
    (flash(dtype="bf16"), MLA),
    (flash(), {"causal": False}),
    (flash("int8", block_n=128), {"precision": "int8"}),
    (flash("half-dots", dtype="f16"), {}),
    (textbook(), {"bias": True, "sinks": True}),
    (appending(), {"q_len": 3}),
    (rotating(False, dtype="f16"), {}),
]


def diagnose(kernel, **fields):
    return ts.diagnose(kernel, **SMALL | fields)


@pytest.mark.parametrize(("name", "kernel", "fields"), KNOWN, ids=[name for name, *_ in KNOWN])
def test_a_known_fault_is_named(name, kernel, fields):
    found = diagnose(kernel, **fields)
    assert [finding.name for finding in found.faults] == [name]
    assert found.status == "known" and not found.ok


@pytest.mark.parametrize(("kernel", "fields"), UNKNOWN)
def test_another_fault_is_wrong_and_unknown(kernel, fields):
    found = diagnose(kernel, **fields)
    assert (found.status, found.faults, found.ok) == ("unknown", (), False)
    assert found.where["heads"] and found.error_map.excess.max() > 1


@pytest.mark.parametrize(("kernel", "fields"), CORRECT)
def test_a_right_kernel_raises_no_alarm(kernel, fields):
    assert diagnose(kernel, **fields).status == "correct"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_raises_no_alarm(need_module, dtype):
    torch = need_module("torch")
    found = ts.diagnose(sdpa(torch, getattr(torch, dtype)), head_dim=128, dtype="f32")
    assert found.ok and found.precision == dtype.replace("loat", "")
    assert "window-edge" in [case.name for case in found.cases]


def test_our_own_kernel_is_right_and_keeps_its_bits():
    def ours(q, k_cache, v_cache, block_table, kv_lens, q_lens, window, softcap):
        cache = ts.KVCache.from_arrays(k_cache, v_cache)
        options = {"window": window, "softcap": softcap, "return_lse": True}
        return ts.paged_attention(q, cache, block_table, kv_lens, q_lens, **options)

    found = ts.diagnose(ours, precision="f32")
    assert found.ok and not found.notes


def test_bits_that_follow_the_batch_are_a_note():
    def kernel(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale):
        return flash(splits=8 // len(kv_lens))(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale)

    found = diagnose(kernel)
    assert found.ok and "batch-dependent-bits" in found.notes[-1]


def test_an_unknown_error_is_traced_to_its_page_and_head():
    where = diagnose(flash("wrong-page"), tile_kv=32).where
    assert where["pages, KV tiles"].count("logical page 2 ") >= 3 and "KV tile 1 " in where["pages, KV tiles"]
    assert diagnose(flash("nan-head")).where["heads"] == "1"


def test_a_small_error_is_not_excused_by_a_precision_that_nothing_shows():
    def kernel(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale):
        return flash(block_n=256)(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale * 1.001)

    found = diagnose(kernel)
    assert found.status == "unknown" and "set precision to f16" in found.notes[0]


def test_a_crash_is_named_only_on_the_empty_probe():
    def kernel(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale):
        assert kv_lens.min() > 0
        return flash()(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale)

    assert diagnose(kernel).fault == "empty-sequence"
    with pytest.raises(ZeroDivisionError):
        diagnose(lambda q: 1 / 0)


@pytest.mark.parametrize(
    ("kernel", "fields", "words"),
    [
        (lambda query: query, {}, "needs 'query'"),
        (lambda q: q[:, :1], {}, "out has shape"),
        (lambda q: "no", {}, "what the kernel returned"),
        (lambda q: q, {"precision": "tf19"}, "precision is"),
        (lambda q: q, {"top_k": 4}, "do not cover top_k"),
        (lambda q: q, {"window": 1 << 22}, "the limit is"),
    ],
)
def test_bad_input(kernel, fields, words):
    with pytest.raises(ts.InputError, match=words):
        diagnose(kernel, **fields)
