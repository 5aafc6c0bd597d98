"""What an extraction is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from rapf.errors import RapfError
from rapf.files import file_state, fingerprint, user_path

DEFAULT_MODEL = "ViT-B-16:openai"
DEFAULT_TEMPLATE = "a good photo of a {}."


def local_path(model: str) -> Path | None:
    """Return the file or folder that a model's name stands for, if there is one."""
    path = user_path(model.removeprefix("local-dir:"))
    return path.resolve() if model and path.exists() else None


@dataclass(frozen=True, kw_only=True)
class EncodingRequest:
    model: str
    weights: Path | None
    text_model: str | None
    templates: tuple[str, ...]
    precision: str
    skip_unreadable: bool
    device: str
    batch_size: int | None
    decoders: int | None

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

    def digest(self) -> str:
        """Return a hash of all here that shapes the features, without loading a model.

        A model on disk counts with its files' sizes and times, and a model on the hub by its name.
        """
        models = [_identity(str(model)) if model else None for model in (self.model, self.weights, self.text_model)]
        return fingerprint([models, self.templates, self.precision, self.skip_unreadable])


def _identity(model: str) -> object:
    path = local_path(model)
    if path is None:
        return model
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("[!.]*/*")])
    return [(str(file), file_state(file)) for file in files if file.is_file()]
