"""Times contenders in turn. Each library has its own process, stopped while the others run: theirs spin."""

import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections import defaultdict
from itertools import count

import numpy as np

from kernel_race.cases import Attention, copies

TURN_SECONDS = 0.08


def contenders(module, case, threads):
    """A library's calls for this case, as (name, call). It may have none."""
    make = getattr(module, "attention" if isinstance(case, Attention) else "matmul", lambda *_: ())
    return make(case, threads)


def take_turn(call, case, turns):
    """The seconds of each call in one turn. `turns` counts the calls, which rotate through the copies."""
    seconds, end, rotation = [], time.perf_counter() + TURN_SECONDS, copies(case)
    while len(seconds) < 2 or time.perf_counter() < end:
        copy, start = next(turns) % rotation, time.perf_counter()
        call(copy)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]  # the first call wakes the threads


def _serve(library, peers_folder, threads, pipe):
    sys.path.append(str(peers_folder))
    module = importlib.import_module(f"kernel_race.with_{library}")
    calls, turns = {}, count()
    while True:
        case, name = pipe.recv()
        if name is None:
            calls.clear()
            try:
                calls.update(contenders(module, case, threads))
                outs = {name: call(0) for name, call in calls.items()}
            except RuntimeError as error:
                print(f"  {library} refuses {case}: {str(error).strip().splitlines()[-1][:80]}")
                outs = {}
            pipe.send(
                {
                    name: case.sample(np.array(out.float().numpy() if library == "torch" else out))
                    for name, out in outs.items()
                }
            )
        else:
            pipe.send(take_turn(calls[name], case, turns))


class Library:
    def __init__(self, name, peers_folder, threads):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(name, peers_folder, threads, theirs))
        self.process.start()
        theirs.close()

    def ask(self, case, contender=None):
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send((case, contender))
        answer = self.pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer


def race(libraries, case, rounds):
    """Each correct contender's times in seconds."""
    expected, entrants = case.expected(), {}
    for library in libraries:
        for name, found in library.ask(case).items():
            error = np.abs(found - expected).max() / np.abs(expected).max()
            exacting = name == "tilescope" and getattr(case, "dtype", "") in ("f16", "bf16")
            if error <= (1e-4 if exacting else case.tolerance):
                entrants[name] = library
            elif name == "tilescope":
                raise SystemExit(f"our result for {case} is wrong: relative error {error:.1e}")
            else:
                print(f"  {name} is left out of {case}: relative error {error:.1e}")
    times = defaultdict(list)
    for _ in range(rounds):
        for name, library in entrants.items():
            times[name] += library.ask(case, name)
    return times
