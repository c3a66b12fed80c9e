"""The simulator: how long a problem takes with a schedule on a machine, why, and how wrong that may be."""

from tilescope.sim.comparison import Comparison, compare
from tilescope.sim.estimates import Estimates, estimate, estimate_batches, resolve
from tilescope.sim.lists import Simulations, simulate_all
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.simulation import Simulation, simulate
from tilescope.sim.timeline import Timeline

__all__ = [
    "Comparison", "Estimates", "MachineLike", "Simulation", "Simulations", "Timeline",
    "compare", "estimate", "estimate_batches", "get_machine", "resolve", "simulate", "simulate_all",
]  # fmt: skip
