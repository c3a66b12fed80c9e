import numpy as np

from tilescope.sim.idle import idle_reasons
from tilescope.sim.timeline import NONE, SLICE, Lane, Operation, Timeline


def test_gaps_are_summed_by_pipe_and_reason():
    slices = np.zeros(5, SLICE)
    slices["lane"], slices["start_us"], slices["duration_us"] = [0, 1, 0, 0, 1], [0, 5, 4, 9, 6], 1
    slices["wait"] = [NONE, 0, 0, 1, NONE]
    lanes = Lane(0, 0, "cube"), Lane(0, 0, "vector")
    timeline = Timeline("chip", slices, lanes, ("load", "buffer"), (Operation("matmul", 0, 10),), "", 1.0)
    assert idle_reasons(timeline) == [("cube", "buffer", 0.4), ("cube", "load", 0.3)]
