"""This CPU is measured once for each number of threads. That takes seconds, so a page has a worker do it."""

from tilescope.app.blocks import Block, box, button, text
from tilescope.app.jobs import Jobs
from tilescope.app.wording import counted
from tilescope.kernels.native import thread_count
from tilescope.sim.cpu import measure_cpu
from tilescope.sim.cpu_facts import WHILE_BUSY
from tilescope.sim.machines import known_cpu, remember_cpu
from tilescope.spec.experiment import Experiment


def await_cpu(jobs: Jobs, experiment: Experiment) -> Block | None:
    """What to show until the experiment can be simulated at once; None if it can."""
    threads = thread_count(experiment.threads)
    if experiment.machine != "cpu" or known_cpu(threads):
        return None
    job = jobs.ask(measure_cpu, threads)
    if job.value:
        disturbed = {"clock_mhz": WHILE_BUSY} if job.crowded else {}  # so a later process measures again
        remember_cpu(job.value.replace(sources=job.value.sources | disturbed))
        return None
    words = f"The simulator first measures this CPU on {counted(threads, 'thread')}, once. {job.status}"
    again = None if job.pending else button("retry_cpu", "Measure again", jobs.retry)
    return box("line", text(words, "bad" if job.error else "muted"), again, key="measuring")
