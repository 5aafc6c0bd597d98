"""Print the arithmetic floor of a saved run of RAPF on this machine, in seconds.

A step must apply the adapter to its real and replayed rows, and take the gradient of the adapter's weights. The floor
is the time of those two float32 matrix products, summed over every step of the run.
"""

import argparse
import functools
import math
import statistics
import timeit

import torch
from sets import tasks_of

import rapf

STEPS_TIMED, REPEATS = 100, 9


@functools.cache
def seconds_a_step(rows: int, image_width: int, text_width: int) -> float:
    features, weights = torch.randn(rows, image_width), torch.randn(text_width, image_width)
    adapted, gradient = features @ weights.T, weights.clone()

    def step() -> None:
        torch.matmul(features, weights.T, out=adapted)
        torch.matmul(adapted.T, features, out=gradient)

    return statistics.median(timeit.repeat(step, number=STEPS_TIMED, repeat=REPEATS)) / STEPS_TIMED


def floor(result) -> float:
    if result.params["replay"] == "balanced":
        raise SystemExit("The floor needs a fixed number of replayed rows. Run with --preset paper.")
    train = rapf.load_cache(result.cache.path).train
    widths = train.features.shape[1], train.text.shape[1]
    seconds = 0.0
    for number, (classes, metrics) in enumerate(zip(tasks_of(result), result.tasks, strict=True)):
        real = sum(int((train.labels == label).sum()) for label in classes)
        replayed = result.params["replay"] if number else 0
        steps = math.ceil(real / metrics["batch_size"])
        seconds += result.params["epochs"] * steps * seconds_a_step((real + replayed) // steps, *widths)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", help="a file that `rapf run` saved, whose cache is still in its place")
    print(floor(rapf.load_result(parser.parse_args().result)))


if __name__ == "__main__":
    main()
