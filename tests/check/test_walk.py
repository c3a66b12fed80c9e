import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments import attention_experiments, make
from tilescope.check import reference
from tilescope.check.diff import judge
from tilescope.check.tolerance import Rounding
from tilescope.check.walk import Walk
from tilescope.run.prepared import prepare
from tilescope.run.stepping import step_through, walk_experiment
from tilescope.spec.errors import InputError

ROUNDINGS = [
    Rounding(weights="f16"),
    Rounding(weights="bf16"),
    Rounding(weights="int8"),
    Rounding(scores="f16"),
    Rounding(scores="bf16"),
    Rounding(output="f16"),
    Rounding(weights="bf16", output="bf16"),
]


@settings(max_examples=100)
@given(attention_experiments(), st.sampled_from(["running", "block"]))
def test_the_walk_matches_the_reference(experiment, rescale):
    verdict = walk_experiment(experiment, rescale=rescale).verdict
    assert verdict.ok, verdict


@pytest.mark.parametrize("rescale", ["running", "block"])
@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
def test_rounding_passes_only_when_it_is_declared(rounding, rescale):
    experiment = make(kv_len="300, 17", q_len=2, tile_kv=32, split_kv=128)
    assert walk_experiment(experiment, rescale=rescale, rounding=rounding).verdict.ok
    prepared = prepare(experiment)
    call = prepared.case.call
    output, lse = Walk(call, call.plan(experiment.schedule), rescale, rounding).run()
    assert not judge(output, prepared.expected(), lse).ok


@pytest.mark.parametrize("rescale", ["running", "block"])
def test_each_step_is_the_softmax_of_the_keys_so_far(rescale):
    experiment = make(kv_len=70, dtype="f32", tile_kv=16, split_kv=0, task_heads=2)
    task = step_through(experiment, 0, kv_head=1, rescale=rescale)
    case = prepare(experiment).case
    k, v = case.originals(0)
    assert [len(step.positions) for step in task.steps] == [16, 16, 16, 16, 6] and task.total == 5
    for step in task.steps:
        end = step.positions[-1] + 1
        scores = reference.scores(case.call.q, k[:end])[0, 4:]
        out, lse = reference.attention(case.call.q, k[:end], v[:end])
        np.testing.assert_allclose(step.scores, scores[:, step.positions], atol=1e-5)
        np.testing.assert_allclose(step.maximum, scores.max(axis=1), atol=1e-5)
        np.testing.assert_allclose(step.maximum + np.log(step.total), lse[0, 4:], atol=1e-5)
        np.testing.assert_allclose(step.output / step.total[:, None], out[0, 4:], atol=1e-5)
    peaks = np.array([step.weights.max(axis=1) for step in task.steps])
    assert (peaks == 1).all() == (rescale == "block")


def test_a_part_of_a_task_and_a_task_that_does_not_exist():
    experiment = make(kv_len=70, tile_kv=16, split_kv=0, task_heads=1)
    assert [step.positions[0] for step in step_through(experiment, first=2, count=2).steps] == [32, 48]
    with pytest.raises(InputError, match="the plan has 2"):
        step_through(experiment, 2)
