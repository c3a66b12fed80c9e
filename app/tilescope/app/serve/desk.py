"""What a visitor has chosen to replay: settings, presets and uploaded files; and the link to it."""

import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from tilescope.app.panel import Upload
from tilescope.app.serve.settings import Settings
from tilescope.serving.classes import load_classes, parse_classes
from tilescope.serving.replay_work import TraceSource
from tilescope.serving.request import GENERATED
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import Prices, Serving, Stretch, Target
from tilescope.serving.workload import Workload
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.machine_files import machine_names, parse_machine
from tilescope.spec.models import MODEL_PRESETS, load_model, parse_config

OWN = "own"  # in a list of choices: the visitor's file
_LINK_VERSION = "1"
_preset, _built_in = cache(load_model), cache(load_classes)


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
                ("model", _preset),
                ("machine", str),
                ("classes", _built_in),
                ("draft_model", _preset),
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
