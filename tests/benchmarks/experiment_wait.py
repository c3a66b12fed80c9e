"""The wait and the peak memory of `tilescope run`, from tiny problems to sampled ones."""

import json
import os
import subprocess
import sys
import time

CASES = [
    "--batch 1",
    "--model deepseek-v3 --batch 4 --kv-len 4k",
    "--model llama-3.1-8b --batch 4 --kv-len 4k",
    "--model deepseek-v3 --batch 32 --kv-len 4k",
    "--model deepseek-v3 --kv-len 128k",
    "--model deepseek-v3 --batch 24 --q-len 2 --kv-len 1k..32k --machine ascend910b",
    "--model llama-3.1-8b --kv-len 4k --q-len 4k",
    "--model llama-3.1-8b --batch 64 --kv-len 128k --machine h100",
    "--model llama-3.1-8b --kv-len 1m",
    "--model llama-3.1-8b --kv-len 1m --q-len 1m",
    "--model deepseek-v3 --layer o --m 32",
    "--m 1m --n 4096 --k 4096 --dtype w8a8",
    "--op row --rows 1m --width 4096",
    "mla-high-throughput",
    "--model deepseek-v3 --layer mla --kv-len 1m",
    "--model deepseek-v3 --layer experts --tokens 640 --devices 8",
    "--model llama-3.1-8b --layer devices --tokens 2k",
    "--model llama-3.1-8b --layer devices --tokens 1m --scheme ring --devices 64",
]
PROGRAM = "import sys; from tilescope.app.cli import main; sys.exit(main())"
PEAK_UNIT = 1 if sys.platform == "darwin" else 1024

if __name__ == "__main__":
    for case in CASES:
        start = time.perf_counter()
        command = [sys.executable, "-c", PROGRAM, "run", "--json", *case.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            found = json.load(child.stdout)
            peak = os.wait4(child.pid, 0)[2].ru_maxrss * PEAK_UNIT
        assert found["ok"], found["verdict"]
        checked = f"checked {found['checked_rows']}/{found['rows']} rows of {found['sample'] or 'all'}"
        print(f"{time.perf_counter() - start:5.1f} s {peak / 1e9:5.2f} GB  {case}: {checked}", flush=True)
