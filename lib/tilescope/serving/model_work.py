"""A real model as work for a worker process, which keeps the last checkpoint open."""

import json
from collections.abc import Sequence
from functools import lru_cache

from tilescope.kernels.arrays import Array
from tilescope.run import wire
from tilescope.run.progress import Progress, quiet
from tilescope.serving.checkpoint import hub_checkpoint, open_checkpoint
from tilescope.serving.quality import Quality, compare_formats, layer_tensors, sample_texts
from tilescope.serving.sampling import Sampling
from tilescope.serving.session import Frame, Generating, Session
from tilescope.serving.settings import Policy
from tilescope.spec.value import Value


class ModelSource(Value):
    name: str
    may_be_folder: bool = False  # never for a visitor's text


@lru_cache(maxsize=1)
def _session(model: ModelSource) -> Session:
    return Session((open_checkpoint if model.may_be_folder else hub_checkpoint)(model.name))


def _open(model: ModelSource, progress: Progress) -> Session:
    progress("Fetching the checkpoint, if this is its first use", 0.0)
    return _session(model)


def generate(
    model: ModelSource,
    prompts: Sequence[str],
    how: Generating,
    policy: Policy,
    sampling: Sampling,
    attempt: int = 0,
    progress: Progress = quiet,
) -> Frame:
    """Frames travel as progress reports: see `frame_in`. `attempt` tells repeated requests apart."""
    for frame in _open(model, progress).stream(prompts, how, policy, sampling, progress=progress):
        made = sum(answer.output_tokens for answer in frame.answers)
        progress(json.dumps(wire.encode(frame)), made / (how.max_output * len(frame.answers)))
    return frame


def frame_in(stage: str) -> Frame | None:
    frame: Frame | None = wire.decode(json.loads(stage)) if stage.startswith("{") else None
    return frame


def quality(model: ModelSource, text: str, progress: Progress = quiet) -> list[Quality]:
    session, (passage, calibration) = _open(model, progress), sample_texts()
    encode = session.text.encode
    return compare_formats(
        session.checkpoint, encode(text or passage), encode(calibration), progress=progress
    )


def real_layer(
    model: ModelSource, how: Generating, text: str, layer: int, progress: Progress = quiet
) -> tuple[int, dict[str, Array]]:
    """The number of layers, and this one's tensors."""
    session = _open(model, progress)
    network, tokens = session.network(how, progress), session.text.encode(text or sample_texts()[0])
    return network.model.layers, layer_tensors(network, tokens, layer)
