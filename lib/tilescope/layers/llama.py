"""A Llama-family block, and its output head, as lists of problems."""

from collections.abc import Collection, Iterator
from typing import Any

from tilescope.layers.step import Source, Step
from tilescope.spec.models import LayerKind, Model
from tilescope.spec.problem import Matmul, MatmulFormat, Problem, RowOp, Transfer

INT4_GROUP = 32  # 4-bit weights that share a scale

_Operation = tuple[str, str, Problem, dict[str, Any]]  # name, summary, problem, and a Source or name by role


def weight_matmul(rows: int, n: int, k: int, dtype: MatmulFormat, **fields: Any) -> Matmul:
    return Matmul(
        m=rows, n=n, k=k, dtype=dtype, group=INT4_GROUP if dtype.startswith("w4") else None, **fields
    )


def llama_steps(
    model: Model, kind: LayerKind, tokens: int, weights: MatmulFormat, tensors: Collection[str]
) -> list[Step]:
    """From "x" [tokens, hidden] to the last step's result, in float32.

    `tensors` names the block's weights, which says whether it has biases, and norms on Q and K.
    """
    block = _Block(model, kind, tokens, weights, tensors)
    return _steps("attention", block.attention()) + _steps("mlp", block.mlp())


def head_steps(model: Model, rows: int, weights: MatmulFormat) -> list[Step]:
    """From "x" [rows, hidden] to logits."""
    block = _Block(model, model.kind(), rows, weights, ())
    return _steps("head", iter([block.norm("norm", "x"), block.matmul("lm_head", "Logits", "norm")]))


def _steps(stage: str, operations: Iterator[_Operation]) -> list[Step]:
    return [
        Step(
            name,
            stage,
            summary,
            problem,
            {role: Source(one) if isinstance(one, str) else one for role, one in given.items()},
        )
        for name, summary, problem, given in operations
    ]


class _Block:
    def __init__(
        self, model: Model, kind: LayerKind, tokens: int, weights: MatmulFormat, tensors: Collection[str]
    ) -> None:
        self._model, self._kind, self._tokens, self._weights, self._tensors = (
            model,
            kind,
            tokens,
            weights,
            tensors,
        )

    def attention(self) -> Iterator[_Operation]:
        kind, tokens = self._kind, self._tokens
        yield self.norm("input_norm", "x")
        yield self.matmul("qkv", "Project to queries, keys and values", "input_norm")
        q_end, k_end = kind.heads * kind.head_dim, (kind.heads + kind.kv_heads) * kind.head_dim
        for name, heads, columns in (("q", kind.heads, (0, q_end)), ("k", kind.kv_heads, (q_end, k_end))):
            source = Source("qkv", heads, within=columns)
            if f"w_{name}_norm" in self._tensors:
                yield self.norm(f"{name}_norm", source, heads, kind.head_dim)
                source = Source(f"{name}_norm")
            rope = RowOp(kind="rope", rows=tokens * heads, width=kind.head_dim, dtype="f32")
            yield name, f"RoPE on {name}", rope, {"x": source, "cos": "cos", "sin": "sin"}

        values = Source("qkv", kind.kv_heads, within=(k_end, k_end + kind.kv_heads * kind.v_dim))
        scatter = Transfer(kind="scatter", rows=tokens * kind.kv_heads, width=kind.head_dim + kind.v_dim)
        yield (
            "scatter",
            "Write to the cache",
            scatter,
            {"x": "k", "v": values, "cache": "cache", "slots": "slots"},
        )
        lengths = {name: name for name in ("block_table", "kv_lens", "q_lens")}
        problem = kind.attention(q_len=tokens, kv_len=tokens)
        yield "attention", "Paged attention", problem, {"q": "q", "cache": "scatter"} | lengths
        yield self.matmul("o", "Output projection, plus the block's input", "attention", onto="x")

    def mlp(self) -> Iterator[_Operation]:
        inner = self._model.matmuls["down"][1]
        yield self.norm("mlp_norm", "o")
        yield self.matmul("gate_up", "Gate and up projections", "mlp_norm")
        halves = {
            "x": Source("gate_up", columns=(0, inner)),
            "up": Source("gate_up", columns=(inner, 2 * inner)),
        }
        swiglu = RowOp(kind="activation", rows=self._tokens, width=inner, gated=True, dtype="f32")
        yield "swiglu", "SwiGLU", swiglu, halves
        yield self.matmul("down", "Down projection, plus the MLP's input", "swiglu", onto="o")

    def norm(self, name: str, x: Source | str, heads: int = 1, width: int | None = None) -> _Operation:
        model = self._model
        problem = RowOp(
            rows=self._tokens * heads, width=width or model.hidden_size, dtype="f32", eps=model.norm_eps
        )
        return name, "RMS norm", problem, {"x": x, "gamma": f"w_{name}"}

    def matmul(self, name: str, summary: str, x: str, onto: str = "") -> _Operation:
        biased, (n, k) = f"b_{name}" in self._tensors, self._model.matmuls_of(self._kind)[name]
        problem = weight_matmul(
            self._tokens, n, k, self._weights, out_dtype="f32", bias=biased, accumulate=bool(onto)
        )
        inputs = {"x": x, "w": f"w_{name}", "bias": f"b_{name}" * biased, "accumulate": onto}
        return name, summary, problem, {role: tensor for role, tensor in inputs.items() if tensor}
