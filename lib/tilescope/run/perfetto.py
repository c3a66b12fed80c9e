"""A run's measured threads beside its simulated timeline, for ui.perfetto.dev."""

import json

from tilescope.run.execution import Execution
from tilescope.sim.timeline import MAX_SLICES, Timeline

_MEASURED_PID = 1 << 24  # past every simulated core and lane


def both_timelines(simulated: Timeline, done: Execution) -> str:
    """The measured threads are one more process. A layer's steps are laid end to end."""
    document = simulated.perfetto_document()
    events, parts = document["traceEvents"], done.steps or {"a task": done}
    name = f"this CPU ({done.isa}), measured" + (done.sample and f" on {done.sample}")
    events.append({"ph": "M", "name": "process_name", "pid": _MEASURED_PID, "args": {"name": name}})
    for thread in {thread for part in parts.values() for thread in part.trace.thread.tolist()}:
        lane = {"pid": _MEASURED_PID, "tid": _MEASURED_PID + thread}
        events.append({"ph": "M", "name": "thread_name", **lane, "args": {"name": f"thread {thread}"}})
    begin, before = 0.0, len(events)
    for label, part in parts.items():
        trace = part.trace
        for place, task in enumerate(trace.tasks[: MAX_SLICES // len(parts)].tolist()):
            start, end = float(trace.start_us[place]), float(trace.end_us[place])
            lane = {"pid": _MEASURED_PID, "tid": _MEASURED_PID + int(trace.thread[place])}
            details = dict(zip(trace.tasks.dtype.names or (), task, strict=True))
            span = {"ts": begin + start, "dur": round(end - start, 3)}
            events.append({"ph": "X", "name": label, **span, **lane, "args": details})
        begin += max(part.timing.median_us, float(trace.end_us.max(initial=0)))
    tasks = sum(len(part.trace.tasks) for part in parts.values())
    document["otherData"] |= {
        "times": "simulated, except in the process named measured",
        "measured tasks": f"{len(events) - before} of {tasks}",
    }
    return json.dumps(document)
