"""Lets a package offer names whose modules are slow to import."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def on_first_use(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A module `__getattr__`. `homes` gives the names in each module, relative to `package`."""

    def find(name: str) -> Any:
        for module in (module for module, names in homes.items() if name in names):
            return getattr(importlib.import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
