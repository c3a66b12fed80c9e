"""Why the pipes of a timeline stand idle, summed over its gaps."""

import numpy as np

from tilescope.sim.timeline import NONE, Timeline


def idle_reasons(timeline: Timeline) -> list[tuple[str, str, float]]:
    """(pipe, reason, share of that pipe's drawn time), the largest first."""
    slices = timeline.slices[np.lexsort((timeline.start_us, timeline.lane))]
    lane, start, end = slices["lane"], slices["start_us"], slices["start_us"] + slices["duration_us"]
    gaps = np.where(np.diff(lane, prepend=NONE) == 0, start - np.roll(end, 1), 0).clip(0)
    names, pipe_of_lane = np.unique([each.pipe for each in timeline.lanes], return_inverse=True)
    pipe, explained = pipe_of_lane[lane], slices["wait"] != NONE
    drawn = np.bincount(pipe, gaps + slices["duration_us"], len(names))
    idle = np.zeros((len(names), len(timeline.reasons)))
    np.add.at(idle, (pipe[explained], slices["wait"][explained]), gaps[explained])
    found = [
        (str(names[at]), timeline.reasons[reason], float(idle[at, reason] / drawn[at]))
        for at, reason in np.argwhere(idle > 0)
    ]
    return sorted(found, key=lambda entry: -entry[2])
