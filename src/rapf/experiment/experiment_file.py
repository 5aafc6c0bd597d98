"""The experiment file: datasets with their scenarios, and named rows that are run or quoted."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, nearest, reason, within
from rapf.experiment.options import has_preset, load_cache
from rapf.experiment.spec import MAIN_CAPTION, Experiment, Setting
from rapf.files import read_text, user_path
from rapf.incremental.methods import Method, find_method
from rapf.incremental.parameters import checked_parameters
from rapf.incremental.scenario import OPTIONS, scenario_options

ENDINGS = ".yaml", ".yml"
# The key that says what a row is, and those that go with it.
_ROW_KINDS = {"method": ("preset", "set"), "log": ("pick",), "paper": (), "quote": ("source", "exemplars")}
_FIGURE = re.compile(r"(\d+(?:\.\d+)?) ?(%?)(?: *(?:±|\+/?-) *(\d+(?:\.\d+)?) ?%?)?")


class _TextLoader(yaml.SafeLoader):
    """Leaves each value as it was typed, as on a command line. YAML would take `off` for false, and `010` for 8."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012 (for `<<: *anchor`)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise RapfError(f"'{name}' is given twice, on lines {lines[name]} and {line}. Keep one, or rename one.")
            lines[name] = line
        return node


def check_names(given: Iterable[str], known: Collection[str], what: str = "key") -> None:
    for name in given:
        if name not in known:
            raise RapfError(f"There is no {what} '{name}'.{nearest(name, known)} Choose from: {', '.join(known)}.")


def contradiction(flag: str, path: Path) -> RapfError:
    return RapfError(f"{flag} cannot go with {path}, which says what to run. Leave it out, or edit the file.")


def _with_known_keys(given: Any, known: Collection[str]) -> Any:
    """Check a mapping's keys with a ValueError, to which pydantic adds the place."""
    try:
        check_names(given if isinstance(given, dict) else (), known)
    except RapfError as error:
        raise ValueError(str(error)) from error
    return given or {}


_one_or_more = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
_once_each = AfterValidator(lambda values: list(dict.fromkeys(values)))
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], _one_or_more]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]+$")]
Scenario = Annotated[dict[str, Text], BeforeValidator(lambda given: _with_known_keys(given, OPTIONS))]


class _Part(BaseModel, defer_build=True):  # every command imports this, and few read a file
    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        return _with_known_keys(given, cls.model_fields)


def _figure(text: Any) -> tuple[float, float | None]:
    """Read an accuracy, and its ± if it has one."""
    if not (found := _FIGURE.fullmatch(" ".join(str(text).split()))) or (mean := float(found[1])) > 100:
        raise ValueError(f"'{text}' is not an accuracy in percent. Write it as 79.04, or as 79.04 ± 0.31")
    if 0 < mean < 1 and not found[2]:
        raise ValueError(f"{text} looks like a fraction. Give it in percent, or write {found[1]}% if it is so low")
    return mean, None if found[3] is None else float(found[3])


Figures = Annotated[
    dict[str, Annotated[tuple[float, float | None], BeforeValidator(_figure)]],
    BeforeValidator(lambda given: _with_known_keys(given, ("avg", "weighted_avg", "last"))),
    Field(min_length=1),
]


class FileRow(_Part):
    method: Text | None = None
    preset: Text | None = None
    set: dict[str, Annotated[list[Any], _one_or_more, Field(min_length=1)]] = {}  # each parameter's values
    log: Texts = []  # another toolbox's
    pick: Text | None = None  # words of the one to take, where the logs have several rows
    paper: Text | None = None  # a row of the RAPF paper
    quote: dict[str, dict[str, Figures]] = {}  # by dataset and scenario
    source: Text | None = None
    exemplars: bool = False

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if len(kinds := [kind for kind in _ROW_KINDS if getattr(self, kind)]) != 1:
            raise ValueError(f"A row has exactly one of the keys {', '.join(_ROW_KINDS)}")
        if others := sorted(self.model_fields_set - {*kinds, *_ROW_KINDS[kinds[0]]}):
            raise ValueError(f"`{others[0]}` does not go with `{kinds[0]}`. Leave it out")
        if self.quote and not (self.source or "").strip():
            raise ValueError("Quoted figures need a `source`, such as a paper and its table. Add it")
        return self


Rows = Annotated[
    dict[str, Annotated[FileRow, BeforeValidator(lambda row: {"method": row} if isinstance(row, str) else row)]],
    Field(min_length=1),
]


def _extraction(given: Any) -> Any:
    return ({"dataset": given} if given else {}) if isinstance(given, str) else given


class FileDataset(_Part):
    dataset: Text | None = None  # by default, its name in the tables
    cache: Text | None = None
    extract: Annotated[dict[str, Any] | None, BeforeValidator(_extraction)] = None  # keywords of `extract_features`
    scenarios: Annotated[dict[str, Scenario], Field(min_length=1)]  # by their names in the tables
    order_files: Texts = []
    also_score: Texts = []

    def stored(self, name: str, folder: Path) -> tuple[Path | None, str | None]:
        """Return its cache's path, or else the dataset whose latest cache it is."""
        if self.cache and self.dataset and self.extract is None:
            raise RapfError("Both a cache and a dataset are named. Keep one.")
        if self.cache:
            return folder / user_path(self.cache), None
        wanted = self.dataset or name
        return None, str(folder / user_path(wanted)) if "/" in wanted else wanted


class FileAblation(_Part):
    rows: Rows
    datasets: Texts = []  # by default, all
    scenarios: Texts = []
    caption: str = "Ablation: test accuracy (%), and the change in Last from the first row."
    label: Label = "tab:ablation"


class ExperimentFile(_Part):
    datasets: Annotated[dict[str, FileDataset], Field(min_length=1)]
    rows: Rows
    ablation: FileAblation | None = None
    orders: int | None = None
    seeds: Annotated[list[int], _one_or_more, Field(min_length=1), _once_each] = [0]
    validation: float = 0.1
    choose: str = "last"
    caption: str = MAIN_CAPTION
    label: Label = "tab:main"
    out: Texts = []
    only: Text | None = None
    figures: Text | None = None
    marks: bool = True

    @property
    def tables(self) -> dict[str, "ExperimentFile | FileAblation"]:
        return {"main": self, "ablation": self.ablation} if self.ablation else {"main": self}

    def columns(self, table: str = "main") -> list[tuple[str, str]]:
        """Return a table's datasets and scenarios, by their names."""
        every = [(name, scenario) for name, dataset in self.datasets.items() for scenario in dataset.scenarios]
        if table == "main" or not self.ablation:
            return every
        shown = [each for each in every if each[0] in (self.ablation.datasets or self.datasets)]
        with within(table):
            check_names(self.ablation.datasets, self.datasets, "dataset")
            check_names(self.ablation.scenarios, dict.fromkeys(scenario for _, scenario in shown), "scenario")
        return [each for each in shown if each[1] in (self.ablation.scenarios or each[1:])]

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        rows = [row for part in self.tables.values() for row in part.rows.items()]
        if not any(row.method for _, row in rows):
            raise RapfError("Every row is quoted, so there is nothing to run. Add a row with a method.")
        for name, row in rows:
            with within(f"{name}: quote"):
                check_names(row.quote, self.datasets, "dataset")
                for dataset, scenarios in row.quote.items():
                    check_names(scenarios, self.datasets[dataset].scenarios, "scenario")
        return self


def read_experiment(path: Path) -> ExperimentFile:
    text = read_text(path, "experiment file")
    with within(path):
        try:
            return ExperimentFile.model_validate(yaml.load(text, _TextLoader))
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            fault = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else reason(error)
            raise RapfError(
                f"This is not YAML ({fault}). Check the indents, and quote text that has : or #."
            ) from error
        except ValidationError as error:
            first = min(error.errors(), key=lambda each: each["type"] != "value_error")  # a misspelt key comes first
            fault = _REMEDIES.get(first["type"]) or first["msg"].removeprefix("Value error, ").rstrip(".") + "."
            raise RapfError(": ".join([*map(str, first["loc"]), fault])) from error


_REMEDIES = {
    "missing": "This key is missing. Add it.",
    "too_short": "This is empty. Fill it in.",
    "string_too_short": "This has no value. Give one, or leave out the key.",
    **dict.fromkeys(["bool_parsing", "bool_type"], "Write true or false."),
    "string_type": "Give one value here.",
    "string_pattern_mismatch": "LaTeX cannot take this label. Use only letters, digits and : . _ -",
    **dict.fromkeys(["dict_type", "model_type"], "Write this part as `name: value` lines."),
}


def experiment_of(file: ExperimentFile, folder: Path, caches: Mapping[str, Cache], **options: Any) -> Experiment:
    """Return a setting for each row that runs, under each dataset and scenario. The file's paths start from `folder`.

    If `caches` lacks a dataset that is still to be extracted, the experiment serves only to check the file.
    """
    to_come = [folder / user_path(its.cache) for name, its in file.datasets.items() if its.cache and name not in caches]
    columns: dict[tuple[str, str], dict[str, Any]] = {}
    for name, dataset in file.datasets.items():
        with within(name):
            files = tuple(folder / user_path(path) for path in dataset.order_files)
            common: dict[str, Any] = {"cache": caches.get(name), "order_files": files}
            common |= {"orders": None if files else file.orders, "seeds": tuple(file.seeds)}
            others = [folder / user_path(path) for path in dataset.also_score]
            common["also_score"] = tuple(load_cache(path) for path in others if path not in to_come)
            for scenario, given in dataset.scenarios.items():
                with within(scenario):
                    columns[name, scenario] = common | {"scenario": scenario_options(given)}

    settings, method_of = [], cache(partial(_method, folder))
    for table, part in file.tables.items():
        shown = file.columns(table)
        for name, row in part.rows.items():
            if not row.method:
                continue
            with within(name):
                has_choice = any(len(values) > 1 for values in row.set.values())
                if has_choice and not file.validation:
                    raise RapfError(
                        "Only validation rows may choose among values. Give validation above 0, or one value each."
                    )
                own: dict[str, Any] = {"method": method_of(row.method), "preset": row.preset, "varied": row.set}
                own["validation"] = file.validation if has_choice else 0.0
                settings += [
                    Setting(table=table, row=name, column=column, **columns[column], **own) for column in shown
                ]
    return Experiment(settings=settings, refit=True, choose=file.choose, **options)


def check_values(experiment: Experiment) -> None:
    """Check each row's preset and parameters, as far as that needs no cache."""
    for grid in {(setting.table, setting.row): setting for setting in experiment.settings}.values():
        with within(grid.row):
            presets = (kind := grid.method.load()).presets
            if grid.preset and not has_preset(grid.method, grid.preset):
                check_names([grid.preset], ["none", "data", *presets], "preset")
            for setting in grid.grid():
                checked_parameters(kind, {**presets.get(grid.preset or "", {}), **setting.params}, grid.method.name)


def _method(folder: Path, name: str) -> Method:
    place, _, kind = name.rpartition(":")
    return find_method(f"{folder / user_path(place)}:{kind}" if place.endswith(".py") else name)
