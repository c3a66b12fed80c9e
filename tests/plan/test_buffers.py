import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilescope.plan.buffers import check_buffers
from tilescope.spec.machine_files import load_machine
from tilescope.spec.problem import Attention, Matmul, RowOp, Transfer
from tilescope.spec.schedule import Schedule

ASCEND, H100 = load_machine("ascend910b"), load_machine("h100")
MLA = Attention(batch=32, heads=128, kv_heads=1, head_dim=576, latent_dim=512, kv_len=4096, page_size=4096)
HIGH_THROUGHPUT = Schedule(
    tile_q=128, c1=(128, 128, 128, 256, 128, 256), v1=(16, 256), c2=(128, 128, 256, 256, 128, 128),
    v2=(16, 256), pipeline="dispatched",
)  # fmt: skip
F16 = Matmul(m=512, n=512, k=512, dtype="f16")


def kib(report, field):
    return {fill.buffer: fill.used / 1024 for fill in report.fills if fill.field == field}


def test_the_originals_high_throughput_tiles():
    report = check_buffers(MLA, HIGH_THROUGHPUT, ASCEND)
    assert report.legal
    assert kib(report, "c1") == {"L0A": 32, "L0B": 32, "L0C": 64, "L1": 192}
    assert kib(report, "c2") == {"L0A": 64, "L0B": 64, "L0C": 64, "L1": 128}
    assert [warning[:24] for warning in report.warnings[:2]] == [
        f"L0{side} cannot double-buffer" for side in "AB"
    ]


def test_an_overflow_names_the_buffer_the_excess_and_the_nearest_tile():
    report = check_buffers(MLA, HIGH_THROUGHPUT.replace(c2=(128, 128, 256, 256, 160, 160)), ASCEND)
    assert report.message == (
        "L0B is 16 KiB over: it needs 80 KiB for c2's right operand, and it holds 64 KiB. "
        "The nearest tile that fits has c2=128,128,256,256,128,128."
    )


@pytest.mark.parametrize(
    ("problem", "fields", "text"),
    [
        (F16, {"tile_m": 128, "tile_n": 128, "tile_k": 96, "l0": (128, 128, 64)}, "whole multiple"),
        (F16, {"tile_m": 128, "tile_n": 120, "tile_k": 64}, "a multiple of 16 elements"),
        (F16.replace(dtype="w8a8"), {"tile_m": 32, "tile_n": 32, "tile_k": 48}, "of 32 bytes"),
        (F16.replace(transpose_x=True), {"tile_m": 8, "tile_n": 32}, "x transposed"),
        (F16.replace(bias=True), {"tile_m": 16, "tile_n": 512, "tile_k": 32}, "bias table is 1 KiB over"),
        (MLA, {"v1": (16, 100)}, "multiple of 32 bytes"),
        (MLA, {"v2": (64, 512)}, "UB is 192 KiB over"),
        (RowOp(rows=64, width=7168), {"tile_m": 8, "tile_n": 7168}, "UB is 256 KiB over"),
        (Transfer(kind="scatter", width=512), {"tile_n": 256}, "may not cut"),
    ],
)
def test_each_of_ascends_rules(problem, fields, text):
    report = check_buffers(problem, Schedule(**fields), ASCEND)
    assert text in report.message
    assert check_buffers(problem, report.nearest, ASCEND).legal


def test_an_unaligned_m_and_a_tile_past_the_edge_are_allowed():
    report = check_buffers(Matmul(m=4, n=64, k=128), Schedule(tile_m=4, tile_n=64, tile_k=256), ASCEND)
    assert report.legal
    assert "the cube pads it" in report.warnings[0]


def test_a_cpu_cache_that_overflows_is_only_a_warning():
    report = check_buffers(MLA, Schedule(tile_q=128, tile_kv=4096), load_machine("cpu"))
    assert report.legal
    assert any(warning.startswith("L2 is") for warning in report.warnings)


_SIZES = st.integers(1, 1500)


@settings(max_examples=40)
@given(st.sampled_from([ASCEND, H100]), _SIZES, _SIZES, _SIZES, st.tuples(*[_SIZES] * 6), st.booleans())
def test_the_nearest_tile_fits(machine, first, second, third, cube, attention):
    problem, schedule = F16, Schedule(tile_m=first, tile_n=second, tile_k=third)
    if attention:
        problem, schedule = MLA, Schedule(tile_q=first, tile_kv=second, c1=cube)
    report = check_buffers(problem, schedule, machine)
    assert report.legal == (report.nearest is None)
    assert check_buffers(problem, report.nearest or schedule, machine).legal
