import re
import shlex
from pathlib import Path

import pytest

import tilescope as ts
from tilescope.app.cli import build_app
from tilescope.app.flags import experiment_from
from tilescope.run.result import simulate_experiment
from tilescope.spec.experiment_files import from_toml

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)
    assert found
    return found


@pytest.mark.parametrize("page", ["rows.md", "mla-layer.md", "experts.md", "devices.md"])
def test_commands_are_legal(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        given = build_app().parse_args(shlex.split(line)[1:])[1].arguments
        assert simulate_experiment(experiment_from(given.get("source"), given.get("flags"))).predicted_us > 0


def test_the_file_in_the_docs():
    experiment = from_toml(blocks("mla-layer.md", "toml")[0])
    assert (experiment.value_of("q_up.l0"), experiment.value_of("o.split_k")) == ((16, 64, 64), 128)
    assert ts.run_experiment(experiment).ok


def test_the_operator_table_names_what_exists():
    calls = set(re.findall(r"`([A-Za-z_]+)[(.]", (DOCS / "operators.md").read_text())) - {"np"}
    assert len(calls) > 5 and calls <= set(ts.__all__)
