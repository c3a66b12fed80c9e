import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sim.cases import CPU, GQA, MLA, PROBLEMS
from tilescope.plan.attention import plan_attention
from tilescope.plan.defaults import cpu_schedule
from tilescope.sim import compare, estimate, estimate_batches, resolve, simulate, simulate_all
from tilescope.spec.errors import InputError
from tilescope.spec.machine_files import machine_names
from tilescope.spec.problem import Attention, Matmul, RowOp
from tilescope.spec.schedule import Schedule

MACHINES = [CPU, *(name for name in machine_names() if name != "cpu")]
LARGE = Matmul(m=4096, n=4096, k=4096, dtype="f16")
TILE = Schedule(tile_m=128, tile_n=128, tile_k=64, stages=3, warps=4)


def time_of(problem, machine, schedule=None, **fields):
    return simulate(problem, (schedule or Schedule()).replace(**fields), machine).predicted_us


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: getattr(machine, "name", machine))
def test_one_call_one_by_one_and_the_resolved_schedule_all_agree(machine):
    together = estimate(PROBLEMS, None, machine)
    assert together.legal.all()
    for problem, time in zip(PROBLEMS, together.predicted_us, strict=True):
        alone = simulate(problem, None, machine)
        assert alone.predicted_us == pytest.approx(time, rel=1e-3)
        assert time_of(problem, machine, resolve(problem, None, machine)) == pytest.approx(alone.predicted_us)
        assert sum(alone.breakdown.parts.values()) == pytest.approx(alone.predicted_us)
        assert min(alone.breakdown.parts.values()) >= -1e-9


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: getattr(machine, "name", machine))
def test_nothing_beats_the_roofline(machine):
    weights = Matmul(m=1, n=65536, k=32768, dtype="f16")
    for problem in (
        LARGE,
        weights,
        Attention(batch=256, kv_len=8192, **GQA),
        Attention(batch=512, kv_len=8192, **MLA),
    ):
        simulation = simulate(problem, None, machine)
        assert simulation.predicted_us >= 0.995 * simulation.roofline.limit_us


@settings(max_examples=60)
@given(st.data())
def test_the_work_is_the_plans(data):
    batch = data.draw(st.integers(1, 4))
    kv_len = data.draw(st.lists(st.integers(1, 300), min_size=batch, max_size=batch))
    q_len = [data.draw(st.integers(1, keys)) for keys in kv_len]
    prefix = min(np.subtract(kv_len, q_len))
    mask = data.draw(
        st.sampled_from(
            [
                {},
                {"window": 37},
                {"chunk": 50, "window": 20},
                {"causal": False},
                {"top_k": 9},
                {"shared_prefix": prefix},
            ]
        )
    )
    problem = Attention(batch=batch, kv_len=kv_len, q_len=q_len, heads=6, kv_heads=3, **mask)
    tiles = {name: data.draw(st.integers(1, 70)) for name in ("tile_q", "tile_kv")}
    schedule = Schedule(
        **tiles, split_kv=data.draw(st.sampled_from([None, 0, 45])), task_heads=data.draw(st.integers(1, 3))
    )
    simulation, plan = simulate(problem, schedule, CPU), plan_attention(problem, schedule, CPU.cores)
    work, tokens = simulation.priced.work, plan.tokens
    assert simulation.breakdown.tasks == plan.task_count
    assert work.kinds.all_steps.sum() == len(plan.kv_tiles(plan.tasks())[0])
    pairs = 9 * len(tokens) if problem.top_k else (tokens["key_end"] - tokens["key_begin"]).sum()
    assert simulation.flops == 2 * pairs * 6 * 128


def test_the_cpu_resolves_to_what_its_kernels_use():
    problem = PROBLEMS[4]
    assert resolve(problem, Schedule(tile_kv=32), CPU) == cpu_schedule(problem, 4).replace(tile_kv=32)


def test_one_task_past_a_wave_costs_another():
    tile = Schedule(tile_m=128, tile_n=256)
    full, over, two = (
        time_of(LARGE.replace(m=128, n=256 * tasks), "ascend910b", tile) for tasks in (24, 25, 48)
    )
    assert 1.3 * full < over < two


def test_padding_is_paid_for_and_named():
    exact, ragged = (simulate(LARGE.replace(m=m, n=32768), TILE, "a100") for m in (256, 257))
    assert ragged.predicted_us > 1.3 * exact.predicted_us
    assert (
        ragged.breakdown.parts["padding"] > 0.2 * ragged.predicted_us > 10 * exact.breakdown.parts["padding"]
    )


@pytest.mark.parametrize("machine", ["a100", "ascend910b"])
def test_a_single_buffer_stalls_and_the_explanation_adds_another(machine):
    single = simulate(LARGE.replace(m=512, n=1024), Schedule(tile_m=128, tile_n=128, stages=1), machine)
    assert single.breakdown.parts["stalls"] > 0.05 * single.predicted_us
    assert time_of(single.problem, machine, single.given, stages=3) < 0.8 * single.predicted_us


def test_a_square_wave_reuses_the_shared_cache():
    problem = Matmul(m=16384, n=16384, k=4096, dtype="f16")
    rows, bands = (simulate(problem, TILE.replace(swizzle=swizzle), "h100") for swizzle in (1, 16))
    assert bands.memory_bytes < 0.5 * rows.memory_bytes
    assert bands.loaded_bytes == rows.loaded_bytes
    assert bands.predicted_us < rows.predicted_us


def test_a_ragged_batch_leaves_cores_idle_until_it_is_split():
    ragged = simulate(
        Attention(batch=24, kv_len=[32768] + [512] * 23, **MLA),
        Schedule(split_kv=0, tile_q=128),
        "ascend910b",
    )
    assert ragged.bound == "idle"
    best = ragged.changes[0]
    assert best.field == "split_kv"
    assert best.saving > 0.6
    assert best.predicted_us == pytest.approx(time_of(ragged.problem, "ascend910b", best.schedule))
    assert f"split_kv={best.value} helps most, saving {best.saving:.0%}" in ragged.explanation


@pytest.mark.parametrize("machine", [CPU, "h100", "ascend910b"], ids=["cpu", "h100", "ascend"])
def test_what_a_mask_or_a_format_saves_shows(machine):
    decode = Attention(batch=64, kv_len=8192, **GQA)
    whole = time_of(decode, machine, kernel="custom")
    for change in (
        {"window": 1024},
        {"top_k": 512},
        {"chunk": 3000},
        {"shared_prefix": 8000},
        {"inactive": range(48)},
    ):
        assert time_of(decode.replace(**change), machine, kernel="custom") < 0.7 * whole, change
    assert (
        simulate(decode.replace(dtype="int8"), None, machine).memory_bytes
        < 0.55 * simulate(decode, None, machine).memory_bytes
    )
    assert time_of(decode.replace(page_size=1), machine, kernel="custom") > whole
    images = PROBLEMS[11].replace(heads=64)
    assert time_of(images, machine, tile_q=128, tile_kv=128) < 0.8 * time_of(
        images.replace(sparse=None), machine, tile_q=128, tile_kv=128
    )


def test_each_of_the_originals_options_has_its_effect():
    problem = Attention(batch=32, kv_len=4096, **MLA | {"page_size": 512})
    original = Schedule(pipeline="dispatched", c1=(128, 128, 64, 64, 128, 128), parallel_floor=2)

    def with_options(**fields):
        return time_of(problem, "ascend910b", original, **fields)

    plain, merged = with_options(), with_options(n_buffer=4)
    assert with_options(l1_reuse=4) < merged < plain
    assert (
        with_options(n_buffer=4, copy_in_bound=1024)
        == with_options(n_buffer=4, parallel_floor=10**6)
        == plain
    )
    assert with_options(n_buffer=16, unroll=4, copy_in_bound=1 << 24) < with_options(
        n_buffer=16, copy_in_bound=1 << 24
    )
    assert with_options(combine_axis=False) > plain
    assert with_options(pipeline="skewed") < merged
    assert time_of(problem.replace(layout="nz"), "ascend910b", original) < plain


def test_a_tile_that_cannot_run_has_no_time():
    too_large = Schedule(tile_m=256, tile_n=256, tile_k=128, stages=4)
    found = estimate(LARGE, [TILE, too_large], "a100")
    assert found.legal.tolist() == [True, False]
    assert np.isnan(found.predicted_us).tolist() == [False, True]
    with pytest.raises(InputError, match=r"shared memory is 220 KiB over.*nearest tile that fits"):
        simulate(LARGE, too_large, "a100")


def test_memory_does_not_grow_with_the_number_of_identical_tiles():
    huge = [
        Matmul(m=1 << 20, n=1 << 20, k=1 << 20, dtype="f16"),
        Attention(batch=65536, kv_len=1 << 24, **GQA),
    ]
    estimate(huge, None, "h100")
    tracemalloc.start()
    times = estimate(huge, Schedule(split_kv=64), "h100").predicted_us
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(times).all()
    assert peak < 1 << 20


@pytest.mark.parametrize("machine", [CPU, "rtx4090", "ascend910b"], ids=["cpu", "rtx4090", "ascend"])
def test_batches_as_arrays_cost_what_their_problems_do(machine):
    layer = Attention(window=3000, **GQA)
    problems = [
        layer.replace(batch=3, q_len=(1, 1, 500), kv_len=(70, 5000, 800)),
        layer.replace(batch=9, kv_len=40),
    ]
    found = estimate_batches(layer, [3, 1], [1, 1, 500, 1], [70, 5000, 800, 40], None, machine, [1, 1, 1, 9])
    assert found.predicted_us == pytest.approx(estimate(problems, None, machine).predicted_us, rel=1e-3)
    with pytest.raises(InputError, match="add up"):
        estimate_batches(layer, [3], 1, [70], None, machine)


def test_a_comparison_says_where_the_difference_is():
    slow, fast = (
        simulate(LARGE.replace(m=1024, n=1024), TILE.replace(stages=stages), "a100") for stages in (2, 4)
    )
    found = compare(slow, fast)
    assert sum(found.differences.values()) == pytest.approx(fast.predicted_us - slow.predicted_us)
    assert min(found.differences, key=found.differences.get) == "stalls"
    assert found.beyond_error
    assert found.sentence.startswith("With stages=4, the second takes")
    assert "within 1%" in compare(slow, slow).sentence


def test_a_list_adds_its_steps_and_a_fused_one_saves_its_launch():
    steps = [("norm", RowOp(), None), ("project", LARGE, None)]
    apart = simulate_all(steps, "ascend910b")
    assert apart.predicted_us == pytest.approx(time_of(RowOp(), "ascend910b") + time_of(LARGE, "ascend910b"))
    assert apart.explanation.startswith("project takes 99% of the time, and is bound by")
    fused = simulate_all([steps[0], ("project", LARGE, Schedule(fused=True))], "ascend910b")
    assert compare(apart, fused).differences["project"] < -1
    with pytest.raises(InputError, match="two steps are called 'norm'"):
        simulate_all(steps[:1] * 2, "ascend910b")


def test_every_time_carries_its_error_or_says_that_there_is_none():
    assert "held-out timings" in simulate(LARGE, None, "h100").error_note
    assert 0 < simulate(LARGE, None, "h100").error_percent < 7
    assert "fitted to" in simulate(LARGE, Schedule(tile_m=128), "ascend910c").error_note
    for problem, schedule, machine in [
        (LARGE, None, "ascend310p"),
        (LARGE, None, "h200"),
        (PROBLEMS[4], Schedule(tile_kv=64), "h100"),
    ]:
        simulation = simulate(problem, schedule, machine)
        assert simulation.error_percent is None
        assert simulation.error_note.startswith("There is no measurement")


def test_dispatched_tasks_do_not_borrow_the_error_of_hand_written_kernels():
    problem, tile = Matmul(dtype="f16"), Schedule(tile_m=32, tile_n=128, tile_k=128)
    assert simulate(problem, tile, "ascend910b").error_percent > 0
    dispatched = simulate(problem, tile.replace(pipeline="dispatched"), "ascend910b")
    assert dispatched.error_percent is None and "no measurement of dispatched" in dispatched.error_note


def test_a_cache_that_main_memory_cannot_hold_is_named():
    problem = Attention(batch=64, kv_len=131072, heads=32, kv_heads=8, head_dim=128)
    assert "32.0 GiB, and main memory holds 24 GiB" in simulate(problem, None, "rtx4090").buffers.warnings[0]
    assert not any("main memory" in warning for warning in simulate(problem, None, "h100").buffers.warnings)
