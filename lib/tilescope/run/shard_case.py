"""The data of a layer of experts or of a sharded one: whole, and as each device holds it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.check.call import Array
from tilescope.check.diff import Expected
from tilescope.check.expect import expect_attention
from tilescope.check.operations import Inputs
from tilescope.check.shard_reference import ShardReference
from tilescope.check.tolerance import UNIT
from tilescope.kernels.rows import cast
from tilescope.kernels.weights import PackedWeights
from tilescope.layers.devices import input_shapes
from tilescope.layers.experts import draw_routing
from tilescope.layers.program import Program
from tilescope.layers.schedules import programs_of
from tilescope.layers.step import Source, Step
from tilescope.run.experts_runner import stored_weights
from tilescope.run.progress import Progress, quiet
from tilescope.run.random_data import RandomData
from tilescope.run.sample import Sample
from tilescope.run.steps import Tensors, attention_call
from tilescope.run.steps_case import StepsCase
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Attention, Matmul, Transfer

# A right run differs from the unrounded result about as much as the rounded reference does. This many times
# that is allowed, and more where several devices each round their own part.
_DRIFT = 4


class ShardCase(StepsCase):
    """`shards` has each device's tensors. The busiest's steps are checked singly, and all as a whole."""

    def __init__(
        self, experiment: Experiment, sample: Sample, file: None, progress: Progress = quiet
    ) -> None:
        self._layer: ExpertsLayer | ShardedLayer = sample.problem
        self.programs = programs_of(sample.problem, experiment.seed, every=True)
        self._whole = _whole_tensors(sample.problem, RandomData(experiment.data, experiment.seed), progress)
        self._held = dict(self._whole)  # with the weights as their formats hold them
        self._output: Expected | None = None
        self.shards: dict[int, Tensors] = {}
        for program in self.programs:
            progress("Sharing out the weights", len(self.shards) / len(self.programs))
            self.shards[program.device] = self._shard(program)
        busiest = self.programs[0]
        weights = {
            name: self._held[tensor][at] for name, (tensor, at) in busiest.given.items() if name[:2] == "w_"
        }
        super().__init__(self.shards[busiest.device], weights)

    def _shard(self, program: Program) -> Tensors:
        given = {name: piece for name, piece in program.given.items() if piece[0] in self._whole}
        tensors: Tensors = {name: self._whole[tensor][at] for name, (tensor, at) in given.items()}
        problems = {
            step.inputs["w"].tensor: step.problem for step in program.steps.values() if "w" in step.inputs
        }
        for name, problem in problems.items():
            assert isinstance(problem, Matmul)
            stored = tensors[name] = stored_weights(tensors[name], problem.dtype)
            if self._held[name] is self._whole[name]:
                self._held[name] = self._whole[name].copy()
            self._held[name][given[name][1]] = (
                stored.dequantize() if isinstance(stored, PackedWeights) else stored
            )
        return tensors

    def joined(self, results: Mapping[int, Tensors], shape: tuple[int, ...]) -> Array:
        """The devices' results, put together. What none of them covers stays NaN."""
        output = np.full(shape, np.nan, np.float32)
        for program in self.programs:
            for name, index in program.results:
                output[index] = results[program.device][name]
        return output

    def expect_attention(self, step: Step, inputs: Inputs, results: Tensors, progress: Progress) -> Expected:
        assert isinstance(step.problem, Attention)
        return expect_attention(attention_call(step.problem, inputs))

    def expect_output(self, progress: Progress) -> Expected:
        if self._output is None:
            found: list[Array] = []
            for tensors, rounding in ((self._whole, False), (self._held, False), (self._held, True)):
                progress("Computing the unsharded reference", len(found) / 3)
                found.append(ShardReference(self._layer, tensors, rounding).output())
            exact, stored, noisy = found
            largest, noise = (
                np.abs(values).max(axis=1, keepdims=True) for values in (stored, noisy - stored)
            )
            floor = 256 * UNIT + 2 * FORMATS[self._layer.working].roundoff
            summed = self._layer.devices if isinstance(self._layer, ShardedLayer) else 1
            bound = _DRIFT * math.sqrt(summed) * np.maximum(noise, noise.mean()) + floor * largest
            self._output = Expected(np.arange(len(exact)), exact, stored, np.broadcast_to(bound, exact.shape))
        return self._output


class CollectiveCase(StepsCase):
    """A collective that is an experiment by itself: a list of one step on each device."""

    def __init__(
        self, experiment: Experiment, sample: Sample, file: None, progress: Progress = quiet
    ) -> None:
        problem: Transfer = sample.problem
        random, devices = RandomData(experiment.data, experiment.seed), range(problem.devices)
        rows = [problem.rows] * problem.devices
        if problem.collective in ("all_gather", "all_to_all", "send"):
            rows = np.reshape(problem.row_shares, (problem.devices, -1)).sum(axis=1).tolist()
        self.shards = {at: {"x": random.tensor("x", at, (rows[at], problem.width))} for at in devices}
        self.step = Step(str(problem.collective), "", "", problem, {"x": Source("x")}, peers=devices)
        super().__init__(self.shards[0])


def _whole_tensors(layer: ExpertsLayer | ShardedLayer, random: RandomData, progress: Progress) -> Tensors:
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
    return shapes | (
        {"w_shared_up": (2 * shared, hidden), "w_shared_down": (hidden, shared)} if shared else {}
    )


def _plant_routing(layer: ExpertsLayer, tensors: Tensors, random: RandomData) -> None:
    """The drawn logits become columns of x, which the router picks out. So a run routes as simulated."""
    if layer.hidden <= layer.experts:
        raise InputError(f"random tokens need a column for each expert; set hidden above {layer.experts}")
    draw = draw_routing(layer, random.seed)
    columns = random.rng("router").choice(layer.hidden, layer.experts + 1, replace=False)
    tensors["x"][:, columns] = np.column_stack([draw.logits, draw.depth_scores])
    picking = (columns[:, None] == np.arange(layer.hidden)).astype(np.float32)
    tensors |= {"w_router": picking[:-1], "w_depth_score": picking[-1:]}
    if draw.bias is not None:
        tensors["bias"] = draw.bias
