"""From a slider's move to the repaint that shows its new result, against a text-only marimo page.

python tests/benchmarks/repaint.py
"""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

sys.path.insert(0, str(Path(__file__).parents[1]))
from servers import CHROMIUM, chromium, running_server

TEXT_PAGE = """
import marimo
app = marimo.App()

@app.cell
def _():
    import marimo as mo
    slider = mo.ui.slider(0, 100)
    slider
    return mo, slider

@app.cell
def _(mo, slider):
    mo.md(f"The value is {slider.value}.")
    return
"""
SERVE_BOTH = """
import contextlib, pathlib, sys
from tilescope.app import server
from tilescope.app.workbench.bench import warm_up
warm_up()
app = server.build_app({"": server.shipped("notebooks") / "workbench.py", "/text": pathlib.Path(sys.argv[1])})
listener = server.listen(0)
print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
with contextlib.suppress(KeyboardInterrupt):
    server.run_server(app, listener)
"""
# Times, inside the page, from the next key press to the frame after the one in which `el` has changed.
ARM = """(el, finished) => {
  const before = el.textContent;
  window.repainted = new Promise((done) => addEventListener("keydown", (event) => {
    const control = event.composedPath()[0];  // its panel is the last to be drawn
    const drawn = () => !finished || (el.querySelector(finished) && !control.closest("[aria-busy=true]"));
    const look = () => el.textContent !== before && drawn()
      ? requestAnimationFrame(() => done(performance.now() - event.timeStamp))
      : requestAnimationFrame(look);
    look();
  }, { once: true, capture: true }));
}"""
# The time that each frame takes while zooming, and that each hover takes.
EXERCISE = """async (canvas) => {
  const box = canvas.getBoundingClientRect(), frames = [], hovers = [];
  const frame = () => new Promise(requestAnimationFrame);
  for (let step = 0; step < 120; step++) {
    const at = { clientX: box.left + 200 + 5 * step, clientY: box.top + 40 + step, bubbles: true };
    const start = performance.now();
    canvas.dispatchEvent(new PointerEvent("pointermove", at));
    hovers.push(performance.now() - start);
    canvas.dispatchEvent(new WheelEvent("wheel", { ...at, ctrlKey: true, deltaY: step % 60 < 30 ? -8 : 8 }));
    await frame();
    frames.push(performance.now() - start);
  }
  return [frames, hovers];
}"""
LARGE = "v=1&op=matmul&m=4096&n=4096&k=4096&dtype=f16&tile_m=64&tile_n=64&tile_k=32&machine=ascend910b"
ROUNDS, KEYS = 6, ["ArrowRight", "ArrowRight", "ArrowRight"]


def timed_press(page, slider, watched, key, finished=None):
    page.bring_to_front()
    slider.focus()
    watched.evaluate(ARM, finished)
    page.keyboard.press(key)
    taken = page.evaluate("window.repainted")
    page.wait_for_timeout(150)
    return taken


def enter(page, key, text):
    box = page.locator(f"[data-key={key}] [type=text]")
    box.evaluate("box => box.closest('details').open = true")
    box.fill(text)
    box.press("Enter")
    page.locator(".panel[aria-busy=true]").first.wait_for(state="detached")


def report(name, times, floor=None):
    ratio = f"  {median(times) / floor:.2f}x the text page" if floor else ""
    print(f"{name:44} median {median(times):6.1f} ms  90% {quantiles(times, n=10)[-1]:6.1f} ms{ratio}")


def measure(browser, address):
    text, bench = (browser.new_page(viewport={"width": 1440, "height": 900}) for _ in range(2))
    text.goto(address + "text/")
    bench.goto(address)
    bench.wait_for_selector("[data-state=correct]", timeout=120_000)
    output = text.locator(".output", has_text="The value is")
    floor, repaints = [], {"tile_kv": [], "page_size": []}
    for seed in range(1, ROUNDS + 1):
        floor += [timed_press(text, text.get_by_role("slider"), output, key) for key in KEYS]
        for field, times in repaints.items():
            # A new seed each time, so that no result is one that the page remembers.
            enter(bench, "seed", str(2 * seed + (field == "tile_kv")))
            enter(bench, "tile_kv", "16")
            enter(bench, "page_size", "8")
            bench.wait_for_selector("[data-state=correct]")
            slider, top = (
                bench.locator(f"[data-key={field}] [type=range]"),
                bench.locator(".panel:has(.summary)"),
            )
            times += [timed_press(bench, slider, top, key, "[data-state=correct]") for key in KEYS]
    report("text-only marimo page", floor)
    report("KV tile: run, check, simulate, draw", repaints["tile_kv"], median(floor))
    report("page size: also new data and reference", repaints["page_size"], median(floor))

    enter(bench, "link", LARGE)
    bench.get_by_role("tab", name="Timeline").click()
    bench.wait_for_selector("[data-key=trace]", timeout=120_000)
    timeline = bench.locator("[data-key=timeline]")
    frames, hovers = timeline.locator("canvas").evaluate(EXERCISE)
    slices = int(timeline.get_attribute("data-slices"))
    report(f"a frame while zooming {slices:,} slices", frames)
    report("a hover", hovers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (notebook := Path(folder) / "text.py").write_text(TEXT_PAGE)
        with (
            running_server([sys.executable, "-c", SERVE_BOTH, str(notebook)]) as (_, address),
            chromium(next(filter(None, map(shutil.which, CHROMIUM)))) as browser,
        ):
            measure(browser, address)
