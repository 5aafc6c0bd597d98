"""What holds for all the built-in methods on images, and for the example."""

import re
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import timm
import torch
from helpers import REPOSITORY, image_tree
from huggingface_hub import hf_hub_download
from image_methods import tiny_cache
from simulated_device import DEVICE, simulated_device
from toy_runs import PROMPTED, TASKS, WITH_EXEMPLARS, Toy, are_equal, quick, weights_of

import rapf
from rapf.experiment.options import one_setting
from rapf.experiment.plan import Planner
from rapf.experiment.spec import Experiment
from rapf.incremental.backbone import toy as toy_module
from rapf.incremental.backbone.finetune import Finetune
from rapf.incremental.backbone.images import ImageSource
from rapf.incremental.backbone.inputs import ImageInputs
from rapf.incremental.backbone.workload import TaskSize
from rapf.incremental.methods import IMAGE_METHODS, find_method
from rapf.incremental.trainer import Trainer

every_method = pytest.mark.parametrize("method", IMAGE_METHODS)
LORA, CPU = REPOSITORY / "examples/lora.py", torch.device("cpu")
TWO_BLOCKS = {"coda": {"blocks": 2}, "dualprompt": {"general_blocks": 1, "expert_blocks": 1}}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tiny_cache(tmp_path_factory.mktemp("images"))


@every_method
def test_it_keeps_the_contract(method):
    """So it repeats, follows its labels, can be saved, and scores an image whatever its batch."""
    rapf.check_method(method, quick(method), epochs=1)


@every_method
def test_it_reads_no_old_image_but_its_exemplars_and_makes_the_steps_that_it_announces(method, monkeypatch):
    toy, read, trained, picture = Toy(method, batch_size=4), set(), [], ImageSource.picture
    monkeypatch.setattr(ImageSource, "picture", lambda source, row: read.add(row) or picture(source, row))
    toy.inputs._sources["train"].on_batch = lambda images, is_training: trained.append(images * is_training)
    for number, classes in enumerate(TASKS):
        kept = {row for images in getattr(toy.learner, "kept", {}).values() for row in images._rows.tolist()}
        assert len(kept) == (4 * number if method in WITH_EXEMPLARS else 0)
        read.clear()
        trained.clear()
        toy.learn()
        assert read == kept | set(np.flatnonzero(np.isin(toy.train.labels, classes)).tolist())
        size = TaskSize(number, 8, 8 * number, 2 * number + 2, 2 * number, len(TASKS))
        assert sum(trained) == toy.learner.workload(size).images
    assert toy.learner.keeps_rows == (method in WITH_EXEMPLARS)

    # What it takes from the cache, or remembers, is what the pixels would give, one at a time too.
    alone = torch.cat([toy.learner.scores(pixels[None]) for pixels in toy.pixels[:4]])
    assert torch.allclose(toy.trainer.scores(toy.images)[:4], alone, atol=1e-4)
    is_pretrained = are_equal(weights_of(toy.learner.model.networks[0]), weights_of(toy.pretrained))
    assert is_pretrained == (method in [*PROMPTED, "adam-adapter"])


@every_method
def test_a_run_that_is_stopped_after_each_task_ends_as_an_unbroken_one(method, cache):
    options = {"method": method, "increment": 2, "device": "cpu", "params": quick(method) | TWO_BLOCKS.get(method, {})}
    (unbroken,) = rapf.run(cache, save=False, **options).runs
    learn, learned = Trainer.record, []

    def record(trainer, rows, task):
        if learned:
            raise KeyboardInterrupt
        learned.append(task.number)
        learn(trainer, rows, task)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "record", record)
        for number in range(2):
            with pytest.raises(KeyboardInterrupt):
                rapf.run(cache, **options)
            assert learned.pop() == number
        (resumed,) = rapf.run(cache, **options).runs
    assert resumed.tasks == unbroken.tasks
    assert np.array_equal(resumed.by_task().confidences, unbroken.by_task().confidences, equal_nan=True)


@every_method
def test_it_runs_on_a_simulated_gpu(method, cache):
    options = {"method": method, "increment": 3, "params": quick(method) | TWO_BLOCKS.get(method, {}), "save": False}
    with simulated_device():
        (found,) = rapf.run(cache, device=str(DEVICE), **options).runs
    (expected,) = rapf.run(cache, device="cpu", **options).runs
    assert [task.get("loss", 0) for task in found.tasks] == pytest.approx(
        [t.get("loss", 0) for t in expected.tasks], rel=0.02
    )


@every_method
def test_mixed_precision_changes_only_the_rounding(method, monkeypatch):
    monkeypatch.setattr("rapf.devices.has_bfloat16", lambda _: True)
    exact, mixed = (Toy(method, precision=precision, lr=1e-3).learn(2) for precision in ("float32", "bfloat16"))
    exact, mixed = (toy.trainer.scores(toy.images) for toy in (exact, mixed))
    assert mixed.dtype == torch.float32
    assert 0 < (mixed - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("method", ["finetune", "slca", *WITH_EXEMPLARS])
def test_a_method_that_needs_no_attention_takes_a_resnet(method, monkeypatch):
    def resnet(*_, **__):
        return timm.create_model("test_resnet", num_classes=0, output_stride=8)

    monkeypatch.setattr(toy_module, "VisionTransformer", resnet)
    toy = Toy(method, epochs=1).learn()
    first, weights = toy.learner.model, weights_of(toy.learner.model.networks)
    toy.trainer.restore(toy.learn().trainer.save(), toy.trainer.ids, toy.trainer.history)
    assert are_equal(weights_of(first.networks), weights)  # batch norm's statistics too
    assert torch.allclose(toy.trainer.scores(toy.images)[:1], toy.learner.scores(toy.pixels[:1]), atol=1e-3)


@pytest.mark.parametrize(
    ("dataset", "expected"), [("cifar100", (20, 48, 0.01, 5e-4)), ("imagenet-r", (10, 16, 0.05, 5e-3))]
)
def test_a_datasets_preset_gives_its_published_settings(cache, caplog, dataset, expected):
    setting = one_setting(rapf.load_cache(cache), "adam-adapter", 1, (), (), 0, None, None, increment=2)
    tasks = SimpleNamespace(sizes=None, base=0, increment=10)
    preset = Planner(Experiment(settings=[setting]), None)._preset(replace(setting, preset=dataset), tasks)
    kind = setting.method.load()
    learner = kind(**kind.presets[preset])
    assert (learner.epochs, learner.batch_size, learner.lr, learner.weight_decay) == expected
    assert "released no settings" not in caplog.text


def test_a_subclasss_own_scores_are_used():
    class Doubled(Finetune):
        def scores(self, x):
            return 2 * super().scores(x)

    plain, doubled = Toy("finetune").learn(), Toy(Doubled, **quick("finetune")).learn()
    assert torch.allclose(doubled.trainer.scores(doubled.images), 2 * plain.trainer.scores(plain.images), atol=1e-5)


def test_the_lora_example_keeps_the_contract_and_trains_only_its_updates():
    rapf.check_method(f"{LORA}:Lora", epochs=1)
    inputs, train, _ = toy_module.toy_images()
    trainer = Trainer(find_method(f"{LORA}:Lora"), {}, 0, CPU, 1, inputs)
    trainer.learn(train)
    weights = weights_of(trainer.learner.network)
    kept = {name.replace(".layer.", "."): each for name, each in weights.items() if not re.search("up|down", name)}
    assert are_equal(kept, weights_of(inputs.pretrained))
    assert [bool(each.any()) for name, each in weights.items() if ".up." in name] == [True] * 6


def test_the_sweep_in_the_lora_examples_docstring_runs(cache, cli):
    shutil.copy(LORA, "lora.py")
    command = re.search("^rapf (sweep .*)", LORA.read_text(), re.MULTILINE)[1]
    assert cli(*shlex.split(command), "--cache", cache, "--workers=1").code == 0
    assert len(rapf.load_results().summaries) == 3


@pytest.fixture(scope="module")
def default_clip(tmp_path_factory):
    repository = open_clip.get_pretrained_cfg("ViT-B-16", "openai")["hf_hub"].rstrip("/")
    try:
        hf_hub_download(repository, "open_clip_model.safetensors")
    except OSError as error:
        pytest.skip(f"{repository} is not served here: {error}")
    folder = tmp_path_factory.mktemp("clip")
    for split in "train", "test":
        image_tree(folder / split, dict.fromkeys(["ant", "bee", "cat"], 1), seed=len(split))
    cache = rapf.load_cache(rapf.extract_features(folder, out=folder / "clip.h5", device="cpu"))
    return cache, ImageInputs.of(cache, None, CPU)


@pytest.mark.hub
def test_each_takes_a_few_steps_on_the_default_clip(default_clip):
    cache, inputs = default_clip
    for method in IMAGE_METHODS:
        params = {"epochs": 1} | ({"exemplars": 1} if method in WITH_EXEMPLARS else {})
        trainer = Trainer(find_method(method), params, 0, CPU, 2, inputs)
        trainer.learner.check_backbone(inputs.pretrained)
        for classes in [0, 1], [2]:
            trainer.learn(cache.train.select(classes))
        assert 0 < trainer.history[0]["loss"] < 20, method
        assert trainer.scores(inputs.images(cache.test)[:1]).isfinite().all(), method
