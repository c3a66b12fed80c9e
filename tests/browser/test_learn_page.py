import io

import numpy as np
import pytest
from playwright.sync_api import expect

import tilescope as ts
from other_kernels import flash
from tilescope.app.cli import main
from tilescope.app.learn.course import lesson_files, load_lesson
from tilescope.app.learn.lesson import Goal


@pytest.fixture(scope="module")
def learn_tab(tab):
    opened = type(tab)(
        tab.page.context.browser.new_page(viewport={"width": 1440, "height": 900}), tab.address
    )
    opened.page.goto(f"{tab.address}learn/?page=window-too-wide")
    opened["page_window-too-wide"].wait_for()
    yield opened
    opened.page.close()


@pytest.fixture
def learn(learn_tab):
    yield learn_tab
    assert not learn_tab.troubles and not learn_tab["failure"].count()


def choose(tab, key, label):
    tab[key].get_by_role("tab", name=label, exact=True).click()
    tab.answered()


def go(tab, title):
    tab.page.locator("aside tr", has_text=title).first.click()
    tab.answered()


def work_through(tab, lesson):
    assert tab.page.locator("h1").inner_text() == lesson.title
    choose(tab, "predict.guess", lesson.prediction.right)
    tab["predict"].locator("summary").click()
    assert "✓ Right" in tab["predict"].inner_text()
    for number, exercise in enumerate(lesson.exercises, 1):
        if isinstance(exercise, Goal):
            assert "Not yet" in tab[f"exercise{number}.verdict"].inner_text()
            for name, knob in exercise.knobs.items():
                choose(tab, f"exercise{number}.{name}", knob.label_of(exercise.solution[name]))
            assert "Solved" in tab[f"exercise{number}.verdict"].inner_text()


def test_a_fault_is_switched_off(learn):
    assert "Wrong" in learn["mark"].inner_text()
    choose(learn, "mark.on", "off")
    assert "Right" in learn["mark"].inner_text()


@pytest.mark.parametrize("name", lesson_files())
def test_a_lesson(learn, name):
    lesson = load_lesson(lesson_files()[name])
    go(learn, f". {lesson.title}")
    work_through(learn, lesson)


def test_answers_outlast_a_reload(learn):
    go(learn, "Layouts")
    choose(learn, "test.layout", "NZ: strip by strip")
    learn.page.wait_for_url("**/?page=05_layouts")
    learn.page.reload()
    # marimo builds a page before it shows it, so the answer is awaited until it can be seen.
    chosen = learn["test.layout"].locator("[aria-selected=true]")
    expect(chosen).to_be_visible()
    assert chosen.inner_text() == "NZ: strip by strip"


def test_a_kernel_is_diagnosed_by_upload(learn):
    go(learn, "Diagnose my kernel")
    learn.set(heads=2, window=30)
    with learn.page.expect_download() as download:
        learn.press("Download the probes")
    probes, kernel = download.value.path(), flash("wide", block_n=128)
    np.savez(
        outputs := io.BytesIO(), **{name: kernel(**given) for name, given in ts.read_probes(probes).items()}
    )
    learn.upload("add", "probes.npz", probes.read_bytes())
    learn.upload("add", "outputs.npz", outputs.getvalue())
    assert "The window is one too wide" in learn["diagnosis"].inner_text()


def test_an_exported_lesson_works_offline(tab, tmp_path):
    main(["lessons", "export", "7", "-o", str(page := tmp_path / "lesson.html")])
    offline = type(tab)(tab.page.context.browser.new_page(offline=True), "file:")
    offline.page.goto(page.as_uri())
    work_through(offline, load_lesson(lesson_files()["07_pipelines"]))
    choose(offline, "test.buffers", "3")
    assert "With 3 buffers" in offline["test"].inner_text() and offline["test"].locator("canvas").count() == 2
    assert not offline.troubles
    offline.page.close()
