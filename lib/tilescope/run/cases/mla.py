"""Builds an MLA experiment's weights, tokens and cache, and what the whole layer must return."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilescope.check import reference
from tilescope.check.call import empty_cache
from tilescope.check.diff import Expected
from tilescope.check.expect import expect_attention
from tilescope.check.mla_reference import MlaReference
from tilescope.check.operations import Inputs, saturated
from tilescope.check.reference import Floats
from tilescope.check.tolerance import layer_tolerance
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.kernels.native import isa
from tilescope.kernels.rows import cast
from tilescope.layers.mla_weights import int8_projections, mla_weights, weight_shapes
from tilescope.layers.step import Step
from tilescope.run.cases.attention import AttentionCase
from tilescope.run.cases.random_data import RandomData
from tilescope.run.cases.steps import LayerCase
from tilescope.run.mla_runner import place_tokens
from tilescope.run.progress import Progress, quiet
from tilescope.run.sample import Sample, tokens_to_check
from tilescope.run.steps import Tensors, packed
from tilescope.spec.experiment import Experiment
from tilescope.spec.formats import FORMATS
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention
from tilescope.spec.rope import rope_tables

_ATTENTION_SHARE = 0.5  # of the time for checking
_BLOCK = 1 << 23  # weights drawn at once
_CODE_DEVIATION = 74  # of uniform int8 codes


@dataclass(frozen=True, eq=False)
class Weights:
    """One set of random weights, in the three forms that are needed."""

    named: dict[str, Array]  # as a checkpoint has them
    unpacked: Tensors  # as the steps name them
    packed: Tensors  # the same, for the kernels


_latest: dict[Any, Weights] = {}  # kept while only the batch, the lengths or the cache change


def random_weights(layer: MlaLayer, seed: int, progress: Progress = quiet) -> Weights:
    shapes, coded = weight_shapes(layer), int8_projections(layer)
    key = (*shapes.items(), *coded, layer.heads, layer.nope_dim, layer.dtype, seed, isa())
    if key in _latest:
        return _latest[key]
    _latest.clear()
    random = RandomData("gaussian", seed)
    named: dict[str, Array] = {}
    for index, (name, shape) in enumerate(shapes.items()):
        progress("Making the weights", index / len(shapes))
        rng = random.rng(name)
        if len(shape) == 1:
            named[name] = rng.uniform(0.5, 1.5, shape).astype(np.float32)
        elif name.removesuffix(".weight") in coded:
            named[name] = np.frombuffer(rng.bytes(shape[0] * shape[1]), np.int8).reshape(shape)
            scale = rng.uniform(0.5, 1.5, shape[0]) / (_CODE_DEVIATION * shape[1] ** 0.5)
            named[f"{name}_scale"] = scale.astype(np.float32)
        else:
            named[name] = _float_matrix(random, index, shape, layer.dtype)
    unpacked = mla_weights(layer, named)
    _latest[key] = Weights(named, unpacked, packed(unpacked))
    return _latest[key]


def _float_matrix(random: RandomData, index: int, shape: tuple[int, ...], dtype: str) -> Array:
    """Drawn a block of rows at a time, so that the whole never exists in float32."""
    matrix, rows = np.empty(shape, FORMATS[dtype].storage), max(1, _BLOCK // shape[1])
    for first in range(0, len(matrix), rows):
        block = matrix[first : first + rows]
        cast(random.tensor("w", index * (len(matrix) + 1) + first, block.shape), out=block)
    return matrix


class MlaCase(LayerCase):
    def __init__(self, experiment: Experiment, sample: Sample, progress: Progress = quiet) -> None:
        layer: MlaLayer = sample.problem
        self._layer = layer
        self.weights = random_weights(layer, experiment.seed, progress)
        # It fills every position. The layer then overwrites those of the new tokens.
        self._past = AttentionCase(experiment, replace(sample, problem=layer.attention), progress)
        self._call = call = self._past.call
        problem, random = call.problem, RandomData(experiment.data, experiment.seed)
        self._tokens = tokens_to_check(problem, problem.kv_lens, _ATTENTION_SHARE * sample.time_share)
        self._expected: Expected | None = None

        members = zip(sample.members.tolist(), problem.q_lens.tolist(), strict=True)
        x = np.concatenate([random.tensor("x", member, (q_len, layer.hidden)) for member, q_len in members])
        tensors, positions = place_tokens(
            len(x), call.cache, call.block_table, problem.kv_lens, problem.q_lens
        )
        tables = rope_tables(positions, layer.rope_dim) if layer.rope_dim else np.zeros((2, len(x), 0))
        tensors |= {"x": cast(x, dtype=layer.dtype, out=x), "cos": tables[0], "sin": tables[1]}
        tensors |= self.weights.packed | {"indices": call.indices}
        super().__init__({0: tensors}, self.weights.unpacked)

    def output(self, results: Mapping[int, Tensors]) -> Array:
        return np.asarray(results[0]["o_dequant" if self._layer.int8_output else "o"])

    def _work_out(self, step: Step, inputs: Inputs, results: Tensors, progress: Progress) -> Expected:
        """Attention reads a cache that was filled here, so what storing its keys lost is known too."""
        if not isinstance(step.problem, Attention):
            return super()._work_out(step, inputs, results, progress)
        call = replace(self._call, q=inputs["q"].reshape(self._call.q.shape))
        parts = [results[name] for name in ("kv_norm", "k_rope") if name in results]
        new = saturated(call.cache, np.hstack([part.reshape(len(call.q), -1) for part in parts])[:, None])

        def originals(sequence: int) -> tuple[Array, Array]:
            keys = _with_last(self._past.originals(sequence)[0], new[call.token_range(sequence)])
            return keys, keys[..., : self._layer.kv_lora_rank]

        return expect_attention(
            call, originals, self._tokens, None, lambda share: progress("Checking attention", share)
        )

    def expect_output(self, progress: Progress) -> Expected:
        if self._expected is None:
            exact, stored = (self._reference(rounding, progress) for rounding in (False, True))
            tolerance = layer_tolerance(stored, exact, self._layer.post_dtype)
            self._expected = Expected(self._tokens, exact, stored, tolerance)
        return self._expected

    def _reference(self, rounding: bool, progress: Progress) -> Floats:
        """With `rounding`, keys are as the cache holds them; without, as they were before."""
        call, tensors, latent = self._call, self.tensors, self._layer.kv_lora_rank
        layer = MlaReference(self._layer, self.weights.named, rounding)
        owners = np.searchsorted(call.problem.q_lens.cumsum(), self._tokens, side="right")
        sequences = np.unique(owners).tolist()
        ranges = [call.token_range(sequence) for sequence in sequences]
        progress("Computing the whole layer's reference", rounding / 2)
        new = layer.keys(
            *(np.concatenate([tensors[name][own] for own in ranges]) for name in ("x", "cos", "sin"))
        )
        new = _through_cache(call.cache, new[:, None]) if rounding else new[:, None]

        def attend(q: Floats) -> Floats:
            out, first = np.zeros((*q.shape[:2], latent)), 0
            for sequence, own in zip(sequences, ranges, strict=True):
                progress("Computing the whole layer's reference", (rounding + first / len(new)) / 2)
                past = call.cache.read(call.slots(sequence)) if rounding else self._past.originals(sequence)
                count = own.stop - own.start
                keys = _with_last(past[0].astype(np.float64), new[first : first + count])
                options = call.reference_options(sequence, slice(None))
                for place in np.flatnonzero(owners == sequence):
                    queries = np.broadcast_to(q[place], (count, *q.shape[1:]))
                    token = [self._tokens[place] - own.start]
                    out[place] = reference.attention(
                        queries, keys, keys[..., :latent], tokens=token, **options
                    )[0]
                first += count
            return out

        x, cos, sin = (tensors[name][self._tokens] for name in ("x", "cos", "sin"))
        return layer.output(x, cos, sin, attend)


def _with_last(keys: Array, new: Array) -> Array:
    return np.concatenate([keys[: len(keys) - len(new)], new])


def _through_cache(like: KVCache, keys: Array) -> Array:
    """As a cache of this format holds them. The scatter step holds its encoder to the format's own bound."""
    plane = next(iter(like.planes.values()))
    one_page = like.spec.replace(page_size=len(keys))
    cache = empty_cache(one_page, 1, k_scale=plane.channel_scale, k_offset=plane.channel_offset)
    cache.write(np.arange(len(keys)), keys)
    return cache.read(np.arange(len(keys)))[0]
