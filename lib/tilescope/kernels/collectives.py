"""The collectives, over a list that has one array [rows, width] for each device.

Each is carried out message by message, so its bytes are counted and its rounding is real.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilescope.kernels.arrays import F32, Array, integers, numbers
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS
from tilescope.spec.links import Algorithm, LinkFormat, even_shares, spans
from tilescope.spec.problem import Transfer


class Links:
    """The links among some devices. `sent` [source, target] adds up the bytes of all messages so far."""

    def __init__(self, devices: int, dtype: LinkFormat = "f32", algorithm: Algorithm = "ring") -> None:
        checked = Transfer(collective="send", devices=devices, dtype=dtype, algorithm=algorithm)
        self._devices, self._dtype, self._ring = checked.devices, dtype, algorithm == "ring"
        self.sent = np.zeros((self._devices,) * 2, np.int64)

    def send(self, rows: Any, source: int, target: int) -> Array:
        """What the target receives."""
        (rows,) = self._shards([rows], 1)
        self._check_devices(source, target)
        arrived, size = self._encode(rows)
        self.sent[source, target] += size * (source != target)
        return arrived if source != target else rows.copy()

    def reduce_scatter(self, shards: Sequence[Any], shares: Any = None) -> list[Array]:
        """Each device gets its share of the rows of the sum."""
        arrays, count = self._shards(shards, self._devices), self._devices
        if len({array.shape for array in arrays}) > 1:
            raise InputError("shards differ in their rows; a sum needs one shape")
        results = []
        for owner, rows in enumerate(spans(self._shares(shares, len(arrays[0])))):
            total = np.zeros_like(arrays[owner][rows])
            for source in (*range(owner + 1, count), *range(owner)):
                if self._ring:  # the running sum is rounded again at each hop
                    total = self.send(total + arrays[source][rows], source, (source + 1) % count)
                else:
                    total += self.send(arrays[source][rows], source, owner)
            results.append(total + arrays[owner][rows])
        return results

    def all_gather(self, shards: Sequence[Any]) -> list[Array]:
        """Each device gets all the rows. A shard is rounded once, by its owner, so all get the same bits."""
        return self._gather(self._shards(shards, self._devices))

    def all_reduce(self, shards: Sequence[Any], shares: Any = None) -> list[Array]:
        """Each device gets the sum."""
        return self._gather(self.reduce_scatter(shards, shares))

    def all_to_all(self, shards: Sequence[Any], shares: Any = None) -> list[Array]:
        """Each device cuts its rows by its row of `shares` [source, target], and gets its piece of each."""
        arrays = self._shards(shards, self._devices)
        table = [None] * len(arrays) if shares is None else list(integers("shares", shares, 2))
        if len(table) != len(arrays):
            raise InputError(f"shares has {len(table)} rows; give one for each of the {len(arrays)} devices")
        cuts = [spans(self._shares(own, len(array))) for own, array in zip(table, arrays, strict=True)]
        return [
            np.vstack(
                [
                    self.send(array[cuts[source][target]], source, target)
                    for source, array in enumerate(arrays)
                ]
            )
            for target in range(self._devices)
        ]

    def broadcast(self, rows: Any, root: int = 0) -> list[Array]:
        """Each device gets the root's rows: they are scattered, then gathered."""
        (rows,) = self._shards([rows], 1)
        self._check_devices(root)
        pieces = [rows[span] for span in spans(even_shares(len(rows), self._devices))]
        return self._gather([self.send(piece, root, owner) for owner, piece in enumerate(pieces)], root)

    def _gather(self, arrays: list[Array], root: int | None = None) -> list[Array]:
        count, pieces = self._devices, []
        for owner, array in enumerate(arrays):
            piece, size = self._encode(array)
            pieces.append(piece)
            for target in set(range(count)) - {owner}:
                self.sent[target - 1 if self._ring else owner, target] += size * (target != root)
        return [np.vstack(pieces) for _ in range(count)]

    def _encode(self, rows: Array) -> tuple[Array, int]:
        """The rows as they arrive, and their bytes. int8 has a scale for each row."""
        if self._dtype != "int8":
            with np.errstate(over="ignore"):
                stored = rows.astype(FORMATS[self._dtype].storage)
            return stored.astype(F32), stored.nbytes
        scale = np.abs(rows).max(axis=1, keepdims=True, initial=0) / F32.type(127)
        with np.errstate(invalid="ignore"):
            return np.rint(rows / np.where(scale == 0, 1, scale)) * scale, rows.size + scale.nbytes

    def _shards(self, shards: Sequence[Any], count: int) -> list[Array]:
        if not np.iterable(shards) or not hasattr(shards, "__len__") or len(shards) != count:
            raise InputError(f"shards must be a list of {count} arrays, one for each device")
        arrays = [numbers("a shard", shard).astype(F32, copy=False) for shard in shards]
        if any(array.ndim != 2 or array.shape[1] != arrays[0].shape[1] for array in arrays):
            raise InputError("each shard must be [rows, width], and all of one width")
        return arrays

    def _shares(self, given: Any, rows: int) -> tuple[int, ...]:
        if given is None:
            return even_shares(rows, self._devices)
        shares = tuple(integers("shares", given, 1).tolist())
        if len(shares) != self._devices or min(shares) < 0 or sum(shares) != rows:
            raise InputError(f"shares must be {self._devices} counts that add up to the {rows:,} rows")
        return shares

    def _check_devices(self, *devices: Any) -> None:
        for device in devices:
            if not isinstance(device, int | np.integer) or not 0 <= device < self._devices:
                raise InputError(f"there is no device {device!r}; they go from 0 to {self._devices - 1}")


def run_collective(problem: Transfer, shards: Sequence[Array]) -> list[Array]:
    """In a send, each device passes its rows to the next."""
    dtype: Any = problem.dtype
    links, count = Links(problem.devices, dtype, problem.algorithm), problem.devices
    if problem.collective == "send":
        return [links.send(shards[target - 1], (target - 1) % count, target) for target in range(count)]
    if problem.collective == "broadcast":
        return links.broadcast(shards[0])
    if problem.collective == "all_gather":
        return links.all_gather(shards)
    if problem.collective == "all_to_all":
        return links.all_to_all(shards, np.reshape(problem.row_shares, (count, count)))
    reduce = links.all_reduce if problem.collective == "all_reduce" else links.reduce_scatter
    return reduce(shards, problem.shares)
