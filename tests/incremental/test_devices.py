"""Every method on a simulated device: no tensor is left on the wrong one, and the answers are the CPU's."""

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, blobs, splits
from learners import ON_FEATURES, SMALL, new_learner, trained
from simulated_device import DEVICE, WrongDevice, simulated_device

import rapf
from rapf import devices
from rapf.classifier.corrections import has_step
from rapf.incremental.methods import find_method
from rapf.incremental.rapf import definition
from rapf.incremental.trainer import learn_together

STORED = REPOSITORY / "tests/release/stored"
EXAMPLES = "ideas.py:Distilled", "ideas.py:Averaged", "ideas.py:Prototypes", "mlp_adapter.py:MLP"
SHORT = {"epochs": 2, "replay": 20, "alpha": 1.1, "lr": 0.02, "precision": "float32"}
PARAMS = SMALL | dict.fromkeys(["rapf", *EXAMPLES], SHORT) | {"ideas.py:Prototypes": {}}
PARAMS |= {"proof": {"epochs": 1}, "joint": {"c": 1.0}}
LIKE_MPS = ["cholesky", "qr", "eigh", "svd", "solve", "inv", "lu"], [torch.float64]
on_each_kind = pytest.mark.parametrize("lacks", [(), LIKE_MPS], ids=["cuda", "mps"])
MISTAKES = {
    "a sum": lambda x: x + torch.ones(3),
    "a product": lambda x: torch.eye(3) @ x,
    "joining": lambda x: torch.cat([x, torch.ones(1, 3)]),
    "a module": lambda x: torch.nn.Linear(3, 3)(x),
    "rows of the CPU": lambda x: torch.ones(3)[x[0].long()],
    "index_select": lambda x: x.index_select(0, torch.tensor([0])),
    "a total on the CPU": lambda x: torch.tensor(0.0).add_(x.sum()),
    "a generator": lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_simulation_raises_where_a_gpu_would(mistake, inference):
    with simulated_device(), torch.inference_mode(inference):
        MISTAKES[mistake](torch.ones(3, 3))
        with pytest.raises(WrongDevice):
            MISTAKES[mistake](torch.ones(3, 3, device=DEVICE))


def test_the_simulation_allows_what_a_gpu_does():
    with simulated_device():
        x = torch.tensor([1.0, 2.0, 3.0], device=DEVICE)
        x[:1] = torch.tensor([5.0])
        assert (x[torch.tensor([0, 2])] * torch.tensor(2.0)).cpu().numpy().tolist() == [10, 6]


def test_the_simulation_refuses_chosen_operations_and_dtypes():
    with simulated_device(["cholesky", "qr", "eigh"], [torch.float64]):
        on_cpu, on_device = torch.eye(3), torch.eye(3, device=DEVICE)
        assert on_device.sqrt().sum() == 3  # "qr" is no word of its name
        for operation in torch.linalg.cholesky, torch.linalg.qr, torch.linalg.eigh, torch.Tensor.double:
            operation(on_cpu)
            with pytest.raises((NotImplementedError, TypeError), match="simulated device has no"):
                operation(on_device)


def test_the_cpu_stands_in_with_gradients_but_never_for_a_change_in_place():
    with simulated_device(["cumsum"]) as simulation, devices.cpu_fallback(DEVICE):
        x = torch.ones(3, device=DEVICE, requires_grad=True)
        x.cumsum(0).sum().backward()
        assert x.grad.tolist() == [3, 2, 1]
        with pytest.raises(NotImplementedError):
            x.detach().cumsum_(0)
        assert torch.linalg.cholesky_ex(torch.eye(2, device=DEVICE)).L.device == DEVICE
        assert torch.linalg.qr(torch.eye(2)).Q.is_cpu
    assert not any("cholesky" in name for name in simulation.operations)


class Forgetful(rapf.RAPF):
    def fuse(self, old, new):
        return torch.lerp(old, new, torch.full(old.shape, 0.5))


def test_a_method_that_leaves_a_tensor_on_the_cpu_is_caught(make_cache):
    options = {"method": Forgetful, "increment": 3, "save": False, **SHORT}
    rapf.run(make_cache(), device="cpu", **options)
    with simulated_device(), pytest.raises(WrongDevice, match="lerp"):
        rapf.run(make_cache(), device=str(DEVICE), **options)


def named(method):
    return str(REPOSITORY / "examples" / method) if method in EXAMPLES else method


@on_each_kind
@pytest.mark.parametrize("method", [*ON_FEATURES, *EXAMPLES])
def test_an_experiment_gives_the_cpus_accuracies(make_cache, method, lacks):
    cache = make_cache(arrays=blobs(noise=1))

    def accuracies(device):
        options = {"orders": 2, "seed": [0, 1], "increment": 3, "validation": 0.2, "workers": 1}
        results = rapf.sweep(cache, method=named(method), device=device, params=PARAMS.get(method), **options)
        assert not results.failed
        return results.to_frame("task")["accuracy"].to_numpy()

    with simulated_device(*lacks) as simulation:
        found = accuracies(str(DEVICE))
    assert simulation.operations["argmax"] >= 16  # four runs of two tasks, on validation and test rows
    assert found == pytest.approx(accuracies("cpu"))


@on_each_kind
@pytest.mark.parametrize("method", [*ON_FEATURES, *EXAMPLES])
def test_a_classifier_learns_saves_loads_and_predicts(method, lacks, monkeypatch):
    monkeypatch.setattr(definition, "has_bfloat16", lambda device: False)  # a model that is opened chooses anew
    arrays = blobs()

    def cache(first):
        rows = {split: arrays[f"{split}_y"] // 3 == first // 3 for split in ("train", "test")}
        parts = [part for s in rows for part in (arrays[f"{s}_x"][rows[s]], arrays[f"{s}_y"][rows[s]] - first)]
        classes = {key: arrays[key][first : first + 3] for key in ("text", "names")}
        return rapf.cache_from_arrays(*parts, **classes, aligned=True, dataset=str(first))

    def predictions(device):
        options = {"method": named(method), "device": device}
        classifier = rapf.Classifier(params=PARAMS.get(method, {}), **options)
        for first in 0, 3:
            classifier.learn(cache(first))
            classifier.save(f"{device}.h5")
            classifier = rapf.Classifier.load(f"{device}.h5", **options)
        return [prediction.label for prediction in classifier.predict(arrays["test_x"])]

    with simulated_device(*lacks) as simulation:
        found = predictions(str(DEVICE))
    assert simulation.operations
    assert found == predictions("cpu")


@pytest.mark.parametrize("method", [name for name in ON_FEATURES if has_step(find_method(name).load(), "forget_rows")])
def test_a_classifier_is_corrected_and_scored_alike_on_mps(method):
    arrays = blobs()

    def cache(rows):
        parts = arrays["train_x"][rows], arrays["train_y"][rows], arrays["test_x"], arrays["test_y"]
        return rapf.cache_from_arrays(*parts, text=arrays["text"], names=arrays["names"], aligned=True)

    def outcome(device):
        classifier = rapf.Classifier(method=method, device=device, params=PARAMS.get(method, {}))
        for rows in slice(0, 40), slice(40, 80), slice(80, 120):
            classifier.learn(cache(rows))
        classifier.forget(cache(slice(40, 80)), classes="class 0")
        classifier.rename("class 1", "class 2", merge=True)
        confidences = [prediction.confidence for prediction in classifier.predict(arrays["test_x"])]
        return [classifier.evaluate(cache(slice(None))).accuracy, *confidences]

    with simulated_device(*LIKE_MPS):
        found = outcome(str(DEVICE))
    assert found == pytest.approx(outcome("cpu"), abs=1e-3)


@pytest.mark.parametrize("model", sorted(STORED.glob("models/*.h5")), ids=lambda path: path.stem)
def test_a_model_of_the_release_answers_alike_on_mps(model):
    def confidences(device):
        classifier = rapf.Classifier.load(model, device=device)
        return [prediction.confidence for prediction in classifier.predict(STORED / "first.h5")]

    with simulated_device(*LIKE_MPS):
        found = confidences(str(DEVICE))
    assert found == pytest.approx(confidences("cpu"), abs=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {"sampler": "napa"}, {"sampler": "pass"}, {"pairs": "random", "hinge": "euclidean"}, {"hinge_rows": 0},
        {"alpha": "auto", "shrinkage": "on", "fusion": "plain"},
    ],
)  # fmt: skip
def test_the_variants_of_rapf_reach_the_cpus_weights(params):
    train = splits(rows=10)[0]
    with simulated_device(*LIKE_MPS):
        trainer = trained("rapf", train, device=DEVICE, **SHORT | params)
        weight, diagnosis = trainer.learner.adapter.weight.cpu(), trainer.diagnosis()
    expected = trained("rapf", train, **SHORT | params)
    torch.testing.assert_close(weight, expected.learner.adapter.weight, atol=1e-4, rtol=0)
    assert diagnosis.warnings == expected.diagnosis().warnings


def test_a_stack_in_bfloat16_learns_as_in_float32(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    train = splits()[0]
    with simulated_device():
        narrow, wide = (
            trained(
                "rapf", train, device=DEVICE, **SHORT | {"precision": name, "lr": 1e-3}
            ).learner.adapter.weight.cpu()
            for name in ("bfloat16", "float32")
        )
    assert 0 < (narrow - wide).abs().mean() < 2e-4


def test_no_step_waits_for_the_device():
    train, counts = splits()[0], []
    for batch_size in 60, 10:
        with simulated_device() as simulation:
            trainers = [new_learner("rapf", seed, DEVICE, batch_size=batch_size, **SHORT) for seed in range(3)]
            for classes in [0, 1, 2], [3, 4, 5]:
                learn_together(dict.fromkeys(trainers, train.select(classes)))
        counts.append((simulation.operations["_log_softmax"], simulation.transfers))
    assert [steps for steps, _ in counts] == [4, 24]
    assert counts[0][1] == counts[1][1] > 0
