"""Cuts delimited files into byte ranges, prescans them, and reads them with the decided types."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from fullcount.data.names import name_key
from fullcount.data.readers.bad_rows import merge_scans
from fullcount.data.readers.dataset import Columns, Dataset, InputUnit, Planning
from fullcount.data.readers.schemas import common_schema
from fullcount.data.readers.sniff import guess_encoding, with_encoding
from fullcount.data.readers.streams import Source
from fullcount.data.readers.text.cells import ColumnPlan, build_columns, merge_evidence
from fullcount.data.readers.text.dialect import Dialect, same_dialect, sniff_dialect
from fullcount.data.readers.text.inference import (
    FileEvidence,
    as_text,
    decide_types,
    formats_of,
    marks_for_scoring,
)
from fullcount.data.readers.text.prescan import (
    UNCLOSED_QUOTE,
    RowRules,
    Scanned,
    TextRange,
    TextScan,
    classify_records,
    null_words,
    read_tokens,
    scan_range,
)
from fullcount.data.readers.text.summary_rows import LeftOut, find_summary_rows
from fullcount.data.readers.text.tokenizer import (
    EMPTY_LINE,
    NO_BYTE,
    ROW,
    Tokens,
    count_lines,
    tokenize,
)
from fullcount.engine import map_in_order
from fullcount.engine.kernels.buffers import view
from fullcount.engine.kernels.columns import make_batch
from fullcount.engine.kernels.numbers import spellings
from fullcount.errors import InputError, listing, naming, notify, quote
from fullcount.read_options import ReadOptions

_BOUNDARY_WINDOW = 2**16
_BOUNDARY_CANDIDATES = 64


@dataclass(frozen=True)
class _TextReader:
    """Reads one range, which starts at the line `first_line` or with the lines that it skips."""

    dialect: Dialect
    rules: RowRules
    plans: Mapping[str, ColumnPlan]
    left_out: Mapping[int, str]
    first_line: int

    def read(self, unit: InputUnit, columns: Columns) -> Iterator[pa.RecordBatch]:
        names = [
            name for name in (self.plans if columns is None else columns) if name in self.plans
        ]
        tokens = read_tokens(self.dialect, unit.start, unit.end)
        return map_in_order(partial(self._parse, names=names), tokens)

    def sampling(self) -> "_TextReader":
        return replace(self, dialect=replace(self.dialect, source=self.dialect.source.sampling()))

    def lines(self, unit: InputUnit, rows: Sequence[int]) -> list[int]:
        lines, first_row, first_line = dict[int, int](), 0, self.first_line
        for tokens in read_tokens(self.dialect, unit.start, unit.end):
            starts = tokens.starts[self._rows(tokens)].tolist()
            for row in (row for row in rows if 0 <= row - first_row < len(starts)):
                lines[row] = first_line + count_lines(tokens.data, 0, starts[row - first_row])
            if (first_row := first_row + len(starts)) > max(rows):
                break
            first_line += count_lines(tokens.data, 0, tokens.consumed)
        return [lines[row] for row in rows]

    def _rows(self, tokens: Tokens) -> np.ndarray:
        return classify_records(tokens, self.dialect, self.rules, self.left_out).rows

    def _parse(self, tokens: Tokens, names: Sequence[str]) -> pa.RecordBatch:
        rows, nulls = self._rows(tokens), spellings(null_words(self.rules.options))
        plans = [self.plans[name] for name in names]
        arrays = build_columns(tokens, rows, plans, self.dialect.syntax, nulls)
        return make_batch(dict(zip(names, arrays, strict=True)), len(rows))


def plan(sources: Sequence[Source], planning: Planning) -> Dataset:
    options = planning.options
    scanned = _scan_files(_sniff_dialects(sources, options, planning.model_columns), planning)
    _announce(scanned, options)
    set_aside, quarantine = merge_scans(
        [(unit.source, scan) for ranges in scanned for unit, scan in ranges], "line"
    )
    files = [
        FileEvidence(ranges[0][0].dialect, reduce(merge_evidence, (s.evidence for _, s in ranges)))
        for ranges in scanned
    ]
    if planning.scoring:
        plans = as_text(files, planning.scoring.formats, options)
        formats = marks_for_scoring(files, planning.scoring.formats)
    else:
        plans = decide_types(files, options)
        formats = formats_of(files, plans, options)
    units, schemas, rules = [], {}, RowRules.of(planning)
    for ranges, file_plans in zip(scanned, plans, strict=True):
        dialect, lines = ranges[0][0].dialect, 0
        schemas[dialect.source.path] = pa.schema((n, p.type) for n, p in file_plans.items())
        for unit, scan in ranges:
            first_line = (lines if unit.start else dialect.skipped_lines) + 1
            reader = _TextReader(dialect, rules, file_plans, unit.left_out, first_line)
            bounds = unit.size, scan.rows, unit.start, unit.end
            units.append(InputUnit(unit.key, unit.source, *bounds, reader=reader))
            lines += scan.places
    schema = common_schema(schemas)
    return Dataset("csv", units, schema, set_aside, quarantine, formats, file_schemas=schemas)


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
            weights[_name_keys(dialect)] += (1, dialect.source.size)
    table: set[str] = set()
    for names in sorted(weights, key=lambda names: weights[names].tolist(), reverse=True):
        stray = next(dialect for dialect in dialects if _name_keys(dialect) == names)
        positional = stray.header is None and options.columns is None
        if table and (not names & table or positional):
            raise InputError(
                f"{stray.source.path} has columns {listing(stray.names)}, unlike the other files "
                f"({listing(sorted(table))}). Move it away, or set `columns` or `header`."
            )
        table |= names
    return dialects


def _name_keys(dialect: Dialect) -> frozenset[str]:
    return frozenset(map(name_key, dialect.names))


def _scan_files(dialects: Sequence[Dialect], planning: Planning) -> list[Scanned]:
    """Prescans every range, and again those about which that corrects a guess."""
    files = [_cut(number, dialect, planning) for number, dialect in enumerate(dialects)]
    options, done = planning.options, dict[str, TextScan]()
    while pending := [unit for ranges in files for unit in ranges if unit.key not in done]:
        receipts = planning.prescan(scan_range, pending)
        done.update((receipt.unit, receipt.value) for receipt in receipts)
        changed, settled = {receipt.unit for receipt in receipts}, {}
        for number, ranges in enumerate(files):
            if changed.isdisjoint(unit.key for unit in ranges):
                continue
            scanned = [(unit, done[unit.key]) for unit in ranges]
            if (dialect := _corrected_dialect(scanned, planning)) != ranges[0].dialect:
                files[number] = [_range(number, dialect, unit.start, unit.end) for unit in ranges]
            elif (joined := _join_cut_quotes(number, ranges, done)) != ranges:
                files[number] = joined
            elif dialect.names and not (options.keep_all_rows or options.inference == "stock"):
                settled[number] = scanned
        found = find_summary_rows(list(settled.values()), planning)
        for number, left_out in zip(settled, found, strict=True):
            files[number] = [_without(u, left_out, at) for at, u in enumerate(files[number])]
    return [[(unit, done[unit.key]) for unit in ranges] for ranges in files]


def _corrected_dialect(ranges: Scanned, planning: Planning) -> Dialect:
    """The start of a file does not always show its encoding, nor whether quotes are plain text."""
    dialect, options = ranges[0][0].dialect, planning.options
    source, words = dialect.source, b"".join(scan.accented_words for _, scan in ranges)
    if words and not (source.encoding or options.encoding):
        with naming(source.path):
            source = with_encoding(source, guess_encoding(words))
        if source != dialect.source:
            return sniff_dialect(source, options, planning.model_columns)
    if options.quote or any(scan.has_line_breaks or scan.fault for _, scan in ranges):
        return dialect
    lines = 0
    for _, scan in ranges:
        if scan.swallowing is None:
            lines += scan.places
        elif chr(dialect.syntax.delimiter) in ",; " or b'"' in (dialect.header or b""):
            raise InputError(
                f"{source.path}, line {lines + scan.swallowing + 1}: a quote joins several "
                "lines that look like rows. Set `quote` to none if quotes are plain text here, or "
                "else to '\"'."
            )
        else:
            return replace(dialect, syntax=replace(dialect.syntax, quote=NO_BYTE))
    return dialect


def _without(unit: TextRange, left_out: LeftOut, position: int) -> TextRange:
    records = {record: reason for (at, record), reason in left_out.items() if at == position}
    if not records:
        return unit
    return replace(unit, key=f"{unit.key}-{len(records)}", left_out={**unit.left_out, **records})


def _cut(number: int, dialect: Dialect, planning: Planning) -> list[TextRange]:
    source = dialect.source
    bounds = [0]
    if source.splittable:
        count = round(source.size / planning.unit_bytes(source.size, len(dialect.names)))
        guesses = (_likely_boundary(dialect, source.size * n // count) for n in range(1, count))
        bounds += sorted(
            {guess for guess in guesses if dialect.skipped_bytes < guess < source.size}
        )
    ends = [*bounds[1:], source.size]
    return [_range(number, dialect, start, end) for start, end in zip(bounds, ends, strict=True)]


def _range(number: int, dialect: Dialect, start: int, end: int) -> TextRange:
    source = dialect.source
    key = f"{number:05d}-{start}-{end}-{source.encoding or 'utf-8'}-{dialect.syntax.quote}"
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


def _announce(scanned: Sequence[Scanned], options: ReadOptions) -> None:
    """Says what was guessed and skipped, once for all the files it holds for."""
    files: dict[str, list[str]] = defaultdict(list)
    for ranges in scanned:
        dialect, empty_lines = ranges[0][0].dialect, sum(scan.empty_lines for _, scan in ranges)
        for guess in _guesses(dialect, empty_lines, options):
            files[guess].append(dialect.source.path)
    for guess, paths in files.items():
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        notify(f"{paths[0]}{more}: {guess}.")


def _guesses(dialect: Dialect, empty_lines: int, options: ReadOptions) -> Iterator[str]:
    delimiter = chr(dialect.syntax.delimiter)
    if options.delimiter is None and delimiter != ",":
        yield f"cells are separated by {delimiter!r} (override with `delimiter`)"
    if len(dialect.names) == 1 and len(runs := re.findall("::|  +", dialect.names[0].strip())) > 1:
        yield f"{runs[0]!r} is no delimiter, so all is one column (save it with commas)"
    if options.encoding is None and dialect.source.encoding:
        yield f"the text is {dialect.source.encoding} (override with `encoding`)"
    if options.quote is None and dialect.syntax.quote == NO_BYTE:
        yield "quotes are plain text, since they would join rows (override with `quote`)"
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
