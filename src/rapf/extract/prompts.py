"""From templates, class names and descriptions to the prompts that a text model reads."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rapf.cache import limits
from rapf.errors import RapfError, brief, some
from rapf.extract.descriptions import Descriptions
from rapf.extract.encoders import TextEncoder
from rapf.extract.options import DESCRIPTION
from rapf.terminal import log

_CODE = re.compile(
    r"((class|label|category|cluster) ?|[a-z]{0,3})[_-]?\d[\d_.-]*[a-z]?"  # 7, c0, class_3, n01440764
    r"|[a-z]+[_-]?0\d+|(?=.*\d)[\da-f-]{8,}"  # item_003, or a hash
    r"|(n\d{8}|0\d+)[._ -].*",  # 001.Albatross, n02085620-Chihuahua
    re.IGNORECASE,
)


class _Filling(NamedTuple):
    """What goes into a template to make one prompt."""

    label: int
    name: str
    sentence: str

    def into(self, template: str) -> str:
        return template.replace(DESCRIPTION, self.sentence).replace("{}", self.name)


def make_prompts(
    names: Sequence[str], templates: Sequence[str], descriptions: Descriptions | None, model: TextEncoder
) -> list[list[str]]:
    """Return each class's prompts, template by template. A template with `{description}` gives one a sentence."""
    described = [template for template in templates if DESCRIPTION in template]
    if described and descriptions is None:
        raise RapfError(
            f"The template '{described[0]}' needs sentences about each class. "
            "Give them to `rapf extract` or `rapf prompts` with --descriptions, and use the cache that it makes."
        )
    sentences = descriptions.sentences if descriptions else ((),) * len(names)
    most = len(templates) + len(described) * (max(map(len, sentences), default=0) - 1)
    limits.PROMPTS_A_CLASS.check(most, "One class")
    limits.PROMPTS.check(most * len(names), "The text")
    if any("{}" in template for template in templates) and (codes := list(filter(_CODE.fullmatch, names))):
        log.warning(
            "These class names are codes or begin with one, and go into the prompts as they are: %s. "
            "Give real names with --class-file.",
            some(codes, 3),
        )
    prompts: list[list[str]] = [[] for _ in names]
    for template in templates:
        its = sentences if template in described else (("",),) * len(names)
        fillings = [_Filling(label, name, sentence) for label, name in enumerate(names) for sentence in its[label]]
        _check_lengths(template, fillings, model)
        if "{}" not in template:
            _warn_if_nameless(template, fillings)
        for filling in fillings:
            prompts[filling.label].append(filling.into(template))
    return prompts


def _check_lengths(template: str, fillings: list[_Filling], model: TextEncoder) -> None:
    """Tokenizers silently cut a long prompt. Warn of that, and refuse to lose any of the class's name."""
    if model.tokens is None:
        return
    count, most = model.tokens

    def too_long(template: str, among: list[_Filling]) -> list[_Filling]:
        lengths = count([filling.into(template) for filling in among])
        return [filling for filling, length in zip(among, lengths, strict=True) if length > most]

    def classes(among: list[_Filling]) -> str:
        return some(dict.fromkeys(filling.name for filling in among))

    if not (cut := too_long(template, fillings)):
        return
    cause = f"{model.name} reads {most} tokens of a prompt, so with the template '{brief(template)}'"
    if "{}" in template and (nameless := too_long(template.partition("{}")[0] + "{}", cut)):
        raise RapfError(
            f"{cause} these class names would be cut off: {classes(nameless)}. "
            "Shorten the names, or move {} nearer to the start of the template."
        )
    if DESCRIPTION in template:
        log.warning("%s %s of the %s prompts are cut short, in: %s.", cause, len(cut), len(fillings), classes(cut))
    else:
        log.warning("%s the prompts of these classes are cut after the name: %s.", cause, classes(cut))


def _warn_if_nameless(template: str, fillings: list[_Filling]) -> None:
    """Some files hold descriptors, such as "long legs", which are meant to follow the class's name."""

    def is_named(filling: _Filling) -> bool:
        stems = [word[:4] for word in re.findall(r"[^\W\d_]{2,}", filling.name.casefold())]  # so plurals count
        return not stems or any(stem in filling.into(template).casefold() for stem in stems)

    nameless = [filling for filling in fillings if not is_named(filling)]
    if 2 * len(nameless) > len(fillings):
        log.warning(
            "Most descriptions do not name their class, as '%s' does not name %s. They are encoded as they are. "
            "To put the name first, add --template '{}, which has %s'.",
            brief(nameless[0].sentence, 60),
            brief(nameless[0].name),
            DESCRIPTION,
        )
