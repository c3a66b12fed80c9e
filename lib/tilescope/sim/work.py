"""What the tasks of many problems have to do, before any of it is priced."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilescope.plan.columns import Columns
from tilescope.spec.machine import Kernel, KernelName, Machine

PERSISTENT = 1 << 40  # a chain of tasks that never drains


@dataclass(frozen=True)
class Work:
    """Problems that share an operation, a family of kernels and a pipeline.

    problems: their resolved fields, and `residents`, `flops`, `least_bytes` (each input and output once),
        `prepare_bytes`, `merge_bytes`, `bundle` (tasks dealt to a core together) and `chain` (tasks that
        follow each other without draining the pipeline).
    kinds: tasks whose steps cost the same. `problem` is a row of problems; `key` orders one problem's kinds.
    runs: `count` tasks of one `kind` with the same number of `steps`, by problem and in the order of dealing.
    turns: where cores take tasks in turn, the `problem`, `run`, `core` and place in the plan of each `task`.
    """

    op: str
    family: KernelName
    variant: bool
    problems: Columns
    kinds: Columns
    runs: Columns
    turns: Columns | None = None


class Cost(NamedTuple):
    """One stage of one step, in microseconds."""

    alone: Any  # on an idle chip
    core: Any = 0.0  # of its core's pipe, which the tasks resident there share
    l2: Any = 0.0  # of the shared cache, which all running tasks share
    memory: Any = 0.0  # of main memory, likewise
    latency: Any = 0.0  # from its end until its result can be used
    stream: Any = 0.0  # share that the next stage may overlap, because the result comes piece by piece


@dataclass(frozen=True)
class Prices:
    stages: dict[str, Cost]  # a stage left out costs nothing
    depths: dict[str, Any]  # of each buffer; one if left out
    loaded_bytes: Any  # [problem]: into the cores
    memory_bytes: Any  # [problem]: to and from main memory


@dataclass(frozen=True)
class Rates:
    """Turns amounts of work into Costs."""

    machine: Machine
    kernel: Kernel

    @property
    def memory(self) -> float:
        """Bytes a microsecond."""
        return self.machine.memory_gbs * 1e3 * self.kernel.memory_efficiency

    @property
    def l2(self) -> float:
        return self.machine.l2_gbs * 1e3 * self.kernel.l2_efficiency

    def missed(self, footprint: Any) -> Any:
        """Share of reuse that misses the shared cache, when this many bytes pass between two uses."""
        fill = (footprint / (self.machine.l2_mib * 2**20 * self.kernel.l2_share)) ** 3
        return fill / (1 + fill)  # gradual, because no cache evicts strictly the oldest line

    def cold(self, footprint: Any) -> Any:
        """Share of first touches that come from main memory."""
        return 1 - self.kernel.warm_share * (1 - self.missed(footprint))

    def waste(self, row_bytes: Any) -> tuple[Any, Any]:
        """The share by which rows of this length slow a load: on the chip, and in main memory."""
        unused = -row_bytes % self.machine.line_bytes / row_bytes
        short = np.maximum(unused / (1 + unused), 1 - row_bytes / self.kernel.burst_bytes)
        return self.kernel.line_waste * unused, self.kernel.burst_waste * short

    def load(
        self, size: Any, from_memory: Any, cold: Any = 0.0, waste: Any = (0.0, 0.0), rate: float | None = None
    ) -> Cost:
        """`size` bytes into a core, `from_memory` of them past the shared cache.

        `cold` is the chance that some of them are not there yet, whichever task it is that fetches them.
        """
        kernel, moved = self.kernel, size * (1 + waste[0])
        speed = (rate or self.machine.load_rate) * self.machine.clock_mhz * kernel.load_efficiency
        memory = from_memory * (1 + waste[1]) / self.memory
        return Cost(
            moved / speed, moved / speed, moved / self.l2, memory, kernel.latency_us + cold * kernel.miss_us
        )

    def store(self, size: Any, rate: float | None = None) -> Cost:
        """Into the shared cache. Writing back to main memory is charged to the loads that force it."""
        speed = (rate or self.machine.store_rate) * self.machine.clock_mhz * self.kernel.store_efficiency
        return Cost(size / speed, size / speed, size / self.l2)

    def matrix_us(self, macs: Any, bits: Any) -> Any:
        return macs / (self.machine.macs_per_us(bits) * self.kernel.matrix_efficiency)

    def vector_us(self, operations: Any, exponentials: Any = 0.0, instructions: Any = 0.0) -> Any:
        machine = self.machine
        cycles = operations / machine.vector_lanes + exponentials / machine.exp_lanes
        cycles = cycles + instructions * machine.vector_issue / machine.vector_cores
        return cycles / (machine.clock_mhz * self.kernel.vector_efficiency)

    def feed_us(self, left_bytes: Any, right_bytes: Any) -> Any:
        machine = self.machine
        cycles = left_bytes / machine.feed_rate + right_bytes / (machine.feed_b_rate or machine.feed_rate)
        return cycles / (machine.clock_mhz * self.kernel.feed_efficiency)

    def issue_us(self, loads: Any, producer: Any) -> Any:
        """Without producer warps, the warps that multiply also issue the loads."""
        return np.where(producer == 1, 0, self.vector_us(loads * self.kernel.issue_operations))

    def on_core(self, time: Any, warps: Any, stream: Any = 0.0) -> Cost:
        """Work on one of a GPU core's pipes, which a block with few warps cannot fill by itself."""
        return Cost(time * np.maximum(self.kernel.full_warps / warps, 1), time, stream=stream)

    def cube(self, m: Any, n: Any, k: Any, l0: Any, size: Any) -> tuple[Cost, Cost, Any]:
        """Feeding L0 and multiplying, for a product cut into L0 tiles [3, kind]; and whether L0 holds two."""
        machine = self.machine
        m, n, k = np.ceil(m / 16) * 16, np.ceil(n / 16) * 16, np.ceil(k * size / 32) * 32 / size
        rows, columns, depths = np.ceil(m / l0[0]), np.ceil(n / l0[1]), np.ceil(k / l0[2])
        pieces = rows * columns * depths
        doubled = (l0[0] * l0[2] * size <= machine.l0a_kib * 512) & (
            l0[1] * l0[2] * size <= machine.l0b_kib * 512
        )
        feed = self.feed_us(m * k * size * columns, n * k * size * rows)
        multiply = self.matrix_us(m * n * k, 8 * size) + pieces * machine.matrix_issue / machine.clock_mhz
        # With one L0 buffer the cube stands still while it is refilled.
        multiply = multiply + np.where(doubled, 0, feed * (1 - 1 / pieces))
        return Cost(feed, stream=1 - 1 / pieces), Cost(multiply, stream=1 - 1 / (rows * columns)), doubled


def merged_tasks(columns: Columns, mergeable: Any, task_bytes: Any, tasks: Any) -> Any:
    """How many cube tasks the merge options join into one."""
    wanted = np.minimum(columns.l1_reuse * columns.n_buffer, mergeable)
    allowed = np.minimum(columns.copy_in_bound // task_bytes, tasks // columns.parallel_floor)
    return np.maximum(np.minimum(wanted, allowed), 1)
