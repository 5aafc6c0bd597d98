"""The compiled kernel takes the steps that torch does, and training goes on without it."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from helpers import splits
from learners import new_learner, trained
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

import rapf
from rapf import RAPF, RapfError, devices, kernels
from rapf.incremental.learner import Learning
from rapf.incremental.methods import find_method
from rapf.incremental.rapf import stack
from rapf.incremental.rapf.adapter import Adam
from rapf.incremental.rapf.steps import KernelSteps, Step, TorchSteps
from rapf.incremental.rapf.whole_step import WholeSteps, whole_step_library

pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and shutil.which("cc") and torch.backends.cpu.get_cpu_capability().startswith("AVX")),
    reason="the kernel is compiled only on Linux, with a C compiler and AVX2",
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the kernel is kept, as in a fresh installation."""
    monkeypatch.setattr(kernels, "_FOLDER", tmp_path / "kept")
    kernels._compiled.cache_clear()
    yield tmp_path / "kept"
    kernels._compiled.cache_clear()


def kernel():
    return whole_step_library()


@pytest.mark.parametrize(("classes", "width"), [(2, 5), (7, 16), (133, 70)])
@pytest.mark.parametrize(("precision", "most_cached"), [("float32", 10**9), ("float32", 0), ("bfloat16", 0)])
def test_steps_equal_torchs(precision, most_cached, classes, width, monkeypatch):
    monkeypatch.setattr(stack, "_MOST_CACHED", most_cached)
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)  # emulated, where the CPU lacks it
    train, closeness = splits(classes=classes, width=width, rows=3)[0], {"float32": 1e-4, "bfloat16": 2e-2}[precision]
    moves, losses = [], []
    for switch in "1", "0":
        monkeypatch.setenv("RAPF_KERNEL", switch)
        trainer = new_learner("rapf", precision=precision, alpha=2, replay=5, epochs=3, fusion="none")
        for task in range(classes // 2), range(classes // 2, classes):
            trainer.learn(train.select(task))
        moves.append((trainer.learner.adapter.weight - RAPF().make_adapter(width, width).weight).flatten())
        losses.append(trainer.figures["losses"])
    assert_close(*losses, atol=closeness, rtol=closeness)
    assert cosine_similarity(*moves, dim=0) > 1 - closeness
    assert abs(moves[0].norm() / moves[1].norm() - 1) < closeness


def weights_after_a_task(steps, rows, outputs, classes, hinge_rows):
    """Train on rows of 77 numbers, none of whose sizes fills its last tile."""
    random = torch.Generator().manual_seed(0)
    learner, table = RAPF(precision="float32"), torch.randn(50, 77, generator=random)
    learner.adapter = learner.make_adapter(77, outputs)
    learner.text = normalize(torch.randn(classes, outputs, generator=random))
    with torch.no_grad():
        taking, losses = steps(learner), torch.empty(3, 1, rows + hinge_rows)
        for its_losses in losses:
            drawn = (50, rows + hinge_rows), (classes, rows), (classes - 1, hinge_rows)
            places, labels, old = (torch.randint(most, (1, count), generator=random) for most, count in drawn)
            pairs, fractions = torch.stack([old, old + 1], dim=2), torch.full_like(its_losses, 1 / rows)
            taking.take(table, Step(places, labels, pairs, fractions, its_losses), {0: 1e-3})
    return taking.weights, losses


@pytest.mark.parametrize("sizes", [(1, 3, 2, 0), (6, 64, 32, 6), (7, 200, 33, 4), (130, 129, 97, 1)], ids=str)
@pytest.mark.parametrize("instructions", ["AVX2", "its own"])
def test_a_whole_step_equals_torchs_at_any_shape_and_on_any_threads(sizes, instructions, monkeypatch):
    if instructions == "AVX2":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    found = []
    for threads in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(weights_after_a_task(lambda learner: WholeSteps(learner, kernel()), *sizes))
    assert_close(*found, atol=0, rtol=0)
    assert_close(found[0], weights_after_a_task(lambda learner: TorchSteps([learner]), *sizes), atol=5e-5, rtol=1e-4)


def test_float32_takes_whole_steps_unless_they_are_large_or_the_compiler_lacks_openmp(monkeypatch):
    learner = trained("rapf", splits()[0], precision="float32", epochs=1).learner
    assert type(stack.quickest_steps([learner], rows=200)) is WholeSteps
    assert type(stack.quickest_steps([learner], rows=200_000)) is KernelSteps
    monkeypatch.setattr(stack, "whole_step_library", lambda: None)
    assert type(stack.quickest_steps([learner], rows=200)) is KernelSteps


@pytest.mark.parametrize("place", ["label", "pair"])
@pytest.mark.parametrize("wrong", [-1, 4])
def test_a_class_out_of_range_is_an_error(place, wrong):
    trainer, rows = new_learner("rapf", pairs="none", epochs=1), splits()[0]
    trainer.learn(rows.select([0, 1]))
    task = trainer.task_of(rows.select([2, 3]))
    if place == "label":
        task.y[-1] = wrong
    else:
        trainer.learner.neighbours = torch.tensor([[0, wrong]])
    with pytest.raises(IndexError, match="beyond the 4"):
        RAPF.learn_many([Learning(trainer.learner, task, lambda _: nullcontext())])


def test_whole_steps_take_an_adapter_and_text_of_any_dtype():
    def in_float64(learner):
        learner.adapter, learner.text = learner.adapter.double(), learner.text.double()
        return WholeSteps(learner, kernel())

    expected = weights_after_a_task(lambda learner: WholeSteps(learner, kernel()), 7, 20, 5, 2)
    assert_close(weights_after_a_task(in_float64, 7, 20, 5, 2), expected, atol=0, rtol=0)


@pytest.mark.parametrize("widths", [(4000, 20), (77, 300)])
def test_whole_steps_refuse_an_adapter_of_another_shape(widths):
    def misfit(learner):
        learner.adapter = learner.make_adapter(*widths)
        return WholeSteps(learner, kernel())

    with pytest.raises(ValueError, match=r"need \(20, 77\)"):
        weights_after_a_task(misfit, 7, 20, 5, 2)


def test_divergence_is_still_noticed():
    with pytest.raises(RapfError, match="diverged"):
        trained("rapf", splits()[0], lr=1e30, epochs=3)


def test_it_is_compiled_once_and_then_needs_no_compiler(folder, monkeypatch):
    assert kernel()
    assert [path.suffix for path in folder.iterdir()] == [".so"]
    kernels._compiled.cache_clear()
    monkeypatch.setenv("PATH", "")
    assert kernel()


def test_it_is_compiled_where_it_cannot_be_kept(folder, monkeypatch):
    monkeypatch.setattr(kernels, "_FOLDER", folder / "out of reach")
    assert kernel()
    assert not folder.exists()


def test_a_callers_autocast_does_not_reach_it(monkeypatch):
    monkeypatch.setattr(devices, "_is_amd_with_avx512", lambda: False)
    rows, (plain, within) = splits()[0].select([0, 1]), (new_learner("rapf", precision="float32") for _ in range(2))
    plain.learn(rows)
    with torch.autocast("cpu"), devices.one_thread():
        within.learn(rows)
    assert torch.equal(within.learner.gaussians[0].factor, plain.learner.gaussians[0].factor)
    assert torch.equal(within.learner.adapter.weight, plain.learner.adapter.weight)


@pytest.mark.parametrize("compiler", [None, "exit 1", 'while [ "$1" != -o ]; do shift; done; echo junk > "$2"'])
def test_training_needs_no_working_compiler(folder, monkeypatch, tmp_path, compiler):
    train, params = splits(noise=1.5)[0], {"alpha": 1.1, "replay": 50, "precision": "float32"}
    expected = trained("rapf", train, **params).learner.adapter.weight
    if compiler:
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{compiler}\n")
        (tmp_path / "cc").chmod(0o755)
    monkeypatch.setattr(kernels, "_FOLDER", folder / "empty")
    monkeypatch.setenv("PATH", str(tmp_path))
    kernels._compiled.cache_clear()
    assert kernel() is None
    assert_close(trained("rapf", train, **params).learner.adapter.weight, expected, atol=1e-4, rtol=0)


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("RAPF_KERNEL", "0")
    assert kernel() is None


@pytest.mark.parametrize(("old", "new", "counts"), [(b"1e-8f", b"1e-7f", True), (b"Eq. 2 for", b"Loss of", False)])
def test_its_code_is_part_of_a_results_identity(old, new, counts):
    shutil.copytree(Path(rapf.__file__).parent, "rapf", ignore=shutil.ignore_patterns("__pycache__"))
    source = Path("rapf/incremental/rapf/kernel.c")
    assert old in source.read_bytes()
    source.write_bytes(source.read_bytes().replace(old, new))
    program = "from rapf.incremental.methods import find_method; print(find_method('rapf').code)"
    code = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.strip()
    assert (code != find_method("rapf").code) == counts


@pytest.mark.parametrize("later", [{}, {"lr": 0.001}, {"weight_decay": 0.5}, {"betas": (0.5, 0.9)}], ids=str)
def test_adam_takes_torchs_steps_with_any_settings(later):
    start, *gradients = torch.randn(6, 5, 7, generator=torch.Generator().manual_seed(0))
    weights = [torch.nn.Parameter(start.clone()) for _ in range(2)]
    for weight, kind in zip(weights, (Adam, torch.optim.Adam), strict=True):
        optimiser = kind([weight], lr=0.1, fused=True)
        for step, gradient in enumerate(gradients):
            weight.grad = gradient.clone()
            optimiser.param_groups[0].update(later if step == 3 else {})
            optimiser.step()
    assert_close(*weights)
