"""Print the arithmetic floor of a saved run of RAPF on this machine, in seconds.

A step must apply the adapter to its real and replayed rows, and take the gradient of the adapter's weights. The floor
is the time of those two float32 matrix products by torch.matmul, summed over every step of the run.
"""

import argparse
import functools
import math
import statistics
import timeit

import torch
from sets import tasks_of

import rapf
from rapf.devices import product

STEPS_TIMED, REPEATS = 100, 9


@functools.cache
def seconds_a_step(rows: int, image_width: int, text_width: int, as_rapf: bool) -> float:
    features, weights = torch.randn(rows, image_width), torch.randn(text_width, image_width)
    adapted, gradient = features @ weights.T, weights.clone()

    def step() -> None:
        torch.matmul(features, weights.T, out=adapted)
        torch.matmul(adapted.T, features, out=gradient)

    def rapfs_step() -> None:
        product(product(features, weights.T).T, features)

    timed = rapfs_step if as_rapf else step
    return statistics.median(timeit.repeat(timed, number=STEPS_TIMED, repeat=REPEATS)) / STEPS_TIMED


def floor(result, as_rapf: bool = False) -> float:
    if result.params["replay"] == "balanced":
        raise SystemExit("The floor needs a fixed number of replayed rows. Run with --preset paper.")
    train = rapf.load_cache(result.cache.path).train
    widths = train.features.shape[1], train.text.shape[1]
    seconds = 0.0
    for number, (classes, metrics) in enumerate(zip(tasks_of(result), result.tasks, strict=True)):
        real = sum(int((train.labels == label).sum()) for label in classes)
        replayed = result.params["replay"] if number else 0
        steps = math.ceil(real / metrics["batch_size"])
        seconds += result.params["epochs"] * steps * seconds_a_step((real + replayed) // steps, *widths, as_rapf)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", help="a file that `rapf run` saved, whose cache is still in its place")
    parser.add_argument("--as-rapf", action="store_true", help="multiply as rapf does: by oneDNN where that is quicker")
    args = parser.parse_args()
    print(floor(rapf.load_result(args.result), args.as_rapf))


if __name__ == "__main__":
    main()
