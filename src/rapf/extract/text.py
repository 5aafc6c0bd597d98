"""From class names to text features, through prompts."""

import re

import numpy as np
import torch
from scipy.spatial import KDTree
from torch.nn.functional import normalize

from rapf.cache.embeddings import Floats
from rapf.errors import RapfError, brief, some
from rapf.extract.encoders.encoder import TextEncoder, check_repeatable
from rapf.terminal import log

_PROMPTS_AT_ONCE = 256
_ROUNDING = 1e-5  # the most by which one prompt's unit feature differs from batch to batch, in any column
_CODE = re.compile(
    r"((class|label|category|cluster) ?|[a-z]{0,3})[_-]?\d[\d_.-]*[a-z]?"  # 7, c0, class_3, n01440764
    r"|[a-z]+[_-]?0\d+|(?=.*\d)[\da-f-]{8,}"  # item_003, or a hash
    r"|(n\d{8}|0\d+)[._ -].*",  # 001.Albatross, n02085620-Chihuahua
    re.IGNORECASE,
)


@torch.inference_mode()
def encode_names(names: tuple[str, ...], templates: tuple[str, ...], encoder: TextEncoder) -> Floats:
    """Return [classes, text width] unit features: the mean over templates of each prompt's unit feature."""
    if codes := [name for name in names if _CODE.fullmatch(name)]:
        log.warning(
            "These class names are codes or begin with one, and go into the prompts as they are: %s. "
            "Give real names with --class-file.",
            some(codes, 3),
        )
    _check_prompts(names, templates, encoder)
    prompts = [template.replace("{}", name) for name in names for template in templates]
    parts = [
        encoder.encode(prompts[start : start + _PROMPTS_AT_ONCE]) for start in range(0, len(prompts), _PROMPTS_AT_ONCE)
    ]
    features = normalize(torch.cat(parts).float()).view(len(names), len(templates), -1)
    if not features.isfinite().all():
        raise RapfError(
            f"{encoder.name} gave NaN or infinite text features. Its weights are damaged: fetch them again."
        )
    check_repeatable(encoder.name, "prompt", encoder.encode(prompts[:1]), encoder.encode(prompts[:1]))
    text = normalize(features.mean(dim=1)).cpu().numpy()
    check_told_apart(names, text, encoder.name)
    return text


def check_told_apart(names: tuple[str, ...], text: Floats, encoder: str) -> None:
    """Refuse one unit feature for two names. Classes may share a name, in any case: ImageNet has two cardigans."""
    rows = list({" ".join(name.casefold().replace("_", " ").split()): row for row, name in enumerate(names)}.values())
    distances, _ = KDTree(text[rows]).query(text[rows], k=[2], p=np.inf, distance_upper_bound=_ROUNDING)
    if alike := [names[row] for row, distance in zip(rows, distances[:, 0], strict=True) if distance < _ROUNDING]:
        raise RapfError(
            f"{encoder} cannot tell these classes apart, since each gets the same text feature as another: "
            f"{some(alike)}. Give them names in words that it knows with --class-file, check that its tokenizer is "
            "its own, or choose another --text-model."
        )


def _check_prompts(names: tuple[str, ...], templates: tuple[str, ...], encoder: TextEncoder) -> None:
    """Tokenizers cut a long prompt without a word. Warn of that, and refuse to lose any of the class's name."""
    if encoder.tokens is None:
        return
    count, most = encoder.tokens

    def too_long(template: str, among: list[str]) -> list[str]:
        lengths = count([template.replace("{}", name) for name in among])
        return [name for name, length in zip(among, lengths, strict=True) if length > most]

    for template in templates:
        if not (cut := too_long(template, list(names))):
            continue
        cause = f"{encoder.name} reads {most} tokens of a prompt, so with the template '{brief(template)}'"
        if nameless := too_long(template.partition("{}")[0] + "{}", cut):
            raise RapfError(
                f"{cause} these class names would be cut off: {some(nameless)}. "
                "Shorten the names, or move {} nearer to the start of the template."
            )
        log.warning("%s the prompts of these classes are cut after the name: %s.", cause, some(cut))
