"""A block of experts on a user's own weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array, contiguous, is_float, numbers
from tilescope.kernels.routing import entering_tokens
from tilescope.kernels.rows import cast
from tilescope.kernels.weights import PackedWeights, quantize
from tilescope.layers import experts
from tilescope.layers.from_model import experts_fields
from tilescope.layers.llama import weight_matmul
from tilescope.layers.program import Program
from tilescope.layers.state_dict import check_weights, named_arrays
from tilescope.layers.step import Step
from tilescope.run.steps import Tensors, run_step
from tilescope.spec.errors import InputError
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.formats import FORMATS
from tilescope.spec.models import Model, load_model
from tilescope.spec.problem import MatmulFormat
from tilescope.spec.schedule import Schedule

_FAMILIES = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "mixtral", "qwen3_moe")
_BIAS = "gate.e_score_correction_bias"

Steps = tuple[Step, ...]


def stored_weights(weights: Array, dtype: MatmulFormat) -> Array | PackedWeights:
    if not dtype.startswith("w"):
        return contiguous(weights, FORMATS[dtype].storage)
    problem = weight_matmul(1, 1, 1, dtype)
    return quantize(weights, problem.weight_bits, problem.group)


class ExpertsRunner:
    """`weights` are named as in the state_dict of Hugging Face's DeepseekV3MoE or MixtralSparseMoeBlock.

    `schedule` is for the two grouped matmuls. The tokens and the skew in `layer` are not used.
    """

    def __init__(
        self, layer: ExpertsLayer, weights: Mapping[str, Any], schedule: Schedule | None = None
    ) -> None:
        if not isinstance(layer, ExpertsLayer) or layer.devices > 1:
            raise InputError("layer must be an ExpertsLayer on one device; or use ExpertsRunner.from_model")
        if not isinstance(schedule, Schedule | None):
            raise InputError(f"schedule is a {type(schedule).__name__}; give a Schedule")
        self._layer, self._schedule, given = layer, schedule, _checked(layer, weights)
        self._steps = lru_cache(maxsize=256)(partial(_steps_of, layer))
        matrices = {"w_gate_up": given["experts.gate_up_proj"], "w_down": given["experts.down_proj"]}
        if layer.shared_inner:
            gate, up, down = (given[f"shared_experts.{name}_proj.weight"] for name in ("gate", "up", "down"))
            matrices |= {"w_shared_up": np.vstack([gate, up]), "w_shared_down": down}
        self._weights: Tensors = {name: stored_weights(one, layer.dtype) for name, one in matrices.items()}
        # Routers stay as they were given, since rounding them would change which experts are chosen.
        for name, source in (("w_router", "gate.weight"), ("bias", _BIAS), ("w_depth_score", "depth.weight")):
            if source in given:
                self._weights[name] = contiguous(given[source])

    @classmethod
    def from_model(
        cls, model: str | Model, weights: Mapping[str, Any], schedule: Schedule | None = None, **fields: Any
    ) -> "ExpertsRunner":
        """Sizes and routing come from the model. `fields` set any others of ExpertsLayer, such as dtype."""
        model = model if isinstance(model, Model) else load_model(model)
        layer = ExpertsLayer(**experts_fields(model) | fields)
        if model.family not in _FAMILIES:
            raise InputError(
                f"{model.name}'s experts may compute something else than those of {', '.join(_FAMILIES)}; "
                "describe them with an ExpertsLayer"
            )
        return cls(layer, weights, schedule)

    def __call__(self, x: Any, threads: int | None = None) -> Array:
        """x [tokens, hidden] -> float32 of that shape."""
        layer, x = self._layer, numbers("x", x)
        if x.ndim != 2 or x.shape[1] != layer.hidden or not len(x) or not is_float(x):
            raise InputError(
                f"x is {x.dtype} of shape {x.shape}, but must be floats [tokens, {layer.hidden}]"
            )
        tensors = self._weights | {"x": cast(x, dtype="f32")}
        if not np.isfinite(tensors["x"]).all():
            raise InputError("x holds NaN or infinity, which cannot be routed")

        def run(steps: Steps) -> Array:
            for step in steps:
                if step.name in layer.MAIN:
                    routed = step.problem.model_copy(update={"expert_rows": expert_rows})
                    step = replace(step, problem=routed, schedule=self._schedule or step.schedule)
                result: Array = run_step(step, tensors, threads)
            return result

        # Each stretch of steps gives the sizes of the next.
        source, tokens = "x", len(x)
        if layer.has_depths:
            run(self._steps(experts.add_depth_score, tokens))
            tokens = len(entering_tokens(tensors["depth_score"][:, 0], layer.capacity, layer.threshold))
            run(select := self._steps(experts.add_depth_select, tokens))
            source = select[-1].name
        if tokens:
            run(self._steps(experts.add_router, source, tokens))
            expert_rows = tuple(tensors["route.rows"].tolist())
            result = run(self._steps(_add_experts, source, tokens, sum(expert_rows)))
        return run(self._steps(experts.add_depth_sum)) if layer.has_depths else result


def _steps_of(layer: ExpertsLayer, add: Callable[..., object], *arguments: Any) -> Steps:
    program = Program(layer, 0)
    add(program, layer, *arguments)
    return tuple(program.steps.values())


def _add_experts(program: Program, layer: ExpertsLayer, x: str, tokens: int, rows: int) -> None:
    """With every row on the first expert. Each call puts its own routing into the two grouped matmuls."""
    counts = np.zeros((1, layer.experts), np.int64)
    counts[0, 0] = rows
    experts.add_experts(program, layer, x, tokens, counts)


def _checked(layer: ExpertsLayer, named: Mapping[str, Any]) -> dict[str, Array]:
    given = named_arrays(named)
    count, hidden, shared = layer.experts, layer.hidden, layer.shared_inner
    shapes: dict[str, tuple[int, ...]] = {
        "gate.weight": (count, hidden),
        "experts.gate_up_proj": (count, 2 * layer.inner, hidden),
        "experts.down_proj": (count, hidden, layer.inner),
    }
    if _BIAS in given:
        shapes[_BIAS] = (count,)
    if layer.has_depths:
        shapes["depth.weight"] = (1, hidden)
    if shared:
        shapes |= {f"shared_experts.{name}_proj.weight": (shared, hidden) for name in ("gate", "up")}
        shapes["shared_experts.down_proj.weight"] = (hidden, shared)
    check_weights(given, shapes)
    return given
