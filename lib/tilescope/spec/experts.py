"""A mixture-of-experts block as a value. layers/experts.py turns it into a list of problems."""

import math
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from tilescope.spec.errors import InputError
from tilescope.spec.formats import FloatName
from tilescope.spec.limits import MAX_BATCH, MAX_DIMENSION
from tilescope.spec.links import MAX_DEVICES, Algorithm, LinkFormat, check_split
from tilescope.spec.problem import MatmulFormat, working_format
from tilescope.spec.value import Value, knob

MAX_SCORES = 1 << 24  # tokens times experts, in a layer


class Router(Value):
    """How a token's logits choose its experts, and weigh them."""

    experts: int = knob(16, "Routed experts", ge=1, le=MAX_BATCH)
    per_token: int = knob(2, "Experts that a token is sent to", ge=1, le=MAX_BATCH)
    scoring: Literal["softmax", "sigmoid"] = knob("softmax", "How logits become scores")
    groups: int = knob(1, "Equal groups of neighbouring experts", ge=1, le=MAX_BATCH)
    top_groups: int | None = knob(None, "Groups from which a token may choose; all if not given", ge=1)
    group_best: int = knob(1, "A group scores the sum of this many of its best experts", ge=1)
    normalise: bool = knob(True, "A token's gates are divided by their sum")
    gate_scale: float = knob(1.0, "The gates are then multiplied by this", gt=0, le=1e6)

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        size, rest = divmod(self.experts, self.groups)
        if rest:
            working = [str(count) for count in range(1, self.experts + 1) if self.experts % count == 0]
            raise InputError(f"groups must divide the {self.experts} experts; it may be {', '.join(working)}")
        open_groups = self.top_groups or self.groups
        for name, most, what in (
            ("top_groups", self.groups, "groups"),
            ("group_best", size, "experts in a group"),
            ("per_token", open_groups * size, "experts that a token may choose from"),
        ):
            if (getattr(self, name) or 0) > most:
                raise InputError(f"{name} is {getattr(self, name)}, but may be at most the {most} {what}")
        return self


class ExpertsLayer(Router):
    """x [tokens, hidden] -> [tokens, hidden]. A mixture-of-depths block also adds x itself."""

    # Every operation that the layer may have, with the `op` of its problem.
    OPERATIONS: ClassVar[dict[str, str]] = {
        "depth_score": "matmul", "depth_select": "transfer", "router": "matmul", "route": "row",
        "dispatch": "transfer", "send_out": "transfer", "regroup": "transfer",
        "gate_up": "matmul", "swiglu": "row", "down": "matmul",
        "ungroup": "transfer", "send_back": "transfer",
        "shared_up": "matmul", "shared_act": "row", "shared_down": "matmul",
        "combine": "transfer", "depth_add": "transfer",
    }  # fmt: skip
    MAIN: ClassVar[tuple[str, ...]] = ("gate_up", "down")  # these take the experiment's own schedule

    op: Literal["experts"] = "experts"
    tokens: int = knob(64, "Tokens in the batch", ge=1, le=MAX_DIMENSION)
    hidden: int = knob(256, "Width of the layer's input and output", ge=1, le=MAX_DIMENSION)
    inner: int = knob(192, "Inner width of one expert", ge=1, le=MAX_DIMENSION // 2)
    shared_inner: int = knob(0, "Inner width of all the shared experts together", ge=0, le=MAX_DIMENSION // 2)
    dtype: MatmulFormat = knob("bf16", "A float format, or the bits of weights and activations")
    skew: float = knob(
        0.0, "Spread of the experts' popularity, against 1 for a token's own liking", ge=0, le=4
    )
    expert_capacity: float | None = knob(
        None, "An expert drops its tokens past this many times an even share", gt=0, le=MAX_BATCH
    )
    capacity: float | None = knob(
        None, "Mixture of depths: the share of the tokens that enter; the rest pass unchanged", gt=0, le=1
    )
    threshold: float | None = knob(
        None, "Mixture of depths, for decoding: a token enters if its own score is above this"
    )
    devices: int = knob(1, "Devices that share the work", ge=1, le=MAX_DEVICES)
    algorithm: Algorithm = knob("direct", "Pieces go round a ring, or direct to every device at once")
    link_dtype: LinkFormat | None = knob(None, "Format on the links; the working one if not given")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tokens * self.experts > MAX_SCORES:
            raise InputError(f"tokens may be at most {MAX_SCORES // self.experts:,} with this many experts")
        if self.capacity is not None and self.threshold is not None:
            raise InputError("capacity and threshold both choose the tokens that enter; give one")
        check_split(self.devices, {"experts": self.experts})
        if self.devices > self.tokens:
            raise InputError(f"each of {self.devices} devices needs a token; give at least that many tokens")
        if self.devices > 1 and (self.has_depths or self.expert_capacity):
            raise InputError("capacity, threshold and expert_capacity look at the whole batch; use 1 device")
        return self

    def uses(self, name: str) -> bool:
        """Whether a field means anything, given the others."""
        if name in ("top_groups", "group_best"):
            return self.groups > 1
        return self.devices > 1 or name not in ("algorithm", "link_dtype")

    @property
    def has_depths(self) -> bool:
        return self.capacity is not None or self.threshold is not None

    @property
    def working(self) -> FloatName:
        return working_format(self.dtype)

    def expert_limit(self, tokens: int) -> int | None:
        """The most of so many routed tokens that one expert takes."""
        if self.expert_capacity is None:
            return None
        return max(1, math.ceil(round(self.expert_capacity * tokens * self.per_token / self.experts, 6)))
