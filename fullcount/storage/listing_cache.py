"""The listings that a run takes only once: of its inputs, and of the folders it has committed."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_listings: ContextVar[dict[Hashable, Any]] = ContextVar("listings")


@contextmanager
def caching_listings() -> Iterator[None]:
    """The listings last until the outermost block ends."""
    token = _listings.set(cached_listings())
    try:
        yield
    finally:
        _listings.reset(token)


def cached_listings() -> dict[Hashable, Any]:
    """Outside `caching_listings`, it is empty at every call."""
    return _listings.get({})
