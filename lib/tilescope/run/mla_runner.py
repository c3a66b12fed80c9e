"""The MLA layer on a user's own weights and cache, step after step."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.check.call import empty_cache
from tilescope.kernels.arrays import Array, contiguous_floats, integers, is_float, numbers
from tilescope.kernels.cache import KVCache
from tilescope.kernels.native import isa, thread_count
from tilescope.layers.from_model import mla_fields
from tilescope.layers.mla_weights import mla_weights
from tilescope.layers.schedules import scheduled_steps
from tilescope.layers.step import Source, Step
from tilescope.run.replay import Replay
from tilescope.run.steps import Tensors, packed
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.mla import MlaLayer
from tilescope.spec.models import Model, Rope, load_model
from tilescope.spec.problem import Transfer
from tilescope.spec.rope import TRAINED_LENGTH, rope_tables, scaling_parameters
from tilescope.spec.schedule import Schedule

_KEPT_SHAPES = 4
_KEPT_ROWS = 1024  # tokens times heads; at DeepSeek-V3's widths their buffers take 13 MB


class MlaRunner:
    """`weights` are named as in the state_dict of Hugging Face's DeepseekV3Attention.

    The batch and the lengths in `layer` are not used: each call brings its own. docs/mla-layer.md has more.
    """

    def __init__(
        self,
        layer: MlaLayer,
        weights: Mapping[str, Any],
        rope: Rope | None = None,
        schedules: Mapping[str, Schedule] | None = None,
    ) -> None:
        if not isinstance(layer, MlaLayer):
            raise InputError(
                f"layer is a {type(layer).__name__}; give an MlaLayer, or use MlaRunner.from_model"
            )
        self._schedules = dict(schedules or {})
        for name, schedule in self._schedules.items():
            if name not in layer.OPERATIONS:
                raise InputError(f"the layer has no operation {name!r}: {suggest(name, layer.OPERATIONS)}")
            if not isinstance(schedule, Schedule):
                raise InputError(f"schedules[{name!r}] is a {type(schedule).__name__}; give a Schedule")
        self._layer, self._rope = layer, rope or Rope(dim=layer.rope_dim or 1)
        self._weights = packed(mla_weights(layer, weights))
        self._replays: dict[Any, Replay] = {}  # the most recently used comes last
        self._lock = threading.Lock()

    @classmethod
    def from_model(
        cls,
        model: str | Model,
        weights: Mapping[str, Any],
        schedules: Mapping[str, Schedule] | None = None,
        **fields: Any,
    ) -> "MlaRunner":
        """Shapes, scale and RoPE come from the model. `fields` set any others of MlaLayer, such as dtype."""
        model = model if isinstance(model, Model) else load_model(model)
        layer = MlaLayer(**mla_fields(model) | fields)
        if "longcat" in model.family:
            raise InputError(f"{model.name} scales its latents; fold that into the norms, and use MlaRunner")
        rope = next(kind.rope for kind in model.kinds if kind.mla)
        if rope is None:  # its rope columns are not turned
            return cls(layer, weights, Rope(dim=1, scaling="none"), schedules)
        parameters = {TRAINED_LENGTH: model.max_context} if model.max_context else {}
        rope = rope.replace(parameters=list((parameters | dict(rope.parameters)).items()))
        return cls(layer, weights, rope, schedules)

    @property
    def layer(self) -> MlaLayer:
        return self._layer

    def new_cache(self, pages: int, **channel_terms: Any) -> KVCache:
        """An empty cache in the layer's mode. Per-channel scaling takes `k_scale` and `k_offset`."""
        spec = self._layer.attention
        if spec.scaling == "channel" and "k_scale" not in channel_terms:
            raise InputError("scaling='channel' needs k_scale, one for each quantised column")
        return empty_cache(spec, pages, **channel_terms)

    def __call__(
        self,
        x: Any,
        cache: KVCache,
        block_table: Any,
        kv_lens: Any,
        q_lens: Any = None,
        *,
        cos: Any = None,
        sin: Any = None,
        indices: Any = None,
        threads: int | None = None,
    ) -> Array:
        """x [new tokens of all sequences, hidden] -> float32 of that shape. Adds those tokens to `cache`.

        The other arguments are as in `paged_attention`. `cos` and `sin` replace the layer's own tables.
        """
        layer, x = self._layer, numbers("x", x)
        if x.ndim != 2 or x.shape[1] != layer.hidden or not len(x) or not is_float(x):
            raise InputError(
                f"x is {x.dtype} of shape {x.shape}, but must be floats [tokens, {layer.hidden}]"
            )
        widths = 1, layer.kv_lora_rank + layer.rope_dim, layer.kv_lora_rank
        if (
            not isinstance(cache, KVCache)
            or (cache.spec.kv_heads, cache.spec.head_dim, cache.spec.latent_dim) != widths
        ):
            raise InputError(f"cache must be a KVCache with (kv_heads, head_dim, latent_dim) = {widths}")
        if (indices is None) != (layer.top_k is None):
            raise InputError(
                "a layer with top_k needs indices, and no other takes them; top_k=None sees every key"
            )
        if (cos is None) != (sin is None):
            raise InputError("cos and sin go together; give both or neither")

        tensors, positions = place_tokens(len(x), cache, block_table, kv_lens, q_lens)
        if cos is None and layer.rope_dim:
            cos, sin = self._tables(positions, tensors["kv_lens"].repeat(tensors["q_lens"].tolist()))
        floats = {"given": x}
        if layer.rope_dim:
            floats |= {"cos": numbers("cos", cos), "sin": numbers("sin", sin)}
        with self._lock:
            return self._run(floats, tensors | {"indices": indices}, thread_count(threads))

    def _run(self, floats: dict[str, Array], others: Tensors, threads: int) -> Array:
        """Decode repeats a few shapes, so their buffers and validated calls are kept."""
        tokens = len(floats["given"])
        key = (*((array.shape, array.dtype) for array in floats.values()), threads, isa())
        replay = self._replays.pop(key, None)
        if replay is None:
            buffers = {name: contiguous_floats(array)[0].copy() for name, array in floats.items()}
            replay = Replay(self._list_steps(tokens), buffers | self._weights | others, threads)
        else:
            for name, array in floats.items():
                replay.tensors[name][...] = array
            replay.tensors |= others
            replay.run()
        *_, output = replay.results.values()
        if tokens * self._layer.heads <= _KEPT_ROWS:
            del replay.tensors["cache"], replay.tensors["scatter"]  # the caller may want to free it
            replay.results["scatter"] = None
            self._replays = dict([*self._replays.items(), (key, replay)][-_KEPT_SHAPES:])
        return np.array(output)

    def _list_steps(self, tokens: int) -> list[Step]:
        """Only attention depends on the sequences' lengths, and it reads those from tensors."""
        layer = self._layer.replace(batch=1, q_len=tokens, kv_len=tokens, cache="paged")
        rounding = Transfer(rows=tokens, width=layer.hidden, dtype=layer.dtype)
        first = Step("x", "prolog", "Round to the working format", rounding, {"x": Source("given")})
        return [first, *scheduled_steps(layer, self._schedules, "cpu").values()]

    def _tables(self, positions: list[int], lengths: Array) -> tuple[Array, Array]:
        rope, dim = self._rope, self._layer.rope_dim
        if rope.scaling == "none":
            return rope_tables(np.zeros(len(positions)), dim)
        given = dict(rope.parameters) | {"length": lengths}
        parameters = {name: given[name] for name in scaling_parameters(rope.scaling) if name in given}
        try:
            return rope_tables(positions, dim, rope.theta, rope.scaling, rope.factor, **parameters)
        except InputError as error:
            raise InputError(f"{error}; pass cos and sin from rope_tables") from None


def place_tokens(
    tokens: int, cache: KVCache, block_table: Any, kv_lens: Any, q_lens: Any
) -> tuple[Tensors, list[int]]:
    """The tensors that say where the new tokens go, and each one's position.

    Decode has few tokens, and for so few, lists are several times as fast as arrays.
    """
    table, kv_lens = integers("block_table", block_table, 2), integers("kv_lens", kv_lens, 1)
    q_lens = integers("q_lens", [1] * len(kv_lens) if q_lens is None else q_lens, 1)
    if not len(table) == len(kv_lens) == len(q_lens):
        raise InputError(f"block_table has {len(table)} rows; kv_lens and q_lens need a length for each")
    size, pages = cache.page_size, cache.pages
    lengths = list(zip(kv_lens.tolist(), q_lens.tolist(), strict=True))
    room = min(table.shape[1] * size, MAX_LENGTH)
    if not all(0 <= new <= total <= room for total, new in lengths):
        raise InputError(
            f"kv_lens must include the new tokens, and fit the {room} slots of a row of block_table"
        )
    if (asked := sum(new for _, new in lengths)) != tokens:
        raise InputError(
            f"x has {tokens} tokens, but q_lens (1 for each sequence if not given) add up to {asked}"
        )
    places = [
        (row, position) for row, (total, new) in enumerate(lengths) for position in range(total - new, total)
    ]
    slots = [table.item(row, position // size) * size + position % size for row, position in places]
    if min(slots) < 0 or max(slots) >= pages * size or len(set(slots)) < tokens:
        raise InputError(f"block_table must give each new token a slot of its own, on pages 0 to {pages - 1}")
    tensors = {
        "cache": cache,
        "block_table": table,
        "kv_lens": kv_lens,
        "q_lens": q_lens,
        "slots": np.array(slots),
    }
    return tensors, [position for _, position in places]
