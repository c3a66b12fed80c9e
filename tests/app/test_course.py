import csv
import itertools
import json
import re
import runpy

import pytest

from pages import walk
from tilescope.app.cli import main
from tilescope.app.learn import homework
from tilescope.app.learn.course import lesson_files, load_lesson, title_of
from tilescope.app.learn.exhibit import exhibit_sections, exhibits
from tilescope.app.learn.lesson import Goal
from tilescope.app.learn.offline import offline_page
from tilescope.app.learn.school import School
from tilescope.app.learn.sources import c_function
from tilescope.app.panel import Panel
from tilescope.check.diff import judge
from tilescope.check.expect import expect_attention
from tilescope.check.faults.catalogue import faults
from tilescope.run.result import simulate_experiment
from tilescope.spec.errors import InputError
from tilescope.spec.experiment_files import from_link, to_link

each_lesson = pytest.mark.parametrize("path", lesson_files().values(), ids=lesson_files())


@pytest.fixture(autouse=True)
def own_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(homework, "user_data_path", lambda *_, **__: tmp_path)
    homework._secret.cache_clear()


def use(school, key, value=None):
    for panel in (school.view, school.controls):
        panel.trigger(key, value)
    school.draw()


def shown(school):
    return " ".join(block.get("text", "") for block in walk(json.loads(school.view.tree)["blocks"]))


@each_lesson
def test_each_start_fails_and_each_solution_passes(path):
    lesson = load_lesson(path)
    assert 2 <= len(lesson.knobs) <= 3 and lesson.exercises and lesson.quotes
    assert title_of(path.stem) == lesson.title
    assert (
        not lesson.experiment or simulate_experiment(from_link(to_link(lesson.experiment))).predicted_us > 0
    )
    assert lesson.prediction.right in lesson.prediction.options
    for exercise in lesson.exercises:
        if isinstance(exercise, Goal):
            start = {name: knob.by_label[knob.first_label] for name, knob in exercise.knobs.items()}
            before, after = exercise.score(**start), exercise.score(**exercise.solution)
        else:
            before, after = exercise.score(exercise.attempt), exercise.score(exercise.solution)
        assert after.passed and not before.passed and exercise.hints


@each_lesson
def test_it_runs_as_a_notebook_and_draws_every_setting(path):
    outputs, _ = runpy.run_path(str(path))["app"].run()
    assert any("marimo-anywidget" in getattr(output, "text", "") for output in outputs)
    assert load_lesson(path).title in offline_page(load_lesson(path))


def test_the_explanations_fit_what_the_runs_give():
    """A change to the simulator or the kernels could make a prediction's explanation untrue."""
    expected = (
        "They fall by a quarter", "× exp(−3)", "about doubles", "About 8", "4", "As with no outlier",
        "Next to nothing", "A little over", "About a tenth", "It falls", "Under twice", "Longer than",
    )  # fmt: skip
    for path, answer in zip(lesson_files().values(), expected, strict=True):
        assert load_lesson(path).prediction.right.startswith(answer)
    attend = runpy.run_path(str(lesson_files()["04_pages"]))["attend"]
    assert all((attend(size) == attend(256)).all() for size in (8, 16, 32, 64))


@pytest.mark.parametrize("exhibit", exhibits().values(), ids=exhibits())
def test_an_exhibit_differs_with_its_fault_on(exhibit):
    story, mark, details = exhibit_sections(exhibit)
    assert (
        Panel(list(filter(None, exhibit.mark(True)))).tree
        != Panel(list(filter(None, exhibit.mark(False)))).tree
    )
    assert exhibit.smallest(True) != exhibit.smallest(False)
    drawn = Panel([story.draw(()), mark.draw(mark.first), details.draw(())]).tree
    assert "def " in drawn and all(report in drawn for report in exhibit.reports)


def test_quotes_come_from_the_source():
    quoted = c_function("softmax.h", "update_softmax")
    assert quoted.startswith("/*") and quoted.endswith("}") and quoted.count("{") == quoted.count("}")
    with pytest.raises(InputError, match="no function"):
        c_function("softmax.h", "v_exp")  # which it only calls


def test_visitors_keep_their_own_answers_and_download_them():
    first, second = School("page=01_why_tile"), School()
    for school in (first, second):
        school.draw()
    use(first, "predict.guess", "They stay")
    use(first, "exercise1.shape", "64 × 64")
    second.draw()
    assert "✓ Solved" in shown(first) and "✓ Solved" not in shown(second)
    rows = list(csv.reader(first._download().content.splitlines()))[1:]
    assert [(row[1], row[3]) for row in rows] == [("predict", "False"), ("exercise1", "True")]
    assert "no page" in School("page=nothing").message


def test_homework_hides_its_fault_until_it_is_named(capsys):
    school = School("page=homework&code=week3")
    school.draw()
    fault = homework.hidden_fault("week3")
    other = next(name for name in homework.SUSPECTS if name != fault.name)
    assert fault.name not in school.toolbar.tree and fault.title not in shown(school)
    for guess, words in ((other, "Guess 1 was wrong"), (fault.name, "Found with guess 2")):
        use(school, "suspect", guess)
        use(school, "guess")
        assert words in shown(school)
    main(["lessons", "answer", "week3"])
    assert capsys.readouterr().out.strip() == fault.title
    assert {homework.hidden_fault(str(code)).name for code in range(300)} == set(homework.SUSPECTS)


def test_a_homeworks_code_is_kept_or_refused(capsys):
    assert School("page=homework&code=Week-3").homework.code == "week-3"
    assert "must be up to 40 letters" in School("page=homework&code=%3D1%2B1").message
    assert main(["lessons", "answer", "=1+1"]) == 2 and "must be up to 40" in capsys.readouterr().err


@pytest.mark.parametrize("name", homework.SUSPECTS)
def test_a_suspect_passes_at_first_and_two_changes_expose_it(name):
    def passes(values):
        walk = homework.homework_trial(**values).walk(faults()[name].walk)
        out, lse = walk.attend_all()
        return judge(out, expect_attention(walk.call), lse).ok

    start = {key: knob.by_label[knob.first_label] for key, knob in homework.KNOBS.items()}
    changes = [
        {key: value} for key, knob in homework.KNOBS.items() for value in list(knob.by_label.values())[1:]
    ]
    assert passes(start)
    assert not all(passes(start | one | two) for one, two in itertools.combinations(changes, 2))


def test_a_teacher_edits_a_copy_and_exports_it(tmp_path, capsys):
    copy, page = tmp_path / "class" / "05_layouts.py", tmp_path / "page.html"
    assert main(["lessons", "edit", str(copy.parent), "--no-open"]) == 0
    copy.write_text(copy.read_text().replace("Layouts, ND and NZ", "Mine </script>"))
    assert main(["lessons", "edit", str(copy.parent), "--no-open"]) == 0
    assert main(["lessons", "export", str(copy), "-o", str(page)]) == 0
    assert "Mine &lt;/script&gt;" in page.read_text() and page.read_text().count("</script>") == 2
    copy.write_text(copy.read_text().replace("places, wanted = addresses", "places, wanted = adresses"))
    load_lesson.cache_clear()
    assert main(["lessons", "export", str(copy), "-o", str(page)]) == 2
    assert re.search(r"05_layouts.py, line \d+: NameError: name 'adresses'", capsys.readouterr().err)
    assert main(["lessons", "export", "99"]) == 2 and "no lesson '99'" in capsys.readouterr().err
