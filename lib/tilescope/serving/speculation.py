"""What speculation gains, from simulated step times."""

from collections.abc import Sequence

import numpy as np

from tilescope.run.progress import Progress, quiet
from tilescope.serving.pricing import pricer_for
from tilescope.serving.scenario import Scenario
from tilescope.serving.step import Lengths
from tilescope.sim import get_machine
from tilescope.sim.pipeline import Floats
from tilescope.spec.models import Model


def speedups(
    scenario: Scenario,
    model: Model,
    batch: int,
    past: int,
    drafts: Sequence[int],
    acceptances: Sequence[float],
    progress: Progress = quiet,
) -> Floats:
    """[acceptance, draft length]: tokens in a second over those of plain decoding, for a steady batch."""
    progress("Pricing the steps", 0.0)
    machine, serving, pasts = get_machine(scenario.machine), scenario.serving, [past] * batch
    pricer, draft = pricer_for(scenario.served(model), machine), scenario.draft_for(model)
    plain = pricer.decode(pasts)
    draft_step = pricer_for(draft, machine).decode(pasts) if draft else serving.draft_cost * plain
    step = [
        length * draft_step + pricer.mixed([], [Lengths(length + 1, past + length + 1, length + 1)] * batch)
        for length in drafts
    ]
    # The n-th draft token is kept if it and all before it pass. The target always adds one token.
    tokens = [[sum(chance**n for n in range(length + 1)) for length in drafts] for chance in acceptances]
    return np.asarray(np.array(tokens) * (plain + serving.host_us) / (np.array(step) + serving.host_us))
