"""`features: auto`: chooses each column's encodings from a sample of the training rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.readers.dataset import Chain
from fullcount.data.readers.schemas import concatenate, unify
from fullcount.engine.kernels.columns import cast, conform, is_present, make_batch
from fullcount.engine.kernels.hash_table import count_values
from fullcount.features.columns import DURATIONS, Column
from fullcount.features.spec import EncodingSpec
from fullcount.features.target_encodings import LabelCoding
from fullcount.features.tokens import words_in
from fullcount.statistics.value_counts import SavedCounts

# Keeps a column of identifiers from filling memory with its lookup table.
_MAX_TOKENS = 100_000
_IDENTIFIER = re.compile(r"(^|[\W_])(?i:id|key|index|uuid)$|[a-z]I[dD]$|^(Unnamed: 0)?$")
# With fewer values, all being different says nothing about a column.
FEWEST_VALUES = 30
# Trees can learn up to this many categories one by one.
_FEW_CATEGORIES = 12
# Text has words if it averages this many. It is free text if this share of it is distinct, too.
_FEWEST_WORDS, _MOSTLY_DISTINCT = 1.5, 0.3
_FEWEST_TEXTS, _BAG_WORDS = 30, 24
_SAMPLED_TEXTS = 5000
# Row numbers span this many times the training rows at most, since the other splits have some.
_ROW_NUMBERS_SPAN = 4
# Bounds on how much of the label's variance lies between this many bins of an identifier.
_ID_BINS, _DRIFT_OVER_CHANCE, _SORTED_SHARE = 20, 4, 0.8
_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 32 * 2**20


@dataclass(frozen=True)
class Sample:
    """The first of `total` training rows. `is_constant` answers for all rows, where it can."""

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
    if column.meaning == "int" and FEWEST_VALUES <= len(values) == _distinct(column, present):
        numbers = column.numbers(present)
        is_dense = np.ptp(numbers) < _ROW_NUMBERS_SPAN * (sample.total or len(values))
        is_id = _IDENTIFIER.search(column.name) or is_dense
        if is_id and not (coding and _is_like_a_time(numbers, *coding(sample.rows))):
            return "an identifier, different in every row"
    return None


def _is_like_a_time(ids: np.ndarray, targets: np.ndarray, usable: np.ndarray) -> bool:
    """Whether the label drifts with the ids, but not so closely that the rows are sorted by it."""
    targets = targets[usable][np.argsort(ids[usable])]
    if len(targets) < FEWEST_VALUES * _ID_BINS:
        return False
    shares = []
    for target in targets.T:
        ranks = np.sort(target).searchsorted(target)
        means = [part.mean() for part in np.array_split(ranks, _ID_BINS)]
        shares.append(np.var(means) / (ranks.var() or np.inf))
    return bool(_DRIFT_OVER_CHANCE * _ID_BINS / len(targets) < max(shares) < _SORTED_SHARE)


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
    if is_number:
        return [EncodingSpec("number"), *[EncodingSpec("label_mean")] * _may_be_ids(column, values)]
    distinct, specs = _distinct(column, values), []
    has_words = column.meaning == "string" and distinct >= _FEWEST_TEXTS and _has_words(values)
    if not (has_words and distinct == len(values)):
        # A token that training saw once teaches nothing about new rows.
        specs.append(EncodingSpec("category", {"min_count": 2, "top": _MAX_TOKENS}))
        specs += [EncodingSpec("label_mean")] * (distinct > _FEW_CATEGORIES)
    if has_words and distinct >= _MOSTLY_DISTINCT * len(values):
        specs.append(EncodingSpec("text", {"top": _BAG_WORDS}))
    return specs + [EncodingSpec("word_score")] * has_words


def _distinct(column: Column, values: pa.Array) -> int:
    if column.type != "string" and column.meaning != "int":
        return len(np.unique(column.numbers(values, in_seconds=False)))
    return len(count_values([column.tokens(values)])[0]) if len(values) else 0


def _may_be_ids(column: Column, values: pa.Array) -> bool:
    """Whether these are recurring whole numbers. Only the label can tell if they are ids."""
    is_whole = column.meaning == column.type == "int"
    return is_whole and 2 * _FEW_CATEGORIES < _distinct(column, values) < 0.9 * len(values)


def _has_words(values: pa.Array) -> bool:
    """Whether the texts have several words. Parts with digits, as in a UUID, do not count."""
    try:
        text = cast(values.slice(0, _SAMPLED_TEXTS), pa.large_string())
    except pa.ArrowInvalid:
        return False
    words = words_in(text)[0]
    lettered = pc.sum(pc.invert(pc.match_substring_regex(words, r"\d"))).as_py() or 0
    return bool(lettered >= _FEWEST_WORDS * len(text))


def training_sample(chain: Chain, value_counts: SavedCounts | None, names: Sequence[str]) -> Sample:
    counts = [unit.rows for unit in chain.units]
    total = None if None in counts else sum(filter(None, counts))
    batches, size = [], 0
    for batch in (batch for unit in chain.units if names for batch in chain.read(unit, names)):
        batches.append(batch)
        if sum(map(len, batches)) >= _SAMPLE_ROWS or (size := size + batch.nbytes) >= _SAMPLE_BYTES:
            break
    else:
        total = sum(map(len, batches))
    if not batches:
        return Sample(make_batch({}, 0), None)
    schema = unify(batch.schema for batch in batches)

    def is_constant(name: str) -> bool:
        if not (value_counts and value_counts.path(name).exists()):
            return False
        return value_counts.tokens(name).column("count")[:2].to_pylist() == [total]

    return Sample(concatenate([conform(batch, schema) for batch in batches]), total, is_constant)
