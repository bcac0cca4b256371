"""Imports that are put off or left out: those that are slow, and those that need an extra."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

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


def hide(package: str) -> None:
    """From now on it seems not to be installed, to this process and to its workers."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]


def hidden_packages() -> list[str]:
    return [name for name, module in sys.modules.copy().items() if module is None]


def on_first_use(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. `homes` gives the names in each module below fullcount."""

    def find(name: str) -> Any:
        for module in (module for module, names in homes.items() if name in names):
            if module.startswith(("components.", "tensorflow.")):
                require_extra("tfx", f"{package}.{name}")
            return getattr(importlib.import_module(f"fullcount.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
