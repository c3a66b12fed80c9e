"""Masks that are not a range of keys, and the standard per-head and per-position factors."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.value import Value, knob

_MAX_BLOCKS = 4096  # in an image; the pattern is a table of this many rows and columns


class BlockSparse(Value):
    """Images, then text, on both axes. Text sees everything and is seen by everything.

    In each pair of images, query block I sees key block J when I - before / block < J < I + after / block.
    Blocks count from the start of their image.
    """

    image_tokens: int = knob(512, "Tokens in an image", unit="tokens", ge=1, le=MAX_LENGTH)
    q_images: int = knob(1, "Images that open the queries", ge=0, le=MAX_LENGTH)
    kv_images: int = knob(1, "Images that open the keys", ge=0, le=MAX_LENGTH)
    before: int = knob(128, "Reach towards earlier keys", unit="tokens", ge=0, le=MAX_LENGTH)
    after: int = knob(128, "Reach towards later keys", unit="tokens", ge=0, le=MAX_LENGTH)
    block: int = knob(128, "Tokens in a block", unit="tokens", ge=1, le=MAX_LENGTH)

    @property
    def blocks(self) -> int:
        return -(-self.image_tokens // self.block)

    def check(self, causal: bool, q_lens: NDArray[np.int64], kv_lens: NDArray[np.int64]) -> None:
        if causal:
            raise InputError("sparse is not causal; set causal=False")
        if self.blocks > _MAX_BLOCKS:
            raise InputError(f"sparse: an image has {self.blocks} blocks; the limit is {_MAX_BLOCKS}")
        for name, lens, images in (("q_len", q_lens, self.q_images), ("kv_len", kv_lens, self.kv_images)):
            if lens.min() < images * self.image_tokens:
                raise InputError(
                    f"sparse: {images} images of {self.image_tokens} tokens do not fit {name} {lens.min()}"
                )

    def classes(self, index: NDArray[np.int64], images: int) -> NDArray[np.int32]:
        """For each token, its block within its image, or `blocks` for text."""
        in_image = index < images * self.image_tokens
        return np.where(in_image, index % self.image_tokens // self.block, self.blocks).astype(np.int32)

    def table(self) -> NDArray[np.bool_]:
        """[query class, key class]: whether the key is seen."""
        ahead = (np.arange(self.blocks) - np.arange(self.blocks)[:, None]) * self.block
        return np.pad((-self.before < ahead) & (ahead < self.after), (0, 1), constant_values=True)


def tree_mask(parents: Sequence[int], kv_lens: ArrayLike) -> NDArray[np.bool_]:
    """[batch * len(parents), longest kv_len]: a draft token sees the cache, its ancestors and itself."""
    count = len(parents)
    seen = np.eye(count, dtype=bool)
    for token, parent in enumerate(parents):
        if not -1 <= parent < token:
            raise InputError(f"parents[{token}] is {parent}, but must be an earlier token, or -1")
        if parent >= 0:
            seen[token] |= seen[parent]
    lens = np.atleast_1d(np.asarray(kv_lens, np.int64))
    draft = np.arange(lens.max()) - (lens[:, None] - count)  # [batch, key]: index among the new tokens
    mask = (draft < 0) | ((draft < count) & seen[:, draft.clip(0, count - 1)])
    return np.asarray(mask.swapaxes(0, 1).reshape(len(lens) * count, -1))


def alibi_slopes(heads: int) -> NDArray[np.float32]:
    """The slopes of the ALiBi paper, for any number of heads."""
    power = 1 << (heads.bit_length() - 1)
    exponents = np.concatenate([8 * np.arange(1, power + 1), 4 * np.arange(1, 2 * (heads - power), 2)])
    return np.asarray(2.0 ** (-exponents / power), np.float32)


def logn_factors(positions: ArrayLike, trained_length: int) -> NDArray[np.float32]:
    """log(n) / log(trained_length) for a query that is the n-th token, and never below 1."""
    count = np.maximum(np.asarray(positions, np.float64) + 1, trained_length)
    return np.asarray(np.log(count) / np.log(trained_length), np.float32)
