"""What the collectives are called, and how sizes are shared out among devices."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Literal

from tilescope.spec.errors import InputError

MAX_DEVICES = 256
Collective = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "send"]
Algorithm = Literal["ring", "direct"]
LinkFormat = Literal["f32", "f16", "bf16", "int8"]


def even_shares(total: int, parts: int) -> tuple[int, ...]:
    """The first ones are larger by one, if `parts` does not divide `total`."""
    return tuple(total // parts + (part < total % parts) for part in range(parts))


def spans(shares: tuple[int, ...], start: int = 0) -> list[slice]:
    """One after another."""
    return [slice(*ends) for ends in pairwise(accumulate(shares, initial=start))]


def check_split(devices: int, sizes: Mapping[str, int], kv_heads: int = 1, name: str = "devices") -> None:
    """Each of `sizes` must divide evenly. KV heads may instead be copied, each to equally many devices."""

    def trouble(count: int) -> str:
        uneven = [f"{size:,} {what}" for what, size in sizes.items() if size % count]
        return " and ".join(uneven + [f"{kv_heads} KV heads"] * bool(kv_heads % count and count % kv_heads))

    if found := trouble(devices):
        working = [str(count) for count in range(1, MAX_DEVICES + 1) if not trouble(count)]
        raise InputError(
            f"{found} cannot be shared evenly among {devices} devices; {name} may be {', '.join(working)}"
        )
