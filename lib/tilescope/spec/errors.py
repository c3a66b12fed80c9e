"""The one error that bad input raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the user gave cannot be used. The message names it, and the fix."""


def suggest(word: object, known: Iterable[str]) -> str:
    """A closing phrase for a message about an unknown name: the likely one, or else all of them."""
    names = list(known)
    close = get_close_matches(str(word).lower(), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(names)}"
