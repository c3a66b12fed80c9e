"""One step of a replay, with its real lengths and block tables. A replay keeps none, so it is run again."""

from dataclasses import dataclass

from tilescope.run.progress import Progress, quiet
from tilescope.serving.pricing import price_parts
from tilescope.serving.replay import run_replicas, set_up
from tilescope.serving.replica import Replica
from tilescope.serving.scenario import Scenario
from tilescope.serving.sequence import Batch
from tilescope.serving.step import Lengths, Part, reach
from tilescope.serving.trace import Trace
from tilescope.sim import get_machine
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment


@dataclass(frozen=True, eq=False)
class OpenedStep:
    """One step of a replay: its sequences, what each operation costs, and each as an Experiment."""

    number: int
    start_s: float
    replayed_us: float  # what the replay charged, with any draft and the host's time
    requests: list[int]  # the place in the trace of each sequence's request
    lengths: list[tuple[int, int, int]]  # its q_len, kv_len and sampled positions
    parts: list[tuple[str, int, float]]  # name, layers and the microseconds in all of them, priced exactly
    experiments: dict[str, Experiment]  # the whole batch's attention by layer kind, then each other part


def open_step(
    trace: Trace,
    scenario: Scenario,
    number: int | None = None,
    time: float | None = None,
    replica: int = 0,
    progress: Progress = quiet,
) -> OpenedStep:
    """Finds a step by its number, from 0; or the first that has not ended at a time, in seconds."""
    replicas = set_up(trace, scenario)[1]
    if not 0 <= replica < len(replicas):
        raise InputError(f"replica is {replica}, but must be from 0 to {len(replicas) - 1}")
    chosen = replicas[replica]
    for batch, seconds in run_replicas([chosen], progress):
        if number is not None:
            ahead = number - chosen.log.steps
        elif (wanted_time := time or 0) < chosen.now + seconds:
            ahead = min(max(0, int((wanted_time - chosen.now) / seconds * batch.steps)), batch.steps - 1)
        else:
            continue
        if 0 <= ahead < batch.steps:
            return describe_step(scenario, chosen, batch, seconds, ahead)
    wanted = f"step {number:,}" if number is not None else f"step at or after {time:.6g} s"
    raise InputError(f"the replay has {chosen.log.steps:,} steps, counted from 0, and no {wanted}")


def describe_step(
    scenario: Scenario, replica: Replica, batch: Batch, seconds: float, ahead: int
) -> OpenedStep:
    """A batch may stand for several steps in a row, of which this is number `ahead`."""
    served, settings, chunks = replica.served, replica.settings, batch.everything()
    lengths = [Lengths(chunk.tokens, chunk.end + ahead, chunk.sampled) for chunk in chunks]
    q_lens, kv_lens, _ = zip(*lengths, strict=True)
    reaches, experiments = [reach(kind) for kind in served.table_kinds()], {}
    for kind in served.model.kinds:
        problem = served.attention(kind, batch=len(chunks), q_len=q_lens, kv_len=kv_lens)
        group = reaches.index(reach(kind)) if reach(kind) in reaches else 0
        table = [
            chunk.sequence.tables[group][: -(-kv_len // settings.page_size)]
            for chunk, kv_len in zip(chunks, kv_lens, strict=True)
        ]
        if kind.chunk:  # pages before the chunk are gone, which only a window's table may say
            table = _with_stand_ins(table, replica.scheduler.pool.pages)
        paged = settings.batching == "continuous"
        experiments[f"{kind.name} attention"] = Experiment(
            problem=problem if paged else problem.replace(cache="contiguous"),
            machine=scenario.machine,
            block_table=table if paged else None,
        )
    parts: list[Part] = served.step(lengths)
    for name, other, _ in parts:
        if other.op != "attention":
            experiments.setdefault(name, Experiment(problem=other, machine=scenario.machine))
    times = price_parts(parts, get_machine(scenario.machine)).tolist()
    return OpenedStep(
        number=replica.log.steps + ahead,
        start_s=replica.now + seconds * ahead / batch.steps,
        replayed_us=1e6 * seconds / batch.steps,
        requests=[chunk.sequence.request for chunk in chunks],
        lengths=[(*one,) for one in lengths],
        parts=[(part.name, part.times, us) for part, us in zip(parts, times, strict=True)],
        experiments=experiments,
    )


def _with_stand_ins(table: list[list[int]], pages: int) -> list[list[int]]:
    """No query reads them, so one page past the pool's end serves for each position."""
    return [[pages + place if page < 0 else page for place, page in enumerate(row)] for row in table]
