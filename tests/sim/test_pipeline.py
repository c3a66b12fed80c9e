"""The closed forms against event-by-event models."""

import heapq

import numpy as np
import pytest

from sim import oracle
from tilescope.sim import simulate
from tilescope.sim.pipeline import Buffer, Pipeline, Stage
from tilescope.sim.pipelines import pipeline_for
from tilescope.sim.waves import deal
from tilescope.spec.problem import Attention, Matmul, RowOp
from tilescope.spec.schedule import Schedule

LOAD_AND_USE = Pipeline((Stage("load", "a"), Stage("use", "b", ("load",))), (Buffer("tile", "load", "use"),))
PIPELINES = [
    (op, kind, variant)
    for op in ("matmul", "row", "attention")
    for kind in ("cpu", "gpu", "ascend")
    for variant in ([False, True] if op == "attention" and kind != "cpu" else [False])
]


def span(pipeline, busy, latency, stream, depths, steps):
    busy, latency, stream, depths = (
        np.array(given, float)[:, None] for given in (busy, latency, stream, depths)
    )
    return pipeline.pace(busy, busy * pipeline.each_step, latency, stream, depths).span(np.array([steps]))[0]


@pytest.mark.parametrize(
    ("latency", "depth", "expected"),
    [(0, 1, 10 * 5), (0, 2, 2 + 10 * 3), (7, 1, 10 * 12), (7, 2, 5 * 12 + 3), (7, 4, 2 + 7 + 10 * 3)],
)
def test_buffers_hide_a_load_only_when_there_are_enough(latency, depth, expected):
    assert span(LOAD_AND_USE, [2, 3], [latency, 0], [0, 0], [depth], 10) == pytest.approx(expected)


@pytest.mark.parametrize(("op", "kind", "variant"), PIPELINES)
def test_a_task_takes_as_long_as_in_simpy(op, kind, variant):
    pipeline, rng = pipeline_for(op, kind, variant), np.random.default_rng(5)
    size = len(pipeline.stages)
    for steps, tolerance in [(1, 1e-9), (4, 0.25), (60, 0.03)] * 8:
        busy = rng.exponential(1, size) * (rng.random(size) < 0.9)
        latency = rng.exponential(2, size) * [
            "load" in stage.name and stage.when == "each" for stage in pipeline.stages
        ]
        stream = rng.random(size) * ["feed" in stage.name for stage in pipeline.stages]
        depths = rng.integers(1, 5, len(pipeline.buffers)) if not variant or kind == "gpu" else np.ones(4)
        expected = oracle.chain_time(
            pipeline, oracle.task_steps(pipeline, busy, latency, stream, steps), depths
        )
        assert span(pipeline, busy, latency, stream, depths, steps) == pytest.approx(expected, rel=tolerance)


def finish_of(counts, spans, slots, longest_first=False):
    arrays = np.array(counts, float), np.array(spans, float), np.array([slots]), np.array([longest_first])
    return deal(np.zeros(len(counts), int), *arrays).finish[0]


def test_equal_tasks_run_in_whole_waves():
    assert [finish_of([count], [2], 24) for count in (1, 24, 25, 48, 49)] == [2, 2, 4, 4, 6]
    assert finish_of([20, 5], [2, 2], 24) == pytest.approx(4)


def test_ragged_tasks_end_about_when_a_queue_would_end_them():
    rng, errors = np.random.default_rng(0), []
    for _ in range(300):
        slots, runs, longest_first = rng.choice([2, 24, 132]), rng.choice([2, 24, 64]), rng.random() < 0.5
        counts, spans = (
            np.full(runs, rng.choice([1, 8, 32])),
            1 + rng.random(runs) * rng.choice([0.1, 1, 100]),
        )
        tasks, free = spans.repeat(counts), [0.0] * slots
        for task in sorted(tasks, reverse=True) if longest_first else tasks:
            heapq.heapreplace(free, free[0] + task)
        finish = finish_of(counts, spans, slots, longest_first)
        assert finish >= max(tasks.max(), tasks.sum() / slots) * (1 - 1e-9)
        errors.append(abs(finish / max(free) - 1))
    assert np.mean(errors) < 0.015
    assert np.quantile(errors, 0.95) < 0.06


_GQA = {"heads": 16, "kv_heads": 4, "head_dim": 128}


@pytest.mark.parametrize(
    ("machine", "problem", "schedule"),
    [
        (
            "a100",
            Matmul(m=1024, n=2048, k=512, dtype="bf16"),
            Schedule(tile_m=128, tile_n=128, tile_k=64, stages=5),
        ),
        (
            "h100",
            Matmul(m=8, n=4096, k=2048, dtype="w8a16"),
            Schedule(tile_m=16, tile_n=64, tile_k=128, stages=2),
        ),
        ("h100", Matmul(m=2048, n=4096, k=512, dtype="bf16"), None),
        ("h100", Attention(batch=2, q_len=1024, kv_len=1024, **_GQA), Schedule(tile_q=128, tile_kv=128)),
        ("a100", Attention(batch=3, kv_len=(4000, 300, 900), **_GQA), Schedule(tile_kv=64, split_kv=0)),
        ("ascend910b", Matmul(m=1536, n=1536, k=1536, dtype="f16"), Schedule(tile_m=128, tile_n=256)),
        ("ascend910b", Attention(batch=12, kv_len=4096, page_size=128, **_GQA), Schedule(tile_kv=512)),
        (
            "ascend910b",
            Attention(batch=12, kv_len=2048, page_size=128, **_GQA),
            Schedule(pipeline="dispatched"),
        ),
        ("ascend310p", RowOp(rows=512, width=4096), None),
    ],
)
def test_a_launch_takes_as_long_as_in_simpy(machine, problem, schedule):
    simulation = simulate(problem, schedule, machine)
    assert simulation.predicted_us == pytest.approx(oracle.simulated_us(simulation), rel=0.05)
