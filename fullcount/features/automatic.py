"""`features: auto`: chooses each column's encodings from a sample of the training rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import sample_rows
from fullcount.engine import Parallelism
from fullcount.engine.kernels.columns import MAX_EXACT_FLOAT, cast, is_present
from fullcount.engine.kernels.hash_table import count_values
from fullcount.features.columns import DURATIONS, Column
from fullcount.features.encodings import Age
from fullcount.features.identifiers import may_be_codes, why_identifier
from fullcount.features.spec import EncodingSpec
from fullcount.features.target_encodings import LabelCoding
from fullcount.features.token_keys import spelled_numbers
from fullcount.features.words import tokens_in
from fullcount.statistics.value_counts import SavedCounts

# Keeps a column of identifiers from filling memory with its lookup table.
_MAX_TOKENS = 100_000
# With fewer values, all being different says nothing about a column.
FEWEST_VALUES = 30
# An identifier may be blank or repeated in a few rows.
_NEARLY_ALL = 0.99
# More dates after their row's own time are no slips, and may be those of a rare outcome.
_MOST_MISDATED = 0.001
# Trees can learn up to this many categories one by one.
_FEW_CATEGORIES = 12
# Text has words if it averages this many. It is free text if this share of it is distinct, too.
_FEWEST_WORDS, _MOSTLY_DISTINCT = 1.5, 0.3
_FEWEST_TEXTS, _BAG_WORDS = 30, 24
_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 5000, 500
# Text is taken for numbers if this share of it is in digits.
_MOSTLY_DIGITS = 0.95


@dataclass(frozen=True)
class Sample:
    """Some of `total` training rows. `is_constant` answers for all rows, where it can."""

    rows: pa.RecordBatch
    total: int | None
    is_constant: Callable[[str], bool] = lambda name: False

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == self.total


def automatic(column: Column, sample: Sample, has_label: bool = True) -> list[EncodingSpec]:
    specs = _specs_by_type(column, sample.rows)
    return [spec for spec in specs if has_label or spec.kind not in ("label_mean", "word_score")]


def why_useless(column: Column, sample: Sample, coding: LabelCoding | None) -> str | None:
    """Why a column should be no feature, or None.

    Text in which no value recurs is found later, by its vocabulary, since a sample cannot tell.
    """
    if column.is_list:
        return "lists of times" if column.meaning in ("date", "time") else None
    values = column.values(sample.rows)[0]
    present = values.filter(pa.array(is_present(values)))
    if not len(present):
        return "no values" if sample.is_whole else None
    is_single = len(present) == len(values) and _distinct(column, present) == 1
    if is_single and (sample.is_whole or sample.is_constant(column.name)):
        return "constant"
    nearly_all = _NEARLY_ALL * len(values)
    if len(values) < FEWEST_VALUES or len(present) < nearly_all:
        return None
    if column.meaning in ("int", "float"):
        numbers = column.numbers(values)
    elif _are_digits(column, values):
        numbers = spelled_numbers(column.tokens(values))
    else:
        return None
    if (np.floor(numbers) < numbers).any() or _distinct(column, present) < nearly_all:
        return None
    labels = coding(sample.rows) if coding else None
    labels = labels and (labels[0], labels[1] & ~np.isnan(numbers))
    return why_identifier(column, numbers, sample.total or len(values), labels)


def has_an_age(age: Age, rows: pa.RecordBatch) -> bool:
    """Whether its column holds times before the rows' own. A later one may be an outcome."""
    if any(column.is_list or column.meaning not in ("date", "time") for column in age.columns):
        return False
    known = (days := age.days(rows))[~np.isnan(days)]
    return len(np.unique(known)) > 1 and np.mean(known < 0) <= _MOST_MISDATED


def _specs_by_type(column: Column, rows: pa.RecordBatch) -> list[EncodingSpec]:
    is_number = (
        column.meaning in ("int", "float", *DURATIONS) or column.column_format.type == "bool"
    )
    if column.meaning in ("date", "time"):
        return [] if column.is_list else [EncodingSpec("time")]
    if column.is_list and is_number:
        return [EncodingSpec("number" if column.width else "list")]
    if column.is_list:
        return [EncodingSpec("list", {"top": _BAG_WORDS}), EncodingSpec("word_score")]
    values = column.values(rows)[0]
    values = values.filter(pa.array(is_present(values)))
    if is_number and _outgrow_doubles(column, values):
        return [EncodingSpec("number"), *_as_categories(_distinct(column, values))]
    if is_number:
        return [EncodingSpec("number"), *[EncodingSpec("label_mean")] * _may_be_ids(column, values)]
    distinct, specs = _distinct(column, values), []
    is_varied_text = column.meaning == "string" and distinct >= _FEWEST_TEXTS
    texts = _sampled_texts(values) if is_varied_text else None
    has_words = bool(texts and _has_words(texts))
    if not (has_words and distinct == len(values)):
        specs += _as_categories(distinct)
    if distinct > 2 and _are_digits(column, values):
        specs.append(EncodingSpec("number"))
    if has_words and distinct >= _MOSTLY_DISTINCT * len(values):
        specs.append(EncodingSpec("text", {"top": _BAG_WORDS}))
    if has_words or (texts and _has_items(texts)):
        specs.append(EncodingSpec("word_score"))
    return specs


def _as_categories(distinct: int) -> list[EncodingSpec]:
    category = EncodingSpec("category", {"top": _MAX_TOKENS})
    return [category, EncodingSpec("label_mean")] if distinct > _FEW_CATEGORIES else [category]


def _outgrow_doubles(column: Column, values: pa.Array) -> bool:
    """Whether these are codes so long that some are the same double."""
    if column.meaning != "int" or np.abs(column.numbers(values)).max(initial=0) < MAX_EXACT_FLOAT:
        return False
    return len(np.unique(column.numbers(values))) < _distinct(column, values)


def _are_digits(column: Column, values: pa.Array) -> bool:
    """Whether this is text such as `02134`, which the readers keep so as not to lose its zeros."""
    if column.meaning != "string":
        return False
    numbers = spelled_numbers(column.tokens(values.slice(0, _SAMPLED_TEXTS)))
    return bool(np.isfinite(numbers).mean() >= _MOSTLY_DIGITS)


def _distinct(column: Column, values: pa.Array) -> int:
    if column.type != "string" and column.meaning != "int":
        return len(np.unique(column.numbers(values, in_seconds=False)))
    return len(count_values([column.tokens(values)])[0]) if len(values) else 0


def _may_be_ids(column: Column, values: pa.Array) -> bool:
    """Whether these are recurring whole numbers. Only the label can tell if they are ids."""
    is_whole = column.meaning == "int"
    recurs = is_whole and 2 * _FEW_CATEGORIES < _distinct(column, values) < 0.9 * len(values)
    return recurs and may_be_codes(column.name, np.unique(column.numbers(values)))


def _sampled_texts(values: pa.Array) -> pa.Array | None:
    """The beginnings of the first values. None if they are not UTF-8."""
    try:
        texts = cast(values.slice(0, _SAMPLED_TEXTS), pa.large_string())
    except pa.ArrowInvalid:
        return None
    return pc.utf8_slice_codeunits(texts, 0, _SAMPLED_CHARACTERS)


def _has_items(texts: pa.Array) -> bool:
    """Whether the texts list several things, such as the codes in `E11 I10` or `A7|B12`."""
    return bool(pc.mean(pc.count_substring_regex(texts, r"[^\s,;|]+")).as_py() >= _FEWEST_WORDS)


def _has_words(texts: pa.Array) -> bool:
    """Whether the texts have several words. Those with digits, as in a UUID, do not count.

    Nor does punctuation, unless it stands between spaces as `:)` does.
    """
    by_pattern = {
        r"^(\D\D+|[^\d[:punct:]])$": tokens_in(texts)[0],
        r"^\D+$": pc.ascii_split_whitespace(texts).flatten(),
    }
    counts = (pc.sum(pc.match_substring_regex(w, pattern)) for pattern, w in by_pattern.items())
    return any((count.as_py() or 0) >= _FEWEST_WORDS * len(texts) for count in counts)


def training_sample(
    chain: Chain,
    value_counts: SavedCounts | None,
    parallelism: Parallelism,
    work_dir: Path,
    names: Sequence[str],
) -> Sample:
    rows, total = sample_rows(chain, names, parallelism, work_dir)

    def is_constant(name: str) -> bool:
        if not (value_counts and value_counts.path(name).exists()):
            return False
        return value_counts.tokens(name).column("count")[:2].to_pylist() == [total]

    return Sample(rows, total or None, is_constant)
