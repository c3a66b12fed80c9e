"""UPDATE_GOLDEN=1 rewrites the golden texts."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

from experiments import attention_experiments, matmul_experiments
from tilescope.plan.attention import plan_attention
from tilescope.plan.grid import plan_grid
from tilescope.plan.loop_nest import format_nest, loop_nest
from tilescope.spec.experiment import Experiment

GOLDEN = Path(__file__).with_name("golden")
CASES = {
    "prefill": "kv_len=256 q_len=256 heads=4 tile_q=128 tile_kv=64 split_kv=0 order=heads",
    "ragged_decode": "kv_len=100,1000 dtype=int8 tile_kv=32 split_kv=256 task_heads=2 order=splits",
    "mla": "heads=16 kv_heads=1 head_dim=576 latent_dim=512 rope_dtype=bf16 tile_q=16 order=longest",
    "matmul": "op=matmul m=100 n=256 k=600 dtype=w4a16 tile_m=32 tile_n=128 tile_k=128 split_k=256 swizzle=2",
    "norm": "op=row rows=64 width=1024 tile_m=16",
}


def plan_of(experiment):
    plan = plan_attention if experiment.problem.op == "attention" else plan_grid
    return plan(experiment.problem, experiment.schedule, 2)


def line(lines, start):
    return next(each for each in lines if each.text.startswith(start))


@pytest.mark.parametrize("name", CASES)
def test_text(name):
    experiment = Experiment().change(**dict(pair.split("=") for pair in CASES[name].split()))
    text, path = format_nest(loop_nest(plan_of(experiment))) + "\n", GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


@settings(max_examples=60)
@given(attention_experiments())
def test_attention_counts_are_those_of_the_expanded_plan(experiment):
    plan = plan_of(experiment)
    lines, tasks = loop_nest(plan), plan.tasks()
    task, begin, end, visited = plan.kv_tiles(tasks)
    keys = ((end - begin) * tasks["heads"][task])[visited].sum()
    steps = line(lines, "for each KV tile")
    assert line(lines, "load Q").runs == len(tasks)
    assert steps.runs == visited.sum()
    assert steps.total_bytes == keys * plan.problem.bytes_per_token // plan.problem.kv_heads


@settings(max_examples=40)
@given(matmul_experiments())
def test_matmul_counts_are_those_of_the_expanded_plan(experiment):
    plan = plan_of(experiment)
    lines, tasks = loop_nest(plan), plan.tasks()
    depth = tasks["k_end"] - tasks["k_begin"]
    assert line(lines, "store y").runs == len(tasks)
    assert line(lines, "y +=").runs == np.ceil(depth / plan.tile_k).sum()
    assert (
        line(lines, "load w").total_bytes == (tasks["columns"] * depth).sum() * plan.problem.weight_bits // 8
    )
