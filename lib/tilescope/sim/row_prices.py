"""The stage costs of a row operation or a transfer."""

import numpy as np

from tilescope.sim.work import Cost, Prices, Rates, Work


def row_prices(work: Work, rates: Rates) -> Prices:
    machine, kernel, problems, kinds = rates.machine, rates.kernel, work.problems, work.kinds
    own = problems.take(kinds.problem)
    elements = kinds.rows * kinds.columns
    passes = 1 + (own.reduces & (own.grid[:, 1] > 1))  # a cut reduction reads its rows a second time
    read = elements * own.x_bytes * passes
    # An NZ cache takes a row as separate pieces of 32 bytes.
    written = elements * own.y_bytes * (1 + rates.waste(32)[0] * (own.nz & own.scatter))
    cold = np.where(problems.staged, 0, rates.cold(problems.least_bytes))
    memory = problems.least_bytes * cold
    from_memory = (memory / (problems.m * problems.n))[kinds.problem] * elements
    widened = own.reduces & (own.combine_axis == 0)
    operations = own.operations + widened
    compute = rates.vector_us(
        elements * operations, elements * own.exponentials, operations + own.exponentials
    )
    cores, ascend = machine.vector_cores, machine.kind == "ascend"
    waste = np.array(rates.waste(kinds.columns * own.x_bytes)) * (own.grid[:, 1] > 1)
    stages = {
        "load": rates.load(
            read,
            from_memory,
            cold[kinds.problem],
            waste,
            cores * machine.vector_load_rate if ascend else None,
        ),
        "compute": Cost(compute, compute),
        "store": rates.store(written, cores * machine.vector_store_rate if ascend else None),
    }
    # The rates are of all the vector cores beside a cube core, and a task has one of them.
    stages = {name: cost._replace(alone=cost.alone * cores) for name, cost in stages.items()}
    stages["setup"] = Cost(np.where(ascend & (own.pipeline == 1), machine.dispatch_us, kernel.task_us))
    loaded = np.bincount(kinds.problem, read * work.runs.count)
    return Prices(stages, {"stages": own.stages.clip(1)}, loaded, memory)
