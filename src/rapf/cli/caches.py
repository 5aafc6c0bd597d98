"""The commands that make caches and describe them."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rapf.api import caches as api
from rapf.cache.catalog import cache_folder, latest_cache_of, list_caches
from rapf.cache.container import has_format
from rapf.cache.hdf5 import read_header, read_rows, verify_cache
from rapf.classifier.model import MODEL, read_model
from rapf.cli.common import (
    BatchSize,
    CacheDir,
    ClassFile,
    Decoders,
    Device,
    Precision,
    Scheduler,
    TextModel,
    Weights,
    Workers,
    show,
)
from rapf.experiment.options import load_cache
from rapf.extract.options import DEFAULT_MODEL, DEFAULT_TEMPLATE
from rapf.files import user_path
from rapf.incremental.scenario import BY_DATASET, Scenario, seeded_order
from rapf.report.models import cache_table, catalog_table, model_table
from rapf.terminal import log

Out = Annotated[
    Path | None, Option(metavar="FILE", help="Where to write the cache.  [default: in the folder of caches]")
]
Descriptions = Annotated[
    Path | None,
    Option(metavar="FILE", help="JSON that maps each class's name to sentences, each of which is a prompt."),
]
Aligned = Annotated[bool | None, Option(help="Whether image and text features share a space.  [default: measured]")]


def extract(
    dataset: Annotated[
        str,
        Option(
            metavar="NAME|FOLDER",
            help="cifar100, imagenet100, imagenet1k, imagenet-r, cub200, or a folder of class folders.",
        ),
    ],
    root: Annotated[Path, Option(metavar="DIR", help="Where a named dataset lies, or is downloaded to.")] = Path(
        "data"
    ),
    model: Annotated[
        str, Option(metavar="M", help="An open_clip ARCHITECTURE[:TAG], timm/NAME, a Hugging Face model, or a folder.")
    ] = DEFAULT_MODEL,
    weights: Weights = None,
    text_model: TextModel = None,
    templates: Annotated[
        list[str] | None,
        Option("--template", metavar="T", help=f"A prompt; repeat to average several.  [default: {DEFAULT_TEMPLATE}]"),
    ] = None,
    descriptions: Descriptions = None,
    views: Annotated[int, Option(metavar="N", help="Also encode N random crops and flips of each training image.")] = 0,
    view_seed: Annotated[int, Option(metavar="S", help="Seeds those views.")] = 0,
    layers: Annotated[
        list[str] | None,
        Option(
            metavar="L,L,...", help="Also keep a ViT's tokens after these blocks, such as cls10,cls12,mean8,mean11."
        ),
    ] = None,
    out: Out = None,
    cache_dir: CacheDir = None,
    split_file: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Lists the training and the test images; repeat for a list each."),
    ] = None,
    class_file: ClassFile = None,
    test_fraction: Annotated[
        float, Option(metavar="F", help="The fraction of each class to test on, if there is no split.")
    ] = 0.2,
    split_seed: Annotated[int, Option(metavar="S", help="Seeds that split.")] = 0,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Go on without a named dataset's unreadable images.")
    ] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    decoders: Decoders = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Encode a dataset's images and class names into a cache."""
    _announce(api.extract_features(**locals()))  # each option is the keyword of the same name


def prompts(
    cache: Annotated[str, Argument(help="A cache, or the name of a dataset that has one.")],
    out: Annotated[Path, Option(metavar="FILE", help="The cache to write.")],
    templates: Annotated[
        list[str] | None,
        Option("--template", metavar="T", help="A prompt; repeat to average several.  [default: the cache's]"),
    ] = None,
    descriptions: Descriptions = None,
    model: Annotated[
        str | None, Option(metavar="M", help="A CLIP, or a model of sentences.  [default: the cache's, or else CLIP]")
    ] = None,
    weights: Weights = None,
    aligned: Aligned = None,
    device: Device = "auto",
    cache_dir: CacheDir = None,
) -> None:
    """Copy a cache with new text features, without encoding an image."""
    keywords = {name: value for name, value in locals().items() if name not in ("cache", "cache_dir")}
    _announce(api.encode_prompts(_named_cache(cache, cache_folder(cache_dir)), **keywords))


def import_(
    file: Annotated[
        Path, Argument(help="An .npz, .pt or safetensors file, or a folder of them, such as Tip-Adapter's.")
    ],
    out: Out = None,
    cache_dir: CacheDir = None,
    aligned: Aligned = None,
    key: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="Names the array that has a role, such as train_x, test_y, text or names."),
    ] = None,
    test_fraction: Annotated[
        float | None, Option(metavar="F", help="The fraction of each class to test on, if there is no split.")
    ] = None,
) -> None:
    """Make a cache from embeddings computed elsewhere."""
    keys = dict(pair.partition("=")[::2] for pair in key or [])
    _announce(
        api.import_features(file, out=out, cache_dir=cache_dir, aligned=aligned, keys=keys, test_fraction=test_fraction)
    )


def concat(
    caches: Annotated[list[Path], Argument(metavar="CACHE...", help="Caches from one encoder, in their tasks' order.")],
    out: Annotated[Path, Option(metavar="FILE", help="The cache to write.")],
) -> None:
    """Join several datasets as one cache, for `rapf run --tasks by-dataset`."""
    _announce(api.concat_caches(caches, out))


def info(
    cache: Annotated[str | None, Argument(help="A cache, the name of a dataset that has one, or a model.")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """List the caches, or describe and verify a cache or a model."""
    folder = cache_folder(cache_dir)
    if cache is not None and has_format(user_path(cache), MODEL):
        show(model_table(user_path(cache), read_model(user_path(cache)).header))
    elif cache is not None:
        found = load_cache(_named_cache(cache, folder))
        verify_cache(found.path)  # its views, layers and prompts too, which loading leaves unread
        show(cache_table(found))
    elif paths := list_caches(folder):
        show(catalog_table(paths))
    else:
        log.info("There are no caches in %s, so `rapf run` uses the bundled sample. `rapf extract` makes one.", folder)


def _named_cache(word: str, folder: Path) -> Path:
    path = user_path(word)
    is_name = not path.is_file() and path.name == word and path.suffix not in (".h5", ".hdf5")
    return latest_cache_of(word, folder) if is_name else path


def _announce(path: Path) -> None:
    print(path)
    header, words = read_header(path), ["rapf", "run", "--cache", str(path)]
    if not header.backbone.aligned:  # RAPF needs text features, and many rows unless they share the images' space
        words += ["--method", "auto"]
    classes, tested = len(header.ids), set(read_rows(path, "test").labels.tolist())
    tasks = Scenario.of({}, classes).tasks(seeded_order(classes, 0))
    if header.provenance.parts:
        words += ["--tasks", BY_DATASET]
    elif any(tested.isdisjoint(task) for task in tasks):  # which could not be scored
        words += ["--increment", str(classes)]
    log.info("Next: %s", shlex.join(words))
