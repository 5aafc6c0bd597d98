"""The encoder's options, for `extract`, `learn` and `predict`, for workers, and in a model file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rapf.errors import RapfError
from rapf.files import file_state, fingerprint, user_path

DEFAULT_MODEL = "ViT-B-16:openai"
DEFAULT_TEMPLATE = "a good photo of a {}."
_ENCODERS_VERSION = 2  # raise it when a request comes to give other features or a refusal, so that it is looked at anew


def local_path(model: str) -> Path | None:
    """Return the file or folder that a model's name stands for, if there is one."""
    path = user_path(model.removeprefix("local-dir:"))
    return path.resolve() if model and path.exists() else None


@dataclass(frozen=True)
class EncoderOptions:
    """Which encoders to load, and how to run them. The second part is the machine's, and no file stores it."""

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
            if "{}" not in template:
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


def given_options(*, templates: Any = (), **keywords: Any) -> dict[str, Any]:
    """Return the keywords that a user gave a value, as fields of `EncoderOptions`. Paths become absolute."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for name in given.keys() & {"model", "text_model"}:
        given[name] = str(local_path(str(given[name])) or given[name])
    if "weights" in given:
        given["weights"] = str(user_path(given["weights"]).absolute())
    if templates := (templates,) if isinstance(templates, str) else tuple(templates or ()):
        given["templates"] = templates
    EncoderOptions(**given)  # refuses a bad value now, before any work
    return given


def _identity(model: str) -> object:
    path = local_path(model)
    if path is None:
        return model
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("[!.]*/*")])
    return [(str(file), file_state(file)) for file in files if file.is_file()]
