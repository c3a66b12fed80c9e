import itertools
import json

import pytest

import tilescope as ts
from pages import walk
from tilescope.app.jupyter import show

_batches = map(str, itertools.count())


def find(shown, key):
    return next((block for block in walk(json.loads(shown.tree)["blocks"]) if block["key"] == key), None)


def use(shown, key, value=None):
    batch = next(_batches)
    shown._handle_custom_msg({"batch": batch, "events": [{"key": key, "value": value}]}, [])
    assert shown.answered == batch


@pytest.fixture(scope="module")
def experiment():
    return ts.make_experiment(kv_len=[300, 77], tile_kv=32, machine="h100")


def test_every_view_is_finished_when_it_is_shown(experiment):
    shown = show(experiment)
    assert "application/vnd.jupyter.widget-view+json" in shown._repr_mimebundle_()[0]
    assert find(shown, "result")["state"] == "correct" and find(shown, "timeline")
    for name in shown.views:
        use(shown, "view", name)
        assert find(shown, f"view_{name}") and "Running…" not in json.dumps(
            find(shown, f"view_{name}"), ensure_ascii=False
        )


def test_figures_are_plotlys_and_a_click_changes_the_experiment(experiment):
    shown = show(experiment, "roofline")
    assert not find(shown, "result") and set(shown.figures) == {"roofline", "sweep"}
    times = shown.figures["sweep"].data[0]
    assert dict(zip(times.x, times.y, strict=True))["32"] == pytest.approx(
        ts.sweep(experiment, "tile_kv", [32])[0].predicted_us, rel=1e-4
    )
    use(shown, "sweep", times.x.index("64"))
    assert shown.experiment == experiment.change(tile_kv=64)


def test_a_refusal_is_shown_until_the_next_event(experiment):
    shown = show(experiment, "memory")
    use(shown, "element_inner", "300")
    assert "from 0 to 299" in json.dumps(find(shown, "message"))
    use(shown, "element_inner", "299")
    assert not find(shown, "message") and find(shown, "element_inner")["value"] == "299"


def test_a_layers_operation_and_a_tuning(experiment, tmp_path):
    assert find(show(ts.make_experiment(op="mla"), "loops", part="q_up"), "part")["value"] == "q_up"
    tuning = ts.tune_experiment(experiment, store=tmp_path / "samples.sqlite")
    assert list(show(tuning).figures) == ["heatmap"] and find(show(tuning, "export"), "report.html")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"view": "timelines"}, "timeline"), ({"view": "experts"}, "no view"), ({"part": "o"}, "no part")],
)
def test_an_unknown_name_is_refused(experiment, options, cause):
    with pytest.raises(ValueError, match=cause):
        show(experiment, **options)
