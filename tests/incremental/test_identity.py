"""No stale number: what is reused, what names a version, and what a user's code cannot spoil."""

import json
import linecache
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.nn.functional import cross_entropy

import rapf

NEAREST = """
import torch, rapf
{top}

class Nearest(rapf.Learner):
    def learn(self, task):
        means = torch.stack([rows.mean(dim=0) for rows in task.by_class()])
        self.means = torch.cat([self.means, means]) if task.number else means

    def scores(self, x):
        {inside}
        return {sign} * torch.cdist(x, self.means)
"""
HELPER = "def sign():\n    return -1\n"


def source(top="", inside="", sign="-1"):
    return NEAREST.format(top=top, inside=inside, sign=sign)


def write(path, text):
    """Write as if within one second."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    os.utime(path, (1e9, 1e9))


def swept(cache, method, **options):
    results = rapf.sweep(cache, method=method, increment=2, **options)
    return results.reused, results.best.runs[0].correct[-1]


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"top": "SIGN = -1", "sign": "SIGN"},
        {"top": "import signs", "sign": "signs.sign()"},
        {"top": "from signs import sign", "sign": "sign()"},
        {"inside": "from signs import sign", "sign": "sign()"},
        {"inside": "import tools.signs", "sign": "tools.signs.sign()"},
        {"top": "from tools import signs", "sign": "signs.sign()"},
    ],
    ids=str,
)
def test_a_flipped_sign_is_never_reused(make_cache, parts):
    cache, found = make_cache(), []
    for sign in "-1", "-1", "+1":
        write("my ideas/near.py", source(**parts).replace("-1", sign))
        for helper in "signs.py", "tools/signs.py":
            write(f"my ideas/{helper}", HELPER.replace("-1", sign))
        found.append(swept(cache, "my ideas/near.py:Nearest", reuse=True))
    assert found == [(0, [20, 20, 20]), (1, [20, 20, 20]), (0, [0, 0, 0])]
    assert len(rapf.load_results("runs").summaries) == 2


def from_cell(text, monkeypatch, keeps_source):
    """Run a cell as a notebook does, or as a bare `exec`."""
    name = f"<cell-{hash(text)}>"
    if keeps_source:
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
    exec(compile(text, name, "exec"), cell := {"__name__": "cell"})
    return cell["Nearest"]


@pytest.mark.parametrize("keeps_source", [True, False])
def test_a_class_with_no_file_is_told_by_its_cell_or_never_reused(make_cache, monkeypatch, keeps_source):
    cache, kinds = make_cache(), [from_cell(source(sign=s), monkeypatch, keeps_source) for s in ("-1", "-1", "+1")]
    found = [swept(cache, kind, reuse=True) for kind in kinds]
    assert found == [(0, [20, 20, 20]), (int(keeps_source), [20, 20, 20]), (0, [0, 0, 0])]


READS_ITS_SIGN = source("import os", sign="float(os.environ['SIGN'])")


@pytest.mark.parametrize("search", [{}, {"trials": 1}], ids=["grid", "search"])
def test_a_method_that_reads_its_environment_trains_again(make_cache, monkeypatch, search):
    write("near.py", READS_ITS_SIGN + "    unused: float = 0\n")
    cache, found = make_cache(), []
    for sign in "-1", "+1":
        monkeypatch.setenv("SIGN", sign)
        found.append(swept(cache, "near.py:Nearest", unused=[1], **search))
    assert found == [(0, [20, 20, 20]), (0, [0, 0, 0])]


def test_reuse_trusts_stored_runs_and_a_sweep_without_it_says_so(cli, make_cache):
    write("near.py", source())
    command = "sweep", "--cache", make_cache(), "--method", "near.py:Nearest", "--json"
    assert "--reuse" not in cli(*command).err
    assert "give --reuse" in cli(*command).err
    assert json.loads(cli(*command, "--reuse").out)["reused"] == 1


@pytest.mark.parametrize("train", [rapf.run, rapf.sweep])
def test_a_run_that_comes_out_differently_retires_its_settings_other_runs(make_cache, monkeypatch, train):
    write("near.py", READS_ITS_SIGN + "    unused: float = 0\n")
    cache = make_cache()

    def lasts_after(sign, **options):
        monkeypatch.setenv("SIGN", sign)
        train(cache, method="near.py:Nearest", increment=2, workers=1, **options)
        summaries = rapf.load_results("runs").summaries
        return {each.runs[0].params["unused"]: [run.last for run in each.runs] for each in summaries}

    lasts_after("-1", unused=1)
    assert lasts_after("-1", orders=3) == lasts_after("-1", orders=1) == {0: [100] * 3, 1: [100]}
    assert lasts_after("+1", orders=2) == {0: [0, 0], 1: [100]}
    assert [rapf.load_result(path).last for path in Path("runs/.retired").glob("*.json")] == [100] * 3


def test_an_interrupted_sweep_says_how_to_go_on(cli, make_cache):
    write("near.py", source(inside="if self.seed: raise KeyboardInterrupt"))
    stopped = cli("sweep", "--cache", make_cache(), "--method", "near.py:Nearest", "--seed", "0,1", "--workers", 1)
    assert stopped.code == 130 and "repeat the command with --reuse" in stopped.err


SPOILS = "import rapf.incremental.rapf.definition as d, torch.nn.functional\n"
SPOILS += "d.cross_entropy = lambda x, y: torch.nn.functional.cross_entropy(-x, y)\n"
SPOILS += "randn = torch.randn\ntorch.randn = lambda *a, **k: 50 * randn(*a, **k)"


def test_what_a_methods_file_patches_never_reaches_stock_rapf(make_cache):
    write("near.py", source(SPOILS))
    cache = make_cache()
    command = [sys.executable, "-m", "rapf", "sweep", "--cache", cache, "--increment", "2", "--set", "rapf.lr=0.1"]
    subprocess.run([*command, "--method", "rapf,near.py:Nearest"], check=True, capture_output=True)
    assert swept(cache, "rapf", lr=0.1) == (1, swept(cache, "rapf", lr=0.1, runs_dir="clean")[1])


def test_a_programs_patch_of_a_global_or_a_callback_does_not_pass_for_stock(cli, make_cache, monkeypatch):
    cache = make_cache()
    with monkeypatch.context() as patch:
        patch.setattr("rapf.incremental.rapf.definition.cross_entropy", lambda x, y: cross_entropy(-x, y))
        assert swept(cache, "rapf", lr=0.1) == (0, [0, 0, 0])
    swept(cache, "rapf", lr=0.1, on_task=lambda learner, _: learner.adapter.weight.data.neg_())
    stock = swept(cache, "rapf", lr=0.1, runs_dir="clean")[1]
    assert swept(cache, "rapf", lr=0.1) == (0, stock)
    assert min(stock) > 15
    assert "rapf (with your code)" in cli("report").out


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "# a comment\n\n" + text.replace("    def scores", "\n    # another\n    def scores"),
        lambda text: text.replace("Learner):", 'Learner):\n    """New."""').replace("x):", 'x):\n        """New."""'),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    ],
    ids=["comments", "docstrings", "BOM and CRLF"],
)
def test_what_is_not_code_does_not_count(make_cache, edit):
    write("near.py", source())
    swept(cache := make_cache(), "near.py:Nearest")
    write("moved.py", edit(source()))
    assert swept(cache, "moved.py:Nearest", reuse=True)[0] == 1


def test_a_patched_built_in_is_other_code(make_cache, monkeypatch):
    cache, loss = make_cache(), rapf.RAPF.loss
    _, correct = swept(cache, "rapf", epochs=2, lr=0.1)
    with monkeypatch.context() as patch:
        patch.setattr(rapf.RAPF, "loss", lambda self, batch: -loss(self, batch))
        reused, flipped = swept(cache, "rapf", epochs=2, lr=0.1)
        assert reused == 0 and sum(flipped) < sum(correct)
        assert swept(cache, "rapf", epochs=2, lr=0.1, orders=2, workers=2) == (0, flipped)
    assert swept(cache, "rapf", epochs=2, lr=0.1) == (1, correct)


def test_a_patch_of_the_accelerator_is_other_code(make_cache, monkeypatch):
    swept(cache := make_cache(), "rapf", epochs=2)
    monkeypatch.setattr("rapf.incremental.rapf.steps.CLIP_SCALE", 10)
    assert swept(cache, "rapf", epochs=2)[0] == 0


def test_another_process_reuses_all_but_what_an_edit_of_rapf_changed(make_cache, tmp_path):
    cache, top = make_cache(), "KINDS = {'a', 'b', 'c', 'd'}"
    write("near.py", source(top, inside="assert 'a' in KINDS and 'b' in {'a', 'b', 'c'}"))
    before = swept(cache, "rapf", epochs=2, lr=0.1)
    swept(cache, "near.py:Nearest")
    shutil.copytree(Path(rapf.__file__).parent, "copy/rapf")
    definition = Path("copy/rapf/incremental/rapf/definition.py")
    definition.write_text(definition.read_text().replace("loss = cross_entropy(", "loss = -cross_entropy("))
    program = f"""if True:
        import rapf
        near = rapf.sweep({str(cache)!r}, method="near.py:Nearest", increment=2, reuse=True)
        flipped = rapf.sweep({str(cache)!r}, increment=2, epochs=2, lr=0.1)
        print(near.reused, flipped.reused, sum(flipped.best.runs[0].correct[-1]))
    """
    env = os.environ | {"PYTHONPATH": str(tmp_path / "copy"), "PYTHONHASHSEED": "7"}
    out = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stdout
    near, flipped, correct = map(int, out.split())
    assert (near, flipped) == (1, 0) and correct < sum(before[1])


def test_a_patch_of_a_function_below_a_built_in_class_is_other_code(make_cache):
    program = f"""if True:
        import rapf, rapf.incremental.baselines.joint as joint
        joint.fit_logistic = lambda x, labels, c, start: start
        rapf.sweep({str(cache := make_cache())!r}, method="joint", increment=2)
    """
    subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert swept(cache, "joint") == (0, [20, 20, 20])
