"""OpenVINO's PagedAttention."""

import numpy as np
import openvino as ov
from openvino import op

from kernel_race.cases import copies

PAGE_SIZE = 32  # the only one that it takes
# It keeps a bf16 cache only when it also rounds its arithmetic to bf16, which needs AVX-512.
PRECISIONS = {"f16": ov.Type.f16, "bf16": ov.Type.f32, "int8": ov.Type.u8}


def _compile(case, heads, threads):
    def given(name, kind, shape):
        parameter = op.Parameter(kind, ov.PartialShape(shape))
        parameter.set_friendly_name(name)
        parameter.output(0).set_names({name})
        return parameter

    def empty(dtype, axes=1):
        return np.zeros((0,) * axes, dtype)

    counts = zip("qkv", (heads, case.kv_heads, case.kv_heads), strict=True)
    inputs = [given(name, ov.Type.f32, [-1, count * case.width]) for name, count in counts]
    inputs += [given(f"{name}_cache.0", ov.Type.dynamic, [-1] * 4) for name in ("key", "value")]
    inputs += [given(name, ov.Type.i32, [-1]) for name in ("past", "starts", "pages", "page_starts")]
    f32, i32, zero = np.float32, np.int32, np.int32(0)
    constants = [
        f32(case.scale),
        zero,
        empty(f32),
        i32(max(case.kv_lens)),
        *[empty(i32)] * 3,
        *[empty(f32)] * 2,
    ]
    constants += [zero, zero, empty(f32, 4), zero, *[empty(i32)] * 4, empty(np.uint8), empty(i32)]
    node = op._PagedAttentionExtension(
        [part.output(0) for part in inputs + [op.Constant(np.array(c)) for c in constants]]
    )
    for part in "kv":
        node.get_rt_info()[f"num_{part}_heads"] = case.kv_heads
        node.get_rt_info()[f"{part}_head_size"] = case.width
    settings = {f"{part}_CACHE_PRECISION": PRECISIONS[case.dtype] for part in ("KV", "KEY", "VALUE")}
    settings |= {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    return ov.Core().compile_model(ov.Model([node.output(0)], inputs), "CPU", settings)


def _request(model, caches, q, k, v, past, q_len, table):
    request = model.create_infer_request()
    arrays = {name: rows.reshape(len(rows), -1) for name, rows in zip("qkv", (q, k, v), strict=True)}
    indices = {
        "past": past,
        "starts": np.arange(len(past) + 1) * q_len,
        "pages": table[table >= 0],
        "page_starts": np.cumsum([0, *(table >= 0).sum(axis=1)]),
    }
    for name, array in (arrays | {name: np.int32(array) for name, array in indices.items()}).items():
        request.set_tensor(name, ov.Tensor(np.ascontiguousarray(array)))
    for name, cache in caches.items():
        request.set_tensor(name, cache)
    return request


def attention(case, threads):
    if case.latent or case.hot or case.dtype not in PRECISIONS:
        return
    q, sequences = case.data()
    table, model = case.table(PAGE_SIZE), _compile(case, case.heads, threads)

    def allocate():
        ports = [model.input(f"{name}_cache.0") for name in ("key", "value")]
        shapes = [
            [int(table.max()) + 1, *(size.get_length() for size in port.partial_shape[1:])] for port in ports
        ]
        return {
            port.any_name: ov.Tensor(port.element_type, shape)
            for port, shape in zip(ports, shapes, strict=True)
        }

    filled = allocate()
    for cache in filled.values():
        cache.data[:] = 0
    if case.q_len == 1:
        # It has no separate write, so each page is stored by a prefill of its own.
        writer = _compile(case, case.kv_heads, threads)
        for pages, (k, v) in zip(table, sequences, strict=True):
            for first in range(0, len(k) - 1, PAGE_SIZE):
                rows = slice(first, min(first + PAGE_SIZE, len(k) - 1))
                page = pages[None, first // PAGE_SIZE, None]
                _request(writer, filled, k[rows], k[rows], v[rows], [0], len(k[rows]), page).infer()
    k, v = (np.concatenate([kv[part][-case.q_len :] for kv in sequences]) for part in (0, 1))
    requests = []
    for _ in range(copies(case)):
        caches = allocate()
        for name, cache in caches.items():
            filled[name].copy_to(cache)
        requests.append(
            _request(model, caches, q, k, v, np.array(case.kv_lens) - case.q_len, case.q_len, table)
        )
    yield "openvino paged", lambda copy: requests[copy].infer(share_outputs=True)[0]
