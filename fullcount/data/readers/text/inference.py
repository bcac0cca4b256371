"""Decides each column's type, decimal mark and null values from evidence on all of the data."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import DECLARED, ColumnFormat
from fullcount.data.readers.text.cells import (
    NULLS,
    NUMBERS,
    TEXTS,
    WITH_COMMA,
    WITH_DOT,
    ColumnPlan,
)
from fullcount.data.readers.text.dialect import Dialect
from fullcount.data.readers.text.prescan import null_words
from fullcount.engine.kernels import numbers
from fullcount.engine.kernels.numbers import (
    COMMA,
    DECIMAL_MARK,
    DOT,
    FRACTION,
    GROUPED,
    SPACED,
    TEXT,
)
from fullcount.errors import InputError, listing, notify, quote
from fullcount.read_options import ReadOptions

_ALL_NULLS = 2**62 - 1
# Amounts with a currency sign or a unit, percentages, and accountants' negatives.
_DECORATED = re.compile(r"[-(]?\s*([$€£¥]\s*-?[\d.,' ]+|[\d.,' ]+\s*([%$€£¥]|[-)]))\)?")


@dataclass(frozen=True)
class FileEvidence:
    """What the scans of one file's ranges add up to."""

    dialect: Dialect
    evidence: np.ndarray
    first_texts: Mapping[int, tuple[int, str]]


@dataclass
class _Column:
    flags: int = 0
    nulls: int = 0
    numbers: int = 0
    texts: int = 0
    named: bool = False
    first_text: str | None = None
    first_place: str = ""


def decide_types(
    files: Sequence[FileEvidence], options: ReadOptions
) -> list[dict[str, ColumnPlan]]:
    """For each file, how to read each of its columns."""
    marks = _decimal_marks(files, options)
    columns: dict[str, _Column] = defaultdict(_Column)
    for file, file_marks in zip(files, marks, strict=True):
        dialect = file.dialect
        for position, (name, seen) in enumerate(
            zip(dialect.names, file.evidence.tolist(), strict=True)
        ):
            column = columns[name]
            column.flags |= seen[WITH_DOT if file_marks[position] == DOT else WITH_COMMA]
            column.nulls |= seen[NULLS]
            column.numbers += seen[NUMBERS]
            column.texts += seen[TEXTS]
            column.named |= name not in dialect.unnamed or dialect.header is None
            if column.first_text is None and position in file.first_texts:
                line, column.first_text = file.first_texts[position]
                column.first_place = f"{dialect.source.path}, line {line + 1}"

    empty = [name for name, c in columns.items() if not (c.named or c.flags or c.nulls)]
    if empty:
        notify(f"Left out columns with no name and no values: {listing(empty)}.")
    kinds = {name: _type(name, c, options) for name, c in columns.items() if name not in empty}
    text_nulls = _nulls_in_text(columns, kinds, options)
    nulls = {name: text_nulls if k == pa.string() else _ALL_NULLS for name, k in kinds.items()}
    return [
        {
            name: ColumnPlan(position, kinds[name], file_marks[position], nulls[name])
            for position, name in enumerate(file.dialect.names)
            if name in kinds
        }
        for file, file_marks in zip(files, marks, strict=True)
    ]


def formats_of(
    files: Sequence[FileEvidence], plans: Sequence[Mapping[str, ColumnPlan]], options: ReadOptions
) -> dict[str, ColumnFormat]:
    """What the plans decided, for a model to keep."""
    marks: dict[str, set[int]] = defaultdict(set)
    last, words = dict[str, ColumnPlan](), null_words(options)
    for file, file_plans in zip(files, plans, strict=True):
        last |= file_plans
        for name, plan in file_plans.items():
            flags = file.evidence[plan.position, WITH_DOT if plan.mark == DOT else WITH_COMMA]
            if options.decimal or flags & (DECIMAL_MARK | GROUPED):
                marks[name].add(plan.mark)
    # A column of plain integers has the mark that the others share.
    overall = {mark for name in marks if last[name].type != pa.string() for mark in marks[name]}
    dialect, formats = files[0].dialect, {}
    for name, plan in last.items():
        if plan.type == pa.string():
            nulls = ["", *(word for bit, word in enumerate(words) if plan.nulls >> bit & 1)]
            formats[name] = ColumnFormat(nulls=nulls)
        else:
            mark, *others = marks[name] or overall or {DOT}
            null_values = None if words == numbers.DEFAULT_NULLS else words
            formats[name] = ColumnFormat(decimal=None if others else chr(mark), nulls=null_values)
    # As pandas and R write their row labels, and as pandas names them when it reads them back.
    for name in dialect.names[:1] if dialect.header else ():
        if name in formats and (name in dialect.unnamed or name == "Unnamed: 0"):
            formats[name] = replace(formats[name], is_index=True)
    return formats


def as_written(
    files: Sequence[FileEvidence], decimals: Mapping[str, str]
) -> list[dict[str, ColumnPlan]]:
    """Every cell as text. A file in which `decimals` would misread a number is refused."""
    for file in files:
        names, shown = file.dialect.names, _marks_shown(file)
        used = [position for position, name in enumerate(names) if name in decimals]
        other = [names[i] for i in used if shown[i] not in (0, ord(decimals[names[i]]))]
        flags = file.evidence[used, WITH_DOT] | file.evidence[used, WITH_COMMA]
        if other and (flags & GROUPED).any():
            raise InputError(
                f"{file.dialect.source.path}, column {quote(other[0])}: its decimal mark is not "
                f"{decimals[other[0]]!r}, as it was in training, so numbers like 1.234 could be "
                "misread. Set `decimal`."
            )
    return [
        {name: ColumnPlan(i, pa.string(), DOT, 0) for i, name in enumerate(file.dialect.names)}
        for file in files
    ]


def _type(name: str, column: _Column, options: ReadOptions) -> pa.DataType:
    flags = column.flags
    if name in options.exclude:
        return pa.string()
    if name in options.types:
        kind = options.types[name]
        if kind not in ("int", "float"):
            return pa.string()
        if flags & (TEXT | (FRACTION if kind == "int" else 0)):
            raise InputError(
                f"Column {quote(name)} is {kind} only if its cells use different decimal marks. "
                "Set `decimal`."
            )
        return DECLARED[kind].arrow_type
    if options.inference == "stock":
        return _stock_type(name, column)
    if not flags:
        return pa.string()
    if flags & TEXT:
        _explain_text(name, column)
        return pa.string()
    beyond = numbers.BEYOND_FLOAT if flags & FRACTION else numbers.BEYOND_INT
    if flags & (numbers.LEADING_ZERO | beyond):
        why = "has leading zeros" if flags & numbers.LEADING_ZERO else "has very large numbers"
        notify(f"Column {quote(name)} {why}, so it is kept as text. Set `types` to override.")
        return pa.string()
    if flags & (GROUPED | SPACED):
        notify(
            f"Column {quote(name)} is read as numbers with thousands separators. "
            "Set `decimal` or `types` to override."
        )
    return pa.float64() if flags & FRACTION else pa.int64()


def _stock_type(name: str, column: _Column) -> pa.DataType:
    """What tfx-bsl's CSV decoder would infer, with a warning where that loses information."""
    flags = column.flags
    if not flags:
        return pa.null()
    if flags & (TEXT | GROUPED | SPACED | numbers.BEYOND_INT):
        _explain_text(name, column)
        return pa.string()
    if flags & numbers.LEADING_ZERO:
        notify(f"Column {quote(name)} loses its leading zeros, as it does in stock TFX.")
    if flags & FRACTION and flags & numbers.BEYOND_FLOAT32:
        notify(f"Column {quote(name)} is rounded to float32, as it is in stock TFX.")
    return pa.float64() if flags & FRACTION else pa.int64()


def _explain_text(name: str, column: _Column) -> None:
    """Says why a column that looks numeric is text."""
    if not column.texts:
        why = "its numbers are not written with one decimal mark (see `decimal`)"
    elif column.numbers >= column.texts or _DECORATED.fullmatch(str(column.first_text).strip()):
        why = f"it holds {quote(str(column.first_text))} ({column.first_place})"
    else:
        return
    notify(
        f"Column {quote(name)} looks numeric but is read as text, because {why}. "
        "Set `null_values` or `types` to override."
    )


def _nulls_in_text(
    columns: Mapping[str, _Column], kinds: Mapping[str, pa.DataType], options: ReadOptions
) -> int:
    """A word such as NA is a value in text, unless a numeric column shows it means missing."""
    if options.null_values is not None:
        return _ALL_NULLS
    used = 0
    for name, kind in kinds.items():
        column = columns[name]
        # Judged by content, so that excluding a column or keeping its zeros changes no other.
        if kind != pa.string() or (column.flags and not column.flags & TEXT):
            used |= column.nulls
    if words := [word for bit, word in enumerate(null_words(options)) if used >> bit & 1]:
        notify(f"Reading {listing(words)} as missing. Set `null_values` to override.")
    return used


def _decimal_marks(files: Sequence[FileEvidence], options: ReadOptions) -> list[list[int]]:
    """Each column's decimal mark, by file. A file in doubt follows others with its delimiter."""
    if options.decimal or options.inference == "stock":
        return [[ord(options.decimal or ".")] * len(file.dialect.names) for file in files]
    shown = [_marks_shown(file) for file in files]
    by_delimiter: dict[int, set[int]] = defaultdict(set)
    for file, file_marks in zip(files, shown, strict=True):
        by_delimiter[file.dialect.syntax.delimiter].update(filter(None, file_marks))
    marks = []
    for file, file_marks in zip(files, shown, strict=True):
        proven = set(filter(None, file_marks)) or by_delimiter[file.dialect.syntax.delimiter]
        marks.append(
            [_mark(file, i, file_marks[i], proven, options) for i in range(len(file_marks))]
        )
    if commas := [
        file.dialect.source.path
        for file, file_marks in zip(files, marks, strict=True)
        if COMMA in file_marks
    ]:
        notify(f"Reading decimal commas in {commas[0]}. Set `decimal` to override.")
    return marks


def _marks_shown(file: FileEvidence) -> list[int]:
    """For each column the only mark under which it is numeric, or 0."""
    with_dot, with_comma = file.evidence[:, WITH_DOT], file.evidence[:, WITH_COMMA]
    dot = (with_dot & TEXT == 0) & (with_comma & TEXT != 0)
    comma = (with_comma & TEXT == 0) & (with_dot & TEXT != 0)
    if file.dialect.syntax.delimiter != ord(";"):
        comma &= with_comma & DECIMAL_MARK != 0  # 192.168.100.200 is no proof.
    return np.select([dot, comma], [DOT, COMMA], 0).tolist()


def _mark(
    file: FileEvidence, position: int, shown: int, proven: set[int], options: ReadOptions
) -> int:
    delimiter, name = file.dialect.syntax.delimiter, file.dialect.names[position]
    if shown:
        # Beside decimal points in a comma-separated file, "1,2" is more likely a list.
        return DOT if delimiter == COMMA and DOT in proven else shown
    flags = file.evidence[position, WITH_DOT]
    if flags & TEXT and file.evidence[position, WITH_COMMA] & TEXT:
        return DOT
    if len(proven) == 1 and flags & (TEXT | DECIMAL_MARK | GROUPED):
        return next(iter(proven))
    ambiguous = flags & GROUPED or (flags & DECIMAL_MARK and (delimiter == ord(";") or proven))
    is_read = name not in options.exclude and options.types.get(name) in (None, "int", "float")
    if ambiguous and is_read and not flags & TEXT:
        example = "1,234" if flags & GROUPED else "1.234"
        raise InputError(
            f"{file.dialect.source.path}, column {quote(name)}: numbers like {example} could "
            "have decimals or thousands, and no other cell tells. Set `decimal` to '.' or ','."
        )
    return DOT
