import numpy as np
from hypothesis import given, settings

from experiments import attention_experiments, matmul_experiments
from tilescope.plan.attention import plan_attention
from tilescope.plan.grid import plan_grid
from tilescope.plan.tile_map import (
    MAP_COLUMNS,
    MAP_ROWS,
    Cell,
    Place,
    cell_of_tile,
    find_task,
    leading_tasks,
    locate,
    place_of_cell,
    place_of_task,
    tile_map,
    unmasked_total,
    visited_totals,
)
from tilescope.spec.problem import Attention
from tilescope.spec.schedule import Schedule


def prefill(length, tile, **fields):
    problem = Attention(kv_len=length, q_len=length, heads=1, kv_heads=1, **fields)
    return plan_attention(problem, Schedule(tile_q=tile, tile_kv=tile, split_kv=0))


def test_a_window_skips_tiles_on_both_sides():
    rows = ["".join(" .s/#"[cell] for cell in row) for row in tile_map(prefill(20, 4, window=9)).cells]
    assert rows == ["/....", "#/...", "/#/..", "./#/.", "../#/"]


def test_counts_are_whole_when_the_map_is_thinned():
    plan = prefill(1 << 17, 64, window=64)
    assert tile_map(plan).cells.shape == (MAP_ROWS, MAP_COLUMNS)
    assert (visited_totals(plan)[0], unmasked_total(plan)) == (2 * 2048 - 1, 2048**2)


def test_a_place_outside_the_problem_moves_inside():
    tile = locate(prefill(20, 8), Place(batch=9, head=9, row=999, inner=999))
    assert (tile.place.batch, tile.place.head, tile.rows, tile.inner) == (0, 0, range(16, 20), range(16, 20))


@settings(max_examples=60)
@given(attention_experiments())
def test_the_map_shows_the_tiles_that_the_tasks_walk(experiment):
    plan = plan_attention(experiment.problem, experiment.schedule, 2)
    tasks, found = leading_tasks(plan), tile_map(plan)
    owner, begins, _, visited = plan.kv_tiles(tasks)
    if found.cells.shape == found.shape:
        assert (found.cells >= Cell.PARTIAL).sum() == (visited & (tasks["head"][owner] == 0)).sum()
    for step in np.flatnonzero(visited)[:: len(visited) // 10 + 1]:
        tile = locate(plan, place_of_task(plan, tasks[owner[step]], begins[step] // plan.tile_kv))
        assert tile.visited and find_task(tasks, tile) == owner[step]
        assert begins[step] in tile.inner
        assert locate(plan, place_of_cell(plan, *cell_of_tile(plan, tile), tile.place)).inner == tile.inner


@settings(max_examples=30)
@given(matmul_experiments())
def test_each_task_of_a_matmul_is_found_from_its_place(experiment):
    plan = plan_grid(experiment.problem, experiment.schedule, 2)
    tasks = leading_tasks(plan)
    for index in range(0, len(tasks), len(tasks) // 10 + 1):
        assert find_task(tasks, locate(plan, place_of_task(plan, tasks[index]))) == index
