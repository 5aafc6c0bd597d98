"""Whether a dataset's classes have the names that the paper puts in its prompts."""

from collections.abc import Iterable

from rapf.files import fingerprint

# The authors' lists may not be shipped. They released none for ImageNet-1K, which has the names that CLIP is tested on.
_DIGESTS = {
    "cifar100": "407f97f9f231f1a9",
    "imagenet100": "31d7809bdd53fc77",
    "imagenet-r": "03062846d34ea577",
    "cub200": "accf3752c9554456",
    "imagenet1k": "1c754aa75f75210d",
}


def has_papers_names(dataset: str, names: Iterable[str]) -> bool:
    """CLIP's tokenizer ignores case, but tells an underscore from a space."""
    return fingerprint([name.lower() for name in names]).startswith(_DIGESTS[dataset])
