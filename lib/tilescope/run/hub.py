"""A model from the Hugging Face Hub, as work for a worker."""

from tilescope.run.progress import Progress, quiet
from tilescope.spec.errors import InputError
from tilescope.spec.models import Model, sources


def hub_model(name: str, progress: Progress = quiet) -> Model:
    """Unlike `load_model`, it never takes the name for a path, so a page may pass on a visitor's text."""
    if not sources._HUB_NAME.fullmatch(name):
        raise InputError(f"{name[:60]!r} is not a Hub name; write it as owner/model")
    progress("Asking the Hugging Face Hub", 0.0)
    return sources._read_file(sources._download(name), name)
