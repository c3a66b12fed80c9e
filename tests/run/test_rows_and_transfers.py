"""Row operations and transfers as experiments of their own."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilescope as ts
from tilescope.run import steps
from tilescope.run.execution import execute
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Activation, Pairing, RowKind


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr("tilescope.run.timing._MOST", 3)


@st.composite
def experiments(draw):
    def pick(*options):
        return draw(st.sampled_from(options))

    rows, width = pick(1, 6, 35), pick(4, 12, 68, 1100)
    if pick(False, False, True):
        kinds = pick("copy", "transpose", "scatter", "join")
        problem = ts.Transfer(
            kind=kinds, rows=rows, width=width, dtype=pick(*FORMATS), layout=pick("nd", "nz")
        )
    else:
        problem = ts.RowOp(
            kind=pick(*get_args(RowKind)), rows=rows, width=width, dtype=pick("f16", "bf16", "f32")
        )
        switches = ("int8_output", "gemma", "beta", "gated", "static", "symmetric", "smoothing")
        options = dict.fromkeys(switches, (False, True)) | {
            "residual": (None, "before", "after"), "function": get_args(Activation),
            "pairing": get_args(Pairing), "rotary_dim": (None, 4), "bits": (4, 8),
            "codes": ("int32", "int8"),
        }  # fmt: skip
        for name, values in options.items():
            problem = problem.replace(**{name: pick(*values)}) if problem.uses(name) else problem
        if problem.uses("per"):
            across = ("channel", "tensor") if problem.static or not problem.int8_output else ()
            per = pick("row", "group", *across)
            problem = problem.replace(per=per, group=pick(3, 32) if per == "group" else None)
    schedule = ts.Schedule(tile_m=pick(None, 1, 4), tile_n=pick(None, 3, 16))
    data = pick("gaussian", "outliers", "large") if getattr(problem, "gated", False) is False else "outliers"
    return ts.Experiment(problem=problem, schedule=schedule, data=data, seed=draw(st.integers(0, 99)))


@settings(max_examples=500)
@given(experiments(), st.sampled_from(ts.isas()))
def test_every_option(experiment, isa):
    with ts.use_isa(isa):
        verdict = execute(experiment).verdict
    assert verdict.ok, verdict
    assert verdict.checked_rows == verdict.rows


@pytest.mark.parametrize("kind", get_args(RowKind))
def test_an_error_of_a_thousandth_is_found(kind, monkeypatch):
    def scaled(*arguments):
        result = transform(*arguments)
        values = result.scale if isinstance(result, ts.Codes) else result
        values *= np.float32(1.001)
        return result

    transform = steps._transform
    monkeypatch.setattr(steps, "_transform", scaled)
    assert not execute(ts.Experiment().change(op="row", kind=kind, dtype="f32")).verdict.ok


@pytest.mark.parametrize("op", ["row", "transfer"])
def test_a_large_one_is_simulated_in_full_and_run_on_a_sample(op, monkeypatch):
    monkeypatch.setattr("tilescope.run.budgets.ROW_VALUES", 1 << 14)
    result = ts.run_experiment(ts.make_experiment(op=op, rows="1m", machine="ascend910b"))
    assert result.ok and result.execution.sample == "16 of 1,048,576 rows"
    assert result.simulation.memory_bytes == pytest.approx(2**32, rel=0.01)


def test_an_option_of_another_kind_is_refused():
    with pytest.raises(ts.InputError, match="gemma does not apply to this softmax"):
        ts.RowOp(kind="softmax", gemma=True)
