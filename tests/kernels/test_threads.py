import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilescope as ts
from attention_cases import make_case

SET_UP = """
import os, time, numpy as np, tilescope as ts
x, w = np.ones((64, 256), np.float32), np.ones((512, 256), np.float32)
def work(threads=4):
    with ts.record_trace() as traces:
        assert (ts.matmul(x, w, threads=threads) == 256).all()
    return traces[0]
work()
"""


def run(script):
    environment = os.environ | {"TILESCOPE_ISA": ts.isa(), "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", SET_UP + script], check=True, timeout=120, env=environment)


def test_calls_from_several_python_threads():
    case = make_case([3000, 700], [1, 20], head_dim=64, page_size=16)
    expected, isa = case.run(threads=1)[0].tobytes(), ts.isa()

    def call(threads):
        with ts.use_isa(isa):
            return case.run(threads=threads)[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(call, [2, 3, 1, 4] * 6)) == {expected}


def test_a_forked_child_gets_workers_of_its_own():
    run("""
if (child := os.fork()) == 0:
    os._exit(0 if any(work().thread.max() > 0 for _ in range(5000)) else 1)
assert os.waitpid(child, 0)[1] == 0
work()
""")


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads thread states from /proc")
def test_idle_workers_sleep():
    run("""
def states():
    others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    return [open(f"/proc/self/task/{task}/stat").read().rsplit(") ")[1][0] for task in others]
for _ in range(1000):
    if states() == ["S"] * 3:
        break
    time.sleep(0.01)
else:
    raise SystemExit(f"workers are {states()}")
""")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_threads_respect_affinity():
    run("""
core = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, core)
assert work(None).thread.max() == 0
for _ in range(5000):
    work()
    if all(os.sched_getaffinity(int(task)) == core for task in os.listdir("/proc/self/task")):
        break
else:
    raise SystemExit("a worker kept its old cores")
""")
