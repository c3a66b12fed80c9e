"""See and tune how LLM kernels are tiled. Names load on first use, so importing this costs nothing."""

from importlib import import_module
from typing import Any

_MODULES = {
    "spec.errors": ["InputError"],
    "spec.problem": ["Attention", "Matmul", "RowOp", "Transfer"],
    "spec.schedule": ["Schedule"],
    "spec.masks": ["BlockSparse", "alibi_slopes", "logn_factors", "tree_mask"],
    "spec.layouts": ["from_nz", "to_nz"],
    "kernels.cache": ["KVCache"],
    "kernels.attention": ["paged_attention"],
    "kernels.merge": ["merge_states"],
    "kernels.weights": ["PackedWeights", "quantize"],
    "kernels.matmul": ["matmul"],
    "kernels.native": ["isa", "isas", "record_trace", "use_isa"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilescope' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"tilescope.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
