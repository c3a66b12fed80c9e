"""A checkpoint on the kernels: its weights in one format, and the forward pass over a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilescope.kernels.arrays import F32, FLOAT_FORMATS, Array, aligned_zeros
from tilescope.kernels.cache import KVCache
from tilescope.kernels.native import isa, thread_count
from tilescope.kernels.weights import quantize
from tilescope.layers.llama import INT4_GROUP, head_steps, llama_steps
from tilescope.layers.step import Step
from tilescope.run.progress import Progress, quiet
from tilescope.run.replay import Replay
from tilescope.run.steps import Tensors, inputs_of, run_step
from tilescope.serving.checkpoint import Checkpoint
from tilescope.serving.step import ServedModel, reach
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import MATMUL_BITS, MatmulFormat
from tilescope.spec.rope import TRAINED_LENGTH, rope_tables, scaling_parameters

_KEPT_TOKENS = 64  # a step of up to this many keeps its buffers and validated calls, for the next like it
_KEPT_SHAPES = 16


@dataclass(frozen=True, eq=False)
class Feed:
    """The new tokens of one pass, one sequence after another."""

    tokens: list[int]
    positions: list[int]
    q_lens: list[int]
    kv_lens: list[int]
    tables: list[Array]  # [sequence, page] for each of the network's `windows`
    slots: list[Array]  # [token] likewise
    rows: list[int]  # tokens whose logits are wanted


class _Recording(NamedTuple):
    """The blocks of one step size, each reading the last one's result; and the buffers of their inputs."""

    blocks: list[Replay]
    x: Array
    cos: Array
    sin: Array


class Network:
    """A checkpoint's weights, ready for the kernels.

    `weights` is the format of the blocks' matrices: by default that of the checkpoint.
    Activations are float32, unless the format quantises them. The embeddings are never quantised.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: MatmulFormat | None = None,
        threads: int | None = None,
        progress: Progress = quiet,
        quantised_head: bool = False,
    ) -> None:
        if weights is not None and weights not in MATMUL_BITS:
            raise InputError(f"weights is {weights!r}; use one of {', '.join(MATMUL_BITS)}")
        self.checkpoint, self.model, self.threads = checkpoint, checkpoint.model, thread_count(threads)
        model, shape = self.model, (self.model.vocab_size, self.model.hidden_size)
        self._embeddings = checkpoint.tensor("model.embed_tokens.weight", shape)
        stored: Any = FLOAT_FORMATS[self._embeddings.dtype]
        self.weights: MatmulFormat = weights or stored
        self._head_format = self.weights if quantised_head or self.weights in FORMATS else stored
        head = self._embeddings if model.tied_embeddings else checkpoint.tensor("lm_head.weight", shape)
        self._head = {
            "w_norm": checkpoint.tensor("model.norm.weight", shape[1:]).astype(F32),
            "w_lm_head": _matrix(head, self._head_format),
        }
        if model.tied_embeddings and self._head_format == stored:
            self._embeddings = self._head["w_lm_head"]
        self._blocks = _load_blocks(checkpoint, self.weights, progress)
        self.kinds = [
            next(kind for kind in model.kinds if layer in kind.layers) for layer in range(model.layers)
        ]
        self.windows = tuple(dict.fromkeys(map(reach, ServedModel(model).table_kinds())))
        self._groups = [self.windows.index(reach(kind)) for kind in self.kinds]
        self._recordings: dict[Any, _Recording] = {}  # the most recently used comes last
        self._heads: dict[int, list[Step]] = {}

    @property
    def weight_bits(self) -> float:
        """The bits of a weight in the blocks' matrices, with its share of the scales."""
        matrices = [tensor for tensor in self._blocks[0].values() if len(tensor.shape) == 2]
        return float(8 * sum(w.nbytes for w in matrices) / sum(w.shape[0] * w.shape[1] for w in matrices))

    def checked_tokens(self, given: Sequence[int]) -> list[int]:
        tokens, vocabulary = np.asarray(given), len(self._embeddings)
        known = tokens.dtype.kind in "iu" and ((tokens >= 0) & (tokens < vocabulary)).all()
        if tokens.ndim != 1 or (tokens.size and not known):
            raise InputError(
                f"a prompt must be a list of token ids from 0 to {vocabulary - 1:,}; encode text first"
            )
        return list(tokens.tolist())

    def new_caches(self, pages: int, page_size: int, dtype: str, terms: Sequence[Any] = ()) -> list[KVCache]:
        """A cache for each layer. `terms` has each layer's per-channel scales, if it is to have any."""
        return [
            KVCache(pages, page_size, kind.kv_heads, kind.head_dim, dtype, **(terms[layer] if terms else {}))
            for layer, kind in enumerate(self.kinds)
        ]

    def forward(self, feed: Feed, caches: list[KVCache], watch: list[Tensors] | None = None) -> Array:
        """Stores the tokens' keys and values, and gives logits [rows, vocabulary].

        `watch` is given each layer's q, k and v, as attention meets them.
        """
        x, (cos, sin) = self._embeddings[feed.tokens].astype(F32), self._angles(feed.positions)
        lengths = {"q_lens": np.array(feed.q_lens), "kv_lens": np.array(feed.kv_lens)}
        places = [
            lengths | {"cache": cache, "block_table": feed.tables[group], "slots": feed.slots[group]}
            for cache, group in zip(caches, self._groups, strict=True)
        ]
        if len(x) <= _KEPT_TOKENS and watch is None:
            x = self._replay(x, cos, sin, places)
        else:
            for steps, weights, place in zip(self._steps(len(x)), self._blocks, places, strict=True):
                tensors = weights | place | {"x": x, "cos": cos, "sin": sin}
                x = self._run(steps, tensors)
                if watch is not None:
                    written = inputs_of(next(step for step in steps if step.name == "scatter"), tensors)
                    watch.append({"q": tensors["q"], "k": written["x"], "v": written["v"].copy()})
        rows = len(feed.rows)
        if not rows:
            return np.empty((0, len(self._embeddings)), F32)
        if rows not in self._heads:
            self._heads[rows] = head_steps(self.model, rows, self._head_format)
        return self._run(self._heads[rows], self._head | {"x": x[feed.rows]})

    def _run(self, steps: list[Step], tensors: Tensors) -> Array:
        for step in steps:
            result: Array = run_step(step, tensors, self.threads)
        return result

    def _steps(self, tokens: int) -> list[list[Step]]:
        """The steps of each block."""
        by_kind = {
            kind.name: llama_steps(self.model, kind, tokens, self.weights, self._blocks[kind.layers[0]])
            for kind in self.model.kinds
        }
        return [by_kind[kind.name] for kind in self.kinds]

    def _replay(self, x: Array, cos: Array, sin: Array, places: list[Tensors]) -> Array:
        """Runs the blocks through the calls that were recorded for this many tokens, or records them."""
        key = len(x), isa()
        if recording := self._recordings.pop(key, None):
            recording.x[...], recording.cos[...], recording.sin[...] = x, cos, sin
            for block, place in zip(recording.blocks, places, strict=True):
                block.tensors |= place
                block.run()
        else:
            recording = _Recording([], x, cos, sin)
            for steps, weights, place in zip(self._steps(len(x)), self._blocks, places, strict=True):
                recording.blocks.append(
                    Replay(steps, weights | place | {"x": x, "cos": cos, "sin": sin}, self.threads)
                )
                x = recording.blocks[-1].results["down"]
        self._recordings = dict([*self._recordings.items(), (key, recording)][-_KEPT_SHAPES:])
        return np.asarray(recording.blocks[-1].results["down"])

    def _angles(self, positions: list[int]) -> tuple[Array, Array]:
        rope = self.model.rope
        assert rope
        given = {TRAINED_LENGTH: self.model.max_context} | dict(rope.parameters)
        parameters = {name: given[name] for name in scaling_parameters(rope.scaling) if name in given}
        return rope_tables(positions, rope.dim, rope.theta, rope.scaling, rope.factor, **parameters)


def _load_blocks(checkpoint: Checkpoint, dtype: MatmulFormat, progress: Progress) -> list[Tensors]:
    """Like float matrices share one array, which is large enough to get the system's huge pages."""
    layers, blocks = checkpoint.model.layers, []
    stacks: dict[str, Array] = {}
    for layer in range(layers):
        progress("Loading the weights", layer / layers)
        blocks.append(block := dict(checkpoint.block(layer)))
        for name, tensor in block.items():
            if tensor.ndim == 2 and dtype in FORMATS:
                if name not in stacks:
                    stacks[name] = aligned_zeros(
                        "the weights", (layers, *tensor.shape), FORMATS[dtype].storage
                    )
                stacks[name][layer] = tensor
                block[name] = stacks[name][layer]
            else:
                block[name] = _matrix(tensor, dtype) if tensor.ndim == 2 else tensor.astype(F32)
    return blocks


def _matrix(weights: Array, dtype: MatmulFormat) -> Any:
    if dtype in FORMATS:
        aligned = aligned_zeros("the weights", weights.shape, FORMATS[dtype].storage)
        aligned[...] = weights
        return aligned
    bits = MATMUL_BITS[dtype][0]
    return quantize(weights, bits, INT4_GROUP, symmetric=False) if bits == 4 else quantize(weights, bits)
