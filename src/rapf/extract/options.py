"""Which encoder to use and how to run it, for `extract`, `learn` and `predict`. It needs no torch."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from rapf.cache import limits
from rapf.errors import RapfError, reason
from rapf.files import PathLike, canonical, file_state, fingerprint, listed, user_path

DEFAULT_MODEL = "ViT-B-16:openai"
DEFAULT_TEMPLATE = "a good photo of a {}."
DESCRIPTION = "{description}"  # in a template, the place of each sentence about a class
_ENCODERS_VERSION = 2  # raise it when the same options give other features, so that no stale cache is "up to date"

GivenDescriptions = PathLike | Mapping[str, str | Sequence[str]]
Library = Literal["open_clip", "timm", "transformers"]


def local_path(model: str) -> Path | None:
    """Return the file or folder that a model's name stands for, if there is one."""
    path = user_path(model)
    return path.resolve() if model and path.exists() else None


@dataclass(frozen=True)
class ModelSpec:
    """What `--model` and `--weights` stand for."""

    library: Library
    name: str  # as the user wrote it, or a folder's own name
    folder: Path | None = None
    weights: Path | None = None  # the user's own, in place of the publisher's

    def with_weights(self, name: str) -> str:
        """Name a model after the user's weights too, if it has any. The bare name always means its publisher's."""
        return f"{name} from {canonical(self.weights.resolve().name)}" if self.weights else name


def parse_model(model: str, weights: str | None = None) -> ModelSpec:
    """Decide which library loads the model: by the form of its name, or by a folder's configuration file."""
    folder, file = local_path(model), Path(weights) if weights else None
    if file and not (file.is_file() or file.is_dir()):
        raise RapfError(f"There is no file or folder at {file}. Say where the weights are with --weights.")
    if folder:
        spec = ModelSpec(_library_of(folder), folder.name, folder)
    elif re.match(r"[.~/]|\w:\\", model):
        raise RapfError(f"There is no file or folder at {model}. Check the path given to --model.")
    elif model.startswith("hf-hub:"):
        spec = ModelSpec("open_clip", model)
    elif model.startswith("timm/"):
        return ModelSpec("timm", model, weights=file)
    elif "/" not in model:
        return ModelSpec("open_clip", model, weights=file)
    else:
        spec = ModelSpec("transformers", model)
    if file:
        raise RapfError(
            f"{model} comes with its own weights. Leave out --weights, or give --model an architecture's name."
        )
    return spec


def is_open_clip(model: str) -> bool:
    """Tell open_clip's models from those of sentence-transformers, whose names may have no slash either."""
    folder = local_path(model)
    return (folder / "open_clip_config.json").is_file() if folder else bool(re.fullmatch(r"[\w.-]{2,}:[\w./-]+", model))


def _library_of(folder: Path) -> Library:
    if (folder / "open_clip_config.json").is_file():
        return "open_clip"
    if not (folder / "config.json").is_file():
        raise RapfError(
            f"{folder} is not a folder with a config.json or an open_clip_config.json. If it holds only weights, "
            f"give it as --weights, and name their architecture with --model, as in --model {DEFAULT_MODEL}."
        )
    try:
        return "timm" if "architecture" in json.loads((folder / "config.json").read_bytes()) else "transformers"
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise RapfError(f"Could not load the model {folder}: {reason(error)}. Fetch its config.json again.") from error


@dataclass(frozen=True)
class EncoderOptions:
    """Which encoders to load, and how to run them. A model file stores only the first four fields."""

    model: str = DEFAULT_MODEL
    weights: str | None = None
    text_model: str | None = None
    templates: tuple[str, ...] = (DEFAULT_TEMPLATE,)

    device: Annotated[str, Field(exclude=True)] = "auto"
    precision: Annotated[str, Field(exclude=True)] = "auto"
    batch_size: Annotated[int | None, Field(exclude=True)] = None
    decoders: Annotated[int | None, Field(exclude=True)] = None

    def __post_init__(self) -> None:
        for template in self.templates:
            if "{}" not in template and DESCRIPTION not in template:
                raise RapfError(
                    f"The template '{template}' has no place for the class name. "
                    f"Mark it with {{}}, as in '{DEFAULT_TEMPLATE}'"
                )
        if (self.batch_size is not None and self.batch_size < 1) or (self.decoders or 0) < 0:
            raise RapfError(
                "The batch size or the number of decoders is too low. "
                "Give --batch-size 1 or more, and --decoders 0 or more."
            )

    def stored(self) -> "EncoderOptions":
        """Return the part that a model file remembers."""
        return EncoderOptions(self.model, self.weights, self.text_model, self.templates)

    def digest(self, skip_unreadable: bool) -> str:
        """Return a hash of all here that shapes the features, without loading a model.

        A model on disk counts with its files' sizes and times, and a model on the hub by its name.
        """
        models = [_identity(model) if model else None for model in (self.model, self.weights, self.text_model)]
        return fingerprint([_ENCODERS_VERSION, models, self.templates, self.precision, skip_unreadable])


@dataclass(frozen=True)
class Wanted:
    """What one pass over images gives: their features and `layers`, or else the features of their `views`."""

    layers: tuple[str, ...] = ()
    views: range = range(0)  # their numbers
    seed: int = 0  # of the views


PLAIN = Wanted()


@dataclass(frozen=True)
class Request:
    """What `extract` is asked to make of a dataset's images, and where."""

    options: EncoderOptions
    folder: Path  # of caches
    out: Path | None = None
    skip_unreadable: bool = False
    views: int = 0
    view_seed: int = 0
    layers: tuple[str, ...] = ()
    descriptions: GivenDescriptions | None = None

    def __post_init__(self) -> None:
        for flag, number in ("--views", self.views), ("--view-seed", self.view_seed):
            if isinstance(number, bool) or not isinstance(number, Integral) or number < 0:
                raise RapfError(f"{flag} is {number!r}. Give a whole number, 0 or more.")
        limits.VIEWS.check(self.views, "The request")
        for name in "views", "view_seed":  # they may be NumPy's numbers
            object.__setattr__(self, name, int(getattr(self, name)))

    def digest(self) -> str:
        """Return a hash of all that shapes the cache, but for the descriptions, which are matched to its classes."""
        views = [self.views, self.view_seed] if self.views else None
        return fingerprint([self.options.digest(self.skip_unreadable), views, self.layers])


def parse_layer(name: str) -> tuple[str, int]:
    """Return "cls" or "mean", and the block's number."""
    if not (found := re.fullmatch(r"(cls|mean)([1-9][0-9]{0,3})", name)):
        raise RapfError(
            f"There is no layer '{name}'. Write cls (the class token) or mean (of the patch tokens), and the number "
            "of a block, counting from 1, as in --layers cls10,cls12,mean8,mean11."
        )
    return found[1], int(found[2])


def given_layers(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the names in a list, or in text with commas."""
    names = tuple(re.findall(r"[^\s,]+", ",".join(map(str, listed(given))).lower()))
    for name, times in Counter(names).items():
        parse_layer(name)
        if times > 1:
            raise RapfError(f"The layer {name} is named {times} times. Give --layers each name once.")
    return names


def given_options(*, templates: Any = (), described: bool = False, **keywords: Any) -> dict[str, Any]:
    """Return the keywords that a user gave a value, as fields of `EncoderOptions`. Paths become absolute.

    If classes are `described`, and no template has a place for that, each sentence is a prompt as it stands.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    for name in given.keys() & {"model", "text_model"}:
        given[name] = str(local_path(str(given[name])) or given[name])
    if "weights" in given:
        given["weights"] = str(user_path(given["weights"]).absolute())
    templates = tuple(listed(templates))
    if described and not any(DESCRIPTION in template for template in templates):
        templates += (DESCRIPTION,)
    if not described and (needy := [template for template in templates if DESCRIPTION in template]):
        raise RapfError(f"The template '{needy[0]}' needs sentences about each class. Give them with --descriptions.")
    if templates:
        given["templates"] = templates
    EncoderOptions(**given)  # refuses a bad value now, before any work
    return given


def _identity(model: str) -> object:
    path = local_path(model)
    if path is None:
        return model
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("[!.]*/*")])
    return [(str(file), file_state(file)) for file in files if file.is_file()]
