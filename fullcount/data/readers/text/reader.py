"""Cuts delimited files into byte ranges, prescans them, and reads them with the decided types."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from fullcount.data.readers.bad_rows import merge_scans
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning
from fullcount.data.readers.schemas import common_schema
from fullcount.data.readers.sniff import guess_encoding, with_encoding
from fullcount.data.readers.streams import Source
from fullcount.data.readers.text.cells import ColumnPlan, build_columns, merge_evidence
from fullcount.data.readers.text.dialect import Dialect, same_dialect, sniff_dialect
from fullcount.data.readers.text.inference import FileEvidence, as_written, decide_types, formats_of
from fullcount.data.readers.text.prescan import (
    UNCLOSED_QUOTE,
    TextRange,
    TextScan,
    classify_records,
    null_words,
    read_tokens,
    scan_range,
)
from fullcount.data.readers.text.tokenizer import EMPTY_LINE, ROW, Tokens, tokenize
from fullcount.engine import map_in_order
from fullcount.engine.kernels.buffers import view
from fullcount.engine.kernels.columns import make_batch
from fullcount.engine.kernels.numbers import spellings
from fullcount.errors import InputError, listing, notify, quote
from fullcount.read_options import ReadOptions

_BOUNDARY_WINDOW = 2**16
_BOUNDARY_CANDIDATES = 64
_TOTALS = re.compile(rb'\W*(grand )?(totals?|sum)[": ]*[,;|\t]', re.IGNORECASE)

_Scanned = list[tuple[TextRange, TextScan]]


@dataclass(frozen=True)
class _TextReader:
    dialect: Dialect
    options: ReadOptions
    plans: Mapping[str, ColumnPlan]

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        names = [
            name for name in (self.plans if columns is None else columns) if name in self.plans
        ]
        tokens = read_tokens(self.dialect, unit.start, unit.end)
        return map_in_order(partial(self._parse, names=names), tokens)

    def _parse(self, tokens: Tokens, names: Sequence[str]) -> pa.RecordBatch:
        rows = classify_records(tokens, self.dialect, self.options).rows
        plans, nulls = [self.plans[name] for name in names], spellings(null_words(self.options))
        arrays = build_columns(tokens, rows, plans, self.dialect.syntax, nulls)
        return make_batch(dict(zip(names, arrays, strict=True)), len(rows))


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    options = planning.options
    dialects = _sniff_dialects(sources, options, planning.model_columns)
    scanned = _scan_files(dialects, planning)
    dialects = [ranges[0][0].dialect for ranges in scanned]
    _announce(dialects, scanned, options)
    set_aside, quarantine = merge_scans(
        [(unit.source, scan) for ranges in scanned for unit, scan in ranges], "line"
    )
    files = [_file_evidence(ranges) for ranges in scanned]
    if planning.scoring:
        plans, formats = as_written(files, planning.scoring.decimals), {}
    else:
        plans = decide_types(files, options)
        formats = formats_of(files, plans, options)
    units, schemas = [], {}
    for dialect, ranges, file_plans in zip(dialects, scanned, plans, strict=True):
        reader = _TextReader(dialect, options, file_plans)
        schemas[dialect.source.path] = pa.schema((n, p.type) for n, p in file_plans.items())
        units += [
            InputUnit(u.key, u.source, u.size, scan.rows, u.start, u.end, reader=reader)
            for u, scan in ranges
        ]
    return Dataset("csv", units, common_schema(schemas), set_aside, quarantine, formats)


def _sniff_dialects(
    sources: Sequence[Source], options: ReadOptions, expected: Collection[str]
) -> list[Dialect]:
    dialects: list[Dialect] = []
    for source in (with_encoding(source, options.encoding) for source in sources):
        same = same_dialect(source, dialects[-1]) if dialects else None
        dialects.append(same or sniff_dialect(source, options, expected))
    if known := {name for dialect in dialects if dialect.header for name in dialect.names}:
        dialects = [
            dialect if dialect.header else sniff_dialect(dialect.source, options, known)
            for dialect in dialects
        ]
    # The names that most files, and then most bytes, agree on are the table's.
    weights: dict[frozenset[str], np.ndarray] = defaultdict(lambda: np.zeros(2, int))
    for dialect in dialects:
        if dialect.names:
            weights[frozenset(dialect.names)] += (1, dialect.source.size)
    table: set[str] = set()
    for names in sorted(weights, key=lambda names: weights[names].tolist(), reverse=True):
        stray = next(dialect for dialect in dialects if frozenset(dialect.names) == names)
        positional = stray.header is None and options.columns is None
        if table and (not names & table or positional):
            raise InputError(
                f"{stray.source.path} has columns {listing(stray.names)}, unlike the other files "
                f"({listing(sorted(table))}). Move it away, or set `columns` or `header`."
            )
        table |= names
    return dialects


def _scan_files(dialects: Sequence[Dialect], planning: Planning) -> list[_Scanned]:
    """Prescans every range, and again where its boundary or its encoding was guessed wrong."""
    files = [_cut(number, dialect, planning.unit_bytes) for number, dialect in enumerate(dialects)]
    done: dict[str, TextScan] = {}
    while pending := [unit for ranges in files for unit in ranges if unit.key not in done]:
        receipts = planning.prescan(scan_range, pending)
        done.update((receipt.unit, receipt.value) for receipt in receipts)
        for number, ranges in enumerate(files):
            source = known = ranges[0].dialect.source
            line = next(filter(None, (done[unit.key].accented_line for unit in ranges)), None)
            if line and not (source.encoding or planning.options.encoding):
                source = with_encoding(source, guess_encoding(line))
            if source != known:
                dialect = sniff_dialect(source, planning.options, planning.model_columns)
                files[number] = [_range(number, dialect, u.start, u.end) for u in ranges]
            else:
                files[number] = _join_cut_quotes(number, ranges, done)
    return [[(unit, done[unit.key]) for unit in ranges] for ranges in files]


def _cut(number: int, dialect: Dialect, unit_bytes: int) -> list[TextRange]:
    source = dialect.source
    bounds = [0]
    if source.splittable:
        count = round(source.size / unit_bytes)
        guesses = (_likely_boundary(dialect, source.size * n // count) for n in range(1, count))
        bounds += sorted(
            {guess for guess in guesses if dialect.skipped_bytes < guess < source.size}
        )
    ends = [*bounds[1:], source.size]
    return [_range(number, dialect, start, end) for start, end in zip(bounds, ends, strict=True)]


def _range(number: int, dialect: Dialect, start: int, end: int) -> TextRange:
    source = dialect.source
    key = f"{number:05d}-{start}-{end}-{source.encoding or 'utf-8'}"
    size = source.estimated_size if source.compression else end - start
    return TextRange(key, source.path, size, None, start, end, dialect=dialect)


def _likely_boundary(dialect: Dialect, position: int) -> int:
    """A line start after `position` from which rows parse cleanly, or 0. The prescan checks it."""
    stored = replace(dialect.source, encoding=None)
    for size in (_BOUNDARY_WINDOW, 64 * _BOUNDARY_WINDOW):
        window = b"".join(stored.chunks(position, min(position + size, stored.size)))
        line_ends = re.finditer(rb"\n|\r(?=[^\n])", window)
        for _, line_end in zip(range(_BOUNDARY_CANDIDATES), line_ends, strict=False):
            tokens = tokenize(view(window)[line_end.end() :], dialect.syntax, final=False)
            kinds, widths = tokens.kinds[:8], tokens.widths[:8]
            sound = (kinds == ROW) & (widths == len(dialect.names)) | (kinds == EMPTY_LINE)
            # Inside a quoted cell, its closing quote reads as a stray one or ends a plain cell.
            plain_quotes = (tokens.raw(i).count(b'"') % 2 for i in range(len(kinds)))
            if len(kinds) and sound.all() and not any(plain_quotes):
                return position + line_end.end()
    return 0


def _join_cut_quotes(
    number: int, ranges: Sequence[TextRange], done: Mapping[str, TextScan]
) -> list[TextRange]:
    """Joins each range that ended inside a quoted cell to the next."""
    joined = [ranges[0]]
    for unit in ranges[1:]:
        last = joined[-1]
        fault = done[last.key].fault if last.key in done else None
        if fault and fault.cause == UNCLOSED_QUOTE:
            joined[-1] = _range(number, last.dialect, last.start, unit.end)
        else:
            joined.append(unit)
    return joined


def _file_evidence(ranges: _Scanned) -> FileEvidence:
    first_texts: dict[int, tuple[int, str]] = {}
    lines = 0
    for _, scan in ranges:
        for position, (line, text) in scan.first_texts.items():
            first_texts.setdefault(position, (lines + line, text))
        lines += scan.places
    evidence = reduce(merge_evidence, (scan.evidence for _, scan in ranges))
    return FileEvidence(ranges[0][0].dialect, evidence, first_texts)


def _announce(
    dialects: Sequence[Dialect], scanned: Sequence[_Scanned], options: ReadOptions
) -> None:
    """Says what was guessed and skipped, once for all the files it holds for."""
    files: dict[str, list[str]] = defaultdict(list)
    for dialect, ranges in zip(dialects, scanned, strict=True):
        empty_lines = sum(scan.empty_lines for _, scan in ranges)
        guesses = list(_guesses(dialect, empty_lines, options))
        if _TOTALS.match(ranges[-1][1].last_row):
            guesses.append("the last row looks like totals, but is read as data (delete it if so)")
        if options.quote is None and chr(dialect.syntax.delimiter) not in ",;":
            guesses += _spanning_quote(ranges)
        for guess in guesses:
            files[guess].append(dialect.source.path)
    for guess, paths in files.items():
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        notify(f"{paths[0]}{more}: {guess}.")


def _spanning_quote(ranges: _Scanned) -> list[str]:
    """Where tabs divide the cells, a quote is often plain text, and then swallows rows."""
    lines = 0
    for _, scan in ranges:
        if scan.spanning is not None:
            return [
                f"a quote on line {lines + scan.spanning + 1:,} joins several lines into one row "
                "(if quotes are plain text here, set `quote` to none)"
            ]
        lines += scan.places
    return []


def _guesses(dialect: Dialect, empty_lines: int, options: ReadOptions) -> Iterator[str]:
    delimiter = chr(dialect.syntax.delimiter)
    if options.delimiter is None and delimiter != ",":
        yield f"cells are separated by {delimiter!r} (override with `delimiter`)"
    if options.encoding is None and dialect.source.encoding:
        yield f"the text is {dialect.source.encoding} (override with `encoding`)"
    if dialect.titles:
        rows = f"{len(dialect.titles)} title rows from {quote(dialect.titles[0])}"
        yield f"skipped {rows} (override with `skip_rows`)"
    if options.trim is None and dialect.syntax.trim:
        yield "spaces around cells are dropped (override with `trim`)"
    if options.header is None and options.columns is None and dialect.names and not dialect.header:
        yield "there is no header, so columns are numbered (override with `header` or `columns`)"
    if dialect.is_header_assumed:
        yield "the first row is taken for a header, though it looks like the rest (see `header`)"
    if options.header is None and options.columns is not None and dialect.header:
        yield f"the first row, {quote(dialect.header)}, is a header (override with `header`)"
    if empty_lines:
        remedy = " (keep them with `keep_all_rows`)" if len(dialect.names) == 1 else ""
        yield f"skipped {empty_lines:,} empty lines{remedy}"
