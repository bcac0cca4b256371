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
_BIRTH_NAME = re.compile(r"(?i:birth|born)|(?<![A-Za-z])(?i:dob)(?![a-z])|[a-z]D(ob|OB)(?![a-z])")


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


def is_named_as_birth(name: str) -> bool:
    return bool(_BIRTH_NAME.search(name))


def is_named_as_id(name: str) -> bool:
    return bool(_ID_NAME.search(name))
