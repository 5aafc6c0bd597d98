"""Methods on images: they run as the others do, are checked before any training, and resume."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import weakref
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import image_methods
import numpy as np
import pytest
import torch
from helpers import image_tree, save_image
from image_methods import Means, Tuned, save_tiny_vit, tiny_cache
from simulated_device import DEVICE, simulated_device

import rapf
from rapf import RapfError
from rapf.experiment import checkpoints, dispatch, preflight, run, training
from rapf.experiment.options import one_setting
from rapf.experiment.spec import Experiment
from rapf.incremental.backbone import images
from rapf.incremental.backbone.inputs import ImageInputs
from rapf.incremental.scenario import seeded_order
from rapf.parallel import Spawned, Workers

CHECKPOINTS = Path("runs/.checkpoints")
HERE = {"increment": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tiny_cache(tmp_path_factory.mktemp("images"))


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("rapf.incremental.backbone.inputs._TIMED_SECONDS", 0.005)


@pytest.fixture
def learned(monkeypatch):
    """The number of each task that is learned in this process. Ctrl-C is pressed at those that `stops` lists."""
    real, tasks = training.learn_together, type("Tasks", (list,), {"stops": ()})()

    def learn(rows_of, **options):
        if len(tasks) in tasks.stops:
            tasks.stops = ()
            raise KeyboardInterrupt
        tasks.extend(len(trainer.history) for trainer in rows_of)
        real(rows_of, **options)

    monkeypatch.setattr(training, "learn_together", learn)
    return tasks


@pytest.fixture
def bars(monkeypatch):
    """Each progress bar's total, and its steps."""
    found = {}

    @contextmanager
    def progress(_label, total, unit):
        found[unit] = total, (steps := [])
        yield lambda step: step and steps.append(step)

    monkeypatch.setattr(run, "progress", progress)
    return found


def timeless(runs):
    return [replace(each, seconds=0) for each in runs]


def runs_in(folder):
    return timeless(map(rapf.load_result, sorted(Path(folder).glob("*.json"))))


def interrupt(learned, after, call):
    learned.stops = [len(learned) + after]
    with pytest.raises(KeyboardInterrupt):
        call()
    learned.clear()


class OnFeatures(Means):
    inputs = "features"

    def learn(self, task):
        self.network = torch.nn.Identity()
        self.means += [rows.mean(dim=0) for rows in task.by_class()]


@pytest.mark.parametrize("protocol", [{}, {"shots": 3}, {"imbalance": 2, "label_noise": 0.2}], ids=str)
def test_pixels_give_the_answers_that_the_cached_features_give(cache, protocol):
    rapf.sweep(cache, method=[Means, OnFeatures], orders=2, validation=0.25, workers=1, **HERE, **protocol)
    runs = sorted(runs_in("runs"), key=lambda each: (each.method, each.order))
    assert len(runs) == 4
    for on_images, on_features in zip(runs[:2], runs[2:], strict=True):
        for name in "order", "correct", "validation", "train_rows", "predictions":
            assert getattr(on_images, name) == getattr(on_features, name)
        assert np.array_equal(on_images.by_task().classes, on_features.by_task().classes)
    assert not CHECKPOINTS.exists()


def test_rows_that_were_selected_in_memory_keep_their_images(cache):
    whole = rapf.load_cache(cache)
    shuffled = replace(whole, train=whole.train.take(np.arange(36)[::-2]))
    inputs = ImageInputs.of(shuffled, None, torch.device("cpu"))
    rows = shuffled.train.select([4, 1])
    assert inputs.images(rows).map(inputs.pretrained).numpy() == pytest.approx(rows.features, abs=1e-4)


def test_a_joined_cache_turns_only_the_images_that_extraction_turned(cache, tmp_path, monkeypatch):
    for name in "ab":
        image_tree(tmp_path / name, {"x": 3, "y": 3}, seed=ord(name))
    parts = [rapf.extract_features(name, out=f"{name}.h5", model=cache.parent / "vit", device="cpu") for name in "ab"]
    joined = rapf.load_cache(rapf.concat_caches(parts, "joined.h5"))
    inputs, turned = ImageInputs.of(joined, None, torch.device("cpu")), {}
    folder, named = joined.provenance.places
    object.__setattr__(joined.provenance, "places", (folder, replace(named, benchmark="cub200")))
    monkeypatch.setattr(images, "try_decode", lambda item, upright: turned.update({item.key: upright}))
    for row in range(len(joined.train.labels)):
        inputs._sources["train"].picture(row)
    assert {(key[0], upright) for key, upright in turned.items()} == {("1", True), ("2", False)}


def test_a_killed_run_resumes_to_the_unbroken_result(cache, cli, learned, monkeypatch):
    command = "run", "--cache", cache, "--method", f"{image_methods.__file__}:Tuned", "--increment", 2, "--orders", 2
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    last_task = {"KILLED_AT": f"{'abcdef'[seeded_order(6, 1)[4]]} 2", "PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-m", "rapf", *map(str, command)], env=os.environ | last_task, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert len(runs_in("runs")) == 1
    (state,) = CHECKPOINTS.glob("*/state.h5")
    facts, _ = checkpoints.Checkpoint(Path("runs"), state.parent.name).read()

    resumed = cli(*command)
    assert (resumed.code, learned) == (0, [2])
    assert "resumes after task 2 of 3" in resumed.err
    assert not CHECKPOINTS.exists()
    assert rapf.load_result(f"runs/{state.parent.name}.json").seconds > facts["seconds"] > 0
    assert cli(*command, "--runs-dir", "unbroken").code == 0
    assert runs_in("runs") == runs_in("unbroken")  # with the hash of every task's predictions and confidences


def test_a_sweep_resumes_with_its_validation_rows_and_its_time(cache, learned, bars):
    options = {"method": Tuned, "validation": 0.25, **HERE}
    rapf.sweep(cache, runs_dir="unbroken", **options)
    whole, _ = bars["passes"]
    interrupt(learned, 1, lambda: rapf.sweep(cache, **options))
    checkpoint = checkpoints.Checkpoint(Path("runs"), next(CHECKPOINTS.iterdir()).name)
    facts, arrays = checkpoint.read()
    checkpoint.write(facts | {"seconds": 1000}, arrays)
    rapf.sweep(cache, **options)
    assert learned == [1, 2]
    assert runs_in("runs") == runs_in("unbroken")
    assert 1000 < rapf.load_result(next(Path("runs").glob("*.json"))).seconds < 1100
    left, steps = bars["passes"]
    assert sum(steps) == left < whole


@pytest.mark.parametrize("change", ["setting", "libraries", "damage", "name"])
def test_a_checkpoint_serves_its_own_run_alone(cache, learned, monkeypatch, change):
    interrupt(learned, 2, lambda: rapf.run(cache, method=Tuned, **HERE))
    (state,), epochs = CHECKPOINTS.glob("*/state.h5"), 1 if change in ("setting", "name") else 2
    if change == "libraries":
        monkeypatch.setattr(checkpoints, "version", lambda name: "0")
    elif change == "damage":
        content = state.read_bytes()
        weights = checkpoints.Checkpoint(Path("runs"), state.parent.name).read()[1]["head._parameters.weight"].tobytes()
        state.write_bytes(content.replace(weights, bytes(len(weights))))
    elif change == "name":
        interrupt(learned, 1, lambda: rapf.run(cache, method=Tuned, epochs=1, **HERE))
        shutil.copy(state, next(other for other in CHECKPOINTS.glob("*/state.h5") if other != state))
    rapf.run(cache, method=Tuned, epochs=epochs, **HERE)
    assert learned == [0, 1, 2]


def test_a_run_is_trained_anew_once_its_command_has_ended_and_a_callback_sees_every_task(cache, learned):
    interrupt(learned, 1, lambda: rapf.run(cache, method=Means, **HERE))
    rapf.run(cache, method=Means, on_task=lambda *_: None, **HERE)
    rapf.run(cache, method=Means, save=False, **HERE)
    rapf.run(cache, method=Means, **HERE)
    rapf.run(cache, method=Means, **HERE)
    assert learned == [0, 1, 2, 0, 1, 2, 1, 2, 0, 1, 2]


def test_a_runs_network_is_freed_before_the_next_run_needs_its_memory(cache):
    networks = []

    def note(learner, _metrics):
        assert not any(network() for network in networks)
        networks.append(weakref.ref(learner.network))

    gc.disable()
    try:
        rapf.run(cache, method=Tuned, orders=2, increment=6, device="cpu", on_task=note)
    finally:
        gc.enable()
    assert len(networks) == 2


class Unsaveable(Means):
    def learn(self, task):
        super().learn(task)
        self.counter = iter(range(3))


def test_a_state_that_cannot_be_saved_costs_only_the_checkpoint(cache, caplog):
    assert len(rapf.run(cache, method=Unsaveable, **HERE).runs[0].accuracy) == 3
    assert "goes on without a checkpoint of task 1. The learner cannot be saved: self.counter" in caplog.text


class Choosy(Means):
    def check_backbone(self, network):
        if len(network.blocks) < 12:
            raise RapfError("It needs 12 blocks.")


class Greedy(Tuned):
    def workload(self, size):
        return rapf.Workload(size.rows, 3, batch=10**12, copies=1)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Choosy, "Choosy: It needs 12 blocks"),
        (Greedy, r"Greedy needs about [\d,.]+ GB of memory, and the machine has .* Lower its batch_size from 8"),
    ],
)
def test_an_unfit_backbone_or_too_little_memory_ends_a_sweep_before_any_training(cache, learned, method, message):
    with pytest.raises(RapfError, match=message):
        rapf.sweep(cache, method=[OnFeatures, Tuned, method], workers=1, **HERE)
    assert not learned
    assert not CHECKPOINTS.exists()


def test_a_search_checks_its_later_settings_first(cache, learned):
    pytest.importorskip("optuna")
    params = {"Tuned.epochs": "1:3", "Greedy.epochs": "1:3"}
    with pytest.raises(RapfError, match="GB of memory"):
        rapf.sweep(cache, method=[Tuned, Greedy], trials=1, params=params, **HERE)
    assert not learned


def test_the_images_and_the_backbone_must_be_the_caches_own(tmp_path, learned):
    cache = tiny_cache(tmp_path)

    def refused(message, **options):
        with pytest.raises(RapfError, match=message):
            rapf.sweep(cache, method=[OnFeatures, Means], workers=1, **HERE, **options)
        assert not learned

    Path("photos").rename("moved")
    refused("--root")
    save_tiny_vit(tmp_path / "vit", seed=1)
    refused("The backbone has changed .* the weights differ", root="moved")
    shutil.rmtree("vit")
    refused("encoder was at .*vit, and is gone", root="moved")
    save_tiny_vit(tmp_path / "vit")
    original = Path("moved/test/c/1.png").read_bytes()
    save_image(Path("moved/test/c/1.png"), seed=99)
    refused("c/1.png", root="moved")
    Path("moved/test/c/1.png").write_bytes(original)
    assert rapf.run(cache, method=Means, root="moved", **HERE).runs[0].correct


def test_what_needs_features_or_keys_is_refused(cache, make_cache):
    with pytest.raises(RapfError, match="has no keys of its images"):
        rapf.run(make_cache(), method=Means, **HERE)
    with pytest.raises(RapfError, match="Leave out --also-score"):
        rapf.run(cache, method=Means, also_score=cache, **HERE)
    with pytest.raises(RapfError, match='Set `inputs = "images"`'):
        rapf.run(cache, method=type("Forgot", (Means,), {"inputs": "features", "__module__": __name__}), **HERE)


def test_the_bar_moves_within_a_task_and_a_long_run_is_announced(cache, bars, caplog, monkeypatch):
    rapf.run(cache, method=Tuned, **HERE)
    total, steps = bars["passes"]
    assert total == sum(steps) == 3 * (2 * 12 * 3) + 8 + 16 + 24  # two epochs of 12 images a task, and the test rows
    assert steps[:5] == [24, 12, 24, 12, 8]
    assert "will take" not in caplog.text
    monkeypatch.setattr(ImageInputs, "seconds_a_pass", lambda self, precision: 7200 / total)
    rapf.run(cache, method=Tuned, orders=2, **HERE)
    assert "These 2 runs on images will take about 4.0 hours on the CPU" in caplog.text


@pytest.mark.parametrize(("workers", "free", "expected"), [(None, 10**12, 1), (4, 10**12, 3), (4, 10**10, 2)])
def test_workers_start_only_if_asked_for_and_as_memory_allows(cache, monkeypatch, workers, free, expected):
    sizes = []
    monkeypatch.setattr(
        Tuned, "workload", lambda self, size: rapf.Workload(1, 3, 1, copies=2e9 / 80_000), raising=False
    )
    for module in dispatch, preflight:
        monkeypatch.setattr(module, "free_memory", lambda: free)
    monkeypatch.setattr(dispatch, "can_fork", lambda: True)
    monkeypatch.setattr(dispatch, "Forked", lambda size: sizes.append(size) or Workers())
    rapf.run(cache, method=Tuned, epochs=1, orders=3, workers=workers, device="cpu", increment=6)
    assert (sizes or [1]) == [expected]


@pytest.mark.skipif(not dispatch.can_fork(), reason="workers are not forked here")
def test_forked_workers_give_the_same_results(cache, monkeypatch):
    monkeypatch.setattr(dispatch, "cores", lambda: 1)
    alone, forked = (rapf.run(cache, method=Tuned, orders=2, workers=n, **HERE).runs for n in (1, 2))
    assert timeless(alone) == timeless(forked)


def test_a_worker_that_shares_no_memory_reports_through_its_checkpoint(cache, bars, monkeypatch):
    class Apart(Workers):
        shares_memory = False

        def map(self, calls, shared=(), waiting=None):
            for number, call in enumerate(calls):
                count = call.keywords["count"]
                yield number, call(*shared, count=lambda steps, count=count: (count(steps), waiting()))

    monkeypatch.setattr(dispatch, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(dispatch.Dispatcher, "_local_workers", lambda *_: Apart())
    rapf.run(cache, method=Tuned, **HERE)
    assert bars["passes"][1][:2] == [24, 12]


def test_a_simulated_gpu_resumes_and_gives_the_cpus_answers(cache, learned):
    options = {"method": Tuned, "increment": 2}
    with simulated_device() as simulation:
        interrupt(learned, 2, lambda: rapf.run(cache, device=str(DEVICE), **options))
        (found,) = rapf.run(cache, device=str(DEVICE), **options).runs
    assert learned == [2]
    assert simulation.operations["argmax"]
    (expected,) = rapf.run(cache, device="cpu", **options).runs
    assert [task["loss"] for task in found.tasks] == pytest.approx([task["loss"] for task in expected.tasks], rel=1e-3)


@pytest.mark.parametrize(
    ("workers", "free", "message"), [(2, 1.5, None), (4, 1.5, "fewer --workers"), (2, 0.5, "GPU has")]
)
def test_each_gpu_must_hold_the_runs_that_it_gets(cache, monkeypatch, workers, free, message):
    """Two GPUs are mocked, and the check runs in this process."""
    setting = one_setting(rapf.load_cache(cache), Tuned, 4, (), (), 0, None, None, increment=2)
    experiment = Experiment(settings=[setting], device="cpu")
    planner = run.Planner(experiment, None)
    specs, pool = planner.expand(setting), object.__new__(Spawned)
    pool.size, pool.call = workers, lambda call: call()
    monkeypatch.setattr(
        Tuned, "workload", lambda self, size: rapf.Workload(1, 3, 1, copies=10**8 / 80_000), raising=False
    )
    monkeypatch.setattr(preflight, "gpu_faults", lambda: [None, None])
    monkeypatch.setattr(preflight, "pick_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(preflight, "Trainer", lambda *given: training.Trainer(*given[:3], torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * 10**8, 10**10))
    if message:
        with pytest.raises(RapfError, match=message):
            preflight.checked(specs, planner.caches, experiment, pool)
    else:
        assert len(preflight.checked(specs, planner.caches, experiment, pool)) == 4


def test_a_run_on_features_loads_nothing_for_images(cache):
    script = (
        f"import sys, rapf; rapf.run({str(cache)!r}, method='ncm', increment=2); "
        "print([n for n in sys.modules if n.startswith(('rapf.incremental.backbone', 'PIL', 'timm', 'open_clip'))])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"
