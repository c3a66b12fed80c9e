"""A model from the Hugging Face Hub, as work for a worker."""

from tilescope.run.progress import Progress, quiet
from tilescope.spec.models import Model, load_hub_model


def hub_model(name: str, progress: Progress = quiet) -> Model:
    progress("Asking the Hugging Face Hub", 0.0)
    return load_hub_model(name)
