"""What a method on images says of a task before it trains, for the estimates of time and memory."""

from typing import NamedTuple

TRAINING_PASS = 3.0  # a forward and a backward pass, in forward passes
FROZEN_PASS = 2.2  # the same, where the backbone's own weights get no gradient


class TaskSize(NamedTuple):
    number: int  # from 0
    rows: int  # the task's own training images
    old_rows: int  # those of all earlier tasks
    classes: int  # so far, with this task's
    old_classes: int
    tasks: int = 0  # in the run


class Workload(NamedTuple):
    """One task's work. A pass is one image's forward pass through the backbone."""

    images: int  # how many `Images.batches` will yield, over all epochs
    passes: float  # for each of those
    batch: int  # the images whose activations are held at once
    copies: float  # of the backbone's weights in memory, with gradients and momenta
    unaugmented: float = 0  # further passes while it learns, as for class means
    scoring: float = 1  # passes for each test image
