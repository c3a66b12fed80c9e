"""Has marimo remember what never changes. Working it out anew would be most of the cost of a new tab."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any


def _by_class(function: Callable[[type], Any]) -> Callable[[Any], Any]:
    remembered = cache(function)
    return lambda thing: remembered(thing if isinstance(thing, type) else type(thing))


# For each tab, marimo reads its settings seven times and searches the installed packages twice.
_REPEATED: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("marimo._config.schema_utils", "fields"): _by_class,
    ("marimo._config.manager", "env_var_name"): cache,
    ("marimo._entrypoints.registry", "get_entry_points"): cache,
}


@cache
def install_caches() -> None:
    for (path, name), remembering in _REPEATED.items():
        with suppress(ImportError, AttributeError):  # another release of marimo is at worst slower
            module = import_module(path)
            setattr(module, name, remembering(getattr(module, name)))
