"""A Layer is a value that stands for a list of named problems."""

from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.mla import MlaLayer

Layer = MlaLayer | ExpertsLayer | ShardedLayer


def operation_of(step_name: str) -> str:
    """Steps that repeat an operation are called "matmul 0", "matmul 1" and so on. They share its schedule."""
    return step_name.partition(" ")[0]
