"""Calling functions on a Dask cluster. Dask schedules them; it is imported only when there is work for it."""

import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import cached_property, partial
from importlib.metadata import version
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar
from unittest.mock import patch
from uuid import uuid4

from rapf.errors import RapfError, is_methods_fault, missing_extra, reason, some
from rapf.machine import cores

if TYPE_CHECKING:
    from distributed import Client, Future

_SECONDS_TO_CONNECT = 10
_SECONDS_WITHOUT_WORKERS = 15
_CALLS_A_THREAD = 4  # sent ahead, so that no worker waits for this process and none holds much
_KEPT = "Finished work is kept, and the same command resumes from it."

T = TypeVar("T")


@contextmanager
def open_cluster(workers: int | None, scheduler: str | None, device: str) -> Iterator["Cluster | None"]:
    """Yield the cluster that --workers or --scheduler asks for, if either does. It starts when it is first used."""
    if workers is None and scheduler is None:
        yield None
        return
    if workers is not None and scheduler is not None:
        raise RapfError("--workers starts a cluster and --scheduler joins one. Give only one of them.")
    if workers is not None and workers < 1:
        raise RapfError(f"There cannot be {workers} workers. Give --workers 1 or more.")
    if scheduler is not None and not scheduler.strip():
        raise RapfError("The scheduler's address is empty. Give one such as tcp://HOST:8786.")
    if device.startswith("cuda:"):
        raise RapfError(
            f"Each worker has its own GPU, so --device {device} cannot name one. "
            "Give --device cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    with ExitStack() as closing:
        yield Cluster(workers, scheduler, closing)


class Cluster:
    """Workers that this process starts on this machine, or those of the scheduler at an address."""

    def __init__(self, workers: int | None, address: str | None, closing: ExitStack) -> None:
        self._workers, self.address, self._closing = workers, address, closing
        self._name = "the local cluster" if address is None else f"the scheduler at {address}"

    def connect(self) -> int:
        """Return how many calls the cluster runs at once, when it has a worker."""
        client = self._client
        with self._explained():
            return self._threads(client)

    def call(self, function: Callable[[], T]) -> T:
        """Return what a function gives on any one worker."""
        ((_, result),) = self.map([function])
        return result

    def map(self, functions: Iterable[Callable[..., T]], *shared: object) -> Iterator[tuple[int, T]]:
        """Yield each function's number and result as it finishes. All are given `shared`, which a worker gets once."""
        client, waiting, run = self._client, enumerate(functions), _runner()
        running: dict[Future[T], int] = {}
        finished: SimpleQueue[Future[T]] = SimpleQueue()

        def submit(kind: str, function: Callable[..., object], *arguments: object) -> "Future[Any]":
            with warnings.catch_warnings(action="ignore"):  # of a large graph
                return client.submit(run, pickle.dumps(function), *arguments, key=f"{kind}-{uuid4().hex}")

        with self._explained():
            # Scattered data would be lost with its worker. The scheduler keeps a task, and runs it again.
            held = [submit("shared", partial(copy, value)) for value in shared]
            while True:
                room = _CALLS_A_THREAD * self._threads(client) - len(running)
                for number, function in islice(waiting, max(room, 0)):
                    running[future := submit("rapf", function, *held)] = number
                    future.add_done_callback(finished.put)
                if not running:
                    return
                try:
                    future = finished.get(timeout=1)
                except Empty:
                    continue
                if future.status == "error":
                    yield from _finished_results(running)
                    self._raise_failure(future)
                try:
                    result = future.result(timeout=_SECONDS_TO_CONNECT)
                except TimeoutError:  # its worker died with the result, which is being computed again
                    finished.put(future)
                    continue
                yield running.pop(future), result

    def _raise_failure(self, future: "Future[Any]") -> None:
        """Raise a call's own error, in a form that cannot be taken for a fault of the connection."""
        try:
            future.result()
        except OSError as error:
            if is_methods_fault(error):
                raise
            raise RapfError(
                f"A worker of {self._name} failed: {reason(error)}. Check its disks and its network. {_KEPT}"
            ) from error

    @cached_property
    def _client(self) -> "Client":
        try:
            from distributed import Client
        except ImportError as error:
            raise missing_extra("--workers, or --scheduler,", "dask") from error

        class PunctualClient(Client):
            def start(self, **options: Any) -> None:  # Dask's own timeout ends before the greeting, which may not come
                try:
                    super().start(**options, callback_timeout=1.2 * _SECONDS_TO_CONNECT)
                except Exception:
                    _close(self)  # left to the garbage collector, it can block the start of a later client
                    raise

        address = self.address or self._closing.enter_context(_local_cluster(self._workers or 1))
        try:
            with warnings.catch_warnings(action="ignore"):  # of versions, which are checked below
                client = PunctualClient(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except Exception as error:  # a wrong address, a closed port and a refused certificate each raise another kind
            raise RapfError(
                f"Could not reach {self._name}: {reason(error)}. "
                "Check the address, that the scheduler is running, and for tls:// the certificates in Dask's settings."
            ) from error
        self._closing.callback(_close, client)
        with self._explained():
            self._threads(client)
            _check_dask(client.get_versions())
            client.run(_runner(), pickle.dumps(int))
        return client

    def _threads(self, client: "Client") -> int:
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while not (threads := sum(client.nthreads().values())):
            if time.monotonic() > deadline:
                raise RapfError(
                    f"No worker has been connected to {self._name} for {_SECONDS_WITHOUT_WORKERS} s. "
                    f"Start some, or wait until the queued ones run. {_KEPT}"
                )
            time.sleep(0.1)
        return int(threads)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker
        from distributed.client import ClosedClientError

        try:
            yield
        except KilledWorker as error:
            raise RapfError(
                "Worker after worker died on the same piece of work, most likely for lack of memory. "
                f"Use fewer workers on a machine, or give each more memory. {_KEPT}"
            ) from error
        except (ImportError, OSError, CancelledError, ClosedClientError) as error:
            if is_methods_fault(error):
                raise
            if isinstance(error, ImportError):
                raise RapfError(
                    f"A worker of {self._name} is not set up like this machine: {reason(error)}. "
                    "Install the same versions of rapf, torch and dask everywhere."
                ) from error
            raise RapfError(f"The connection to {self._name} was lost: {reason(error)}. {_KEPT}") from error


def _finished_results(running: dict["Future[T]", int]) -> Iterator[tuple[int, T]]:
    for future, number in running.items():
        if future.status == "finished":
            with suppress(TimeoutError):  # its worker died with the result
                yield number, future.result(timeout=_SECONDS_TO_CONNECT)


def _runner() -> Callable[..., Any]:
    """Return the function that every task is. It travels by value, so it runs where rapf is absent, and says so.

    What it calls stays in bytes until then, so the scheduler needs only Dask.
    """
    ours = {name: version(name).partition("+")[0] for name in ("rapf", "torch", "dask")}  # +cpu and +cu128 may mix

    def run(function: bytes, *arguments: object) -> Any:
        for name, wanted in ours.items():  # at every task, since workers join at any time
            if (found := version(name).partition("+")[0]) != wanted:
                raise ImportError(f"it has {name} {found}, where this machine has {wanted}")
        return pickle.loads(function)(*arguments)

    return run


def _check_dask(versions: Any) -> None:
    """Refuse machines that could not exchange tasks with this one."""

    def describe(machine: dict[str, Any]) -> str:
        python, dask = (machine["packages"][name] for name in ("python", "distributed"))
        return f"dask {dask} on Python {'.'.join(python.split('.')[:2])}"

    ours = describe(versions["client"])
    machines = {"the scheduler": versions["scheduler"], **versions["workers"]}
    if others := [f"{name} has {describe(its)}" for name, its in machines.items() if describe(its) != ours]:
        raise RapfError(f"This machine has {ours}, but {some(others, 3)}. Install the same versions everywhere.")


def _close(client: "Client") -> None:
    with suppress(OSError):  # the scheduler is gone
        client.close(timeout=2)


@contextmanager
def _local_cluster(workers: int) -> Iterator[Any]:
    """Yield a cluster that listens on loopback alone. Each worker has its share of the cores, and one usable GPU."""
    import dask
    from distributed import LocalCluster

    from rapf.devices import gpu_faults

    share = os.environ.get("OMP_NUM_THREADS") or max(1, cores() // workers)
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], share)
    faults = gpu_faults()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(faults))))).split(",")
    gpus = [gpu for gpu, fault in zip(visible, faults, strict=False) if not fault]
    with (
        patch.dict(os.environ),  # Dask passes the threads on by way of this process's environment
        dask.config.set({"distributed.nanny.pre-spawn-environ": threads}),
        LocalCluster(
            host="127.0.0.1",
            processes=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            n_workers=0,
            threads_per_worker=1,
            memory_limit=0,  # Dask cannot spill a model, and would pause its worker for good
            silence_logs=sys.maxsize,
            preload="import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)",  # on Ctrl-C, this process ends them
        ) as cluster,
    ):
        for number in range(workers):
            env = {"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {}
            cluster.worker_spec[number] = cluster.new_spec | {"options": cluster.new_spec["options"] | {"env": env}}
        cluster.scale(workers)
        cluster.wait_for_workers(workers, timeout=120)
        yield cluster
