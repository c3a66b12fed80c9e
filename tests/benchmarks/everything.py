"""Times every command and every view, on a usual input and on one ten times the size. The worst come first.

python tests/benchmarks/everything.py [FILTER]

FILTER is a regular expression over the names of the rows, such as "^tilescope" or "Workbench.*Timeline".
The real model's rows fetch it from the Hub the first time; they run only if FILTER has the word "real".
"""

import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
import tilescope as ts
from other_kernels import flash
from servers import CHROMIUM, TILESCOPE, chromium, running_server
from tilescope.app.learn.course import lesson_files, title_of
from tilescope.app.views.catalogue import VIEWS
from tilescope.run.result import simulate_experiment

SIZES = {"usual": 1, "10x": 10}
TARGET = 3  # times the text page's repaint
MOVES = 3
PEAK_UNIT = 1 if sys.platform == "darwin" else 1024

# A number in braces is what grows tenfold. A command without one has no size.
COMMANDS = [
    "--help",
    "model gemma-3-27b --context {131072}",
    "run --model llama-3.1-8b --batch 4 --kv-len {4096}",
    "run --model llama-3.1-8b --kv-len {1024} --q-len {1024} --machine h100",
    "run --model deepseek-v3 --batch 24 --kv-len {4096} --machine ascend910b",
    "run --model llama-3.1-8b --layer down --m {16}",
    "run --op row --rows {256} --width 4096",
    "run mla-low-latency --batch {4}",
    "run --model qwen3-30b-a3b --layer experts --tokens {256} --machine h100",
    "run --model llama-3.1-8b --layer devices --tokens {2048} --machine a100",
    "tune --model llama-3.1-8b --batch 4 --kv-len {1024}",
    "tune --m {64} --n 4096 --k 4096 --dtype bf16 --machine h100",
    "tune --m {64} --n 1024 --k 1024 --dtype f32 --machine h100 --budget 8 --function own.py:measure",
    "tune --m {64} --n 4096 --k 4096 --dtype bf16 --machine h100 --budget 8 --command 'echo {tile_m}'",
    "tune --model llama-3.1-8b --batches 1,2,4 --kv-len {256} --cluster ADDRESS",
    "sessions",
    "predict timings{500}.csv --machine h100",
    "calibrate timings{50}.csv --machine h100 -o fitted.toml",
    "diagnose --heads {4} --kv-heads 2 --head-dim 64 -o written.npz",
    "diagnose probes{4}.npz outputs{4}.npz",
    "replay chat --requests {500}",
    "replay chat --requests {50} --sweep",
    "lessons",
    "lessons export 4",
]
OWN_KERNEL = """
def measure(problem, schedule, tensors):
    return schedule.tile_m, tensors["x"] @ tensors["w"].T
"""  # its times are made up, so the row is the tuner's own work
REAL_COMMANDS = ["generate Tides? --temperature 1 --max-output {8}"]

# The field that grows tenfold comes first. It is also the control that is moved, so every result is new.
EXPERIMENTS = {
    "decode": {"kv_len": 2048, "model": "llama-3.1-8b", "batch": 4},
    "prefill on h100": {"q_len": 256, "kv_len": 4096, "model": "llama-3.1-8b", "machine": "h100"},
    "matmul on ascend": {"m": 128, "op": "matmul", "n": 4096, "k": 4096, "machine": "ascend910b"},
    "rows": {"rows": 256, "op": "row", "width": 4096},
    "mla on ascend": {"kv_len": 1024, "model": "deepseek-v2-lite", "layer": "mla", "machine": "ascend910b"},
    "experts on h100": {"tokens": 64, "model": "qwen3-30b-a3b", "layer": "experts", "machine": "h100"},
    "devices on a100": {"tokens": 128, "model": "qwen3-0.6b", "layer": "devices", "machine": "a100"},
}
TUNED = ["decode", "matmul on ascend"]
MANY_SLICES = "v=1&op=matmul&m=4096&n=4096&k=4096&dtype=f16&tile_m=64&tile_n=64&tile_k=32&machine=ascend910b"

TEXT_PAGE = """
import marimo
app = marimo.App()

@app.cell
def _():
    import marimo as mo
    slider = mo.ui.slider(0, 1000)
    slider
    return mo, slider

@app.cell
def _(mo, slider):
    mo.md(f"The value is {slider.value}.")
    return
"""
PLAIN_MARIMO = [sys.executable, "-u", "-m", "marimo", "-y", "run", "--headless", "--host", "127.0.0.1"]
# Timed inside the page, from the next key press or click: until the frame after the server's answer has been
# drawn, and until no run is left. The text page has no panels, and has answered when its text has changed.
ARM = """(parts) => {
  const text = () => parts.map((part) => part.textContent).join(), before = text();
  const has = (selector) => parts.some((part) => part.matches(selector) || part.querySelector(selector));
  const answered = () =>
    has(".panel") ? !has("[aria-busy=true], .plot:not([data-traces])") : text() !== before;
  const mine = (window.armed = {}); // an earlier action's watch ends, or they would pile up in each frame
  const frame = () => new Promise(requestAnimationFrame);
  const until = async (condition, start) => {
    do {
      if (await frame() - start > 300_000) throw Error("the page did not answer");
    } while (!condition() && window.armed === mine);
    await frame();
    return performance.now() - start;
  };
  const started = new Promise((go) => ["keydown", "click"].forEach((type) =>
    addEventListener(type, (event) => go(event.timeStamp), { once: true, capture: true })));
  window.drawn = started.then((start) => until(answered, start));
  const finished = () => answered() && !has("[data-state=running], [data-key=busy]");
  window.finished = has(".panel") && started.then((start) => until(finished, start));
}"""
# A slow run is held for a moment. A move before it starts would have the cores to itself.
UNDER_WAY = (
    "(shown) => !shown.some((busy) => busy.isConnected && busy.textContent.includes('About to start'))"
)
# The time that each frame takes while zooming, and that each hover takes.
ZOOM = """async (canvas) => {
  const box = canvas.getBoundingClientRect(), frames = [], hovers = [];
  for (let step = 0; step < 120; step++) {
    const at = { clientX: box.left + 200 + 5 * step, clientY: box.top + 40 + step, bubbles: true };
    const start = performance.now();
    canvas.dispatchEvent(new PointerEvent("pointermove", at));
    hovers.push(performance.now() - start);
    canvas.dispatchEvent(new WheelEvent("wheel", { ...at, ctrlKey: true, deltaY: step % 60 < 30 ? -8 : 8 }));
    await new Promise(requestAnimationFrame);
    frames.push(performance.now() - start);
  }
  return [frames, hovers];
}"""


class Row(NamedTuple):
    name: str
    size: str
    ms: float
    note: str = ""


def write_timings(count):
    """Of a made-up chip, which is near an H100."""
    rng, lines = np.random.default_rng(0), ["op,m,n,k,dtype,measured_us"]
    for m, n, k in (2 ** rng.uniform((0, 8, 8), 13, (count, 3))).astype(int).tolist():
        lines.append(f"matmul,{m},{n},{k},bf16,{4 + m * n * k / 3e8 + n * k / 1.2e6:.2f}")
    Path(f"timings{count}.csv").write_text("\n".join(lines))


@np.errstate(all="ignore")
def write_outputs(heads):
    """Of a kernel with a fault."""
    ts.write_probes(probes := f"probes{heads}.npz", heads=heads, kv_heads=2, head_dim=64)
    kernel = flash("floor")
    outputs = {f"{name}.out": kernel(**probe) for name, probe in ts.read_probes(probes).items()}
    np.savez(f"outputs{heads}.npz", **outputs)


def time_program(name, size, arguments):
    start = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        errors = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    taken = (time.perf_counter() - start) * 1e3
    if os.waitstatus_to_exitcode(status) != ("outputs" in name):  # a diagnosis of a fault ends with 1
        raise SystemExit(f"{name} failed: {errors}")
    peak, cpu = usage.ru_maxrss * PEAK_UNIT / 1e9, usage.ru_utime + usage.ru_stime
    inherited = usage.ru_maxrss <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # from this process
    return Row(name, size, taken, f"{'at most ' * inherited}{peak:.2f} GB, {cpu:.1f} s of CPU")


@contextmanager
def two_workers():
    """The address of a Dask scheduler on loopback."""
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster:
        yield cluster.scheduler_address


def time_commands(wanted, real):
    Path("own.py").write_text(OWN_KERNEL)
    for code in ("pass", "import tilescope", "from tilescope import paged_attention"):
        if wanted(name := f"python -c {shlex.quote(code)}"):
            yield time_program(name, "", [sys.executable, "-c", code])
    if wanted(name := "tilescope, until it serves"):
        start = time.perf_counter()
        with running_server():
            yield Row(name, "", (time.perf_counter() - start) * 1e3)
    for template in COMMANDS + REAL_COMMANDS * real:
        label = "tilescope " + template + " (real model)" * (template in REAL_COMMANDS)
        for size, factor in (SIZES if "{" in template else {"": 1}).items() if wanted(label) else ():
            words = re.sub(r"{(\d+)}", lambda number: str(factor * int(number[1])), template)
            for kind, number in re.findall(r"(timings|outputs)(\d+)", words):
                {"timings": write_timings, "outputs": write_outputs}[kind](int(number))
            print(f"Timing tilescope {words}…", file=sys.stderr, flush=True)
            with two_workers() if "ADDRESS" in words else nullcontext("") as address:
                yield time_program(label, size, [*TILESCOPE, *shlex.split(words.replace("ADDRESS", address))])


class Pages:
    """One tab on the app, and one on the text page, which is timed between the others."""

    def __init__(self, browser, address, text_address, wanted):
        self.address, self.wanted = address, wanted
        self.text, self.page = (browser.new_page(viewport={"width": 1440, "height": 900}) for _ in range(2))
        self.page.set_default_timeout(300_000)
        self.text.goto(text_address)
        self.floors, self.repaints, self.waits, self.frames = [], [], [], []
        self._moves = 0

    def __getitem__(self, key):
        return self.page.locator(f'[data-key="{key}"]').first

    def time_floor(self):
        output = self.text.locator(".output", has_text="The value is")
        self.text.bring_to_front()
        output.wait_for()
        self.text.get_by_role("slider").focus()
        for _ in range(MOVES):
            output.evaluate_all(ARM)
            self.text.keyboard.press("ArrowRight")
            self.floors.append(self.text.evaluate("window.drawn"))
        self.page.bring_to_front()

    def act(self, action, until="finished"):
        self.page.locator(".panel").evaluate_all(ARM)
        action()
        taken = self.page.evaluate(f"window.{until}")
        if self.page.locator("[data-key=failure], [data-key=message]").count():
            raise SystemExit(self.page.locator("[data-key=failure], [data-key=message]").first.inner_text())
        return taken

    def enter(self, key, value, until="finished"):
        self[key].evaluate("control => control.closest('details').open = true")
        self[key].locator("[type=text]").fill(str(value))
        return self.act(lambda: self.page.keyboard.press("Enter"), until)

    def load(self, name, size, path):
        start = time.perf_counter()
        self.page.goto(self.address + path)
        self.page.wait_for_selector(".ts-view .card")
        self.page.locator("[data-state=running], [data-key=busy]").first.wait_for(state="detached")
        self.waits.append(Row(f"{name}: load the page", size, (time.perf_counter() - start) * 1e3))

    def views(self, name):
        labels = self["view"].get_by_role("tab").all_inner_texts()
        return [label for label in labels if self.wanted(f"{name}: {label}")]

    def open_view(self, label, until="finished"):
        return self.act(self["view"].get_by_role("tab", name=label, exact=True).click, until)

    def time_views(self, name, size, key, value):
        """Each view is first opened and left to finish. Then a control moves while the kernel runs."""
        self.time_floor()
        for label in self.views(name):
            self.waits.append(Row(f"{name}: {label}", size, self.open_view(label)))
        for label in self.views(name):
            self.open_view(label, "drawn")
            self.time_moves(f"{name}: {label}", size, key, value)

    def time_moves(self, name, size, key, value):
        times = []
        for _ in range(MOVES):
            self._moves += 1
            self.page.wait_for_function(UNDER_WAY, arg=self["busy"].element_handles())
            times.append(self.enter(key, value + self._moves % 40 + 1, "drawn"))
        self.repaints.append(Row(name, size, median(times)))

    def cases(self, page, names, views):
        for name in names:
            if any(self.wanted(f"{page}, {name}: {view}") for view in views):
                for size, factor in SIZES.items():
                    key, value = next(iter(EXPERIMENTS[name].items()))
                    experiment = ts.make_experiment(**EXPERIMENTS[name] | {key: value * factor})
                    yield f"{page}, {name}", size, ts.to_link(experiment), key, value * factor

    def workbench(self):
        self.load("Workbench", "", "")
        if self.wanted(name := "Workbench: the KV tile, until the new verdict"):
            times = []
            for seed in range(1, 5):  # so that no result is one that the page remembers
                self.enter("seed", seed)
                self.time_floor()
                times += [self.enter("tile_kv", tile) for tile in (16, 64, 128)]
            self.repaints.append(Row(name, "", median(times)))
        labels = [label for label, _ in VIEWS.values()]
        for name, size, link, key, value in self.cases("Workbench", EXPERIMENTS, labels):
            self.open_view("Tiles", "drawn")
            self.waits.append(Row(f"{name}: run and check", size, self.enter("link", link)))
            self.time_views(name, size, key, value)
            if self.wanted(f"{name}: Compare"):
                self.act(self["pin"].click, "drawn")
                self.open_view("Compare", "drawn")
                self.time_moves(f"{name}: Compare", size, key, value)
                self.act(self["unpin"].click, "drawn")
        if self.wanted("Workbench: zoom"):
            self.enter("link", MANY_SLICES, "drawn")
            self.open_view("Timeline")
            frames, hovers = self["timeline"].locator("canvas").evaluate(ZOOM)
            slices = f"{int(self['timeline'].get_attribute('data-slices')):,} slices"
            self.frames += [Row("Workbench: zoom", "", median(frames), slices)]
            self.frames += [Row("Workbench: hover", "", median(hovers), slices)]

    def tune(self):
        for name, size, link, key, value in self.cases("Tune", TUNED, ["Search", "Winner", "Export"]):
            self.load(name, size, f"tune/?{link}")
            self.time_moves(f"{name}: Search", size, key, value)
            self.waits.append(Row(f"{name}: rank", size, self.enter(key, value)))
            self.waits.append(Row(f"{name}: tune", size, self.act(self["start"].click)))
            for label in reversed(self.views(name)):
                self.repaints.append(Row(f"{name}: open {label}", size, self.open_view(label)))

    def serve(self):
        self.load("Serve", "", "serve/")
        for size, factor in SIZES.items():
            self.open_view("Pool and requests")
            self.waits.append(Row("Serve: replay", size, self.enter("requests", 300 * factor)))
            self.time_views("Serve", size, "requests", 300 * factor)
            self.enter("requests", 300 * factor)

    def real_model(self):
        self.load("Serve", "", "serve/")
        self.act(self["driver"].get_by_role("tab", name="Real model").click)
        for label in self.views("Serve, real model"):
            self.open_view(label)
            taken = self.act(self["result"].locator("button.primary").click)
            self.waits.append(Row(f"Serve, real model: {label}", "", taken))

    def learn(self):
        self.load("Learn", "", "learn/")
        self.time_floor()
        for title in map(title_of, reversed(lesson_files())):
            if self.wanted(name := f"Learn: {title}"):
                self.waits.append(
                    Row(name, "", self.act(self.page.locator("aside tr", has_text=title).click))
                )
                unchosen = self.page.locator(".ts-view [role=tab][aria-selected=false]").first
                self.repaints.append(Row(name, "", median(self.act(unchosen.click) for _ in range(MOVES))))


def time_pages(pattern, wanted, real):
    """A filter that names no page is tried on all of them."""
    titles = ("Workbench", "Tune", "Serve", "Learn")
    named = [title for title in titles if title in pattern] or titles
    Path("text.py").write_text(TEXT_PAGE)
    with (
        running_server([*PLAIN_MARIMO, "text.py"]) as (_, text_address),
        running_server() as (_, address),
        chromium(next(filter(None, map(shutil.which, CHROMIUM)))) as browser,
    ):
        pages = Pages(browser, address, text_address, wanted)
        pages.time_floor()
        for title in named:
            print(f"Timing {title}…", file=sys.stderr, flush=True)
            getattr(pages, title.lower())()
        if real and "Serve" in named:
            pages.real_model()
    floor = median(pages.floors)
    repaints = [
        row._replace(note=f"{row.ms / floor:.1f}x" + f", over {TARGET}x" * (row.ms > TARGET * floor))
        for row in pages.repaints
    ]
    report("Waits on a page, until its last run has ended", [row for row in pages.waits if wanted(row.name)])
    report(f"Repaints after a control moves, against a text-only marimo page's {floor:.0f} ms", repaints)
    report("Frames", pages.frames)


def report(title, rows):
    if rows:
        print(f"\n{title} (measured, ms)")
    for row in sorted(rows, key=lambda row: -row.ms):
        print(f"{row.ms:9,.1f}  {row.size:5}  {row.name:84}  {row.note}".rstrip(), flush=True)


def main(pattern=""):
    wanted, real = re.compile(pattern).search, "real" in pattern
    simulate_experiment(ts.Experiment())  # measures this CPU, if it never was
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["TILESCOPE_STORE"] = str(Path(folder) / "samples.sqlite")
        report("Commands, with their peak memory", list(time_commands(wanted, real)))
        if not re.match(r"\W*(tilescope|python)", pattern):
            time_pages(pattern, wanted, real)


if __name__ == "__main__":
    main(*sys.argv[1:])
