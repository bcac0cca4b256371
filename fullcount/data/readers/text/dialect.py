"""Works out from the start of a file its syntax, its columns' names and where its data starts."""

import codecs
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fullcount.data.readers import streams
from fullcount.data.readers.streams import Source
from fullcount.data.readers.text.header import (
    column_names,
    count_titles,
    count_unit_rows,
    is_header,
    is_number,
    joined_names,
)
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
from fullcount.errors import InputError, naming
from fullcount.read_options import ReadOptions

# On a tie the earlier wins: commas turn up inside numbers and text far more than the others do.
_DELIMITERS = "\t\x01;,|"
_FIRST_SAMPLE_BYTES = 2**14
_SAMPLE_RECORDS = 100
_HEADER_RECORDS = 50


@dataclass(frozen=True)
class Dialect:
    """A text file's syntax, titles and header.

    Attributes:
        names: Every column's name. The header gave none to the ones in `unnamed`.
        header: The header as written, or None.
        skipped_bytes, skipped_lines: What comes before the first row of data.
        titles: The lines above the header that hold text.
        unit_rows: The rows below the header that describe the columns.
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
    unit_rows: int = 0
    is_header_assumed: bool = False


def sniff_dialect(source: Source, options: ReadOptions, known: Collection[str] = ()) -> Dialect:
    """`known` are column names from other files, which help to tell a header from data."""
    sample, whole = _sample(source, options.skip_rows or 0)
    begin = len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0
    for _ in range(min(options.skip_rows or 0, len(sample))):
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
    rows = [tokens.texts(record, syntax) for record in records[:_HEADER_RECORDS]]
    known = {*known, *(options.columns or ())}
    top = 0 if options.skip_rows is not None else count_titles(rows, records, known, options)
    first, body = records[top], rows[top + 1 :]
    with naming(f"{source.path}, line {count_lines(data, 0, int(tokens.starts[first])) + 1}"):
        # A malformed first row is no header: the prescan reports it.
        verdict = bool(tokens.kinds[first] == ROW) and is_header(rows[top], body, known, options)
        has_header, is_strict = verdict is not False, options.inference == "stock"
        unit_rows = (
            0 if options.keep_all_rows or is_strict or not has_header else count_unit_rows(body)
        )
        if has_header and options.trim is None and _is_padded(rows[top]):
            syntax = replace(syntax, trim=True)
            tokens = tokenize(data, syntax, whole)
            rows[top] = tokens.texts(first, syntax)
        is_joined = unit_rows and len(body[0]) == len(rows[top])
        cells = joined_names(rows[top], body[0]) if is_joined else rows[top]
        names, unnamed = column_names(cells, body, has_header, options)
    skipped = begin + int(tokens.starts[records[top + unit_rows] + has_header])
    return Dialect(
        source,
        syntax,
        names,
        unnamed,
        header=tokens.raw(first) if has_header else None,
        skipped_bytes=skipped,
        skipped_lines=count_lines(view(sample), 0, skipped),
        titles=[tokens.raw(record).decode(errors="replace") for record in records[:top]],
        unit_rows=unit_rows,
        is_header_assumed=verdict is None and bool(body),
    )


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
        if character == " " and not any(map(is_number, tokens.texts(sound[-1], padded))):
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


def _is_padded(header: list[str]) -> bool:
    return len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
