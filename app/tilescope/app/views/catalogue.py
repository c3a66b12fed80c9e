"""Which views there are, and which of them an experiment has."""

from collections.abc import Callable

from tilescope.app.blocks import Block, columns
from tilescope.app.scene import Part, Scene
from tilescope.app.views.accuracy import accuracy
from tilescope.app.views.cache_modes import cache_modes_view
from tilescope.app.views.correctness import correctness, error_card
from tilescope.app.views.devices import devices
from tilescope.app.views.experts import experts
from tilescope.app.views.layer import layer
from tilescope.app.views.loops import loops_card
from tilescope.app.views.memory import memory
from tilescope.app.views.picker import part_picker
from tilescope.app.views.roofline import roofline
from tilescope.app.views.stepper import stepper_card
from tilescope.app.views.tiles import tiles_card
from tilescope.app.views.timeline import simulated_card, timeline
from tilescope.sim.links import on_links

View = Callable[[Scene], list[Block | None]]


def _tiles(scene: Scene) -> list[Block | None]:
    part, height = scene.part, 170 if scene.is_layer else 218
    maps = columns(tiles_card(part, height), error_card(part, "kernel", height), widths=[4, 3])
    return [part_picker(scene), maps, simulated_card(scene, 226, alone=True)]


def _of_part(draw: Callable[[Part], list[Block | None]]) -> View:
    return lambda scene: [part_picker(scene), *draw(scene.part)]


def _stepper(scene: Scene) -> list[Block | None]:
    part = scene.parts["attention"]
    return [stepper_card(part), tiles_card(part, 150)]


VIEWS: dict[str, tuple[str, View]] = {
    "experts": ("Experts", experts),
    "devices": ("Devices", devices),
    "layer": ("Layer", layer),
    "tiles": ("Tiles", _tiles),
    "correctness": ("Correctness", _of_part(correctness)),
    "memory": ("Memory", _of_part(memory)),
    "modes": ("Cache modes", cache_modes_view),
    "loops": ("Loop nest", _of_part(lambda part: [loops_card(part), tiles_card(part, 190)])),
    "stepper": ("Stepper", _stepper),
    "timeline": ("Timeline", timeline),
    "roofline": ("Roofline, sweep", roofline),
    "accuracy": ("Simulator error", accuracy),
}


def views_of(scene: Scene) -> dict[str, tuple[str, View]]:
    """The label and the drawing of each, by name. The first is the one to open on."""
    has = {
        "experts": scene.experiment.problem.op == "experts",
        "devices": any(on_links(part.problem) for part in scene.parts.values()),
        "layer": scene.is_layer,
        **dict.fromkeys(("modes", "stepper"), "attention" in scene.parts),
    }
    return {name: view for name, view in VIEWS.items() if has.get(name, True)}
