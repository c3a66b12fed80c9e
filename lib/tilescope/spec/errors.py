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


def misspelling_of(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is a slip away from, for files that may also hold names of their own."""
    return next(iter(get_close_matches(word.lower(), list(known), n=1, cutoff=0.85)), None)
