"""What each device does of a sharded layer: a list of problems, with collectives among them."""

from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.kernels.merge import merge_states
from tilescope.layers.program import Program
from tilescope.layers.step import Source
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.links import Collective, even_shares, spans
from tilescope.spec.problem import Attention, RowOp, Transfer


def devices_programs(layer: ShardedLayer, every: bool) -> list[Program]:
    """The device with the most work comes first, and alone unless `every` one is wanted."""
    build = {"tensor": _block, "sequence": _block, "ring": _ring}.get(layer.scheme, _overlapped_matmul)
    busiest = layer.devices - 1 if layer.scheme == "ring" else 0
    others = [device for device in range(layer.devices) if every and device != busiest]
    programs = [Program(layer, device) for device in (busiest, *others)]
    for program in programs:
        build(program, layer)
    return programs


def input_shapes(layer: ShardedLayer) -> dict[str, tuple[int, ...]]:
    """Of the tensors of the unsharded layer."""
    tokens, hidden, inner = layer.tokens, layer.hidden, layer.inner
    q_width, kv_width = layer.heads * layer.head_dim, 2 * layer.kv_heads * layer.head_dim
    if layer.scheme == "ring":
        return {"q": (tokens, q_width), "kv": (tokens, kv_width)}
    if layer.uses("chunks"):
        return {"x": (tokens, hidden), "w_matmul": (inner, hidden)}
    return {
        "x": (tokens, hidden), "gamma": (hidden,), "w_qkv": (q_width + kv_width, hidden),
        "w_o": (hidden, q_width), "w_gate_up": (2 * inner, hidden), "w_down": (hidden, inner),
    }  # fmt: skip


def _share(total: int, parts: int, part: int, start: int = 0) -> slice:
    """One of `parts` nearly equal pieces of `total` rows or columns."""
    return spans(even_shares(total, parts), start)[part]


def _size(span: slice) -> int:
    return int(span.stop - span.start)


def _attention(
    layer: ShardedLayer, heads: int, kv_heads: int, q_len: int, kv_len: int, causal: bool
) -> Attention:
    return Attention(
        heads=heads, kv_heads=kv_heads, head_dim=layer.head_dim, q_len=q_len, kv_len=kv_len, causal=causal,
        dtype=layer.working, cache="contiguous",
    )  # fmt: skip


def _block(program: Program, layer: ShardedLayer) -> None:
    """Each half is a matmul split by its outputs, then one split by its inputs, whose results are summed.

    With sequence parallelism a device norms only its own tokens, and each all-reduce comes apart in two.
    """
    devices, device, tokens, hidden = layer.devices, program.device, layer.tokens, layer.hidden
    by_tokens, whole = layer.scheme == "sequence", (tokens, hidden)
    rows = _share(tokens, devices, device) if by_tokens else slice(0, tokens)
    heads, kv_heads, inner = layer.heads // devices, max(layer.kv_heads // devices, 1), layer.inner // devices
    q_width, kv_width = heads * layer.head_dim, kv_heads * layer.head_dim

    def normed(name: str, residual: str | None = None) -> str:
        problem = RowOp(
            rows=_size(rows), width=hidden, dtype=layer.working, residual="before" if residual else None
        )
        x, gamma = program.take("x", rows), program.take("gamma")
        x = program.add(name, "RMS norm", problem, x=x, gamma=gamma, residual=residual)
        if not by_tokens:
            return x
        return program.collective(f"all_gather {program.stage}", "Gather the tokens", "all_gather", x, whole)

    def summed(x: str) -> str:
        kind: Collective = "reduce_scatter" if by_tokens else "all_reduce"
        return program.collective(f"{kind} {program.stage}", "Sum the devices' parts", kind, x, whole)

    program.stage = "attention"
    # The rows of w_qkv are all the Q heads, then all the K heads, then all the V heads.
    own_q = device * q_width + np.arange(q_width)
    own_k = (layer.heads + device * layer.kv_heads // devices) * layer.head_dim + np.arange(kv_width)
    w = program.take("w_qkv", np.concatenate([own_q, own_k, own_k + layer.kv_heads * layer.head_dim]))
    x = program.matmul(
        "qkv", "Its heads' Q, K and V", normed("norm"), w, (tokens, q_width + 2 * kv_width, hidden)
    )
    q, kv = Source(x, columns=(0, q_width)), Source(x, columns=(q_width, q_width + 2 * kv_width))
    attention = _attention(layer, heads, kv_heads, tokens, tokens, causal=True)
    x = program.add("attend", "Its heads' attention", attention, q=q, kv=kv)
    w = program.take("w_o", np.s_[:, own_q])
    attended = summed(program.matmul("o", "Its part of the output", x, w, (tokens, hidden, q_width)))

    program.stage = "mlp"
    own = device * inner + np.arange(inner)
    x, w = normed("mlp_norm", residual=attended), program.take("w_gate_up", np.append(own, own + layer.inner))
    x = program.matmul("gate_up", "Its gate and up columns", x, w, (tokens, 2 * inner, hidden))
    x, w = program.swiglu("swiglu", x, tokens, inner), program.take("w_down", np.s_[:, own])
    x = program.matmul("down", "Its part of the output", x, w, (tokens, hidden, inner))
    program.results.append((summed(x), rows))


def _ring(program: Program, layer: ShardedLayer) -> None:
    """Queries stay. Each block of keys and values moves on while it is read, and later blocks are masked."""
    devices, device = layer.devices, program.device
    shares = even_shares(layer.tokens, devices)[::-1]  # the last device has the most to do in any case
    rows, states = spans(shares)[device], dict[str, Any]()
    q, kv = program.take("q", rows), program.take("kv", rows)
    program.stage = "ring"
    for hop in range(devices):
        block, shape = kv, (layer.tokens, 2 * layer.kv_heads * layer.head_dim)
        if hop + 1 < devices:
            in_hand = np.roll(shares, hop)  # the rows of the block that each device now holds
            kv = program.collective(f"send {hop}", "Pass the block on", "send", kv, shape, shares=in_hand)
        if hop <= device:
            owner = device - hop
            problem = _attention(layer, layer.heads, layer.kv_heads, shares[device], shares[owner], hop == 0)
            name = program.add(f"attend {hop}", f"To the keys of device {owner}", problem, q=q, kv=block)
            states |= {f"out{hop}": name, f"lse{hop}": f"{name}.lse"}

    def merge(**given: Array) -> Array:
        parts = list(given.values())
        return merge_states(parts[::2], parts[1::2])[0].reshape(shares[device], -1)

    program.stage = "merge"
    traffic = Transfer(
        rows=shares[device] * (device + 1), width=layer.heads * layer.head_dim, dtype=layer.working
    )
    program.results.append((program.add("merge", "Merge the partial states", traffic, merge, **states), rows))


def _overlapped_matmul(program: Program, layer: ShardedLayer) -> None:
    """All four forms are a grid: x is gathered along one axis, and products are summed along the other."""
    gatherers, reducers = layer.axes
    across, down = divmod(program.device, reducers)  # its place among the gatherers, and among the reducers
    outputs, inputs = _share(layer.inner, gatherers, across), _share(layer.hidden, reducers, down)
    w, chunks = program.take("w_matmul", (outputs, inputs)), spans(even_shares(layer.tokens, layer.chunks))
    reduce: Collective = "all_reduce" if layer.scheme == "matmul_all_reduce" else "reduce_scatter"

    # The links take their steps in order, so no gather may queue behind a sum that waits for its matmul.
    program.stage, gathered = "chunks", []
    for at, rows in enumerate(chunks):
        x = program.take("x", (_share(_size(rows), gatherers, across, rows.start), inputs), f"x {at}")
        shape, peers = (_size(rows), _size(inputs)), range(down, layer.devices, reducers)
        gathered.append(
            program.collective(f"all_gather {at}", "Gather a chunk", "all_gather", x, shape, peers=peers)
        )
    for at, (rows, x) in enumerate(zip(chunks, gathered, strict=True)):
        program.matmul(f"matmul {at}", "Multiply a chunk", x, w, (_size(rows), _size(outputs), _size(inputs)))
    for at, rows in enumerate(chunks):
        shape, peers = (_size(rows), _size(outputs)), range(across * reducers, (across + 1) * reducers)
        y = program.collective(f"{reduce} {at}", "Sum a chunk", reduce, f"matmul {at}", shape, peers=peers)
        own = rows if reduce == "all_reduce" else _share(_size(rows), reducers, down, rows.start)
        program.results.append((y, (own, outputs)))
