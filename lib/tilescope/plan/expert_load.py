"""How a grouped matmul's rows fall on its row tiles: padding, imbalance and the weights that are read."""

from dataclasses import dataclass

import numpy as np

from tilescope.plan.tiling import Ints, ceil_div
from tilescope.spec.problem import Matmul


@dataclass(frozen=True, eq=False)
class ExpertLoad:
    rows: Ints  # [expert]
    tile_m: int
    matrix_bytes: int  # of one expert's codes

    @property
    def tiles(self) -> Ints:
        return ceil_div(self.rows, self.tile_m)

    @property
    def busy(self) -> int:
        """Experts that have a row."""
        return int(np.count_nonzero(self.rows))

    @property
    def padding(self) -> float:
        """The share of the tiles' rows that hold no token."""
        return float(1 - self.rows.sum() / (self.tiles.sum() * self.tile_m))

    @property
    def imbalance(self) -> float:
        """The busiest expert's rows over the mean."""
        return float(self.rows.max() / self.rows.mean())

    @property
    def weight_bytes(self) -> int:
        """Into the cores: each row tile reads all of its expert's weights."""
        return int(self.tiles.sum()) * self.matrix_bytes

    @property
    def sentence(self) -> str:
        return (
            f"{self.busy:,} of {len(self.rows):,} experts have rows, the busiest {self.imbalance:.1f} times "
            f"the mean. They fill {self.tiles.sum():,} row tiles of {self.tile_m}, with {self.padding:.0%} "
            f"padding, and the weights in use are loaded {self.tiles.sum() / self.busy:.2f} times."
        )


def expert_load(problem: Matmul, tile_m: int) -> ExpertLoad:
    rows = np.array(problem.expert_rows or [problem.m])
    return ExpertLoad(rows, tile_m, problem.n * problem.k * problem.weight_bits // 8)
