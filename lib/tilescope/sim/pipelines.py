"""The pipeline of each operation on each kind of machine."""

from functools import cache

from tilescope.sim.pipeline import Buffer, Pipeline, Stage

# What each stage does, in words, and the role that gives it its colour.
STAGES: dict[str, tuple[str, str]] = {
    "setup": ("start the task", "overhead"),
    "sync": ("barrier and bookkeeping", "overhead"),
    "dispatch_c1": ("dispatch C1", "overhead"),
    "dispatch_v1": ("dispatch V1", "overhead"),
    "dispatch_c2": ("dispatch C2", "overhead"),
    "dispatch_v2": ("dispatch V2", "overhead"),
    "load": ("load a tile", "load"),
    "load_q": ("load Q", "load"),
    "load_k": ("load K", "load"),
    "load_v": ("load V", "load"),
    "scores_in": ("load the scores", "load"),
    "partial_in": ("load the partial output", "load"),
    "feed": ("feed the operands", "feed"),
    "feed_k": ("feed Q and K", "feed"),
    "feed_v": ("feed P and V", "feed"),
    "matmul": ("multiply", "matrix"),
    "qk": ("Q.K (C1)", "matrix"),
    "pv": ("P.V (C2)", "matrix"),
    "convert": ("convert the weights", "vector"),
    "compute": ("compute the rows", "vector"),
    "softmax": ("softmax (V1)", "vector"),
    "update": ("update the output (V2)", "vector"),
    "scores_out": ("store the scores", "store"),
    "p_out": ("store P", "store"),
    "partial_out": ("store the partial output", "store"),
    "store": ("store the result", "store"),
}

_PIPES = {
    "cpu": {"start": "dispatch", "load": "memory", "store": "store buffer"}
    | dict.fromkeys(("feed", "matrix", "vector"), "arithmetic"),
    "gpu": {
        "start": "dispatch", "load": "copy", "feed": "shared memory", "matrix": "tensor",
        "vector": "vector", "store": "store",
    },
    "ascend": {
        "start": "scalar", "load": "MTE2", "feed": "MTE1", "matrix": "cube", "vector": "vector",
        "store": "fixpipe",
    },
}  # fmt: skip


@cache
def pipeline_for(op: str, kind: str, variant: bool) -> Pipeline:
    """For attention, `variant` is overlap of softmax with matmul on a GPU, and dispatched on Ascend."""
    if op == "attention":
        return _ascend_attention(variant) if kind == "ascend" else _attention(kind, int(variant))
    return _matmul(kind) if op == "matmul" else _rows(kind)


def _matmul(kind: str) -> Pipeline:
    pipe = _PIPES[kind]
    # The cube's pipes have queues of their own. Elsewhere one instruction stream feeds and multiplies.
    operands_after = ("load",) if kind == "ascend" else ("sync",)
    stages = (
        Stage("setup", pipe["start"], when="first"),
        Stage("load", pipe["load"], ("setup",)),
        Stage("sync", pipe["matrix"], ("load",)),
        Stage("feed", pipe["feed"], operands_after),
        Stage("convert", pipe["vector"], operands_after),
        Stage("matmul", pipe["matrix"], ("feed", "convert")),
        Stage("store", pipe["store"], ("matmul",), when="last"),
    )
    buffers = (
        Buffer("stages", "load", "matmul"),
        Buffer("operands", "feed", "matmul"),
        Buffer("accumulators", "sync", "store"),
    )
    return Pipeline(stages, buffers)


def _rows(kind: str) -> Pipeline:
    pipe = _PIPES[kind] | ({"load": "vector MTE2", "store": "MTE3"} if kind == "ascend" else {})
    stages = (
        Stage("setup", pipe["start"], when="first"),
        Stage("load", pipe["load"], ("setup",)),
        Stage("compute", pipe["vector"], ("load",)),
        Stage("store", pipe["store"], ("compute",)),
    )
    return Pipeline(stages, (Buffer("stages", "load", "store"),))


def _attention(kind: str, lag: int) -> Pipeline:
    pipe = _PIPES[kind]
    stages = (
        Stage("setup", pipe["start"], when="first"),
        Stage("load_q", pipe["load"], ("setup",), when="first"),
        Stage("load_k", pipe["load"]),
        Stage("load_v", pipe["load"], lag=lag),
        Stage("sync", pipe["matrix"], ("load_k",)),
        Stage("feed_k", pipe["feed"], ("sync",)),
        Stage("qk", pipe["matrix"], ("feed_k",)),
        Stage("softmax", pipe["vector"], ("qk",)),
        Stage("feed_v", pipe["feed"], ("load_v",), lag=lag),
        Stage("pv", pipe["matrix"], ("softmax", "feed_v"), lag=lag),
        Stage("store", pipe["store"], ("pv",), when="last", lag=lag),
    )
    buffers = (
        Buffer("K stages", "load_k", "qk"),
        Buffer("V stages", "load_v", "pv"),
        Buffer("accumulators", "pv", "store"),
    )
    return Pipeline(stages, buffers)


def _ascend_attention(dispatched: bool) -> Pipeline:
    """Round i issues C1(i), V1(i - 1), C2(i - 1) and V2(i - 2), so that neither kind of core waits."""
    if dispatched:
        c1: tuple[Stage, ...] = (Stage("dispatch_c1", "scalar"), Stage("load_k", "MTE2", ("dispatch_c1",)))
        v1: tuple[Stage, ...] = (Stage("dispatch_v1", "vector scalar", ("scores_out",), lag=1),)
        c2: tuple[Stage, ...] = (Stage("dispatch_c2", "scalar", ("p_out",), lag=1),)
        v2: tuple[Stage, ...] = (Stage("dispatch_v2", "vector scalar", ("partial_out",), lag=2),)
        inputs = ("dispatch_v1", "dispatch_c2", "dispatch_v2")
        buffers: tuple[Buffer, ...] = (  # a core holds one task at a time
            Buffer("cube core", "dispatch_c2", "scores_out", -2),
            Buffer("cube core", "dispatch_c1", "partial_out", 1),
            Buffer("vector core", "dispatch_v2", "p_out", -2),
            Buffer("vector core", "dispatch_v1", "store", 1),
        )
    else:
        c1 = (
            Stage("setup", "scalar", when="first"),
            Stage("load_q", "MTE2", ("setup",), when="first"),
            Stage("load_k", "MTE2"),
            Stage("sync", "cube"),
        )
        v1 = c2 = v2 = ()
        inputs = ("scores_out", "p_out", "partial_out")
        buffers = (Buffer("K stages", "load_k", "feed_k"), Buffer("V stages", "load_v", "feed_v"))
    stages = (
        *c1,
        Stage("feed_k", "MTE1", ("load_k",)),
        Stage("qk", "cube", ("feed_k",)),
        Stage("scores_out", "fixpipe", ("qk",)),
        *v1,
        Stage("scores_in", "vector MTE2", inputs[:1], lag=1),
        Stage("softmax", "vector", ("scores_in",), lag=1),
        Stage("p_out", "MTE3", ("softmax",), lag=1),
        *c2,
        Stage("load_v", "MTE2", inputs[1:2], lag=1),
        Stage("feed_v", "MTE1", ("load_v",), lag=1),
        Stage("pv", "cube", ("feed_v",), lag=1),
        Stage("partial_out", "fixpipe", ("pv",), lag=1),
        *v2,
        Stage("partial_in", "vector MTE2", inputs[2:], lag=2),
        Stage("update", "vector", ("partial_in",), lag=2),
        Stage("store", "MTE3", ("update",), when="last", lag=2),
    )
    return Pipeline(stages, buffers)
