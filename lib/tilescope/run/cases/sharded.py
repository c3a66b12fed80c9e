"""The data of a layer of experts or of a sharded one: whole, and as each device holds it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.check.diff import Expected
from tilescope.check.sharded_reference import ShardedReference
from tilescope.check.tolerance import layer_tolerance
from tilescope.kernels.arrays import Array
from tilescope.kernels.rows import cast
from tilescope.kernels.weights import PackedWeights
from tilescope.layers.devices import input_shapes
from tilescope.layers.experts import draw_routing
from tilescope.layers.program import Program
from tilescope.layers.schedules import programs_of
from tilescope.run.cases.random_data import RandomData
from tilescope.run.cases.steps import LayerCase
from tilescope.run.experts_runner import stored_weights
from tilescope.run.progress import Progress, quiet
from tilescope.run.sample import Sample
from tilescope.run.steps import Tensors
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.problem import Matmul


class ShardedCase(LayerCase):
    def __init__(self, experiment: Experiment, sample: Sample, progress: Progress = quiet) -> None:
        self._layer: ExpertsLayer | ShardedLayer = sample.problem
        self._programs = programs_of(self._layer, experiment.seed, every=True)
        self._whole = _whole_tensors(self._layer, RandomData(experiment.data, experiment.seed), progress)
        self._held = dict(self._whole)  # with the weights as their formats hold them
        self._expected: Expected | None = None
        shards: dict[int, Tensors] = {}
        for program in self._programs:
            progress("Sharing out the weights", len(shards) / len(self._programs))
            shards[program.device] = self._shard(program)
        pieces = self._programs[0].given.items()
        weights = {
            name: self._held[tensor][index] for name, (tensor, index) in pieces if name.startswith("w_")
        }
        super().__init__(shards, weights)

    def output(self, results: Mapping[int, Tensors]) -> Array:
        """The devices' results, put together. What none of them covers stays NaN."""
        output = np.full(self.expect_output(quiet).exact.shape, np.nan, np.float32)
        for program in self._programs:
            for name, index in program.results:
                output[index] = results[program.device][name]
        return output

    def expect_output(self, progress: Progress) -> Expected:
        if self._expected is None:
            layer, outputs = self._layer, list[Array]()
            for tensors, rounding in ((self._whole, False), (self._held, False), (self._held, True)):
                progress("Computing the unsharded reference", len(outputs) / 3)
                with np.errstate(invalid="ignore"):  # a result that overflows its format fails the verdict
                    outputs.append(ShardedReference(layer, tensors, rounding).output())
            exact, stored, rounded = outputs
            parts = layer.devices if isinstance(layer, ShardedLayer) else 1
            tolerance = layer_tolerance(stored, rounded, layer.working, parts)
            self._expected = Expected(np.arange(len(exact)), exact, stored, tolerance)
        return self._expected

    def _shard(self, program: Program) -> Tensors:
        """A device's tensors. Each quantises its own piece of a weight, which is entered in `_held`."""
        pieces = {name: piece for name, piece in program.given.items() if piece[0] in self._whole}
        tensors: Tensors = {name: self._whole[tensor][index] for name, (tensor, index) in pieces.items()}
        formats = {
            step.inputs["w"].tensor: step.problem.dtype
            for step in program.steps.values()
            if isinstance(step.problem, Matmul)
        }
        for name, dtype in formats.items():
            stored = tensors[name] = stored_weights(tensors[name], dtype)
            if self._held[name] is self._whole[name]:
                self._held[name] = self._whole[name].copy()
            _, index = pieces[name]
            self._held[name][index] = stored.dequantize() if isinstance(stored, PackedWeights) else stored
        return tensors


def _whole_tensors(layer: ExpertsLayer | ShardedLayer, random: RandomData, progress: Progress) -> Tensors:
    if isinstance(layer, ExpertsLayer) and layer.hidden <= layer.experts:
        raise InputError(f"random tokens need a column for each expert; set hidden above {layer.experts}")
    shapes = _expert_shapes(layer) if isinstance(layer, ExpertsLayer) else input_shapes(layer)
    tensors: dict[str, Any] = {}
    for at, (name, shape) in enumerate(shapes.items()):
        progress("Making the weights", at / len(shapes))
        if name == "gamma":
            tensors[name] = random.rng(name).uniform(0.5, 1.5, shape).astype(np.float32)
        elif name.startswith("w_"):
            tensors[name] = random.tensor("w", at, shape)
        else:
            values = random.tensor(name, 0, shape)
            tensors[name] = cast(values, dtype=layer.working, out=values)
    if isinstance(layer, ExpertsLayer):
        _plant_routing(layer, tensors, random)
    return tensors


def _expert_shapes(layer: ExpertsLayer) -> dict[str, tuple[int, ...]]:
    hidden, shared = layer.hidden, layer.shared_inner
    shapes = {
        "x": (layer.tokens, hidden),
        "w_gate_up": (layer.experts, 2 * layer.inner, hidden),
        "w_down": (layer.experts, hidden, layer.inner),
    }
    if shared:
        shapes |= {"w_shared_up": (2 * shared, hidden), "w_shared_down": (hidden, shared)}
    return shapes


def _plant_routing(layer: ExpertsLayer, tensors: Tensors, random: RandomData) -> None:
    """The drawn logits become columns of x, which the router picks out. So a run routes as simulated."""
    draw = draw_routing(layer, random.seed)
    columns = random.rng("router").choice(layer.hidden, layer.experts + 1, replace=False)
    tensors["x"][:, columns] = np.column_stack([draw.logits, draw.depth_scores])
    picking = (columns[:, None] == np.arange(layer.hidden)).astype(np.float32)
    tensors |= {"w_router": picking[:-1], "w_depth_score": picking[-1:]}
    if draw.bias is not None:
        tensors["bias"] = draw.bias
