"""The table of datasets, and the steps from a dataset's name to its split, named images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rapf.cache.places import source_name
from rapf.cache.sources import folder_state, stamp
from rapf.errors import RapfError, some
from rapf.extract.datasets.benchmarks import read_cifar100, read_cub200, read_imagenet, read_imagenet_r
from rapf.extract.folders import read_folder
from rapf.extract.image_lists import file_split, seeded_split
from rapf.extract.images import ImageSet
from rapf.extract.text_tables import read_class_names
from rapf.files import user_path
from rapf.terminal import log

_USUAL_SPLIT = 0.2, 0  # the defaults of --test-fraction and --split-seed


@dataclass(frozen=True)
class Benchmark:
    read: Callable[[Path, bool], ImageSet]  # from a root, to which it may or may not be downloaded
    counts: tuple[int, int, int]  # as published: classes, training images, test images
    test_images_sha256: str | None = None  # of the authors' split, where there is no official one


BENCHMARKS = {
    "cifar100": Benchmark(read_cifar100, (100, 50_000, 10_000)),
    "imagenet100": Benchmark(lambda root, _: read_imagenet(root, "imagenet100", 100), (100, 129_395, 5_000)),
    "imagenet1k": Benchmark(lambda root, _: read_imagenet(root, "imagenet1k", 1_000), (1_000, 1_281_167, 50_000)),
    "imagenet-r": Benchmark(
        read_imagenet_r, (200, 24_000, 6_000), "d51bdf0a3dcfaeeae9eb141d86622ca5b5b824ab5fb472274aaa405fee9b0d31"
    ),
    "cub200": Benchmark(read_cub200, (200, 5_994, 5_794)),
}


def list_images(
    dataset: str,
    root: Path,
    split_files: Sequence[Path],
    class_file: Path | None,
    test_fraction: float,
    split_seed: int,
) -> ImageSet:
    """Find the dataset, downloading it if need be, and choose its split and class names."""
    files = [path for path in (*split_files, class_file) if path is not None]
    if absent := [path for path in files if not path.is_file()]:  # before a long download, not after it
        raise RapfError(f"There is no file at {absent[0]}. Check the path.")
    images = replace(_read(dataset, root), files={source_name(path): stamp(path) for path in files})
    if split_files:
        images = file_split(images, *split_files)
    if not images.test:
        images = seeded_split(images, test_fraction, split_seed)
    elif (test_fraction, split_seed) != _USUAL_SPLIT:
        log.warning(
            "--test-fraction and --split-seed have no effect here, as %s already has a split (%s). "
            "They divide a folder that holds the class folders themselves.",
            images.dataset,
            images.split,
        )
    if class_file is not None:
        caveats = {topic: text for topic, text in images.caveats.items() if topic != "names"}
        images = replace(images, names=read_class_names(class_file, images.ids), caveats=caveats)
    if images.benchmark is not None:
        images = replace(images, caveats=images.caveats | _differences(images, BENCHMARKS[images.benchmark]))
    _check_classes(images)
    for caveat in images.caveats.values():
        log.warning("%s", caveat)
    return images


def _read(dataset: str, root: Path) -> ImageSet:
    if dataset in BENCHMARKS:
        return replace(BENCHMARKS[dataset].read(root, True), dataset=dataset, benchmark=dataset, root=source_name(root))
    for folder in user_path(dataset), root / dataset:
        if dataset and folder.is_dir():
            state = folder_state(folder.resolve())
            return replace(read_folder(folder), source=source_name(folder), folder_state=state)
    is_file = user_path(dataset).is_file()
    cause = "is a file, not a folder" if is_file else "is neither a known dataset nor a folder that exists"
    raise RapfError(f"'{dataset}' {cause}. Give a folder of class folders, or one of: {', '.join(BENCHMARKS)}.")


def _differences(images: ImageSet, published: Benchmark) -> dict[str, str]:
    found = {}
    counts = len(images.ids), len(images.train), len(images.test)
    if counts != published.counts:
        describe = "{:,} classes, {:,} training and {:,} test images".format
        found["counts"] = (
            f"This copy of {images.dataset} differs from the published one: it has {describe(*counts)}, where "
            f"{describe(*published.counts)} are expected. Its accuracies are not comparable with the paper's."
        )
    if published.test_images_sha256 not in (None, images.test_digest()):
        found["split"] = (
            f"This split of {images.dataset} ({images.split}) is not the authors', so its accuracies are not "
            "comparable with the paper's. Give their split with --split-file."
        )
    return found


def _check_classes(images: ImageSet) -> None:
    def without(labels: set[int]) -> list[str]:
        return [class_id for label, class_id in enumerate(images.ids) if label not in labels]

    if untrained := without({item.label for item in images.train}):
        raise RapfError(f"These classes have no training images: {some(untrained)}. Add some, or remove the classes.")
    if not images.test:
        raise RapfError(
            "No image is left to test on. Give some class two different images or more, or add a test folder."
        )
    if untested := without({item.label for item in images.test}):
        log.warning("These classes have no test images, so no accuracy will count them: %s.", some(untested))
