"""Finding a method: a built-in one by its name, or a user's class. Naming a built-in one does not load torch."""

import difflib
import importlib
import inspect
import io
import marshal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, field, replace
from functools import _lru_cache_wrapper, cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from rapf.errors import RapfError, faults_of, nearest
from rapf.files import fingerprint, user_path
from rapf.incremental import identity

if TYPE_CHECKING:
    from rapf.incremental.learner import DataProfile, Learner

# A new built-in method is a file, and a line here.
METHODS = {
    "rapf": "rapf.method:RAPF",
    "auto": "auto.method:Auto",
    "zero-shot": "baselines.zero_shot:ZeroShot",
    "ncm": "baselines.ncm:NearestClassMean",
    "gda": "baselines.gda:Gda",
    "fecam": "baselines.fecam:Fecam",
    "ranpac": "baselines.ranpac:Ranpac",
    "ranpac-star": "baselines.ranpac:RanpacStar",
    "proof": "baselines.proof:Proof",
    "joint": "baselines.joint:Joint",
    "wide": "wide.method:Wide",
    "vis": "baselines.vis:Vis",
}
IMAGE_METHODS = {  # those that train inside the backbone
    "finetune": "backbone.finetune:Finetune",
    "l2p++": "backbone.l2p:L2pPlusPlus",
    "dualprompt": "backbone.dualprompt:DualPrompt",
    "coda": "backbone.coda:Coda",
    "slca": "backbone.slca:Slca",
    "adam-adapter": "backbone.adam_adapter:AdamAdapter",
    "icarl": "backbone.icarl:Icarl",
    "der": "backbone.der:Der",
    "foster": "backbone.foster:Foster",
    "coil": "backbone.coil:Coil",
}
BUILT_IN = METHODS | IMAGE_METHODS
_PACKAGE = "rapf.incremental."
ALTERED = "altered-"  # begins the code of a built-in method that ran with a program's patches or callback
_loaded_here: set[str] = set()  # the user's modules that were imported for a method's file
_loaded: set[str] = set()  # the user's methods that this process has loaded, each by its name or its FILE:Class


@dataclass(frozen=True)
class Method:
    """A learner's class, with the name that results give it and the identity of its code."""

    name: str
    code: str
    source: str | None = None  # how the command line names a user's class. None for a built-in method
    kind: "type[Learner] | None" = field(default=None, compare=False)  # a user's class
    modules: dict[str, ModuleType] = field(default_factory=dict, compare=False)  # the user's modules that it uses
    late_imports: tuple[str, ...] = field(default=(), compare=False)  # those that it imports inside its functions

    def __str__(self) -> str:
        return self.name

    def load(self) -> "type[Learner]":
        if self.kind is None:
            module, _, name = BUILT_IN[self.name].partition(":")
            kind: type[Learner] = getattr(importlib.import_module(_PACKAGE + module), name)
            return kind
        sys.modules.update({name: self.modules[name] for name in self.late_imports})  # as they were identified
        return self.kind

    @property
    def is_stock(self) -> bool:
        """Whether it is built in and runs as shipped. Only then does its code decide its results."""
        return self.source is None and not self.is_altered

    @property
    def is_altered(self) -> bool:
        return self.code.startswith(ALTERED)

    def as_run_here(self, has_callback: bool) -> "Method":
        """Return a built-in method under another identity if this program patches it, or is handed its learner.

        What a method's file patches does not count, since stock methods then train in a fresh process.
        """
        patches = [] if any(":" in source for source in _loaded) else identity.patched_names()
        if self.is_stock and (patches or has_callback):
            return replace(self, code=ALTERED + fingerprint([self.code, patches]))
        return self

    @property
    def classes(self) -> dict[str, Any]:
        """The user's classes and functions that it can reach, by name. A saved state may name these."""
        found: dict[str, Any] = {}
        waiting: list[Any] = [kind for kind in self._classes() if _is_users_class(kind)]
        own = {*self.modules, *(kind.__module__ for kind in waiting)}
        waiting += [value for module in self.modules.values() for value in vars(module).values()]
        for value in waiting:
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            if is_code and value.__module__ in own and value.__qualname__ not in found:
                found[value.__qualname__] = value
                if inspect.isclass(value):
                    waiting += [*vars(value).values(), *identity.functions_of(value)]
                else:
                    with suppress(ValueError):  # a variable of an enclosing function has no value yet
                        waiting += [*value.__globals__.values(), *inspect.getclosurevars(value).nonlocals.values()]
        return found

    def defaults(self, data: "DataProfile", given: Mapping[str, object]) -> dict[str, object]:
        """Return the parameters whose defaults change to suit this data, with their new values."""
        kind, given = self.load(), {**self.own_defaults("defaults_for"), **given}
        chosen = {name: value for name, value in kind.defaults_for(data, given).items() if name not in given}
        return {name: value for name, value in chosen.items() if value != getattr(kind, name, MISSING)}

    def own_defaults(self, hook: str = "presets") -> dict[str, Any]:
        """Return what a user's classes set after they inherit this hook. The hook must not change those values."""
        own = list(takewhile(lambda kind: hook not in vars(kind), self._classes()))
        return {name: value for kind in reversed(own) for name, value in vars(kind).items()}

    def built_in_code(self) -> list[str]:
        """Identify the part of its code that is rapf's, as this process has it. Workers have their own."""
        names = map(_built_in_name, self._classes()) if self.kind else [self.name]
        return [find_method(name).code for name in names if name]

    def _classes(self) -> tuple[type, ...]:
        return self.kind.__mro__ if self.kind else ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Send the user's code itself to a worker, which may not have the files, or may have other versions."""
        by_value = {name: module for name, module in self.modules.items() if name != "__main__"}
        sys.modules.update(by_value)
        for module in by_value.values():
            cloudpickle.register_pickle_by_value(module)
        try:
            fields = vars(self) | {"modules": {name: self.modules[name] for name in self.late_imports}}
            _Pickler(pickled := io.BytesIO()).dump(fields)
            return _unpickled, (pickled.getvalue(),)
        finally:
            for module in by_value.values():
                cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends what cloudpickle fails on, or drops."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # `task.classes` brings in torch.classes
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CodeType):  # with the name of its file, for tracebacks
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, cached_property):
            return cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, _lru_cache_wrapper) and identity.is_users(sys.modules.get(value.__module__)):
            return lru_cache, (value.__wrapped__,)
        return super().reducer_override(value)


def _unpickled(fields: bytes) -> Method:
    method = Method(**cloudpickle.loads(fields))
    _loaded.update([method.name] if method.source else [])
    return method


def find_method(given: "str | type[Learner] | Method") -> Method:
    """Return the method of a built-in name, of `FILE.py:Class` or `module:Class`, or of the class itself."""
    if isinstance(given, Method):
        return given
    if not isinstance(given, str):
        return _method_of(given, None)
    if given in BUILT_IN:
        return Method(given, identity.built_in_code(BUILT_IN[given].partition(".")[0]))
    place, _, name = given.rpartition(":")
    if not place or not name.isidentifier():
        raise RapfError(
            f"There is no method '{given}'.{nearest(given, BUILT_IN)} Choose from: {', '.join(BUILT_IN)}; "
            "or name a class of your own, as in ideas.py:Distilled."
        )
    _loaded.add(given)
    is_file = place.endswith(".py") or Path(place).name != place
    with _importing_from(user_path(place).absolute().parent if is_file else Path.cwd()), faults_of(place):
        module_ = _run_file(user_path(place)) if is_file else _import(place)
        if not hasattr(module_, name):
            found = [key for key, kind in vars(module_).items() if _is_learner(kind) and not inspect.isabstract(kind)]
            raise RapfError(f"{place} has no class {name}. Choose from: {', '.join(found) or 'no method is there'}.")
        return _method_of(getattr(module_, name), given)


def has_users_code() -> bool:
    """Say whether this process has loaded a user's method, which may have changed anything in it."""
    return bool(_loaded)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let the method import the modules beside it, as a script can, and as they are on disk now."""
    for name in _loaded_here:
        sys.modules.pop(name, None)
    _loaded_here.clear()
    before, writes_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    sys.dont_write_bytecode = True  # cached bytecode hides an edit that keeps a file's size and second
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_bytecode
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:  # last, for imports inside the method's functions
            sys.path.append(str(folder))
        _loaded_here.update(name for name in set(sys.modules) - before if identity.is_users(sys.modules[name]))


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise RapfError(f"There is no file {path} to take a method from. Check the path.")
    module = ModuleType(f"_method_{fingerprint(str(path.resolve()))[:12]}")  # a file called random.py hides nothing
    module.__file__, sys.modules[module.__name__] = str(path.absolute()), module
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the module is there, and one of its own imports fails
            raise
        raise RapfError(f"There is no module '{name}'. Install it, or name its file, as in ideas.py:Class.") from error


def _is_learner(kind: object) -> bool:
    from rapf.incremental.learner import Learner

    return isinstance(kind, type) and issubclass(kind, Learner)


def _is_users_class(kind: type) -> bool:
    return kind is not object and kind.__module__.partition(".")[0] not in ("rapf", "torch", "abc", "typing")


def _built_in_name(kind: type) -> str | None:
    place = f"{kind.__module__}:{kind.__name__}"
    return next((name for name, its in BUILT_IN.items() if _PACKAGE + its == place), None)


def _method_of(kind: "type[Learner]", source: str | None) -> Method:
    from rapf.incremental.parameters import parameter_types

    if not _is_learner(kind):
        raise RapfError(
            f"{source or kind} is not a method. Give a class, and not an instance, that derives from rapf.Learner "
            "or rapf.RAPF."
        )
    if name := _built_in_name(kind):
        return find_method(name)
    if (name := kind.__name__) in BUILT_IN:
        raise RapfError(f"A built-in method is called {name}. Give your class another name.")
    if inspect.isabstract(kind):
        raise RapfError(f"{name} lacks {' and '.join(sorted(kind.__abstractmethods__))}. Add what is missing.")
    parameter_types(kind)
    _loaded.add(name)
    own = identity.UsersSource(filter(_is_users_class, kind.__mro__))
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    source = source or f"{file if kind.__module__ == '__main__' and file else kind.__module__}:{name}"
    method = Method(name, own.digest, source, kind, own.modules, tuple(own.late_imports))
    _check_overrides(kind, method.classes.values())
    if own.digest.startswith("unidentified"):
        return method
    return replace(method, code=fingerprint([own.digest, method.built_in_code()]))


def _names_used(code: CodeType) -> set[str]:
    inner = [_names_used(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner) - {code.co_name}  # a call of super() is no use


def _check_overrides(kind: type, own_code: Iterable[Any]) -> None:
    """Refuse a function that was meant to override a step, and would never be called."""
    names_used = {name for each in own_code if inspect.isfunction(each) for name in _names_used(each.__code__)}
    built_in = [parent for parent in kind.__mro__ if parent.__module__.startswith(_PACKAGE)]
    steps = dict(inspect.getmembers(built_in[0], inspect.isfunction))
    stock = [name for name, step in steps.items() if getattr(kind, name) is step and not name.startswith("_")]
    for parent in kind.__mro__:
        if parent in built_in or parent.__module__.startswith("torch."):
            continue
        for name in vars(parent):
            if name in stock and parent in kind.__mro__[kind.__mro__.index(built_in[0]) :]:
                raise RapfError(
                    f"{built_in[0].__name__}.{name} hides {parent.__name__}.{name}, which would be ignored. "
                    f"Put {parent.__name__} first among the parents of {kind.__name__}."
                )
            function = getattr(kind, name, None)
            if not inspect.isfunction(function) or name in steps or name in names_used:
                continue
            for meant in difflib.get_close_matches(name.strip("_").lower(), stock, n=1, cutoff=0.75):
                arguments = _arguments(function)
                if name.strip("_") == meant or (arguments and len(arguments) == len(_arguments(steps[meant]))):
                    raise RapfError(
                        f"Nothing calls {kind.__name__}.{name}, so it would be ignored. "
                        f"To override the step {meant}, give it that name. Otherwise, give it a name less like it."
                    )


def _arguments(function: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "self"]
