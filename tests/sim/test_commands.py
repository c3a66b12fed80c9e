"""`tilescope predict` and `tilescope calibrate`."""

import csv
import io

import numpy as np
import pytest

from tilescope.app.cli import main
from tilescope.sim import estimate, get_machine, simulate
from tilescope.sim.calibration import with_kernel
from tilescope.sim.timings import parse_timings, row_fields
from tilescope.spec.field_text import to_text
from tilescope.spec.problem import Attention, Matmul, RowOp, Transfer
from tilescope.spec.schedule import Schedule

TABLE = """\
op,m,n,k,dtype,tile_m,tile_n,tile_k,stages,batch,kv_len,heads,kv_heads,head_dim,page_size,tile_kv,note,measured_us
matmul,512,4096,4096,bf16,,,,,,,,,,,,=1+1,31.50
matmul,512,4096,4096,bf16,256,256,128,5,,,,,,,,too large,
attention,,,,fp8,,,,,2,"[100, 9000]",32,8,64,64,32,,
"""


def run(capsys, *arguments):
    status = main(list(map(str, arguments)))
    return status, *capsys.readouterr()


def test_predict_adds_a_column_and_keeps_the_rest(tmp_path, capsys):
    (path := tmp_path / "table.csv").write_text(TABLE)
    status, out, err = run(capsys, "predict", path, "--machine", "h100")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert status == 0
    assert [line.rsplit(",", 1)[0] for line in out.splitlines()] == TABLE.replace("=1", "'=1").splitlines()
    attention = Attention(batch=2, kv_len=(100, 9000), heads=32, kv_heads=8, page_size=64, dtype="fp8")
    expected = estimate(
        [Matmul(m=512, n=4096, k=4096, dtype="bf16"), attention], [None, Schedule(tile_kv=32)], "h100"
    )
    assert [float(rows[at]["predicted_us"]) for at in (0, 2)] == pytest.approx(
        expected.predicted_us, abs=1e-4
    )
    assert rows[1]["predicted_us"] == ""
    assert "simulated on h100" in err
    assert "On line 3: shared memory is" in err
    path.write_text(out)
    assert run(capsys, "predict", path, "--machine", "h100")[1] == out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k\n8,8,8\n0,8,8\n", "line 3: m is 0"),
        ("op,m\nconv,8\n", "line 2: op is 'conv'"),
        ("op,m,heads\nmatmul,8,4\n", "line 2: heads is no field of matmul"),
        ("kv_len,head_dim,heads,kv_heads\n9,64,6,4\n", "line 2: heads (6) must be a multiple"),
        ("op,m,num_stages\nmatmul,8,4\n", "rename it 'stages'"),
        ("m,n,k,Precision\n8,8,8,w4a16\n", "rename it 'dtype'"),
        ("m,n,k,measured_us\n8,8,8,-1\n", "line 2: measured_us is -1"),
        ("m,n,k,order\n8,8,8,\n9,8,8,rows\n8,8,8,longest\n8,8,8,\n", "line 4: order 'longest'"),
        ("m,n,k,order\n8,8,8,longest\n", "line 2: order 'longest'"),
        ("op,m,n,k\nmatmul,8,8,8\nmatmul,8,8", "line 3: k is missing"),
        ("op,kv_len,heads\nattention,100,8\n", "line 2: head_dim is missing"),
        ("kv_len,heads,head_dim,tile_m\n100,8,64,16\n", "tile_m does not apply to attention"),
        ("m,n,k,mesured_us\n8,8,8,1\n", "rename it 'measured_us'"),
        (
            "kv_len,heads,head_dim,dtype,kv_cache_dtype\n9,8,64,bf16,fp8\n",
            "line 2: kv_cache_dtype and dtype differ",
        ),
        ("op,m,n,k\n", "has a header but no rows"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, capsys, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    status, out, err = run(capsys, "predict", path, "--machine", "a100")
    assert (status, out) == (2, "")
    assert message in err


def predicted(tmp_path, capsys, text, machine="h100"):
    (path := tmp_path / "table.csv").write_text(text)
    status, out, err = run(capsys, "predict", path, "--machine", machine)
    assert status == 0, err
    return list(csv.DictReader(io.StringIO(out))), err


@pytest.mark.parametrize(
    ("text", "meant", "note"),
    [
        ("m,n,k\n16,4096,4096", Matmul(m=16, n=4096, k=4096, dtype="bf16"), "no dtype, it is bf16"),
        (
            "kv_len,heads,head_dim\n9000,32,128",
            Attention(kv_len=9000, heads=32, kv_heads=32, head_dim=128),
            "no kv_heads, it is one for each query head",
        ),
        (
            "kv_len,heads,kv_heads,head_dim,latent_dim\n9000,128,,576,512",
            Attention(kv_len=9000, heads=128, kv_heads=1, head_dim=576, latent_dim=512),
            "one in all for MLA",
        ),
        (
            'kv_len,heads,head_dim,batch,gpu\n"4,096",8,64,2,H100\n"[5, 9]",8,64,,H100',
            Attention(batch=2, kv_len=4096, heads=8, kv_heads=8, head_dim=64),
            "they change no time: gpu",
        ),
    ],
)
def test_an_absent_column_means_the_usual_case(tmp_path, capsys, text, meant, note):
    rows, err = predicted(tmp_path, capsys, text)
    assert float(rows[0]["predicted_us"]) == pytest.approx(
        simulate(meant, None, "h100").predicted_us, abs=1e-4
    )
    assert note in err


@pytest.mark.parametrize(
    "problem", [Matmul(), Attention(), Attention(batch=2, kv_len=(5, 9)), RowOp(), Transfer()]
)
def test_a_problem_written_as_a_row_is_read_back(problem):
    fields = row_fields(problem)
    cells = [
        f"[{to_text(value)}]" if isinstance(value, tuple) else to_text(value) for value in fields.values()
    ]
    assert parse_timings(f"{';'.join(fields)}\n{';'.join(cells)}").problems == [problem]


@pytest.mark.parametrize("column", ["pipeline,dispatched", "l1_reuse,4"])
def test_no_error_is_quoted_for_an_order_that_nothing_has_measured(tmp_path, capsys, column):
    name, cell = column.split(",")
    _, err = predicted(tmp_path, capsys, f"m,n,k,{name}\n256,4096,4096,{cell}\n", "ascend910b")
    assert "no measurement of dispatched tasks" in err and "mean error" not in err
    _, err = predicted(tmp_path, capsys, f"m,n,k,{name}\n256,4096,4096,{cell}\n8,4096,4096,\n", "ascend910b")
    assert "no measurement of dispatched tasks" in err and "mean error" in err


def test_notes_stay_text_and_numbers_stay_numbers(tmp_path, capsys):
    formulas, numbers = ["=A1", "@SUM(A1)", "+cmd|x", "-2+3", "-1-1"], ["-1.5", "+3", "-1e-05", "-1,0,0", "-"]
    lines = [f'8,64,64,"{note}"' for note in formulas + numbers]
    rows, _ = predicted(tmp_path, capsys, "\n".join(["m,n,k,=note", *lines]))
    assert [row["'=note"] for row in rows] == [f"'{formula}" for formula in formulas] + numbers


@pytest.mark.parametrize("speed", [0.6, 1.8])
def test_calibrate_recovers_a_machine_from_its_attention_timings(tmp_path, capsys, speed, monkeypatch):
    monkeypatch.setattr("tilescope.sim.calibration._MOST_FITTED", 50)  # so that a draw of the rows is fitted
    start = get_machine("ascend910b")
    kernel = start.kernel("custom_attention").replace(launch_us=20, step_us=0.5)
    rates = {name: getattr(start, name) * speed for name in ("clock_mhz", "memory_gbs", "l2_gbs")}
    truth, rng = with_kernel(start, "custom_attention", kernel).replace(**rates), np.random.default_rng(1)
    cells = 2 ** rng.integers([0, 8, 4, 7], [8, 14, 9, 11], (90, 4))
    problems = [
        Attention(batch=batch, kv_len=keys, page_size=page, heads=32, kv_heads=8, head_dim=128)
        for batch, keys, page, _ in cells
    ]
    times = estimate(problems, [Schedule(tile_kv=tile) for tile in cells[:, 3]], truth).predicted_us
    lines = [f"{','.join(map(str, row))},32,8,128,{time}" for row, time in zip(cells, times, strict=True)]
    table, output = tmp_path / "mine.csv", tmp_path / "mine.toml"
    table.write_text(
        "\n".join(["batch,kv_len,page_size,tile_kv,heads,kv_heads,head_dim,measured_us", *lines])
    )

    status, out, _ = run(capsys, "calibrate", table, "--machine", "ascend910b", "-o", output)
    assert status == 0
    assert ("faster than ascend910b2 can be" in out) == (speed > 1)
    unseen, tile = problems[0].replace(batch=24, kv_len=3000), Schedule(tile_kv=256)
    fitted = simulate(unseen, tile, output)
    assert fitted.predicted_us == pytest.approx(simulate(unseen, tile, truth).predicted_us, rel=0.05)
    assert fitted.error_percent < 4
    assert "held-out timings (mine.csv)" in fitted.error_note
    assert fitted.machine.kernel("matmul") == start.kernel("matmul")


def test_a_long_table_is_priced_in_parts(monkeypatch):
    rows = ["m,n,k,order", *(f"{size},4096,512," for size in (1, 30, 500, 64, 7000))]
    whole = parse_timings("\n".join(rows)).predict("h100")
    monkeypatch.setattr("tilescope.sim.timings._PRICED_AT_ONCE", 2)
    parts = parse_timings("\n".join(rows)).predict("h100")
    assert parts.predicted_us.tolist() == pytest.approx(whole.predicted_us.tolist())
    assert parts.family.tolist() == whole.family.tolist() and parts.legal.all()
    with pytest.raises(ValueError, match="line 7: order 'longest'"):
        parse_timings("\n".join([*rows, "8,8,8,longest"])).predict("h100")


def test_timings_in_another_unit_are_noticed(tmp_path, capsys):
    table, fitted = tmp_path / "table.csv", tmp_path / "fitted.toml"
    table.write_text("m,n,k,measured_us\n64,4096,4096,0.02\n")
    status, _, err = run(capsys, "calibrate", table, "--machine", "h100", "-o", fitted)
    assert status == 2 and "microseconds" in err and not fitted.exists()
    table.write_text("m,n,k,measured_us\n64,4096,4096,20000\n")  # which a very slow kernel may take
    assert "microseconds" in run(capsys, "calibrate", table, "--machine", "h100", "-o", fitted)[1]


def test_calibrate_refuses_what_it_cannot_use(tmp_path, capsys):
    (table := tmp_path / "table.csv").write_text("m,n,k\n8,8,8\n")
    for arguments, message in [
        ([table, "-o", tmp_path / "out.toml"], "has no measured_us"),
        ([table, "-o", table], "would overwrite the table"),
        (["-o", tmp_path / "out.toml"], "only this CPU can be measured"),
    ]:
        status, _, err = run(capsys, "calibrate", "--machine", "h100", *arguments)
        assert status == 2
        assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]
