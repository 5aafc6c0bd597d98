"""What is given twice is announced, and no error quotes much of a file."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, image_tree

import rapf

LONG = "q" * 5000
LINES = "\n".join(f"{LONG}{number}" for number in range(30))


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_one_order_in_several_files_is_one_order(cli, make_cache, command):
    make_cache()
    Path("a.yaml").write_text("class_order: [5, 4, 3, 2, 1, 0]")
    Path("b.txt").write_text("5 4 3 2 1 0")
    Path("c.txt").write_text("0 1 2 3 4 5")
    files = "a.yaml", Path("a.yaml").absolute(), "b.txt", "c.txt"
    done = cli(command, "--method=ncm", "--json", *(f"--order-file={file}" for file in files))
    printed = json.loads(done.out)
    assert len((printed if command == "run" else printed["rows"][0])["runs"]) == 2
    assert "which is run once" in done.err


def test_a_search_takes_a_repeated_order_once(make_cache):
    pytest.importorskip("optuna")
    Path("a.txt").write_text("5 4 3 2 1 0")
    results = rapf.sweep(make_cache(), method="gda", a="0.1:9", trials=2, order_files=["a.txt", "./a.txt"])
    assert len(results.best.runs) == 1


EXTRACT = "extract --dataset images"
EXPERIMENT = "datasets: {blobs: {scenarios: {s: {increment: %s}}}}\nrows: {r: %s}\n"


@pytest.mark.parametrize(
    ("command", "file", "text"),
    [
        (f"{EXTRACT} --class-file", "a.txt", f"{LONG}\t{LONG}\n{LONG}\t{LONG}"),
        (f"{EXTRACT} --class-file", "a.txt", f"cat,{LONG},{LONG}\ndog,{LONG},{LONG}"),
        (f"{EXTRACT} --class-file", "a.txt", f"dog {LONG}\ncat {LONG}"),
        (f"{EXTRACT} --class-file", "a.json", json.dumps({line: ["a", "b"] for line in LINES.split()})),
        (f"{EXTRACT} --class-file", "a.yaml", f"names: *{LONG}"),
        (f"{EXTRACT} --split-file", "a.txt", f"{LONG}.png"),
        (f"{EXTRACT} --split-file", "a.txt", f"train\n{LINES}"),
        (f"{EXTRACT} --split-file", "a.txt", f"train\n{LONG}.png\ntest\nq{LONG}.png"),
        (f"{EXTRACT} --split-file", "a.json", json.dumps({"train": LINES.split(), "test": [{LONG: 1}]})),
        ("run --order-file", "a.yaml", f"class_order: *{LONG}"),
        ("run --order-file", "a.txt", f"0 {LINES}"),
        ("sweep", "a.yaml", f"? {LONG}\n: 1"),
        ("sweep", "a.yaml", f"rows: *{LONG}"),
        ("sweep", "a.yaml", EXPERIMENT % (LONG, "ncm")),
        ("sweep", "a.yaml", EXPERIMENT % (2, LONG)),
        ("sweep", "a.yaml", EXPERIMENT % (2, f"{{method: gda, set: {{a: {LONG}}}}}")),
        ("report --log", "a.log", LINES),
        ("learn model.h5", "a.csv", f"path,label\nimages/cat/0.png,{LONG},{LONG}"),
        ("import", "a.npz", None),
        ("import --key x=x", "a.npz", None),
        ("import", "labels.npz", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_error_quotes_little_of_a_file(cli, make_cache, command, file, text):
    make_cache()
    image_tree(Path("images"), {"cat": 2, "dog": 2})
    np.savez("a.npz", **dict.fromkeys(LINES.split(), 0))
    words = np.array(LINES.split())
    np.savez("labels.npz", **{key: words[array] if key.endswith("_y") else array for key, array in blobs().items()})
    if text:
        Path(file).write_text(text)
    done = cli(*command.split(), file)
    assert (done.code, done.err.count("Error: ")) == (1, 1)
    assert done.err.count("q") < 500
