import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import REPOSITORY, blobs

import rapf


def test_json_is_one_object_and_agrees_with_python(cli, make_cache):
    cache = make_cache(arrays=blobs(noise=2))
    done = cli("run", "--alpha", 0.9, "--orders", 2, "--increment", 3, "--set", "margin=0.2", "--json")
    printed, summary = json.loads(done.out), rapf.run(cache, alpha=0.9, orders=2, increment=3, margin=0.2)
    assert (printed["method"], printed["params"]["alpha"], printed["params"]["margin"]) == ("rapf", 0.9, 0.2)
    assert printed["avg"] == {"mean": summary.avg.mean, "std": summary.avg.std}
    assert printed["last"] == {"mean": summary.last.mean, "std": summary.last.std}
    for shown, run in zip(printed["runs"], summary.runs, strict=True):
        assert [shown[key] for key in ("order", "accuracy", "avg", "last")] == [
            list(run.order),
            run.accuracy,
            run.avg,
            run.last,
        ]
        assert shown["seconds"] > 0


def test_the_table_gives_the_setting_and_each_task(cli, make_cache):
    cache = make_cache(arrays=blobs(noise=2))
    done, summary = cli("run", "--orders", 2, "--alpha", 2), rapf.run(cache, orders=2, alpha=2)
    lines = [line.split() for line in done.out.splitlines()]
    last = [f"{summary.last.mean:.2f}", "±", f"{summary.last.std:.2f}"]
    assert ["Last", *last] in lines
    assert ["3", "6", *last, "8"] in lines
    assert ["Preset", "data"] in lines
    assert lines[0][:2] == ["Cache", str(cache)]
    assert done.err.count("does not fit these text features") == 1


def test_every_parameter_can_be_set_by_name(cli, make_cache):
    make_cache()
    values = {
        "alpha": 0.5, "pairs": "random", "fusion": "plain", "fusion_bias": 0.7, "replay": 10, "replay_classes": 2,
        "sampler": "gaussian", "shrinkage": "off", "hinge": "euclidean", "hinge_draws": 3, "hinge_rows": 0,
        "margin": 0.2, "batch_size": 8, "epochs": 2, "lr": 1e-2, "precision": "float32", "start": "identity",
        "exemplars": 5, "views": 0,
    }  # fmt: skip
    assert (
        json.loads(cli("run", "--json", *(f"--set={name}={value}" for name, value in values.items())).out)["params"]
        == values
    )


def test_run_takes_the_named_cache_else_the_last_else_the_sample(cli, make_cache):
    def used(*words):
        done = cli("run", "--method", "ncm", "--json", *words)
        return json.loads(done.out)["cache"]["dataset"], done.err

    dataset, said = used()
    assert dataset == "fashion-mnist-sample"
    assert "bundled sample" in said
    older, newer = make_cache("zebra"), make_cache("ant")
    os.utime(older, (1, 1))
    dataset, said = used()
    assert dataset == "ant"
    assert str(newer) in said
    assert used("--dataset", "zebra")[0] == used("--cache", older)[0] == "zebra"


def test_the_folders_can_be_moved(cli, make_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("RAPF_CACHE_DIR", "~/features")
    monkeypatch.setenv("RAPF_RUNS_DIR", "results")
    assert make_cache().parent == tmp_path / "home/features"
    for words, folder in ((), "results"), (("--runs-dir", "flag"), "flag"):
        printed = json.loads(cli("run", "--method", "ncm", "--json", *words).out)
        assert (printed["cache"]["dataset"], Path(printed["files"][0]).parent.name) == ("blobs", folder)


def test_info_lists_describes_and_keeps_names_as_text(cli, make_cache):
    assert "no caches" in cli("info").err
    path = make_cache("[red]x", names=np.array(["[/bold]", "\x1b[2J", ":smile:", "d", "e", "f"]))
    Path("cache/junk.h5").write_text("junk")
    listed = [line.split() for line in cli("info").out.splitlines()]
    assert [str(path), "[red]x", "imported", "6", "120", "60"] in listed
    assert ["cache/junk.h5", "unreadable"] in listed
    described = cli("info", path).out
    assert r"6: [/bold], \x1b[2J, :smile:, d" in described
    assert rapf.load_cache(path).sha256 in described
    assert cli("info", "[red]x").out == described


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("extract --dataset mnist", "cifar100, imagenet100, imagenet1k, imagenet-r, cub200"),
        ("extract --dataset ./absent", "nor a folder that exists"),
        ("extract --dataset notes.txt", "is a file"),
        ("extract --dataset cache", "two or more folders"),
        ("extract --dataset imagenet100", "image-net.org"),
        ("extract --dataset photos --template photo", "no place for the class name"),
        ("extract --dataset photos --out notes.txt", "left as it is"),
        ("extract --dataset photos --model ViT-Z", "There is no model"),
        ("extract --dataset photos --model ./absent", "no file or folder"),
        ("extract --dataset photos --weights absent.pt", "no file or folder"),
        ("extract --dataset photos --precision int4", "Choose from: auto, float32"),
        ("extract --dataset photos --batch-size 0", "too low"),
        ("extract --dataset photos/train --test-fraction 20", "between 0 and 1"),
        ("import absent.npz", "no file"),
        ("import notes.txt", "not a whole .npz"),
        ("import blobs.npz --no-aligned --out notes.txt/x.h5", "Could not write"),
        ("info notes.txt", "not a rapf cache"),
        ("info newer.h5", "Upgrade rapf"),
        ("run --cache newer.h5", "format version is 99"),
        ("run --cache blobs.npz", "rapf import"),
        ("run --cache photos", "not a rapf cache"),
        ("run --cache absent.h5", "no cache at"),
        ("run --cache newer.h5 --dataset blobs", "only one"),
        ("run --dataset cub200", "choose from: blobs"),
        ("run --increment 4", "Use --base 2"),
        ("run --increment 0", "from 1 to 6"),
        ("run --base 7", "from 0 to 6"),
        ("run --orders 0", "1 or more"),
        ("run --seed -1", "from 0 up"),
        ("run --order-file absent", "no order file"),
        ("run --order-file notes.txt --orders 3", "each file is one order"),
        ("run --method magic", "rapf, auto, zero-shot, ncm"),
        ("run --method ncm --alpha 0.5", "no parameter 'alpha'"),
        ("run --method ncm --preset cub200", "Leave out --preset"),
        ("run --preset fast", "cifar100-b0-inc10"),
        ("run --set colour=red", "Choose from: alpha, pairs"),
        ("run --set seed=1", "no parameter 'seed'"),
        ("run --set fusion=max", "'svd', 'plain' or 'none'"),
        ("run --set batch_size=0", "greater than 0, or 'auto'"),
        ("run --set epochs=1.5", "integer"),
        ("run --alpha nan", "finite"),
        ("run --set alpha", "NAME=VALUE"),
        ("run --alpha 0.5 --set alpha=0.6", "two values"),
        ("run --device tpu", "auto, cpu"),
    ],
)
def test_bad_input_gets_one_message_and_harms_nothing(cli, make_cache, photos, command, message):
    shutil.copy(make_cache(), "newer.h5")
    with h5py.File("newer.h5", "r+") as file:
        file.attrs["format_version"] = 99
    Path("notes.txt").write_text("my notes")

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before, done = files(), cli(*command.split())
    assert (done.code, done.out, done.err.count("Error: ")) == (1, "", 1)
    assert message in done.err.splitlines()[-1]
    assert files() == before


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [("--help", "torch"), ("import blobs.npz", "torch"), ("info blobs", "torch"), ("run --set epochs=1", "open_clip")],
)
def test_commands_import_only_what_they_need(make_cache, command, unwanted):
    make_cache()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rapf", *command.split()], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rapf.cli" in imported
    assert unwanted not in imported


def test_a_wheel_runs_in_an_empty_folder_with_the_hub_off(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    work.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "rapf", "run", "--alpha", "0.65", "--orders", "3", "--json"],
        cwd=work,
        env=os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        check=True,
    )
    printed = json.loads(done.stdout)
    assert Path(printed["cache"]["path"]).is_relative_to(site)
    assert Path(printed["cache"]["path"]).with_name("NOTICE.txt").is_file()
    assert len(printed["runs"]) == 3
    assert printed["last"]["mean"] > 60


def test_a_file_that_a_method_leaves_open_is_written_by_the_end(make_cache):
    Path("logs.py").write_text(
        "import rapf\n"
        "class Logs(rapf.RAPF):\n"
        "    log = open('tasks.txt', 'w')\n"
        "    def fuse(self, old, new):\n"
        "        self.log.write('fused ')\n"
        "        return new\n"
    )
    words = "run", "--cache", make_cache(arrays=blobs()), "--method", "logs.py:Logs", "--increment", "3"
    subprocess.run([sys.executable, "-m", "rapf", *words], check=True, capture_output=True)
    assert Path("tasks.txt").read_text().split() == ["fused"]


def test_a_terminal_without_unicode_still_gets_its_table(make_cache):
    path = make_cache(names=np.array(list("猫bcdef")))
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-m", "rapf", "info", path], env=ascii_only, capture_output=True, check=True)
    assert rb"6: \u732b, b" in done.stdout
