"""Column names: they match regardless of letter case, padding and separators."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

from fullcount.data.column_formats import ColumnFormats

_ID_NAME = re.compile(
    r"(^|[\W_])(?i:id|key|index|idx|uuid|row([\W_]?(id|no|nr|num|number|names?))?)$|[a-z]I[dD]$"
    r"|^(Unnamed: 0)?$"
)
# These match a name's `words`.
_BIRTH = re.compile(r"birth|born|\b(dob|bday)\b")
_DEADLINE = re.compile(r"\b(expir|until|renew|matur|deadline)|\b(due|ends?|to|next)\b")
_PAST = re.compile(r"\b(last|latest|left|paid|sent|cancel\w*|churn\w*|\w\w+ed)\b")
_PLANNED = re.compile(r"\b(sched|plan|expect|estimat|promis|request)")


@lru_cache(maxsize=2**15)
def name_key(name: str) -> str:
    """The same for `Unit Price`, `unit_price` and ` UNIT-PRICE `."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", "_", folded)


def renames(
    present: Collection[str], wanted: Iterable[str], trained: ColumnFormats
) -> dict[str, str]:
    """The wanted name for each present one that is another spelling of it, and of it alone.

    Columns that training told apart by their spelling keep it.
    """
    exact = {name for name in trained if trained[name].has_namesake}
    present, wanted = set(present) - exact, set(wanted) - exact
    alike = defaultdict[str, tuple[list[str], list[str]]](lambda: ([], []))
    for name in wanted - present:
        alike[name_key(name)][1].append(name)
    for name in present - wanted if alike else ():
        alike[name_key(name)][0].append(name)
    return {old[0]: new[0] for old, new in alike.values() if len(old) == len(new) == 1}


def quoted(name: str) -> str:
    """As an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def words(name: str) -> str:
    """In lower case, with spaces between them."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def is_named_as_birth(name: str) -> bool:
    return bool(_BIRTH.search(words(name)))


def is_named_as_deadline(name: str) -> bool:
    return bool(_DEADLINE.search(words(name)))


def is_named_as_past(name: str) -> bool:
    """As a time at which something did happen."""
    return bool(_PAST.search(words(name))) and not _PLANNED.search(words(name))


def is_named_as_id(name: str) -> bool:
    return bool(_ID_NAME.search(name))
