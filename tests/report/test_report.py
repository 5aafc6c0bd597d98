"""What a report counts, and what it refuses."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest
from helpers import blobs
from report_inputs import SOURCE, hinge_twins, plots, result, save, settings_tables

import rapf
from rapf.experiment.result import Validation
from rapf.report.compare import class_tables, compared_rows


@pytest.fixture
def rows(cli):
    def read(*words):
        assert cli("report", *words, "--out", "r.csv").code == 0
        with Path("r.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return read


def group(*compare):
    (only,) = rapf.load_results().comparing(compare).groups
    return only


def captions(kind):
    return [plot.caption for plot in plots() if plot.kind == kind]


def texts(table):
    return [[cell.text for cell in row] for row in table.cells]


def test_a_settings_orders_and_seeds_are_averaged(rows, cli):
    save(result(40), result(50, order=1), result(60, seed=1), result(70, order=1, seed=1))
    (row,) = rows()
    assert (row["runs"], row["orders"], row["seeds"]) == ("4", "2", "2")
    assert [float(row[f"test_{name}_mean"]) for name in ("avg", "last", "forgetting")] == [72.5, 55, 35]
    assert float(row["test_last_std"]) == pytest.approx((500 / 3) ** 0.5)
    assert row["validation_last_mean"] == row["validation_rank"] == ""
    assert "55.00 ± 12.91" in cli("report").out


@pytest.mark.parametrize(
    "change",
    [
        {"cache": replace(SOURCE, sha256="b" * 64)},
        {"base": 1},
        {"increment": 1},
        {"label_noise": 0.2},
        {"validation": None},
        {"validation": Validation(0.2, [100, 100], [[80], [50, 50]])},
        {"method_version": 2},
        {"params": {"alpha": "auto"}},
    ],
)
def test_what_differs_is_never_averaged(rows, change):
    save(result(40, held_out=50), result(60, held_out=50, order=1, **change))
    found = rows()
    assert sorted((row["runs"], row["test_last_mean"]) for row in found) == [("1", "40.0"), ("1", "60.0")]
    assert len({tuple(row.values())[:7] for row in found}) == 2


def test_a_moved_cache_is_the_same_cache(rows):
    save(result(40), result(60, order=1, cache=replace(SOURCE, path="elsewhere.h5")))
    assert [row["runs"] for row in rows()] == ["2"]


def test_a_run_counts_once_and_the_later_file_stands(rows, cli):
    new, old = save(result(60), result(40))
    os.utime(old, (1, 1))
    assert [(row["runs"], row["test_last_mean"]) for row in rows("runs", new.absolute())] == [("1", "60.0")]
    assert "Left out: 1 older result " in cli("report", "runs", new.absolute()).out


def test_labels_hold_the_parameters_that_differ():
    save(*(result(params={"alpha": alpha}) for alpha in ("auto", 10, 0.5, 2)), result(method="ncm"))
    table = settings_tables()[0]
    assert [row[0] for row in texts(table)] == ["ncm", *(f"rapf alpha={alpha}" for alpha in (0.5, 2, 10, "auto"))]
    assert "Every row of rapf has epochs=15 pairs=text." in table.notes


def test_validation_ranks_and_test_accuracy_does_not(rows, cli):
    save(
        *(result(test, held_out=held, params={"alpha": a}) for a, held, test in [(1, 40, 99), (2, 70, 10), (3, 60, 50)])
    )
    assert [(row["param_alpha"], row["validation_rank"]) for row in rows()] == [("2", "1"), ("3", "2"), ("1", "3")]
    assert "Winner by validation Last: rapf alpha=2." in cli("report").out
    assert [setting.label for setting in compared_rows(group())] == ["rapf alpha=3", "rapf alpha=2"]
    assert "one parameter of rapf alpha=2," in captions("sensitivity")[0]


def test_choose_names_the_validation_metric(cli):
    early = Validation(0.1, [100, 100], [[100], [45, 45]])
    save(result(held_out=50, params={"alpha": 1}), result(validation=early, params={"alpha": 2}))
    assert "No clear winner by validation Last: rapf alpha=1 leads" in cli("report").out
    assert "Winner by validation Avg: rapf alpha=2." in cli("report", "--choose", "avg").out


@pytest.mark.parametrize("accuracies", [(10, 50, 90), (90, 50, 10)])
def test_nothing_is_chosen_without_validation(cli, accuracies):
    save(*(result(last, params={"alpha": alpha}) for alpha, last in enumerate(accuracies)))
    assert "no winner is named" in cli("report").out
    assert [setting.label for setting in compared_rows(group())] == ["rapf alpha=0", "rapf alpha=1"]
    assert "one parameter of rapf alpha=0," in captions("sensitivity")[0]


def test_other_orders_and_the_reference_neither_win_nor_are_bold():
    for order in 0, 1:
        save(result(60, held_out=60, order=order), result(99, held_out=99, order=order, method="joint"))
        save(result(50, first=55, held_out=50, order=order, method="proof", keeps_rows=True))
        save(result(98, held_out=98, order=order, method="gda"))
    save(result(98, held_out=98, method="gda", seed=1), result(97, held_out=97, method="ncm"))  # both favour order 0
    table = settings_tables()[0]
    assert table.notes[0].startswith("Winner by validation Last of the 2 rows over 2 orders: rapf. ")
    assert [row[0].text + row[0].marks for row in table.cells] == ["rapf", "proof†", "joint§", "gda‡", "ncm‡"]
    assert [row[1] for row in texts(table)][2:] == ["2 \xd7 1", "3 of 2 \xd7 2", "1 \xd7 1"]
    bold = [[name for (_, name), cell in zip(table.headings, row, strict=True) if cell.bold] for row in table.cells]
    assert bold == [["Avg", "Last", "Avg", "Last"], ["Forgetting"], [], [], []]


def test_damaged_files_are_named_and_hidden_ones_ignored(cli):
    _, cut, changed = save(result(40), result(60, order=1), result(60, order=2))
    cut.write_bytes(cut.read_bytes()[:100])
    changed.write_text(changed.read_text().replace("1.5", "2.5"))
    for name in ".pruned.json", "notes.txt":
        Path("runs", name).write_text("{")
    done = cli("report")
    assert (done.code, done.err.count("Warning: ")) == (0, 2)
    assert all(path.name in done.err and path.name in done.out for path in (cut, changed))
    assert "1 run of 1 setting" in done.out


def test_a_report_of_many_files_is_the_one_that_python_makes(cli):
    damaged, *_ = save(*(result(n % 100, params={"alpha": n % 2}, seed=n // 2) for n in range(320)), *hinge_twins())
    damaged.write_text("{")
    assert cli("report", "--out", "r.md").err.count(damaged.name) == 1
    assert Path("r.md").read_bytes() == rapf.load_results().save_report("whole.md").read_bytes()
    assert "321 runs of 4 settings" in Path("r.md").read_text("utf-8")


def test_a_result_laid_out_anew_or_with_any_path_is_read(rows):
    pretty, _ = save(result(40), result(60, order=1, cache=replace(SOURCE, path="caf\udce9.h5")))
    pretty.write_text(json.dumps(json.loads(pretty.read_text()), indent=2))
    assert [(row["runs"], row["test_last_mean"]) for row in rows()] == [("2", "50.0")]


def test_the_runs_folder_can_be_moved(rows, monkeypatch):
    save(result(40), folder="a"), save(result(60, order=1), folder="b")
    monkeypatch.setenv("RAPF_RUNS_DIR", "a")
    lasts = [rows(*words)[0]["test_last_mean"] for words in ([], ["--runs-dir", "b"], ["a", "b"])]
    assert lasts == ["40.0", "60.0", "50.0"]


def test_real_runs_agree_with_their_sweep(cli, rows, make_cache):
    make_cache(arrays=blobs(noise=3))
    words = ["--method", "rapf,ncm", "--set", "rapf.epochs=1,3", "--orders", 2, "--seed", "0,1", "--json"]
    swept = json.loads(cli("sweep", *words).out)
    found, best = rows(), swept["rows"][swept["best"][0]["row"]]
    assert (found[0]["method"], found[0]["param_epochs"]) == (best["method"], str(best["params"].get("epochs", "")))
    assert sorted(float(row["test_last_std"]) for row in found) == sorted(row["last"]["std"] for row in swept["rows"])


def test_the_commands_on_the_page_make_what_it_lacks(cli, make_cache):
    def commands():
        assert cli("report", "--out", "r.html").code == 0
        return [
            shlex.split(unescape(text)) for text in re.findall("<pre>(.*)</pre>", Path("r.html").read_text("utf-8"))
        ]

    cli("run", "--cache", make_cache("my 'blobs'"), "--method", "ncm", "--increment", 3, "--label-noise", 0.1)
    lacking = commands()
    assert len(lacking) == 4
    for command in dict.fromkeys(map(tuple, lacking)):
        assert cli(*command[1:], "--set", "epochs=1").code == 0
    assert commands() == []


def test_errors_with_and_without_the_hinge():
    save(*hinge_twins())
    tables = class_tables(group())
    assert texts(tables["neighbours"]) == [["dog", "ant", "0.410"]]
    assert texts(tables["hinge"])[0] == ["dog", "ant", "27", "40", "20", "6", "3", "4"]
    assert texts(tables["hinge"])[1:] == [["All 1 with a neighbour", "", "27", "40", "20", "6", "3", "4"]]
    assert texts(tables["changes"]) == [
        ["dog", "ant", "20", "6", "\N{MINUS SIGN}14"],
        ["dog", "bee", "0", "4", "+4"],
        ["dog", "cat", "3", "0", "\N{MINUS SIGN}3"],
    ]


def test_a_shortened_list_of_neighbours_is_said_to_be():
    without, with_hinge = hinge_twins()
    save(without, replace(with_hinge, tasks=[{"pairs": 0}, {"pairs": 3}]))
    tables = class_tables(group())
    assert "The nearest 1 of 3 pairs" in tables["neighbours"].notes[0]
    assert "Only the nearest 1 of the 3 pairs were saved" in tables["hinge"].notes[0]


@pytest.mark.parametrize("change", [{"seed": 1}, {"order": (1, 3, 0, 2)}, {"method_version": 2}])
def test_the_hinge_is_compared_only_with_its_twin(change):
    without, with_hinge = hinge_twins()
    save(replace(without, **change), replace(without, params=without.params | {"epochs": 1}), with_hinge)
    assert "hinge" not in class_tables(group())
    assert "neighbours" in class_tables(group())


def test_compare_takes_a_method_or_parameters():
    save(*hinge_twins(), result(method="ncm", order=(3, 1, 0, 2)))
    compared = compared_rows(group("ncm", "pairs=none alpha=.650"))
    assert [setting.label for setting in compared] == ["ncm", "rapf pairs=none"]


def test_sweeps_are_told_from_presets():
    save(result(), result(params={"alpha": 0.5, "epochs": 3}))
    assert captions("sensitivity") == []
    save(result(params={"alpha": 0.5}), result(params={"epochs": 3}))
    (heat,) = (plot.figure.axes for plot in plots() if plot.kind == "heat")
    assert [(axes.get_xlabel(), axes.get_ylabel(), len(axes.texts)) for axes in heat] == [("alpha", "epochs", 4)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "no result or folder of results at nowhere"),
        (["empty"], "no result in empty"),
        (["kept.md"], "no readable result in kept.md"),
        (["--out", "r.pdf"], "Choose from: .html, .md, .csv, .tex"),
        (["--out", "empty"], "is a folder"),
        (["--out", "kept.md/r.md"], "Could not write"),
        (["--figures", "kept.md"], "is a file"),
        (["--choose", "test"], "Choose from: last, avg"),
        (["--compare", "rapf", "ncm"], "matches 2 settings"),
        (["--compare", "gda", "ncm", "--out", "kept.md"], "Choose from: 'rapf pairs=none', 'rapf pairs=text', 'ncm'"),
        (["--compare", "ncm", "ncm"], "twice"),
        (["--compare", "pairs=text", "ncm"], "share no class order and seed"),
    ],
)
def test_bad_input_is_one_message_and_loses_nothing(cli, words, message):
    save(*hinge_twins(), result(method="ncm", order=(0, 1, 2, 3)))
    Path("empty").mkdir()
    Path("kept.md").write_text("mine")
    before, done = set(Path().rglob("*")), cli("report", *words)
    assert (done.code, done.out, done.err.count("Error: ")) == (1, "", 1)
    assert message in done.err
    assert (set(Path().rglob("*")), Path("kept.md").read_text()) == (before, "mine")


@pytest.mark.parametrize(("words", "draws"), [("--help", False), ("report", False), ("report --out r.html", True)])
def test_matplotlib_is_imported_only_to_draw_and_torch_never(words, draws):
    save(result())
    command = [sys.executable, "-X", "importtime", "-m", "rapf", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("torch" in imported, "matplotlib" in imported) == (False, draws)
