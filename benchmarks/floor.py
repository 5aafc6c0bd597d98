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
from rapf.incremental.rapf.steps import Step
from rapf.incremental.rapf.whole_step import SOURCE, WholeSteps
from rapf.kernels import compiled

STEPS_TIMED, REPEATS = 100, 9
PRODUCTS_ALONE = """
void products(const workspace *w, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t panel = 0; panel < w->panels; panel++) {
        adapt(w, panel);
        const float *z_gradient = w->z_gradient + omp_get_thread_num() * (w->rows + ROWS) * PANEL;
        for (int64_t top = 0; top < w->inputs; top += ROWS) {
            float *gradient = w->means + (panel * w->inputs + top) * PANEL;
            multiply(VECTORS, w->rows, w->x + top, 1, w->x_stride, z_gradient, gradient, PANEL, 0);
        }
    }
}
"""


def kernels_products(features: torch.Tensor, weights: torch.Tensor):
    """Return a call of the two products by the tiles of whole_step.c, or None if it cannot be compiled."""
    if not (library := compiled(SOURCE + PRODUCTS_ALONE, "-fopenmp")):
        return None
    learner, rows = rapf.RAPF(precision="float32"), len(features)
    learner.adapter, learner.text = learner.make_adapter(*weights.T.shape), weights.T[:2]
    steps, places = WholeSteps(learner, library), torch.arange(rows)[None]
    steps.take(
        features, Step(places, places % 2, places[:, :0], *torch.ones(2, 1, rows)), {0: 1e-3}
    )  # fills its arrays
    return lambda: library.products(steps._workspace, steps._threads)


@functools.cache
def seconds_a_step(rows: int, image_width: int, text_width: int, as_rapf: bool) -> float:
    features, weights = torch.randn(rows, image_width), torch.randn(text_width, image_width)
    adapted, gradient = features @ weights.T, weights.clone()

    def step() -> None:
        torch.matmul(features, weights.T, out=adapted)
        torch.matmul(adapted.T, features, out=gradient)

    def rapfs_step() -> None:
        product(product(features, weights.T).T, features)

    timed = (kernels_products(features, weights) or rapfs_step) if as_rapf else step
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
    parser.add_argument("--as-rapf", action="store_true", help="multiply as rapf's float32 steps of a usual size do")
    args = parser.parse_args()
    print(floor(rapf.load_result(args.result), args.as_rapf))


if __name__ == "__main__":
    main()
