"""`tilescope model`: a model's kinds of attention layer, its matmuls, and the size of its KV cache."""

from itertools import pairwise
from typing import Any

from tilescope.app.terminal import Switch, print_json
from tilescope.spec.lengths import parse_integer
from tilescope.spec.models import MODEL_PRESETS, LayerKind, Model, load_model

DEFAULT_CONTEXT = 8192


def model(model: str | None = None, /, *, context: str = str(DEFAULT_CONTEXT), json: Switch = False) -> None:
    """Show a model's kinds of attention layer, its matmuls and the size of its KV cache.

    Parameters
    ----------
    model
        A preset, a config.json, its folder, or a Hub name. Without one, the presets are listed.
    context
        Tokens in the one sequence whose cache is sized, such as 4096 or 128k.
    json
        Print JSON.
    """
    if model is None:
        if json:
            print_json(list(MODEL_PRESETS))
        else:
            print(*MODEL_PRESETS, sep="\n")
        return
    found, tokens = load_model(model), parse_integer("context", context)
    if json:
        print_json(_summary(found, tokens))
    else:
        print(_report(found, tokens))


def _summary(model: Model, context: int) -> dict[str, Any]:
    return {
        "q_heads": model.kind().heads,
        "kv_heads": model.kind().kv_heads,
        "window": model.window,
        "context": context,
        "kv_bytes_per_token": model.kv_bytes_per_token,
        "kv_bytes": model.kv_bytes(context),
        **model.model_dump(exclude={"kinds"}),
        "kinds": [
            kind.model_dump()
            | {"kv_bytes_per_token": kind.kv_bytes_per_token, "kv_bytes": kind.kv_bytes(context)}
            for kind in model.kinds
        ],
        "matmuls": model.matmuls,
    }


def _report(model: Model, context: int) -> str:
    total = model.kv_bytes(context)
    rounded = f"{total / 2**30:,.1f} GiB" if total >> 30 else f"{total / 2**20:,.1f} MiB"
    rows = [["kind", "layers", "q heads", "KV heads", "QK width", "V width", "mask", "bytes/token"]]
    for kind in model.kinds:
        sizes = (len(kind.layers), kind.heads, kind.kv_heads, kind.head_dim, kind.v_dim)
        rows.append([kind.name, *map(str, sizes), kind.mask, f"{kind.kv_bytes_per_token:,}"])
    notes = [f"{kind.name}: {'; '.join(_details(kind))}" for kind in model.kinds]
    if model.recurrent_layers:
        notes.append(
            f"{len(model.recurrent_layers)} recurrent layers keep a state of fixed size, not counted."
        )
    if experts := model.experts:
        shared = f", and shared ones of width {experts.shared_size:,}" if experts.shared_size else ""
        notes.append(
            f"experts: {experts.per_token} of {experts.count} for each token, "
            f"of width {experts.intermediate_size:,}{shared}; layers {_indices(experts.layers)}"
        )
    if model.max_context and context > model.max_context:
        notes.append(f"The config declares a context of only {model.max_context:,} tokens.")
    attending = sum(len(kind.layers) for kind in model.kinds)
    some = f" ({attending} with attention)" if attending < model.layers else ""
    return "\n".join(
        [
            f"{model.name}: {model.layers} layers{some}, hidden size {model.hidden_size}",
            "",
            *_table(rows),
            "",
            *notes,
            "",
            *_table(
                [["matmul", "n", "k"], *([name, str(n), str(k)] for name, (n, k) in model.matmuls.items())]
            ),
            "",
            f"16-bit KV cache: {model.kv_bytes_per_token:,} bytes per token; "
            f"{total:,} bytes ({rounded}) for one sequence of {context:,} tokens",
        ]
    )


def _details(kind: LayerKind) -> list[str]:
    """What the table has no column for."""
    details = [kind.sharing.upper(), f"layers {_indices(kind.layers)}", f"scale {kind.scale:.4g}"]
    if kind.mla:
        details.append(f"absorbed, so a key is latent {kind.mla.kv_lora_rank} + rope {kind.mla.rope_dim}")
    optional = {
        f"soft cap {kind.softcap}": kind.softcap,
        "sinks": kind.sinks,
        "ALiBi": kind.alibi,
        f"LogN past {kind.logn}": kind.logn,
        f"the bytes include the indexer's {kind.index_dim}-wide keys": kind.index_dim,
        f"{len(kind.shared_layers)} layers read another's cache": kind.shared_layers,
    }
    return details + [text for text, applies in optional.items() if applies]


def _indices(layers: tuple[int, ...]) -> str:
    """Layer numbers in runs, such as "0-31", "1, 3, ..., 41" or "0-4, 6-10, 12-16, ..., 60-61"."""
    breaks = [0, *(at for at in range(1, len(layers)) if layers[at] > layers[at - 1] + 1), len(layers)]
    runs = [
        f"{layers[start]}-{layers[stop - 1]}" if stop > start + 1 else str(layers[start])
        for start, stop in pairwise(breaks)
    ]
    return ", ".join(runs if len(runs) <= 6 else [*runs[:3], "...", runs[-1]])


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if title in ("kind", "mask", "matmul") else str.rjust for title in rows[0]]
    return [
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligns, strict=True))
        for row in rows
    ]
