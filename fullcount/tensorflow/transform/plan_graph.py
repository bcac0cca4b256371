"""Writes the standard transform graph that does what a plan does.

The plan is traced as a preprocessing_fn. Its only analyzers are vocabularies, whose files the plan
already has.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data import times
from fullcount.features import encodings
from fullcount.features.columns import LINE_BREAKS, Column
from fullcount.features.encodings import (
    Age,
    Bag,
    Category,
    Encoding,
    Indexed,
    Kept,
    Number,
    Summary,
    Time,
)
from fullcount.features.plan import Plan
from fullcount.features.ranks import Ranking
from fullcount.features.target_encodings import LabelMean, Score, WordScore
from fullcount.features.tokens import VOCABULARIES_FOLDER, Vocabularies
from fullcount.features.words import BETWEEN_WORDS, SPACING, UNSPACED
from fullcount.tensorflow.tensors import RawFeatures
from fullcount.tensorflow.transform.analyzers import find_analyzers
from fullcount.tensorflow.transform.results import known_vocabulary_values
from fullcount.tensorflow.transform.token_graph import indices_of, spelled_numbers
from fullcount.tensorflow.transform.tracing import Tf1Tracer, Tf2Tracer

# Year, month, day, hour, minute, second, and the zone's sign, hours and minutes.
_ISO_TIME = (
    r"^ *(\d{4})-(\d\d?)-(\d\d?)(?:[T ](\d\d?):(\d\d)(?::(\d\d(?:\.\d{1,6})?)\d*)?)?"
    r" ?(?:Z|UTC|GMT|([-+])(\d\d):?(\d\d)?)? *$"
)
# TensorFlow lowers these by their position in the word or to two letters, and Arrow does not.
_LOWERED_FIRST = {"\N{GREEK CAPITAL LETTER SIGMA}": "\N{GREEK SMALL LETTER SIGMA}", "İ": "i"}
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def write_graph(
    plan: Plan, raw_schema: schema_pb2.Schema, folder: Path, work_dir: Path, as_tf1: bool = False
) -> schema_pb2.Schema:
    """Writes the graph into `folder`, and returns the schema of its outputs."""
    work_dir.mkdir(parents=True, exist_ok=True)
    function, features = partial(_plan_outputs, plan=plan), RawFeatures(raw_schema)
    tracer = (Tf1Tracer if as_tf1 else Tf2Tracer)(function, features, None, work_dir)
    sinks = tracer.unbound_sinks()
    sizes = {indexing.file: indexing.size for indexing in plan.indexings if indexing.file}
    graph, assets = tracer.graph.function_graph, plan.folder / VOCABULARIES_FOLDER
    values = known_vocabulary_values(find_analyzers(sinks), sizes, graph, assets)
    tracer.bind({s.tensor.name: (values[s.tensor.name], s.tensor.dtype) for s in sinks})
    return plan.with_domains(tracer.save(folder, None)[1])


def _plan_outputs(inputs: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    outputs: dict[str, Any] = {}
    for encoding in plan.encodings:
        fitted = [plan.vocabularies] * isinstance(encoding, Indexed)
        values = (inputs[column.name] for column in encoding.columns)
        tensors = _ENCODERS[type(encoding)](encoding, *values, *fitted)
        outputs.update(zip((output.name for output in encoding.outputs), tensors, strict=True))
    return outputs


def _kept(encoding: Kept, values: Any) -> list[Any]:
    blank = {tf.string: "", tf.float32: np.nan, tf.int64: 0}[values.dtype]
    return [_mapped(encoding.column, values, blank, tf.identity)]


def _number(encoding: Number, values: Any) -> list[Any]:
    def encoded(numbers: tf.Tensor) -> tf.Tensor:
        numbers = _in_seconds(encoding.column, numbers)
        if encoding.fill is not None:
            numbers = tf.where(tf.math.is_nan(numbers), np.float64(encoding.fill), numbers)
        if encoding.log:
            numbers = tf.sign(numbers) * tf.math.log1p(tf.abs(numbers))
        numbers = _ranked(encoding.ranking, numbers)
        if encoding.boundaries is not None:
            edges, flat = np.array(encoding.boundaries, np.float32), tf.reshape(numbers, [-1])
            buckets = tf.searchsorted(edges, tf.cast(flat, tf.float32), "right", tf.int64)
            return tf.where(
                tf.math.is_nan(numbers), np.int64(-1), tf.reshape(buckets, tf.shape(numbers))
            )
        if (encoding.center, encoding.spread) != (0, 1):
            numbers = (numbers - np.float64(encoding.center)) / np.float64(encoding.spread)
        return tf.cast(numbers, tf.float32)

    if encoding.of_digits:
        return [_mapped(encoding.column, values, "", lambda text: encoded(spelled_numbers(text)))]
    return [_mapped(encoding.column, tf.cast(values, tf.float64), np.nan, encoded)]


def _ranked(ranking: Ranking | None, numbers: tf.Tensor) -> tf.Tensor:
    if ranking is None:
        return numbers
    knots, ranks = np.array([ranking.knots, ranking.ranks], np.float64)
    flat, slopes = tf.reshape(numbers, [-1]), np.append(np.diff(ranks) / np.diff(knots), 0)
    pieces = tf.maximum(tf.searchsorted(knots, flat, "right") - 1, 0)
    slope, knot, rank = (tf.gather(part, pieces) for part in (slopes, knots, ranks))
    ranked = tf.where(flat < knots[0], ranks[0] - 1, slope * (flat - knot) + rank)
    return tf.reshape(tf.where(flat > knots[-1], ranks[-1] + 1, ranked), tf.shape(numbers))


def _category(encoding: Category, values: Any, vocabularies: Vocabularies) -> list[Any]:
    indices = partial(indices_of, encoding.indexing, vocabularies)
    return [_mapped(encoding.column, _tokens(encoding.column, values), "", indices)]


def _label_mean(encoding: LabelMean, values: Any, vocabularies: Vocabularies) -> list[Any]:
    indices = tf.reshape(_category(encoding, values, vocabularies)[0], [-1])
    table = vocabularies.table(encoding.indexing.file)
    return [_scores(tf.gather(table, indices % len(table)), encoding)]


def _word_score(encoding: WordScore, values: Any, vocabularies: Vocabularies) -> list[Any]:
    indices, row_ids, rows = _words(encoding, values, vocabularies)
    table = vocabularies.table(encoding.indexing.file)
    row_ids, indices = (tf.boolean_mask(tensor, indices >= 0) for tensor in (row_ids, indices))
    weights = tf.cast(tf.gather(table, indices), tf.float64)
    return [_scores(tf.math.unsorted_segment_sqrt_n(weights, row_ids, rows), encoding)]


def _scores(scores: tf.Tensor, encoding: Score) -> tf.Tensor:
    shape = [-1] if encoding.width == 1 else [-1, encoding.width]
    return tf.reshape(tf.cast(scores, tf.float32), shape)


def _words(
    encoding: Bag, values: Any, vocabularies: Vocabularies
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The vocabulary index of each word or item, the row that it is in, and the number of rows."""
    tokens, row_ids, rows = _values_with_rows(
        values if encoding.of_words else _tokens(encoding.column, values)
    )
    if encoding.of_words:
        lowered = tf.strings.lower(_replaced(tokens, _LOWERED_FIRST), "utf-8")
        spacing = SPACING if encoding.with_symbols else {BETWEEN_WORDS: " "}
        words = tf.strings.split(_replaced(lowered, spacing))
        tokens, texts = words.values, words.value_rowids()
        tokens, texts = _with_pairs(tokens, texts) if encoding.with_symbols else (tokens, texts)
        row_ids = tf.gather(row_ids, texts)
    tokens, row_ids = (
        tf.boolean_mask(tensor, tf.not_equal(tokens, "")) for tensor in (tokens, row_ids)
    )
    return indices_of(encoding.indexing, vocabularies, tokens), row_ids, rows


def _with_pairs(tokens: tf.Tensor, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Adds each two neighbouring letters of a script without spaces."""
    is_letter = tf.strings.regex_full_match(tokens, f"{UNSPACED}.*")
    is_pair = is_letter[:-1] & is_letter[1:] & tf.equal(texts[:-1], texts[1:])
    firsts = tf.reshape(tf.where(is_pair), [-1])
    pairs = tf.gather(tokens, firsts) + tf.gather(tokens, firsts + 1)
    return tf.concat([tokens, pairs], 0), tf.concat([texts, tf.gather(texts, firsts)], 0)


def _bag(encoding: Bag, values: Any, vocabularies: Vocabularies) -> list[Any]:
    (indices, row_ids, rows), size = _words(encoding, values, vocabularies), encoding.indexing.size
    # A segment below zero is left out.
    cells = tf.where(indices >= 0, row_ids * size + indices, indices)
    ones = tf.ones(tf.shape(row_ids))
    counts = tf.math.unsorted_segment_sum(ones, cells, rows * size)
    shaped = tf.reshape(counts, [-1] if size == 1 else [-1, size])
    return [shaped, tf.math.unsorted_segment_sum(ones, row_ids, rows)]


def _summary(encoding: Summary, values: Any) -> list[Any]:
    numbers, row_ids, rows = _values_with_rows(tf.cast(values, tf.float64))
    numbers = _in_seconds(encoding.column, numbers)
    row_ids = tf.where(tf.math.is_nan(numbers), np.int64(-1), row_ids)
    length = tf.math.unsorted_segment_sum(tf.ones_like(numbers), row_ids, rows)
    reducers = (
        tf.math.unsorted_segment_min,
        tf.math.unsorted_segment_sum,
        tf.math.unsorted_segment_max,
    )
    low, total, high = (
        tf.where(length > 0, reduce(numbers, row_ids, rows), np.float64(np.nan))
        for reduce in reducers
    )
    parts = (_ranked(encoding.ranking, part) for part in (low, total / length, high))
    return [tf.cast(part, tf.float32) for part in (length, *parts)]


def _parsed_times(column: Column, values: Any) -> tuple[Any, Any, Any]:
    """Which values are times, and their instants and clocks in microseconds."""
    text = _mapped(column, values, "", tf.identity)
    is_time = tf.strings.regex_full_match(text, _ISO_TIME)
    text = tf.where(is_time, text, "1970-01-01")

    def group(pattern: str, dtype: tf.DType = tf.int64) -> tf.Tensor:
        return tf.strings.to_number(tf.strings.regex_replace(text, _ISO_TIME, pattern), dtype)

    days = encodings.days_since_1970(group(r"\1"), group(r"\2"), group(r"\3"))
    sign = tf.cast(group(r"\71", tf.float64), tf.int64)  # Only a float may start with a plus.
    offset = 60 * sign * (60 * group(r"0\8") + group(r"0\9"))
    written = 60 * (1440 * days + 60 * group(r"0\4") + group(r"0\5"))
    is_plain = ~tf.strings.regex_full_match(text, r".*:\d\d[\d.]* ?[-+A-Z].*")
    fraction = tf.cast(tf.round(group(r"0\6", tf.float64) * 1e6), tf.int64)
    zoned = _in_zone(written, offset, is_plain, column.column_format.zone)
    if home_zone := column.column_format.home_zone:
        at_home = _in_zone(written, offset, is_plain, home_zone)
        zoned = tf.unstack(tf.where(offset == 0, tf.stack(at_home), tf.stack(zoned)))
    ticks, clock = (10**6 * seconds + fraction for seconds in zoned)
    return is_time, ticks, clock


def _age(encoding: Age, *values: Any) -> list[Any]:
    (has_then, then, _), (has_now, now, _) = map(_parsed_times, encoding.columns, values)
    days = tf.cast((now - then) / times.DAY, tf.float32)
    return [tf.where(has_then & has_now, days, np.nan)]


def _time(encoding: Time, values: Any) -> list[Any]:
    is_time, ticks, clock = _parsed_times(encoding.column, values)
    parts = encodings.parts_of(clock)
    parts["elapsed"] = (ticks - encoding.origin) / times.DAY
    if encoding.ranking:
        parts["elapsed"] = _ranked(encoding.ranking, tf.cast(ticks, tf.float64))
    return [tf.where(is_time, tf.cast(parts[part], tf.float32), np.nan) for part in encoding.parts]


def _in_zone(written: Any, offset: Any, is_plain: Any, zone: str | None) -> tuple[Any, Any]:
    """The instant and the clock in seconds, as `Times.in_zone` gives them."""
    instant = written - offset
    if zone in (None, times.UTC, times.PLAIN, times.WRITTEN):
        clock = instant if zone in (None, times.UTC) else written
        return (written if zone == times.PLAIN else instant), clock
    changes, offsets = times.offset_changes(zone)

    def offset_at(seconds: Any, starts: np.ndarray) -> Any:
        places = tf.searchsorted(np.append(starts, np.iinfo(np.int64).max), seconds, "right")
        return tf.gather(offsets, places)

    instant = tf.where(is_plain, written - offset_at(written, changes + offsets[:-1]), instant)
    clock = instant + offset_at(instant, changes)
    return instant, clock if times.offset_in(zone) is None else tf.where(
        offset == 0, clock, written
    )


_ENCODERS: dict[type[Encoding], Callable[..., list[Any]]] = {
    Kept: _kept,
    Number: _number,
    Category: _category,
    Bag: _bag,
    Summary: _summary,
    Time: _time,
    Age: _age,
    LabelMean: _label_mean,
    WordScore: _word_score,
}


def _mapped(column: Column, values: Any, blank: Any, function: Callable[[Any], Any]) -> Any:
    """`function` of each value. Where rows have a fixed number, `blank` fills the gaps."""
    if not isinstance(values, tf.SparseTensor):
        return tf.ensure_shape(function(values), values.shape)
    if column.width is None:
        return values.with_values(tf.reshape(function(values.values), [-1]))
    rank, shape = 1 + column.is_list, [None, column.width][: 1 + column.is_list]
    dense = tf.raw_ops.SparseToDense(
        sparse_indices=values.indices[:, :rank],
        output_shape=tf.stack([values.dense_shape[0], column.width][:rank]),
        sparse_values=values.values,
        default_value=tf.constant(blank, values.dtype),
    )
    return tf.ensure_shape(function(dense), shape)


def _values_with_rows(values: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Every value, the row that it is in, and the number of rows."""
    if isinstance(values, tf.SparseTensor):
        return values.values, values.indices[:, 0], values.dense_shape[0]
    rows, width = tf.shape(values, tf.int64)[0], values.shape[1:].num_elements()
    return tf.reshape(values, [-1]), tf.repeat(tf.range(rows), width), rows


def _in_seconds(column: Column, numbers: tf.Tensor) -> tf.Tensor:
    is_duration = column.column_format.type == "duration"
    return numbers / _TICKS_A_SECOND[str(column.column_format.unit)] if is_duration else numbers


def _tokens(column: Column, values: Any) -> Any:
    if isinstance(values, tf.SparseTensor):
        return values.with_values(_tokens(column, values.values))
    if values.dtype != tf.string:
        return tf.strings.as_string(values)
    return _replaced(values, LINE_BREAKS) if column.column_format.has_line_breaks else values


def _replaced(text: tf.Tensor, replacements: Mapping[str, str]) -> tf.Tensor:
    for old, new in replacements.items():
        text = tf.strings.regex_replace(text, old, new)
    return text
