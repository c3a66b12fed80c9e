"""How long work reports where it is. To stop the work, raise from the callback."""

from collections.abc import Callable

Progress = Callable[[str, float], None]  # what is being done, and the share of it that is finished


def quiet(stage: str, share: float) -> None:
    """The default: report nothing."""


def part_of(progress: Progress, label: str, index: int, count: int) -> Progress:
    """For the `index`-th of `count` like pieces of work."""
    return lambda stage, share: progress(f"{label}: {stage.lower()}", index / count)
