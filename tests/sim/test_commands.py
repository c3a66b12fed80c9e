"""`tilescope predict` and `tilescope calibrate`."""

import csv
import io

import numpy as np
import pytest

from tilescope.app.cli import main
from tilescope.sim import estimate, get_machine, simulate
from tilescope.sim.calibration import with_kernel
from tilescope.spec.problem import Attention, Matmul
from tilescope.spec.schedule import Schedule

TABLE = """\
op,m,n,k,dtype,tile_m,tile_n,tile_k,stages,batch,kv_len,heads,kv_heads,page_size,tile_kv,note,measured_us
matmul,512,4096,4096,bf16,,,,,,,,,,,=1+1,31.50
matmul,512,4096,4096,bf16,256,256,128,5,,,,,,,too large,
attention,,,,fp8,,,,,2,"[100, 9000]",32,8,64,32,,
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
        ("op,m\nmatmul,8\nmatmul,0\n", "line 3: m is 0"),
        ("op,m\nconv,8\n", "line 2: op is 'conv'"),
        ("op,m,heads\nmatmul,8,4\n", "line 2: heads is no field of matmul"),
        ("op,heads,kv_heads\nattention,6,4\n", "line 2: heads (6) must be a multiple"),
        ("op,m,num_stages\nmatmul,8,4\n", "rename it 'stages'"),
        ("op,m,measured_us\nmatmul,8,-1\n", "line 2: measured_us is -1"),
        ("op,m,order\nmatmul,8,\nmatmul,9,rows\nmatmul,8,longest\nmatmul,8,\n", "line 4: order 'longest'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, capsys, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    status, out, err = run(capsys, "predict", path, "--machine", "a100")
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("speed", [0.6, 1.8])
def test_calibrate_recovers_a_machine_from_its_attention_timings(tmp_path, capsys, speed):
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


def test_calibrate_refuses_what_it_cannot_use(tmp_path, capsys):
    (table := tmp_path / "table.csv").write_text("op,m\nmatmul,8\n")
    for arguments, message in [
        ([table, "-o", tmp_path / "out.toml"], "no row has both a measured_us"),
        ([table, "-o", table], "would overwrite the table"),
        (["-o", tmp_path / "out.toml"], "only this CPU can be measured"),
    ]:
        status, _, err = run(capsys, "calibrate", "--machine", "h100", *arguments)
        assert status == 2
        assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]
