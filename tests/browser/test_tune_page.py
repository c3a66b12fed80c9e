import pytest
from playwright.sync_api import expect

import tilescope as ts
from servers import running_server
from tilescope.tune.store import Store


@pytest.fixture
def tune(tab, tmp_path, monkeypatch):
    """A tab on a server of its own, whose store is empty."""
    monkeypatch.setenv("TILESCOPE_STORE", str(tmp_path / "samples.sqlite"))
    with running_server() as (_, address), tab.page.context.browser.new_context() as context:
        opened = type(tab)(context.new_page(), address)
        opened.load("tune?v=1&kv_len=700,90")
        yield opened
        assert not opened.troubles


def test_a_search_from_start_to_report(tune, tmp_path):
    tune.set(knob_tile_kv="many")
    expect(tune["message"]).to_contain_text("not a whole number")
    tune.set(knob_tile_kv="16..128", session="<b>mine</b>", budget=4)
    with Store() as store, store.turn(1):  # as another process on the same problem would, so it cannot finish
        tune.press("Tune")
        expect(tune["busy"]).to_contain_text("Waiting for another process")
        tune.press("Stop")
        expect(tune["result"]).to_have_attribute("data-state", "stopped")
    tune.press("Resume")
    expect(tune["result"]).to_have_attribute("data-state", "finished")
    assert tune.figure("winner").endswith("s") and "5 measured" in tune["count"].inner_text()
    expect(tune["heatmap"].locator(".hm")).to_have_count(1)
    expect(tune["agreement"].locator(".point").first).to_be_attached()
    expect(tune["sessions"]).to_contain_text("<b>mine</b> (finished)")

    table = tune["candidates"]
    for arrow, size in (("↑", "16"), ("↓", "128")):
        table.get_by_text("tile_kv").click()
        expect(table.locator("th").nth(2)).to_contain_text(arrow)
        expect(table.locator("tbody td").nth(2)).to_have_text(size)
    table.locator("tbody tr").first.click()
    expect(tune["knobs"]).to_contain_text("Picked")
    opened = ts.from_link(tune["workbench"].get_attribute("href"))
    assert (opened.schedule.tile_kv, opened.problem.kv_len) == (128, (700, 90))

    tune.press("Export", role="tab")
    (report := tmp_path / "report.html").write_text(tune.download("report.html"))
    tune.address = report.as_uri()  # any other request is a trouble
    tune.page.goto(tune.address)
    expect(tune.page.locator("h1")).to_have_text("Tilescope tuning: <b>mine</b>")
    expect(tune.page.locator(".hm").first).to_be_attached()
    expect(tune.page.get_by_text("The winner beside your config")).to_be_visible()
