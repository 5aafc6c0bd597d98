"""What extraction needs from a model, whichever library it comes from."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from rapf.errors import RapfError, reason, some
from rapf.files import canonical


class TokenLimit(NamedTuple):
    lengths: Callable[[list[str]], list[int]]  # of prompts in tokens, before any is cut
    most: int


@dataclass(frozen=True)
class TextEncoder:
    name: str
    weights_sha256: str
    encode: Callable[[list[str]], Tensor]  # prompts to [prompts, text width]
    tokens: TokenLimit | None = None  # None if it reads prompts of any length


class ExactLayer(torch.nn.Module):
    """A layer that computes in float32 under autocast to bfloat16, and rounds only its result."""

    def __init__(self, layer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._layer, self.is_exact = layer, True

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        if self.is_exact and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16:
            with torch.autocast(kind, enabled=False):
                return self._layer(x).bfloat16()
        return self._layer(x)


@dataclass(frozen=True)
class ImageEncoder:
    name: str
    weights_sha256: str
    activation: str | None
    preprocessing: str
    transform: Callable[[Image], Tensor]  # of an RGB picture. It runs in worker processes, so it must pickle
    encode: Callable[[Tensor], Tensor]  # a batch of transformed images to [images, image width]
    text: TextEncoder | None = None  # a text tower that shares this space
    load_with_gelu: Callable[[], "ImageEncoder"] | None = None  # set where rapf 0.1 built GELU in place of QuickGELU
    patch_embedding: ExactLayer | None = None  # of an open_clip ViT. rapf 0.1 ran it in bfloat16

    @property
    def identity(self) -> tuple[str, str | None, str]:
        """All that decides its features."""
        return self.weights_sha256, self.activation, self.preprocessing


def with_weights(name: str, weights: Path) -> str:
    """Name a model that has a user's weights. The bare name always means its publisher's."""
    return f"{name} from {canonical(weights.resolve().name)}"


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


def check_repeatable(name: str, what: str, first: Tensor, second: Tensor) -> None:
    """Refuse two features of one input that differ by more than rounding."""
    if (first - second).norm() > 1e-4 * first.norm():
        raise RapfError(
            f"{name} gives the same {what} other features each time, so it is random even in evaluation mode. "
            "Turn off the random masking or sampling in its configuration, or choose another model."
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
