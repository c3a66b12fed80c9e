"""The one error that bad input raises, and its suggestions."""

from collections.abc import Iterable
from difflib import get_close_matches

from tilescope.spec.other_names import OTHER_NAMES

_ALIKE, _A_SLIP_APART = 0.6, 0.85  # difflib's measure of likeness


class InputError(ValueError):
    """Something the user gave cannot be used. The message names it, and the fix."""


def check_type(name: str, given: object, wanted: type, maker: str) -> None:
    """For an argument that is easily given as the name or the file that `maker` takes."""
    if not isinstance(given, wanted):
        raise InputError(f"{name} is a {type(given).__name__}; build one with {maker}")


def suggest(word: object, known: Iterable[str]) -> str:
    """A closing phrase for a message about an unknown name: the likely one, or else all of them."""
    names = list(known)
    meant = misspelling_of(str(word), names, _ALIKE)
    return f"did you mean {meant!r}?" if meant else f"use one of {', '.join(names)}"


def misspelling_of(word: str, known: Iterable[str], likeness: float = _A_SLIP_APART) -> str | None:
    """The known name that `word` was meant as. The default suits files that also hold names of their own."""
    word, names = word.lower()[:200], list(known)
    if OTHER_NAMES.get(word) in names:
        return OTHER_NAMES[word]
    return next(iter(get_close_matches(word, names, n=1, cutoff=likeness)), None)
