"""The cos and sin tables of rotary position embedding, with the ways of extending a model's context."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.limits import MAX_WIDTH

Floats = NDArray[np.float64]

TRAINED_LENGTH = "original_max_position_embeddings"
_PARAMETERS = {  # by their config keys
    "default": (),
    "linear": (),
    "dynamic": (TRAINED_LENGTH, "length"),
    "yarn": (
        TRAINED_LENGTH,
        "beta_fast",
        "beta_slow",
        "truncate",
        "mscale",
        "mscale_all_dim",
        "attention_factor",
    ),
    "llama3": (TRAINED_LENGTH, "low_freq_factor", "high_freq_factor"),
    "longrope": (TRAINED_LENGTH, "length", "short_factor", "long_factor", "attention_factor"),
}
_MAX_ANGLES = 1 << 28


def rope_tables(
    positions: ArrayLike,
    dim: int,
    theta: float = 10000.0,
    scaling: str = "default",
    factor: float = 1.0,
    **parameters: Any,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """cos and sin, each [*positions, dim / 2]. Angles are float64, so that late positions lose nothing.

    `parameters` are the scaling method's, under their config keys. docs/rows.md lists them.
    """
    if not isinstance(scaling, str) or scaling not in _PARAMETERS:
        raise InputError(f"unknown RoPE scaling {scaling!r}: {suggest(scaling, _PARAMETERS)}")
    if unknown := parameters.keys() - set(known := _PARAMETERS[scaling]):
        raise InputError(f"{scaling} scaling takes {', '.join(known) or 'no parameters'}; not {min(unknown)}")
    if not isinstance(dim, int | np.integer) or not 2 <= dim <= MAX_WIDTH or dim % 2:
        raise InputError(f"dim is {dim!r}; give an even number from 2 to {MAX_WIDTH}")
    try:
        at = np.asarray(positions, np.float64)[..., None]
        if not (theta > 1 and factor > 0 and np.isfinite(at).all() and at.size * dim <= _MAX_ANGLES):
            raise ValueError(
                f"give theta above 1, a positive factor and up to {_MAX_ANGLES // dim:,} positions"
            )
        with np.errstate(divide="raise", invalid="raise"):
            frequencies, gain = _frequencies(at, int(dim), theta, scaling, factor, parameters)
            angles = at * frequencies
    except KeyError as missing:
        raise InputError(f"{scaling} scaling needs {missing.args[0]}") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise InputError(f"these RoPE settings give no table: {error}") from None
    return (gain * np.cos(angles)).astype(np.float32), (gain * np.sin(angles)).astype(np.float32)


def scaling_parameters(scaling: str) -> tuple[str, ...]:
    return _PARAMETERS.get(scaling, ())


def _frequencies(
    at: Floats, dim: int, theta: float, scaling: str, factor: float, given: dict[str, Any]
) -> tuple[Floats, float]:
    """Radians for each position and pair, and what both tables are multiplied by."""
    exponents = np.arange(0, dim, 2) / -dim
    plain = theta**exponents
    if scaling in ("default", "linear"):
        return plain / (factor if scaling == "linear" else 1), 1.0
    trained = given[TRAINED_LENGTH]
    if scaling == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        turns = trained * plain / (2 * math.pi)
        kept = ((turns - low) / max(high - low, 1e-9)).clip(0, 1)
        return plain * (kept + (1 - kept) / factor), 1.0
    if scaling == "yarn":
        kept = _yarn_kept(dim, theta, trained, given)
        return plain * (kept + (1 - kept) / factor), given.get("attention_factor") or _yarn_gain(
            factor, given
        )

    length = np.asarray(given.get("length", at.max(initial=0) + 1), np.float64)[..., None]
    if scaling == "dynamic":
        stretch = factor * np.maximum(length, trained) / trained - (factor - 1)
        return (theta * stretch ** (dim / max(dim - 2, 1))) ** exponents, 1.0
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    divisors = np.where(length > trained, given["long_factor"], given["short_factor"])
    return plain / divisors, given.get("attention_factor") or gain


def _yarn_kept(dim: int, theta: float, trained: float, given: dict[str, Any]) -> Floats:
    """1 for pairs that turn often within the trained length, falling to 0 for those that hardly turn."""

    def pair_with(turns: float) -> float:
        return dim * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(theta))

    first, last = pair_with(given.get("beta_fast") or 32), pair_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return np.asarray(1 - ((np.arange(dim // 2) - first) / (last - first or 1e-3)).clip(0, 1))


def _yarn_gain(factor: float, given: dict[str, Any]) -> float:
    """MLA models move mscale_all_dim's part of it into the softmax scale."""
    growth = 0.1 * math.log(max(factor, 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return float((1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"]))
    return 1 + growth
