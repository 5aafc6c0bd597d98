"""Caches, described for the terminal."""

from collections import defaultdict
from pathlib import Path

from rapf.cache.catalog import read_headers
from rapf.cache.embeddings import Cache, Embeddings
from rapf.report.table import Table, describe_weights


def cache_table(cache: Cache) -> Table:
    """Describe a cache that has been verified."""
    train, origin, backbone = cache.train, cache.provenance, cache.train.backbone
    copies = origin.copies_left_out
    space = "in the images' space" if backbone.aligned else "not in the images' space"
    names = ", ".join(train.names[:8]) + (", ..." if len(train.names) > 8 else "")
    facts = [
        ("Cache", cache.path),
        ("Verified", f"sha256 {cache.sha256}"),
        ("Dataset", origin.dataset),
        ("Source", origin.source),
        ("Classes", f"{len(train.ids):,}: {names}"),
        ("Train", _rows(train)),
        ("Test", _rows(cache.test)),
        ("Split", origin.split),
        ("Left out", f"{copies:,} training rows, as copies of test rows" if copies else None),
        ("Features", f"{train.features.shape[1]} wide, {train.features.dtype}"),
        ("Text", "none" if train.text is None else f"{train.text.shape[1]} wide, {space}"),
        *(("Template", template) for template in origin.templates),
        ("Weights", describe_weights(backbone)),
        ("Transform", backbone.preprocessing),
        ("Made", f"{origin.created} with {', '.join(' '.join(pair) for pair in origin.versions.items())}"),
        *(("Caveat", caveat) for caveat in origin.caveats.values()),
        *(("Unreadable", image) for image in origin.unreadable),
    ]
    return Table(facts=facts)


def _rows(split: Embeddings) -> str:
    counts = split.counts()
    return f"{len(split.labels):,} rows, {counts.min():,} to {counts.max():,} a class"


def catalog_table(paths: list[Path]) -> Table:
    """List caches from their headers. One that cannot be read is listed too, with a warning."""
    rows = []
    readable, sources = dict(read_headers(paths)), defaultdict(set)
    for origin in (header.provenance for header in readable.values()):
        sources[origin.dataset].add(origin.source)  # datasets that share a name are shown by their paths
    for path in paths:
        if (header := readable.get(path)) is None:
            rows.append([path, "unreadable", "", "", "", ""])
            continue
        counts = len(header.ids), *(header.arrays[f"{split}/labels"].shape[0] for split in ("train", "test"))
        origin = header.provenance
        dataset = origin.source if origin.source and len(sources[origin.dataset]) > 1 else origin.dataset
        rows.append([path, dataset, header.backbone.model, *(f"{count:,}" for count in counts)])
    return Table("", ["Cache", "Dataset", "Model", "Classes", "Train", "Test"], rows, words=(0, 1, 2))
