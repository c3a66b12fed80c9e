import json

import numpy as np
import pytest

from sim.cases import CPU, GQA, MLA, PROBLEMS
from tilescope.plan.attention import plan_attention
from tilescope.plan.grid import plan_grid
from tilescope.sim import simulate, simulate_all
from tilescope.sim.timeline import KIND_NAMES, MAX_SLICES, NONE
from tilescope.spec.problem import Attention, Matmul
from tilescope.spec.schedule import Schedule

SETUPS = {
    "cpu": (CPU, None),
    "a100": ("a100", None),
    "h100": ("h100", None),
    "ascend": ("ascend910b", None),
    "hand-written": ("ascend910b", Schedule(kernel="custom")),
    "dispatched": ("ascend910b", Schedule(n_buffer=2, parallel_floor=1)),
}


def of_kind(timeline, name):
    return timeline.slices[timeline.kind == KIND_NAMES.index(name)]


def check_lanes(timeline):
    """No two slices of a lane overlap, and every gap has its reason."""
    slices = timeline.slices[np.lexsort((timeline.start_us, timeline.lane))]
    same_lane = slices["lane"][1:] == slices["lane"][:-1]
    same_operation = slices["operation"][1:] == slices["operation"][:-1]
    gaps = (slices["start_us"][1:] - (slices["start_us"] + slices["duration_us"])[:-1]) / timeline.end_us
    assert (gaps[same_lane] > -1e-9).all()
    assert (slices["wait"][1:][same_lane & same_operation & (gaps > 1e-9)] != NONE).all()
    assert slices["wait"].max() < len(timeline.reasons)
    assert (slices["duration_us"] > 0).all()


@pytest.mark.parametrize("setup", SETUPS)
def test_the_timeline_ends_when_the_estimate_does(setup):
    machine, schedule = SETUPS[setup]
    for problem in PROBLEMS:
        simulation = simulate(problem, schedule, machine)
        timeline = simulation.timeline
        assert (timeline.start_us + timeline.duration_us).max() == pytest.approx(simulation.predicted_us)
        assert 0.8 < timeline.stretch < 1.25, problem
        check_lanes(timeline)


@pytest.mark.parametrize("setup", SETUPS)
def test_slices_last_as_long_as_they_were_priced(setup):
    for problem, stage in ((Matmul(m=4096, n=4096, k=1024), "matmul"), (PROBLEMS[4].replace(batch=99), "qk")):
        simulation = simulate(problem, SETUPS[setup][1], SETUPS[setup][0])
        priced = simulation.priced.full.busy[simulation.priced.pipeline.places[stage], -1]
        assert np.median(of_kind(simulation.timeline, stage)["duration_us"]) == pytest.approx(
            priced, rel=0.07
        )


@pytest.mark.parametrize("setup", ["cpu", "h100", "ascend", "dispatched"])
@pytest.mark.parametrize("problem", [PROBLEMS[7], PROBLEMS[8], PROBLEMS[11].replace(heads=2)])
def test_it_draws_the_tiles_that_the_plan_visits(setup, problem):
    machine, schedule = SETUPS[setup]
    simulation = simulate(problem, (schedule or Schedule()).replace(tile_q=128, tile_kv=128), machine)
    plan = plan_attention(problem, simulation.schedule)
    tasks = plan.tasks()
    task, begin, _, visited = plan.kv_tiles(tasks)
    drawn = of_kind(simulation.timeline, "qk")
    drawn = drawn[np.isin(drawn["task"], task[visited])]  # a task that sees no key still has one step
    assert not simulation.timeline.left_out
    assert set(zip(drawn["task"], drawn["kv_tile"], strict=True)) == set(
        zip(task[visited], begin[visited] // 128, strict=True)
    )
    assert (drawn["query_tile"] == tasks["tile"][drawn["task"]]).all()


def test_cores_that_take_turns_still_run_each_task_once():
    problem = Matmul(m=160, n=6000, k=512, dtype="f16")
    simulation = simulate(
        problem, Schedule(tile_m=128, tile_n=256, order="columns", swizzle=4), "ascend910b3"
    )
    tasks, drawn = plan_grid(problem, simulation.schedule).tasks(), of_kind(simulation.timeline, "matmul")
    assert sorted(of_kind(simulation.timeline, "task")["task"]) == list(range(len(tasks)))
    tall = tasks["rows"][drawn["task"]] == 128
    assert drawn["duration_us"][tall].min() > drawn["duration_us"][~tall].max()


def test_stages_follow_their_inputs_and_the_skew_overlaps_them():
    timeline = simulate(
        Attention(kv_len=4096, **MLA), Schedule(tile_kv=512, split_kv=0), "ascend910b"
    ).timeline
    qk, softmax, pv, update = (of_kind(timeline, name) for name in ("qk", "softmax", "pv", "update"))
    for before, after in ((qk, softmax), (softmax, pv), (pv, update)):
        assert (after["start_us"] >= before["start_us"] + before["duration_us"]).all()
    assert (qk["start_us"][1:] < pv["start_us"][:-1]).all()
    assert {lane.pipe for lane in timeline.lanes} >= {"MTE1", "MTE2", "MTE3", "cube", "fixpipe", "vector"}


def test_the_critical_path_and_the_gaps_name_the_cause():
    problem, tile = Matmul(m=128, n=256, k=4096, dtype="f16"), Schedule(tile_m=128, tile_n=256, tile_k=128)
    single, double = (
        simulate(problem, tile.replace(stages=stages), "ascend910b").timeline for stages in (1, 3)
    )
    assert {single.reasons[wait] for wait in of_kind(single, "load")["wait"][1:]} == {
        "no free buffer: stages"
    }
    assert of_kind(single, "load")["critical"].all()
    assert of_kind(single, "matmul")["critical"].all()
    assert sorted(of_kind(double, name)["critical"].mean() > 0.5 for name in ("load", "matmul")) == [
        False,
        True,
    ]


@pytest.mark.parametrize("setup", ["cpu", "h100", "dispatched"])
def test_a_huge_problem_is_cut_short_and_says_so(setup):
    machine, schedule = SETUPS[setup]
    for problem in (Attention(q_len=131072, kv_len=131072, **GQA), Matmul(m=1 << 17, n=1 << 17, k=1 << 20)):
        simulation = simulate(problem, schedule, machine)
        timeline = simulation.timeline
        assert 1000 < len(timeline) <= MAX_SLICES
        assert timeline.left_out.startswith("Only these are drawn: the first")
        assert (timeline.start_us + timeline.duration_us).max() == pytest.approx(simulation.predicted_us)
        check_lanes(timeline)


def test_a_list_shares_lanes_and_exports_to_perfetto():
    layer = simulate_all({'"up"': PROBLEMS[2], "attend": PROBLEMS[7], "norm": PROBLEMS[13]}, "ascend910b")
    timeline = layer.timeline
    check_lanes(timeline)
    assert timeline.end_us == pytest.approx(layer.predicted_us)
    for place, operation in enumerate(timeline.operations):
        assert timeline.start_us[timeline.operation == place].min() == pytest.approx(operation.start_us)
    events = json.loads(timeline.to_perfetto())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert len(slices) == len(timeline)
    assert {(event["pid"], event["tid"]) for event in slices} == named
    assert {event["args"]["operation"] for event in slices} == set(layer.steps)
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(layer.predicted_us, abs=0.002)
