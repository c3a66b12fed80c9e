"""The whole MLA layer in float64, from weights as a checkpoint names them. It knows nothing of Steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tilescope.check import reference
from tilescope.check.reference import Floats
from tilescope.check.row_reference import rms_norm, rope, rounded, wide
from tilescope.kernels.arrays import Array
from tilescope.spec.mla import MlaLayer


@dataclass(frozen=True, eq=False)
class MlaReference:
    """With `rounding`, each result is rounded or quantised where the layer does that. Sums stay float64."""

    layer: MlaLayer
    weights: Mapping[str, Array]
    rounding: bool

    def keys(self, x: Array, cos: Array, sin: Array) -> Floats:
        """The rows [token, latent + rope] that these tokens add to the cache."""
        latent = self.layer.kv_lora_rank
        both = self._round(self._linear(x, "kv_a_proj_with_mqa"))
        turned = rope(both[:, latent:], cos, sin, self.layer.pairing)
        return self._round(np.hstack([self._norm(both[:, :latent], "kv_a_layernorm"), turned]))

    def output(self, x: Array, cos: Array, sin: Array, attend: Callable[[Floats], Floats]) -> Floats:
        """`attend` takes q [token, head, latent + rope], and gives [token, head, latent]."""
        layer, nope = self.layer, self.layer.nope_dim
        if layer.q_lora_rank:
            x = self._norm(self._round(self._linear(x, "q_a_proj")), "q_a_layernorm")
        x = wide(x) * self.weights.get("smoothing", 1)
        q = self._linear(self._quantised(x, layer.int8_query), "q_b_proj" if layer.q_lora_rank else "q_proj")
        q = self._round(q).reshape(len(x), layer.heads, -1)

        up = self.weights["kv_b_proj.weight"].reshape(layer.heads, -1, layer.kv_lora_rank)
        absorbed = np.stack([q[:, head, :nope] @ wide(w[:nope]) for head, w in enumerate(up)], axis=1)
        turned = rope(q[..., nope:], cos[:, None], sin[:, None], layer.pairing)
        latent = attend(self._round(np.concatenate([absorbed, turned], axis=-1)))

        latent = self._round(latent, layer.post_dtype)
        values = np.hstack([latent[:, head] @ wide(w[nope:]).T for head, w in enumerate(up)])
        values = self._quantised(self._round(values, layer.post_dtype), layer.int8_output)
        return self._round(self._linear(values, "o_proj"), layer.post_dtype)

    def _linear(self, x: Array, name: str) -> Floats:
        scale = self.weights.get(f"{name}.weight_scale", 1)
        return reference.in_blocks(wide(x), self.weights[f"{name}.weight"]) * scale

    def _norm(self, x: Floats, name: str) -> Floats:
        return self._round(rms_norm(x, self.layer.eps) * wide(self.weights[f"{name}.weight"]))

    def _round(self, x: Floats, dtype: str | None = None) -> Floats:
        return rounded(x, dtype or self.layer.dtype) if self.rounding else x

    def _quantised(self, x: Floats, int8: bool) -> Floats:
        return reference.int8_rows(x) if int8 and self.rounding else x
