"""What extraction needs from a model, whichever library it comes from."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from rapf.errors import RapfError, reason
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


@contextmanager
def loading(name: str, remedy: str) -> Iterator[None]:
    """Turn whatever a model library raises into one message."""
    try:
        yield
    except RapfError:
        raise
    except Exception as error:
        raise RapfError(f"Could not load the model {name}: {reason(error)}. {remedy}") from error
