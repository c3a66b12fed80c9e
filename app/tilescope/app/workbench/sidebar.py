"""The Workbench's controls. Each field is here if it applies; the common ones are open, the rest folded."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, get_args

from tilescope.app.blocks import Block, box, button, choice, entry, group, text, upload
from tilescope.app.controls import field_control
from tilescope.app.scene import Scene
from tilescope.app.views.picker import part_choice
from tilescope.app.workbench.editor import Editor, has_meaning
from tilescope.plan.defaults import available_threads
from tilescope.run.tensor_files import MAX_TENSOR_BYTES
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experiment import OP_TITLES, Experiment, fields_for
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.layers import operation_of
from tilescope.spec.machine import Machine
from tilescope.spec.machine_files import MAX_MACHINE_BYTES, machine_names
from tilescope.spec.models.sources import MAX_CONFIG_BYTES
from tilescope.spec.problem import RowOp, Transfer
from tilescope.spec.schedule import AttentionOrder, MatmulOrder, Schedule

_WORKLOAD = (
    *("batch", "kv_len", "q_len", "m", "n", "k", "kind", "rows", "width"),
    *("scheme", "tokens", "experts", "per_token", "skew", "expert_capacity", "capacity"),
    *("collective", "devices", "chunks", "gatherers"),
)
_STORAGE = (
    *("page_size", "dtype", "group", "cache", "layout", "scaling", "offset", "rope_dtype"),
    *("link_dtype", "algorithm"),
)
_LAYER_STORAGE = ("page_size", "cache_dtype", "cache", "layout", "scaling", "offset", "rope_apart")
_TILES = (
    *("kernel", "tile_q", "tile_kv", "split_kv", "tile_m", "tile_n", "tile_k", "split_k"),
    *("c1", "v1", "c2", "v2", "l0"),
)
SHAPE = (
    *("heads", "kv_heads", "head_dim", "v_dim", "latent_dim"),
    *("hidden", "q_lora_rank", "kv_lora_rank", "nope_dim", "rope_dim", "v_head_dim", "inner", "shared_inner"),
)
_DATA = ("data", "seed", "block_table", "threads", "axes")
_OWN_MACHINE = "own"


class Sidebar:
    def __init__(self, editor: Editor, scene: Scene, fetch_model: Callable[[str], None]) -> None:
        self._editor, self._scene, self._fetch_model = editor, scene, fetch_model
        self._experiment, self._part = editor.experiment, scene.part
        self._op = self._experiment.problem.op
        self._fields = dict(fields_for(self._op)) | Schedule.model_fields
        self._left = [name for name in self._fields if self._applies(name)]

    def blocks(self) -> list[Block | None]:
        op, part = self._op, self._part
        tiles_set = [
            name for name in self._left if name in Schedule.model_fields and self._value(name) is not None
        ]
        clear = partial(part.change_schedule, **dict.fromkeys(tiles_set))
        reset = box(
            "line", button("reset_schedule", "Choose them for me", clear, "Clear the tiles that are set")
        )
        picker = part_choice(self._scene, "Tiles of") if self._scene.is_layer else None
        return [
            group("Problem", *self._problem()),
            group(
                "KV cache" if "kv_len" in self._fields else "Formats",
                *self._take(_LAYER_STORAGE if op == "mla" else _STORAGE),
            ),
            group(
                "Machine and tiles",
                self._machine(),
                picker,
                self._sharing_note(),
                *self._take(_TILES),
                self._kernel_note(),
                reset if tiles_set else None,
            ),
            self._folded("More of the schedule", Schedule.model_fields),
            self._folded("Heads and widths", SHAPE),
            self._folded(
                "Mask and scores" if op == "attention" else "Options",
                type(self._experiment.problem).model_fields,
            ),
            self._folded("Data and threads", _DATA),
            group("Your own files", *self._files(), folded=True),
        ]

    def _problem(self) -> list[Block | None]:
        """A matmul's batch is of whole products. Beside its tokens it would mislead, so it is an option."""
        switch = choice("op", "Operation", OP_TITLES, self._op, self._editor.switch_op)
        sizes = [name for name in _WORKLOAD if (name, self._op) != ("batch", "matmul")]
        return [switch, *self._model(), *self._take(sizes)]

    def _sharing_note(self) -> Block | None:
        """A layer's main operations all take the experiment's own schedule."""
        mains = dict.fromkeys(operation_of(name) for name, part in self._scene.parts.items() if part.is_main)
        if not self._part.is_main or len(mains) < 2:
            return None
        return text(f"A tile that you set here holds for {', '.join(mains)}.", "muted", "shared_tiles")

    def _kernel_note(self) -> Block | None:
        """Says why the simulated time jumps when the first tile is set."""
        if not self._applies("kernel") or self._value("kernel") or self._part.schedule.kernel != "custom":
            return None
        return text(
            "These tiles are priced as your own kernel, not the vendor's library.", "muted", "own_kernel"
        )

    def _applies(self, name: str) -> bool:
        problem, kind = self._experiment.problem, self._scene.machine.kind
        if name in Schedule.model_fields:
            return Schedule.applies(name, self._part.problem.op, kind)
        if name in Experiment.model_fields:
            return name in _DATA
        if self._experiment.tensors and name in self._editor.fixed:
            return False
        if isinstance(problem, RowOp | Transfer | ExpertsLayer | ShardedLayer):
            return problem.uses(name)
        is_set = getattr(problem, name) != self._fields[name].default
        return (is_set or problem.applies(name, self._op, kind)) and has_meaning(name, dict(problem))

    def _flat_name(self, name: str) -> str:
        return self._part.flat_name(name) if name in Schedule.model_fields else name

    def _value(self, name: str) -> Any:
        return self._experiment.value_of(self._flat_name(name))

    def _take(self, names: Iterable[str]) -> list[Block]:
        """Each field has one control, in the first group that takes it."""
        taken = [name for name in names if name in self._left]
        self._left = [name for name in self._left if name not in taken]
        return [self._control(name) for name in taken]

    def _folded(self, title: str, names: Iterable[str]) -> Block | None:
        controls = self._take(names)
        keys = [control.key for control in controls if control.key not in (*SHAPE, "scale")]  # a model's
        count = sum(self._value(name) != self._fields[name].default for name in keys)
        return group(title, *controls, folded=True, note=f"{count} set" * (count > 0)) if controls else None

    def _control(self, name: str) -> Block:
        def change(given: Any) -> None:
            self._editor.change(**{self._flat_name(name): given})

        other_orders = get_args(MatmulOrder if self._part.problem.op == "attention" else AttentionOrder)
        return field_control(
            name, self._fields[name], self._value(name), change, automatic=self._automatic(name),
            spelled=self._editor.spelled.get(name, ""), without=other_orders * (name == "order"),
        )  # fmt: skip

    def _automatic(self, name: str) -> Any:
        """What a field that is left open comes to."""
        problem: Any = self._experiment.problem
        if name in Schedule.model_fields:
            return "auto" if (filled := getattr(self._part.schedule, name)) is None else filled
        if name == "scale":
            return float(f"{problem.softmax_scale:.4g}")
        if name in ("cache_dtype", "v_dim"):
            return problem.dtype if name == "cache_dtype" else problem.head_dim
        if name == "link_dtype":
            return getattr(problem, "working", None)
        return {"threads": available_threads(), "block_table": "shuffled", "group": "a row"}.get(name)

    def _model(self) -> list[Block | None]:
        editor = self._editor
        if self._experiment.tensors:
            back = button("random_data", "Use random data", lambda: editor.change(tensors=None))
            return [
                text(f"{editor.tensors_name} gives the shapes and the values.", key="tensors_note"),
                box("line", back),
            ]
        if not (models := editor.models()):
            return []
        name, part = editor.present_part()
        labels = ({} if name else {"": "custom shape"}) | {model: model for model in models}
        hint = "Sets the heads, widths and mask"
        controls: list[Block | None] = [choice("model", "Model", labels, name, editor.use_model, hint=hint)]
        if name and len(parts := editor.parts(name)) > 1:
            if self._op == "attention":
                kinds = {
                    kind.name: f"{kind.mask}, {len(kind.layers)} layers" for kind in editor.model(name).kinds
                }
            else:
                kinds = {key: f"{key}: {fields['n']} × {fields['k']}" for key, fields in parts.items()}
            label = "Layer kind" if self._op == "attention" else "Weight matrix"
            controls.append(
                choice("layer", label, kinds, part, lambda chosen: editor.use_model(name, chosen))
            )
        own = upload("config", "Load a config.json…", ".json", MAX_CONFIG_BYTES, editor.upload_config)
        return [*controls, box("indented", own, key="own_model")]

    def _machine(self) -> Block:
        editor, machine = self._editor, self._experiment.machine
        labels = {"cpu": "this CPU"} | {name: name for name in machine_names() if name != "cpu"}
        if editor.own_machine:
            labels[_OWN_MACHINE] = f"{editor.own_machine.name} (your file)"

        def choose(name: str) -> None:
            editor.change(machine=editor.own_machine if name == _OWN_MACHINE else name)

        hint = "The machine that is simulated. The kernel always runs, and is checked, on this CPU"
        return choice(
            "machine",
            "Machine",
            labels,
            _OWN_MACHINE if isinstance(machine, Machine) else machine,
            choose,
            hint=hint,
        )

    def _files(self) -> list[Block]:
        editor = self._editor
        tensors_hint = "q, k and v, or x and w. Their shapes set the problem"
        hub_hint = "Downloads its config.json from the Hugging Face Hub"
        return [
            upload(
                "tensors_file",
                "Tensors, .npz or .safetensors…",
                ".npz,.safetensors",
                MAX_TENSOR_BYTES,
                editor.upload_tensors,
                tensors_hint,
            ),
            upload(
                "machine_file", "A machine's TOML file…", ".toml", MAX_MACHINE_BYTES, editor.upload_machine
            ),
            entry("hub", "Hub model", "", self._fetch_model, placeholder="owner/name", hint=hub_hint),
            entry("link", "Open a link", "", editor.open_link, placeholder="paste it here"),
        ]
