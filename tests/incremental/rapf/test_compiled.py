"""The compiled kernel takes the steps that torch does, and training goes on without it."""

import shutil
import sys
from functools import partial

import pytest
import torch
from helpers import splits
from learners import new_learner, trained
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

from rapf import RapfError
from rapf.incremental import identity, products
from rapf.incremental.rapf.fast import compiled
from rapf.incremental.rapf.fast.objective import cosine_hinge
from rapf.incremental.rapf.fast.stack import TorchStack

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and shutil.which("cc") and torch.backends.cpu.get_cpu_capability().startswith("AVX")),
    reason="the kernel is compiled only on Linux, with a C compiler and AVX2",
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the kernel is kept, as in a fresh installation."""
    monkeypatch.setattr(compiled, "_FOLDER", tmp_path / "kept")
    compiled._compiled.cache_clear()
    yield tmp_path / "kept"
    compiled._compiled.cache_clear()


def both_stacks(precision, classes, width):
    """Return a compiled stack, one of torch's, and a step's arrays. Its last labelled row is padding."""
    torch.manual_seed(0)
    dtype, weights = getattr(torch, precision), torch.randn(1, width + 3, width) / width**0.5
    text, hinge = normalize(torch.randn(classes, width + 3)).to(dtype), partial(cosine_hinge, margin=torch.tensor(0.1))
    x, shares = torch.randn(1, 30, width).to(dtype), torch.tensor([1 / 20] * 20 + [0])[:, None]
    x[0, 3] = 0
    step = x, torch.randint(classes, (21, 1)), shares, torch.rand(1, 9, classes).argsort()[..., :2].contiguous()
    ours = compiled.CompiledStack(weights.clone(), text, 0.1, None, compiled.kernel_for(CPU, precision))
    return ours, TorchStack(weights.clone(), text, hinge, None), step


@pytest.mark.parametrize(("classes", "width"), [(2, 5), (7, 16), (133, 70)])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_steps_equal_torchs(precision, classes, width):
    ours, theirs, step = both_stacks(precision, classes, width)
    start, closeness = ours.weights.clone(), {"float32": 1e-4, "bfloat16": 2e-2}[precision]
    for _ in range(5):
        losses = [torch.cat(stack._step(1e-3, *step), dim=1) for stack in (ours, theirs)]
        assert_close(*losses, atol=closeness, rtol=closeness)
    for own, its in zip(ours._moments, theirs._moments, strict=True):
        assert (own - its).norm() < closeness * its.norm()
    moves = [(stack.weights - start).flatten() for stack in (ours, theirs)]
    assert cosine_similarity(*moves, dim=0) > 1 - closeness
    assert abs(moves[0].norm() / moves[1].norm() - 1) < closeness
    assert torch.equal(ours._copy, ours.weights[0].T.to(ours._copy.dtype))


@pytest.mark.parametrize("place", [1, 3], ids=["label", "pair"])
@pytest.mark.parametrize("wrong", [-1, 7])
def test_a_class_out_of_range_is_an_error(place, wrong):
    ours, _, step = both_stacks("float32", 7, 16)
    step[place].view(-1)[-1] = wrong
    with pytest.raises(IndexError, match="beyond the 7"):
        ours._step(1e-3, *step)


def test_divergence_is_still_noticed():
    with pytest.raises(RapfError, match="diverged"):
        trained("rapf", splits()[0], lr=1e30, epochs=3)


def test_it_is_compiled_once_and_then_needs_no_compiler(folder, monkeypatch):
    assert compiled.kernel_for(CPU, "float32")
    assert [path.suffix for path in folder.iterdir()] == [".so"]
    compiled._compiled.cache_clear()
    monkeypatch.setenv("PATH", "")
    assert compiled.kernel_for(CPU, "float32")


def test_it_is_compiled_where_it_cannot_be_kept(folder, monkeypatch):
    monkeypatch.setattr(compiled, "_FOLDER", folder / "out of reach")
    assert compiled.kernel_for(CPU, "float32")
    assert not folder.exists()


def test_a_callers_autocast_does_not_reach_it(monkeypatch):
    monkeypatch.setattr(products, "_is_amd_with_avx512", lambda: False)
    rows, (plain, within) = splits()[0].select([0, 1]), (new_learner("rapf", precision="float32") for _ in range(2))
    plain.learn(rows)
    with torch.autocast("cpu"):
        within.learn(rows)
    assert torch.equal(within.learner.adapter.weight, plain.learner.adapter.weight)


@pytest.mark.parametrize("compiler", [None, "exit 1", 'while [ "$1" != -o ]; do shift; done; echo junk > "$2"'])
def test_training_needs_no_working_compiler(folder, monkeypatch, tmp_path, compiler):
    train, params = splits(noise=1.5)[0], {"alpha": 1.1, "replay": 50, "precision": "float32"}
    expected = trained("rapf", train, **params).learner.adapter.weight
    if compiler:
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{compiler}\n")
        (tmp_path / "cc").chmod(0o755)
    monkeypatch.setattr(compiled, "_FOLDER", folder / "empty")
    monkeypatch.setenv("PATH", str(tmp_path))
    compiled._compiled.cache_clear()
    assert compiled.kernel_for(CPU, "float32") is None
    assert_close(trained("rapf", train, **params).learner.adapter.weight, expected, atol=1e-4, rtol=0)


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("RAPF_KERNEL", "0")
    assert compiled.kernel_for(CPU, "float32") is None


@pytest.mark.parametrize(("old", "new", "counts"), [(b"1e-8f", b"1e-7f", True), (b"Eq. 2 for", b"Loss of", False)])
def test_its_code_is_part_of_a_results_identity(monkeypatch, old, new, counts):
    before, source = identity.built_in_code("rapf"), identity.SOURCES_AT_IMPORT[compiled._SOURCE]
    assert old in source
    monkeypatch.setitem(identity.SOURCES_AT_IMPORT, compiled._SOURCE, source.replace(old, new))
    monkeypatch.setattr(identity, "_sources", lambda: identity.SOURCES_AT_IMPORT)
    assert (identity.built_in_code("rapf") != before) == counts
