"""A problem in one line, in the names of its flags."""

from tilescope.spec.field_text import to_text
from tilescope.spec.layers import Layer
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Problem

_ALWAYS_SHOWN = (  # in this order, before the others
    *("scheme", "kind", "collective", "devices", "m", "n", "k", "rows", "width"),
    *("tokens", "experts", "per_token", "batch", "kv_len", "q_len", "heads", "kv_heads", "head_dim"),
    *("hidden", "inner", "dtype", "page_size"),
)


def problem_text(problem: Problem | Layer) -> str:
    """Its sizes, and every other field that is not at its default."""
    fields = problem.model_dump()
    uses = getattr(problem, "uses", lambda name: True)
    shown = {name: fields[name] for name in _ALWAYS_SHOWN if fields.get(name) is not None and uses(name)}
    shown |= problem.model_dump(exclude_defaults=True)
    if shown.get("cache") == "contiguous":  # a page is then a whole sequence
        del shown["page_size"]
    attention = problem.attention if isinstance(problem, MlaLayer) else problem
    if isinstance(attention, Attention):
        for name, lens in (("kv_len", attention.kv_lens), ("q_len", attention.q_lens)):
            if isinstance(shown[name], tuple) and len(lens) > 8:
                shown[name] = f"{lens.min()}..{lens.max()}"
    if "scale" in shown:
        shown["scale"] = f"{shown['scale']:.5g}"
    return " ".join([problem.op, *(f"{name}={to_text(value)}" for name, value in shown.items())])
