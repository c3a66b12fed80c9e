"""A model's shapes as one device of several holds them."""

from tilescope.spec.links import check_split, even_shares
from tilescope.spec.models import LayerKind, Model

_WHOLE = ("q_down", "kv_down")  # MLA's latents are needed by every head


def shard_model(model: Model, devices: int) -> Model:
    """Under tensor parallelism. Heads, inner widths and the vocabulary are divided, experts' included.

    A device keeps at least one KV head. MLA has only one, so every device holds that whole cache.
    """
    if devices == 1:
        return model
    for kind in model.kinds:
        check_split(devices, {"heads": kind.heads}, kind.kv_heads, "tensor_parallel")

    def share(size: int | None) -> int | None:
        return size and even_shares(size, devices)[0]

    experts = model.experts and model.experts.replace(
        intermediate_size=share(model.experts.intermediate_size), shared_size=share(model.experts.shared_size)
    )
    return model.replace(
        kinds=[_shard_kind(kind, devices) for kind in model.kinds],
        intermediate_size=share(model.intermediate_size),
        vocab_size=share(model.vocab_size),
        experts=experts,
    )


def _shard_kind(kind: LayerKind, devices: int) -> LayerKind:
    kv_heads, matmuls = max(kind.kv_heads // devices, 1), []
    rank = next((k for name, _, k in kind.matmuls if name == "q_up"), 0)  # of compressed queries
    for name, n, k in kind.matmuls:
        if name == "o":
            k //= devices
        elif name == "qkv":
            copies = kv_heads * devices - kind.kv_heads  # of KV heads, where there are too few to go round
            n = rank + (n - rank + copies * (kind.head_dim + kind.v_dim)) // devices
        elif name not in _WHOLE:
            n //= devices
        matmuls.append((name, n, k))
    return kind.replace(heads=kind.heads // devices, kv_heads=kv_heads, matmuls=matmuls)
