"""A mixture-of-experts block as a list of problems. Which tokens go where decides their shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.kernels.routing import combine, entering_tokens, expert_lists, route_by
from tilescope.layers.program import Program
from tilescope.spec.experts import ExpertsLayer, Router
from tilescope.spec.formats import FORMATS
from tilescope.spec.links import even_shares, spans
from tilescope.spec.problem import RowOp

_BIAS_SPREAD = 0.02  # of a sigmoid router's bias; its best scores lie about this far apart


@dataclass(frozen=True, eq=False)
class Draw:
    """An experiment's routing. It needs no weights, so that a layer of any size can be simulated."""

    logits: Array  # [token, expert]
    depth_scores: Array  # [token]
    bias: Array | None  # [expert]
    entering: Array  # the tokens that do not skip the block
    chosen: Array  # [entering token, per_token]


def draw_routing(layer: ExpertsLayer, seed: int) -> Draw:
    router = Router(**layer.model_dump(include=set(Router.model_fields)))
    return _draw(router, layer.tokens, layer.skew, layer.capacity, layer.threshold, layer.working, seed)


@lru_cache(maxsize=4)
def _draw(
    router: Router,
    tokens: int,
    skew: float,
    capacity: float | None,
    threshold: float | None,
    dtype: str,
    seed: int,
) -> Draw:
    """A larger batch begins with the same tokens. Values are rounded as x is, so some scores tie."""
    rng = np.random.default_rng([seed, router.experts])
    popularity, bias = rng.standard_normal((2, router.experts), np.float32)
    drawn = rng.standard_normal((tokens, router.experts + 1), np.float32)
    drawn[:, :-1] += skew * popularity
    drawn = drawn.astype(FORMATS[dtype].storage).astype(np.float32)
    logits, depth_scores, entering = drawn[:, :-1], drawn[:, -1], np.arange(tokens)
    if capacity is not None or threshold is not None:
        entering = entering_tokens(depth_scores, capacity, threshold)
    bias = bias * _BIAS_SPREAD if router.scoring == "sigmoid" else None
    return Draw(logits, depth_scores, bias, entering, route_by(router, logits[entering], bias).experts)


def experts_programs(layer: ExpertsLayer, seed: int, every: bool) -> list[Program]:
    """The device whose experts get the most rows comes first, and alone unless `every` one is wanted."""
    draw = draw_routing(layer, seed)
    own_tokens = spans(even_shares(len(draw.entering), layer.devices))
    counts = np.array([rows_of(layer, draw.chosen[own]) for own in own_tokens])
    busiest = int(counts.reshape(layer.devices, layer.devices, -1).sum(axis=(0, 2)).argmax())
    programs = []
    for device in dict.fromkeys([busiest, *range(layer.devices * every)]):
        rows = spans(even_shares(layer.tokens, layer.devices))[device]
        program, tokens = Program(layer, device), own_tokens[device].stop - own_tokens[device].start
        x = program.take("x", rows)
        if layer.has_depths:
            add_depth_score(program, layer, layer.tokens)
            x = add_depth_select(program, layer, tokens)
        if tokens:
            add_router(program, layer, x, tokens)
            add_experts(program, layer, x, tokens, counts)
        if layer.has_depths:
            add_depth_sum(program, layer)
        program.results.append((list(program.steps)[-1], rows))
        programs.append(program)
    return programs


def rows_of(layer: ExpertsLayer, chosen: Array) -> Array:
    """[expert]: the tokens that it takes."""
    rows = np.bincount(chosen.ravel(), minlength=layer.experts)
    return np.asarray(rows.clip(max=min(layer.expert_limit(len(chosen)) or len(chosen), len(chosen))))


def add_depth_score(program: Program, layer: ExpertsLayer, tokens: int) -> None:
    program.stage = "route"
    shape, w = (tokens, 1, layer.hidden), program.take("w_depth_score")
    program.matmul("depth_score", "Score each token", "x", w, shape, dtype=layer.working, out_dtype="f32")


def add_depth_select(program: Program, layer: ExpertsLayer, tokens: int) -> str:
    def select(x: Array, scores: Array) -> dict[str, Array]:
        entering = entering_tokens(scores[:, 0], layer.capacity, layer.threshold)
        return {"": x[entering], "tokens": entering}

    shape = max(tokens, 1), layer.hidden
    return program.move(
        "depth_select", "Take the tokens that enter", shape, select, x="x", scores="depth_score"
    )


def add_depth_sum(program: Program, layer: ExpertsLayer) -> None:
    def add(x: Array, tokens: Array, result: Any = 0) -> Array:
        total = x.astype(np.float32)
        total[tokens] += result
        return total

    program.stage = "combine"
    inputs = {"x": "x", "tokens": "depth_select.tokens", "result": "combine"}
    program.move("depth_add", "Add to x; skipped tokens stay", (layer.tokens, layer.hidden), add, **inputs)


def add_router(program: Program, layer: ExpertsLayer, x: str, tokens: int) -> None:
    def choose(x: Array, bias: Array | None = None) -> dict[str, Array]:
        experts, gates = route_by(layer, x, bias)
        lists = expert_lists(experts, layer.experts, limit=layer.expert_limit(tokens))
        return {"": gates, **lists._asdict()}

    program.stage = "route"
    shape, w = (tokens, layer.experts, layer.hidden), program.take("w_router")
    program.matmul("router", "A logit for each expert", x, w, shape, dtype=layer.working, out_dtype="f32")
    scoring = RowOp(kind="softmax", rows=tokens, width=layer.experts, dtype="f32")
    program.add(
        "route", f"Choose the top {layer.per_token}", scoring, choose, x="router", bias=program.take("bias")
    )


def add_experts(program: Program, layer: ExpertsLayer, x: str, tokens: int, counts: Array) -> None:
    """`counts` [device, expert] are the rows that each device's tokens give to each expert."""
    hidden, device = layer.hidden, program.device
    owned = spans(even_shares(layer.experts, layer.devices))[device]
    traffic = counts.reshape(layer.devices, layer.devices, -1).sum(axis=2)  # [source, target]
    everyone, own = (int(counts.sum()), hidden), (int(counts[device].sum()), hidden)

    rows = program.move("dispatch", "Sort the tokens by expert", own, _take_rows, x=x, order="route.tokens")
    rows = program.collective(
        "send_out", "To the experts' devices", "all_to_all", rows, everyone, shares=traffic.ravel()
    )
    shared = {"shared": _add_shared(program, layer, x, tokens)} if layer.shared_inner else {}
    program.stage = "experts"
    if counts[:, owned].any():
        rows = _add_routed(program, layer, rows, counts[:, owned], owned)
    program.stage = "combine"
    rows = program.collective(
        "send_back", "Back to the tokens' devices", "all_to_all", rows, everyone, shares=traffic.T.ravel()
    )
    inputs = {"x": rows, "places": "route.places", "gates": "route"} | shared
    program.move("combine", "Weigh and add each token's rows", own, _combine, **inputs)


def _add_routed(program: Program, layer: ExpertsLayer, x: str, arriving: Array, owned: slice) -> str:
    """`arriving` [source, own expert]: rows come by source, and the matmuls need them by expert."""
    expert_rows, hidden, inner = arriving.sum(axis=0), layer.hidden, layer.inner
    rows = int(expert_rows.sum())
    if layer.devices > 1:
        order = np.indices(arriving.shape)[1].ravel().repeat(arriving.ravel()).argsort(kind="stable")
        x = program.move(
            "regroup", "Sort them by expert", (rows, hidden), partial(_take_rows, order=order), x=x
        )
    up, down = program.take("w_gate_up", owned), program.take("w_down", owned)
    x = program.matmul(
        "gate_up", "Grouped gate and up", x, up, (rows, 2 * inner, hidden), expert_rows=expert_rows
    )
    x = program.swiglu("swiglu", x, rows, inner)
    x = program.matmul("down", "Grouped down", x, down, (rows, hidden, inner), expert_rows=expert_rows)
    if layer.devices > 1:
        restore = partial(_take_rows, order=order.argsort())
        x = program.move("ungroup", "Sort them by device", (rows, hidden), restore, x=x)
    return x


def _add_shared(program: Program, layer: ExpertsLayer, x: str, tokens: int) -> str:
    """They need nothing from the links, so they run while the rows travel."""
    program.stage, hidden, inner = "shared", layer.hidden, layer.shared_inner
    up, down = program.take("w_shared_up"), program.take("w_shared_down")
    x = program.matmul("shared_up", "Shared gate and up", x, up, (tokens, 2 * inner, hidden))
    x = program.swiglu("shared_act", x, tokens, inner)
    return program.matmul("shared_down", "Shared down", x, down, (tokens, hidden, inner))


def _take_rows(x: Array, order: Sequence[int] | Array) -> Array:
    return x.take(order, axis=0)


def _combine(x: Array, places: Array, gates: Array, shared: Any = 0) -> Array:
    total = combine(x, places, gates)
    total += shared
    return total
