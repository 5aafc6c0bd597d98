"""Sweeps and extractions on real Dask clusters, whose processes listen on 127.0.0.1 alone."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import blobs, image_tree, save_image
from image_methods import Tuned, tiny_cache

import rapf
from rapf import RapfError, cluster
from rapf.cluster import open_cluster
from rapf.experiment import store
from rapf.experiment.checkpoints import Checkpoint
from rapf.extract.datasets import BENCHMARKS, Benchmark
from rapf.extract.folders import read_folder
from rapf.extract.pipeline import Shards

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")  # comes with Dask

SWEEP = "sweep", "--json", "--alpha", "0.5,0.9", "--seed", "0,1,2,3,4,5,6,7", "--set", "epochs=2", "--set", "replay=50"


class ByHand:
    """A scheduler and workers, started as docs/cluster.md starts them."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        self.client = distributed.Client(scheduler_file=folder / "scheduler.json", set_as_default=False)
        self.address = self.client.scheduler.address

    def add_workers(self, count):
        wanted = len(self.client.nthreads()) + count
        for _ in range(count):
            self._start("worker", self.address, "--nthreads", "1", "--memory-limit", "0")
        self.client.wait_for_workers(wanted, timeout=120)

    def kill_worker(self, address):
        os.kill(self.client.run(os.getpid, workers=[address])[address], 9)  # its nanny starts another

    def _start(self, kind, *words):
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", *words, *local]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for process in reversed(self.processes):
            process.kill()  # a worker ends with its nanny
            process.wait()


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    with ByHand(tmp_path_factory.mktemp("cluster")) as started:
        started.add_workers(2)
        yield started


@pytest.fixture
def dask(two_workers):
    two_workers.client.wait_for_workers(2, timeout=120)
    return two_workers


@pytest.fixture
def cache(make_cache):
    return make_cache(arrays=blobs(noise=2))


@pytest.fixture
def extract(photos, tiny_clip):
    def call(**options):
        options = {"model": tiny_clip, "device": "cpu", "batch_size": 2} | options
        return rapf.load_cache(rapf.extract_features(photos, **options))

    return call


def figures(done):
    assert done.code == 0, done.err
    rows = json.loads(done.out)["rows"]
    return [(row["params"], row.get("validation"), [run["accuracy"] for run in row["runs"]]) for row in rows]


def after_the_first(monkeypatch, owner, name, event):
    """Make something happen once, when a method has first been called."""
    method, events = getattr(owner, name), [event]

    def patched(*arguments):
        method(*arguments)
        while events:
            events.pop()()

    monkeypatch.setattr(owner, name, patched)


def test_the_cache_reaches_workers_and_not_through_its_file(cli, cache, dask, monkeypatch):
    expected = figures(cli(*SWEEP, "--runs-dir", "alone"))
    after_the_first(monkeypatch, store.Store, "__init__", cache.unlink)
    assert figures(cli(*SWEEP, "--scheduler", dask.address)) == expected


def test_runs_on_images_train_on_workers_and_keep_their_checkpoints_here(tmp_path, dask, monkeypatch):
    options = {"cache": tiny_cache(tmp_path), "method": Tuned, "increment": 3, "orders": 2, "device": "cpu"}
    expected, finish, kept = rapf.run(**options, save=False).runs, Checkpoint.finish, []
    monkeypatch.setattr(Checkpoint, "finish", lambda self: (kept.append((self.read(), self.reported())), finish(self)))
    found = rapf.run(**options, scheduler=dask.address).runs
    assert [run.correct for run in found] == [run.correct for run in expected]
    assert [bool(state and passes) for state, passes in kept] == [True, True]
    assert not Path("runs/.checkpoints").exists()


def test_a_sweep_is_the_same_when_the_worker_with_the_cache_is_killed(cli, cache, dask, monkeypatch):
    expected = figures(cli(*SWEEP, "--runs-dir", "alone"))
    before = set(dask.client.nthreads())
    after_the_first(monkeypatch, store, "save_result", lambda: [dask.kill_worker(worker) for worker in before])
    assert figures(cli(*SWEEP, "--scheduler", dask.address)) == expected
    assert not before & set(dask.client.nthreads())
    assert {path.name for path in Path("runs").glob("*.json")} == {path.name for path in Path("alone").glob("*.json")}


def test_workers_that_lack_a_patch_of_a_built_in_method_refuse_to_run_it(cache, dask, monkeypatch):
    loss = rapf.RAPF.loss
    monkeypatch.setattr(rapf.RAPF, "loss", lambda self, batch: -loss(self, batch))
    with pytest.raises(rapf.RapfError, match="has patched rapf"):
        rapf.sweep(cache, epochs=1, scheduler=dask.address)


def test_an_ablation_is_the_same_and_a_bad_parameter_gets_its_own_message(cli, cache, dask):
    command = "ablate", "--json", "--orders", 1, "--set", "epochs=1", "--set", "replay=50"
    assert figures(cli(*command, "--scheduler", dask.address)) == figures(cli(*command, "--runs-dir", "alone"))
    assert cli("sweep", "--set", "x=1", "--scheduler", dask.address).err == cli("sweep", "--set", "x=1").err


def test_a_stock_method_is_not_spoilt_by_what_a_users_method_did_on_the_worker(cache, dask):
    Path("spoils.py").write_text(
        "import rapf, rapf.incremental.baselines.ncm as ncm\n"
        "class Spoils(ncm.NearestClassMean):\n"
        "    def learn(self, task):\n"
        "        super().learn(task)\n"
        "        ncm.NearestClassMean.scores = lambda self, x: x.new_zeros(len(x), len(self.means))\n"
    )
    expected = rapf.run(cache, method="ncm", orders=2).last.mean
    assert rapf.run(cache, method="spoils.py:Spoils", orders=4, scheduler=dask.address).last.mean < expected / 2
    assert rapf.run(cache, method="ncm", orders=2, scheduler=dask.address).last.mean == expected


def test_an_extraction_is_the_same_when_a_worker_is_killed(extract, photos, dask, monkeypatch):
    image_tree(photos / "train", {"dog": 100})
    (photos / "train/dog/50.png").write_text("not an image")
    extract = partial(extract, views=1, layers="cls1,mean2")
    expected = extract(cache_dir="alone")
    workers = list(dask.client.nthreads())
    after_the_first(monkeypatch, Shards, "add", lambda: dask.kill_worker(workers[0]))
    found = extract(scheduler=dask.address)
    assert (found.sha256, found.provenance.unreadable) == (expected.sha256, expected.provenance.unreadable)
    assert workers[0] not in dask.client.nthreads()
    assert list(Path("cache").iterdir()) == [found.path]


def test_workers_resume_what_one_process_began(cli, photos, tiny_clip, dask, monkeypatch):
    monkeypatch.setitem(BENCHMARKS, "named", Benchmark(lambda *_: read_folder(photos), (3, 11, 5)))
    broken = photos / "train/cat_fish/2.png"
    broken.write_text("not an image")
    command = "extract", "--dataset", "named", "--model", tiny_clip, "--batch-size", 2, "--device", "cpu"
    assert "Could not read the image" in cli(*command).err
    assert "Could not read the image" in cli(*command, "--scheduler", dask.address).err
    resumed = cli(*command, "--scheduler", dask.address, "--skip-unreadable")
    assert "Resuming: 8 were" in resumed.err
    unbroken = cli(*command, "--cache-dir", "alone", "--skip-unreadable")
    assert rapf.load_cache(resumed.out.strip()).sha256 == rapf.load_cache(unbroken.out.strip()).sha256


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self/cwd, which is another folder for each process")
def test_an_image_or_weights_that_differ_on_a_worker_are_refused(extract, photos, tiny_clip, dask):
    from safetensors.torch import load_file, save_file

    save_image(Path("mine.png"))
    (photos / "train/ant/mine.png").symlink_to("/proc/self/cwd/mine.png")
    with pytest.raises(RapfError, match=r"does not see the image .*mine\.png"):
        extract(scheduler=dask.address)

    weights = Path(shutil.copytree(tiny_clip, "model"), "open_clip_model.safetensors")
    state = load_file(weights.rename("weights"))
    save_file(state | {"visual.proj": 2 * state["visual.proj"]}, dask.folder / "weights")
    weights.symlink_to("/proc/self/cwd/weights")
    with pytest.raises(RapfError, match="has other weights"):
        extract(scheduler=dask.address, model="model")
    assert not list(Path("cache").glob("*.h5"))


@pytest.mark.parametrize(
    ("package", "message"),
    [("rapf", "has rapf 0.0, where this"), ("torch", "has torch 0.0, where this"), (None, "No package metadata.*rapf")],
)
def test_a_worker_with_other_packages_is_refused(dask, tmp_path, package, message):
    worker = list(dask.client.nthreads())[-1:]
    path = dask.client.run(lambda: list(sys.path), workers=worker)[worker[0]]
    if package:
        Path(f"{package}-0.0.dist-info").mkdir()
        Path(f"{package}-0.0.dist-info/METADATA").write_text(f"Name: {package}\nVersion: 0.0\n")

    def set_path(folders):
        sys.path[:] = folders

    dask.client.run(set_path, [str(tmp_path), *path] if package else [], workers=worker)
    try:
        with pytest.raises(RapfError, match=message):
            rapf.run(method="ncm", scheduler=dask.address)
    finally:
        dask.client.run(set_path, path, workers=worker)


def test_another_version_of_dask_is_refused(dask, monkeypatch):
    monkeypatch.setattr("distributed.versions._version_cached", lambda _: "2020.1")
    with pytest.raises(RapfError, match=r"has dask 2020\.1 on"):
        rapf.run(method="ncm", scheduler=dask.address)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RapfError("Bad piece."), "^Bad piece"),
        (FileNotFoundError("no such model"), "A worker of .* failed.*: no such model"),
        (TimeoutError("slow disk"), "A worker of .* failed.*: slow disk"),
    ],
)
def test_a_failed_piece_of_work_gives_its_error_and_loses_no_finished_one(dask, error, message):
    calls = [partial(exec, code, {"error": error}) for code in ("pass", "import time; time.sleep(0.5); raise error")]
    numbers = []
    with open_cluster(None, dask.address, "auto") as joined, pytest.raises(RapfError, match=message):
        numbers.extend(number for number, _ in joined.map(calls))
    assert numbers == [0]


@pytest.mark.parametrize("kind", ["closed", "silent", "without a port", "without certificates"])
def test_an_unreachable_scheduler_gets_one_message(cli, cache, monkeypatch, kind):
    monkeypatch.setattr(cluster, "_SECONDS_TO_CONNECT", 0.3)
    clients, start = [], distributed.Client.start
    monkeypatch.setattr(distributed.Client, "start", lambda self, **how: (clients.append(self), start(self, **how)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        if kind == "closed":
            listener.close()
        address = {"without a port": "tcp://127.0.0.1", "without certificates": f"tls://{address}"}.get(kind, address)
        done = cli(*SWEEP, "--scheduler", address)
    assert done.code == 1
    assert done.err.splitlines()[-1].startswith(f"Error: Could not reach the scheduler at {address}")
    assert [client.status for client in clients] == ["closed"]


def test_no_workers_and_then_a_dead_scheduler_lose_no_finished_run(cli, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_SECONDS_WITHOUT_WORKERS", 0.2)
    with ByHand(tmp_path) as own:
        command = *SWEEP, "--scheduler", own.address
        assert "No worker has been connected" in cli(*command).err
        own.add_workers(1)
        monkeypatch.setattr(cluster, "_SECONDS_TO_CONNECT", 2)
        after_the_first(monkeypatch, store, "save_result", lambda: (own.client.close(), own.scheduler.kill()))
        done = cli(*command)
    assert (done.code, "was lost" in done.err) == (1, True)
    assert json.loads(cli(*SWEEP).out)["reused"] >= 1


def test_local_workers_share_the_cores_and_the_usable_gpus_and_end_with_the_command(monkeypatch):
    monkeypatch.setattr("rapf.parallel.cores", lambda: 7)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("torch.cuda.get_device_capability", [(8, 0), (7, 0), (8, 6)].__getitem__)
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_80"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,4,3")  # torch has no kernels for 4
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    folder = Path.cwd()

    def where():
        Path(folder, f"{os.getpid()}.started").touch()
        while len(list(folder.glob("*.started"))) < 2:
            time.sleep(0.01)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], os.getpid()

    with open_cluster(2, None, "auto") as local:
        seen = sorted(found for _, found in local.map([where] * 2))
    assert [found[:2] for found in seen] == [("3", "3"), ("5", "3")]
    assert not any(psutil.pid_exists(found[2]) for found in seen)


def test_local_workers_extract_the_same_cache(extract):
    extras = {"views": 3, "layers": "mean1"}
    assert extract(workers=2, **extras).sha256 == extract(cache_dir="alone", **extras).sha256


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep --workers 0", "cannot be 0 workers"),
        ("ablate --workers 2 --scheduler tcp://127.0.0.1", "only one of them"),
        ("reproduce --scheduler=", "address is empty"),
        ("extract --dataset photos --workers 2 --device cuda:1", "its own GPU"),
    ],
)
def test_bad_options_are_refused(cli, cache, command, message):
    done = cli(*command.split())
    assert (done.code, message in done.err) == (1, True)
