"""Finds a machine by name or file. This CPU is measured on first use."""

import os

from tilescope.plan.defaults import available_threads
from tilescope.spec.machine import Machine, load_machine

MachineLike = str | os.PathLike[str] | Machine


def get_machine(machine: MachineLike = "cpu", threads: int | None = None, measure: bool = True) -> Machine:
    if isinstance(machine, Machine):
        return machine
    if os.fspath(machine).strip().lower() == "cpu":
        return load_machine("cpu").model_copy(update={"cores": threads or available_threads()})
    return load_machine(machine)
