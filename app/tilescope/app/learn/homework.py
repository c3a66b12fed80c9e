"""A hidden fault to find. Its code picks it through a secret of this computer, so a link tells nothing."""

import hmac
import re
import secrets
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from platformdirs import user_data_path

from tilescope.app.blocks import Block, box, button, card, choice
from tilescope.app.learn.lesson import Knob, Score
from tilescope.app.learn.marks import trial_picture
from tilescope.app.learn.sections import Answers, Section, heading, prose, verdict
from tilescope.check.faults.catalogue import faults
from tilescope.check.faults.fault import Fault
from tilescope.check.faults.trial import Trial, showcase
from tilescope.spec.errors import InputError
from tilescope.spec.saving import save_bytes

# Each passes the first setting of the knobs, and fails on settings of its own.
SUSPECTS = (
    "causal-top-left", "window-too-wide", "cap-after-mask", "unused-slots", "consecutive-reads", "zero-scale",
    "int8-saturation", "tail-stride", "finite-maximum", "masked-tile-nan", "empty-sequence", "merge-base-2",
)  # fmt: skip
_LENGTHS = (16, 16, 16, 16), (32, 64, 48, 16), (45, 70, 23, 16), (16, 0, 16, 16)
KNOBS = {
    "kv_len": Knob("Lengths", {", ".join(map(str, lengths)): lengths for lengths in _LENGTHS}),
    "scores": Knob("Scores", {"near 0": "normal", "very negative": "low", "from outliers": "outliers"}),
    "window": Knob("Window", {"none": None, "12": 12}),
    "softcap": Knob("Soft cap", {"none": None, "3": 3.0}),
    "split": Knob("Splits", {"none": 0, "of 32 keys": 32}),
    "shuffled": Knob("Pages", {"in order": False, "shuffled": True}),
    "unused": Knob("Unused slots hold", {"0": 0.0, "NaN": np.nan}),
    "zero_rows": Knob("A row of zeros", {"no": False, "yes": True}),
}  # fmt: skip
_TASK = """
    This kernel has one of the museum's faults, and it passes the test that is set up below. Change the input
    until it fails. Then undo every change that you can, read the map, and name the fault.
"""


def hidden_fault(code: str) -> Fault:
    digest = hmac.digest(_secret(), _plain_code(code).encode(), "sha256")
    return faults()[SUSPECTS[int.from_bytes(digest) % len(SUSPECTS)]]


def homework_trial(**values: Any) -> Trial:
    return showcase(q_len=16, tile_q=32, **values)


def _plain_code(code: str) -> str:
    """It starts with a letter or a digit, so no spreadsheet takes it for a formula."""
    if not re.fullmatch(r"[^\W_][\w .-]{0,39}", plain := code.strip().lower()):
        raise InputError(
            f"the homework's code is {code[:60]!r}, but must be up to 40 letters, digits, spaces, dots and "
            "hyphens, and start with a letter or a digit"
        )
    return plain


@cache
def _secret() -> bytes:
    path = user_data_path("tilescope", ensure_exists=True) / "homework.key"
    if not path.exists():
        save_bytes(path, secrets.token_bytes(32))
    return path.read_bytes()


@lru_cache(len(SUSPECTS))
def _bench(fault: Fault) -> Section:
    return Section("bench", partial(_picture, fault), KNOBS, "Choose a test")


def _picture(fault: Fault, /, **values: Any) -> Iterator[Block]:
    return trial_picture(homework_trial(**values), fault.walk)


def homework_score(code: str, guesses: Sequence[str]) -> Score | None:
    if not guesses:
        return None
    fault = hidden_fault(code)
    if guesses[-1] == fault.name:
        return Score(True, f"{fault.title}. Found with guess {len(guesses)}. {fault.fix}")
    return Score(False, f"Guess {len(guesses)} was wrong. Which one change makes the kernel pass again?")


class Homework:
    def __init__(self, guesses: dict[str, list[str]]) -> None:
        """`guesses` are the learner's, by code. It opens on the last homework that they guessed at."""
        self._guesses = guesses
        self.start(next(reversed(guesses), ""))

    def start(self, code: str = "") -> None:
        self.code = _plain_code(code or f"h{secrets.token_hex(3)}")
        self._answers, self._suspect = Answers(), ""

    @property
    def score(self) -> Score | None:
        return homework_score(self.code, self._guesses.get(self.code, ()))

    def blocks(self) -> list[Block]:
        names = {"": "Choose…"} | {name: faults()[name].title for name in SUSPECTS}
        controls = box(
            "line",
            choice("suspect", "", names, self._suspect, partial(setattr, self, "_suspect")),
            button("guess", "This is it", self._guess, style="primary"),
            button("another", "Hide another fault", self.start),
        )
        named = card("Name the fault", "", controls, self.score and verdict(self.score, "guessed"))
        return [
            box("reading", heading(f"Homework {self.code}: find the fault"), prose(_TASK)),
            self._answers.draw(_bench(hidden_fault(self.code))),
            box("reading", named),
        ]

    def _guess(self) -> None:
        if self._suspect and not (self.score and self.score.passed):
            self._guesses.setdefault(self.code, []).append(self._suspect)
