"""ONNX Runtime's exact int8 matmul, and its 4-bit one with int8 activations."""

import os
from functools import cache

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from kernel_race.cases import copies

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def _exact(x, codes):
    """Both sides are unsigned: the unsigned-by-signed path saturates on AVX2."""
    constants = {"w": np.ascontiguousarray(codes.T).view(np.uint8) ^ 128, "zero": np.array(128, np.uint8)}
    node = helper.make_node("MatMulInteger", ["x", "w", "zero", "zero"], ["y"])
    return x.view(np.uint8) ^ 128, node, constants, TensorProto.INT32


def _four_bits(case, x, codes, scales):
    nibbles = np.pad(codes + 8, [(0, 0), (0, -case.k % 32)], constant_values=8).view(np.uint8)
    constants = {"w": (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(case.n, -1, 16), "scales": scales}
    sizes = {"K": case.k, "N": case.n, "bits": 4, "block_size": 32, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", **sizes)
    return x, node, constants, TensorProto.FLOAT


@cache
def _shared_pool(threads):
    """With a pool for each session, the idle ones would spin on the busy one's cores."""
    onnxruntime.capi._pybind_state.set_global_thread_pool_sizes(threads, 1)
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    return options


def matmul(case, threads):
    x, codes, scales = case.data()
    x, node, constants, result = _exact(x, codes) if scales is None else _four_bits(case, x, codes, scales)
    graph = helper.make_graph(
        [node],
        "matmul",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_tensor_value_info("y", result, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    options = _shared_pool(threads)
    sessions = [onnxruntime.InferenceSession(model, options) for _ in range(copies(case))]
    yield "onnxruntime", lambda copy: sessions[copy].run(None, {"x": x})[0]
