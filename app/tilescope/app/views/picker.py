"""Chooses which operation of a layer the views and the tile controls are about."""

from functools import partial

from tilescope.app.blocks import Block, box, choice, text
from tilescope.app.scene import Scene


def part_choice(scene: Scene, label: str) -> Block:
    keep = partial(scene.desk.options.__setitem__, "part")
    return choice("part", label, {name: name for name in scene.parts}, scene.part.name, keep)


def part_picker(scene: Scene) -> Block | None:
    if not scene.is_layer:
        return None
    return box("line", part_choice(scene, "Operation"), text(scene.part.step.summary, "muted"), key="picker")
