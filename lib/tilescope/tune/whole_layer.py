"""What a layer's winners, each tuned alone, do for the whole layer. All of it is simulated."""

from tilescope.run.sweep import compare_variants, sweep
from tilescope.sim.explain import WORTH_SAYING, format_us
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.layers import Layer
from tilescope.tune.tuning import Tuning


def layer_notes(tuning: Tuning) -> list[str]:
    case = tuning.outcomes[0].case
    if not isinstance(tuning.experiment.problem, Layer) or case.bucket or case.storage or not tuning.ok:
        return []
    tuned = "sums over the tuned operations, each" if tuning.is_layer else f"of {case.label},"
    notes = [f"Times are {tuned} taken once and on its own."]
    if not (whole := compare_variants(tuning.best_experiment, [("", {})])[0].predicted_us):
        return notes
    if not tuning.is_measured:
        notes.append(f"With these tiles the whole layer takes {format_us(whole)}, simulated.")
    return notes + _better_chunks(tuning, whole)


def _better_chunks(tuning: Tuning, whole_us: float) -> list[str]:
    """The chunks are a part of the problem, since they change what is sent. So they are only advised."""
    layer = tuning.experiment.problem
    if not isinstance(layer, ShardedLayer) or not layer.uses("chunks"):
        return []
    points = sweep(tuning.best_experiment, "chunks")
    times = {point.value: point.predicted_us for point in points if point.predicted_us}
    best = min(times, key=times.__getitem__)
    if times[best] > (1 - WORTH_SAYING) * whole_us:
        return [f"No other number of chunks is faster than {layer.chunks}, in simulation."]
    return [
        f"With --chunks {best} the layer takes {format_us(times[best])} in place of "
        f"{format_us(whole_us)}, simulated. Tune again with it, since it changes the matmul."
    ]
