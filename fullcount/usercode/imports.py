"""Finds the local files that a user's module imports, wherever they are."""

import ast
import functools
import importlib.machinery
import importlib.util
import io
import re
import runpy
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import FrameType
from typing import Any

# With any of these, the source alone does not say what is imported.
_DYNAMIC = re.compile(rb"sys\.path|from sys import|addsitedir|importlib|__import__|runpy|\bexec\(")
_SUFFIXES = (*importlib.machinery.EXTENSION_SUFFIXES, ".py")
# TensorFlow rewrites traced functions into temporary modules.
_GENERATED = "__autograph_generated"

_watchers: list[set[Path]] = []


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
        found = _closure(start)
        if may_run and any(_DYNAMIC.search(_source(file)) for file in found):
            discard_bytecode(found)
            found = _closure([*((f, Path(f.name)) for f in _files_run_by(module_file)), *start])
    return found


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
            if _is_local(path := Path(str(file)).resolve()):
                del sys.modules[name]
                for watcher in _watchers:
                    watcher.add(path)
        _watchers.pop()
        # Libraries add their own folders as they load, and go on needing them.
        sys.path[:] = [p for p in sys.path if p in search_path or not _is_local(Path(p).resolve())]


def discard_bytecode(files: Iterable[Path]) -> None:
    """Python would run the old code after an edit that keeps a file's size and time."""
    for file in files:
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()


def _closure(start: Sequence[tuple[Path, Path]]) -> dict[Path, Path]:
    """Follows imports from the last of `start` first, since they give files their true places."""
    pending = list(start)
    found: dict[Path, Path] = {}
    while pending:
        file, place = pending.pop()
        if (file := file.resolve()) not in found and file.is_file():
            found[file] = place
            pending += _imports_of(file, place)
    return found


def _imports_of(file: Path, place: Path) -> Iterator[tuple[Path, Path]]:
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
                elif node.level <= len(place.parents):
                    above = node.level - 1
                    yield from _below([file.parents[above]], place.parents[above], parts)


def _absolute(parts: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    try:
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    folders = [Path(folder).resolve() for folder in spec.submodule_search_locations or ()]
    if spec.has_location and _is_local(origin := Path(str(spec.origin)).resolve()):
        yield origin, Path(parts[0], origin.name) if folders else Path(origin.name)
    yield from _below(list(filter(_is_local, folders)), Path(parts[0]), parts[1:])


def _below(
    folders: Sequence[Path], place: Path, parts: Sequence[str]
) -> Iterator[tuple[Path, Path]]:
    """Every file that could be a step of this dotted name. Those that do not exist are harmless."""
    for part in parts:
        for folder in folders:
            for name in (f"{part}/__init__.py", *(part + suffix for suffix in _SUFFIXES)):
                yield folder / name, place / name
        folders, place = [folder / part for folder in folders], place / part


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
    return list(filter(_is_local, (Path(name).resolve() for name in dict.fromkeys(names))))


def _source(file: Path) -> bytes:
    return file.read_bytes() if file.suffix not in (".so", ".pyd") else b""


def _is_local(path: Path) -> bool:
    return not str(path.joinpath("_")).startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(f"{Path(folder).resolve()}/" for folder in folders)
