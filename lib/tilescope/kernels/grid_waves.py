"""The tasks of a matmul or a row operation, in the waves in which C takes them."""

from collections.abc import Iterator
from typing import Any

from tilescope.kernels.arrays import Array
from tilescope.kernels.native import Wave, ffi
from tilescope.plan.grid import GridPlan

_MOST_TASKS = 1 << 18  # in one wave, which bounds the memory that they take
_TASKS = ffi.typeof("ts_grid_task[]")


class GridWaves:
    """`struct` names the C type of a wave's plan, and `fields` are all of it but the tasks."""

    def __init__(self, plan: GridPlan, wave_tasks: int, struct: str, fields: dict[str, Any]) -> None:
        self._plan, self._wave_tasks = plan, min(wave_tasks, _MOST_TASKS)
        self._struct, self._fields = ffi.typeof(f"{struct} *"), fields
        self._only_wave = tuple(self._expand()) if plan.task_count <= self._wave_tasks else None

    def __iter__(self) -> Iterator[Wave]:
        return iter(self._only_wave or self._expand())

    def on_experts(self, experts: Array, heights: Array | None = None) -> Iterator[Wave]:
        """The same tasks, with the plan's i-th expert replaced by experts[i].

        If the plan gives each expert one row tile, `heights` may replace their rows too.
        """
        for wave in self:
            tasks, changed = wave.tasks.copy(), {}
            place = wave.tasks["batch"]
            tasks["batch"] = experts[place]
            if heights is not None:
                ends = heights.cumsum()
                tasks["rows"], tasks["row"] = heights[place], (ends - heights)[place]
                changed["rows"] = ends.item(-1)
            yield self._wave(tasks, **changed)

    def _expand(self) -> Iterator[Wave]:
        for begin in range(0, self._plan.task_count, self._wave_tasks):
            yield self._wave(self._plan.tasks(begin, begin + self._wave_tasks))

    def _wave(self, tasks: Array, **changed: int) -> Wave:
        fields = self._fields | changed | {"tasks": ffi.from_buffer(_TASKS, tasks), "task_count": len(tasks)}
        return Wave(tasks, ffi.new(self._struct, fields))
