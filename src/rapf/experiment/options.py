"""From a command's options to its settings: caches, methods, and lists and ranges of values as they are typed."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from rapf.cache.catalog import cache_folder, find_cache
from rapf.cache.copies import without_copies
from rapf.cache.embeddings import Cache
from rapf.cache.hdf5 import read_cache
from rapf.errors import RapfError, some
from rapf.experiment.spec import Range, Setting, Values
from rapf.files import PathLike, listed, user_path, user_paths
from rapf.incremental.methods import Method, find_method
from rapf.incremental.parameters import parameter_types
from rapf.incremental.scenario import OPTIONS, USUAL_INCREMENT, checked_option, scenario_options
from rapf.terminal import log

_FORMS = "Write a list A,B,C, steps LOW:HIGH:STEP or, with --trials, a range LOW:HIGH or LOW:HIGH:log."
_MOST_STEPS = 1_000_000


def load_cache(path: PathLike | None = None, *, dataset: str | None = None, cache_dir: PathLike | None = None) -> Cache:
    """Read and verify a cache: the one at `path`, else the one made last (of `dataset`), else the bundled sample."""
    return read_cache(_path_of(path, dataset, cache_dir))


def _path_of(path: PathLike | None, dataset: str | None, cache_dir: PathLike | None) -> Path:
    if path is not None and dataset is not None:
        raise RapfError("Both a cache and a dataset were named. Give only one of --cache and --dataset.")
    return find_cache(cache_folder(cache_dir), dataset) if path is None else user_path(path)


def training_cache(
    given: Cache | PathLike | None, dataset: str | None = None, cache_dir: PathLike | None = None
) -> Cache:
    """Return the cache under the hash of what it holds now, and with no test row among its training rows."""
    if isinstance(given, Cache) and dataset is not None:
        raise RapfError("Both a cache and a dataset were given. Keep one.")
    if isinstance(given, Cache):
        return without_copies(given.identified())
    return without_copies(read_cache(_path_of(given, dataset, cache_dir), to_run=True))


def one_setting(
    cache: Cache,
    method: Any,
    orders: int | None,
    order_files: PathLike | Iterable[PathLike],
    also_score: Any,
    seed: int,
    preset: str | None,
    params: Mapping[str, object] | None,
    **keywords: object,
) -> Setting:
    """Return the setting of `rapf.run`'s options."""
    found, (scenario, params) = find_method(method), split_keywords(keywords, params)
    return Setting(
        cache=cache,
        method=found,
        params=_own_params(found, params, [found]),
        preset=preset,
        scenario=scenario_options(scenario),
        orders=checked_option("orders", orders, int | None),
        order_files=user_paths(order_files),
        seeds=(checked_option("seed", seed, int),),
        also_score=tuple(map(training_cache, listed(also_score))),
    )


def grid_settings(
    caches: list[Cache],
    scenario: dict[str, object],
    method: Any,
    preset: Any,
    varied: Mapping[str, object],
    common: dict[str, Any],
) -> list[Setting]:
    """Return a setting for each cache, scenario, method and preset. Each has its parameters' values to try."""
    methods = _parse_methods(method)
    values = {name: parse_values(name, given) for name, given in varied.items()}
    presets = parse_list("preset", preset)
    # A parameter or a preset goes to the methods that have it. One that none has goes to all, and is refused.
    takers = {key: [each for each in methods if key in parameter_types(each.load())] or methods for key in values}
    with_preset = {name: [each for each in methods if has_preset(each, name)] or methods for name in presets}
    for name, its in (*takers.items(), *((name and f"The preset {name}", own) for name, own in with_preset.items())):
        if name and len(its) < len(methods):
            log.info("%s applies only to %s.", name, some(its))
    settings = []
    for cache, tasks, each in itertools.product(caches, _parse_scenarios(scenario), methods):
        own = _own_params(each, {key: given for key, given in values.items() if each in takers[key]}, methods)
        for name in [name for name in presets if each in with_preset[name]] or [None]:
            settings.append(Setting(cache=cache, scenario=tasks, method=each, preset=name, varied=own, **common))
    return settings


def has_preset(method: Method, name: str | None) -> bool:
    """A dataset's name stands for the authors' settings on it, in a method that has the paper's."""
    presets = method.load().presets
    return bool(presets) and name in (None, "none", "data", *presets, *(USUAL_INCREMENT if "paper" in presets else ()))


def split_keywords(
    keywords: Mapping[str, object], params: Mapping[str, object] | None
) -> tuple[dict[str, object], dict[str, object]]:
    """Return the scenario's options, and the method's parameters: the other keywords, and `params`."""
    others = {name: value for name, value in keywords.items() if name not in OPTIONS}
    for name in others.keys() & (params or {}).keys():
        raise RapfError(f"{name} is given both as a keyword and in params. Keep one.")
    return {name: keywords.get(name) for name in OPTIONS}, {**others, **(params or {})}


def parse_values(name: str, given: object) -> Values:
    """Read one value, several, or the text `A,B,C`, where an item may be `LOW:HIGH:STEP`, or else a range."""
    if not isinstance(given, str):
        several = list(given) if isinstance(given, Iterable) else [given]
        if not several:
            raise RapfError(f"{name} is given no value. Give one or more.")
        return [value.item() if hasattr(value, "item") else value for value in several]
    items = [item.strip() for item in re.split(r",(?![^\[(]*[\])])", given)]  # a comma in brackets divides nothing
    if not all(items):
        raise RapfError(f"{name} is given an empty value in '{given}'. {_FORMS}")
    values: list[str] = []
    for item in items:
        parsed = _parse_range(name, item) if ":" in item else [item]
        if isinstance(parsed, Range):
            if len(items) > 1:
                raise RapfError(f"{name} mixes a range with a list in '{given}'. {_FORMS}")
            return parsed
        values += parsed
    return list(dict.fromkeys(values))


def parse_list(name: str, given: object, kind: type | None = None) -> list[Any]:
    """Read the values of an option that cannot be searched."""
    values = parse_values(flag := f"--{name.replace('_', '-')}", given)
    if isinstance(values, Range):
        raise RapfError(f"{flag} cannot be searched over a range. Give a list, such as 5,10.")
    return values if kind is None else list(dict.fromkeys(checked_option(name, value, kind) for value in values))


def _parse_scenarios(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return every combination of the values of these scenario options."""
    lists = {name: parse_list(name, given) for name, given in options.items() if given is not None}
    for name, values in lists.items():
        if name == "tasks" and all(isinstance(size, int) for size in values):  # the sizes of one scenario
            lists[name] = [values]
        else:
            lists[name] = ["none" if value is None else value for value in values]
    return [scenario_options(dict(zip(lists, values, strict=True))) for values in itertools.product(*lists.values())]


def _parse_methods(given: Any) -> list[Method]:
    several = given.split(",") if isinstance(given, str) else listed(given)
    methods = list(dict.fromkeys(find_method(each.strip() if isinstance(each, str) else each) for each in several))
    names = [method.name for method in methods]
    if not names or len(set(names)) < len(names):
        raise RapfError(f"The methods are called {names}. Give one or more, and each class a name of its own.")
    return methods


def _own_params(method: Method, params: Mapping[str, Any], methods: Sequence[Method]) -> dict[str, Any]:
    """Return the parameters for one of the methods. One that is written `Method.name` is for that method alone."""
    own = {}
    for key, value in params.items():
        prefix, _, name = key.rpartition(".")
        if prefix and not any(prefix in (each.name, each.source) for each in methods):
            raise RapfError(f"{key} is for a method that is not swept. Choose from: {', '.join(map(str, methods))}.")
        if prefix and name in params:
            raise RapfError(f"{name} is given twice, once as {key}. Keep one.")
        if prefix in ("", method.name, method.source):
            own[name] = value
    return own


def _parse_range(name: str, text: str) -> Values:
    low_text, high_text, *rest = (part.strip() for part in text.split(":"))
    is_log = rest == ["log"]
    try:
        low, high, *steps = map(Decimal, [low_text, high_text, *([] if is_log else rest)])
    except InvalidOperation as error:
        raise RapfError(f"{name} cannot be '{text}': a range needs a number at each end. {_FORMS}") from error
    if len(steps) > 1 or not all(part.is_finite() for part in (low, high, *steps)):
        raise RapfError(f"{name} cannot be '{text}'. {_FORMS}")
    if low >= high:
        fault = "empty" if low == high else "reversed"
        raise RapfError(f"The range {text} of {name} is {fault}. Give a low end, then a higher one. {_FORMS}")
    if is_log and low <= 0:
        raise RapfError(f"The range {text} of {name} is logarithmic, so it cannot reach 0. Raise its low end.")
    if not steps:
        return Range(low_text, high_text, is_log)
    if steps[0] <= 0 or (high - low) / steps[0] > _MOST_STEPS:
        raise RapfError(f"The step of {name} in {text} is too small. Give a larger one, above 0.")
    return [f"{low + step * steps[0]:f}" for step in range(int((high - low) / steps[0]) + 1)]
