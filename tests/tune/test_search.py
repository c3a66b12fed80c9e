"""Listing, ranking and restricting candidates. Everything here is simulated."""

import numpy as np
import pytest

import tilescope as ts
from tilescope.plan.buffers import check_buffers
from tilescope.run.result import simulate_experiment
from tilescope.sim import estimate, get_machine
from tilescope.tune import ranking
from tilescope.tune.candidates import read_candidates
from tilescope.tune.cases import list_cases, profile_for
from tilescope.tune.entry import find_rewrites, rank_case
from tilescope.tune.heatmap import heatmap
from tilescope.tune.profile import load_profile, parse_profile, profile_names
from tilescope.tune.search import Search

MATMUL = {"m": 200, "n": 1000, "k": 3000, "dtype": "bf16"}
DECODE = {"batch": 3, "kv_len": (3000, 17, 900), "heads": 24, "kv_heads": 2, "head_dim": 128}
MLA = {"heads": 48, "kv_heads": 1, "head_dim": 576, "latent_dim": 512, "kv_len": 700, "page_size": 128}


def quiet(stage, share):
    pass


def ranked(fields, machine, **options):
    experiment, search = ts.make_experiment(**fields, machine=machine), Search(**options)
    chip = get_machine(machine, measure=False)
    profile = profile_for(experiment, search, chip.kind)
    (case,) = list_cases(experiment, search, profile, False)
    target = profile.operation(experiment.problem.op)
    outcome = rank_case(
        case, target, chip, search.candidates, is_measured=False, needs_data=False, progress=quiet
    )
    outcome.settle_by_simulation()
    return outcome


@pytest.mark.parametrize("fields", [MATMUL, DECODE, {"op": "row", "rows": 100, "width": 5000}])
@pytest.mark.parametrize("machine", ["cpu", "a100", "ascend910b"])
def test_the_ranking_is_the_simulators(fields, machine):
    outcome = ranked(fields, machine)
    found = outcome.ranking
    places = np.unique(np.linspace(0, len(found.rows) - 1, 60).astype(int))
    alone = estimate(outcome.problem, [found.schedule(at) for at in places], outcome.machine)
    np.testing.assert_allclose(found.predicted_us[places], alone.predicted_us, rtol=1e-6)
    assert [bool(found.reasons[at]) for at in places] == (~alone.legal).tolist()
    assert (np.diff(found.predicted_us[: found.legal].astype(np.float32)) >= 0).all()
    assert len(found.rows) == len(set(found.rows)) == found.space.size
    assert outcome.best_us <= outcome.default_us


def test_an_illegal_candidate_names_its_buffer():
    outcome = ranked(MATMUL, "a100", profile="triton-matmul")
    last = list(outcome.candidates())[-1]
    assert (last.status, last.predicted_us) == ("illegal", None)
    assert last.reason.startswith("shared memory")
    assert "shared memory" in check_buffers(outcome.problem, last.schedule, outcome.machine).message


def test_knobs_are_pinned_listed_and_ranged_under_either_name():
    knobs = {"BLOCK_M": 32, "tile_n": [48, 64], "block-k": "32..128"}
    outcome = ranked(MATMUL | {"tile_m": 128}, "h100", profile="triton-matmul", knobs=knobs)
    values = outcome.ranking.space.values
    assert (values["tile_m"], values["tile_n"], values["tile_k"]) == ([32], [48, 64], [32, 64, 128])
    assert outcome.current.tile_m == 128
    assert outcome.best.tile_m == 32 and not outcome.may_win(outcome.current)


def test_pypto_keeps_to_its_limits_and_lists_rewrites_apart():
    outcome = ranked(MLA, "ascend910b", profile="pypto-mla")
    for each in outcome.candidates():
        schedule = each.schedule
        assert (schedule.tile_kv, schedule.split_kv, schedule.pipeline) == (128, 0, "dispatched")
        assert 48 % schedule.tile_q == 0
    rewrites = find_rewrites(outcome, quiet)
    assert rewrites and not any(outcome.may_win(each.schedule) for each in rewrites)
    for each in rewrites:
        alone = estimate(outcome.problem, each.schedule, outcome.machine).predicted_us[0]
        assert each.predicted_us == pytest.approx(alone) and alone < outcome.best_us


def test_a_knob_at_a_time_comes_near_the_whole_listing(monkeypatch):
    whole = ranked(MATMUL, "ascend910b")
    monkeypatch.setattr(ranking, "MAX_CANDIDATES", 100)
    partial = ranked(MATMUL, "ascend910b")
    assert whole.ranking.complete and not partial.ranking.complete
    assert len(partial.ranking.rows) < len(whole.ranking.rows) / 2
    assert whole.best_us <= partial.best_us <= 1.02 * whole.best_us


def test_the_heatmap_marks_what_cannot_run():
    outcome = ranked(MATMUL, "a100", profile="triton-matmul", knobs={"stages": 5})
    for best_of_others in (False, True):
        grid = heatmap(outcome, "tile_n", "tile_k", best_of_others)
        cells = [cell for row in grid.cells for cell in row]
        alone = estimate(outcome.problem, [cell.schedule for cell in cells], outcome.machine)
        assert [cell.predicted_us or np.nan for cell in cells] == pytest.approx(
            alone.predicted_us, nan_ok=True
        )
        assert grid.cells[-1][-1].reason and not grid.cells[0][0].reason
        assert (grid.cells[1][2].schedule.tile_n, grid.cells[1][2].schedule.tile_k) == (grid.x[2], grid.y[1])
        assert min(cell.predicted_us or np.inf for cell in cells) == pytest.approx(outcome.best_us)


def test_a_range_of_sizes_holds_its_ends():
    assert Search(batches="3..20", lengths="4k, 1k").model_dump(include={"batches", "lengths"}) == {
        "batches": (3, 4, 8, 16, 20),
        "lengths": (1024, 4096),
    }


@pytest.mark.parametrize(
    ("fields", "machine", "options", "message"),
    [
        (MATMUL, "cpu", {"profile": "triton-matmul"}, "such as h100"),
        (DECODE, "h100", {"profile": "triton-matmul"}, "is for matmul, not attention"),
        (MATMUL, "h100", {"profile": "triton"}, "unknown profile"),
        (MATMUL, "h100", {"profile": "triton-matmul", "knobs": {"split_k": 512}}, "fixed at 0"),
        (MATMUL, "h100", {"knobs": {"tile_mm": 5}}, "did you mean 'tile_m'"),
        (MATMUL, "h100", {"knobs": {"tile_m": "300..400"}}, "leaves no value"),
        (MATMUL, "h100", {"knobs": {"tile_m": 0}}, "tile_m is 0"),
        (MATMUL, "h100", {"knobs": {"order": "heads"}}, "does not apply to matmul"),
        (MATMUL, "h100", {"knobs": {"tile_m": 1024, "tile_n": 1024}}, "no candidate .* registers"),
        (MATMUL, "h100", {"knobs": {"page_size": 16}}, "only for attention"),
        (MATMUL, "h100", {"lengths": "1k"}, "no context length"),
        (MLA, "ascend910b", {"profile": "pypto-mla", "knobs": {"tile_q": 32}}, "must divide 48"),
        (MLA | {"window": 64}, "ascend910b", {"profile": "pypto-mla"}, "has no mask"),
        (DECODE, "h100", {"batches": range(1, 99), "lengths": range(1, 99)}, "limit is 1,024"),
        (DECODE, "h100", {"batches": "8..2"}, "runs backwards"),
        (DECODE, "h100", {"lengths": "512, 4,096"}, "no thousands separator"),
        (DECODE, "h100", {"budget": 0}, "budget is 0"),
    ],
)
def test_refusals(fields, machine, options, message):
    with pytest.raises(ts.InputError, match=message):
        ranked(fields, machine, **options)


def test_profiles():
    assert {"pypto-mla", "triton-matmul", "triton-paged"} <= {
        load_profile(name).name for name in profile_names()
    }
    text = 'version = 1\nname = "mine"\n[matmul.knobs]\ntile_m = { name = "BM", values = [48, 96] }\n'
    mine = parse_profile(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(), "mine.toml")
    outcome = ranked(MATMUL, "h100", profile=mine)
    assert outcome.ranking.space.values == {"tile_m": [48, 96]}
    for old, new, message in [
        ("version = 1", "version = 2", "version"),
        ("tile_m", "tile_q", "has no knob 'tile_q'"),
        ("[48, 96]", "[48, -1]", "tile_m is -1"),
        ("BM", "B'); import os #", "pattern"),
        ('name = "mine"', 'name = "mine"\ncommand = "ls"', "unknown key 'command'"),
    ]:
        with pytest.raises(ts.InputError, match=message):
            parse_profile(text.replace(old, new).encode(), "mine.toml")


def test_a_sharded_matmul_is_told_its_best_number_of_chunks():
    fields = {"op": "devices", "scheme": "matmul_all_reduce", "machine": "a100"}
    large = ts.make_experiment(**fields, tokens=8192, hidden=8192, inner=8192, chunks=1)
    tuning = ts.tune_experiment(large, knobs={"tile_m": 128, "tile_n": 128, "tile_k": 64})
    assert "Times are of matmul" in tuning.notes[-3] and "the whole layer takes" in tuning.notes[-2]
    chunks = int(tuning.notes[-1].split()[2])
    times = [simulate_experiment(tuning.best_experiment.change(chunks=each)) for each in (chunks, 1)]
    assert times[0].predicted_us < times[1].predicted_us
    with pytest.raises(ValueError, match="lies in its links"):
        ts.tune_experiment(ts.make_experiment(op="transfer", collective="all_gather", machine="a100"))


def test_candidates_are_read_as_a_spreadsheet_saves_them(tmp_path):
    (path := tmp_path / "tiles.csv").write_text('My tiles\r\n\r\nBLOCK_M,Tile N,l0\r\n64,"1,024",n/a\r\n')
    assert read_candidates(path, {"block_m": "tile_m"}) == [ts.Schedule(tile_m=64, tile_n=1024)]
