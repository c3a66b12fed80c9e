import io
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from pages import Visit
from tilescope.app.workbench.examples import EXAMPLES, example
from tilescope.app.workers import shared_workers
from tilescope.sim import cpu, machines
from tilescope.spec.experiment import fields_for
from tilescope.spec.experiment_files import from_link, from_toml

SLOW = "v=1&heads=32&kv_heads=8&head_dim=128&kv_len=4096&q_len=1024"
CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 6}


@pytest.fixture
def visit():
    opened = []

    def start(*arguments, **options):
        opened.append(Visit(*arguments, **options))
        return opened[-1]

    yield start
    for page in opened:
        page.bench.close()


@pytest.mark.parametrize(
    "link",
    [
        "",
        "v=1&q_len=0",
        "v=1&kv_len=0,5,700&q_len=1,0,3&split_kv=100&order=splits&machine=ascend910b",
        "v=1&batch=3&kv_len=300&shared_prefix=100&q_len=2&dtype=int4&layout=nz",
        "v=1&top_k=40&q_len=3&machine=h100",
        "v=1&window=40&cache=ring&kv_len=300",
        "v=1&head_keep=20,100&batch=2&cache=contiguous",
        "v=1&op=matmul&batch=3&m=37&n=100&k=300&split_k=128&tile_k=48&tile_m=8&swizzle=2",
        "v=1&op=matmul&m=600&tile_m=512&tile_n=512&tile_k=512&machine=a100",
        "v=1&op=row",
        "v=1&op=experts&devices=2&shared_inner=32&skew=1&machine=h100",
        "v=1&op=devices&scheme=grid&chunks=2&machine=a100",
        "v=1&op=mla&machine=ascend910b&original_tiles=true&int8_output=true",
    ],
)
def test_every_view_draws_and_takes_clicks(visit, link):
    page = visit(link)
    assert page.find("result")["state"] == "correct"
    for view in page.views():
        page.use("view", view, wait=view != "modes")
        for block in page.blocks([page.bench.view]):
            if block["type"] == "grid" and block["live"]:
                page.use(block["key"], [0.9 * size for size in block["shape"]])
        assert page.find(f"view_{view}"), page.words("failure")
        assert not page.find("message")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_simulated_at_once(visit, name):
    page = visit()
    page.use("example", name, wait=False)
    assert page.experiment == example(name)
    assert page.find("simulated")["value"].endswith("s") and not page.find("failure")


def test_every_field_that_applies_has_a_control(visit):
    page = visit("v=1&dtype=int8&head_dim=80&latent_dim=64&machine=ascend910b", wait=False)
    missing = {name for name in fields_for("attention") if not page.find(name)}
    assert missing == {"warps", "overlap", "producer", "tensors", "v_dim"}
    page.use("machine", "h100", wait=False)
    assert page.find("warps") and not page.find("c1")


def test_an_option_that_loses_its_meaning_goes(visit):
    page = visit("v=1&dtype=int8&offset=true&scaling=channel")
    page.use("dtype", "bf16")
    assert not page.find("offset") and not page.find("message")
    assert page.experiment.flat() == {"op": "attention", "dtype": "bf16"}


def test_a_distribution_is_drawn_again_for_a_new_batch(visit):
    page = visit("v=1")
    page.use("kv_len", "uniform(10, 900)")
    page.use("batch", "6")
    assert len(set(page.experiment.problem.kv_len)) == 6
    assert page.find("kv_len")["value"] == "uniform(10, 900)"


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("tile_kv", "0", "tile_kv is 0"),
        ("kv_heads", "3", "multiple of kv_heads"),
        ("kv_len", "many", "not a whole number"),
        ("block_table", "-7;1", "block_table"),
        ("block_table", "0,1;2,3", "needs 20 pages"),
        ("link", "v=1&kv_len=~broken", "cut short"),
        ("hub", "../config.json", "not a Hub name"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(visit, key, value, cause):
    page = visit()
    page.use(key, value)
    assert cause in page.words("message")
    assert page.experiment == example() and page.find("result")["state"] == "correct"
    page.use("tile_kv", "16")
    assert not page.find("message")


def test_no_path_on_the_server_is_read(visit, tmp_path):
    machine = tmp_path / "chip.toml"
    machine.write_text('version = 1\nbase = "h100"\n')
    page = visit(f"v=1&machine={machine}")
    assert page.words("message").startswith("link:")
    page.use("machine", str(machine))
    page.upload("open", "a.toml", f'version = 1\nmachine = "{machine}"\n'.encode())
    assert page.words("message").startswith("a.toml:") and page.experiment == example()
    page.use("view", "roofline")
    page.use("sweep_field", "machine")
    page.use("sweep_values", str(machine))
    assert "unknown machine" in page.words("view_roofline")


def test_a_tile_that_does_not_fit_is_still_checked_and_offers_one_that_does(visit):
    page = visit("v=1&op=matmul&m=600&tile_m=512&tile_n=512&tile_k=512&machine=a100")
    assert "over" in page.words("explanation") and page.find("result")["state"] == "correct"
    page.use("apply")
    assert page.find("simulated")["value"].endswith("µs")


def test_apply_gives_the_promised_time(visit):
    page = visit("v=1&op=matmul&m=512&n=512&k=512&tile_m=16&tile_n=16&machine=a100")
    promised = page.bench.scene.simulation.changes[0].predicted_us
    page.use("apply")
    assert page.bench.scene.simulation.predicted_us == pytest.approx(promised, rel=0.01)


@pytest.mark.parametrize(
    ("link", "words", "changed"),
    [
        ("op=devices&devices=4&scheme=matmul_all_reduce", "algorithm=direct", {"algorithm": "direct"}),
        ("op=devices&scheme=matmul_all_reduce&devices=2&tokens=4096", "int8 on", {"link_dtype": "int8"}),
        ("op=transfer&collective=all_reduce&rows=4096&width=4096", "int8 on", {"dtype": "int8"}),
    ],
)
def test_advice_on_the_links_can_be_applied(visit, link, words, changed):
    page = visit(f"v=1&machine=a100&{link}")
    before, part = page.bench.scene.experiment, page.bench.scene.telling_part
    assert words in page.words("explanation")
    page.use("apply")
    assert page.bench.scene.experiment == before.change(**changed)
    after = page.bench.scene.parts[part.name].simulation.predicted_us
    assert after == pytest.approx(part.simulation.changes[0].predicted_us)
    assert after < part.simulation.predicted_us


def test_the_bound_and_the_advice_are_of_one_step(visit):
    """In a ring, one send is the longest step, but the attention steps take longer together."""
    page = visit("v=1&machine=a100&op=devices&scheme=ring&devices=8")
    steps = page.bench.scene.simulation.steps
    assert max(steps, key=lambda name: steps[name].predicted_us).startswith("send")
    assert page.words("explanation").startswith("Step attend")
    assert page.find("bound")["value"] != "The links" and "attend" in page.find("bound")["note"]


def test_apply_spares_the_operations_that_it_would_slow(visit):
    page = visit(
        "v=1&machine=a100&op=devices&hidden=4096&inner=16384&algorithm=direct&tile_m=64&tile_n=64", False
    )
    before = page.bench.scene
    page.use("apply", wait=False)
    after = page.bench.scene
    assert after.simulation.predicted_us < before.simulation.predicted_us
    assert [after.parts[name].schedule.tile_n for name in ("gate_up", "down")] == [256, 64]


def test_the_experts_table_moves_a_tile_that_is_set_for_one_operation(visit):
    page = visit("v=1&machine=a100&op=experts&gate_up.tile_m=32", False)
    page.use("experts_sweep_points", 2, wait=False)
    assert page.bench.scene.parts["gate_up"].schedule.tile_m == 64


def test_a_selected_tile_is_marked_in_the_other_views(visit):
    page = visit()
    page.use("tiles", [5.5, 2.5])
    assert page.words("selection") == "Selected: sequence 1, rows 64–127, keys 64–95"
    assert page.find("kernel")["marks"] == [[(256 + 64) / 2, 0, 64 / 2, 32]]
    mark = page.find("timeline")["mark"]
    page.use("tiles", [0, 0])
    page.use("timeline", [0, mark["task"], mark["step"]])
    assert page.find("tiles")["marks"] == [[5, 2, 1, 1]]
    page.use("view", "memory")
    assert page.find("element_inner")["value"] == "64"
    page.use("view", "stepper")
    assert page.find("step")["value"] == "2"


def test_rounding_p_shows_in_the_walk(visit):
    page = visit()
    page.use("view", "correctness")
    exact = float(page.find("walk_error")["value"])
    page.use("round_p", "bf16")
    assert float(page.find("walk_error")["value"]) > 100 * exact > 0
    page.use("view", "stepper")
    factors = [{row[4] for row in page.find("steps")["rows"]}]
    page.use("rescale", "block")
    factors.append({row[4] for row in page.find("steps")["rows"]})
    assert factors[0] == {"1"} and len(factors[1]) > 1


def test_pin_and_compare(visit):
    page = visit("v=1&kv_len=2048&q_len=64&machine=h100&tile_kv=128")
    page.use("pin")
    page.use("tile_kv", "16")
    page.use("view", "compare")
    assert "With tile_kv=16".lower() in page.words("comparison").lower() and page.find("differences")
    assert page.find("sides")["rows"][0][1]["text"] == "✓ Correct"
    page.use("restore")
    assert page.experiment.schedule.tile_kv == 128


def test_save_link_and_export(visit):
    page = visit("v=1&op=mla&machine=ascend910b")
    page.use("part", "q_up")
    page.use("tile_n", "32")
    saved = page.experiment
    assert saved.value_of("q_up.tile_n") == 32 and from_link(page.find("copy_link")["query"]) == saved
    page.use("save")
    page.use("view", "timeline")
    page.use("perfetto")
    assert from_toml(page.downloads["experiment.toml"]) == saved
    assert "measured" in json.loads(page.downloads["timeline.perfetto.json"])["otherData"]["times"]
    other = visit()
    other.upload("open", "mine.toml", b"\xef\xbb\xbf" + page.downloads["experiment.toml"].encode())
    assert other.experiment == saved


def test_a_config_and_a_machine_can_be_uploaded(visit):
    page = visit()
    page.upload("config", "tiny.json", json.dumps(CONFIG).encode())
    assert (page.find("model")["value"], page.experiment.problem.head_dim) == ("tiny.json", 16)
    page.upload("machine_file", "half.toml", b'version = 1\nbase = "h100"\ncores = 66\n')
    assert page.find("simulated")["label"] == "Simulated on half"
    assert visit(page.find("copy_link")["query"]).bench.scene.machine.cores == 66


@pytest.mark.parametrize("key", ["config", "tensors_file", "machine_file", "open", "timings"])
@pytest.mark.parametrize("content", [b"\xff\xfe\x00 not a file", b""])
def test_a_broken_file_is_named(visit, key, content):
    page = visit()
    page.use("view", "accuracy")
    page.upload(key, "broken.bin", content)
    assert page.words("message").startswith("broken.bin") and page.experiment == example()
    page.use(key, {"name": "huge.bin", "size": 1 << 40, "offset": 0}, buffers=[b""])
    assert "the limit is" in page.words("message")


def test_tensors_set_the_problem_and_are_deleted_afterwards(visit):
    buffer, rng = io.BytesIO(), np.random.default_rng(0)
    np.savez(buffer, x=rng.normal(size=(5, 70)), w=rng.normal(size=(9, 70)))
    page = visit()
    page.upload("tensors_file", "mine.npz", buffer.getvalue())
    path = Path(page.experiment.tensors)
    assert (page.experiment.problem.m, page.find("result")["state"]) == (5, "correct")
    assert page.find("tile_m") and not page.find("m")
    page.use("save")
    assert 'tensors = "mine.npz"' in page.downloads["experiment.toml"]
    assert not any(str(path.parent) in panel.tree for panel in page.panels)
    page.bench.close()
    assert not path.parent.exists()


def test_a_table_of_timings_is_plotted_and_its_rows_open(visit):
    page = visit("v=1&op=matmul&m=64&n=4096&k=4096&dtype=f16&machine=h100", wait=False)
    twice, wanted = 2 * page.bench.scene.simulation.predicted_us, page.experiment
    page.use("m", "1", wait=False)
    page.use("view", "accuracy", wait=False)
    page.upload(
        "timings", "mine.csv", f"op,m,n,k,dtype,measured_us\nmatmul,64,4096,4096,f16,{twice}\n".encode()
    )
    assert page.find("table_error")["value"] == "50.0%"
    page.use("predicted", 0, wait=False)
    assert page.experiment.flat() == wanted.flat()


def test_a_slow_run_shows_no_old_result_and_can_be_stopped(visit):
    page = visit()
    page.use("link", SLOW, wait=False)
    assert page.find("result")["state"] == "running" and page.find("measured")["value"] == "–"
    assert not page.find("kernel") and page.find("timeline")
    before = page.find("simulated")["value"]
    page.use("tile_kv", "4", wait=False)
    assert page.find("simulated")["value"] != before
    page.use("stop")
    assert page.find("result")["state"] == "stopped"
    page.use("retry", wait=False)
    assert page.find("result")["state"] == "running"


def test_a_killed_worker_leaves_the_page_working(visit):
    page = visit(SLOW, wait=False)
    page.until(
        lambda: page.bench.jobs.running.stage not in ("About to start", "Waiting for a worker", "Starting")
    )
    for worker in shared_workers().workers:
        if worker.pid:
            os.kill(worker.pid, signal.SIGKILL)
    page.finish()
    assert "the worker process ended" in page.words("trouble")
    page.use("example", "A small prefill")
    assert page.find("result")["state"] == "correct"


def test_one_visitors_slow_run_does_not_hold_up_another(visit):
    slow = visit(SLOW + "&batch=2", wait=False)
    quick = visit("v=1&seed=5")
    assert quick.find("result")["state"] == "correct" and slow.bench.jobs.running
    assert quick.find("measured")["note"].endswith("beside another run")


def test_a_new_number_of_threads_is_measured_by_a_worker(visit, tmp_path, monkeypatch):
    page = visit()
    monkeypatch.setattr(machines, "_remembered_at", lambda isa, threads: tmp_path / f"{threads}.toml")
    monkeypatch.setattr(cpu, "is_busy", lambda: pytest.fail("the server measured the CPU itself"))
    page.use("threads", "1", wait=False)
    page.use("tile_kv", "64", wait=False)
    assert "on 1 thread" in page.words("measuring") and page.find("busy") and not page.find("failure")
    page.finish()
    assert page.find("result")["state"] == "correct" and page.experiment.schedule.tile_kv == 64
    assert page.bench.scene.machine.cores == 1 and page.bench.scene.machine.accuracy


def test_a_sweep_says_when_its_points_are_not_the_librarys_kernel(visit):
    page = visit("v=1&machine=h100", wait=False)
    page.use("view", "roofline", wait=False)
    assert "kernel of your own" in json.dumps(page.find("view_roofline"))
    page.use("sweep_field", "batch", wait=False)
    assert "kernel of your own" not in json.dumps(page.find("view_roofline")) and page.find("sweep")


def test_the_simulators_error_always_has_a_plot(visit):
    page = visit()
    page.use("view", "accuracy")
    launches = json.loads(page.find("predicted")["figure"])["data"][1]
    assert len(launches["x"]) > 20 and min(launches["x"] + launches["y"]) > 0
    page.use("machine", "h200")
    names = json.loads(page.find("every_error")["figure"])["data"][0]["y"]
    assert "h100: decode" in names and not any(name.startswith("h200") for name in names)
    assert all(row[2].endswith("on h100") for row in page.find("known_errors")["rows"])


def test_each_setting_of_the_experts_has_a_slider_and_a_table(visit):
    page = visit("v=1&op=experts&skew=1&machine=h100", wait=False)
    for field in ("tile_m", "tokens", "skew", "capacity", "expert_capacity"):
        page.use("experts_sweep", field, wait=False)
        compared = page.find("experts_sweep_points")
        assert page.find(field)["stops"] and len(compared["rows"]) >= 5
        assert compared["rows"][compared["chosen"]][-4]["text"] == page.find("padding")["value"]
    assert page.words("shared_tiles").endswith("gate_up, down.")
    kept, dropped = ([int(row[column]) for row in compared["rows"]] for column in (3, 4))
    assert {*map(sum, zip(kept, dropped, strict=True))} == {64 * 2} and dropped[0] > dropped[-1] == 0
    page.use("experts_sweep_points", 0, wait=False)
    assert page.experiment.problem.expert_capacity == 0.5
    page.use("expert_capacity", page.find("expert_capacity")["stops"][-1], wait=False)
    assert page.experiment.problem.expert_capacity is None


def test_a_tile_that_leaves_the_vendors_library_says_so(visit):
    page = visit("v=1&op=matmul&machine=a100", wait=False)
    assert not page.find("own_kernel")
    page.use("tile_n", "64", wait=False)
    assert "your own kernel" in page.words("own_kernel")


def test_a_layers_tile_simulates_only_its_own_operation_again(visit):
    page = visit("v=1&op=mla&machine=ascend910b", wait=False)
    before = page.bench.scene.simulation.steps
    page.use("tile_kv", "32", wait=False)
    after = page.bench.scene.simulation.steps
    assert [name for name in after if after[name] is not before[name]] == ["attention"]
