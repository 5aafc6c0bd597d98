"""What a user asks of a classifier."""

from collections.abc import Mapping
from typing import Any

from rapf.errors import RapfError
from rapf.extract.options import given_options
from rapf.incremental.methods import find_method

DEFAULT_METHOD = "auto"


class ClassifierOptions:
    """What is not given is what the model remembers, and else the default."""

    def __init__(
        self,
        *,
        method: str | type | None = None,
        params: Mapping[str, object] | None = None,
        seed: int | None = None,
        device: str = "auto",
        **encoder: Any,
    ) -> None:
        if seed is not None and seed < 0:
            raise RapfError(f"The seed cannot be {seed}. Give a whole number from 0 up.")
        self.method = find_method(method) if method else None
        self.params, self.seed, self.device = params or {}, seed, device
        encoder |= {name: None for name in ("model", "text_model") if not encoder.get(name)}
        self.encoder = given_options(device=device, **encoder)  # fields of EncoderOptions
