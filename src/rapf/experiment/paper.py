"""The paper's own experiments: its ablation on any cache, and its tables beside their published accuracies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rapf.cache.catalog import headers
from rapf.cache.embeddings import Backbone, Cache, Floats, Provenance, splits_hash
from rapf.errors import RapfError
from rapf.experiment.options import training_cache
from rapf.experiment.published import CLASSES, LOWER_BOUND, STEPS, TITLES, Published, published
from rapf.experiment.spec import Setting
from rapf.extract.options import DEFAULT_MODEL, DEFAULT_TEMPLATE
from rapf.extract.text_tables import has_papers_names
from rapf.incremental.methods import find_method

_STAR_WEIGHTS = 512 * 512  # RanPAC* has as many trained weights as the paper's adapter

EncodeNames = Callable[[Cache, str], Floats]  # a cache's class names in a template, through the paper's model


@dataclass(frozen=True)
class PaperTable:
    """One of the paper's tables on one dataset, and how it is run here."""

    key: str
    dataset: str
    rows: list[Published]
    named: bool = False  # its methods were asked for by name
    cache: Path | None = None
    settings: dict[Published, Setting | RapfError] = field(default_factory=dict)  # or why a row cannot run
    differences: list[str] = field(default_factory=list)  # between the cache and the paper's data
    notes: list[str] = field(default_factory=list)

    @property
    def comparable(self) -> bool:
        return self.cache is not None and not self.differences

    def runs(self, row: Published) -> bool:
        """A method that trains the backbone takes hours, so it is only quoted unless it is named."""
        return self.named or not row.trains_backbone


def ablation_settings(setting: Setting) -> list[Setting]:
    """Return the setting once for each row of Table 5."""
    if not all(hasattr(setting.method.load(), name) for name in STEPS["baseline"]):
        raise RapfError(f"The ablation is of RAPF's parts, which {setting.method} lacks. Give a subclass of rapf.RAPF.")
    if taken := [name for name in ("pairs", "fusion") if name in setting.params]:
        raise RapfError(f"The ablation sets {' and '.join(taken)} itself. Leave that out, or use `rapf sweep`.")
    if setting.params.get("sampler") in ("pass", "napa"):
        raise RapfError("That sampler has no hinge to ablate. Leave it out, or use `rapf sweep`.")
    return [replace(setting, row=name, params={**setting.params, **step}) for name, step in STEPS.items()]


def plan_tables(
    key: str | None,
    dataset: str | None,
    base: int | None,
    increment: int | None,
    methods: Sequence[str],
    cache: Cache | None,
    folder: Path,
    repeats: Mapping[str, Any],
    encode: EncodeNames,
) -> list[PaperTable]:
    """Plan the cells that are asked for, on `cache` or else on the folder's caches. `repeats` has orders and seeds."""
    if key is not None and key not in TITLES:
        raise RapfError(f"There is no table '{key}' to reproduce. Choose from: {', '.join(TITLES)}.")
    tables = []
    for table, rows in _cells([key] if key else list(TITLES), dataset, base, increment, methods).items():
        datasets = list(dict.fromkeys(row.dataset for row in rows))
        if cache is not None:
            datasets = [name for name in datasets if name == cache.provenance.benchmark] or datasets[:1]
        for name in datasets:
            tables.append(PaperTable(table, name, [row for row in rows if row.dataset == name], bool(methods)))
    caches = {name: cache or _best_cache(folder, name) for name in dict.fromkeys(table.dataset for table in tables)}
    if repeats["order_files"] and len({its for its in caches.values() if its}) > 1:
        raise RapfError("An order file is for one dataset, and several are to be run. Name one with --dataset.")
    return [_planned(table, its, repeats, encode) if (its := caches[table.dataset]) else table for table in tables]


def _cells(
    keys: Sequence[str], dataset: str | None, base: int | None, increment: int | None, methods: Sequence[str]
) -> dict[str, list[Published]]:
    """Return each table's rows that match, or say which option leaves none."""
    if dataset is not None and dataset not in CLASSES:
        raise RapfError(f"The paper has no dataset '{dataset}'. Choose from: {', '.join(CLASSES)}; or give --cache.")
    found = [(key, row) for key in keys for row in published(key) if dataset in (None, row.dataset)]
    if not found:
        raise RapfError(f"That table has no rows for {dataset}. Leave out --dataset, or name another table.")
    scenarios = ", ".join(dict.fromkeys(f"B{row.base} Inc{row.increment}" for _, row in found))
    found = [(key, row) for key, row in found if base in (None, row.base, row.base or row.increment)]
    if not (found := [(key, row) for key, row in found if increment in (None, row.increment)]):
        raise RapfError(
            f"The paper has no such scenario there. Give the --base and --increment of one of: {scenarios}."
        )
    if LOWER_BOUND in methods:
        beside = [(key, row) for key, row in found if row.trains_backbone and key != "7"]
        found += dict.fromkeys((key, Published(r.dataset, r.base, r.increment, LOWER_BOUND)) for key, r in beside)
    known = dict.fromkeys(row.recipe[0] for _, row in found)
    if absent := [method for method in methods if method not in known]:
        raise RapfError(f"No row of the paper there runs '{absent[0]}'. Give --method one of: {', '.join(known)}.")
    found = [(key, row) for key, row in found if not methods or row.recipe[0] in methods]
    return {key: [row for its, row in found if its == key] for key in keys}


def _best_cache(folder: Path, dataset: str) -> Cache | None:
    """Return the dataset's cache that differs least from the paper's, and of those the latest."""
    faults = {
        path: len(differences(dataset, header.names, header.backbone, header.provenance))
        for path, header in headers(folder)
        if dataset in (header.provenance.benchmark, header.provenance.dataset)
    }
    return training_cache(min(faults, key=faults.__getitem__)) if faults else None


def _planned(table: PaperTable, cache: Cache, repeats: Mapping[str, Any], encode: EncodeNames) -> PaperTable:
    dataset, classes, notes = table.dataset, len(cache.train.ids), []
    found = differences(dataset, cache.train.names, cache.train.backbone, cache.provenance)
    if classes != CLASSES[dataset]:
        found.append(f"It has {classes:,} classes, not {CLASSES[dataset]:,}, so it has its own scenario.")
    prompted: dict[str | None, Cache | RapfError] = {}
    for name, template in dict.fromkeys((row.name, row.template) for row in table.rows if row.template):
        is_known = is_papers_model(cache.train.backbone)
        prompted[template] = _with_template(cache, template, encode) if is_known else cache
        ours = "That prompt is used here too." if is_known else "Ours has the cache's own text features."
        notes.append(f"The paper's {name} row matches the prompt '{template}', not RAPF's. {ours}")
    if dataset in ("cifar100", "imagenet-r", "cub200") and not repeats["order_files"]:
        notes.append("The class order is a seeded one. The authors' is a file: give it with --order-file.")

    settings: dict[Published, Setting | RapfError] = {}
    for row in table.rows:
        if isinstance(its := prompted.get(row.template, cache), RapfError):
            settings[row] = its
        elif table.runs(row):
            method, params = find_method(row.recipe[0]), row.recipe[1]
            if method.name == "ranpac-star":
                params = {"columns": str(_STAR_WEIGHTS // classes)}
            scenario, preset = {"label_noise": row.label_noise}, "paper"  # never the defaults that follow the data
            if classes == CLASSES[dataset]:
                scenario, preset = scenario | {"base": row.base, "increment": row.increment}, dataset
            options = {"params": params, "scenario": scenario, **repeats}
            options["preset"] = preset if method.load().presets.keys() & {preset, "paper"} else None
            settings[row] = Setting(cache=its, method=method, table=table.key, row=str(row), **options)
    return replace(table, cache=cache.path, settings=settings, differences=found, notes=notes)


def _with_template(cache: Cache, template: str, encode: EncodeNames) -> Cache | RapfError:
    """Return the cache with the text features of another prompt, or why they could not be made."""
    try:
        text = encode(cache, template)
    except RapfError as error:
        return error
    train, test = replace(cache.train, text=text), replace(cache.test, text=text)
    provenance = replace(cache.provenance, templates=(template,))
    return Cache(cache.path, splits_hash(train, test), train, test, provenance, in_memory=True)


def extract_command(dataset: str) -> str:
    """Return the command that makes the paper's cache of a dataset. The files that it names are the authors'."""
    files = {"imagenet-r": " --split-file imgr_train_test_split.txt --class-file imagenet_R_classes.txt"}
    return f"rapf extract --dataset {dataset}{files.get(dataset, '')}"


def is_papers_model(backbone: Backbone) -> bool:
    return backbone.model == DEFAULT_MODEL and backbone.aligned


def differences(dataset: str, names: Sequence[str], backbone: Backbone, provenance: Provenance) -> list[str]:
    """Say how a cache differs from the paper's data. Nothing that is unknown is taken to be the same."""
    found = []
    if not is_papers_model(backbone):
        text = "" if backbone.aligned or not backbone.text_model else f" with text from {backbone.text_model}"
        found.append(f"Its features are not known to be those of OpenAI's ViT-B/16: they are {backbone.model}{text}.")
    if provenance.benchmark != dataset:
        found.append(f"Its images, classes and split are {provenance.dataset}, and were not read as {dataset}.")
    elif dataset != "imagenet-r" and not (provenance.split or "").startswith(("official", "the folders")):
        found.append(f"Its split is not the official one, but {provenance.split}.")
    if provenance.benchmark == dataset and not has_papers_names(dataset, names):
        found.append(f"Its class names are not the paper's, which `{extract_command(dataset)}` gives.")
    if provenance.templates != (DEFAULT_TEMPLATE,):
        found.append(f"Its prompt is not known to be the paper's, '{DEFAULT_TEMPLATE}'")
    return [*found, *(text for topic, text in provenance.caveats.items() if topic != "names")]
