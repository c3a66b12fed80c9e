"""The onnx package's own node cases, through the public API with tiles of 1 to 4.

The adapters pass other causal alignments and two-sided windows as explicit masks, and handle zero points.
"""

import importlib
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import tilescope as ts

FORMATS = {np.dtype(np.float32): "f32", np.dtype(np.float16): "f16", np.dtype(ml_dtypes.bfloat16): "bf16"}
SKIPPED_OUTPUTS = {"qk_matmul_output"}  # the whole score matrix, which a tiled kernel never holds


def attention(
    tile, Q, K, V, attn_mask=None, past_key=None, past_value=None, nonpad_kv_seqlen=None, **options
):
    packed = Q.ndim == 3
    if packed:
        q = Q.reshape(*Q.shape[:2], options["q_num_heads"], -1)
        k, v = (x.reshape(*x.shape[:2], options["kv_num_heads"], -1) for x in (K, V))
    else:
        q, k, v = (x.swapaxes(1, 2) for x in (Q, K, V))
    (batch, q_len, heads, _), new_keys = q.shape, k.shape[1]
    past = 0 if past_key is None else past_key.shape[2]
    keys, pages = past + new_keys, -(-(past + new_keys) // tile)

    cache = ts.KVCache(batch * pages, tile, *k.shape[2:], FORMATS[k.dtype], v_dim=v.shape[3])
    cache.fill_nan()
    table = np.random.default_rng(tile).permutation(batch * pages).reshape(batch, pages)
    slots = [cache.slots(row, np.arange(keys)) for row in table]
    for sequence, own in enumerate(slots):
        if past:
            cache.write(own[:past], past_key[sequence].swapaxes(0, 1), past_value[sequence].swapaxes(0, 1))
        cache.write(own[past:], k[sequence], v[sequence])

    kv_lens = np.full(batch, keys) if nonpad_kv_seqlen is None else nonpad_kv_seqlen
    first_query = np.full(batch, past) if nonpad_kv_seqlen is None else kv_lens - q_len
    out = ts.paged_attention(
        q.reshape(batch * q_len, heads, -1), cache, table, kv_lens, [q_len] * batch,
        scale=options.get("scale"), softcap=options.get("softcap") or None,
        schedule=ts.Schedule(tile_q=tile, tile_kv=5 - tile, split_kv=tile % 2 * 4),
        **masking(attn_mask, (batch, heads, q_len, keys), first_query, kv_lens, options),
    ).reshape(batch, q_len, heads, -1)  # fmt: skip
    present = [np.stack(part).swapaxes(1, 2) for part in zip(*map(cache.read, slots), strict=True)]
    return out.reshape(batch, q_len, -1) if packed else out.swapaxes(1, 2), *present


def masking(attn_mask, shape, first_query, kv_lens, options):
    batch, heads, q_len, keys = shape
    left, right = options.get("left_window_size", -1), options.get("right_window_size", -1)
    causal = bool(options.get("is_causal"))
    arguments, seen = {"causal": False}, np.ones(shape, bool)
    if causal and (first_query == kv_lens - q_len).all() and first_query.min() >= 0:  # our own alignment
        arguments = {"causal": True, "window": left + 1 if left >= 0 else None}
    else:
        ahead = np.arange(keys) - (first_query[:, None] + np.arange(q_len))[:, None, :, None]
        seen &= (
            (ahead <= 0 if causal else True)
            & ((left < 0) | (-ahead <= left))
            & ((right < 0) | (ahead <= right))
        )

    def by_token(array):
        return (
            np.broadcast_to(array, shape)
            .swapaxes(1, 2)
            .reshape(batch * q_len, heads, keys)[..., : kv_lens.max()]
        )

    if attn_mask is not None:
        padding = [(0, 0)] * (attn_mask.ndim - 1) + [(0, keys - attn_mask.shape[-1])]
        if attn_mask.dtype == bool:
            seen &= np.pad(attn_mask, padding)
        else:
            arguments["bias"] = by_token(
                np.pad(attn_mask.astype(np.float32), padding, constant_values=-np.inf)
            )
    return arguments | ({} if seen.all() else {"mask": by_token(seen)})


def rotary_embedding(
    tile, x, cos, sin, position_ids=None, interleaved=0, rotary_embedding_dim=0, num_heads=0
):
    by_head = x.reshape(*x.shape[:2], num_heads, -1) if x.ndim == 3 else x.swapaxes(1, 2)
    if position_ids is not None:
        cos, sin = cos[position_ids], sin[position_ids]
    pairing, schedule = "interleaved" if interleaved else "half", ts.Schedule(tile_m=tile, tile_n=5 - tile)
    y = ts.rope(by_head, cos, sin, pairing, rotary_embedding_dim or None, schedule=schedule)
    return [y.reshape(x.shape) if x.ndim == 3 else y.swapaxes(1, 2)]


def rms_normalization(tile, x, scale, axis=-1, epsilon=1e-5):
    rows, gamma = x.reshape(*x.shape[:axis], -1), np.broadcast_to(scale, x.shape[axis:]).ravel()
    return [
        ts.rms_norm(rows, gamma, epsilon, schedule=ts.Schedule(tile_m=tile, tile_n=5 - tile)).reshape(x.shape)
    ]


def matmul_integer(tile, a, b, a_zero_point=0, b_zero_point=0):
    def signed(values, zero_point):
        shift = 128 * (values.dtype == np.uint8)
        return (values.astype(np.int32) - shift).astype(np.int8), np.int32(zero_point) - shift

    (x, x_zero), (w, w_zero) = signed(a, a_zero_point), signed(b, b_zero_point)
    schedule = ts.Schedule(tile_m=tile, tile_n=5 - tile, tile_k=tile)
    sums, x_zero = ts.matmul(x, w, transpose_w=True, schedule=schedule), np.reshape(x_zero, (-1, 1))
    return [sums - x.sum(axis=1, keepdims=True) * w_zero - x_zero * w.sum(axis=0) + len(w) * x_zero * w_zero]


ADAPTERS = {
    "Attention": attention,
    "RotaryEmbedding": rotary_embedding,
    "RMSNormalization": rms_normalization,
    "MatMulInteger": matmul_integer,
}


def collect_cases():
    """Importing an operator's module builds its cases. `collect_testcases` would build every operator's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator in ADAPTERS:
            importlib.import_module(f"{node_cases.__name__}.{operator.lower()}")
    # The "_expanded" twins spell the same case out in other operators.
    return [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]


CASES = collect_cases()


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(ADAPTERS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    given, expected = iter(inputs), iter(outputs)
    arguments = [next(given) if name else None for name in node.input]
    formal = [output.name for output in onnx.defs.get_schema(node.op_type).outputs]
    wanted = {place: next(expected) for place, name in enumerate(node.output) if name}
    for isa in ts.isas():
        for tile in (1, 2, 3, 4):
            with ts.use_isa(isa):
                results = ADAPTERS[node.op_type](tile, *arguments, **attributes)
            for place, array in wanted.items():
                if formal[place] not in SKIPPED_OUTPUTS:
                    assert_matches(results[place].astype(array.dtype), array, case)


def assert_matches(got, wanted, case):
    """With the onnx runner's own tolerances."""
    assert got.shape == wanted.shape
    rtol = 2**-6 if wanted.dtype == ml_dtypes.bfloat16 else case.rtol
    np.testing.assert_allclose(
        got.astype(np.float64), wanted.astype(np.float64), rtol, case.atol, equal_nan=False
    )
