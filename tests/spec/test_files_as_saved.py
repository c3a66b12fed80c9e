"""Each reader gives the same value for a file however it was saved, and suggests the key that was meant."""

import json
import re
from pathlib import Path

import pytest

import tilescope as ts
from tilescope.sim.timings import read_timings
from tilescope.spec.machine_files import load_machine
from tilescope.spec.models import MODEL_PRESETS, load_model

FORMATS = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()


def documented(language):
    return re.search(rf"```{language}\n(.*?)```", FORMATS, re.S)[1]


def launches(path):
    timings = read_timings(path)
    return timings.problems, timings.schedules, timings.measured_us.tolist()


MACHINE = """\
version = 1
base = "h100"
memory_gbs = { value = 2000, unit = "GB/s" }
[kernels.matmul]
launch_us = 2.5
"""
FILES = {  # the reader, a clean file, and one of its keys
    "experiment": (ts.load_experiment, documented("toml"), "tile_kv"),
    "machine": (load_machine, MACHINE, "launch_us"),
    "config": (load_model, json.dumps(MODEL_PRESETS["gemma-3-27b"], indent=1), "sliding_window"),
    "timings": (launches, documented("csv"), "page_size"),
    "dispatch": (ts.load_dispatch_table, documented("json"), "tile_kv"),
}
KEEP_CASE = r"(gemma3_text|simulated on h100|null|true|false)"  # labels, and JSON's own words
SAVES = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n"),
    "capitals": lambda text: re.sub(KEEP_CASE.upper(), lambda word: word[0].lower(), text.upper()),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("kind", FILES)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, kind, save):
    read, text, _ = FILES[kind]
    (path := tmp_path / kind).write_text(text)
    clean = read(path)
    path.write_bytes(SAVES[save](text).encode())
    assert read(path) == clean


@pytest.mark.parametrize("kind", FILES)
def test_a_misspelt_key_is_refused_with_the_right_one(tmp_path, kind):
    read, text, key = FILES[kind]
    (path := tmp_path / kind).write_text(text.replace(key, key + key[-1]))
    with pytest.raises(ts.InputError, match=f"(did you mean|rename it) '{key}'"):
        read(path)


@pytest.mark.parametrize("kind", FILES)
def test_a_file_past_its_limit_is_not_read(tmp_path, kind):
    with (path := tmp_path / kind).open("wb") as file:
        file.truncate(1 << 36)  # sparse, and more than memory holds
    with pytest.raises(ts.InputError, match=r"it is over \d+ MiB"):
        FILES[kind][0](path)
