"""docs/limits.md states the limits that the code has, and they lie above real use."""

import importlib
import re
from pathlib import Path

import pytest

import tilescope as ts
from tilescope import sim

ROOT = Path(__file__).parents[1]
UNITS = {"": 1, "MiB": 1 << 20, "GiB": 1 << 30}
ROWS = re.findall(r"\| ([\d,]+) ?(\w*) \| `(\w+)` \|$", (ROOT / "docs" / "limits.md").read_text(), re.M)
STATED = {name: int(number.replace(",", "")) * UNITS[unit] for number, unit, name in ROWS}
NOT_SIZES = {
    "MAX_SCALE",
    "MAX_ROWS_MOVED",
    "MAX_NAME",
    "MAX_SLICES",
}  # ranges of a field, and a drawing's cut


def constants():
    """Each MAX_ constant of the library, with the modules that define one of that name."""
    found = {}
    for path in (ROOT / "lib").glob("tilescope/**/*.py"):
        for name in re.findall(r"^(_?MAX_\w+) = ", path.read_text(), re.M):
            found.setdefault(name, []).append(".".join(path.relative_to(ROOT / "lib").with_suffix("").parts))
    return found


def test_the_page_gives_the_value_of_each_constant():
    modules = constants()
    values = {
        name: [getattr(importlib.import_module(each), name) for each in modules[name]] for name in STATED
    }
    assert values == {name: [value] for name, value in STATED.items()}


def test_the_page_has_every_public_limit():
    assert {name for name in constants() if not name.startswith("_")} - NOT_SIZES - STATED.keys() == set()


@pytest.mark.parametrize("model", ["llama-3.1-405b", "deepseek-v3"])
@pytest.mark.parametrize("fields", [{"batch": 256}, {"q_len": "1m"}], ids=["decode", "prefill"])
def test_a_million_tokens_are_within_them(model, fields):
    problem = ts.make_experiment(model=model, kv_len="1m", **fields).problem
    assert sim.estimate(problem, None, "h100").predicted_us[0] > 0
