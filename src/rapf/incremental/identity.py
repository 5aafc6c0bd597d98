"""A digest of a method's source, which tells its versions apart. Comments, docstrings and paths are no part of it.

It cannot cover what code reads as it runs. So it names a user's method, but does not prove its stored runs current.
"""

import ast
import importlib
import importlib.util
import inspect
import re
import secrets
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rapf.files import fingerprint

_HERE = Path(__file__).parent
_OF_IMAGES = [_HERE.parent / "extract" / name for name in ("images.py", "views.py", "encoders/vit.py")]
_OF_ALL = [_HERE.parent / name for name in ("devices.py", "kernels.py", "kernels.h")]
_INSTALLED = "site-packages", "dist-packages"
_SET_BY_PYTHON = {"__annotations__", "__abstractmethods__", "__slotnames__", "_abc_impl", "_parameter_types"}

_as_defined: dict[type | ModuleType, dict[str, Any]] = {}


def _sources() -> dict[Path, bytes]:
    """Return the files that can decide a built-in method's numbers."""
    paths = [*_HERE.rglob("*.py"), *_HERE.rglob("*.c"), *_OF_ALL, *_OF_IMAGES]
    return {path: path.read_bytes() for path in sorted(paths) if path.stem not in ("contract", "identity", "methods")}


_AT_IMPORT = _sources()


def unidentified() -> str:
    """Return an identity that no other run has."""
    return f"unidentified-{secrets.token_hex(8)}"


@cache
def _syntax_digest(source: bytes) -> str:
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
    source = _AT_IMPORT[path]
    return _syntax_digest(source) if path.suffix == ".py" else re.sub(r"(?s)/\*.*?\*/", "", source.decode()).split()


def built_in_code(package: str) -> str:
    """Identify a built-in method by its package's files, and those that all methods share."""
    if _sources() != _AT_IMPORT:  # it was edited while this program ran, which may hold either version
        return unidentified()
    folder = _HERE / package
    files = [path for path in _AT_IMPORT if path.parent in (_HERE, _HERE.parent) or folder in path.parents]
    return fingerprint([_code_of(path) for path in files + (_OF_IMAGES if package == "backbone" else [])])


def note_definition(kind: type) -> None:
    """Note what a built-in class and the modules that it rests on hold, for `patched_names`."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("rapf.incremental.")]
    owners: list[type | ModuleType] = [kind, *modules]
    for owner in owners:
        now = {name: value for name, value in vars(owner).items() if not _is_late_patch(owner, name, value)}
        _as_defined[owner] = now | _as_defined.get(owner, {})


def _is_late_patch(owner: type | ModuleType, name: str, value: object) -> bool:
    """A module is noted when its class is made. So the functions below that are told from patches by their module."""
    is_late = owner in _as_defined and name not in _as_defined[owner]
    return is_late and inspect.isfunction(value) and not str(value.__module__).startswith("rapf.")


def patched_names() -> list[str]:
    """Name the attributes of built-in methods, and the globals of their modules, that a program has replaced."""
    return [
        f"{owner.__name__}.{name}"
        for owner, defined in _as_defined.items()
        for name, value in vars(owner).items()
        if name not in _SET_BY_PYTHON and value is not defined.get(name)
        if name in defined or isinstance(owner, type) or _is_late_patch(owner, name, value)
    ]


def is_users(module: ModuleType | None) -> bool:
    """Say whether a module is the user's own, and not Python's, rapf's or an installed library's."""
    if module is None or module.__name__ == "__main__":
        return True
    return _is_users_place(vars(module).get("__file__") or next(iter(vars(module).get("__path__") or []), ""))


def _is_users_place(place: str) -> bool:
    path = Path(place)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(_HERE.parent)
    return path.is_absolute() and not is_pythons and not any(folder in path.parts for folder in _INSTALLED)


def functions_of(kind: type) -> list[Any]:
    """Return the functions in a class's body, without their decorators."""
    members = [getattr(each, "fget", None) or getattr(each, "func", each) for each in vars(kind).values()]
    return [function for function in map(inspect.unwrap, members) if inspect.isfunction(function)]


class UsersSource:
    """The files of a user's classes, and the user's own modules that they import, at any depth."""

    def __init__(self, kinds: Iterable[type]) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.late_imports: list[str] = []  # those that are imported inside a function
        self._digests: list[str] = []
        for kind in kinds:
            self._package = kind.__module__.partition(".")[0]  # the user's, even if it is installed
            if getattr(module := sys.modules.get(kind.__module__), "__file__", None):
                self._add_module(module)
            else:
                self._add_cell(kind)
        known = not any(digest.startswith("unidentified") for digest in self._digests)
        self.digest = fingerprint(self._digests) if known else unidentified()

    def _add_module(self, module: ModuleType | None) -> None:
        if module is None or module.__name__ in self.modules:
            return
        if is_users(module) or module.__name__.partition(".")[0] == self._package:
            self.modules[module.__name__] = module
            if (path := Path(vars(module).get("__file__") or "")).suffix == ".py" and path.is_file():
                self._add_source(path.read_bytes(), module.__package__)
            elif module.__name__ == "__main__":  # a script on standard input
                self._digests.append(unidentified())

    def _add_cell(self, kind: type) -> None:
        """A notebook has no file, but keeps the text of its functions."""
        for function in functions_of(kind):
            if function.__code__.co_filename == "<string>" and function.__name__.startswith("__"):  # by @dataclass
                continue
            try:
                self._add_source(textwrap.dedent(inspect.getsource(function)).encode(), None)
            except (OSError, SyntaxError):
                self._digests.append(unidentified())
            for value in list(function.__globals__.values()):
                if (module := inspect.getmodule(value)) and module.__name__ != "__main__":
                    self._add_module(module)

    def _add_source(self, source: bytes, package: str | None) -> None:
        self._digests.append(_syntax_digest(source))
        tree = ast.parse(source)
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        late = [name for function in functions for name in _imports(function, package)]
        for name in _imports(tree, package):
            with suppress(ImportError, ValueError):  # it is no module, or the method will say what is missing
                if name in late and name not in sys.modules and _lies_with_user(name.partition(".")[0]):
                    importlib.import_module(name)
            self._add_module(sys.modules.get(name))
        self.late_imports += [name for name in late if name in self.modules]


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yield every name that may be a module which this code imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from (alias.name.partition(".")[0], alias.name)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name.partition(".")[0], name, *(f"{name}.{alias.name}" for alias in node.names))


def _lies_with_user(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and _is_users_place(spec.origin or next(iter(spec.submodule_search_locations or []), ""))
