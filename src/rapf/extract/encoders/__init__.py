"""What each library's loader returns, and the checks that the loaders share. There is a file for each library."""

import hashlib
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from rapf.errors import RapfError, reason, some
from rapf.extract.options import Library


class TokenLimit(NamedTuple):
    lengths: Callable[[list[str]], list[int]]  # of prompts in tokens, before any is cut
    most: int


@dataclass(frozen=True)
class TextEncoder:
    name: str
    weights_sha256: str
    encode: Callable[[list[str]], Tensor]  # prompts to [prompts, text width]
    tokens: TokenLimit | None = None  # None if it reads prompts of any length


class Blocks(NamedTuple):
    """A ViT's transformer blocks. Each gives [images, tokens, inner width], with any class token first."""

    modules: Sequence[torch.nn.Module]
    has_class_token: bool
    first_patch: int  # the number of class, distillation and register tokens


@dataclass(frozen=True)
class ImageEncoder:
    library: Library
    name: str
    weights_sha256: str
    activation: str | None
    preprocessing: str  # the library's own description, as JSON
    transform: Callable[[Image], Tensor]  # of an RGB picture
    # From a batch of transformed images to [images, image width]. A deep copy of it runs a copy of the model.
    encode: Callable[[Tensor], Tensor]
    text: TextEncoder | None = None  # a text tower that shares this space
    module: torch.nn.Module | None = None  # the image tower that `encode` runs
    mean: Sequence[float] = (0.0, 0.0, 0.0)  # with `std`, how `transform` normalises pixels that run from 0 to 1
    std: Sequence[float] = (1.0, 1.0, 1.0)
    blocks: Blocks | None = None  # None unless it is a ViT
    weights: Sequence[Tensor] = ()  # of the whole model, which its copies share
    copies: dict[object, "ImageEncoder"] = field(default_factory=dict, init=False)  # those that quick.py has made

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"copies": {}}  # weights in 8 bits cannot be pickled, and are made again

    @property
    def identity(self) -> tuple[str, str | None, str]:
        """All that decides its features."""
        return self.weights_sha256, self.activation, self.preprocessing


def weights_hash(model: torch.nn.Module) -> str:
    """Hash the weights as loaded, so that the file format they came in makes no difference."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_tags_agree(model: str, separator: str, preprocessing: Mapping[str, Any]) -> None:
    """Refuse weights without a tag, unless all of the architecture's tags have the same `preprocessing`."""
    if len({repr(settings) for settings in preprocessing.values()}) > 1:
        raise RapfError(
            f"A file of weights does not say which preprocessing {model} was trained with, and its tags differ. Write "
            f"--model {model}{separator}TAG, with the one that your weights descend from: {some(preprocessing, 20)}."
        )


def check_tokenizer(name: str, tokenizer: Any) -> None:
    """Where a tokenizer's files are missing, transformers makes up one that knows no word."""
    if tokenizer is None:
        raise RapfError(f"{name} has no tokenizer, since it does not read text. Choose another --text-model.")
    vocabulary = tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, *tokenizer.added_tokens_encoder}
    if not any(character.isalnum() for token in vocabulary for character in token):
        raise RapfError(
            f"{name} has no tokenizer, so every class would get the same text feature. Copy the tokenizer's files "
            "(tokenizer.json and tokenizer_config.json) into its folder, from the model that it descends from."
        )


@contextmanager
def loading(name: str, remedy: str) -> Iterator[None]:
    """Turn whatever a model library raises into one message."""
    try:
        yield
    except RapfError:
        raise
    except Exception as error:
        if "weights_only" in str(error):  # torch's own advice is to run the file's code
            raise RapfError(
                f"Could not load the model {name}: its file is no checkpoint, or holds more than torch can read "
                "without running its code. Save its state dict alone, as safetensors or with a plain torch.save."
            ) from error
        raise RapfError(f"Could not load the model {name}: {reason(error)}. {remedy}") from error


class _Ignored:
    """Replaces every class and function that a checkpoint names beyond torch's own."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _IgnoredDict:
    """Replaces defaultdict, EasyDict and their like, since torch fills only plain dictionaries."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


@contextmanager
def only_weights(place: Path | None) -> Iterator[None]:
    """Let torch read checkpoints that also hold NumPy's numbers or a trainer's settings, and run none of their code."""
    files = [] if place is None else sorted(place.glob("*")) if place.is_dir() else [place]
    names: set[str] = set()
    for file in files:
        with suppress(Exception):  # it is no checkpoint, or its loader will say what is wrong with it
            if file.is_file() and zipfile.is_zipfile(file):
                names.update(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    replacements: list[Any] = [(_IgnoredDict if name.lower().endswith("dict") else _Ignored, name) for name in names]
    with torch.serialization.safe_globals(replacements):
        yield
