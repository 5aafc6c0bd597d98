"""Caches, described for the terminal."""

from collections import defaultdict
from pathlib import Path

from rich.table import Table

from rapf.cache.catalog import read_headers
from rapf.cache.embeddings import Cache, Embeddings
from rapf.report.layout import columns, describe_weights, facts_table
from rapf.terminal import plain


def cache_table(cache: Cache) -> Table:
    """Describe a cache that has been verified."""
    train, origin, backbone = cache.train, cache.provenance, cache.train.backbone
    copies = origin.copies_left_out
    space = "in the images' space" if backbone.aligned else "not in the images' space"
    names = ", ".join(train.names[:8]) + (", ..." if len(train.names) > 8 else "")
    return facts_table(
        [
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
    )


def _rows(split: Embeddings) -> str:
    counts = split.counts()
    return f"{len(split.labels):,} rows, {counts.min():,} to {counts.max():,} a class"


def catalog_table(paths: list[Path]) -> Table:
    """List caches from their headers. One that cannot be read is listed too, with a warning."""
    table = columns(["Cache", "Dataset", "Model"], ["Classes", "Train", "Test"])
    readable, sources = dict(read_headers(paths)), defaultdict(set)
    for origin in (header.provenance for header in readable.values()):
        sources[origin.dataset].add(origin.source)  # datasets that share a name are shown by their paths
    for path in paths:
        if (header := readable.get(path)) is None:
            table.add_row(plain(path), "unreadable")
            continue
        counts = len(header.ids), *(header.arrays[f"{split}/labels"].shape[0] for split in ("train", "test"))
        origin = header.provenance
        dataset = origin.source if origin.source and len(sources[origin.dataset]) > 1 else origin.dataset
        table.add_row(*map(plain, (path, dataset, header.backbone.model)), *(f"{count:,}" for count in counts))
    return table
