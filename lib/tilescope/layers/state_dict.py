"""A user's named weights, held against the shapes that a layer needs."""

from collections.abc import Collection, Mapping
from typing import Any

from tilescope.kernels.arrays import Array, is_float, numbers
from tilescope.spec.errors import InputError, suggest


def named_arrays(weights: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(weights, Mapping):
        raise InputError(
            f"weights is a {type(weights).__name__}; give a dict of arrays, such as a state_dict"
        )
    return {str(name): numbers(name, array) for name, array in weights.items()}


def check_weights(
    given: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], coded: Collection[str] = ()
) -> None:
    """All are floats, but for those that are `coded`."""
    if unknown := given.keys() - shapes.keys():
        raise InputError(f"this layer has no weight {min(unknown)!r}: {suggest(min(unknown), shapes)}")
    for name, shape in shapes.items():
        if name not in given or given[name].shape != shape:
            found = f"has shape {given[name].shape}" if name in given else "is missing"
            raise InputError(f"{name} {found}; this layer needs one of shape {shape}")
        if not is_float(given[name]) and name not in coded:
            raise InputError(
                f"{name} has dtype {given[name].dtype}; give floats, or int8 for an int8 projection"
            )
