"""The ablation, and the paper's tables."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import blobs, shared
from learners import new_learner
from report_inputs import result

import rapf
from rapf.cache.embeddings import Backbone, Provenance
from rapf.cache.hdf5 import Rows, write_cache
from rapf.experiment.paper import differences
from rapf.experiment.published import TITLES, published
from rapf.experiment.result import Summary
from rapf.experiment.spec import Outcome
from rapf.extract import encode
from rapf.extract.datasets import benchmarks
from rapf.extract.encoders import TextEncoder
from rapf.incremental.methods import find_method

PAPERS_NAMES = tuple(Path(benchmarks.__file__).with_name("cifar100-classes.txt").read_text().split())
PAPERS_BACKBONE = Backbone("ViT-B-16:openai", "0" * 64, aligned=True)
PAPERS_ORIGIN = Provenance("cifar100", "cifar100", "official", templates=("a good photo of a {}.",))


def test_ablate_gives_table_5s_rows_with_paired_differences(make_cache, cli):
    cache = make_cache(arrays=blobs(noise=2, width=32, classes=12))
    options = "--alpha", 1.1, "--set", "epochs=3", "--set", "lr=0.1"
    rows = json.loads(cli("ablate", *options, "--json").out)["rows"]
    assert [row["name"] for row in rows] == [entry.name for entry in published("5")]
    steps = [("none", "none"), ("random", "none"), ("text", "none"), ("text", "plain"), ("text", "svd")]
    alone = [rapf.run(cache, orders=3, alpha=1.1, epochs=3, lr=0.1, pairs=p, fusion=f, save=False) for p, f in steps]
    lasts = np.array([[run.last for run in summary.runs] for summary in alone])
    assert [[run["last"] for run in row["runs"]] for row in rows] == lasts.tolist()
    for key, gains in ("from_baseline", lasts[4] - lasts[0]), ("from_previous", lasts[4] - lasts[3]):
        assert gains.any()
        assert rows[4]["last_difference"][key] == pytest.approx({"mean": gains.mean(), "std": gains.std(ddof=1)})
    assert f"{gains.mean():+.2f} ± {gains.std(ddof=1):.2f}" in cli("ablate", *options).out
    assert "sets fusion itself" in cli("ablate", "--set", "fusion=none").err


def test_the_quoted_figures_are_the_published_ones():
    with shared("paper-results.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["table"] in TITLES]
    quoted = [entry for table in TITLES if table not in ("7", "fig6") for entry in published(table)]
    assert [(e.dataset, e.base, e.increment, e.name, e.avg or 0, e.last) for e in quoted] == [
        (r["dataset"], int(r["base"]), int(r["increment"]), r["method"], float(r["avg"] or 0), float(r["last"]))
        for r in rows
    ]
    assert [entry.label_noise for entry in published("15")] == [0, 0.05, 0.1, 0.2] * 2


def test_every_entry_runs_a_real_method_and_says_whether_it_trains_the_backbone():
    for entry in {entry.name: entry for table in TITLES for entry in published(table)}.values():
        method, params = entry.recipe
        assert params.keys() <= new_learner(method, **params).params.keys()
        assert entry.trains_backbone == (find_method(method).load().inputs == "images")


@pytest.mark.parametrize(
    ("backbone", "origin", "words"),
    [
        ({"model": "ViT-B-32:openai"}, {}, "ViT-B-32"),
        ({"model": "imported"}, {}, "not known to be those of OpenAI's"),
        ({"aligned": False, "text_model": "MiniLM"}, {}, "text from MiniLM"),
        ({}, {"benchmark": None}, "not read as cifar100"),
        ({}, {"split": "the file mine.txt"}, "mine.txt"),
        ({}, {"templates": ("{}",)}, "prompt"),
        ({}, {"caveats": {"counts": "Images are missing."}}, "Images are missing."),
    ],
)
def test_each_difference_from_the_papers_data_is_named(backbone, origin, words):
    (found,) = differences(
        "cifar100", PAPERS_NAMES, replace(PAPERS_BACKBONE, **backbone), replace(PAPERS_ORIGIN, **origin)
    )
    assert words in found


@pytest.mark.parametrize(
    ("dataset", "file"), [("imagenet-r", "imagenet_R"), ("imagenet100", "imagenet100"), ("cub200", "cub200")]
)
def test_only_the_authors_class_names_are_the_papers(dataset, file):
    names = [line.split("\t")[-1] for line in shared(f"official/{file}_classes.txt").read_text().splitlines()]
    origin = replace(PAPERS_ORIGIN, dataset=dataset, benchmark=dataset)
    assert differences(dataset, names, PAPERS_BACKBONE, origin) == []
    (found,) = differences(dataset, [*names[:-1], "another"], PAPERS_BACKBONE, origin)
    assert "class names" in found


@pytest.fixture
def as_the_papers(monkeypatch):
    """Write a made-up cache whose header says that it is the paper's CIFAR-100, or differs from it as given."""
    monkeypatch.setitem(rapf.RAPF.presets["cifar100-b0-inc10"], "epochs", 1)

    def write(name, names=PAPERS_NAMES, **changes):
        a, ids = blobs(classes=100, rows=3), tuple(map(str, range(100)))
        splits = {split: Rows(a[f"{split}_y"], [a[f"{split}_x"]]) for split in ("train", "test")}
        write_cache(
            Path("cache", name), splits, ids, names, a["text"], replace(PAPERS_BACKBONE, **changes), PAPERS_ORIGIN
        )

    return write


def test_reproduce_compares_on_the_papers_cache_and_prefers_it_to_a_later_one(as_the_papers, cli):
    as_the_papers("papers.h5")
    as_the_papers("later.h5", model="ViT-B-32:openai")
    (table,) = json.loads(cli("reproduce", "8", "--json").out)["tables"]
    assert (table["cache"], table["comparable"]) == ("cache/papers.h5", True)
    assert [row["ours"]["params"]["sampler"] for row in table["rows"]] == ["pass", "napa", "gaussian"]
    assert [row["ours"]["params"]["replay_classes"] for row in table["rows"]] == ["all", 2, 2]
    last = rapf.run("cache/papers.h5", save=False).last.mean
    assert table["rows"][2]["last_difference"] == pytest.approx(last - 79.04)
    lines = [line.split() for line in cli("reproduce", "8").out.splitlines()]
    assert [f"{last:.2f}", "86.19", "79.04", f"{last - 79.04:+.2f}"] in [line[-4:] for line in lines]


def test_reproduce_on_another_cache_says_what_differs_and_does_not_compare(make_cache, cli):
    cache = make_cache()
    (table,) = json.loads(cli("reproduce", "5", "--cache", cache, "--json").out)["tables"]
    assert not table["comparable"]
    assert [(row["ours"]["increment"], row["last_difference"]) for row in table["rows"]] == [(2, None)] * 5
    shown = cli("reproduce", "5", "--cache", cache).out
    assert all(words in shown for words in ("6 classes, not 100", "cannot be compared", "Quoted from the paper"))
    assert "ours less" not in shown


def test_reproduce_lists_the_missing_caches(cli):
    done = cli("reproduce")
    assert done.code == 0
    for dataset in "cifar100", "imagenet100", "imagenet-r --split-file", "cub200", "imagenet1k":
        assert done.out.count(f"rapf extract --dataset {dataset}") == 1
    assert "Choose from: 1, 2" in cli("reproduce", "99").err


def table_1(cli, *options):
    (table,) = json.loads(cli("reproduce", "1", *options, "--json").out)["tables"]
    return table


def test_weighted_avg_counts_each_task_by_its_classes(make_cache):
    summary = rapf.run(make_cache(arrays=blobs(noise=2)), method="ncm", tasks=[3, 1, 2], orders=2, save=False)
    curves = np.array([run.accuracy for run in summary.runs])
    weighted = curves @ [3, 1, 2] / 6
    assert weighted != pytest.approx(curves.mean(axis=1))
    printed = summary.to_dict()
    assert [run["weighted_avg"] for run in printed["runs"]] == pytest.approx(weighted)
    assert printed["weighted_avg"]["mean"] == pytest.approx(weighted.mean())
    assert printed["avg"]["mean"] == pytest.approx(curves.mean())


def test_one_cell_is_run_and_its_weighted_avg_stands_beside_the_papers(as_the_papers, cli, monkeypatch):
    monkeypatch.setitem(rapf.RAPF.presets["cifar100-b50-inc10"], "epochs", 1)
    as_the_papers("papers.h5")
    cell = "--base", 50, "--increment", 10, "--method", "rapf"
    (row,) = table_1(cli, *cell)["rows"]
    weighted, last = (row["ours"][name]["mean"] for name in ("weighted_avg", "last"))
    assert row["weighted_avg_difference"] == pytest.approx(weighted - 84.73)
    assert abs(weighted - row["ours"]["avg"]["mean"]) > 0.1
    assert f"B50 Inc10 RAPF {weighted:.2f} {last:.2f} 84.73 79.36" in " ".join(cli("reproduce", "1", *cell).out.split())


def test_imported_features_get_the_authors_settings_and_are_not_compared(as_the_papers, make_cache, cli):
    cache = make_cache(arrays=blobs(classes=100, rows=3, noise=0.1))
    table = table_1(cli, "--cache", cache, "--base", 0, "--increment", 10, "--method", "rapf", "--method", "zero-shot")
    zero_shot, ours = table["rows"]
    assert (ours["ours"]["preset"], ours["ours"]["params"]["alpha"]) == ("cifar100-b0-inc10", 0.55)
    assert (zero_shot["ours"]["method"], zero_shot["last_difference"]) == ("zero-shot", None)
    assert "the cache's own text features" in table["notes"][0]


@pytest.mark.parametrize(
    ("options", "words"),
    [(("--base", 7), "B50 Inc10"), (("--method", "rapf", "--method", "RanPAC"), "one of: proof, l2p++, dualprompt")],
)
def test_a_cell_that_the_table_lacks_is_refused(cli, options, words):
    assert words in cli("reproduce", "1", *options).err


def test_a_cache_with_other_class_names_is_not_the_papers(as_the_papers, cli):
    as_the_papers("renamed.h5", names=tuple(name.replace("_", " ") for name in PAPERS_NAMES))
    (table,) = json.loads(cli("reproduce", "8", "--json").out)["tables"]
    assert not table["comparable"]
    assert "class names" in table["differences"][0]


def test_continual_clip_gets_its_own_prompt_or_is_not_run(as_the_papers, cli, monkeypatch):
    as_the_papers("papers.h5")
    test = rapf.load_cache("cache/papers.h5").test
    text = np.roll(test.text, 1, axis=1) / 2 + test.text
    known = {f"a bad photo of a {name}.": row for name, row in zip(PAPERS_NAMES, torch.tensor(text), strict=True)}
    tower = TextEncoder("clip", "0" * 64, lambda prompts: torch.stack([known[prompt] for prompt in prompts]))
    model = SimpleNamespace(name="clip", weights_sha256="0" * 64, text=tower)
    monkeypatch.setattr(encode, "load_image_encoder", lambda *_: model)
    options = "--base", 0, "--increment", 20, "--method", "zero-shot"

    (row,) = table_1(cli, *options)["rows"]
    with_its_prompt, with_the_caches = (
        100 * np.mean((test.features @ (t / np.linalg.norm(t, axis=1, keepdims=True)).T).argmax(axis=1) == test.labels)
        for t in (text, test.text)
    )
    assert with_its_prompt != with_the_caches
    assert row["last_difference"] == pytest.approx(with_its_prompt - 66.68)

    model.weights_sha256 = "1" * 64
    (row,) = table_1(cli, *options)["rows"]
    assert (row["ours"], row["last_difference"]) == (None, None)
    assert "other weights" in row["failure"]


@pytest.fixture
def asked(monkeypatch):
    """Answer each setting with a made-up run, whose Last is 60 with a text head and else 50."""
    settings = []

    def answer(experiment):
        settings[:] = experiment.settings
        cost = {"trained_weights": 46_080, "state_bytes": 2_500_000}
        runs = [result(60 if each.params else 50, method=each.method.name, **cost) for each in settings]
        return [Outcome(each, Summary((run,))) for each, run in zip(settings, runs, strict=True)], len(runs), 0

    monkeypatch.setattr("rapf.experiment.run.run_experiment", answer)
    return settings


def test_methods_that_train_the_backbone_run_only_when_named(as_the_papers, asked, cli):
    as_the_papers("papers.h5")
    cell = "--base", 0, "--increment", 5
    rows = table_1(cli, *cell, "--method", "proof,rapf")["rows"]
    assert [row["published"]["name"] for row in rows] == ["PROOF", "RAPF"]
    quoted = json.loads(cli("reproduce", "7", "--json").out)["tables"][0]["rows"]
    assert (asked, {row["quoted_only"] for row in quoted}) == ([], {True})

    shown = " ".join(cli("reproduce", "1", *cell, "--method", "l2p++,coda", "--method", "finetune").out.split())
    assert [each.method.name for each in asked] == ["l2p++", "coda", "finetune"]
    assert "L2P++ 70.00 50.00 79.18 68.67 -18.67 46,080 2.50 1.50" in shown
    assert "finetune 70.00 50.00 46,080" in shown


def test_table_7_sets_our_change_beside_the_papers(as_the_papers, asked, cli):
    as_the_papers("papers.h5")
    (table,) = json.loads(cli("reproduce", "7", "--method", "coda", "--json").out)["tables"]
    assert [each.params for each in asked] == [{}, {"head": "text"}]
    assert table["rows"][1]["text_head_change"] == {"published": 2.4, "ours": 10}
    assert "+10.00 +2.4" in " ".join(cli("reproduce", "7", "--method", "coda").out.split())


def test_table_10_marks_exemplars_and_takes_the_settings_for_imagenet_r(make_cache, asked, cli):
    shown = " ".join(cli("reproduce", "10").out.split())
    assert "iCaRL † 77.25 64.52" in shown
    assert "RAPF 85.58 80.28" in shown
    cli("reproduce", "10", "--cache", make_cache(arrays=blobs(classes=200, rows=2)), "--method", "icarl")
    assert [(each.method.name, each.preset) for each in asked] == [("icarl", "imagenet-r")]
