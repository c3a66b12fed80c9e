import pytest

from pages import Visit
from tilescope.app.tune.page import TunePage
from tilescope.spec.experiment_files import from_link


@pytest.fixture
def visit(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESCOPE_STORE", str(tmp_path / "samples.sqlite"))
    opened = []

    def start(link):
        opened.append(Visit(link, page=TunePage))
        return opened[-1]

    yield start
    for page in opened:
        page.bench.close()


def test_it_opens_on_a_simulated_ranking_that_follows_the_controls(visit, tmp_path):
    page = visit("")
    first = page.find("winner")
    assert first["label"] == "Ranked first, simulated" and page.find("heatmap") and page.find("candidates")
    page.use("kv_len", "9000")
    assert page.find("winner")["value"] != first["value"]
    assert not (tmp_path / "samples.sqlite").exists()


def test_a_result_is_shown_only_with_its_own_settings(visit):
    page = visit("v=1&op=matmul&m=64&n=256&k=256&machine=h100")
    ranked = page.find("winner")["value"]
    page.use("start")
    assert (page.find("winner")["value"], page.views()) == (ranked, ["search", "winner", "export"])
    page.use("candidates", 3)
    page.use("n", "512")
    assert page.views() == ["search"] and page.words("knobs").startswith("Ranked first")
    assert from_link(page.find("workbench")["address"]).problem.n == 512
    page.use("n", "256")
    assert page.find("result")["state"] == "finished"


def test_a_search_with_no_candidate_says_why_before_it_starts(visit):
    page = visit("v=1&op=matmul&m=600&n=600&k=600&machine=a100")
    for knob in ("tile_m", "tile_n", "tile_k"):
        page.use(f"knob_{knob}", "512")
    assert "no candidate" in page.words("status") and not page.find("candidates")


@pytest.mark.parametrize("op", ["row", "transfer", "mla", "experts", "devices"])
def test_the_workbench_hands_over_its_experiment(visit, op):
    bench = Visit("v=1&machine=ascend910b", wait=False)
    bench.use("op", op, wait=False)
    page = visit(bench.find("tune")["address"].partition("?")[2])
    bench.bench.close()
    assert page.experiment == bench.experiment and page.find("op")["value"] == op
    assert page.find("candidates"), page.words("status")
