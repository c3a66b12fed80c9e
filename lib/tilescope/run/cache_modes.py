"""The same attention on each way of storing its cache: bytes per token, error and time."""

from typing import Any

from tilescope.run.progress import Progress, quiet
from tilescope.run.sweep import Point, compare_variants
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError, check_type
from tilescope.spec.experiment import Experiment
from tilescope.spec.mla import MlaLayer

_PLAIN = {
    "cache": "paged",
    "dtype": "f16",
    "layout": "nd",
    "scaling": "token",
    "offset": False,
    "rope_dtype": None,
}


def cache_modes(problem: Attention | MlaLayer) -> dict[str, dict[str, Any]]:
    """The modes that suit a problem, by name, as fields for `Experiment.change`."""
    if isinstance(problem, MlaLayer):
        return _in_a_layer(cache_modes(problem.attention))
    modes: dict[str, dict[str, Any]] = {
        "f32": {"dtype": "f32"},
        "f16": {},
        "bf16": {"dtype": "bf16"},
        "f16 NZ": {"layout": "nz"},
        "fp8": {"dtype": "fp8"},
        "int8": {"dtype": "int8"},
        "int8 with offset": {"dtype": "int8", "offset": True},
        "int8 per channel": {"dtype": "int8", "scaling": "channel"},
        "int4": {"dtype": "int4"},
        "int4, keys per channel": {"dtype": "int4", "scaling": "key-channel"},
    }
    if not problem.shared_prefix:
        modes["f16 contiguous"] = {"cache": "contiguous"}
    if problem.window:
        modes["f16 ring"] = {"cache": "ring"}
    if problem.latent_dim and problem.latent_dim < problem.head_dim:
        modes["f16, rope apart"] = {"rope_dtype": "f16"}
        modes["f16 NZ, rope apart"] = {"layout": "nz", "rope_dtype": "f16"}
        modes["int8 NZ latent, f16 rope"] = {"dtype": "int8", "layout": "nz", "rope_dtype": "f16"}
    return {name: _PLAIN | fields for name, fields in modes.items()}


def _in_a_layer(modes: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """There, dtype is the working format, and rope columns that are kept apart have that format."""
    return {
        name.replace("f16 rope", "float rope"): {
            key: mode[key] for key in ("cache", "layout", "scaling", "offset")
        }
        | {"cache_dtype": mode["dtype"], "rope_apart": mode["rope_dtype"] is not None}
        for name, mode in modes.items()
        if mode["scaling"] != "key-channel"
    }


def compare_cache_modes(
    experiment: Experiment, *, measure: bool = True, progress: Progress = quiet
) -> list[Point]:
    """Every mode stores the same keys and values. Without `measure`, only size and simulated time."""
    check_type("experiment", experiment, Experiment, "make_experiment")
    if not isinstance(experiment.problem, Attention | MlaLayer):
        raise InputError(f"a {experiment.problem.op} has no cache; only attention has")
    return compare_variants(
        experiment, list(cache_modes(experiment.problem).items()), measure=measure, progress=progress
    )
