"""Fits the constants of a machine's kernels to measured times, and finds how wrong the model then is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.tiling import Ints
from tilescope.sim.cost import price
from tilescope.sim.lowering import lower, resolve_all
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.pipeline import Floats
from tilescope.sim.timings import Timings
from tilescope.spec.errors import InputError
from tilescope.spec.machine import KERNEL_NAMES, Accuracy, Kernel, KernelName, Machine

FITTED = tuple(name for name, field in Kernel.model_fields.items() if field.annotation is float)
_FEWEST_SHAPES = 24  # with fewer, none can be spared for checking
_MOST_FITTED = 4096  # rows of a family; more would add time, and say no more about its few constants
_RESTRAINT = 0.2  # moving a constant by a factor of e costs as much as one timing that is 20% off
_TYPICAL_ERROR = 0.04  # larger errors count in proportion, so that a few slow paths do not pull the fit
_RANKING_WEIGHT = 3.0
_REGRET_WEIGHT = 8.0
_NEAR_TIE = 0.02  # tiles predicted this close to the fastest are nearly as likely to be picked
_STEP = 0.01
# Efficiencies stay below these, unless the timings show that the chip is faster than its file says.
_PEAKS = {"matrix_efficiency": 1, "narrow_efficiency": 1, "memory_efficiency": 1, "decode_efficiency": 8}
_USUAL_PEAK = 2
_FAR_BETTER = 0.7  # at most this share of the error may be left, for those limits to be given up
_ROUNDS = 3  # of letting the library choose its tiles again with the fitted constants


@dataclass(frozen=True)
class Calibration:
    machine: Machine  # with the fitted constants, and their error in `accuracy`
    error_before: dict[KernelName, float]  # per cent, on the same timings as that error
    unused_rows: int  # that have no measured time, or a tile that cannot run
    beyond_peak: tuple[KernelName, ...]  # families whose timings are faster than the chip's file allows


def percentage_error(predicted_us: Floats, measured_us: Floats) -> float:
    """The mean absolute percentage error. It is NaN if any time is."""
    return float(100 * np.abs(predicted_us / measured_us - 1).mean())


def calibrate(timings: Timings, machine: MachineLike, source: str = "your table") -> Calibration:
    """Fits each family of kernels that the timings cover. The chip's own constants stay as they are."""
    machine = get_machine(machine)
    before = timings.predict(machine)
    usable = before.legal & np.isfinite(timings.measured_us)
    if not usable.any():
        raise InputError(f"no row has both a measured_us and a tile that can run on {machine.name}")
    shapes, spare, errors, beyond_peak = timings.shapes, timings.held_out, {}, []
    for family in (name for name in KERNEL_NAMES if (usable & (before.family == name)).any()):
        mine = usable & (before.family == family)
        held_out = len(set(shapes[mine])) >= _FEWEST_SHAPES and 0 < spare[mine].mean() < 1
        checked = mine & spare if held_out else mine
        fitted = timings.take(_some_shapes(shapes, mine & ~spare if held_out else mine))
        best = fit_kernel(fitted, machine, family)
        if any(getattr(best.kernel(family), name) > 0.97 * peak for name, peak in _PEAKS.items()):
            beyond = fit_kernel(fitted, machine, family, within_peaks=False)
            if _error(fitted, beyond) < _FAR_BETTER * _error(fitted, best) - 1:
                best = beyond
                beyond_peak.append(family)
        machine = best
        error = _error(timings.take(checked), machine)
        found = Accuracy(error=round(error, 1), rows=int(checked.sum()), held_out=held_out, source=source)
        machine = machine.model_copy(update={"accuracy": machine.accuracy | {family: found}})
        errors[family] = percentage_error(before.predicted_us[checked], timings.measured_us[checked])
    return Calibration(machine, errors, int((~usable).sum()), tuple(beyond_peak))


def _some_shapes(shapes: Ints, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """About `_MOST_FITTED` of the `chosen` rows. Shapes are hashes, so the lowest are a fair draw."""
    return np.asarray(chosen & (shapes <= np.sort(shapes[chosen])[:_MOST_FITTED][-1]))


def _error(timings: Timings, machine: Machine) -> float:
    return percentage_error(timings.predict(machine).predicted_us, timings.measured_us)


def with_kernel(machine: Machine, family: KernelName, kernel: Kernel) -> Machine:
    return machine.model_copy(update={"kernels": machine.kernels | {family: kernel}})


def fit_kernel(
    timings: Timings,
    machine: Machine,
    family: KernelName,
    names: Sequence[str] = FITTED,
    within_peaks: bool = True,
) -> Machine:
    """Least squares on the logarithms of the times, restrained towards the present constants."""
    start = machine.kernel(family)
    machine = with_kernel(machine, family, start)
    chooses = (
        "matmul" in family and machine.kind != "cpu" and not all(given.tile_m for given in timings.schedules)
    )
    bounds = {name: _bounds(name, start, within_peaks) for name in names}
    moved: set[str] = set()
    for _ in range(_ROUNDS if chooses else 1):
        constants = _least_squares(timings, machine, family, start, bounds)
        machine = with_kernel(machine, family, machine.kernel(family).replace(**constants))
        moved |= set(constants)
    sources = machine.sources | {f"kernels.{family}.{name}": "fitted" for name in moved}
    return machine.model_copy(update={"sources": sources})


def _least_squares(
    timings: Timings,
    machine: Machine,
    family: KernelName,
    start: Kernel,
    bounds: dict[str, tuple[float, float]],
) -> dict[str, float]:
    from scipy import optimize  # which takes longer to import than a prediction does

    groups = resolve_all(timings.problems, timings.schedules, machine)
    works = [part for group in groups for part in lower(group, timings.problems, machine)]
    rows = np.concatenate([rows for rows, _ in works])
    measured, kernel = timings.measured_us[rows], machine.kernel(family)
    shape = np.unique(timings.shapes[rows], return_inverse=True)[1]
    rivals = _rival_weights(shape, measured)

    def errors(constants: dict[str, float]) -> Floats:
        tried = kernel.model_copy(update=constants)
        error = np.log(np.concatenate([price(work, machine, tried).total for _, work in works]) / measured)
        if not rivals.any():
            return np.asarray(error)
        # Among the tiles of one shape, it is the differences between the fast ones that choose a tile.
        common = np.bincount(shape, error * rivals) / np.maximum(np.bincount(shape, rivals), 1e-9)
        differences = _RANKING_WEIGHT * rivals * (error - common[shape])
        regret = _REGRET_WEIGHT * _regret(shape, error + np.log(measured), measured)
        return np.concatenate([error * np.where(rivals > 0, 0.3, 1), differences, regret])

    # A constant that these timings cannot show, or that is switched off, is left alone.
    present = errors({})
    names = [name for name in bounds if (errors({name: 0.7 * getattr(kernel, name)}) != present).any()]
    if not names:
        return {}
    lowest, highest = np.log([bounds[name] for name in names]).T
    first, home = (
        np.log([getattr(source, name) + 1e-9 for name in names]).clip(lowest, highest)
        for source in (kernel, start)
    )

    def residuals(logs: Floats) -> Floats:
        return np.concatenate(
            [errors(dict(zip(names, np.exp(logs), strict=True))), _RESTRAINT * (logs - home)]
        )

    def slopes(logs: Floats) -> Floats:
        """Over a wide step, since whole waves and steps make the model a staircase up close."""
        here = residuals(logs)
        return np.array([here - residuals(logs - step) for step in _STEP * np.eye(len(logs))]).T / _STEP

    found = optimize.least_squares(  # type: ignore[operator]  # the stubs take it for its module
        residuals, first.clip(lowest + 0.02, highest - 0.02), slopes, (lowest, highest),
        loss="soft_l1", f_scale=_TYPICAL_ERROR, ftol=1e-4, max_nfev=40,
    )  # fmt: skip
    return {name: float(f"{value:.4g}") for name, value in zip(names, np.exp(found.x), strict=True)}


def _above_least(shape: Ints, values: Floats) -> Floats:
    least = np.full(shape.max() + 1, np.inf)
    np.minimum.at(least, shape, values)
    return np.asarray(values - least[shape])


def _rival_weights(shape: Ints, measured: Floats) -> Floats:
    """Near 1 for a tile that is nearly its shape's best, and 0 for a shape that has only one."""
    return np.asarray(np.exp(-3 * _above_least(shape, np.log(measured))) * (np.bincount(shape)[shape] > 1))


def _regret(shape: Ints, log_predicted: Floats, measured: Floats) -> Floats:
    """For each shape, the share of speed lost by trusting the model's choice of tile."""
    chance = np.exp(-_above_least(shape, log_predicted) / _NEAR_TIE)
    loss = 1 - np.exp(-_above_least(shape, np.log(measured)))
    return np.asarray(np.bincount(shape, chance * loss) / np.bincount(shape, chance))


def _bounds(name: str, start: Kernel, within_peaks: bool) -> tuple[float, float]:
    limits = Kernel.model_fields[name].metadata
    lowest, highest = (
        next(getattr(limit, end) for limit in limits if hasattr(limit, end)) for end in ("ge", "le")
    )
    if within_peaks and name.endswith("_efficiency"):
        highest = max(_PEAKS.get(name, _USUAL_PEAK), getattr(start, name))
    return max(lowest, 1e-4), highest
