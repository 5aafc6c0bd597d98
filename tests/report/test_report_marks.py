"""The mark on a gap that the orders are too few to tell, and leaving it out."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import blobs
from report_inputs import SOURCE, result, save

import rapf

NOTE = "the class orders are too few to tell"
MARK = {"": r"\*\d|\d\*", "md": r"\d \* \|", "html": r"<sup>\*", "tex": r"textsuperscript\{\{\*"}


@pytest.fixture
def undecided():
    """Save a gap of 2.7 at p = 0.057, with a further order and dataset, so that there is every kind of table."""
    for order, (a, b) in enumerate([(80, 78), (82, 80), (84, 80)]):
        save(result(a, order=order), result(b, order=order, method="ncm"))
    save(result(method="gda", keeps_rows=True, cache=replace(SOURCE, sha256="b" * 64, dataset="dtd")))
    save(*(result(10, order=order, method="finetune") for order in range(4)))


@pytest.mark.usefixtures("undecided")
@pytest.mark.parametrize("ending", MARK)
def test_a_report_says_that_the_orders_are_too_few_or_leaves_the_marks_out(cli, monkeypatch, ending):
    monkeypatch.setattr(
        "rapf.report.figures.draw", lambda groups, _: [[]] * len(groups)
    )  # slow, and they have no marks

    def report(*flags):
        done = cli("report", *flags, *["--out", f"r.{ending}"] * bool(ending))
        assert done.code == 0
        return " ".join((Path(f"r.{ending}").read_text("utf-8") if ending else done.out).split())

    marked = report()
    assert (marked.count(NOTE), len(re.findall(MARK[ending], marked))) == (3, 6)
    assert not re.search(r"\btie[ds]?\b", marked, re.IGNORECASE)
    unmarked = report("--no-marks")
    assert not re.search(f"{NOTE}|{MARK[ending]}", unmarked)
    assert "Keeps exemplars" in unmarked


@pytest.mark.usefixtures("undecided")
@pytest.mark.parametrize("marks", [True, False])
def test_saved_results_in_python(marks):
    results = rapf.load_results(marks=marks)
    shown = repr(results), results._repr_html_(), results.save_report("r.md").read_text("utf-8")
    assert [NOTE in text for text in shown] == [marks] * 3


@pytest.mark.parametrize(
    ("line", "flags", "marks"),
    [("", [], True), ("marks: false", [], False), ("", ["--no-marks"], False), ("marks: false", ["--marks"], True)],
)
def test_an_experiment_file_and_the_flags_that_override_it(cli, make_cache, line, flags, marks):
    rows = "{A: ncm, B: zero-shot}"
    datasets = f"{{D: {{cache: '{make_cache(**blobs(noise=2))}', scenarios: {{S: {{}}}}}}}}"
    Path("e.yaml").write_text(f"datasets: {datasets}\nrows: {rows}\nout: r.md\n{line}")
    done = cli("sweep", "e.yaml", *flags)
    assert [NOTE in " ".join(text.split()) for text in (done.out, Path("r.md").read_text("utf-8"))] == [marks] * 2


def test_marks_are_true_or_false(cli):
    Path("e.yaml").write_text("datasets: {D: {scenarios: {S: {}}}}\nrows: {A: ncm}\nmarks: some")
    assert "marks: Write true or false." in cli("sweep", "e.yaml").err
