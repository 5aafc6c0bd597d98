"""From one experiment file to a paper's tables."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY, blobs

import rapf
from rapf.experiment.experiment_file import read_experiment

FILE = """\
orders: 2
datasets:
  Pets & co:
    cache: ../cache/pets.h5
    scenarios:
      Standard: {increment: 2}
      3-shot: {base: 2, increment: 2, shots: 3}
  cars:
    scenarios:
      Uneven: {tasks: 3+1+2}
rows:
  Zero-shot: zero-shot
  Means: ncm
out: [out/results.tex]
"""
SHIFTED = """\
import rapf
import torch

class Shifted(rapf.Learner):
    by: int = 0

    def learn(self, task):
        self.text = torch.cat([self.text, task.text]) if task.number else task.text

    def scores(self, x):
        if self.by < 0:
            raise rapf.RapfError("It cannot shift back.")
        return (x @ self.text.T).roll(self.by, 1)
"""


@pytest.fixture
def write(make_cache):
    make_cache("pets", blobs(noise=1.5)).rename("cache/pets.h5")
    make_cache("cars", blobs(seed=1))
    Path("paper").mkdir()
    Path("paper/own.py").write_text(SHIFTED)

    def write(old="", new="", text=FILE):
        assert old in text
        Path("paper/paper.yaml").write_text(text.replace(old, new))
        return "paper/paper.yaml"

    return write


def test_a_datasets_order_files_take_the_place_of_orders(write):
    Path("paper/order.txt").write_text("5 4 3 2 1 0")
    results = rapf.sweep(write("  cars:\n", "  cars:\n    order_files: order.txt\n"))
    assert {(each.runs[0].cache.dataset, each.orders) for each in results.summaries} == {("pets", 2), ("cars", 1)}


def test_one_run_scores_the_other_caches_of_every_entry_that_it_fills(write):
    dataset = "{cache: ../cache/pets.h5, scenarios: {All: {}}, also_score: %s}"
    cars = rapf.load_cache(dataset="cars").path.absolute()
    text = f"datasets:\n  A: {dataset % cars}\n  B: {dataset % '../cache/pets.h5'}\nrows: {{Means: ncm}}"
    results = rapf.sweep(write(text=text))
    assert (results.trained, set(results.summaries[0].runs[0].also_scored)) == (1, {"cars", "pets"})


def test_every_entry_is_the_run_on_all_rows(write, cli):
    done = json.loads(cli("sweep", write(), "--json", "--workers", 1).out)
    assert (done["trained"], done["reused"]) == (12, 0)
    rows = {(row["name"], row["dataset"], row["scenario"]): row for row in done["rows"]}
    assert len(rows) == 6
    assert rows["Means", "cars", "Uneven"]["classes"] == [3, 4, 6]
    alone = rapf.run("cache/pets.h5", method="ncm", base=2, increment=2, shots=3, orders=2, save=False)
    entry = rows["Means", "Pets & co", "3-shot"]
    assert (entry["last"]["mean"], entry["validation"]) == (alone.last.mean, None)
    assert r"\multicolumn{4}{c}{Pets {\&} co}" in Path("paper/out/results.tex").read_text()


def test_a_second_time_it_trains_nothing(write):
    assert rapf.sweep(write(), workers=1).trained == 12
    again = rapf.sweep("paper/paper.yaml")
    assert (again.trained, again.reused) == (0, 12)


def test_validation_rows_choose_and_the_choice_runs_again_on_all_rows(write, cli):
    path = write("Means: ncm", "Mine: {method: own.py:Shifted, set: {by: [1, 0, -1]}}")
    done = json.loads(cli("sweep", path, "--json", "--workers", 1).out)
    for row in done["rows"][3:]:
        assert (row["chosen"], row["validation"]) == ({"by": 0}, None)
        assert [tried["params"]["by"] for tried in row["tried"] if tried["validation"]] == [1, 0]
    assert (len(done["rows"]), len(done["failed"]), done["chosen_by"]) == (6, 3, "validation last")
    tex = Path("paper/out/results.tex").read_text()
    assert "by=0 on cars, Uneven" in tex
    assert "Mine is Shifted" in tex
    assert "Mine by=1 &" in tex
    assert not any(local in tex for local in ("own.py", ".h5", "paper/"))


def test_values_stay_as_they_were_typed(write):
    row = "A: &a {method: rapf, set: {shrinkage: off, lr: 1e-3, epochs: 010}}\n  no: {<<: *a, preset: none}"
    rows = read_experiment(Path(write("Means: ncm", row))).rows
    assert rows["A"].set == rows["no"].set == {"shrinkage": ["off"], "lr": ["1e-3"], "epochs": ["010"]}
    params = (
        rapf.sweep(write("Means: ncm", row.replace("010", "010, replay: 10")), orders=1).summaries[1].runs[0].params
    )
    assert (params["shrinkage"], params["lr"], params["epochs"]) == ("off", 0.001, 10)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("orders", "ordres", "Did you mean 'orders'?"),
        ("rows", "row", "Did you mean 'rows'?"),
        ("    cache", "    cach", "datasets: Pets & co: There is no key 'cach'. Did you mean 'cache'?"),
        ("shots", "shot", "3-shot: There is no key 'shot'. Did you mean 'shots'?"),
        (": ncm", ": {methd: ncm}", "Did you mean 'method'?"),
        (": ncm", ": ncmm", "Did you mean 'ncm'?"),
        (": ncm", ": {method: rapf, set: {alhpa: 1}}", "Did you mean 'alpha'?"),
        (": ncm", ": {method: rapf, set: {alpha: []}}", "alpha: This is empty"),
        (": ncm", ":", "rows: Means: method: This has no value"),
        ("Means", "Zero-shot", "'Zero-shot' is given twice, on lines 12 and 13"),
        ("shots: 3", "shots: [3, 5]", "shots: Give one value"),
        ("3+1+2", "3+1", "on cars, Uneven: "),
        ("  cars", "\tcars", "not YAML (line 8"),
        ("out:", "ablation: {scenarios: Standart, rows: {A: ncm}}\nout:", "Did you mean 'Standard'?"),
        ("out:", "label: a}b\nout:", "LaTeX cannot take this label"),
        ("results.tex", "results.doc", "names no format"),
        (FILE, "", "datasets: This key is missing"),
    ],
)
def test_a_fault_is_named_before_any_training(write, cli, old, new, message):
    done = cli("sweep", write(old, new))
    assert (done.code, done.out) == (1, "")
    assert message in done.err
    assert not list(Path().glob("runs/*.json"))


@pytest.mark.parametrize("flag", ["--method=rapf", "--base=0", "--shots=5", "--set=lr=1", "--cache=a.h5", "--no-prune"])
def test_a_flag_that_says_what_to_run_is_refused(write, cli, flag):
    done = cli("sweep", write(), flag)
    assert done.code == 1
    assert done.err.startswith(f"Error: {flag.partition('=')[0]} ")


def test_flags_override_the_repeats_and_the_outputs(write, cli):
    path = write("orders: 2", "orders: 2\nseeds: [4, 5]")
    done = json.loads(cli("sweep", path, "--orders=1", "--seed=0", "--out=a.md", "--json", "--workers=1").out)
    assert [run["seed"] for run in done["rows"][0]["runs"]] == [0]
    assert "cars Uneven Last" in Path("a.md").read_text()
    assert not Path("paper/out").exists()


def test_the_example_gives_both_tables(make_cache, cli):
    make_cache("cars-clip-b32", blobs(classes=196, rows=6, width=8))
    make_cache("dtd-clip-b32", blobs(classes=47, rows=6, width=8))
    shutil.copy(REPOSITORY / "examples/ideas.py", ".")
    text = (REPOSITORY / "examples/paper.yaml").read_text().replace("figures:", "# figures:")
    Path("paper.yaml").write_text(text.replace("set: {", "set: {epochs: 1, replay: 20, batch_size: 600, "))
    done = cli("sweep", "paper.yaml", "--orders=1", "--out=a.tex", "--workers=1")
    assert done.code == 0
    assert done.out.endswith(" 0 settings failed.\n")
    assert all(label in Path("a.tex").read_text() for label in (r"\label{tab:main}", r"\label{tab:ablation}"))
