"""A digest of the code that a method runs. Comments, docstrings and the places of files are no part of it."""

import ast
import dis
import hashlib
import importlib
import importlib.util
import io
import logging
import re
import secrets
import sys
import sysconfig
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from rapf.files import file_hash, fingerprint

_HERE = Path(__file__).parent
_INSTALLED = "site-packages", "dist-packages"
_TRUSTED = {*sys.stdlib_module_names, "numpy", "rapf", "scipy", "torch"}  # libraries that count by their names alone
_RUNS_OTHER_CODE = {"eval", "exec", "__import__", "import_module", "exec_module", "run_path", "globals"}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # among a class's flags
_NO_CODE = {"__doc__", "__module__", "__qualname__", "__dict__", "__weakref__", "__annotations__", "__firstlineno__"}
_NO_CODE |= {"__annotate_func__", "__annotations_cache__", "__dataclass_fields__", "__dataclass_params__"}
_NO_CODE |= {"__abstractmethods__", "__slotnames__", "_abc_impl", "_as_defined", "_parameter_types"}


def _sources() -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in sorted([*_HERE.rglob("*.py"), *_HERE.rglob("*.c")])}


SOURCES_AT_IMPORT = _sources()


def unidentified() -> str:
    """Return an identity that no other run has."""
    return f"unidentified-{secrets.token_hex(8)}"


@cache
def source_digest(source: bytes) -> str:
    """Return a digest of a file's syntax, which is the same in every version of Python."""

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(item) for item in node if not _is_docstring(item)]
        if isinstance(node, ast.AST):
            return [
                type(node).__name__,
                *([name, plain(v)] for name, v in ast.iter_fields(node) if v not in (None, [])),
            ]
        return repr(node)

    return fingerprint(plain(ast.parse(source)))


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _code_of(path: Path) -> object:
    """Return what counts of one of this package's files: a digest of Python's syntax, or C's words without comments."""
    source = SOURCES_AT_IMPORT[path]
    return source_digest(source) if path.suffix == ".py" else re.sub(r"(?s)/\*.*?\*/", "", source.decode()).split()


def built_in_code(package: str, loaded: type | None) -> str:
    """Identify a built-in method by its package's files, and by what a program has replaced in its class."""
    if _sources() != SOURCES_AT_IMPORT:  # it was edited while this program ran, which may hold either version
        return unidentified()
    folders = {_HERE / package, _HERE / "protocols"}
    files = [path for path in SOURCES_AT_IMPORT if path.parent == _HERE or folders & {*path.parents}]
    digest = fingerprint([_code_of(path) for path in files])
    if loaded and (replaced := replaced_attributes(loaded)):
        patches = UsersCode(replaced)
        return patches.digest if patches.unknown else fingerprint([digest, patches.digest])
    return digest


def replaced_attributes(kind: type) -> dict[str, Any]:
    """Return the attributes of a built-in class, or of its parents, that were set after their definition."""
    return {
        name: value
        for parent in reversed(kind.__mro__[:-1])
        for name, value in vars(parent).items()
        if name not in _NO_CODE and value is not vars(parent)["_as_defined"].get(name)
    }


def is_users(module: ModuleType | None) -> bool:
    """Say whether a module is the user's own, and not Python's, rapf's or an installed library's."""
    if module is None or module.__name__ == "__main__":
        return True
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or []), None)
    if place is None:
        return module.__name__.partition(".")[0] not in _TRUSTED and module.__spec__ is None
    path = Path(place)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(_HERE.parent)
    return path.is_absolute() and not is_pythons and not any(folder in path.parts for folder in _INSTALLED)


@cache
def _package_digest(name: str) -> str:
    """Identify an installed library, which may be the user's own, by all its Python files."""
    module = vars(sys.modules[name]) if name in sys.modules else {}
    files = [path for folder in module.get("__path__", []) for path in sorted(Path(folder).rglob("*.py"))]
    if not files and module.get("__file__"):
        files = [Path(module["__file__"])]
    return fingerprint([file_hash(file) for file in files])


def _lies_elsewhere(kind: type) -> bool:
    """Say whether a class only claims its module, as those do that `type` or a bare `exec` has made."""
    is_written_in_python = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE
    return bool(is_written_in_python) and getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind


class UsersCode:
    """Walks what is in memory, since a notebook has no file and a file may have changed since it was imported.

    From a class it follows every function, and from a function every global name and import, as far as libraries.
    """

    def __init__(self, start: Any) -> None:
        self.classes: dict[str, Any] = {}
        self.modules: dict[str, ModuleType] = {}
        self.late_imports: list[str] = []
        self.names_used: set[str] = set()
        self.unknown: str | None = None  # why the code cannot be identified
        self._package = getattr(start, "__module__", "").partition(".")[0]  # the user's, even if it is installed
        self._seen: dict[int, tuple[int, Any]] = {}  # by id: an object's number, and the object, lest its id be reused
        description = self._describe(start)
        self.digest = unidentified() if self.unknown else fingerprint(description)

    def _describe(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, complex, str, bytes, type(...)):
            return repr(value)
        if type(value) is tuple:
            return [self._describe(item) for item in value]
        if isinstance(value, CodeType):
            return self._code(value)
        if id(value) in self._seen:
            return ["as before", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        return [type(value).__name__, self._object(value)]

    def _is_own(self, name: str) -> bool:
        module = sys.modules.get(name)
        if not (is_users(module) or (name.partition(".")[0] == self._package and self._package not in _TRUSTED)):
            return False
        self.modules |= {name: module} if module else {}
        return True

    def _library(self, module: str, name: str = "") -> list[str]:
        package = module.partition(".")[0]
        return [module, name, "" if package in _TRUSTED else _package_digest(package)]

    def _module(self, module: ModuleType) -> Any:
        if not self._is_own(module.__name__):
            return self._library(module.__name__)
        if not (file := vars(module).get("__file__") or ".py").endswith(".py"):
            return file_hash(Path(file))
        return self._describe({name: value for name, value in vars(module).items() if not name.startswith("__")})

    def _class(self, kind: type) -> Any:
        if kind.__module__.startswith("rapf.incremental.") and hasattr(kind, "_as_defined"):
            code = built_in_code(kind.__module__.split(".")[2], kind)
            self.unknown = self.unknown or ("rapf's source has changed" if code.startswith("unidentified") else None)
            return [kind.__name__, code]
        if not self._is_own(kind.__module__) and not _lies_elsewhere(kind):
            return self._library(kind.__module__, kind.__qualname__)
        self.classes.setdefault(kind.__qualname__, kind)
        members = {name: value for name, value in sorted(vars(kind).items()) if name not in _NO_CODE}
        return [kind.__name__, self._describe(kind.__bases__), self._describe(members)]

    def _function(self, function: FunctionType) -> Any:
        code, names = function.__code__, function.__globals__
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                closure.append(cell.cell_contents)
        if not self._is_own(names.get("__name__", "__main__")):  # a library's decorator may still hold the user's code
            held = [*closure, getattr(function, "__wrapped__", None)]
            own = [each for each in held if isinstance(each, FunctionType) and self._is_own(each.__module__)]
            options = [each for each in closure if own or isinstance(each, int | float | str)]
            return [self._library(names["__name__"], function.__qualname__), self._describe((*own, *options))]
        self.classes.setdefault(function.__qualname__, function)
        parts = code, function.__defaults__, function.__kwdefaults__, vars(function), *closure
        return [self._describe(parts), self._uses(code, names)]

    def _code(self, code: CodeType) -> Any:
        steps = [[step.opname, self._describe(step.argval)] for step in dis.get_instructions(code)]
        return [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable.hex(), steps]

    def _uses(self, code: CodeType, names: dict[str, Any]) -> list[Any]:
        """Describe the global values that this code reads, and the modules that it imports as it runs."""
        self.names_used.update(set(code.co_names) - {code.co_name})  # a call of super() is no use
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        found = []
        for place, step in enumerate(steps):
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            if isinstance(step.argval, CodeType):
                found += self._uses(step.argval, names)
            elif step.opname == "IMPORT_NAME":
                level, members = steps[place - 2].argval, steps[place - 1].argval or ()
                found += self._imported("." * level + step.argval, members, names.get("__package__"))
            elif step.arg is not None and step.opcode in dis.hasname and step.argval in _RUNS_OTHER_CODE:
                if is_global or step.argval != "eval":  # module.eval() only switches dropout off
                    self.unknown = f"it calls {step.argval}"
            elif is_global and step.argval in names and not step.argval.startswith("__"):
                found.append(self._describe(names[step.argval]))
        return found

    def _imported(self, name: str, members: tuple[str, ...], package: str | None) -> list[Any]:
        found = []
        name = importlib.util.resolve_name(name, package)
        for each in name.partition(".")[0], name, *(f"{name}.{member}" for member in members):
            with suppress(ImportError):  # the member is no module, or the method will say for itself what is missing
                found.append(self._describe(importlib.import_module(each)))
                self.late_imports += [each] if each in self.modules else []
        return found

    def _object(self, value: Any) -> Any:
        if type(value) is list:
            return [self._describe(item) for item in value]
        if type(value) in (set, frozenset):
            return [self._describe(item) for item in sorted(value, key=repr)]
        if type(value) in (dict, MappingProxyType):
            return [self._describe(pair) for pair in value.items()]
        if isinstance(value, property):
            return self._describe((value.fget, value.fset))
        if isinstance(value, cached_property):
            return self._describe(value.func)
        if isinstance(value, logging.Logger | io.IOBase) and not getattr(value, "readable", bool)():
            return None  # it only takes output
        if hasattr(type(value), "__array__"):
            array = np.ascontiguousarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
            content = (
                self._describe(array.tolist()) if array.dtype.hasobject else hashlib.sha256(array.data).hexdigest()
            )
            return [str(array.dtype), array.shape, content]
        if callable(wrapped := getattr(value, "__wrapped__", None)) and not self._is_own(type(value).__module__):
            return self._describe(wrapped)  # a static method, or a cached function
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # whatever cannot be copied cannot be described
            self.unknown = f"it uses a {type(value).__name__}"
            return None
        if isinstance(recipe, str):
            return [getattr(value, "__module__", None), recipe]
        return self._describe((*recipe[:3], *(list(items or ()) for items in recipe[3:5])))
