"""Training on a cluster's workers. Results come back to this process, which stores them."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.cluster import Cluster, open_cluster
from rapf.errors import RapfError
from rapf.experiment.executor import Advance, Executor, Outcome, groups, run_group
from rapf.experiment.lab import Lab
from rapf.experiment.request import Job, Setting
from rapf.experiment.settings import SettingsRecord
from rapf.files import fingerprint, publish


class ClusterExecutor(Executor):
    """Settles and trains on workers, so device and precision are theirs."""

    def __init__(self, cluster: Cluster, notes: Path | None = None) -> None:
        self._cluster, self._unchecked = cluster, notes

    def settle(self, method: str, params: Mapping[str, object], device: str) -> Setting:
        self._check_hardware()
        return self._cluster.call(partial(Executor().settle, method, params, device))

    def run(self, cache: Cache, jobs: Sequence[Job], advance: Advance) -> Iterator[tuple[Job, Outcome]]:
        self._check_hardware()
        parts = groups(jobs, self._cluster.connect())
        for number, outcomes in self._cluster.map((partial(_train, group) for group in parts), cache):
            yield from zip(parts[number], outcomes, strict=True)
            advance(sum(len(job.course.scenario.tasks()) for job in parts[number]))

    def _check_hardware(self) -> None:
        """Before the first work, see that what was settled at this address was settled by workers like today's."""
        notes, self._unchecked = self._unchecked, None
        if notes is None:
            return
        path, hardware = notes / "hardware", self._cluster.call(_hardware)
        if path.exists() and path.read_bytes() != hardware:
            shutil.rmtree(notes)
            raise RapfError(
                f"The workers at {self._cluster.address} have other hardware than last time. "
                "Run the same command again, which plans the runs for them."
            )
        with suppress(RapfError), publish(path) as temporary:  # a folder that cannot be written is reported later
            temporary.write_bytes(hardware)


@contextmanager
def open_lab(folder: Path, workers: int | None, scheduler: str | None, device: str) -> Iterator[Lab]:
    """Yield a lab that trains in this process, on workers started here, or on a scheduler's."""
    with open_cluster(workers, scheduler, device) as cluster:
        if cluster is None:
            yield Lab(folder, Executor())
        elif scheduler is None:
            yield Lab(folder, ClusterExecutor(cluster))
        else:  # other machines settle parameters in their own way, so they get a record of their own
            notes = folder / ".clusters" / fingerprint(scheduler)[:20]
            lab = Lab(folder, ClusterExecutor(cluster, notes))
            lab.record = SettingsRecord(notes, lab.executor.settle)
            yield lab


def _train(jobs: Sequence[Job], cache: Cache) -> list[Outcome]:
    return run_group(cache, jobs, lambda _: None)


def _hardware() -> bytes:
    from rapf.devices import has_bfloat16, pick_device

    device = pick_device("auto")
    return f"{device.type}, bfloat16: {has_bfloat16(device)}".encode()
