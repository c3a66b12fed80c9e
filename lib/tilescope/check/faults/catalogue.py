"""Every fault. A module of `kinds` that defines FAULTS joins by being there."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from tilescope.check.faults import kinds
from tilescope.check.faults.fault import Fault


@cache
def faults() -> Mapping[str, Fault]:
    modules = (
        import_module(f"{kinds.__name__}.{found.name}") for found in pkgutil.iter_modules(kinds.__path__)
    )
    return {fault.name: fault for module in modules for fault in module.FAULTS}
