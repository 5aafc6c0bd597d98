"""The experiment file: datasets with their scenarios, and named rows that are methods with settings."""

from collections.abc import Collection, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, nearest, reason, within
from rapf.experiment.options import load_cache, training_cache
from rapf.experiment.spec import MAIN_CAPTION, Experiment, Setting
from rapf.files import PathLike, read_text, user_path
from rapf.incremental.methods import Method, find_method
from rapf.incremental.scenario import OPTIONS, scenario_options

ENDINGS = ".yaml", ".yml"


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


def _check_names(given: Iterable[str], known: Collection[str], what: str = "key") -> None:
    for name in given:
        if name not in known:
            raise RapfError(f"There is no {what} '{name}'.{nearest(name, known)} Choose from: {', '.join(known)}.")


def contradiction(flag: str, path: Path) -> RapfError:
    return RapfError(f"{flag} cannot go with {path}, which says what to run. Leave it out, or edit the file.")


def _with_known_keys(given: Any, known: Collection[str]) -> Any:
    """Check a mapping's keys with a ValueError, to which pydantic adds the place."""
    try:
        _check_names(given if isinstance(given, dict) else (), known)
    except RapfError as error:
        raise ValueError(str(error)) from error
    return given or {}


_one_or_more = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
_once_each = AfterValidator(lambda values: list(dict.fromkeys(values)))
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], _one_or_more]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]+$")]
Scenario = Annotated[dict[str, Text], BeforeValidator(lambda given: _with_known_keys(given, OPTIONS))]


class _Part(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        return _with_known_keys(given, cls.model_fields)


class FileRow(_Part):
    method: Text
    preset: Text | None = None
    set: dict[str, Annotated[list[Any], _one_or_more, Field(min_length=1)]] = {}  # each parameter's values


Rows = Annotated[
    dict[str, Annotated[FileRow, BeforeValidator(lambda row: {"method": row} if isinstance(row, str) else row)]],
    Field(min_length=1),
]


class FileDataset(_Part):
    dataset: Text | None = None  # by default, its name in the tables
    cache: Text | None = None
    scenarios: Annotated[dict[str, Scenario], Field(min_length=1)]  # by their names in the tables
    order_files: Texts = []
    also_score: Texts = []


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
    figures: Text | None = None
    marks: bool = True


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


def experiment_of(file: ExperimentFile, folder: Path, cache_dir: PathLike | None, **options: Any) -> Experiment:
    """Return a setting for each row under each dataset and scenario. The file's paths start from `folder`."""
    columns: dict[tuple[str, str], dict[str, Any]] = {}
    for name, dataset in file.datasets.items():
        with within(name):
            files = tuple(folder / user_path(path) for path in dataset.order_files)
            common: dict[str, Any] = {"cache": _cache(name, dataset, folder, cache_dir), "order_files": files}
            common |= {"orders": None if files else file.orders, "seeds": tuple(file.seeds)}
            common["also_score"] = tuple(load_cache(folder / user_path(path)) for path in dataset.also_score)
            for scenario, given in dataset.scenarios.items():
                with within(scenario):
                    columns[name, scenario] = common | {"scenario": scenario_options(given)}

    tables: dict[str, tuple[ExperimentFile | FileAblation, list[tuple[str, str]]]] = {"main": (file, list(columns))}
    if ablation := file.ablation:
        datasets = ablation.datasets or list(file.datasets)
        with within("ablation"):
            _check_names(datasets, file.datasets, "dataset")
            scenarios = dict.fromkeys(scenario for dataset, scenario in columns if dataset in datasets)
            _check_names(ablation.scenarios, scenarios, "scenario")
        shown = [each for each in columns if each[0] in datasets and each[1] in (ablation.scenarios or scenarios)]
        tables["ablation"] = ablation, shown

    settings, method_of = [], cache(partial(_method, folder))
    for table, (part, shown) in tables.items():
        for name, row in part.rows.items():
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
    captions = {table: (part.caption, part.label) for table, (part, _) in tables.items()}
    return Experiment(settings=settings, refit=True, choose=file.choose, captions=captions, **options)


def _cache(name: str, dataset: FileDataset, folder: Path, cache_dir: PathLike | None) -> Cache:
    if dataset.cache and dataset.dataset:
        raise RapfError("Both a cache and a dataset are named. Keep one.")
    if dataset.cache:
        return training_cache(folder / user_path(dataset.cache))
    wanted = dataset.dataset or name
    return training_cache(None, str(folder / user_path(wanted)) if "/" in wanted else wanted, cache_dir)


def _method(folder: Path, name: str) -> Method:
    place, _, kind = name.rpartition(":")
    return find_method(f"{folder / user_path(place)}:{kind}" if place.endswith(".py") else name)
