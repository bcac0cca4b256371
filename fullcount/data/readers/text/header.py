"""Finds among a file's first rows its titles, its header, rows of units, and the columns' names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from fullcount.data.cell_tally import ERROR_CELL, meaning_of
from fullcount.data.names import name_key
from fullcount.engine.kernels.numbers import DEFAULT_NULLS
from fullcount.errors import InputError, quote
from fullcount.read_options import ReadOptions

_EVIDENCE_ROWS = 40
# The rows below a header that may still be part of it, and the rows of data that it takes to tell.
_MOST_UNIT_ROWS, _FEWEST_ROWS = 2, 3
_NO_VALUE = {"", *DEFAULT_NULLS}
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
# What no name looks like: an address, a link, or a sentence.
_NO_NAME = re.compile(r"\S+@\S+\.\S+|https?://.*|.{80,}[^?]")

Row = Sequence[str]


def count_titles(
    rows: Sequence[Row], records: Sequence[int], known: Collection[str], options: ReadOptions
) -> int:
    """How many leading rows are titles or notes. In doubt none, so that odd rows are reported."""
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width] * (width > 1), width == len(rows[0])))
    if width > 1 and widths[width] < len(rows) / 2 and len(rows[-1]) != width:
        return 0
    top = 0
    while top + 1 < len(rows) and (len(rows[top]) != width or _is_padded_title(rows[top])):
        top += 1
    if top == 0 or len(rows[top]) != width:
        return 0
    if any(is_number(cell) for row in rows[:top] for cell in row[:1]):
        return 0
    set_apart = records[top] > records[top - 1] + 1 or all(r[0].startswith("#") for r in rows[:top])
    votes = _header_votes(rows[top], rows[top + 1 :], known)
    # One word above wider rows is more likely the header of a single column than a title.
    phrases = all(" " in row[0].strip() and not any(row[1:]) for row in rows[:top])
    is_minor = top < len(rows) - top - 1
    unlike_data = votes == {True} or (
        phrases and is_minor and (not votes or options.header is False)
    )
    if len(rows[0]) == width and not (set_apart or votes == {True}):
        return 0  # Likely a row of data with only its first cell filled.
    return top if set_apart or unlike_data else 0


def _is_padded_title(row: Row) -> bool:
    """A spreadsheet pads its title rows with delimiters to the table's width."""
    filled = [index for index, cell in enumerate(row) if cell.strip()]
    return len(row) > 1 and (filled == [0] or (filled == [0, 1] and len(row) > 4))


def is_header(
    row: Row, body: Sequence[Row], known: Collection[str], options: ReadOptions
) -> bool | None:
    """None if nothing speaks for or against it. It is then one, since most files have one."""
    if options.header is not None:
        return options.header
    votes = _header_votes(row, body, known)
    if options.columns is not None:  # The user had to name the columns.
        return votes == {True} and _is_certain(row, body, known)
    if len(votes) > 1:
        raise InputError(
            f"the first row, {quote(','.join(row))}, may be a header or data. Set `header` to true "
            "or false."
        )
    return votes.pop() if votes else None


def _columns_below(row: Row, body: Sequence[Row]) -> list[list[str]]:
    body = [other for other in body[:_EVIDENCE_ROWS] if len(other) == len(row)]
    return [[other[i].strip() for other in body if has_value(other[i])] for i in range(len(row))]


def _is_certain(row: Row, body: Sequence[Row], known: Collection[str]) -> bool:
    """Whether it has known names, or a word above a column of numbers or times."""
    cells, keys = [cell.strip() for cell in row], set(map(name_key, known))
    if keys and sum(name_key(cell) in keys for cell in cells) * 2 > len(cells):
        return True
    pairs = zip(cells, _columns_below(row, body), strict=True)
    return any(_is_word(cell) and _is_typed(column) for cell, column in pairs)


def _header_votes(row: Row, body: Sequence[Row], known: Collection[str]) -> set[bool]:
    """Whether the row is a header, by each sign that there is."""
    if _is_certain(row, body, known):
        return {True}
    cells = [cell.strip() for cell in row]
    if numbers := [cell for cell in cells if is_number(cell)]:
        return set() if _is_series(numbers) and all(cells[1:]) else {False}
    votes = set()
    for cell, column in zip(cells, _columns_below(row, body), strict=True):
        if row in body or not (has_value(cell) and column):
            continue
        if cell in column or _NO_NAME.fullmatch(cell) or _shares_digits(cell, column):
            votes.add(False)
        elif len(set(column)) * 5 <= len(column):  # It would recur, were it a category.
            votes.add(True)
    return votes


def _shares_digits(cell: str, column: Sequence[str]) -> bool:
    """Whether it differs from the values below only in its digits, as a date or an id does."""
    shapes = {re.sub(r"\d+", "0", value) for value in (cell, *column)}
    return len(shapes) == 1 and len(column) >= _FEWEST_ROWS


def _is_series(numbers: list[str]) -> bool:
    """Years in order, as in a wide table's header, or the positions that pandas takes for names."""
    if len(numbers) > 2 and numbers == list(map(str, range(len(numbers)))):
        return True
    years = all(re.fullmatch(r"(19|20)\d\d", number) for number in numbers)
    return years and len(numbers) > 1 and numbers == sorted(set(numbers))


def count_unit_rows(body: Sequence[Row]) -> int:
    """How many rows below the header describe the columns, as with units or a second header."""
    for count in range(min(_MOST_UNIT_ROWS, len(body) - _FEWEST_ROWS), 0, -1):
        if all(_describes(row, body[count:]) for row in body[:count]):
            return count
    return 0


def _describes(row: Row, body: Sequence[Row]) -> bool:
    """Whether it has only words above the numbers, and is not just a row with odd cells."""
    if len(row) != len(body[0]) or all(map(is_number, row)):
        return False
    words, texts = [], []
    for cell, column in zip(map(str.strip, row), _columns_below(row, body), strict=True):
        if not has_value(cell):
            continue
        if cell in column or not _is_word(cell) or re.fullmatch(ERROR_CELL, cell):
            return False
        if _is_typed(column):
            words.append(cell)
        else:
            texts.append(len(set(column)) * 5 <= len(column))
    is_bracketed = any(re.fullmatch(r"[(\[].*[)\]]", word) for word in words)
    return bool(words) and len(row) > 1 and (len(set(words)) > 1 or is_bracketed or not texts)


def has_value(cell: str) -> bool:
    cell = cell.strip()
    return cell not in _NO_VALUE and cell.lower() not in ("nan", "inf", "-inf")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_value(cell: str) -> bool:
    """Whether it is a number, an amount or a time."""
    return is_number(cell) or not (meaning_of(cell.strip()) or "bool").startswith("bool")


def _is_word(cell: str) -> bool:
    return has_value(cell) and not is_value(cell)


def _is_typed(column: Sequence[str]) -> bool:
    return (
        bool(column)
        and any(map(is_value, column[:2]))
        and sum(map(is_value, column)) * 10 > len(column) * 9
    )


def joined_names(header: Row, below: Row) -> list[str]:
    """The names in two header rows. The first names groups if it has gaps or repeats itself."""
    upper, lower = ([cell.strip() for cell in row] for row in (header, below))
    named = [name for name, other in zip(upper, lower, strict=True) if name or other]
    if all(named) and len(set(named)) == len(named):
        return upper
    names = [name or group for group, name in zip(upper, lower, strict=True)]
    if len(set(filter(None, names))) == len(named):
        return names
    for index in range(1, len(upper)):
        upper[index] = upper[index] or upper[index - 1]
    return [" ".join(filter(None, pair)) for pair in zip(upper, lower, strict=True)]


def column_names(
    first: Row, body: Sequence[Row], has_header: bool, options: ReadOptions
) -> tuple[list[str], set[str]]:
    """Every column's name, and those of them that the header lacks."""
    names = [cell.strip() for cell in first] if has_header else [""] * len(first)
    if options.columns is not None and set(options.columns) != set(names):
        width = Counter(map(len, [first, *body])).most_common(1)[0][0]
        if len(options.columns) != width:
            raise InputError(
                f"it has {width} columns but `columns` names {len(options.columns)}. Name every "
                "column, or check `delimiter`."
            )
        names = list(options.columns)
    elif body and all(len(row) == len(names) + 1 and not row[-1] for row in body):
        names.append("")  # Every row ends with a delimiter.
    unnamed = {f"column_{index + 1}" for index, name in enumerate(names) if not name}
    names = [name or f"column_{index + 1}" for index, name in enumerate(names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"in the header, {count} columns are named {quote(name)}. Rename them, or name "
                "every column in `columns`."
            )
    return names, unnamed
