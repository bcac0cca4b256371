"""Decides from evidence on all the data which columns are plain numbers, and what means missing.

The other columns are delivered as text, and typed as the text of any format is.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import (
    DECLARED,
    READ_BACK_INDEX,
    THOUSANDS,
    ColumnFormat,
    ColumnFormats,
    meaning_of_other_mark,
)
from fullcount.data.names import renames
from fullcount.data.readers.text import cells
from fullcount.data.readers.text.cells import WITH_COMMA, WITH_DOT, ColumnPlan
from fullcount.data.readers.text.dialect import Dialect
from fullcount.data.readers.text.prescan import null_words
from fullcount.engine.kernels import numbers
from fullcount.engine.kernels.numbers import (
    COMMA,
    DECIMAL_MARK,
    DOT,
    FRACTION,
    GROUPED,
    PROGRAM_NULLS,
    SPACED,
    TEXT,
)
from fullcount.errors import InputError, listing, notify, quote
from fullcount.read_options import ReadOptions

_ALL_NULLS = 2**62 - 1


@dataclass(frozen=True)
class FileEvidence:
    """What the scans of one file's ranges add up to."""

    dialect: Dialect
    evidence: np.ndarray

    def flags(self, under: int) -> np.ndarray:
        """Each column's number flags, WITH_DOT or WITH_COMMA, and TEXT if it has any word."""
        return self.evidence[:, under] | np.where(self.evidence[:, cells.TEXTS], TEXT, 0)


@dataclass
class _Column:
    flags: int = 0
    bare_nulls: int = 0
    quoted_nulls: int = 0
    styles: int = 0
    numbers: int = 0
    texts: int = 0
    named: bool = False


def decide_types(
    files: Sequence[FileEvidence], options: ReadOptions
) -> list[dict[str, ColumnPlan]]:
    """For each file, how to read each of its columns."""
    marks = _decimal_marks(files, options)
    columns: dict[str, _Column] = defaultdict(_Column)
    for file, file_marks in zip(files, marks, strict=True):
        dialect, evidence = file.dialect, file.evidence.tolist()
        for name, seen, mark in zip(dialect.names, evidence, file_marks, strict=True):
            column = columns[name]
            column.flags |= seen[WITH_DOT if mark == DOT else WITH_COMMA] | TEXT * (
                seen[cells.TEXTS] > 0
            )
            column.bare_nulls |= seen[cells.BARE_NULLS]
            column.quoted_nulls |= seen[cells.QUOTED_NULLS]
            column.styles |= seen[cells.STYLES]
            column.numbers += seen[cells.NUMBERS]
            column.texts += seen[cells.TEXTS]
            column.named |= name not in dialect.unnamed or dialect.header is None

    empty = [
        n for n, c in columns.items() if not (c.named or c.flags or c.bare_nulls or c.quoted_nulls)
    ]
    if empty:
        notify(f"Left out columns with no name and no values: {listing(empty)}.")
    kinds = {name: _type(name, c, options) for name, c in columns.items() if name not in empty}
    nulls = _null_words_by_column(columns, kinds, options)
    return [
        {
            name: ColumnPlan(position, kinds[name], file_marks[position], *nulls[name])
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
    proven, styles = set[int](), defaultdict[str, int](int)
    own, other = defaultdict[str, int](int), defaultdict[str, int](int)  # Flags under each mark.
    for file, file_plans in zip(files, plans, strict=True):
        last |= file_plans
        proven.update(filter(None, _marks_shown(file)))
        for name, plan in file_plans.items():
            flags, other_flags = _flags_by_mark(file, plan.position, plan.mark)
            own[name], other[name] = own[name] | flags, other[name] | other_flags
            styles[name] |= file.evidence[plan.position, cells.STYLES]
            if options.decimal or flags & (DECIMAL_MARK | GROUPED):
                marks[name].add(plan.mark)
    # A column of plain integers has the mark that the others share.
    overall = {mark for name in marks if last[name].type != pa.string() for mark in marks[name]}
    dialect, formats = files[0].dialect, {}
    for name, plan in last.items():
        if plan.type == pa.string():
            is_quoted = _quotes_its_text(styles[name]) and options.null_values is None
            bits = plan.quoted_nulls if is_quoted else plan.nulls
            formats[name] = ColumnFormat(
                decimal=options.decimal or (chr(*proven) if len(proven) == 1 else None),
                nulls=["", *(word for bit, word in enumerate(words) if bits >> bit & 1)],
                has_bare_nulls=is_quoted and bool(words),
            )
        else:
            mark, *others = marks[name] or overall or {DOT}
            null_values = None if words == numbers.DEFAULT_NULLS else words
            formats[name] = ColumnFormat(decimal=None if others else chr(mark), nulls=null_values)
        if plan.type == pa.float64():
            meaning = meaning_of_other_mark(own[name] & GROUPED != 0, other[name] & GROUPED != 0)
            formats[name] = replace(formats[name], other_mark=meaning)
    # As pandas and R write their row labels, and as pandas names them when it reads them back.
    for name in dialect.names[:1] if dialect.header else ():
        if name in formats and (name in dialect.unnamed or name == READ_BACK_INDEX):
            formats[name] = replace(formats[name], is_index=True)
    return formats


def _flags_by_mark(file: FileEvidence, position: int, mark: int) -> list[int]:
    """A column's number flags under this decimal mark, and under the other."""
    flags = [int(file.evidence[position, under]) for under in (WITH_DOT, WITH_COMMA)]
    return flags if mark == DOT else flags[::-1]


def as_text(
    files: Sequence[FileEvidence], trained: ColumnFormats, options: ReadOptions
) -> list[dict[str, ColumnPlan]]:
    """Every cell as text, for a model that knows how to read its columns."""
    plans, bare_nulls = list[dict[str, ColumnPlan]](), _bits(PROGRAM_NULLS, options)
    for file in files:
        names, formats = file.dialect.names, _formats_by_position(file, trained)
        plans.append({})
        for position, (name, column_format) in enumerate(zip(names, formats, strict=True)):
            is_quoted = not file.evidence[position, cells.STYLES] & cells.BARE
            nulls = bare_nulls if column_format.has_bare_nulls and is_quoted else 0
            plans[-1][name] = ColumnPlan(position, pa.string(), DOT, nulls)
    return plans


def _formats_by_position(file: FileEvidence, trained: ColumnFormats) -> list[ColumnFormat]:
    new_names = renames(file.dialect.names, trained, trained)
    return [trained.get(new_names.get(name, name), ColumnFormat()) for name in file.dialect.names]


def marks_for_scoring(files: Sequence[FileEvidence], trained: ColumnFormats) -> ColumnFormats:
    """The decimal mark that every file shows, for the columns that had no thousands marks."""
    numeric = {n: f for n, f in trained.items() if f.type in ("int", "float") and f.decimal}
    by_file = [
        {at: f for at, f in enumerate(_formats_by_position(file, numeric)) if f.type != "string"}
        for file in files
    ]
    shown = [
        {chr(mark) for at, mark in enumerate(_marks_shown(file)) if mark and at in formats}
        for file, formats in zip(files, by_file, strict=True)
    ]
    had_one_mark = len({f.decimal for f in numeric.values()}) == 1
    is_shared = had_one_mark and len(shown[0]) == 1 and all(marks == shown[0] for marks in shown)
    for file, formats in zip(files, by_file, strict=True):
        fixed = [at for at, f in formats.items() if f.other_mark == THOUSANDS or not is_shared]
        _refuse_other_marks(file, formats, fixed)
    names = [name for name, f in numeric.items() if is_shared and f.other_mark != THOUSANDS]
    return {name: ColumnFormat(decimal=min(shown[0])) for name in names}


def _refuse_other_marks(
    file: FileEvidence, formats: Mapping[int, ColumnFormat], fixed: list[int]
) -> None:
    """`fixed` are the positions of the columns that keep training's mark."""
    shown, flags = _marks_shown(file), file.flags(WITH_DOT) | file.flags(WITH_COMMA)
    others = [at for at, f in formats.items() if shown[at] and chr(shown[at]) != f.decimal]
    if others and (flags[fixed] & GROUPED).any():
        raise InputError(
            f"{file.dialect.source.path}, column {quote(file.dialect.names[others[0]])}: its "
            f"decimal mark is not {formats[others[0]].decimal!r}, as it was in training, so "
            "numbers like 1.234 could be misread. Set `decimal`."
        )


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
    if not flags or flags & TEXT:
        return pa.string()
    beyond = numbers.BEYOND_FLOAT if flags & FRACTION else numbers.BEYOND_INT
    if flags & numbers.LEADING_ZERO and flags & DECIMAL_MARK:
        return pa.string()  # Padded amounts or codes, which only their cells can tell.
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
        if column.numbers >= column.texts:
            notify(f"Column {quote(name)} looks numeric but is text, as it is in stock TFX.")
        return pa.string()
    if flags & numbers.LEADING_ZERO:
        notify(f"Column {quote(name)} loses its leading zeros, as it does in stock TFX.")
    if flags & FRACTION and flags & numbers.BEYOND_FLOAT32:
        notify(f"Column {quote(name)} is rounded to float32, as it is in stock TFX.")
    return pa.float64() if flags & FRACTION else pa.int64()


def _bits(words: Sequence[str], options: ReadOptions) -> int:
    return sum(1 << bit for bit, word in enumerate(null_words(options)) if word in words)


def _quotes_its_text(styles: int) -> bool:
    return styles & (cells.BARE | cells.QUOTED) == cells.QUOTED


def _null_words_by_column(
    columns: Mapping[str, _Column], kinds: Mapping[str, pa.DataType], options: ReadOptions
) -> dict[str, tuple[int, int]]:
    """The words that mean missing, bare and in quotes.

    In text, a word such as NA does if it is bare among quoted values, or if a column of numbers
    shows that it does and the column's own values are not like it.
    """
    nulls = dict.fromkeys(kinds, (_ALL_NULLS, _ALL_NULLS))
    if options.null_values is not None:
        return nulls
    bare = quoted = 0
    for name, column in columns.items():
        # Judged by content, so that excluding a column or keeping its zeros changes no other.
        if column.numbers > column.texts or kinds.get(name) not in (None, pa.string()):
            bare, quoted = bare | column.bare_nulls, quoted | column.quoted_nulls
    if words := [
        word for bit, word in enumerate(null_words(options)) if (bare | quoted) >> bit & 1
    ]:
        notify(f"Reading {listing(words)} as missing. Set `null_values` to override.")
    for name in (name for name, kind in kinds.items() if kind == pa.string()):
        styles = columns[name].styles
        values = _bits(_words_like(styles), options)
        unquoted = _bits(PROGRAM_NULLS, options) if _quotes_its_text(styles) else 0
        nulls[name] = (bare | quoted) & ~values | unquoted, quoted & ~values
    return nulls


def _words_like(styles: int) -> list[str]:
    """The null words that would be values among words in these styles. No program writes `none`."""
    is_code = styles & (cells.TWO_LETTERS | cells.NOT_CAPITALS) == cells.TWO_LETTERS
    symbols = [word for word in numbers.DEFAULT_NULLS if not any(map(str.isalpha, word))]
    return [
        "none",
        *["NA"] * is_code,
        *["None"] * bool(styles & cells.CAPITALISED),
        *symbols * bool(styles & cells.ONLY_SYMBOLS),
    ]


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
    with_dot, with_comma = file.flags(WITH_DOT), file.flags(WITH_COMMA)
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
    if file.evidence[position, cells.TEXTS] or flags & file.evidence[position, WITH_COMMA] & TEXT:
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
