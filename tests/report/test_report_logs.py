"""Other toolboxes' logs in a report."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
from report_inputs import SOURCE, result, save

from rapf.incremental.scenario import seeded_order

PEER_LOGS = Path(__file__).parents[3] / "shared/peer-logs"
CIFAR = replace(SOURCE, dataset="cifar100-b16")
L2P = "l2p (LAMDA-PILOT, vit_b16, no exemplars)"


def printed(curve=(90, 70), seed=1993, **changes):
    """Return what LAMDA-PILOT prints for four classes."""
    config = {"prefix": " ", "dataset": "cifar224", "memory_size": 0, "init_cls": 2, "increment": 2}
    config |= {"model_name": "l2p", "backbone_type": "vit_b16", "seed": seed} | changes
    lines = [*(f"{key}: {value}" for key, value in config.items()), list(seeded_order(4, seed - 1993))]
    for task, groups in zip(range(len(curve)), ["'00-01': 90.0", "'00-01': 60.0, '02-03': 80.0"], strict=False):
        lines += ["Trainable params: 5", f"CNN: {{'total': 1, {groups}, 'old': 0}}"]
        lines += [f"CNN top1 curve: [{', '.join(f'np.float64({a})' for a in curve[: task + 1])}]"]
        lines += ["CNN top5 curve: [100.0]"]
    return "".join(f"2025-01-01 10:00:00,000 [trainer.py] => {line}\n" for line in lines)


@pytest.fixture
def report(cli):
    def read(*runs, out="r.csv"):
        Path("a.log").write_text("".join(runs))
        done = cli("report", "--log", "a.log", "--out", out)
        assert done.code == 0
        text = Path(out).read_text("utf-8")
        return list(csv.DictReader(text.splitlines())) if out == "r.csv" else text, done.err

    return read


def test_seeds_are_averaged_but_repeats_and_unfinished_runs_are_not(report):
    runs = printed(), printed((90, 50), 1994, nb_tasks=2), printed((90,), 1995), printed((90, 10)), printed()
    rows, err = report(*runs)
    assert [(row["setting"], row["orders"], row["test_last_mean"]) for row in rows] == [
        (f"{L2P}, repeat 1", "2", "60.0"),
        (f"{L2P}, repeat 2", "1", "10.0"),
    ]
    assert rows[0]["test_forgetting_mean"] == "30.0"
    assert "unfinished: run 3 of a.log" in err


def test_a_log_joins_the_table_of_its_dataset_and_the_main_table(report):
    save(result(cache=CIFAR), result(cache=replace(SOURCE, sha256="b" * 64)))
    text, err = report(printed(), out="r.md")
    assert f"| {L2P} ¶ | 80.00 | 70.00 |" in text.replace("\\", "")
    assert (text.count("\n## "), err) == (3, "")


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({}, {"dataset": "imagenetr"}, "the dataset is imagenet-r, not cifar100-b16"),
        ({}, {"init_cls": 3}, "the task sizes are B3 Inc1, not B0 Inc2"),
        ({}, {"seed": 1994}, "The class orders differ"),
        ({"protocol": {"shots": 5}}, {}, "not B0 Inc2, 5-shot"),
    ],
)
def test_a_mismatch_is_named(report, ours, theirs, message):
    save(result(cache=CIFAR, **ours))
    text, err = report(printed(**theirs), out="r.tex")
    assert message in text
    assert message in err


@pytest.mark.parametrize("tasks_of_the_second", [0, 1])
def test_a_run_is_not_given_the_figures_of_one_that_was_still_writing(report, tasks_of_the_second):
    slow, begun = printed(), printed((90,))
    second = printed((20,) * tasks_of_the_second, epochs=1)
    rows, err = report(begun, second, slow.removeprefix(begun), printed((90, 50), 1994))
    assert [row["test_last_mean"] for row in rows] == ["50.0"]
    assert "several runs wrote to the file at once: run 2" in err


def test_compare_passes_over_a_table_of_logs(cli):
    Path("a.log").write_text(printed())
    assert "Leave out --compare" in cli("report", "--log", "a.log", "--compare", "ncm", "rapf").err
    save(result(), result(method="ncm"))
    done = cli("report", "--log", "a.log", "--compare", "ncm", "rapf")
    assert (done.code, "--compare" in done.err) == (0, False)


def test_a_last_task_that_takes_what_is_left(report):
    text = printed((90, 80, 70)).replace(str(list(seeded_order(4, 0))), "[0, 1, 2, 3, 4]")
    (row,), _ = report(text + "[trainer.py] => CNN top1 curve: [90, 80, 70]\n")
    assert (row["scenario"], row["test_last_mean"]) == ("2+2+1", "70.0")


def with_curve(name, last="80"):
    """Return a run that scores a second classifier after its network."""
    lines = [f"{name}: {{'total': 95, '00-01': 95}}", f"{name} top1 curve: [95]"]
    lines += [f"{name}: {{'total': 80, '00-01': 85, '02-03': 75}}", f"{name} top1 curve: [95, {last}]"]
    return printed() + "".join(f"[trainer.py] => {line}\n" for line in lines)


@pytest.mark.parametrize("name", ["FeCAM", "ncm_cosine", "Ours (w/o EMA)", "CNN-2"])
@pytest.mark.parametrize("network", ["CNN", "Linear head"])
def test_each_curve_is_a_row_whatever_its_name(report, network, name):
    rows, err = report(with_curve(name).replace("=> CNN ", f"=> {network} ").replace("=> CNN:", f"=> {network}:"))
    figures = [
        (row["setting"], row["test_avg_mean"], row["test_last_mean"], row["test_forgetting_mean"]) for row in rows
    ]
    assert figures == [
        (L2P.replace("l2p", f"l2p {network}"), "80.0", "70.0", "30.0"),
        (L2P.replace("l2p", f"l2p {name}"), "87.5", "80.0", "10.0"),
    ]
    assert err == ""


def test_a_curve_may_be_named_after_the_word(report):
    rows, _ = report(with_curve("X").replace("X top1 curve", "CNN Top-1 curve (EMA)"))
    assert [row["setting"] for row in rows] == [L2P.replace("l2p", f"l2p {name}") for name in ("CNN", "CNN (EMA)")]


def test_a_curve_that_lacks_a_task_is_named_and_the_network_does_not_pass_for_it(report):
    (row,), err = report(with_curve("FeCAM", last="nan"))
    assert row["setting"].startswith("l2p CNN (")
    assert "the curve 'FeCAM' of run 1" in err


def test_a_setting_that_is_a_mapping_is_no_curve(report):
    rows, _ = report(printed(optimizer={"lr": 1}), printed((90, 50), 1994, optimizer={"lr": 2}))
    assert [row["orders"] for row in rows] == ["1", "1"]


def test_logs_alone_make_a_page_with_their_curves(report):
    assert report(printed(), out="r.html")[0].count("<img") == 1


@pytest.mark.parametrize(("text", "message"), [("hello", "is not a log"), (printed((90,)), "no finished run")])
def test_a_log_without_a_result_is_refused(cli, text, message):
    Path("a.log").write_text(text)
    done = cli("report", "--log", "a.log")
    assert done.code == 1
    assert message in done.err


@pytest.mark.skipif(not PEER_LOGS.is_dir(), reason="needs ../shared/peer-logs")
def test_real_logs_give_their_figures(report):
    rows, err = report(*((PEER_LOGS / name).read_text() for name in ("pilot-l2p.log", "pycil-icarl.log")))
    assert [float(row["test_last_mean"]) for row in rows] == [83.56, 42.75, 7.01, 49.8, 12.84]
    assert float(rows[0]["test_avg_mean"]) == pytest.approx(88.683)
    assert rows[3]["setting"] == "icarl NME (PyCIL, resnet32, 2000 exemplars), repeat 1"
    assert err.count("unfinished") == 3
