"""An experiment file's whole table: quoted rows, and its names in later commands."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import blobs, shared
from report_inputs import HOSTILE

import rapf
from rapf.experiment import published
from rapf.report.picking import find_setting

FILE = """\
orders: 2
datasets:
  CIFAR-100:
    cache: a.h5
    scenarios:
      Even: {increment: 10}
      Half first: {base: 50, increment: 10}
      Few: {increment: 10, shots: 1}
rows:
  Means: ncm
  Zero-shot: zero-shot
  Theirs: {paper: proof}
  New:
    source: Doe (2031),\N{NO-BREAK SPACE}Table 2
    quote:
      CIFAR-100:
        Few: {avg: 99.9, last: 99.5\N{THIN SPACE}± 0.2}
"""
SOURCE = "Doe (2031),\N{NO-BREAK SPACE}Table 2"  # as it is pasted from a PDF
DASH = "\N{EN DASH}"


@pytest.fixture
def write(make_cache, monkeypatch):
    """Made-up features with CIFAR-100's classes, and few test rows, which pass for all of them here."""
    make_cache("features", blobs(classes=100, rows=2)).rename("a.h5")
    monkeypatch.setitem(published.TEST_ROWS, "cifar100", len(rapf.load_cache("a.h5").test.labels))
    monkeypatch.setattr("rapf.report.figures.draw", lambda groups, _: [[]] * len(groups))
    monkeypatch.setattr("rapf.experiment.dispatch.cores", lambda: 1)

    def write(old="", new="", name="paper.yaml", text=FILE):
        assert old in text
        Path(name).write_text(text.replace(old, new), encoding="utf-8")
        return name

    return write


def cells(table):
    return {row[0].text + row[0].marks: [cell.text for cell in row[1:]] for row in table.cells}


def test_quotes_fill_only_their_own_cells_and_are_never_ranked(write):
    table, cost = rapf.sweep(write()).main_tables()
    assert [heading[-1] for heading in table.headings[1:]] == [
        "Avg",
        "Last",
        "Avg",
        "Weighted Avg",
        "Last",
        "Avg",
        "Last",
    ]
    assert cells(table)["Theirs†‖"] == ["84.88", "76.29", DASH, "83.17", "76.50", DASH, DASH]
    assert cells(table)["New‖"] == [*[DASH] * 5, "99.90", "99.50 ± 0.20"]
    means = rapf.run("a.h5", method="ncm", base=50, increment=10, orders=2, save=False)
    assert cells(table)["Means"][2:4] == [means.avg.text(2), means.weighted_avg.text(2)]
    assert means.avg.text(2) != means.weighted_avg.text(2)
    assert not any(cell.bold or cell.marks for row in table.cells[2:] for cell in row[1:])
    assert all(any(row[column].bold for row in table.cells[:2]) for column in range(1, 8))
    assert any("Theirs is ViT-B-16:openai. The features run here are imported" in note for note in table.notes)
    assert list(cells(cost)) == ["Means", "Zero-shot"]
    assert [heading[-1] for heading in cost.headings[1:4]] == ["Weights", "State, MB", "Seconds"]


def test_every_format_marks_a_quote_and_gives_its_source_from_the_runs_folder_alone(write, cli):
    swept = json.loads(cli("sweep", write(), "--json").out)
    assert {row["name"] for row in swept["rows"]} == {"Means", "Zero-shot"}
    assert [(q["setting"], q["test_last_mean"], q["source"][-7:]) for q in swept["quoted"]] == [
        ("Theirs", 76.29, "Table 1"),
        ("Theirs", 76.5, "Table 1"),
        ("New", 99.5, "Table 2"),
    ]
    shutil.move("runs", "sent")
    for name in "paper.yaml", "a.h5":
        Path(name).unlink()
    for ending, marked in {
        "": "New ‖",
        "md": "| New ‖ |",
        "html": "New<sup>‖</sup>",
        "tex": r"New\textsuperscript",
    }.items():
        done = cli("report", "sent", *["--out", f"r.{ending}"] * bool(ending))
        text = Path(f"r.{ending}").read_text("utf-8") if ending else done.out
        assert all(words in text for words in (marked, "Source of New: Doe (2031), Table 2.", "ECCV 2024), Table 1"))
    cli("report", "sent", "--out", "r.csv")
    rows = list(csv.DictReader(Path("r.csv").read_text("utf-8").splitlines()))
    assert [row["quoted"] for row in rows] == [""] * 6 + ["True"] * 3
    new, means = rows[-1], next(row for row in rows if row["shots"])
    assert (new["source"], new["test_last_std"], new["runs"]) == ("Doe (2031), Table 2", "0.2", "")
    assert (new["dataset"], new["scenario"]) == (means["dataset"], means["scenario"])


def test_a_source_stays_text_and_latex_compiles(write):
    results = rapf.sweep(write(SOURCE, json.dumps(" ".join(HOSTILE), ensure_ascii=False)))
    assert "<script" not in results.save_report("a.html").read_text("utf-8")
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    tex = results.save_report("a.tex", only="main")
    assert "U+2016" not in tex.read_text("utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", tex], check=True, capture_output=True)


def test_part_of_a_dataset_is_not_given_the_papers_figures(write, cli, monkeypatch):
    monkeypatch.setitem(published.TEST_ROWS, "cifar100", 10_000)
    done = cli("sweep", write(), "--orders=1")
    assert "76.29" not in done.out
    assert all("and cifar100 has 10,000" in text for text in (done.out, done.err))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("proof", "prof", "no row 'prof'. Did you mean 'PROOF'?"),
        (f"source: {SOURCE}", "", "need a `source`"),
        ("        Few: {a", "        Feww: {a", "New: quote: There is no scenario 'Feww'"),
        ("99.9", "0.79", "looks like a fraction"),
        ("99.9", "'79,5'", "not an accuracy in percent"),
        ("99.9", "101", "not an accuracy in percent"),
        ("avg:", "average:", "no key 'average'"),
        ("paper: proof", "paper: proof, method: ncm", "exactly one of"),
        ("paper: proof", "paper: proof, preset: none", "`preset` does not go with `paper`"),
        ("paper: proof", "log: absent.log", "no log at absent.log"),
        ("  Means: ncm\n  Zero-shot: zero-shot\n", "", "nothing to run"),
        ("orders: 2", "only: ablation", "one of: main, cost"),
    ],
)
def test_a_fault_in_a_quoted_row_is_named_before_any_training(write, cli, old, new, message):
    done = cli("sweep", write(old, new))
    assert (done.code, message in done.err, Path("runs").exists()) == (1, True, False), done.err


def test_real_logs_are_rows(write, cli):
    for name in "pilot-l2p.log", "pycil-icarl.log":
        shutil.copy(shared(f"peer-logs/{name}"), name)
    rows = "L2P: {log: pilot-l2p.log}\n  iCaRL: {log: pycil-icarl.log}"
    assert "Add `pick`, with words of one: 'icarl CNN" in cli("sweep", write("Theirs: {paper: proof}", rows)).err
    path = write("Theirs: {paper: proof}", rows.replace("icarl.log", "icarl.log, pick: NME repeat 1"))
    swept = rapf.sweep(path, orders=1).main_tables()[0]
    assert cells(swept)["L2P¶"] == ["88.68", "83.56", *[DASH] * 4]
    assert cells(swept)["iCaRL†¶"][1] == "49.80"
    assert not any(cell.bold for row in swept.cells[2:] for cell in row)
    Path("pilot-l2p.log").unlink()
    later = rapf.load_results()
    assert later.main_tables()[0] == swept
    assert [row.label for group in later.groups for row in group.logged] == ["L2P", "iCaRL"]
    assert "'L2P' is quoted, so it has no runs" in cli("compare", "Means", "L2P").err


SMALL = (
    "datasets: {Mine: {cache: a.h5, scenarios: {Two: {increment: 50}}}}\norders: 2\nrows: {Means: ncm, Ours: zero-shot}"
)


def label(words, table=None):
    return find_setting(rapf.load_results().groups, words, table)[1].label


def test_names_reach_compare_and_follow_a_renamed_row_or_file(write, cli):
    rapf.sweep(write(text=SMALL))
    by_name = json.loads(cli("compare", "Means", "Ours", "--table", "mine two", "--json").out)
    assert (by_name["a"], by_name["b"], by_name["table"]) == ("Means", "Ours", "Mine, Two")
    assert json.loads(cli("compare", "ncm", "zero-shot", "--table", "features B0", "--json").out) == by_name

    write("Ours", "Frozen CLIP", text=SMALL)
    assert "paper.yaml has changed since its last sweep" in cli("report").err
    assert rapf.sweep("paper.yaml").trained == 0
    assert "Choose from: 'Means', 'Frozen CLIP'" in cli("compare", "Means", "Ours").err
    Path("paper.yaml").rename("final.yaml")
    rapf.sweep("final.yaml")
    assert [layout.name for layout in rapf.load_results().layouts] == ["final.yaml"]


def test_two_files_that_share_runs_each_keep_their_names_and_table(write, cli):
    rapf.sweep(write(text=SMALL))
    rapf.sweep(write("Means: ncm, Ours: zero-shot", "Baseline: ncm, Ours: gda", "talk.yaml", SMALL))
    assert label("Means") == label("Baseline") == "Baseline"
    assert (label("zero-shot"), label("Ours (talk.yaml)")) == ("Ours (paper.yaml)", "Ours (talk.yaml)")
    assert "'Ours' matches 2 settings" in cli("compare", "Means", "Ours").err
    tables = rapf.load_results().showing("main").main_tables()
    assert [list(cells(table)) for table in tables] == [["Baseline", "Ours"], ["Means", "Ours"]]
    assert [row.label for row in rapf.load_results("paper.yaml").groups[0].rows] == ["Means", "Ours"]
    assert "has no results of" in cli("report", write(name="new.yaml")).err


def test_a_name_means_the_run_on_all_rows_and_the_ablations_name_is_its_own(write):
    text = (
        SMALL.replace("Ours: zero-shot", "gda: {method: gda, set: {a: [1, 10]}}")
        + "\nablation: {rows: {Means: zero-shot}}"
    )
    rapf.sweep(write(text=text), orders=1, validation=0.5)
    group, row = find_setting(rapf.load_results().groups, "gda")
    assert (group.validation, row.label) == (None, "gda")
    assert (label("ncm"), label("Means"), label("zero-shot")) == ("Means", "Means", "Means (ablation)")
    assert label("gda a=10", "validation") == "gda a=10.0"


def test_the_table_keeps_its_own_runs_and_says_when_some_are_gone(write, cli):
    swept = rapf.sweep(write(text=SMALL))
    rapf.sweep("a.h5", method="ncm", increment=50, orders=3, validation=0)
    assert rapf.load_results().main_tables()[0] == swept.main_tables()[0]
    swept.summaries[1].files[0].unlink()
    table = rapf.load_results().main_tables()[0]
    assert cells(table)["Ours"] == [DASH, DASH]
    assert "Runs are missing of Ours under Mine, Two" in table.notes[-1]

    (record,) = Path("runs/tables").iterdir()
    record.write_text(record.read_text().replace("Means", "Moans"))
    done = cli("report")
    assert (done.code, "Moans" in done.out, "does not match its checksum" in done.err) == (0, False, True)


def test_the_main_table_alone(write, cli):
    path = write(text=SMALL + "\nablation: {rows: {A: ncm}}\nonly: main\nout: [a.tex, a.csv, a.html]")
    assert cli("sweep", path).out.count("Bold is") == 1
    assert Path("a.tex").read_text("utf-8").count(r"\caption") == Path("a.html").read_text("utf-8").count("<table") == 1
    rows = csv.DictReader(Path("a.csv").read_text("utf-8").splitlines())
    assert [(row["column"], row["setting"]) for row in rows] == [("Mine, Two", "Means"), ("Mine, Two", "Ours")]
    assert cli("report", "--only", "ablation").out.startswith("Ablation")
    shutil.rmtree("runs/tables")
    assert cli("report", "--only", "main").out.count("Bold is") == 1
