"""What a run on images does because it takes hours: it counts its work within a task, and it can resume."""

from collections.abc import Callable

from rapf.errors import RapfError
from rapf.experiment.checkpoints import Checkpoint
from rapf.experiment.rows import ScoredRows
from rapf.experiment.spec import RunSpec
from rapf.incremental.state import Saved
from rapf.incremental.trainer import Trainer
from rapf.terminal import log


class Meter:
    """Tells `count` how many passes are done, after each batch. It holds nothing of the run, which is freed at once."""

    def __init__(self, spec: RunSpec, count: Callable[[int], None]) -> None:
        self._spec, self._count, self._task, self._passes = spec, count, 0, 0.0

    def begin(self, task: int) -> None:
        self._task, self._passes = task, 0

    def __call__(self, images: int, is_training: bool) -> None:
        work = self._spec.work[self._task]
        self._passes += images * (work.a_trained_image if is_training else 1)
        within = min(int(self._passes), work.passes)  # the method may have misjudged its work
        self._count(self._spec.steps_after(self._task) + within)


def keep(checkpoint: Checkpoint, trainer: Trainer, scored: list[ScoredRows], seconds: float) -> None:
    """Write the learner and its answers so far. A run for which that fails can still come to its end."""
    try:
        arrays, layout = trainer.save()
        for split, rows in enumerate(scored):
            for task, answers in enumerate(rows.answers[trainer]):
                arrays.update(zip(_names(split, task), answers, strict=True))
        checkpoint.write({"ids": trainer.ids, "history": trainer.history, "layout": layout, "seconds": seconds}, arrays)
    except RapfError as error:
        log.warning("%s goes on without a checkpoint of task %d. %s", trainer.method, len(trainer.history), error)


def resume(checkpoint: Checkpoint, trainer: Trainer, scored: list[ScoredRows]) -> float:
    """Take up what was kept, if anything was, and return the seconds that its tasks took."""
    if not (found := checkpoint.read()):
        return 0
    facts, arrays = found
    trainer.restore(Saved(arrays, facts["layout"]), facts["ids"], facts["history"])
    for split, rows in enumerate(scored):
        for task in range(len(trainer.history)):
            rows.record(trainer, *(arrays[name] for name in _names(split, task)))
    return float(facts["seconds"])


def _names(split: int, task: int) -> tuple[str, str]:
    return f"classes {split} {task}", f"confidences {split} {task}"  # no attribute's name has a space
