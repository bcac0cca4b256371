"""Loads the user's modules, finds the local files that they import, and locates their errors."""

import ast
import functools
import importlib.machinery
import importlib.util
import inspect
import io
import re
import runpy
import shutil
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from fullcount.credentials import redacted
from fullcount.errors import InputError, LedgerError, quote

# With any of these, the source alone does not say what is imported.
_DYNAMIC = re.compile(rb"sys\.path|from sys import|addsitedir|importlib|__import__|runpy|\bexec\(")
_SUFFIXES = (*importlib.machinery.EXTENSION_SUFFIXES, ".py")
# TensorFlow rewrites traced functions into temporary modules.
_GENERATED = "__autograph_generated"

_watchers: list[set[Path]] = []
_MESSAGE_CHARACTERS = 600


def imported_files(module_file: Path, *, name: str = "", may_run: bool = True) -> dict[Path, Path]:
    """The module and every local file it can import, each with its path below an import root.

    Installed packages are not local. A module that changes the search path or imports by a
    computed name is run once to see what it finds, if `may_run`.

    Args:
        name: The module's dotted name, if it is imported by one.
    """
    importlib.invalidate_caches()
    with isolated_imports():
        sys.path.append(str(module_file.parent))
        start = [
            (module_file, Path(module_file.name)),
            *(_absolute(name.split(".")) if name else ()),
        ]
        files = _closure(start)
        if may_run and any(_DYNAMIC.search(_source(file)) for file in files):
            discard_bytecode(files)
            files = _closure([*((f, Path(f.name)) for f in _files_run_by(module_file)), *start])
    return files


@contextmanager
def isolated_imports() -> Iterator[set[Path]]:
    """Forgets the local modules that the block imports, so that the next run sees any edits.

    Gives a set that holds their files once the block has ended.
    """
    search_path, known = list(sys.path), set(sys.modules)
    _watchers.append(set())
    try:
        yield _watchers[-1]
    finally:
        for name in set(sys.modules) - known:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if name.startswith(_GENERATED) or not str(file).endswith(".py"):
                continue
            if is_local(path := Path(str(file)).resolve()):
                del sys.modules[name]
                for watcher in _watchers:
                    watcher.add(path)
        _watchers.pop()
        # Libraries add their own folders as they load, and go on needing them.
        sys.path[:] = [p for p in sys.path if p in search_path or not is_local(Path(p).resolve())]


def discard_bytecode(files: Iterable[Path]) -> None:
    """Python would run the old code after an edit that keeps a file's size and time."""
    for file in files:
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()


def _closure(start: Sequence[tuple[Path, Path]]) -> dict[Path, Path]:
    """Follows imports from the end of `start`, whose files have their true import paths."""
    pending = list(start)
    files: dict[Path, Path] = {}
    while pending:
        file, relative = pending.pop()
        if (file := file.resolve()) not in files and file.is_file():
            files[file] = relative
            pending += _imports_of(file, relative)
    return files


def _imports_of(file: Path, relative: Path) -> Iterator[tuple[Path, Path]]:
    try:
        tree = ast.parse(_source(file))
    except (SyntaxError, ValueError):  # Loading the module reports it.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _absolute(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                parts = [*(node.module.split(".") if node.module else ()), alias.name]
                if node.level == 0:
                    yield from _absolute(parts)
                elif node.level <= len(relative.parents):
                    above = node.level - 1
                    yield from _below([file.parents[above]], relative.parents[above], parts)


def _absolute(parts: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    try:
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    folders = [Path(folder).resolve() for folder in spec.submodule_search_locations or ()]
    if spec.has_location and is_local(origin := Path(str(spec.origin)).resolve()):
        yield origin, Path(parts[0], origin.name) if folders else Path(origin.name)
    yield from _below(list(filter(is_local, folders)), Path(parts[0]), parts[1:])


def _below(
    folders: Sequence[Path], relative: Path, parts: Sequence[str]
) -> Iterator[tuple[Path, Path]]:
    """Every file that could be a step of this dotted name. Those that do not exist are harmless."""
    for part in parts:
        for folder in folders:
            for name in (f"{part}/__init__.py", *(part + suffix for suffix in _SUFFIXES)):
                yield folder / name, relative / name
        folders, relative = [folder / part for folder in folders], relative / part


def _files_run_by(module_file: Path) -> list[Path]:
    names: list[str] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "<module>":
            names.append(frame.f_code.co_filename)

    profiler = sys.getprofile()
    sys.setprofile(note)
    try:
        # Loading the module for real shows its output and reports its faults.
        with suppress(Exception, SystemExit), redirect_stdout(io.StringIO()):
            runpy.run_path(str(module_file), run_name="fullcount_probe")
    finally:
        sys.setprofile(profiler)
    return list(filter(is_local, (Path(name).resolve() for name in dict.fromkeys(names))))


def _source(file: Path) -> bytes:
    return file.read_bytes() if file.suffix not in (".so", ".pyd") else b""


def is_local(path: Path) -> bool:
    """Whether a resolved path is the user's, and no part of Python or an installed package."""
    return not str(path.joinpath("_")).startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(f"{Path(folder).resolve()}/" for folder in folders)


@dataclass(frozen=True)
class UserModule:
    """A module file, or else the name of an importable module.

    A module file can import the files beside it, as under stock TFX. It is run from source, with
    no wheel to build or install.
    """

    file: Path | None = None
    name: str = ""

    def __getstate__(self) -> dict[str, Any]:
        """Includes the module's folder, so that the files beside it go to a job's workers too."""
        return {**vars(self), "_folder": self.file and self.file.parent}

    def load(self) -> ModuleType:
        if self.file is None:
            try:
                return importlib.import_module(self.name)
            except Exception as error:
                raise InputError(f"Cannot import {quote(self.name)}: {describe(error)}") from error
        if not self.file.is_file():
            raise InputError(f"{self.file}: no such module file. Check module_file.")
        if str(self.file.parent) not in sys.path:
            sys.path.append(str(self.file.parent))
        module = ModuleType(f"fullcount_user_{self.file.stem}")
        module.__file__ = str(self.file)
        sys.modules[module.__name__] = module
        with reported_at(self.file):
            exec(compile(self.file.read_bytes(), self.file, "exec"), module.__dict__)
        return module

    @contextmanager
    def loaded(self) -> Iterator[ModuleType]:
        """Forgets what the module imported afterwards, so that the next run sees any edits."""
        with isolated_imports():
            yield self.load()

    def files(self, may_run: bool = True) -> list[Path]:
        """The module and the local files that it imports. Empty if `load` will not find it."""
        file = self.file
        if file is None:
            with suppress(Exception), isolated_imports():  # This imports the packages above it.
                file = Path(importlib.util.find_spec(self.name).origin)  # type: ignore[union-attr,arg-type]
        return list(imported_files(file, name=self.name, may_run=may_run)) if file else []

    def copied_to(self, folder: Path) -> "UserModule":
        """The same module in a folder that workers on other machines can read."""
        if self.file is None:
            return self
        beside = {file: Path(file.name) for file in self.file.parent.glob("*.py")}
        for file, relative in [*imported_files(self.file).items(), *beside.items()]:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / relative)
        return replace(self, file=folder / self.file.name)


def function_in(module: ModuleType, name: str, config: Mapping[str, Any]) -> Callable[..., Any]:
    """The module's function, given `config` if it has a `custom_config` parameter."""
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{module.__file__} has no function named {name}. Define it there.")
    if "custom_config" in inspect.signature(function).parameters:
        return functools.partial(function, custom_config=config)
    return function


def source_file(function: Callable[..., Any]) -> Path | None:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Path(code.co_filename) if code else None


@contextmanager
def reported_at(file: Path | None) -> Iterator[None]:
    """Turns an exception that passed through the user's code into an error at their line."""
    try:
        yield
    except (InputError, LedgerError):
        raise
    except Exception as error:
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, error.lineno))
        if line := innermost_line(frames, file):
            raise InputError(f"{line}: {describe(error)}") from error
        raise


def innermost_line(frames: Iterable[tuple[str, int | None]], file: Path | None) -> str | None:
    """The last of these frames that is in `file` or in a file beside it."""
    lines = [
        f"{name}, line {line}" for name, line in frames if file and Path(name).parent == file.parent
    ]
    return lines[-1] if lines else None


def describe(error: BaseException) -> str:
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {redacted(message or '')[:_MESSAGE_CHARACTERS]}"
