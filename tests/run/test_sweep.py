import pytest

import tilescope as ts
from experiments import make
from tilescope.run.result import simulate_experiment
from tilescope.run.sweep import sweep_values
from tilescope.spec.experiment import fields_for


@pytest.mark.parametrize("field", ["tile_kv", "batch", "kv_len", "dtype", "machine", "threads"])
def test_a_sweep_equals_its_experiments_one_by_one(field):
    experiment = make(kv_len="700, 90", machine="cpu" if field == "threads" else "h100")
    points = [point for point in ts.sweep(experiment, field) if not point.note]
    assert len(points) > 2
    for point in points:
        alone = simulate_experiment(experiment.change(**{field: point.value}))
        assert point.predicted_us == pytest.approx(alone.predicted_us, rel=1e-3)
        assert point.measured_us is None


@pytest.mark.parametrize("op", ["attention", "matmul"])
def test_every_field_can_be_swept_or_asks_for_values(op):
    experiment, asked = make(op=op, machine="ascend910b"), []
    for field in fields_for(op):
        try:
            values = sweep_values(experiment, field)[:2]
        except ts.InputError:
            asked.append(field)
            continue
        assert all(point.note or point.predicted_us > 0 for point in ts.sweep(experiment, field, values))
    assert "tensors" in asked and not {"kv_len", "m", "tile_q", "dtype"} & set(asked)


def test_points_that_cannot_run_say_why_and_the_rest_go_on():
    experiment = make(machine="h100", kv_len=9000)
    zero, fine, large = ts.sweep(experiment, "tile_kv", [0, 64, 8192], measure=True)
    assert "tile_kv is 0" in zero.note and zero.ok is None
    assert fine.ok and fine.measured_us > 0 and fine.predicted_us > 0 and not fine.note
    assert large.ok and large.predicted_us is None and "nearest tile" in large.note
    assert [bool(point.note) for point in ts.sweep(experiment, "order", ["heads", "rows"])] == [False, True]


def test_cache_modes_trade_bytes_for_error():
    experiment = make(kv_heads=1, head_dim=576, latent_dim=512, window=64, kv_len=100, data="outliers")
    modes = {point.value: point for point in ts.compare_cache_modes(experiment)}
    assert all(point.ok and point.measured_us > 0 for point in modes.values())
    sizes = [modes[name].bytes_per_token for name in ("f16", "int8 NZ latent, f16 rope", "int8", "int4")]
    assert sizes == [1152, 512 + 4 + 128, 576 + 4, 288 + 8]
    lost = [modes[name].storage_error for name in ("f32", "f16", "int8", "int4")]
    assert lost == sorted(lost) and modes["int8 per channel"].storage_error < modes["int8"].storage_error
    assert modes["f16 ring"].storage_error == modes["f16 NZ"].storage_error == modes["f16"].storage_error
