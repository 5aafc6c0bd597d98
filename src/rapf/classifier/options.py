"""What a user asks of a classifier, and what it says when memory runs out."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rapf.errors import RapfError, is_out_of_memory, reason
from rapf.extract.options import given_layers, given_options
from rapf.incremental.methods import Method, find_method

if TYPE_CHECKING:
    from rapf.classifier.encoders import EncoderLoader

DEFAULT_METHOD = "auto"


class ClassifierOptions:
    """What is not given is what the model remembers, and else the default."""

    def __init__(
        self,
        *,
        method: str | type | Method | None = None,
        params: Mapping[str, object] | None = None,
        seed: int | None = None,
        device: str = "auto",
        layers: str | Iterable[str] | None = None,
        **encoder: Any,
    ) -> None:
        if seed is not None and seed < 0:
            raise RapfError(f"The seed cannot be {seed}. Give a whole number from 0 up.")
        self.method = find_method(method) if method else None
        self.params, self.seed, self.device = params or {}, seed, device
        self.layers = None if layers is None else given_layers(() if str(layers) == "none" else layers)
        encoder |= {name: None for name in ("model", "text_model") if not encoder.get(name)}
        self.encoder = given_options(device=device, **encoder)  # fields of EncoderOptions

    @cached_property
    def loader(self) -> "EncoderLoader":
        from rapf.classifier.encoders import EncoderLoader  # it imports torch

        return EncoderLoader(self.encoder)


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Surround, or decorate, a step that changes no model unless it succeeds."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RapfError(
            f"The classifier ran out of memory ({reason(error)}), and is as it was. Give it fewer images at a time, "
            "free some memory, or in place of a GPU use --device cpu."
        ) from error
