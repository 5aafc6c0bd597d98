"""Prompts that are too long for a text encoder. Tokenizers cut them without a word."""

from rapf.errors import RapfError, some
from rapf.extract.encoders.encoder import TextEncoder
from rapf.terminal import log


def check_prompts(names: tuple[str, ...], templates: tuple[str, ...], encoder: TextEncoder) -> None:
    """Warn where a prompt would lose its end, and refuse where it would lose any of the class's name."""
    if encoder.tokens is None:
        return
    count, most = encoder.tokens

    def too_long(template: str, among: list[str]) -> list[str]:
        lengths = count([template.replace("{}", name) for name in among])
        return [name for name, length in zip(among, lengths, strict=True) if length > most]

    for template in templates:
        if not (cut := too_long(template, list(names))):
            continue
        cause = f"{encoder.name} reads {most} tokens of a prompt, so with the template '{_brief(template)}'"
        if nameless := too_long(template.partition("{}")[0] + "{}", cut):
            raise RapfError(
                f"{cause} these class names would be cut off: {some(map(_brief, nameless))}. "
                "Shorten the names, or move {} nearer to the start of the template."
            )
        log.warning("%s the prompts of these classes are cut after the name: %s.", cause, some(map(_brief, cut)))


def _brief(text: str) -> str:
    return text if len(text) <= 50 else f"{text[:47]}..."
