"""Files that a release wrote must open in every later one, and mean the same.

Never edit or write again what is in a version's folder. A new version of a format gets a new folder.
meanings.json has every field of each file, defaults included, so a default that changes is noticed too.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pydantic_core import to_jsonable_python

import tilescope as ts
from tilescope.sim.timings import read_timings
from tilescope.spec.machine_files import load_machine
from tilescope.tune.profile import load_profile
from tilescope.tune.sampler import problem_key
from tilescope.tune.session import reopen
from tilescope.tune.store import Store

V1 = Path(__file__).with_name("v1")
MEANINGS = json.loads((V1 / "meanings.json").read_text())
EXPERIMENTS = [
    f"experiment-{op}.toml" for op in ("attention", "matmul", "row", "transfer", "mla", "experts", "devices")
]


def launches(path):
    timings = read_timings(path)
    return [timings.problems, timings.schedules, timings.measured_us.tolist()]


READERS = dict.fromkeys(EXPERIMENTS, ts.load_experiment) | {
    "machine.toml": load_machine,
    "profile.toml": load_profile,
    "dispatch.json": ts.load_dispatch_table,
    "timings.csv": launches,
}


def known_then(found, meant):
    """`found` as plain data, without the fields that were added since `meant` was written."""
    found = to_jsonable_python(found)
    if isinstance(found, dict) and isinstance(meant, dict):
        return {name: known_then(found[name], meant[name]) for name in meant if name in found}
    if isinstance(found, list) and isinstance(meant, list) and len(found) == len(meant):
        return list(map(known_then, found, meant))
    return found


@pytest.mark.parametrize("name", MEANINGS)
def test_a_file_means_what_it_meant(name):
    assert known_then(READERS[name](V1 / name), MEANINGS[name]) == MEANINGS[name]


def test_a_link_means_what_its_file_does():
    links = (V1 / "links.txt").read_text().split()
    assert [ts.from_link(link) for link in links] == [ts.load_experiment(V1 / name) for name in EXPERIMENTS]


def test_a_machine_on_a_base_keeps_its_own_constants_and_takes_the_rest():
    machine, base = load_machine(V1 / "machine-on-a-base.toml"), load_machine("h100")
    assert (machine.description, machine.cores, machine.memory_gbs) == ("H100 PCIe", 114, 2000)
    assert (machine.sources["memory_gbs"], machine.clock_mhz) == ("the data sheet", base.clock_mhz)
    assert machine.kernel("matmul") == base.kernel("matmul").replace(launch_us=2.5)


def test_a_store_gives_back_its_session_and_finds_its_samples(tmp_path):
    with Store(shutil.copy(V1 / "tuning.sqlite", tmp_path)) as store:
        (session,) = store.sessions()
        experiment, search = reopen(session, None)
        subject = store.subject(
            problem_key(experiment), "1.0", "AMD EPYC, avx2, 2 cores, 32 MiB cache, with h100"
        )
        samples = store.samples(subject, "search")
    assert (session.name, session.state, session.own_kernel) == ("first", "finished", True)
    assert experiment == ts.make_experiment(m=64, n=1024, k=1024, dtype="bf16", machine="h100")
    assert (search.profile, search.knobs) == (load_profile(V1 / "profile.toml"), {"stages": "2"})
    times = {ts.Schedule(**json.loads(key)).tile_m: each[0].time_us for key, each in samples.items()}
    assert times == {32: 14.0, 64: 18.0}


def test_probes_are_still_judged():
    probe = ts.read_probes(V1 / "probes.npz")["empty"]
    cache = ts.KVCache.from_arrays(probe.pop("k_cache"), probe.pop("v_cache"))
    out = ts.paged_attention(cache=cache, **probe)
    assert ts.diagnose([V1 / "probes.npz", {"empty.out": out}]).ok
    assert not ts.diagnose([V1 / "probes.npz", {"empty.out": np.ones_like(out)}]).ok


def test_every_sample_is_opened():
    others = {"meanings.json", "links.txt", "machine-on-a-base.toml", "tuning.sqlite", "probes.npz"}
    assert {path.name for path in V1.iterdir()} == MEANINGS.keys() | others
