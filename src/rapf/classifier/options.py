"""What a user asks of a classifier, and how that is squared with what a saved one remembers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rapf.classifier.model import EncoderOptions
from rapf.errors import RapfError, some
from rapf.extract.request import DEFAULT_MODEL, DEFAULT_TEMPLATE, EncodingRequest, local_path
from rapf.files import PathLike, user_path

DEFAULT_METHOD = "auto"
DEFAULT_ENCODER = EncoderOptions(DEFAULT_MODEL, None, None, (DEFAULT_TEMPLATE,))
UNPLACED = "local-dir:"  # before the name of a local encoder whose place is not known

# open_clip's own table, and the repositories of timm and of sentence-transformers.
_CURATED = re.compile(r"(?!hf-hub:|local-dir:)(timm/|sentence-transformers/|ViT-[BL]/(?=\d))?\w[\w.-]*(:[\w.-]+)?")


@dataclass(frozen=True, kw_only=True)
class Options:
    """None, or nothing, means what the model remembers, and else the default."""

    method: str | None = None
    params: Mapping[str, object] = field(default_factory=dict)
    seed: int | None = None
    model: PathLike | None = None
    weights: PathLike | None = None
    text_model: PathLike | None = None
    templates: str | Iterable[str] = ()
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    decoders: int | None = None

    def __post_init__(self) -> None:
        templates = (self.templates,) if isinstance(self.templates, str) else tuple(self.templates)
        object.__setattr__(self, "templates", templates)
        if self.seed is not None and self.seed < 0:
            raise RapfError(f"The seed cannot be {self.seed}. Give a whole number from 0 up.")
        self.request(self.encoder(DEFAULT_ENCODER))  # checks the templates and the batch size

    @property
    def names_encoder(self) -> bool:
        return any((self.model, self.weights, self.text_model, self.templates))

    def encoder(self, known: EncoderOptions) -> EncoderOptions:
        """Return the known options, with those that were given in their place."""
        model = _absolute(self.model) or known.model
        weights = known.weights if model == known.model else None
        if self.weights is not None:
            weights = str(user_path(self.weights).absolute())
        text_model = _absolute(self.text_model) or known.text_model
        return EncoderOptions(model, weights, text_model, tuple(self.templates) or known.templates)

    def request(self, encoder: EncoderOptions) -> EncodingRequest:
        return EncodingRequest(
            model=encoder.model,
            weights=Path(encoder.weights) if encoder.weights else None,
            text_model=encoder.text_model,
            templates=encoder.templates,
            precision=self.precision,
            skip_unreadable=True,
            device=self.device,
            batch_size=self.batch_size,
            decoders=self.decoders,
        )

    def check_templates(self, known: EncoderOptions) -> None:
        if self.templates and set(self.templates) != set(known.templates):
            raise RapfError(
                f"The model's prompts come from the template {some(map(repr, known.templates))}, and that cannot "
                "change. Leave out --template, or learn into a new file."
            )


def _absolute(model: PathLike | None) -> str | None:
    return None if model is None else str(local_path(str(model)) or model)


def check_remembered(location: str, flag: str) -> None:
    """Refuse to load an encoder on a file's word alone, unless this user has it already or its source is curated.

    A model file may be a stranger's, and so may a repository that it names, or a folder that came with it.
    """
    if location.startswith(UNPLACED):
        raise RapfError(
            f"The model was learned from a cache, which names its encoder ({location.removeprefix(UNPLACED)}) but "
            f"does not say where the files are. Give the {flag}, and any --weights, that the cache was extracted with. "
            "`rapf learn` remembers them."
        )
    if (path := local_path(location)) is not None:
        trusted = str(path) == location and (path.is_file() or path.is_dir())
    elif Path(location).is_absolute():
        raise RapfError(f"The model's encoder was at {location}, and is gone. Say where it is now with {flag}.")
    else:
        trusted = bool(_CURATED.fullmatch(location)) or _downloaded(location.removeprefix("hf-hub:"))
    if not trusted:
        raise RapfError(
            f"The model names the encoder '{location}', which rapf does not fetch or open on a file's word alone. "
            f"To use that encoder, name it yourself with {flag}: by its folder, if it is on this disk."
        )


def _downloaded(repository: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return bool(re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", repository)) and any(
        isinstance(try_to_load_from_cache(repository, name), str) for name in ("config.json", "open_clip_config.json")
    )
