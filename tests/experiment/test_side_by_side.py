"""Runs go side by side by default, and nothing but the time depends on that."""

import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import blobs
from learners import ON_FEATURES

import rapf
from rapf import parallel
from rapf.experiment import dispatch
from rapf.incremental.rapf import gaussians

QUICK = {"epochs": 2, "replay": 50, "alpha": 1.1}
on_linux = pytest.mark.skipif(not dispatch.can_fork(), reason="workers are not forked here")


class Where(rapf.Learner):
    """Records the process, and draws from the global generator."""

    def learn(self, task):
        task.figures |= {"process": os.getpid(), "threads": torch.get_num_threads()}
        self.weights = torch.randn(task.x.shape[1], task.classes_so_far)
        time.sleep(0.05)

    def scores(self, x):
        return x @ self.weights


def processes(summary):
    return {run.tasks[0]["process"] for run in summary.runs}


@pytest.fixture
def cache(make_cache, monkeypatch):
    monkeypatch.setattr(dispatch, "cores", lambda: 2)
    return rapf.load_cache(make_cache(arrays=blobs(noise=2)))


def run(cache, **options):
    return rapf.run(cache, **{"orders": 3, "device": "cpu", "save": False} | options)


@on_linux
def test_orders_use_the_cores_unless_told_or_watched(cache):
    assert len(processes(run(cache, method=Where)) - {os.getpid()}) == 2
    assert processes(run(cache, method=Where, workers=1)) == {os.getpid()}
    assert processes(run(cache, method=Where, orders=1)) == {os.getpid()}
    assert processes(run(cache, method=Where, on_task=lambda *_: None)) == {os.getpid()}


@on_linux
def test_no_worker_is_forked_while_another_thread_computes():
    # Like a thread that is ending, it may hold a lock that the worker would then wait for.
    hashed, block = hashlib.sha256(), bytes(50_000_000)
    before = hashed.digest()
    thread = threading.Thread(target=hashed.update, args=(block,))  # it holds the hash's lock, and not Python's
    thread.start()
    time.sleep(0.005)

    def digest():
        signal.alarm(20)
        return hashed.digest()

    found = [result for _, result in parallel.Forked(2).map([digest] * 2)]
    thread.join()
    assert found == [hashed.digest()] * 2 != [before] * 2


@on_linux
def test_the_last_run_gets_the_cores_that_are_left_though_this_process_has_used_its_threads(cache):
    class Threaded(Where):
        def learn(self, task):
            torch.ones(2_000_000).sum()
            super().learn(task)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(2_000_000).sum()
        assert [each.tasks[0]["threads"] for each in run(cache, method=Threaded).runs] == [1, 1, 2]
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("method", [*ON_FEATURES, Where], ids=str)
def test_any_number_of_workers_gives_the_same_predictions(cache, method):
    params = {"rapf": QUICK, "ranpac": {"columns": 150}, "ranpac-star": {"columns": 300}}.get(method, {})
    one, two = (run(cache, method=method, workers=workers, **params) for workers in (1, 2))
    assert [(each.correct, each.predictions) for each in one.runs] == [
        (each.correct, each.predictions) for each in two.runs
    ]


def test_settings_end_alike_however_they_are_grouped(cache):
    def losses(workers):
        grid = {"margin": [0.1, 0.3], "fusion_bias": [0.5, 0.8]}
        results = rapf.sweep(cache, device="cpu", workers=workers, runs_dir=f"runs{workers}", **QUICK, **grid)
        return [[task["loss"] for task in summary.runs[0].tasks] for summary in results.summaries]

    assert losses(1) == losses(2) == losses(4)


def test_where_workers_cannot_be_forked_a_script_still_needs_no_main_guard(cache):
    Path("script.py").write_text(
        "import os, rapf, rapf.experiment.dispatch, torch\n"
        "rapf.experiment.dispatch.can_fork = lambda: False\n"
        "print('once')\n"
        "class Mine(rapf.RAPF):\n"
        "    def learn(self, task):\n"
        "        super().learn(task)\n"
        "        task.figures['process'] = os.getpid()\n"
        "one, two = (rapf.run(method=Mine, orders=2, epochs=1, workers=n, device='cpu').runs for n in (1, 2))\n"
        "print([a.predictions == b.predictions and b.tasks[0]['process'] != os.getpid() for a, b in zip(one, two)])\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["once", "[True, True]"], done.stderr


def test_where_workers_cannot_be_forked_a_search_keeps_one_set_of_them(cache, monkeypatch):
    class Tuned(rapf.Learner):
        unused: float = 0

        def learn(self, task):
            task.figures["process"], self.classes = os.getpid(), task.classes_so_far

        def scores(self, x):
            return x[:, : self.classes]

    monkeypatch.setattr(dispatch, "can_fork", lambda: False)
    results = rapf.sweep(cache, method=Tuned, unused="0:1", trials=2, orders=3, device="cpu")
    used = set().union(*map(processes, results.summaries))
    assert len(used) <= 2 and os.getpid() not in used


def test_a_patch_of_a_built_in_method_reaches_every_run(cache, monkeypatch):
    stock = run(cache, **QUICK)
    monkeypatch.setattr(rapf.RAPF, "fuse", lambda self, old, new: old)
    expected = [each.predictions for each in run(cache, workers=1, **QUICK).runs]
    assert expected != [each.predictions for each in stock.runs]
    assert [each.predictions for each in run(cache, **QUICK).runs] == expected
    monkeypatch.setattr(dispatch, "can_fork", lambda: False)
    assert [each.predictions for each in run(cache, **QUICK).runs] == expected


@on_linux
def test_each_class_is_fitted_once_for_all_orders_and_seeds(cache, monkeypatch, tmp_path):
    fit = gaussians.fit_gaussian

    def counted(*arguments):
        with (tmp_path / "fits").open("a") as file:
            file.write("x")
        return fit(*arguments)

    monkeypatch.setattr(gaussians, "fit_gaussian", counted)
    rapf.sweep(cache, orders=3, seed=[0, 1], validation=0, device="cpu", **QUICK)
    assert (tmp_path / "fits").read_text() == "x" * 6


@on_linux
def test_workers_read_the_features_where_they_lie(make_cache, monkeypatch):
    class Weighed(Where):
        def learn(self, task):
            super().learn(task)
            task.figures["own bytes"] = psutil.Process().memory_full_info().uss

    monkeypatch.setattr(dispatch, "cores", lambda: 2)
    random, labels = np.random.default_rng(0), np.arange(100_000) % 20
    features = random.random((len(labels), 512), np.float32)
    cache = rapf.cache_from_arrays(features, labels, -features[:20], labels[:20])
    own = [task["own bytes"] for each in run(cache, method=Weighed, orders=2, increment=1).runs for task in each.tasks]
    assert max(own) < features.nbytes * 0.75


def test_no_more_workers_start_than_the_memory_holds(cache, monkeypatch):
    class Large(Where):
        def working_bytes(self):
            return 3 * 10**9

    monkeypatch.setattr(dispatch, "free_memory", lambda: 5 * 10**9)
    assert processes(run(cache, method=Large)) == {os.getpid()}


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch, line, folder, limit, used):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / limit).write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 900\n{used} 1000\n")
    (tmp_path / "own").write_text(f"5:cpu:/other\n{line}\n")
    monkeypatch.setattr(parallel, "_CGROUPS", tmp_path)
    monkeypatch.setattr(parallel, "_OWN_CGROUPS", tmp_path / "own")
    assert parallel.free_memory() == 4000


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_cores_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert parallel.cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@on_linux
def test_after_a_worker_is_killed_the_rest_goes_on_with_fewer(cache, caplog):
    parent = os.getpid()

    class Greedy(Where):
        def learn(self, task):
            if os.getpid() != parent:
                os.kill(os.getpid(), signal.SIGKILL)
            super().learn(task)

    assert processes(run(cache, method=Greedy)) == {parent}
    assert "lack of memory" in caplog.text


def test_a_fault_in_a_worker_keeps_its_traceback_and_leaves_no_process(cache):
    class Faulty(Where):
        def learn(self, task):
            return task.no_such_thing

    before = set(psutil.Process().children())
    with pytest.raises(AttributeError, match="no_such_thing") as raised:
        run(cache, method=Faulty)
    assert "return task.no_such_thing" in str(raised.value.__cause__)
    assert not dispatch.can_fork() or set(psutil.Process().children()) <= before


SLOW = """
import pathlib, time, torch, rapf

class Slow(rapf.Learner):
    wait: float = 0

    def learn(self, task):
        self.classes = task.classes_so_far
        if self.wait:
            pathlib.Path(f"waiting {self.wait}").touch()
            time.sleep(self.wait)

    def scores(self, x):
        return torch.zeros(len(x), self.classes)
"""


@on_linux
@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGTERM", "SIGKILL"])
def test_a_signal_stops_every_worker_and_keeps_finished_runs(cache, stop):
    Path("slow.py").write_text(SLOW)
    command = [sys.executable, "-m", "rapf", "sweep", "--method=slow.py:Slow", "--set=wait=0,500,600", "--workers=2"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores Ctrl-C
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed
    ) as process:
        while len(list(Path().glob("waiting *"))) < 2 or not list(Path("runs").glob("*.json")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        workers = psutil.Process(process.pid).children()
        if stop == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.send_signal(getattr(signal, stop))
        said = process.communicate(timeout=30)[1]  # the workers hold this pipe open for as long as they live
    assert len(workers) == 2
    assert process.returncode == (130 if stop == "Ctrl-C" else -getattr(signal, stop))
    assert "Traceback" not in said
    assert [summary.runs[0].params for summary in rapf.load_results("runs").summaries] == [{"wait": 0}]
