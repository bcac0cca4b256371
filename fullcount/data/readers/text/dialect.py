"""Works out from the start of a file its delimiter, title rows, header and column names."""

import codecs
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fullcount.data.readers import streams
from fullcount.data.readers.streams import Source
from fullcount.data.readers.text.tokenizer import (
    EMPTY_LINE,
    NO_BYTE,
    ONLY_DELIMITERS,
    OPEN_QUOTE,
    ROW,
    Syntax,
    Tokens,
    count_lines,
    tokenize,
)
from fullcount.engine.kernels.buffers import view
from fullcount.engine.kernels.numbers import DEFAULT_NULLS
from fullcount.errors import InputError, quote
from fullcount.read_options import ReadOptions

# On a tie the earlier wins: commas turn up inside numbers and text far more than the others do.
_DELIMITERS = "\t\x01;,|"
_FIRST_SAMPLE_BYTES = 2**14
_SAMPLE_RECORDS = 100
_HEADER_EVIDENCE_ROWS = 20
_NO_VALUE = {"", *DEFAULT_NULLS}
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    """A text file's syntax, titles and header.

    Attributes:
        names: Every column's name. The header gave none to the ones in `unnamed`.
        header: The header as written, or None.
        skipped_bytes, skipped_lines: What comes before the first row of data.
        titles: The lines above the header that hold text.
        is_header_assumed: Nothing showed whether the first row is a header.
    """

    source: Source
    syntax: Syntax
    names: Sequence[str]
    unnamed: Collection[str]
    header: bytes | None
    skipped_bytes: int
    skipped_lines: int
    titles: Sequence[str]
    is_header_assumed: bool = False


def sniff_dialect(source: Source, options: ReadOptions, known: Collection[str] = ()) -> Dialect:
    """`known` are column names from other files, which help to tell a header from data."""
    sample, whole = _sample(source, options.skip_rows or 0)
    begin = len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0
    for _ in range(options.skip_rows or 0):
        line_end = re.compile(rb"\r\n?|\n|\Z").search(sample, begin)
        begin = line_end.end() if line_end else begin
    delimiter = options.delimiter
    if hint := re.compile(rb'"?sep=([ -~\t])"?\r?\n').match(sample, begin):  # Excel's convention.
        delimiter, begin = delimiter or hint[1].decode(), hint.end()

    data = view(sample)[begin:]
    syntax = _best_syntax(data, whole, delimiter, options)
    tokens = tokenize(data, syntax, whole)
    records = _leading_records(tokens)
    if not records:
        if not whole:
            cause = streams.record_too_large(source.record_limit)
            raise InputError(f"{source.path}, line 1: {cause}. Check its quotes.")
        return Dialect(source, syntax, (), (), None, len(sample), 0, ())
    if tokens.widths[records].max() > streams.MAX_COLUMNS:
        raise InputError(f"{source.path}: {streams.TOO_MANY_COLUMNS}. Check `delimiter`.")
    rows = [tokens.texts(record, syntax) for record in records[: 2 * _HEADER_EVIDENCE_ROWS]]
    known = {*known, *(options.columns or ())}
    top = 0 if options.skip_rows is not None else _count_titles(rows, records, known, options)
    first, body = records[top], rows[top + 1 :]
    # A malformed first row is no header: the prescan reports it.
    has_header = bool(tokens.kinds[first] == ROW) and _is_header(rows[top], body, known, options)
    if has_header and options.trim is None and _is_padded(rows[top]):
        syntax = Syntax(syntax.delimiter, syntax.quote, syntax.escape, trim=True)
        tokens = tokenize(data, syntax, whole)
        rows[top] = tokens.texts(first, syntax)
    names, unnamed = _column_names(source.path, rows[top], body, has_header, options)
    skipped = begin + int(tokens.starts[first + has_header])
    header, lines = tokens.raw(first) if has_header else None, count_lines(view(sample), 0, skipped)
    titles = [tokens.raw(record).decode(errors="replace") for record in records[:top]]
    assumed = has_header and options.header is None and not _header_evidence(rows[top], body, known)
    assumed &= bool(body)
    return Dialect(source, syntax, names, unnamed, header, skipped, lines, titles, assumed)


def same_dialect(source: Source, other: Dialect) -> Dialect | None:
    """The dialect of another file, if this one has the same header and its first rows fit it."""
    if other.header is None or other.unnamed or other.skipped_lines != 1 or len(other.names) < 2:
        return None
    head = source.head(_FIRST_SAMPLE_BYTES)
    if head[: other.skipped_bytes].rstrip(b"\r\n") != other.header:
        return None
    tokens = tokenize(view(head), other.syntax, final=False)
    fits = (tokens.kinds == ROW) & (tokens.widths == len(other.names))
    if len(fits) < 2 or not fits.all() or tokens.starts[1] != other.skipped_bytes:
        return None
    return replace(other, source=source)


def _sample(source: Source, skipped_lines: int) -> tuple[bytes, bool]:
    """Enough of the file's start to judge it by, and whether that is all of it."""
    size, sample = _FIRST_SAMPLE_BYTES, b""
    while True:
        previous, sample = sample, source.head(size)
        if len(sample) == len(previous):
            return sample, True
        lines = count_lines(view(sample), 0, len(sample)) - skipped_lines
        enough = lines > (_SAMPLE_RECORDS if size < 2**20 else 4)
        if (enough and _has_record(sample)) or size > source.record_limit:
            return sample, False
        size = min(size * 4, source.record_limit + 1)


def _has_record(sample: bytes) -> bool:
    return bool(_leading_records(tokenize(view(sample), Syntax(ord(",")), False)))


def _leading_records(tokens: Tokens) -> list[int]:
    blank = (tokens.kinds == EMPTY_LINE) | (tokens.kinds == ONLY_DELIMITERS)
    return np.flatnonzero(~blank)[:_SAMPLE_RECORDS].tolist()


def _best_syntax(
    data: np.ndarray, whole: bool, delimiter: str | None, options: ReadOptions
) -> Syntax:
    quote_byte = NO_BYTE if options.quote == "none" else ord(options.quote or '"')
    escape = ord(options.escape) if options.escape else NO_BYTE

    def syntax(character: str) -> Syntax:
        return Syntax(ord(character), quote_byte, escape, bool(options.trim))

    def regularity(character: str) -> float:
        """The share of records that have the most common width, if that is over one."""
        padded = Syntax(ord(character), quote_byte, escape, trim=True)
        tokens = tokenize(data, padded, whole)
        records, kinds = _leading_records(tokens), tokens.kinds.tolist()
        sound = [record for record in records if kinds[record] in (ROW, OPEN_QUOTE)]
        widths = Counter(width for width in tokens.widths[sound].tolist() if width > 1)
        if not widths:
            return 0
        width, count = widths.most_common(1)[0]
        if character == " " and not any(map(_is_number, tokens.texts(sound[-1], padded))):
            return 0
        # A few cells of a one-column file may hold the character by chance.
        is_table = count * 2 >= len(records) or width == tokens.widths[records[0]]
        is_table |= count > 1 and bool((tokens.widths[records[-count:]] == width).all())
        return count / len(records) if is_table else 0

    if delimiter is not None:
        return syntax(delimiter)
    scores = {c: regularity(c) for c in _DELIMITERS if ord(c) in data[: 2**20]}
    if any(scores.values()):
        return syntax(max(scores, key=scores.__getitem__))
    return syntax(" " if regularity(" ") == 1 else ",")


def _count_titles(
    rows: list[list[str]], records: list[int], known: Collection[str], options: ReadOptions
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
    if any(_is_number(cell) for row in rows[:top] for cell in row[:1]):
        return 0
    set_apart = records[top] > records[top - 1] + 1 or all(r[0].startswith("#") for r in rows[:top])
    evidence = _header_evidence(rows[top], rows[top + 1 :], known)
    # One word above wider rows is more likely the header of a single column than a title.
    phrases = all(" " in row[0].strip() and not any(row[1:]) for row in rows[:top])
    is_minor = top < len(rows) - top - 1
    unlike_data = evidence > 0 or (
        phrases and is_minor and (evidence == 0 or options.header is False)
    )
    if len(rows[0]) == width and not (set_apart or evidence > 0):
        return 0  # Likely a row of data with only its first cell filled.
    return top if set_apart or unlike_data else 0


def _is_padded_title(row: list[str]) -> bool:
    """A spreadsheet pads its title rows with delimiters to the table's width."""
    filled = [index for index, cell in enumerate(row) if cell.strip()]
    return len(row) > 1 and (filled == [0] or (filled == [0, 1] and len(row) > 4))


def _is_header(
    row: list[str], body: list[list[str]], known: Collection[str], options: ReadOptions
) -> bool:
    """In doubt there is a header, unless the user had to name the columns."""
    if options.header is not None:
        return options.header
    return _header_evidence(row, body, known) >= (0 if options.columns is None else 1)


def _header_evidence(row: list[str], body: list[list[str]], known: Collection[str]) -> int:
    """1 if the row is a header, -1 if it is data, 0 if nothing tells."""
    cells = [cell.strip() for cell in row]
    if sum(cell in known for cell in cells) * 2 > len(cells):
        return 1
    body = [other for other in body[:_HEADER_EVIDENCE_ROWS] if len(other) == len(row)]
    below = []
    for cell, whole in zip(cells, zip(*body, strict=True), strict=False):
        column = [other.strip() for other in whole if _has_value(other)]
        is_word = _has_value(cell) and not _is_number(cell)
        if is_word and sum(map(_is_number, column)) * 10 > len(column) * 9:
            return 1
        below.append(column)
    numbers = [cell for cell in cells if _is_number(cell)]
    if numbers:
        return 0 if _is_series(numbers) and all(cells[1:]) else -1
    repeats = sum(cell in column for cell, column in zip(cells, below, strict=False))
    return -1 if repeats * 2 > len(cells) and row not in body else 0


def _is_series(numbers: list[str]) -> bool:
    """Years in order, as in a wide table's header."""
    years = all(re.fullmatch(r"(19|20)\d\d", number) for number in numbers)
    return years and len(numbers) > 1 and numbers == sorted(set(numbers))


def _has_value(cell: str) -> bool:
    cell = cell.strip()
    return cell not in _NO_VALUE and cell.lower() not in ("nan", "inf", "-inf")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _is_padded(header: list[str]) -> bool:
    return len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])


def _column_names(
    path: str, first: list[str], body: list[list[str]], has_header: bool, options: ReadOptions
) -> tuple[list[str], set[str]]:
    names = [cell.strip() for cell in first] if has_header else [""] * len(first)
    if options.columns is not None and set(options.columns) != set(names):
        width = Counter(map(len, [first, *body])).most_common(1)[0][0]
        if len(options.columns) != width:
            raise InputError(
                f"{path} has {width} columns but `columns` names {len(options.columns)}. "
                "Name every column, or check `delimiter`."
            )
        names = list(options.columns)
    elif body and all(len(row) == len(names) + 1 and not row[-1] for row in body):
        names.append("")  # Every row ends with a delimiter.
    unnamed = {f"column_{index + 1}" for index, name in enumerate(names) if not name}
    names = [name or f"column_{index + 1}" for index, name in enumerate(names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{path}, header: {count} columns are named {quote(name)}. Rename them, or name "
                "every column in `columns`."
            )
    return names, unnamed
