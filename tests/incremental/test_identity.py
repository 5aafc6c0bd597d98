"""A stored run is reused only while the code that made it is the same."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rapf
from rapf.incremental.methods import find_method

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
DECORATOR = """
import functools
class Flipped:
    def __init__(self, function): functools.update_wrapper(self, function)
    def __call__(self): return -1 * self.__wrapped__()
@Flipped
def sign(): return 1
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
        {"top": "SIGN = torch.tensor(-1)", "sign": "SIGN"},
        {"top": "import functools\n@functools.lru_cache\ndef sign(): return -1", "sign": "sign()"},
        {"top": "@torch.no_grad()\ndef sign(): return -1", "sign": "sign()"},
        {"top": "import functools, operator\nsign = functools.partial(operator.mul, -1)", "sign": "sign(1)"},
        {"top": "class Options:\n    sign = -1", "sign": "Options.sign"},
        {"top": "import argparse\noptions = argparse.Namespace(sign=-1)", "sign": "options.sign"},
        {"top": DECORATOR, "sign": "sign()"},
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
        found.append(swept(cache, "my ideas/near.py:Nearest"))
    assert found == [(0, [20, 20, 20]), (1, [20, 20, 20]), (0, [0, 0, 0])]
    assert len(rapf.load_results("runs").summaries) == 2


@pytest.mark.parametrize("names", [{}, {"__name__": "__main__"}, {"__name__": "cell"}], ids=str)
@pytest.mark.parametrize("made_by_type", [False, True])
def test_a_class_with_no_file_is_identified(make_cache, names, made_by_type):
    cache, found = make_cache(), []
    for sign in "-1", "-1", "+1":
        exec("from __future__ import annotations" + source(sign=sign) + "    power: int = 2", cell := dict(names))
        kind = type("Made", (cell["Nearest"],), {}) if made_by_type else cell["Nearest"]
        found.append(swept(cache, kind, power=3))
    assert found == [(0, [20, 20, 20]), (1, [20, 20, 20]), (0, [0, 0, 0])]


def test_a_closure_is_part_of_the_code():
    def made(keep):
        class Kept(rapf.RAPF):
            def fuse(self, old, new):
                return old.lerp(new, keep)

        return find_method(Kept).code

    assert made(0.5) == made(0.5) != made(0.6)


def test_a_decorators_options_are_part_of_the_code():
    def code(option):
        write("near.py", source(f"@torch.autocast('cpu', enabled={option})\ndef sign(): return -1", sign="sign()"))
        return find_method("near.py:Nearest").code

    assert code(True) == code(True) != code(False)


def test_an_installed_package_counts_by_all_its_files(monkeypatch, tmp_path):
    from rapf.incremental.identity import _package_digest

    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    write("site-packages/our_lab/__init__.py", "from . import signs")
    write("near.py", source("import our_lab", sign="our_lab.signs.sign()"))
    codes = set()
    for sign in "-1", "+1":
        write("site-packages/our_lab/signs.py", HELPER.replace("-1", sign))
        _package_digest.cache_clear()  # as in a new process
        codes.add(find_method("near.py:Nearest").code)
    assert len(codes) == 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "# a comment\n\n" + text.replace("    def scores", "\n    # another\n    def scores"),
        lambda text: text.replace("Learner):", 'Learner):\n    """New."""').replace("x):", 'x):\n        """New."""'),
        lambda text: text + "\nclass Other(rapf.RAPF):\n    lr = 0.1\n",
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    ],
    ids=["comments", "docstrings", "another class", "BOM and CRLF"],
)
def test_what_is_not_code_does_not_count(make_cache, edit):
    write("near.py", source())
    swept(cache := make_cache(), "near.py:Nearest")
    write("moved.py", edit(source()))
    assert swept(cache, "moved.py:Nearest")[0] == 1


def test_code_that_cannot_be_identified_is_never_reused(make_cache, caplog):
    write("near.py", source(sign="eval('-1')"))
    assert [swept(make_cache(), "near.py:Nearest")[0] for _ in range(2)] == [0, 0]
    assert "cannot be identified" in caplog.text


def test_a_patched_built_in_is_other_code(make_cache, monkeypatch):
    class Child(rapf.RAPF):
        pass

    cache, loss = make_cache(), rapf.RAPF.loss
    before = [swept(cache, method, epochs=2, lr=0.1) for method in ("rapf", Child)]
    with monkeypatch.context() as patch:
        patch.setattr(rapf.RAPF, "loss", lambda self, batch: -loss(self, batch))
        for method, (_, correct) in zip(("rapf", Child), before, strict=True):
            reused, flipped = swept(cache, method, epochs=2, lr=0.1)
            assert reused == 0 and sum(flipped) < sum(correct)
        reused, side_by_side = swept(cache, "rapf", epochs=2, lr=0.1, orders=2, workers=2, runs_dir="other")
        assert reused == 0 and side_by_side == flipped
    assert swept(cache, "rapf", epochs=2, lr=0.1) == (1, before[0][1])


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
        near = rapf.sweep({str(cache)!r}, method="near.py:Nearest", increment=2)
        flipped = rapf.sweep({str(cache)!r}, increment=2, epochs=2, lr=0.1)
        print(near.reused, flipped.reused, sum(flipped.best.runs[0].correct[-1]))
    """
    env = os.environ | {"PYTHONPATH": str(tmp_path / "copy"), "PYTHONHASHSEED": "7"}
    out = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stdout
    near, flipped, correct = map(int, out.split())
    assert (near, flipped) == (1, 0) and correct < sum(before[1])
