import numpy as np
import pytest

import tilescope as ts
from tilescope.kernels.native import poison_outputs
from tilescope.plan.grid import plan_grid
from tilescope.sim import simulate
from tilescope.spec.formats import FORMATS

ROWS = (0, 1, 4, 0, 5, 17, 3, 0)  # none, and under, at and over a tile of 4; one takes the body for many rows
TILES = [None, ts.Schedule(tile_m=4, tile_n=16, tile_k=32, split_k=64, order="columns", swizzle=2)]
TILES += [TILES[1].replace(tile_m=17)]  # one row tile each, so a plan for equal experts is adapted


@pytest.mark.parametrize("isa", ts.isas())
@pytest.mark.parametrize("schedule", TILES)
@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "w8", "w4", "int8", "int8-asymmetric"])
def test_each_expert_multiplies_its_own_rows(isa, schedule, kind):
    rng = np.random.default_rng(0)
    x, w, bias = (
        rng.normal(size=(sum(ROWS), 75)),
        rng.normal(size=(len(ROWS), 37, 75)),
        rng.normal(size=(8, 37)),
    )
    activations, start = kind if "int8" in kind else None, rng.normal(size=(len(x), 37)).astype(np.float32)

    def stored(weights):
        if kind.startswith(("f", "b")):
            return weights.astype(FORMATS[kind].storage)
        return ts.quantize(weights, 4 if kind == "w4" else 8, 32)

    with ts.use_isa(isa), poison_outputs():
        got = ts.matmul(
            x, stored(w), activations, schedule, expert_rows=ROWS, bias=bias, accumulate=start.copy()
        )
        parts = zip(np.split(x, np.cumsum(ROWS)), w, bias, strict=False)
        singly = [
            ts.matmul(rows, stored(own), activations, bias=shift) for rows, own, shift in parts if len(rows)
        ]
    np.testing.assert_allclose(got, np.vstack(singly) + start, atol=1e-4, equal_nan=False)


def test_the_trace_the_plan_and_the_simulator_count_the_same_tasks():
    problem, schedule = ts.Matmul(expert_rows=ROWS, n=37, k=75, dtype="f32"), TILES[1]
    with ts.record_trace() as traces:
        ts.matmul(np.ones((30, 75)), np.ones((8, 37, 75)), schedule=schedule, expert_rows=ROWS)
    plan = plan_grid(problem, schedule)
    assert (traces[0].tasks == plan.tasks()).all()
    assert set(plan.tasks()["batch"]) == {1, 2, 4, 5, 6}
    assert plan.task_count == plan.runs()[0].sum() == (1 + 1 + 2 + 5 + 1) * 3 * 2
    for machine in ("a100", "ascend910b"):
        found = simulate(problem.replace(dtype="f16"), ts.Schedule(tile_m=16, tile_n=64, split_k=0), machine)
        assert (found.breakdown.tasks, found.flops) == (6, 2 * 30 * 37 * 75)
        assert found.roofline.bytes == 2 * (30 * 75 + 5 * 37 * 75 + 30 * 37)


@pytest.mark.parametrize("schedule", TILES)
def test_a_plan_that_is_used_again_has_the_tasks_of_this_routing(schedule):
    for rows in (ROWS, ROWS[::-1], (17, 0, 0, 2, 2, 9, 0, 1)):
        with ts.record_trace() as traces:
            ts.matmul(np.ones((sum(rows), 75)), np.ones((8, 37, 75)), schedule=schedule, expert_rows=rows)
        plan = plan_grid(ts.Matmul(expert_rows=rows, n=37, k=75, dtype="f32"), schedule)
        assert traces[0].tasks.tolist() == plan.tasks().tolist()


def test_equal_experts_cost_what_a_batch_does():
    shape, tile = {"n": 1024, "k": 2048, "dtype": "bf16"}, ts.Schedule(tile_m=64, tile_n=128)
    grouped = simulate(ts.Matmul(expert_rows=(128, 0) * 8, **shape), tile, "h100")
    assert grouped.predicted_us == pytest.approx(
        simulate(ts.Matmul(m=128, batch=8, **shape), tile, "h100").predicted_us
    )


@pytest.mark.parametrize("rows", [[2, 2], [6, -1], [5], [2, 2, 1], [2.5, 2.5], [], [[2, 3]]])
def test_rows_that_do_not_fit_are_refused(rows):
    with pytest.raises(ts.InputError, match="expert_rows"):
        ts.matmul(np.ones((5, 8)), np.ones((2, 4, 8)), expert_rows=rows)
