"""What each cache and weight format costs a real model, and the Q, K and V that a layer really meets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.numpy

from tilescope.check.reference import softmax
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.run.progress import Progress, quiet
from tilescope.run.steps import Tensors
from tilescope.serving.checkpoint import Checkpoint
from tilescope.serving.network import Feed, Network
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import MatmulFormat
from tilescope.spec.saving import save_bytes

MAX_TOKENS = 4096  # of a text that is scored or watched
_PIECE = 256  # tokens whose logits are held at once
_PAGE_SIZE = 16
_PER_CHANNEL = ", keys per channel"
CACHE_FORMATS = (*FORMATS, f"int8{_PER_CHANNEL}", f"int4{_PER_CHANNEL}")
_CALIBRATION_MARGIN = 1.1  # other text reaches a little further than the calibration's


@dataclass(frozen=True)
class Quality:
    """Against f32 weights and an f32 cache. Only one of the two is changed at a time."""

    part: str  # "cache" or "weights"
    format: str
    bits: float  # of a stored value; a cache's include its scales
    perplexity: float
    kl_divergence: float  # mean over positions, in nats, from the f32 model's distribution
    same_top: float  # share of positions with the same likeliest token


def sample_texts() -> tuple[str, str]:
    """The passage that is scored by default, and another on which per-channel scales are calibrated."""
    scored, calibration = (
        Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").split("\n---\n")
    )
    return scored, calibration


def logits_of(
    network: Network, tokens: Sequence[int], caches: list[KVCache] | None = None
) -> Iterator[Array]:
    """At every position of one sequence, a piece at a time. Each token attends through the cache."""
    caches = caches or _caches(network, tokens, "f32")
    for start in range(0, len(tokens), _PIECE):
        end = min(start + _PIECE, len(tokens))
        yield network.forward(_feed(network, tokens, start, end, list(range(end - start))), caches)


def watch_layers(network: Network, tokens: Sequence[int]) -> list[Tensors]:
    """Each layer's q, k and v, [token, head, width], after RoPE."""
    watched: list[Tensors] = []
    network.forward(_feed(network, tokens, 0, len(tokens), []), _caches(network, tokens, "f32"), watched)
    return watched


def layer_tensors(network: Network, tokens: Sequence[int], layer: int) -> dict[str, Array]:
    """As an experiment's `tensors` file holds them."""
    if not 0 <= layer < network.model.layers:
        raise InputError(
            f"layer is {layer}, but {network.model.name} has layers 0 to {network.model.layers - 1}"
        )
    return watch_layers(network, tokens)[layer] | {"scale": np.array(network.kinds[layer].scale)}


def save_layer(network: Network, tokens: Sequence[int], layer: int, path: Path) -> None:
    save_bytes(path, safetensors.numpy.save(layer_tensors(network, tokens, layer)))


def compare_formats(
    checkpoint: Checkpoint,
    tokens: Sequence[int],
    calibration: Sequence[int],
    caches: Sequence[str] = CACHE_FORMATS,
    weights: Sequence[MatmulFormat] = get_args(MatmulFormat),
    threads: int | None = None,
    progress: Progress = quiet,
) -> list[Quality]:
    exact = Network(checkpoint, "f32", threads, progress)
    reference = list(logits_of(exact, tokens))
    keys = [layer["k"] for layer in watch_layers(exact, calibration)]
    found: list[Quality] = []
    for name in caches:
        progress(f"Cache in {name}", len(found) / (len(caches) + len(weights)))
        dtype = name.removesuffix(_PER_CHANNEL)
        stored = _caches(exact, tokens, dtype, [_key_terms(layer, dtype) for layer in keys if dtype != name])
        spec = stored[0].spec
        bits = 8 * spec.bytes_per_token / (spec.kv_heads * (spec.head_dim + spec.value_dim))
        found.append(
            Quality("cache", name, bits, *_score(tokens, reference, logits_of(exact, tokens, stored)))
        )
    del exact
    for dtype in weights:
        progress(f"Weights in {dtype}", len(found) / (len(caches) + len(weights)))
        network = Network(checkpoint, dtype, threads)
        scores = _score(tokens, reference, logits_of(network, tokens))
        found.append(Quality("weights", dtype, network.weight_bits, *scores))
    return found


def _score(
    tokens: Sequence[int], reference: list[Array], pieces: Iterator[Array]
) -> tuple[float, float, float]:
    surprise, divergence, same = 0.0, 0.0, 0
    for position, (exact, ours) in enumerate(
        zip(chain(*reference), chain.from_iterable(pieces), strict=True), 1
    ):
        (chances, _), (exact_sum, our_sum) = softmax(np.array([exact, ours], np.float64))
        surprise += float(our_sum - ours[tokens[position]]) if position < len(tokens) else 0
        divergence += float((chances * (exact - ours)).sum() - exact_sum + our_sum)
        same += int(exact.argmax() == ours.argmax())
    return float(np.exp(surprise / (position - 1))), max(divergence / position, 0.0), same / position


def _key_terms(keys: Array, dtype: str) -> dict[str, Any]:
    """Each channel's range is spread over the codes."""
    low, high, codes = keys.min(axis=0), keys.max(axis=0), FORMATS[dtype]
    scale = np.maximum(_CALIBRATION_MARGIN * (high - low) / (codes.highest - codes.lowest), 1e-10)
    return {"k_scale": scale, "k_offset": (low + high - scale * (codes.lowest + codes.highest)) / 2}


def _caches(network: Network, tokens: Sequence[int], dtype: str, terms: Sequence[Any] = ()) -> list[KVCache]:
    most = min(MAX_TOKENS, network.model.max_context or MAX_TOKENS)
    if not 2 <= len(tokens) <= most:
        raise InputError(f"the text has {len(tokens):,} tokens; give from 2 to {most:,}")
    return network.new_caches(-(-len(tokens) // _PAGE_SIZE), _PAGE_SIZE, dtype, terms)


def _feed(network: Network, tokens: Sequence[int], start: int, end: int, rows: list[int]) -> Feed:
    """The sequence lies on the cache's pages in order, so a token's slot is its position."""
    table, groups = np.arange(-(-end // _PAGE_SIZE))[None], len(network.windows)
    positions, ids = np.arange(start, end), network.checked_tokens(tokens[start:end])
    return Feed(ids, positions.tolist(), [end - start], [end], [table] * groups, [positions] * groups, rows)
