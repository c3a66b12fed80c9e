"""A Llama-family block, and its output head, as lists of problems."""

from collections.abc import Collection
from typing import Any

from tilescope.layers.step import Source, Step, StepList
from tilescope.spec.models import LayerKind, Model
from tilescope.spec.problem import Matmul, MatmulFormat, RowOp, Transfer

INT4_GROUP = 32  # 4-bit weights that share a scale


def weight_matmul(rows: int, n: int, k: int, dtype: MatmulFormat, **fields: Any) -> Matmul:
    """A matmul on a model's weights, which in 4 bits have a scale for each INT4_GROUP."""
    group = INT4_GROUP if dtype.startswith("w4") else None
    return Matmul(m=rows, n=n, k=k, dtype=dtype, group=group, **fields)


def llama_steps(
    model: Model, kind: LayerKind, tokens: int, weights: MatmulFormat, tensors: Collection[str]
) -> list[Step]:
    """From "x" [tokens, hidden] to the last step's result, in float32.

    `tensors` names the block's weights, which says whether it has biases, and norms on Q and K.
    """
    block = _Block(model, kind, tokens, weights, tensors)
    block.mlp(block.attention("x"))
    return list(block.steps.values())


def head_steps(model: Model, rows: int, weights: MatmulFormat) -> list[Step]:
    """From "x" [rows, hidden] to logits."""
    block = _Block(model, model.kind(), rows, weights, ())
    block.stage = "head"
    block.matmul("lm_head", "Logits", block.norm("norm", "x", 1, model.hidden_size))
    return list(block.steps.values())


class _Block(StepList):
    def __init__(
        self, model: Model, kind: LayerKind, tokens: int, weights: MatmulFormat, tensors: Collection[str]
    ) -> None:
        super().__init__("f32")
        self._model, self._kind, self._tokens = model, kind, tokens
        self._weights, self._tensors = weights, tensors

    def attention(self, x: str) -> str:
        self.stage, kind, tokens = "attention", self._kind, self._tokens
        normed = self.norm("input_norm", x, 1, self._model.hidden_size)
        qkv = self.matmul("qkv", "Project to queries, keys and values", normed)
        q_end = kind.heads * kind.head_dim
        k_end = q_end + kind.kv_heads * kind.head_dim
        q = self._rope("q", Source(qkv, kind.heads, within=(0, q_end)), kind.heads)
        k = self._rope("k", Source(qkv, kind.kv_heads, within=(q_end, k_end)), kind.kv_heads)
        v = Source(qkv, kind.kv_heads, within=(k_end, k_end + kind.kv_heads * kind.v_dim))

        scatter = Transfer(kind="scatter", rows=tokens * kind.kv_heads, width=kind.head_dim + kind.v_dim)
        cache = self.add("scatter", "Write to the cache", scatter, x=k, v=v, cache="cache", slots="slots")
        attended = self.add(
            "attention", "Paged attention", kind.attention(q_len=tokens, kv_len=tokens),
            q=q, cache=cache, block_table="block_table", kv_lens="kv_lens", q_lens="q_lens",
        )  # fmt: skip
        return self.matmul("o", "Output projection, plus the block's input", attended, onto=x)

    def mlp(self, x: str) -> str:
        self.stage = "mlp"
        normed = self.norm("mlp_norm", x, 1, self._model.hidden_size)
        gate_up = self.matmul("gate_up", "Gate and up projections", normed)
        gated = self.swiglu("swiglu", gate_up, self._tokens, self._model.matmuls["down"][1])
        return self.matmul("down", "Down projection, plus the MLP's input", gated, onto=x)

    def norm(self, name: str, x: Source | str, heads: int, width: int) -> str:
        problem = RowOp(rows=self._tokens * heads, width=width, dtype="f32", eps=self._model.norm_eps)
        return self.add(name, "RMS norm", problem, x=x, gamma=f"w_{name}")

    def matmul(self, name: str, summary: str, x: str, onto: str | None = None) -> str:
        n, k = self._model.matmuls_of(self._kind)[name]
        bias = f"b_{name}" if f"b_{name}" in self._tensors else None
        problem = weight_matmul(
            self._tokens, n, k, self._weights, out_dtype="f32", bias=bool(bias), accumulate=bool(onto)
        )
        return self.add(name, summary, problem, x=x, w=f"w_{name}", bias=bias, accumulate=onto)

    def _rope(self, name: str, x: Source | str, heads: int) -> str:
        """Of q or k, after its norm if the model has one."""
        width = self._kind.head_dim
        if f"w_{name}_norm" in self._tensors:
            x = self.norm(f"{name}_norm", x, heads, width)
        problem = RowOp(kind="rope", rows=self._tokens * heads, width=width, dtype="f32")
        return self.add(name, f"RoPE on {name}", problem, x=x, cos="cos", sin="sin")
