"""A Llama-family checkpoint, from a folder or the Hugging Face Hub. No code of the checkpoint's is run."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from tilescope.kernels.arrays import FLOAT_FORMATS, Array
from tilescope.spec.errors import InputError
from tilescope.spec.models import Model, load_hub_model, load_model
from tilescope.spec.reading import about, parse_json, read_bytes

DEFAULT_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTALL = "install the model extra: uv sync --extra model"
_MAX_JSON_BYTES = 1 << 28  # the largest tokenizers take a tenth of this
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_HUB_FILES = [
    *(
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ),
    *("model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
]
_MATMULS = {  # ours, and the checkpoint's modules whose rows it stacks
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Tensors are read when they are asked for, in the format that they were saved in."""

    folder: Path
    model: Model
    files: dict[str, Path]  # by tensor
    end_tokens: frozenset[int]

    def tensor(self, name: str, shape: tuple[int | None, ...]) -> Array:
        """None in `shape` is any size."""
        if name not in self.files:
            raise InputError(f"{self.model.name} has no tensor {name}; give a whole causal language model")
        try:
            with safe_open(self.files[name], "np") as file:
                found: Array = file.get_tensor(name)
        except (SafetensorError, TypeError, AttributeError, OSError) as error:
            raise InputError(f"cannot read {name} from {self.files[name].name}: {error}") from None
        fits = found.ndim == len(shape) and all(
            want in (None, size) for want, size in zip(shape, found.shape, strict=True)
        )
        if found.dtype not in FLOAT_FORMATS or not fits:
            raise InputError(
                f"{name} is {found.dtype} of shape {found.shape}, but config.json needs floats of {shape}"
            )
        return found

    def block(self, layer: int) -> Iterator[tuple[str, Array]]:
        """One block's tensors, by the names that `llama_steps` reads."""
        model, kind, prefix = self.model, self.model.kind(), f"model.layers.{layer}."
        for name, modules in _MATMULS.items():
            n, k = model.matmuls[name]
            for role, ending, shape in (("w", "weight", (None, k)), ("b", "bias", (None,))):
                if role == "w" or f"{prefix}{modules[0]}.bias" in self.files:
                    stacked = np.concatenate(
                        [self.tensor(f"{prefix}{module}.{ending}", shape) for module in modules]
                    )
                    if len(stacked) != n:
                        raise InputError(f"{prefix}{name} has {len(stacked)} rows, but config.json needs {n}")
                    yield f"{role}_{name}", stacked
        norms = {
            "input": ("input_layernorm", model.hidden_size),
            "mlp": ("post_attention_layernorm", model.hidden_size),
        }
        if model.family == "qwen3":
            norms |= {name: (f"self_attn.{name}_norm", kind.head_dim) for name in "qk"}
        for name, (module, width) in norms.items():
            yield f"w_{name}_norm", self.tensor(f"{prefix}{module}.weight", (width,))


def open_checkpoint(source: str | os.PathLike[str] = DEFAULT_CHECKPOINT) -> Checkpoint:
    """A folder, or a Hub name."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return _open_folder(folder, folder.resolve().name)
    if not isinstance(source, str) or folder.parent.is_dir():
        raise InputError(f"{source} is not a folder; give a checkpoint's folder, or a Hub name (owner/model)")
    return hub_checkpoint(source)


def hub_checkpoint(name: str) -> Checkpoint:
    """It never takes the name for a path, so a page may pass on a visitor's text."""
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
    except ImportError:
        raise InputError(f"to fetch {name} from the Hugging Face Hub, {INSTALL}") from None
    load_hub_model(name)  # it checks the name, and says why the Hub does not give a model
    if not os.isatty(2):
        disable_progress_bars()
    try:
        # The config first, so that the weights of a model that we cannot run are never fetched.
        _read_model(Path(snapshot_download(name, allow_patterns=["config.json"])), name)
        return _open_folder(Path(snapshot_download(name, allow_patterns=_HUB_FILES)), name)
    except InputError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        raise InputError(
            f"the Hugging Face Hub did not give {name} ({type(error).__name__}). Check the name and the "
            f"network, or run `hf download {name} --local-dir FOLDER` elsewhere and give that folder"
        ) from None


def read_settings(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files; empty if it has none."""
    if not path.exists():
        return {}
    content = read_bytes(path, _MAX_JSON_BYTES)
    with about(path):
        return parse_json(content, "the file as it was published")


def _read_model(folder: Path, name: str) -> Model:
    model, config = load_model(folder).replace(name=name), read_settings(folder / "config.json")
    if model.family not in _FAMILIES:
        raise InputError(
            f"{name} is a {model.family or 'nameless'} model; this engine runs {', '.join(_FAMILIES)}"
        )
    rope = model.rope
    for lacks, cause in (
        (
            config.get("hidden_act", "silu") != "silu",
            f"its activation is {config.get('hidden_act')}, not silu",
        ),
        (config.get("quantization_config"), "it is already quantised; give the float checkpoint"),
        (
            not model.vocab_size or not model.intermediate_size,
            "config.json lacks vocab_size or intermediate_size",
        ),
        (not rope or rope.dim != model.kind().head_dim, "its RoPE does not turn the whole head"),
        (rope and rope.scaling in ("dynamic", "longrope"), "its RoPE changes with a sequence's length"),
    ):
        if lacks:
            raise InputError(f"this engine cannot run {name}: {cause}")
    return model


def _open_folder(folder: Path, name: str) -> Checkpoint:
    model = _read_model(folder, name)
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                files |= dict.fromkeys(file.keys(), path)
        except (SafetensorError, OSError):
            raise InputError(f"{path} is not a whole safetensors file; download it again") from None
    if not files:
        raise InputError(f"{name} has no model.safetensors; pickled weights (.bin, .pt) are never loaded")
    settings = read_settings(folder / "config.json") | read_settings(folder / "generation_config.json")
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    return Checkpoint(folder, model, files, frozenset(token for token in ends if isinstance(token, int)))
