"""Work that is split over several devices, as a value. layers/devices.py gives each device its list."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from tilescope.spec.errors import InputError
from tilescope.spec.formats import FloatName
from tilescope.spec.limits import MAX_DIMENSION, MAX_HEADS, MAX_LENGTH, MAX_WIDTH
from tilescope.spec.links import MAX_DEVICES, Algorithm, LinkFormat, check_split
from tilescope.spec.problem import MatmulFormat, working_format
from tilescope.spec.value import Value, knob

MAX_CHUNKS = 64
MAX_RING = 64
Scheme = Literal[
    "tensor", "sequence", "ring", "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul", "grid"
]
_BLOCKS = ("tensor", "sequence")
_MATMULS = ("matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul", "grid")
SCHEMES_WITH = {
    **dict.fromkeys(("heads", "kv_heads", "head_dim"), (*_BLOCKS, "ring")),
    **dict.fromkeys(("hidden", "inner", "algorithm"), (*_BLOCKS, *_MATMULS)),
    "chunks": _MATMULS,
    "gatherers": ("grid",),
}


class ShardedLayer(Value):
    """A transformer block, causal attention or one matmul, by `scheme`. The tokens are one sequence."""

    # Every operation that the layer may have, with the `op` of its problem.
    OPERATIONS: ClassVar[dict[str, str]] = {
        "norm": "row", "all_gather": "transfer", "qkv": "matmul", "attend": "attention", "o": "matmul",
        "mlp_norm": "row", "gate_up": "matmul", "swiglu": "row", "down": "matmul", "matmul": "matmul",
        "all_reduce": "transfer", "reduce_scatter": "transfer", "send": "transfer", "merge": "transfer",
    }  # fmt: skip
    MAIN: ClassVar[tuple[str, ...]] = ("matmul", "qkv", "o", "gate_up", "down")

    op: Literal["devices"] = "devices"
    scheme: Scheme = knob(
        "tensor", "A block, tensor or sequence parallel; ring attention; or one matmul beside its collective"
    )
    devices: int = knob(4, "Devices that share the work", ge=1, le=MAX_DEVICES)
    tokens: int = knob(128, "Tokens in the batch", ge=1, le=MAX_LENGTH)
    hidden: int = knob(256, "Width of the layer's input and output", ge=1, le=MAX_DIMENSION)
    inner: int = knob(
        512, "Inner width of the MLP; the outputs of a single matmul", ge=1, le=MAX_DIMENSION // 2
    )
    heads: int = knob(8, "Query heads", ge=1, le=MAX_HEADS)
    kv_heads: int = knob(4, "Heads in the cache", ge=1, le=MAX_HEADS)
    head_dim: int = knob(32, "Width of a head", ge=1, le=MAX_WIDTH)
    dtype: MatmulFormat = knob("bf16", "A float format, or the bits of weights and activations")
    chunks: int = knob(
        1, "Pieces of the tokens; one is sent while the next is multiplied", ge=1, le=MAX_CHUNKS
    )
    gatherers: int = knob(2, "grid: devices along the axis that gathers; the other one reduces", ge=1)
    algorithm: Algorithm = knob("ring", "Pieces go round a ring, or direct to every device at once")
    link_dtype: LinkFormat | None = knob(None, "Format on the links; the working one if not given")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.chunks > 1 and not self.uses("chunks"):
            raise InputError(f"chunks is for the schemes {', '.join(_MATMULS)}; leave it out")
        if self.uses("heads") and self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.scheme in _BLOCKS:
            check_split(self.devices, {"heads": self.heads, "inner columns": self.inner}, self.kv_heads)
        elif self.scheme == "grid":
            self._check_grid()
        elif self.scheme == "all_gather_matmul":
            check_split(self.devices, {"outputs": self.inner})
        elif self.scheme != "ring":
            check_split(self.devices, {"inputs": self.hidden})
        elif self.devices > MAX_RING:
            raise InputError(f"devices is {self.devices}, but a ring may have at most {MAX_RING}")
        least = self.chunks * (1 if self.scheme in ("tensor", "matmul_all_reduce") else self.devices)
        if self.tokens < least:
            raise InputError(
                f"tokens is {self.tokens:,}, too few for these devices and chunks; give at least {least:,}"
            )
        return self

    def _check_grid(self) -> None:
        def works(devices: int, gatherers: int) -> bool:
            return not (devices % gatherers or self.inner % gatherers or self.hidden % (devices // gatherers))

        if works(self.devices, self.gatherers):
            return
        counts = range(1, MAX_DEVICES + 1)
        fixes = {
            "gatherers": [count for count in counts if works(self.devices, count)],
            "devices": [count for count in counts if works(count, self.gatherers)],
        }
        if not any(fixes.values()):
            fixes = {"with gatherers=1, devices": [count for count in counts if works(count, 1)]}
        offers = [f"{name} may be {', '.join(map(str, found))}" for name, found in fixes.items() if found]
        raise InputError(
            f"gatherers ({self.gatherers}) must divide devices ({self.devices}) and inner ({self.inner:,}), "
            f"and devices / gatherers must divide hidden ({self.hidden:,}); {'; or '.join(offers)}"
        )

    def uses(self, name: str) -> bool:
        """Whether a field means anything for this scheme."""
        return self.scheme in SCHEMES_WITH.get(name, [self.scheme])

    @property
    def axes(self) -> tuple[int, int]:
        """Of a single matmul: the devices that share its outputs, and those that share its inputs."""
        gatherers = {"grid": self.gatherers, "all_gather_matmul": self.devices}.get(self.scheme, 1)
        return gatherers, self.devices // gatherers

    @property
    def working(self) -> FloatName:
        return working_format(self.dtype)
