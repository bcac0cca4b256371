"""The listings that a run takes only once: of its inputs, and of the folders it has committed."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

Scope = Literal["run", "step"]

_scopes: ContextVar[tuple[dict[Hashable, Any], ...]] = ContextVar("listings", default=())


@contextmanager
def caching_listings() -> Iterator[None]:
    """The outermost block is the run, and the innermost the step. Outside them nothing is kept."""
    token = _scopes.set((*_scopes.get(), {}))
    try:
        yield
    finally:
        _scopes.reset(token)


def cache_listing(key: Hashable, listing: Any, scope: Scope) -> None:
    if scopes := _scopes.get():
        scopes[0 if scope == "run" else -1][key] = listing


def cached_listing(key: Hashable) -> Any:
    return next((listings[key] for listings in _scopes.get() if key in listings), None)
