"""What a run on this CPU may take in memory and time, and the share of that which a problem would take.

Seconds here are rough costs on two cores. They only choose a size, and are never shown.
"""

import math

import numpy as np

from tilescope.check.expect import FEWEST_SCORE_ROWS
from tilescope.layers.mla_weights import int8_projections, weight_shapes
from tilescope.plan.tiling import least_limit
from tilescope.run.pages import PageMap
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.formats import FORMATS
from tilescope.spec.layers import Layer
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer

MEMORY_BYTES = 2.7e9
RUN_SECONDS = 10.0  # to make the data, and to run the kernel three times
ROW_VALUES = 1 << 25  # in a row operation or a transfer, on all its devices
SAMPLE_TIME_SHARE = 0.25  # what is only a sample anyway should be quick
_KERNEL_FLOPS = 1e11
_ATTENTION_SHARE = 1 / 3  # of an MLA layer's budgets


def load(problem: Problem | Layer, is_sample: bool = False) -> float:
    """The share of the tighter budget that running it would take. It fits if that is at most 1."""
    if isinstance(problem, RowOp | Transfer):
        copies = problem.devices if isinstance(problem, Transfer) and problem.collective else 1
        return problem.rows * problem.width * copies / ROW_VALUES
    if isinstance(problem, Attention):
        memory, seconds = _attention_cost(problem)
    elif isinstance(problem, Matmul):
        memory, seconds = _matmul_cost(problem)
    elif isinstance(problem, MlaLayer):
        memory, seconds = _mla_cost(problem)
    else:
        memory, seconds = _sharded_cost(problem)
    return max(memory / MEMORY_BYTES, seconds / RUN_SECONDS / (SAMPLE_TIME_SHARE if is_sample else 1))


def stored_width(problem: Attention) -> int:
    """The values that one token has in one KV head."""
    return problem.head_dim + (0 if problem.latent_dim else problem.value_dim)


def _attention_cost(problem: Attention) -> tuple[float, float]:
    """Bytes and seconds, as for each kind of problem below."""
    stored = problem.as_stored()
    q_lens, kv_lens = stored.q_lens.astype(float), stored.kv_lens.astype(float)
    pages, width, longest = PageMap(stored), stored_width(problem), float(problem.kv_lens.max())
    queries = q_lens.sum() * stored.heads * (problem.head_dim + 3 * problem.value_dim)
    has_mask = problem.bias or bool(problem.tree)
    mask_cells = q_lens.sum() * (has_mask * kv_lens.max() + (problem.top_k or 0))

    cache_bytes = pages.pool_pages * stored.page_size * stored.bytes_per_token
    table_bytes = 64.0 * stored.batch * int(pages.logical_pages.max())
    # The reference holds one sequence as given and as stored, one of its heads in float64, and some scores.
    key_bytes = longest * width * (9 * problem.kv_heads + 14 + 8 * problem.has_offset)
    score_bytes = longest * min(problem.group * q_lens.max(), FEWEST_SCORE_ROWS) * 44
    memory = cache_bytes + table_bytes + key_bytes + score_bytes + 4 * queries + 12 * mask_cells

    seen = kv_lens - problem.causal * np.minimum(q_lens, kv_lens) / 2
    seen = np.minimum(seen, least_limit(problem.window, problem.chunk, problem.top_k))
    scores = (q_lens * seen).sum() * stored.heads
    kernel = scores * (2 * (problem.head_dim + problem.value_dim) + 100) / _KERNEL_FLOPS
    elements = float(problem.kv_lens.sum()) * problem.kv_heads * width
    making = 1e-8 * (elements + queries + mask_cells) + 1e-3 * stored.batch
    making += 5e-5 * q_lens.sum() * bool(problem.top_k)
    return float(memory), float(making + 3 * kernel)


def _matmul_cost(problem: Matmul) -> tuple[float, float]:
    weights = problem.matrices * problem.n * problem.k
    inputs, outputs = (problem.batch * problem.m * width for width in (problem.k, problem.n))
    kernel = 2 * outputs * problem.k / _KERNEL_FLOPS
    making = 3e-8 * (weights + inputs) + 1e-8 * outputs + 1e-3 * problem.matrices
    return 18 * weights + 24 * inputs + 16 * outputs, making + 3 * kernel


def _mla_cost(layer: MlaLayer) -> tuple[float, float]:
    """Attention and the projections each have a share of the budgets, so that each is cut by itself."""
    sizes = {name: math.prod(shape) for name, shape in weight_shapes(layer).items()}
    weights, coded = sum(sizes.values()), sum(sizes[f"{name}.weight"] for name in int8_projections(layer))
    widths = 2 * layer.kv_lora_rank + layer.nope_dim + layer.rope_dim + layer.v_head_dim
    activations = layer.tokens * (layer.heads * widths + layer.hidden + layer.q_lora_rank)
    stored = FORMATS[layer.dtype].bits // 8 * (weights - coded + sizes["kv_b_proj.weight"]) + 2 * coded
    kernel = 2 * layer.tokens * weights / _KERNEL_FLOPS + 2e-8 * activations
    memory, seconds = _attention_cost(layer.attention)
    memory = max(memory / _ATTENTION_SHARE, (stored + 64 * activations) / (1 - _ATTENTION_SHARE))
    return memory, max(seconds, 3 * kernel) / _ATTENTION_SHARE


def _sharded_cost(layer: ExpertsLayer | ShardedLayer) -> tuple[float, float]:
    """Of all its devices, with the three float64 references."""
    tokens, hidden, inner = layer.tokens, layer.hidden, layer.inner
    scores = 0.0
    # `used` are the weights that one token meets, and `width` the values that it leaves on all devices.
    if isinstance(layer, ExpertsLayer):
        weights = 3 * hidden * (layer.experts * inner + layer.shared_inner)
        used = 3 * hidden * (layer.per_token * inner + layer.shared_inner)
        width = layer.per_token * (2 * hidden + inner) + layer.shared_inner + 4 * layer.experts
    elif layer.uses("chunks"):
        gatherers, reducers = layer.axes
        weights = used = hidden * inner
        width = hidden + inner * reducers + hidden * gatherers
    else:
        heads = (layer.heads + layer.kv_heads) * layer.head_dim
        scores = layer.heads * tokens**2 * (1 + layer.head_dim / 128)
        if layer.scheme == "ring":
            weights = used = 0
            width = layer.devices * heads
        else:
            weights = used = hidden * (3 * inner + 2 * heads)
            width = 3 * layer.devices * hidden + inner + heads
    seconds = 4e-8 * weights + tokens * (2.5e-10 * used + 1e-7 * width) + 7e-8 * scores
    return 16 * weights + 40 * tokens * width, seconds
