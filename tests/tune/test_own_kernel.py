"""The user's function or command, in a process of its own."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tilescope as ts
from tilescope.tune.export import triton_configs

SMALL = ts.make_experiment(m=4, n=6, k=40, dtype="f32", machine="h100")
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "triton_paged.py"


def tiles(*sizes):
    return [ts.Schedule(tile_m=size, tile_n=32) for size in sizes]


def reasons(tuning):
    return {schedule.tile_m: record.reason for schedule, record in tuning.main.records.items()}


def test_the_search_outlives_a_crash_a_hang_and_a_spoiled_device(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "import os, time\n"
        "spoiled = []\n"
        "def measure(problem, schedule):\n"
        "    print('noise')\n"
        "    if schedule.tile_m == 16: os.abort()\n"
        "    if schedule.tile_m == 32: time.sleep(1000)\n"
        "    if schedule.tile_m == 48: spoiled.append(1)\n"
        "    if spoiled: raise RuntimeError('illegal access')\n"
        "    return schedule.tile_m\n"
    )
    tuning = ts.tune_experiment(
        SMALL, function=f"{tmp_path}/kernel.py:measure", candidates=tiles(16, 32, 48, 64, 128), timeout=2
    )
    assert reasons(tuning) == {
        16: "Crashed: the worker process ended with signal 6",
        32: "Hung: no answer in 2 s",
        48: "Raised RuntimeError: illegal access",
        64: "",
        128: "",
    }
    assert tuning.best_us == 64 and "not checked" in tuning.notes[0]


def test_a_command_gets_its_words_its_json_and_its_tensors(tmp_path):
    (script := tmp_path / "my kernel.py").write_text(
        "import json, sys\n"
        "request, size = json.load(sys.stdin), int(sys.argv[1])\n"
        "assert request['parameters']['BLOCK_M'] == request['schedule']['tile_m'] == size\n"
        "if size == 32: sys.exit('out of registers')\n"
        "if size == 16:\n"
        "    import numpy as np\n"
        "    given = np.load(sys.argv[2])\n"
        "    np.save(request['output'], given['x'] @ given['w'].T)\n"
        "print('compiling', size / 2, sep='\\n')\n"
    )
    command = f"{sys.executable} '{script}' {{BLOCK_M}} {{inputs}}"
    tuning = ts.tune_experiment(SMALL, command=command, candidates=tiles(16, 32, 64), profile="triton-matmul")
    assert reasons(tuning) == {
        16: "",
        32: "Crashed with status 1: out of registers",
        64: "Wrong: 24 of 24 outputs are NaN or infinite",
    }
    assert tuning.best_us == 8


def test_a_command_that_hangs_leaves_no_tensors_behind(tmp_path):
    command = ["sh", "-c", f"echo {{inputs}} > {tmp_path}/name; sleep 1000"]
    tuning = ts.tune_experiment(SMALL, command=command, candidates=tiles(16), timeout=2)
    assert reasons(tuning) == {16: "Hung: no answer in 2 s"}
    assert not Path((tmp_path / "name").read_text().strip()).parent.exists()


def test_a_misspelt_word_in_braces_is_not_passed_on():
    tuning = ts.tune_experiment(SMALL, command="echo {tile_mm} {print}", candidates=tiles(16))
    assert reasons(tuning) == {16: "The command has {tile_mm}; did you mean {tile_m}?"}


def test_a_script_that_tunes_in_a_loop_times_what_it_has_at_each_turn(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import tilescope as ts\n"
        "def cost(): return setting\n"
        "def measure(problem, schedule): return cost()\n"
        "def tune(): return ts.tune_experiment(ts.make_experiment(m=4, machine='h100'), function=measure)\n"
        "for setting in 5, 700: print(tune().best_us)\n"
        "def measure(problem, schedule): return 1\n"
        "tune()\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.split() == ["5.0", "700.0"] and "defines measure twice" in done.stderr


def test_a_script_needs_no_main_guard_and_an_edit_to_its_helper_is_a_new_version(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import json, os, tilescope as ts, helper\n"
        "def measure(problem, schedule): return helper.TIME\n"
        "tuning = ts.tune_experiment(\n"
        "    ts.make_experiment(m=4, machine='h100'), function=measure, budget=1)\n"
        "print(json.dumps([tuning.best_us, len(tuning.notes)]))\n"
    )
    for time in (5, 700):
        (tmp_path / "helper.py").write_text(f"TIME = {time}")
        done = subprocess.run([sys.executable, script], capture_output=True, check=True, cwd=tmp_path)
        assert json.loads(done.stdout) == [time, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "missing.py:measure"}, "cannot load missing.py"),
        ({"command": "no-such-program {tile_m}"}, "is not a program"),
        ({"command": "'"}, "check its quotes"),
        ({"function": lambda schedule: 1}, r"must take \(problem, schedule\)"),
        ({"function": lambda problem, schedule: (1, [0])}, "give it a third argument"),
        ({"function": lambda problem, schedule: 1, "cluster": "tcp://127.0.0.1:1"}, "top level of a file"),
        ({"function": print, "command": "true"}, "not both"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ts.InputError, match=message):
        ts.tune_experiment(SMALL, candidates=tiles(16), **options)


def test_a_kernel_that_never_works_is_given_up_on_and_tried_again_next_time():
    broken = True

    def kernel(problem, schedule):
        if broken:
            raise ImportError("no driver")
        return 3

    options = {"function": kernel, "kernel_version": "1", "profile": "triton-matmul"}
    failed = ts.tune_experiment(SMALL, **options)
    assert not failed.ok and failed.best is None and len(failed.main.records) < 40
    broken = False
    mended = ts.tune_experiment(SMALL, **options, budget=4)
    assert mended.measured == 5 and mended.best == failed.main.current


def test_the_triton_example_in_the_interpreter(need_module, tmp_path):
    need_module("triton"), need_module("torch")
    measure = runpy.run_path(str(EXAMPLE))["measure"]
    ragged = {"kv_len": (37, 0, 20), "q_len": (9, 1, 1), "heads": 6, "head_dim": 16, "page_size": 7}
    tuning = ts.tune_experiment(
        ts.make_experiment(**ragged, machine="h100"),
        function=lambda problem, schedule, tensors: measure(problem, schedule, tensors),
        profile="triton-paged",
        knobs={"BLOCK_Q": 16, "BLOCK_KV": [16, 32], "num_stages": 2, "num_warps": 4},
    )
    assert [record.reason for record in tuning.main.records.values()] == ["", ""]
    (tmp_path / "configs.py").write_text(triton_configs(tuning))
    first = runpy.run_path(str(tmp_path / "configs.py"))["configs"][0]
    assert (first.kwargs, first.num_warps) == ({"BLOCK_Q": 16, "BLOCK_KV": tuning.best.tile_kv}, 4)
