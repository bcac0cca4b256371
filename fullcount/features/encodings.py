"""The encodings of a plan. Each is plain data, and gives a row's outputs from that row alone.

A transform graph sees only int64, float32 and text, so it cannot express all of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.feature_types import BY_DTYPE, FLOAT, INT
from fullcount.data.times import DAY, PLAIN, UTC
from fullcount.engine.kernels.buffers import list_array, offsets_of, validity
from fullcount.engine.kernels.columns import as_floats, bucket_numbers, cast, is_present, wrapped
from fullcount.errors import InputError, quote
from fullcount.features.columns import DURATIONS, Column
from fullcount.features.ranks import Ranking
from fullcount.features.token_keys import spelled_numbers
from fullcount.features.tokens import Indexing, Vocabularies
from fullcount.features.words import tokens_in, words_in

# Years here start in March, which puts the leap day last. The calendar repeats every 400.
_DAYS_BEFORE_1970, _DAYS_A_CYCLE = 719_468, 146_097
# While they are looked up, a text's words take twenty times its bytes.
_PIECE_BYTES = 2**20
_SUMMARY_PARTS = ("length", "min", "mean", "max")


@dataclass(frozen=True)
class Output:
    """A transformed column, with `width` values in a row or, if that is None, any number.

    Attributes:
        dtype: TensorFlow's name for its values, or "float64" for a label that needs them.
        indices: The least and the greatest value, if it holds categories.
        trends: For a feature of times, 1 or -1 for each of its encoding's columns, as it rises or
            falls with that one.
    """

    name: str
    dtype: str = FLOAT.dtype
    width: int | None = 1
    indices: tuple[int, int] | None = None
    trends: tuple[int, ...] = ()

    @property
    def field(self) -> pa.Field:
        kind = BY_DTYPE[self.dtype].arrow if self.dtype in BY_DTYPE else pa.float64()
        return pa.field(self.name, kind if self.width == 1 else pa.large_list(kind))


@dataclass(frozen=True)
class Encoding:
    """`name` is that of its output, or the start of its outputs' names."""

    column: Column
    name: str

    @property
    def columns(self) -> list[Column]:
        """All that it reads."""
        return [self.column]

    @property
    def outputs(self) -> list[Output]:
        raise NotImplementedError

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        raise NotImplementedError


@dataclass(frozen=True)
class Kept(Encoding):
    """The values as they are. As in the ledger, NaN and empty text are missing."""

    dtype: str = FLOAT.dtype

    @property
    def outputs(self) -> list[Output]:
        return [Output(self.name, self.dtype, self.column.width)]

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        return [self.column.mapped(batch, self._converted)]

    def _converted(self, values: pa.Array) -> pa.Array:
        kind = Output(self.name, self.dtype).field.type
        if not self.column.is_list and not (present := is_present(values)).all():
            values = values.take(pa.array(np.arange(len(values)), mask=~present))
        try:
            return cast(values, kind, exact=not pa.types.is_floating(kind))
        except pa.ArrowException as error:
            raise InputError(
                f"column {quote(self.column.name)} holds {values.type}, which cannot be {kind} "
                f"({str(error)[:120]}). Correct the schema, or the column's entry in `types`."
            ) from None


@dataclass(frozen=True)
class Number(Encoding):
    """Fills, then ranks or takes a logarithm that keeps the sign, then subtracts and divides.

    Attributes:
        boundaries: With them it gives the bucket: how many of them are not above the number.
        of_digits: The column holds codes as text, and one that is not in digits is missing.
    """

    in_seconds: bool = True
    fill: float | None = None
    log: bool = False
    center: float = 0.0
    spread: float = 1.0
    boundaries: Sequence[float] | None = None
    ranking: Ranking | None = None
    of_digits: bool = False

    @property
    def outputs(self) -> list[Output]:
        if self.boundaries is None:
            return [Output(self.name, FLOAT.dtype, self.column.width)]
        indices = -1 if self.fill is None else 0, len(self.boundaries)
        return [Output(self.name, INT.dtype, self.column.width, indices)]

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        return [self.column.mapped(batch, self._encoded)]

    def _encoded(self, values: pa.Array) -> pa.Array:
        return wrapped(self.encode(self.numbers(values, self.fill)))

    def numbers(self, values: pa.Array, fill: float | None = None) -> np.ndarray:
        if self.of_digits:
            return spelled_numbers(self.column.tokens(values))
        return self.column.numbers(values, self.in_seconds, fill)

    @property
    def is_plain(self) -> bool:
        return self == Number(self.column, self.name, self.in_seconds)

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        """Encodes numbers whose missing values are already filled."""
        if self.log:
            numbers = signed_log(numbers)
        if self.ranking:
            numbers = self.ranking(numbers)
        if self.boundaries is not None:
            return bucket_numbers(numbers, self._edges)
        if (self.center, self.spread) != (0, 1):
            numbers = (numbers - self.center) / self.spread
        with np.errstate(over="ignore"):
            return numbers.astype(np.float32)

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.array(self.boundaries, np.float32)


@dataclass(frozen=True)
class Indexed(Encoding):
    """An encoding that looks a row's tokens up in a vocabulary, or hashes them."""

    indexing: Indexing

    def tokens_with_rows(self, batch: pa.RecordBatch) -> tuple[pa.Array, np.ndarray]:
        """Every token, and the row that it is in."""
        raise NotImplementedError

    def pieces(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        """The rows in pieces whose tokens take little memory."""
        return [batch]

    def counted_tokens(self, batch: pa.RecordBatch) -> pa.Array:
        """Each row's distinct tokens, so that one row cannot put its own into a vocabulary."""
        return _joined(list(map(self._distinct_tokens, self.pieces(batch))))

    def _distinct_tokens(self, batch: pa.RecordBatch) -> pa.Array:
        tokens, row_ids = self.tokens_with_rows(batch)
        if (np.diff(row_ids) > 0).all():
            return tokens
        encoded = tokens.dictionary_encode()
        codes, size = encoded.indices.fill_null(-1).to_numpy(), max(1, len(encoded.dictionary))
        cells = np.sort((row_ids * size + codes)[codes >= 0])
        return encoded.dictionary.take(wrapped(cells[np.diff(cells, prepend=-1) > 0] % size))

    def unseen(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> np.ndarray:
        """Marks the rows that have tokens, but no known one."""
        return np.concatenate([self._unseen(piece, vocabularies) for piece in self.pieces(batch)])

    def _unseen(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> np.ndarray:
        tokens, row_ids = self.tokens_with_rows(batch)
        indices = vocabularies.indices(self.indexing, tokens)
        is_unseen = np.zeros(len(batch), bool)
        is_unseen[row_ids[is_present(tokens) & (indices == self.indexing.unseen)]] = True
        is_unseen[row_ids[(indices >= 0) & (indices < self.indexing.size)]] = False
        return is_unseen


@dataclass(frozen=True)
class Category(Indexed):
    """A token's index in a vocabulary, or its hash bucket."""

    @property
    def outputs(self) -> list[Output]:
        return [Output(self.name, INT.dtype, self.column.width, (-1, self.indexing.end - 1))]

    def tokens_with_rows(self, batch: pa.RecordBatch) -> tuple[pa.Array, np.ndarray]:
        values, row_ids = _values_with_rows(self.column, batch)
        return self.column.tokens(values), row_ids

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        def indices(values: pa.Array) -> pa.Array:
            return wrapped(vocabularies.indices(self.indexing, self.column.tokens(values)))

        return [self.column.mapped(batch, indices)]


@dataclass(frozen=True)
class Bag(Indexed):
    """How many words or list items a row has, and how often it has each of the known ones.

    `with_symbols`, its words are those of `tokens_in`.
    """

    of_words: bool = False
    with_symbols: bool = field(default=False, kw_only=True)

    @property
    def outputs(self) -> list[Output]:
        counts = Output(f"{self.name}_counts", width=self.indexing.size)
        return [counts, Output(f"{self.name}_length")]

    def pieces(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        size = batch[self.column.name].nbytes if self.column.name in batch.schema.names else 0
        step = max(1, len(batch) * _PIECE_BYTES // max(1, size))
        return [batch.slice(first, step) for first in range(0, max(1, len(batch)), step)]

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        parts = (self._counts(piece, vocabularies) for piece in self.pieces(batch))
        return [_joined(output) for output in zip(*parts, strict=True)]

    def _counts(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        (tokens, row_ids), rows, size = self.tokens_with_rows(batch), len(batch), self.indexing.size
        indices = vocabularies.indices(self.indexing, tokens)
        cells = (row_ids * size + indices)[indices >= 0]
        counts = _float32(np.bincount(cells, minlength=rows * size))
        counts = counts if size == 1 else list_array(np.arange(rows + 1) * size, counts, None)
        return [counts, _float32(np.bincount(row_ids, minlength=rows))]

    def tokens_with_rows(self, batch: pa.RecordBatch) -> tuple[pa.Array, np.ndarray]:
        values, row_ids = _values_with_rows(self.column, batch)
        if not self.of_words:
            present = is_present(tokens := self.column.tokens(values))
            return tokens.filter(pa.array(present)), row_ids[present]
        split = tokens_in if self.with_symbols else words_in
        try:
            words, texts = split(cast(values, pa.large_string()))
        except pa.ArrowInvalid:
            raise InputError(
                f"column {quote(self.column.name)} holds bytes that are not UTF-8, and so no "
                "words. Make it a `category`, or `ignore` it."
            ) from None
        return words, row_ids[texts]


@dataclass(frozen=True)
class Summary(Encoding):
    """The length, minimum, mean and maximum of a list of numbers."""

    ranking: Ranking | None = None

    @property
    def outputs(self) -> list[Output]:
        return [Output(f"{self.name}_{part}") for part in _SUMMARY_PARTS]

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        values, row_ids = _values_with_rows(self.column, batch)
        numbers = self.column.numbers(values)
        lengths = np.bincount(row_ids[~np.isnan(numbers)], minlength=batch.num_rows)
        numbers, starts = numbers[~np.isnan(numbers)], offsets_of(lengths)[:-1][lengths > 0]
        parts = np.full((3, batch.num_rows), np.nan)
        with np.errstate(invalid="ignore", over="ignore"):  # Infinities of both signs.
            parts[:, lengths > 0] = [
                ufunc.reduceat(numbers, starts) for ufunc in (np.minimum, np.add, np.maximum)
            ]
        parts[1] /= np.maximum(lengths, 1)
        return list(map(_float32, (lengths, *(self.ranking(parts) if self.ranking else parts))))


@dataclass(frozen=True)
class Time(Encoding):
    """Local calendar parts, and the days elapsed since `origin`, in microseconds since 1970.

    With a `ranking` of those microseconds, `elapsed` is the time's rank.
    """

    parts: Sequence[str] = ()
    origin: int = 0
    ranking: Ranking | None = None

    @property
    def outputs(self) -> list[Output]:
        return [
            Output(f"{self.name}_{part}", trends=(1,) if part == "elapsed" else ())
            for part in self.parts
        ]

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        times = self.column.times(values := self.column.values(batch)[0])
        ticks, valid = times.fill_null(0).to_numpy(), validity(times)
        days = (ticks - self.origin) / DAY
        is_local = self.column.column_format.zone not in (None, PLAIN, UTC)
        clock = self.column.clock(values).fill_null(0).to_numpy() if is_local else ticks
        parts = parts_of(clock) | {"elapsed": self.ranking(ticks) if self.ranking else days}
        return [_float32(np.where(valid, parts[part], np.nan)) for part in self.parts]


@dataclass(frozen=True)
class Age(Encoding):
    """The days from an earlier time, such as a birth or a sign-up, to the row's own `moment`."""

    moment: Column

    @property
    def columns(self) -> list[Column]:
        return [self.column, self.moment]

    @property
    def outputs(self) -> list[Output]:
        return [Output(f"{self.name}_age", trends=(-1, 1))]

    def apply(self, batch: pa.RecordBatch, vocabularies: Vocabularies) -> list[pa.Array]:
        return [_float32(self.days(batch))]

    def days(self, batch: pa.RecordBatch) -> np.ndarray:
        then, now = (as_floats(column.times(column.values(batch)[0])) for column in self.columns)
        return (now - then) / DAY


def parts_of(microseconds: Any) -> dict[str, Any]:
    """The calendar parts of times, by integer arithmetic that NumPy and TensorFlow do alike.

    Monday is weekday 1, as in ISO 8601.
    """
    days, minutes = microseconds // DAY, microseconds // (60 * 10**6) % 1440
    since_year_0 = days + _DAYS_BEFORE_1970
    cycle, day = since_year_0 // _DAYS_A_CYCLE, since_year_0 % _DAYS_A_CYCLE
    year = (day - day // 1460 + day // 36_524 - day // (_DAYS_A_CYCLE - 1)) // 365
    since_march = day - (365 * year + year // 4 - year // 100)
    month = (5 * since_march + 2) // 153
    year = 400 * cycle + year + month // 10
    return {
        "year": year,
        "month": (month + 2) % 12 + 1,
        "day": since_march - (153 * month + 2) // 5 + 1,
        "day_of_year": days - days_since_1970(year, 1, 1) + 1,
        "weekday": (days + 3) % 7 + 1,
        "hour": minutes // 60,
        "minute": minutes % 60,
    }


def days_since_1970(year: Any, month: Any, day: Any) -> Any:
    since_march = (month + 9) % 12
    years = year - since_march // 10
    leap_days = years // 4 - years // 100 + years // 400
    return 365 * years + leap_days + (153 * since_march + 2) // 5 + day - 1 - _DAYS_BEFORE_1970


def signed_log(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


def _values_with_rows(column: Column, batch: pa.RecordBatch) -> tuple[pa.Array, np.ndarray]:
    """Every value, and the row that it is in."""
    values, lengths = column.values(batch)
    return values, np.repeat(
        np.arange(len(batch)), column.width or 0 if lengths is None else lengths
    )


def _joined(arrays: Sequence[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(list(arrays))


def _float32(numbers: np.ndarray) -> pa.Array:
    with np.errstate(over="ignore"):
        return wrapped(numbers.astype(np.float32))


def inexpressible(encodings: Sequence[Encoding]) -> Iterator[str]:
    """A clause of a message for each encoding that a transform graph cannot express."""
    for encoding in encodings:
        for column in encoding.columns:
            if fault := _fault(encoding, column):
                yield f"a transform graph cannot {fault} in {quote(column.name)}"


def graph_problems(encodings: Sequence[Encoding]) -> Iterator[str]:
    for clause in dict.fromkeys(inexpressible(encodings)):
        yield (
            f"transform.graph: {clause}. Give that column another encoding or a type under "
            "`input.types`, or do without the graph."
        )


def _fault(encoding: Encoding, column: Column) -> str | None:
    if isinstance(encoding, Time | Age) and not _is_iso(column):
        return "read times that are not written as 2024-06-30 13:45:00"
    if isinstance(encoding, Number) and encoding.of_digits:
        return None
    if isinstance(encoding, Number | Summary) and column.type == "string":
        return f"read the text as {'durations' if column.meaning in DURATIONS else 'numbers'}"
    if isinstance(encoding, Indexed) and column.type == "float":
        return "tell apart the fractions, which it rounds to float32,"
    return None


def _is_iso(column: Column) -> bool:
    column_format, spelling = column.column_format, str(column.column_format.spelling)
    is_written_so = spelling.replace("%-", "%").startswith("%Y-%m-%d") and "%p" not in spelling
    return column_format.type in ("date", "time") or (column.meaning != "string" and is_written_so)
