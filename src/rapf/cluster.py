"""The workers that --workers and --scheduler ask for. Dask is imported only for a scheduler."""

import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import closing, contextmanager, suppress
from copy import copy
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from rapf.errors import RapfError, is_methods_fault, missing_extra, reason, some
from rapf.parallel import Calls, Pool, Spawned

_SECONDS_TO_CONNECT = 10
_SECONDS_WITHOUT_WORKERS = 15
_KEPT = "Finished work is kept, and the same command resumes from it."

T = TypeVar("T")


def check_workers(workers: int | None, scheduler: str | None, device: str) -> None:
    if workers is not None and scheduler is not None:
        raise RapfError("--workers starts processes and --scheduler joins a cluster. Give only one of them.")
    if workers is not None and workers < 1:
        raise RapfError(f"There cannot be {workers} workers. Give --workers 1 or more.")
    if scheduler is not None and not scheduler.strip():
        raise RapfError("The scheduler's address is empty. Give one such as tcp://HOST:8786.")
    if device.startswith("cuda:") and (scheduler or (workers or 1) > 1):
        raise RapfError(
            f"Each worker has its own GPU, so --device {device} cannot name one. "
            "Give --device cuda, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )


@contextmanager
def open_cluster(workers: int | None, scheduler: str | None, device: str) -> Iterator[Pool | None]:
    """Yield a scheduler's workers, or so many processes with a usable GPU each, or None if neither is asked for."""
    check_workers(workers, scheduler, device)
    if scheduler is None and (workers or 1) == 1:
        yield None
        return
    try:
        with closing(Dask(scheduler) if scheduler else Spawned(workers or 1, _usable_gpus())) as pool:
            yield pool
    except BrokenExecutor as error:
        raise RapfError(f"A worker was killed, most likely for lack of memory. Use fewer workers. {_KEPT}") from error


def _usable_gpus() -> list[str]:
    from rapf.devices import gpu_faults

    faults = gpu_faults()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(faults))))).split(",")
    return [gpu for gpu, fault in zip(visible, faults, strict=False) if not fault]


class Dask(Pool):
    """The workers of a running scheduler."""

    shares_memory = False

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise missing_extra("--scheduler", "dask") from error

        class BoundedClient(Client):
            def start(self, **options: Any) -> None:  # Dask would wait for ever at a port that never greets it
                try:
                    super().start(**options, callback_timeout=1.2 * _SECONDS_TO_CONNECT)
                except Exception:
                    with suppress(OSError):
                        self.close(timeout=2)
                    raise

        self._name = f"the scheduler at {address}"
        try:
            with warnings.catch_warnings(action="ignore"):  # of versions, which are checked below
                self._client = BoundedClient(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except Exception as error:  # a wrong address, a closed port and a refused certificate each raise another kind
            raise RapfError(
                f"Could not reach {self._name}: {reason(error)}. "
                "Check the address, that the scheduler is running, and for tls:// the certificates in Dask's settings."
            ) from error
        try:
            with self._explained():
                self.check()
                _check_versions(self._client.get_versions())
                self._client.run(_version_guard(), pickle.dumps(int))
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while not (threads := sum(self._client.nthreads().values())):
            if time.monotonic() > deadline:
                raise RapfError(
                    f"No worker has been connected to {self._name} for {_SECONDS_WITHOUT_WORKERS} s. "
                    f"Start some, or wait until the queued ones run. {_KEPT}"
                )
            time.sleep(0.1)
        self.size = threads

    @contextmanager
    def submitted(self, calls: Calls[T], shared: Sequence[object]) -> Iterator[list[Future[T]]]:
        """What is shared becomes a task, which the scheduler runs again if its worker dies. Scattered data is lost."""
        guard, executor = _version_guard(), self._client.get_executor(pure=False)
        with self._explained():
            with warnings.catch_warnings(action="ignore"):  # of a large graph
                held = [self._client.submit(guard, pickle.dumps(partial(copy, each)), pure=False) for each in shared]
                futures = [executor.submit(guard, pickle.dumps(call), *held) for call in calls]
            try:
                yield futures
            finally:
                with suppress(OSError, CancelledError):
                    executor.shutdown(wait=False)

    def close(self) -> None:
        with suppress(OSError):  # the scheduler is gone
            self._client.close(timeout=2)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker
        from distributed.client import ClosedClientError

        try:
            yield
        except KilledWorker as error:
            raise BrokenExecutor from error
        except (ImportError, OSError, CancelledError, ClosedClientError) as error:
            if is_methods_fault(error):
                raise
            if isinstance(error, ImportError):
                raise RapfError(
                    f"A worker of {self._name} is not set up like this machine: {reason(error)}. "
                    "Install the same versions of rapf, torch and dask everywhere."
                ) from error
            raise RapfError(
                f"A worker of {self._name} failed, or the connection was lost: {reason(error)}. {_KEPT}"
            ) from error


def _version_guard() -> Callable[..., Any]:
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


def _check_versions(versions: Any) -> None:
    """Refuse machines that could not exchange tasks with this one."""

    def describe(machine: dict[str, Any]) -> str:
        python, dask = (machine["packages"][name] for name in ("python", "distributed"))
        return f"dask {dask} on Python {'.'.join(python.split('.')[:2])}"

    ours = describe(versions["client"])
    machines = {"the scheduler": versions["scheduler"], **versions["workers"]}
    if others := [f"{name} has {describe(its)}" for name, its in machines.items() if describe(its) != ours]:
        raise RapfError(f"This machine has {ours}, but {some(others, 3)}. Install the same versions everywhere.")
