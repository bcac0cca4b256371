"""Imports that are put off or left out: those that are slow, and those that need an extra."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import Any, ClassVar

from fullcount.errors import MissingExtra

# The modules by which each extra is known to be installed.
_EXTRAS = {
    "tfx": ("tfx", "tensorflow"),
    "metadata": ("ml_metadata",),
    "beam": ("apache_beam",),
    "dask": ("apache_beam", "distributed"),
    "s3": ("s3fs",),
    "mlflow": ("mlflow",),
}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _EXTRAS[extra]))


def missing_extra(extra: str, subject: str) -> str:
    """The message for `subject`, which is what the user asked for."""
    # TFX 1.16 works on Python 3.11 but says that it does not, and only pip believes that.
    installer = "uv pip" if (extra, sys.version_info[:2]) == ("tfx", (3, 11)) else "pip"
    return (
        f"{subject} needs fullcount's `{extra}` extra. In fullcount's source folder, run: "
        f"{installer} install '.[{extra}]'"
    )


def require_extra(extra: str, subject: str) -> None:
    if not has_extra(extra):
        raise MissingExtra(missing_extra(extra, subject))


class _HidingFinder(PathFinder):
    """pyarrow would take the usual mark, a None in `sys.modules`, for the package itself."""

    hidden: ClassVar[list[str]] = []

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if name in cls.hidden else super().find_spec(name, path, target)


def hide(package: str) -> None:
    """Unless it is loaded, it now seems not to be installed, to this process and its workers."""
    if package not in sys.modules:
        _HidingFinder.hidden.append(package)
        sys.meta_path[:] = [_HidingFinder if f is PathFinder else f for f in sys.meta_path]


def hidden_packages() -> list[str]:
    return _HidingFinder.hidden.copy()


def on_first_use(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. `homes` gives the names in each module below fullcount."""

    def find(name: str) -> Any:
        for module in (module for module, names in homes.items() if name in names):
            if module.startswith(("components.", "tensorflow.")):
                require_extra("tfx", f"{package}.{name}")
            return getattr(importlib.import_module(f"fullcount.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
