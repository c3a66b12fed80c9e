"""Sizes are chosen without any data, so real sizes cost nothing here."""

import numpy as np
import pytest
from hypothesis import given, settings

from experiments import attention_experiments, make
from tilescope.check.call import AttentionCall
from tilescope.run import budgets, cuts, prepared, sample
from tilescope.run.execution import execute
from tilescope.run.request import make_experiment
from tilescope.run.result import run_experiment
from tilescope.run.sample import sample_to_run, tokens_to_check
from tilescope.spec.errors import InputError


@pytest.mark.parametrize(
    ("model", "batch"), [("deepseek-v3", 4), ("deepseek-v3", 32), ("llama-3.1-8b", 4), ("llama-3.1-8b", 32)]
)
def test_usual_sizes_run_and_are_checked_in_full(model, batch):
    problem = make_experiment(model=model, batch=batch, kv_len=4096).problem
    assert sample_to_run(problem).note == ""
    assert len(tokens_to_check(problem, problem.kv_lens)) == batch


def test_a_sample_keeps_the_longest_sequence_and_says_what_it_is():
    problem = make_experiment(model="deepseek-v3", batch=200, q_len=2, kv_len="1k..32k").problem
    part = sample_to_run(problem)
    assert part.note == f"{part.problem.batch} of 200 sequences"
    assert (part.problem.kv_lens == problem.kv_lens[part.members]).all()
    assert part.problem.kv_lens.max() == problem.kv_lens.max()


@pytest.mark.parametrize(
    "fields",
    [
        {"batch": 65536, "kv_len": "16m", "q_len": "16m", "heads": 4096, "head_dim": 8192, "bias": True},
        {"page_size": "16m", "heads": 64, "kv_heads": 64, "head_dim": 8192},
        {"top_k": "16m", "q_len": 200},
        {"m": "16m", "n": "16m", "k": "16m", "batch": 65536},
        {"op": "transfer", "collective": "all_reduce", "devices": 256, "rows": 1, "width": "16m"},
        {"op": "devices", "scheme": "ring", "devices": 64, "tokens": "16m", "head_dim": 8192},
    ],
)
def test_the_largest_problems_still_have_a_sample(fields):
    assert " of " in sample_to_run(make(**fields).problem).note


@pytest.mark.parametrize("layer", ["full", "mla"])
def test_a_sample_of_a_prefill_is_a_prefill(layer):
    problem = make_experiment(model="deepseek-v3", layer=layer, kv_len="1m", q_len="8k").problem
    part = sample_to_run(problem).problem
    assert 16 <= np.max(part.q_len) < np.max(part.kv_len)


def test_a_long_prefill_is_checked_at_both_ends():
    problem = make_experiment(model="llama-3.1-8b", kv_len=4096, q_len=4096).problem
    tokens = tokens_to_check(problem, problem.kv_lens)
    assert sample_to_run(problem).note == "" and 16 < len(tokens) < 4096
    assert (tokens[0], tokens[-1]) == (0, 4095)


@settings(max_examples=60)
@given(attention_experiments())
def test_every_cut_of_every_kind_of_problem_is_valid(experiment):
    for cut in cuts.cuts(experiment.problem):
        assert cuts.describe_cut(experiment.problem, cut.problem)


def test_a_sample_is_simulated_in_full_and_has_no_measured_time(monkeypatch):
    experiment = make(batch=40, kv_len=301)
    monkeypatch.setattr(budgets, "RUN_SECONDS", 0.04)
    monkeypatch.setattr(sample, "CHECK_SECONDS", 0.002)
    result = run_experiment(experiment)
    summary = result.summary()
    assert summary["ok"] and summary["sample"].endswith("of 40 sequences")
    assert summary["measured_us"] is None and summary["sample_us"] > 0
    assert 0 < summary["checked_rows"] < summary["rows"]
    assert result.simulation.problem == experiment.problem
    assert np.isnan(result.execution.error_map.kernel).any()


def test_a_long_call_is_traced_on_the_run_that_is_checked(monkeypatch):
    calls, run = [], AttentionCall.run
    monkeypatch.setattr(AttentionCall, "run", lambda *given: calls.append(given) or run(*given))
    monkeypatch.setattr("tilescope.run.execution._SHORT_CALL_US", 0)
    done = execute(make())
    assert done.verdict.ok and done.trace.tiles.sum() > 0 and len(calls) == 1 + done.timing.repeats


def test_data_and_reference_outlive_a_change_of_schedule_but_not_of_data():
    first = prepared.prepare(make())
    expected = first.expected()
    assert prepared.prepare(make(tile_kv=8, machine="h100", threads=1)).expected() is expected
    other = prepared.prepare(make(seed=1))
    assert not np.array_equal(other.case.call.q, first.case.call.q)
    assert np.array_equal(prepared.prepare(make()).case.call.q, first.case.call.q)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"heads": 512, "kv_heads": 1, "head_dim": 4, "v_dim": 512, "kv_len": 2048, "split_kv": 1},
            "split_kv",
        ),
        ({"m": 2048, "n": 2048, "k": 64, "tile_m": 1, "tile_n": 1}, "4,194,304 tasks"),
        ({"op": "row", "rows": 4096, "width": 1024, "tile_m": 1, "tile_n": 1}, "4,194,304 tasks"),
        ({"op": "mla", "batch": 16, "hidden": "256k", "o.tile_m": 1, "o.tile_n": 1}, "o: .* tasks"),
    ],
)
def test_a_schedule_past_the_limits_is_refused_before_any_data_is_made(fields, words, monkeypatch):
    monkeypatch.setattr(prepared, "_make_case", lambda *_: pytest.fail("the data was made"))
    monkeypatch.setattr(budgets, "RUN_SECONDS", 100)
    with pytest.raises(InputError, match=words):
        execute(make_experiment(**fields))


@pytest.mark.parametrize("fields", [{"kv_heads": 1, "heads": 7}, {"kv_heads": 3, "heads": 15}])
def test_the_reference_is_the_same_in_blocks_of_any_size(fields, monkeypatch):
    case = prepared.prepare(make_experiment(**fields, q_len=5, kv_len=90, alibi="left", sinks=True)).case
    whole = case.expect()
    monkeypatch.setattr("tilescope.check.expect._BLOCK", 1)
    monkeypatch.setattr("tilescope.check.expect._SCORE_BLOCK", 1)
    monkeypatch.setattr("tilescope.check.expect.FEWEST_SCORE_ROWS", 3)
    in_blocks = case.expect()
    for name in ("exact", "stored", "tolerance", "lse", "lse_tolerance"):
        np.testing.assert_allclose(getattr(in_blocks, name), getattr(whole, name), rtol=1e-4, atol=1e-12)
