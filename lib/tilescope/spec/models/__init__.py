"""Language models as lists of layer kinds, read from a Hugging Face config.json or from a preset."""

from tilescope.spec.models.kinds import Latent, LayerKind, Rope
from tilescope.spec.models.model import Experts, Model
from tilescope.spec.models.presets import MODEL_PRESETS
from tilescope.spec.models.sources import load_hub_model, load_model, names_a_model, parse_config

__all__ = [
    "MODEL_PRESETS",
    "Experts",
    "Latent",
    "LayerKind",
    "Model",
    "Rope",
    "load_hub_model",
    "load_model",
    "names_a_model",
    "parse_config",
]
