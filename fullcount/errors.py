"""The failures that are reported without a traceback, notices, and helpers to word them."""

import difflib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from fullcount.credentials import redacted

_QUOTED_CHARACTERS = 60
_LISTED_NAMES = 8


def notify(message: str) -> None:
    """Tells the user of a guess, or of something that was left out. Commands print it as a note."""
    logging.getLogger("fullcount").warning(redacted(message))


@contextmanager
def notices_where(is_shown: Callable[[str], bool]) -> Iterator[None]:
    """Drops the other notices until the block ends."""

    def keep(record: logging.LogRecord) -> bool:
        return is_shown(record.getMessage())

    (logger := logging.getLogger("fullcount")).addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


@contextmanager
def files_named(subjects: Mapping[str, str]) -> Iterator[None]:
    """Errors and notices name what each of these files stands for, such as a data frame."""

    def reworded(message: str) -> str:
        for path, subject in subjects.items():
            message = message.replace(path, subject)
        return message

    def reword(record: logging.LogRecord) -> bool:
        record.msg = reworded(record.msg)
        return True

    (logger := logging.getLogger("fullcount")).addFilter(reword)
    try:
        yield
    except InputError as error:
        error.args = (reworded(str(error)),)
        raise
    finally:
        logger.removeFilter(reword)


def each_notice_once() -> AbstractContextManager[None]:
    seen = Counter[str]()

    def is_new(message: str) -> bool:
        seen[message] += 1
        return seen[message] == 1

    return notices_where(is_new)


class InputError(ValueError):
    """A fault in the user's data, config or module. The message says where, why and what to do."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redacted(message))


class MissingExtra(InputError, ImportError):
    """What was asked for needs an extra that is not installed."""


class ValidationStop(InputError):
    """A gate of the config stopped the run. The run sets `summary` on the way out."""

    summary: dict | None = None


class FullDisk(RuntimeError):
    """A write failed for want of space."""


class LedgerError(RuntimeError):
    """Rows went missing or were repeated, or a stored artifact no longer matches its manifest."""


class LockLost(RuntimeError):
    """Another run has taken over a lease, so this one may commit nothing more."""


class WorkerDied(RuntimeError):
    """A worker process ended without an answer."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts `place` before an InputError from code that does not know which file it is reading."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith(place):
            error.args = (f"{redacted(place)}: {error}",)
        raise


def quote(value: str | bytes) -> str:
    """A piece of user data, cut short and escaped for a message."""
    text = redacted(value.decode(errors="replace") if isinstance(value, bytes) else value)
    return repr(text[:_QUOTED_CHARACTERS]) + ("..." if len(text) > _QUOTED_CHARACTERS else "")


def listing(names: Iterable[str]) -> str:
    """The first few names, quoted, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(quote, names[:_LISTED_NAMES])) + more


def file_range(first: str, last: str) -> str:
    """The place of rows that come from these two files, and any between them."""
    return first if first == last else f"{first} to {last}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {quote(nearest[0])}?" if nearest else f"Choose from {listing(known)}."


def refuse(subject: str, problems: Iterable[str]) -> None:
    """Raises one error with a line for each problem, if there are any."""
    if lines := [f"{subject} {problem}".strip() for problem in problems]:
        raise InputError("\n".join(lines))


def require_known(name: str, known: Collection[str], complaint: str) -> None:
    """`complaint` has {} where the name goes."""
    if name not in known:
        before, _, after = complaint.rpartition("{}")
        raise InputError(f"{before}{quote(name)}{after}. {suggestion(name, known)}")
