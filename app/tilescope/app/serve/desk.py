"""What a visitor has set on the Serve page. A change that is refused leaves it as it was."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

from tilescope.app.blocks import Block, choice
from tilescope.app.controls import field_control
from tilescope.app.panel import Upload
from tilescope.serving.classes import load_classes, parse_classes
from tilescope.serving.request import GENERATED
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import Prices, Serving, Stretch, Target
from tilescope.serving.work import TraceSource
from tilescope.serving.workload import Workload
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.field_text import from_text, to_text
from tilescope.spec.machine_files import machine_names, parse_machine
from tilescope.spec.models import MODEL_PRESETS, load_model, parse_config
from tilescope.spec.value import Value

_Value = TypeVar("_Value", bound=Value)
OWN = "own"  # in a list of choices: the visitor's file
_LINK_VERSION = "1"
_LABELS = {
    "max_tokens": "Token budget",
    "max_seqs": "Batch limit",
    "max_context": "Longest request",
    "result_ttl": "Result cache",
    "draft_tokens": "Draft length",
    "host_us": "Host time a step",
    "load": "Load, times",
    "rate": "Arrivals",
    "prompt_tokens": "Median prompt",
    "output_tokens": "Median output",
    "prefix_tokens": "System prompt",
    "prefixes": "System prompts",
    "device_hour": "Device-hour",
    "api_input": "API input, 1M",
    "api_output": "API output, 1M",
    "ttft_ms": "First token within",
    "tpot_ms": "Each token within",
    "percentile": "For this share",
    "max_error": "Error at most",
    "sweep_requests": "Requests replayed",
    "requests_per_day": "Requests a day",
    "max_output": "Answer limit",
    "chat": "Chat template",
}
_STOPS: dict[str, list[float]] = {
    "page_size": [2**power for power in range(11)], "max_seqs": [2**power for power in range(11)],
    "max_tokens": [2**power for power in range(5, 16)], "load": [2.0**power for power in range(-4, 7)],
    "draft_tokens": list(range(9)), "acceptance": [tenth / 10 for tenth in range(11)],
    "temperature": [fifth / 5 for fifth in range(11)],
}  # fmt: skip
preset = cache(load_model)


class Settings:
    """Values whose fields are set by name, from controls and links; and each view's own choices."""

    def __init__(self, *values: Value) -> None:
        self._values = {type(value): value for value in values}
        self._starts = dict(self._values)
        self.options: dict[str, Any] = {}

    def __getitem__(self, kind: type[_Value]) -> _Value:
        value = self._values[kind]
        assert isinstance(value, kind)
        return value

    def change(self, **fields: Any) -> None:
        if fields.get("batching") == "static":
            fields.setdefault("draft_tokens", 0)
        changes: dict[type[Value], dict[str, Any]] = {}
        for name, given in fields.items():
            kind = self._owner(name)
            read = from_text(name, kind.model_fields[name], given) if isinstance(given, str) else given
            changes.setdefault(kind, {})[name] = read
        self._values |= {kind: self._values[kind].replace(**changed) for kind, changed in changes.items()}

    def changed(self) -> dict[str, str]:
        return {
            name: to_text(found)
            for kind, value in self._values.items()
            for name, found in value
            if found != getattr(self._starts[kind], name)
        }

    def controls(self, *names: str, **automatic: Any) -> Iterable[Block]:
        for name in names:
            kind = self._owner(name)
            value, on = getattr(self._values[kind], name), partial(self._set, name)
            block = field_control(name, kind.model_fields[name], value, on, automatic=automatic.get(name))
            block.fields["label"] = _LABELS.get(name, block.fields["label"])
            if isinstance(value, float):
                block.fields["value"] = f"{value:.10g}"
            if stops := _STOPS.get(name):
                block.fields.update(
                    stops=stops, position=min(range(len(stops)), key=lambda at: abs(stops[at] - value))
                )
            yield block

    def option(self, key: str, label: str, labels: Mapping[str, str], **look: Any) -> tuple[str, Block]:
        """By default the first."""
        value = self.options[key] if self.options.get(key) in labels else next(iter(labels))
        return value, choice(key, label, labels, value, partial(self.options.__setitem__, key), **look)

    def _set(self, name: str, given: Any) -> None:
        self.change(**{name: given})

    def _owner(self, name: str) -> type[Value]:
        owners = {field: kind for kind in self._values for field in kind.model_fields}
        if name not in owners:
            raise InputError(f"unknown key {name[:60]!r}: {suggest(name, owners)}")
        return owners[name]


class ReplayDesk(Settings):
    """No text from a visitor is ever used as a path."""

    def __init__(self) -> None:
        super().__init__(
            Serving(),
            Workload(prompt_tokens=256, prefix_tokens=768, prefixes=32),
            Stretch(),
            Prices(),
            Target(),
        )
        self.picked = {
            "workload": "chat",
            "model": "llama-3.1-8b",
            "machine": "h100",
            "classes": "",
            "draft_model": "",
        }
        self._first_picks = dict(self.picked)
        self._own: dict[str, tuple[str, Any]] = {}  # the name and content of each uploaded file
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def choices(self, what: str) -> dict[str, str]:
        models = {name: name for name in MODEL_PRESETS}
        known = {
            "workload": dict(zip(GENERATED, ("Generated chat", "Classes, in equal shares"), strict=True)),
            "model": models,
            "machine": {name: name for name in machine_names()},
            "classes": {"": "none", "router": "Office router"},
            "draft_model": {"": "none: a share of a step"} | models,
        }[what]
        return known | ({OWN: self._own[what][0]} if what in self._own else {})

    def pick(self, what: str, name: str) -> None:
        if name not in self.choices(what):
            raise InputError(f"unknown {what} {name[:60]!r}: {suggest(name, self.choices(what))}")
        self.picked[what] = name
        if self.picked["workload"] == "router" and not self.picked["classes"]:
            self.picked |= {"workload": "chat"} if what == "classes" else {"classes": "router"}

    @property
    def source(self) -> TraceSource:
        if self.picked["workload"] == OWN:
            name, path = self._own["workload"]
            return TraceSource(name=name, source=path, stretch=self[Stretch])
        return TraceSource(source=self.picked["workload"], workload=self[Workload])

    @property
    def scenario(self) -> Scenario:
        found = {
            what: self._own[what][1] if name == OWN else read(name)
            for what, read in (
                ("model", preset),
                ("machine", str),
                ("classes", _built_in),
                ("draft_model", preset),
            )
            if (name := self.picked[what])
        }
        scenario = Scenario(**found, serving=self[Serving], prices=self[Prices])
        return scenario if scenario.speculates else scenario.replace(draft_model=None)

    def link(self) -> str:
        """It leaves out the visitor's own files."""
        picks = {
            what: name for what, name in self.picked.items() if name not in (OWN, self._first_picks[what])
        }
        return urlencode({"v": _LINK_VERSION} | picks | self.changed())

    def open_link(self, link: str) -> None:
        fields = dict(parse_qsl(link))
        if fields.pop("v", None) != _LINK_VERSION:
            raise InputError(f"link: this release reads links with v={_LINK_VERSION}")
        for what in self.picked.keys() & fields.keys():
            self.pick(what, fields.pop(what))
        self.change(**fields)

    def upload(self, what: str, file: Upload) -> None:
        content: object
        if what == "workload":  # it may be large, so the worker reads it
            self.close()
            self._folder = tempfile.TemporaryDirectory(prefix="tilescope-")
            content = str(shutil.move(file.path, Path(self._folder.name) / "trace"))
        elif what == "machine":
            content = parse_machine(file.text(), Path(file.name).stem)
        else:
            content = (parse_config if what == "model" else parse_classes)(file.path.read_bytes(), file.name)
        self._own[what], self.picked[what] = (file.name, content), OWN

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


_built_in = cache(load_classes)
