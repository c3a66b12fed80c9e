"""What the Tune page searches, and its controls. No text from a visitor is used as a path or as code."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tilescope.app.blocks import Block, choice, entry, group, text, upload
from tilescope.app.controls import label_of
from tilescope.app.panel import Upload
from tilescope.app.scene import Scene
from tilescope.app.workbench.editor import Editor
from tilescope.app.workbench.sidebar import SHAPE, Sidebar
from tilescope.spec.experiment import Experiment
from tilescope.spec.field_text import from_text, to_text
from tilescope.spec.layers import Layer
from tilescope.spec.schedule import Schedule
from tilescope.tune.cases import STORAGE_KNOBS, list_cases, profile_for
from tilescope.tune.profile import MAX_PROFILE_BYTES, Profile, load_profile, parse_profile, profile_names
from tilescope.tune.search import Search
from tilescope.tune.session import checked_name

_CACHE_HINTS = {"page_size": "16,64,256", "dtype": "f16,int8,int4"}


@cache
def _built_in_profiles() -> list[Profile]:
    return list(map(load_profile, profile_names()))


class Settings:
    def __init__(self) -> None:
        self.search, self.session = Search(), ""
        self.own_profile: Profile | None = None

    def profiles(self, op: str, kind: str) -> dict[str, Profile]:
        everyone = [*_built_in_profiles(), *filter(None, [self.own_profile])]
        return {each.name: each for each in everyone if kind in each.kinds and each.has(op)}

    def fitted(self, experiment: Experiment, op: str, kind: str) -> Search:
        """Less whatever has no control just now, such as a knob of another machine's profile."""
        search = self.search
        if search.profile not in self.profiles(op, kind).values():
            search = search.replace(profile=None)
        known = [
            *profile_for(experiment, search, kind).operation(op).knobs,
            *STORAGE_KNOBS * (op == "attention"),
        ]
        return search.replace(
            knobs={name: values for name, values in search.knobs.items() if name in known},
            batches=search.batches * (op in ("attention", "matmul")),
            lengths=search.lengths * (op == "attention"),
        )

    def upload_profile(self, file: Upload) -> None:
        self.own_profile = parse_profile(file.path.read_bytes(), file.name)
        self.search = self.search.replace(profile=self.own_profile)


class TuneSidebar(Sidebar):
    """The Workbench's controls for the problem, and the tuner's own."""

    def __init__(self, editor: Editor, scene: Scene, settings: Settings, more: list[Block | None]) -> None:
        super().__init__(editor, scene, lambda name: None)
        self._settings, self._more, self._kind = settings, more, scene.machine.kind
        self._tuned_op = tuned_op(self._experiment)
        self._search = settings.fitted(self._experiment, self._tuned_op, self._kind)
        self._profile = profile_for(self._experiment, self._search, self._kind)

    def blocks(self) -> list[Block | None]:
        return [
            group("Problem", *self._problem(), *self._take(("page_size", "dtype", "group"))),
            group("Target", self._machine(), *self._profiles()),
            group("Knobs to search", *self._knobs()),
            self._folded("Your current config", Schedule.model_fields),
            self._table(),
            self._folded("Heads and widths", SHAPE),
            self._folded("More of the problem", type(self._experiment.problem).model_fields),
            group("Session", *self._session(), *self._more, folded=True),
        ]

    def _change(self, **fields: Any) -> None:
        search = self._search.replace(**fields)
        list_cases(self._experiment, search, profile_for(self._experiment, search, self._kind), False)
        self._settings.search = search

    def _profiles(self) -> list[Block]:
        profiles = self._settings.profiles(self._tuned_op, self._kind)
        labels = {name: "every knob" if name == self._kind else name for name in profiles}

        def choose(name: str) -> None:
            self._settings.search = self._search.replace(profile=profiles[name])

        return [
            choice(
                "profile",
                "Kernel profile",
                labels,
                self._profile.name,
                choose,
                hint=self._profile.description,
            ),
            upload(
                "profile_file", "Load a profile…", ".toml", MAX_PROFILE_BYTES, self._settings.upload_profile
            ),
        ]

    def _knobs(self) -> list[Block]:
        target = self._profile.operation(self._tuned_op)
        blocks = [text("Pin a knob, list its values, or give a range such as 32..128.", "muted")]
        for name, knob in target.knobs.items():
            offered = to_text(knob.values) if knob.values else "all tiles"
            hint = f"{Schedule.model_fields[name].description}. By default: {offered}"
            blocks.append(self._knob(name, knob.name or label_of(name), offered, hint))
        for name, example in _CACHE_HINTS.items() if self._tuned_op == "attention" else ():
            hint = "Joins the search, which gives a front of time against memory and error"
            blocks.append(self._knob(name, f"{label_of(name)}s", f"yours; or {example}", hint))
        return blocks

    def _knob(self, name: str, label: str, offered: str, hint: str) -> Block:
        def keep_to(given: str) -> None:
            knobs = self._search.knobs | {name: given.strip()}
            self._change(knobs={each: values for each, values in knobs.items() if values})

        value = self._search.knobs.get(name, "")
        return entry(f"knob_{name}", label, value, keep_to, placeholder=offered, hint=hint, wide=True)

    def _table(self) -> Block | None:
        if self._tuned_op not in ("attention", "matmul"):
            return None
        controls = [self._field("batches", "Batch sizes", "such as 1..64")]
        controls += [self._field("lengths", "Contexts", "such as 512..8k")] * (self._tuned_op == "attention")
        controls.append(self._field("configs", "Most configs", "auto"))
        note = "on" * bool(self._search.batches or self._search.lengths)
        return group("Dispatch table", *controls, folded=True, note=note)

    def _session(self) -> list[Block]:
        def rename(given: str) -> None:
            self._settings.session = checked_name(given.strip())

        hint = "The search is kept under this name, for this page and for tilescope tune --session"
        name = entry("session", "Name", self._settings.session, rename, placeholder="auto", hint=hint)
        return [name, self._field("budget", "Budget", "auto")]

    def _field(self, name: str, label: str, placeholder: str) -> Block:
        declared, value = Search.model_fields[name], getattr(self._search, name)
        read: Callable[[str], Any] = str if isinstance(value, tuple) else partial(from_text, name, declared)
        return entry(
            name, label, to_text(value or ()), lambda given: self._change(**{name: read(given)}),
            placeholder=placeholder, hint=declared.description,
        )  # fmt: skip


def tuned_op(experiment: Experiment) -> str:
    """Whose knobs have controls: in a layer, its main operation's."""
    problem = experiment.problem
    return problem.OPERATIONS[problem.MAIN[0]] if isinstance(problem, Layer) else problem.op
