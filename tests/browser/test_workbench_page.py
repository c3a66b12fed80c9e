import io
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

import tilescope as ts
from tilescope.plan.defaults import available_threads


def picture(bench, key):
    return bench[key].locator("canvas").evaluate("canvas => canvas.toDataURL()")


def test_it_opens_on_a_finished_experiment_and_every_view_draws(bench):
    assert bench.figure("verdict") == "✓ Correct"
    expect(bench["timeline"]).to_be_in_viewport(ratio=1)
    drawn = {
        "Correctness": "walk", "Memory": "page_bytes", "Cache modes": "modes", "Loop nest": "nest",
        "Stepper": "scores", "Timeline": "trace", "Simulator error": "timings", "Roofline, sweep": "sweep",
    }  # fmt: skip
    for view, key in drawn.items():
        bench.press(view, "tab")
        expect(bench[key]).to_be_visible()
    point = bench["sweep"].locator(".scatterlayer .point").first
    point.click(force=True)
    expect(bench["tile_kv"].locator("[type=text]")).to_have_value("2")


def test_a_slider_repaints_and_keeps_its_focus(bench):
    slider, before = bench["tile_kv"].locator("[type=range]"), picture(bench, "tiles")
    slider.focus()
    for _ in range(2):
        bench.page.keyboard.press("ArrowRight")
    expect(bench["tiles"]).to_have_attribute("data-shape", "8,3")
    assert bench.finish() == "correct" and picture(bench, "tiles") != before
    expect(slider).to_be_focused()
    expect(bench["tile_q"].locator("[type=text]")).to_have_value("64")
    expect(bench.page).to_have_url(re.compile("tile_kv=128"))


@pytest.mark.parametrize("name", ["deepseek_v3.json", "llama31_8b.json"])
def test_a_real_config_runs_on_the_vector_path_with_all_cores(bench, reference_data, name):
    bench.set(q_len=1, kv_len=4096, batch=4)
    bench.press("Choose them for me")
    bench.upload("config", name, (reference_data / "configs" / name).read_bytes())
    expect(bench["model"].locator("select")).to_have_value(name)
    assert bench.finish() == "correct"
    assert re.fullmatch(r"[\d.]+ [mµ]s", bench.figure("measured"))
    expect(bench["measured"]).to_contain_text(
        re.compile(rf"{ts.isa()}, (\d+ of )?{available_threads()} thread")
    )
    assert ts.isa() == ts.isas()[0]


@pytest.mark.parametrize("preset", ["mla-low-latency", "mla-high-throughput"])
def test_a_published_preset_passes(bench, preset):
    bench.set(example=preset)
    assert bench.finish() == "correct" and bench.figure("measured") != "Too large"
    nodes = bench["graph"].locator("[data-node]")
    assert bench["graph"].locator(".good").count() == nodes.count() - 1 > 15  # k_join is only simulated
    bench["graph"].locator("[data-node=q_up]").click()
    expect(bench["picker"]).to_contain_text("Query up-projection")
    expect(bench["tile_n"]).to_be_visible()
    bench.set(part="attention")


def test_the_layer_on_ascend_follows_its_tile_and_cache_mode(bench):
    bench.set(example="mla-low-latency", batch=24, q_len=2)
    bench.set(kv_len=", ".join(map(str, [32768, *range(50, 50 + 23 * 37, 37)])))
    assert bench.finish() == "correct"
    expect(bench["simulated"]).to_contain_text("ascend910b")
    seen = [(bench["timeline"].get_attribute("data-span"), bench["verdict"].get_attribute("title"))]
    for change in ({"c1": "16,16,64,64,64,64"}, {"cache_dtype": "int8"}):
        before = picture(bench, "timeline")
        bench.set(**change)
        assert picture(bench, "timeline") != before
        assert bench.finish() == "correct"
        seen.append((bench["timeline"].get_attribute("data-span"), bench["verdict"].get_attribute("title")))
    assert len({span for span, _ in seen}) == 3 and seen[2][1] != seen[1][1]
    bench.set(c1="512,512,512,512,512,512")
    expect(bench["explanation"]).to_contain_text("nearest tile")


def test_selection_hover_zoom_and_export(bench):
    canvas = bench["timeline"].locator("canvas")
    box = canvas.bounding_box()
    on_a_task = {"x": box["width"] * 0.6, "y": 22 + 1.5 * (box["height"] - 24) / 11}
    before = bench["tiles"].get_attribute("data-marks"), bench["kernel"].get_attribute("data-marks")
    canvas.hover(position=on_a_task)
    expect(bench["timeline"].locator(".tooltip")).to_contain_text("simulated")
    canvas.click(position=on_a_task)
    expect(bench["tiles"]).not_to_have_attribute("data-marks", before[0])
    expect(bench["kernel"]).not_to_have_attribute("data-marks", before[1])
    bench.press("+")
    expect(bench["timeline"]).to_have_attribute("data-view", "0.25,0.75")
    bench.press("Timeline", "tab")
    assert len(json.loads(bench.download("Export for Perfetto"))["traceEvents"]) > 100


def test_bad_input_stays_text_and_the_page_goes_on(bench):
    bench.set(tile_kv=0)
    expect(bench["message"]).to_contain_text("tile_kv is 0")
    expect(bench["tile_kv"].locator("[type=text]")).to_have_value("32")
    name = "<img src=x onerror=alert(1)>"
    bench.upload("machine_file", "chip.toml", f'version = 1\nbase = "a100"\nname = "{name}"'.encode())
    expect(bench["simulated"]).to_contain_text(name)
    bench.press("Roofline, sweep", "tab")
    expect(bench["sweep"].locator(".legendtext")).to_contain_text(name)
    assert not bench.page.locator(".ts-page img").count() and not bench["message"].count()


def test_tensors_upload_in_pieces(bench):
    buffer, rng = io.BytesIO(), np.random.default_rng(0)
    np.savez(buffer, x=rng.normal(size=(3, 700)), w=rng.normal(size=(1000, 700)))
    bench.upload("tensors_file", "mine.npz", buffer.getvalue())
    expect(bench["tensors_note"]).to_contain_text("mine.npz")
    assert bench.finish() == "correct"


def test_a_file_and_a_link_bring_an_experiment_back(bench):
    bench.set(dtype="fp8", machine="h100")
    saved = bench.download("Save")
    expect(bench.page).to_have_url(re.compile("machine=h100"))
    query, time = "?" + bench.page.url.partition("?")[2], bench.figure("simulated")
    bench.load("?v=1&tile_kv=banana")
    expect(bench["message"]).to_contain_text("banana")
    assert bench.finish() == "correct"
    bench.upload("open", "saved.toml", saved.encode())
    expect(bench["simulated"]).to_contain_text(time)
    bench.load(query)
    assert bench.figure("simulated") == time and bench.download("Save") == saved
