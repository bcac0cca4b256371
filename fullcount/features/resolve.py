"""Resolves the `features` setting against the columns, into encodings that are yet to be fitted."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fullcount.data.column_formats import UNNAMED_INDEX
from fullcount.data.derived_columns import Derivation
from fullcount.errors import InputError, listing, notify, quote, refuse, require_known
from fullcount.features.automatic import Sample, automatic, has_an_age, why_useless
from fullcount.features.columns import Column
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
from fullcount.features.identifiers import unnamed_indexes
from fullcount.features.spec import EncodingSpec, specs_by_column
from fullcount.features.target_encodings import LabelCoding, LabelMean, WordScore
from fullcount.features.tokens import Indexing

# The setting that names the label and the weight, which are no features.
TRAINER_KEY = "trainer"
_SPLIT_KEY = "it splits the rows, so eval has none of its values"
_BAG_WORDS = 200
# A token of a single row teaches nothing about new rows, and may be somebody's name.
_MIN_COUNT = 2
_SCORES, _WEIGHED_WORDS = ("label_mean", "word_score"), 50_000
_DATE_PARTS = ["elapsed", "month", "day", "day_of_year", "weekday"]
_DTYPES = {"int": "int64", "float": "float32", "string": "string"}
# What a column's later encodings add to its name, by their option or else their kind.
_SUFFIXES = {"buckets": "bucketized", "log": "log", "scale": "scaled", "hash": "hashed"}
_SUFFIXES |= {"fill": "filled", "number": "number", "category": "id"}
_AUTO, _IGNORE, _NUMBER = map(EncodingSpec, ("auto", "ignore", "number"))

# By column.
_Specs = Mapping[str, list[EncodingSpec]]


@dataclass(frozen=True)
class FeatureSettings:
    """The settings that decide the encodings. `features` of None means "auto".

    Attributes:
        unused: Why some columns are no features unless `features` names them.
        amounts: The columns that are known to count or measure.
        time: The column that splits the rows by time.
    """

    features: Any
    label: str | None
    weight: str | None = None
    exclude: Sequence[str] = ()
    unused: Mapping[str, str] = field(default_factory=dict)
    amounts: Collection[str] = ()
    time: str | None = None


class Unfitted(NamedTuple):
    """An encoding without its fitted values, and the spec that says which it needs."""

    encoding: Encoding
    spec: EncodingSpec


class UnfittedPlan(NamedTuple):
    """All unfitted encodings. `left_out` says why `auto` does not use a column."""

    features: Sequence[Unfitted]
    coding: LabelCoding | None
    left_out: Mapping[str, str]


def unused_columns(details: Mapping[str, Any]) -> dict[str, str]:
    """From the examples' manifest, the columns that are no features, each with the reason."""
    split_key = {key: _SPLIT_KEY} if (key := details.get("split_by")) else {}
    return {**split_key, **details.get("no_features", {})}


def resolve_encodings(
    settings: FeatureSettings,
    columns: Mapping[str, Column],
    derivation: Derivation,
    training_sample: Callable[[Sequence[str]], Sample],
) -> UnfittedPlan:
    """`training_sample` gives some training rows, with the columns that it is asked for."""
    _check_names(settings, columns)
    asked = _specs_by_name(settings, columns, derivation)
    auto_columns = [name for name, specs in asked.items() if _AUTO in specs]
    label = _label_to_learn_from(settings, columns, asked)
    sample = training_sample([*auto_columns, *([label.name] if label else [])])
    weight = _weight_column(settings, columns)
    coding = LabelCoding.of(label, weight, sample.rows) if label else None
    left_out = _left_out(settings, columns, asked, sample, coding)

    def without_auto(name: str) -> Iterator[EncodingSpec]:
        for spec in asked[name]:
            if spec.kind != "auto":
                yield spec
                continue
            is_amount = name in settings.amounts
            for chosen in [_NUMBER] if is_amount else automatic(columns[name], sample, bool(label)):
                if chosen.kind == "time" and name == settings.time:
                    # Unlike the elapsed time, the year cannot mistake a season for growth.
                    chosen = replace(
                        chosen, options={"parts": [*_usual_parts(columns[name]), "year"]}
                    )
                yield replace(chosen, key=spec.key, is_tentative=True)

    unfitted = list(_label_and_weight(settings, columns))
    # Names that their columns' first encodings will take are not free for others.
    taken = {*asked, *(feature.encoding.name for feature in unfitted)}
    used = {name: list(without_auto(name)) for name in asked if name not in left_out}
    unfitted += _features(used, columns, coding, taken)
    if settings.time in auto_columns:
        others = [columns[name] for name in auto_columns if name in used]
        unfitted += _ages(others, columns[settings.time], sample, taken)
    if all(feature.encoding.name in (settings.label, settings.weight) for feature in unfitted):
        raise InputError(f"No column is left to predict {quote(str(settings.label))} from.")
    positions = {name: position for position, name in enumerate(sorted(columns))}
    unfitted = [Unfitted(_with_file(encoding, positions), spec) for encoding, spec in unfitted]
    return UnfittedPlan(unfitted, coding, left_out)


def _label_to_learn_from(
    settings: FeatureSettings, columns: Mapping[str, Column], asked: _Specs
) -> Column | None:
    """None if no encoding could learn from it."""
    kinds = {spec.kind for specs in asked.values() for spec in specs}
    label = None if settings.label is None else columns.get(settings.label)
    return label if label and not label.is_list and kinds & {"auto", *_SCORES} else None


def _weight_column(settings: FeatureSettings, columns: Mapping[str, Column]) -> Column | None:
    weight = None if settings.weight is None else columns.get(settings.weight)
    if weight and (weight.is_list or weight.meaning in ("date", "time")):
        held = "lists" if weight.is_list else f"{weight.meaning}s"
        raise InputError(
            f"trainer.weight: {quote(weight.name)} holds {held}. Derive a number from it."
        )
    return weight


def _left_out(
    settings: FeatureSettings,
    columns: Mapping[str, Column],
    asked: _Specs,
    sample: Sample,
    coding: LabelCoding | None,
) -> dict[str, str]:
    """Why each column that `features` does not insist on is no feature."""
    left_out = {
        name: reason
        for name, specs in asked.items()
        if specs == [_AUTO] and (reason := why_useless(columns[name], sample, coding))
    }
    for name, reason in settings.unused.items():
        for spec in asked.get(name, ())[:1]:
            if spec.kind == "auto" or (spec.kind != "ignore" and spec.key != f"features.{name}"):
                left_out[name] = reason
    if all(name in left_out or specs == [_IGNORE] for name, specs in asked.items()):
        # The Trainer needs a feature, even a useless one.
        return {name: reason for name, reason in left_out.items() if columns[name].is_list}
    return left_out


def _features(
    specs: _Specs, columns: Mapping[str, Column], coding: LabelCoding | None, taken: set[str]
) -> list[Unfitted]:
    """Refuses all the specs that do not suit their columns at once."""
    features, problems = [], []
    for name in specs:
        for position, spec in enumerate(specs[name]):
            try:
                encoding = _encoding(columns[name], spec, coding)
            except InputError as error:
                problems.append(f"{spec.key}: {quote(name)} {error}")
                continue
            if encoding is not None:
                features.append(Unfitted(_named(encoding, spec, position, taken), spec))
    refuse("", problems)
    return features


def _usual_parts(time: Column) -> list[str]:
    return _DATE_PARTS if time.meaning == "date" else [*_DATE_PARTS, "hour"]


def _ages(
    columns: Sequence[Column], moment: Column, sample: Sample, taken: set[str]
) -> Iterator[Unfitted]:
    spec = EncodingSpec("age", is_tentative=True)
    for column in columns:
        if has_an_age(age := Age(column, column.name, moment), sample.rows):
            yield Unfitted(_named(age, spec, 0, taken), spec)


def _check_names(settings: FeatureSettings, columns: Mapping[str, Column]) -> None:
    named = [("label", settings.label), *(("exclude", name) for name in settings.exclude)]
    for setting, name in named:
        if name is not None and not UNNAMED_INDEX.fullmatch(name):
            require_known(name, columns, f"{setting}: the data has no column {{}}")
    if settings.label in settings.exclude:
        raise InputError(
            f"exclude: {quote(str(settings.label))} is the label. Take it off the list."
        )


def _specs_by_name(
    settings: FeatureSettings, columns: Mapping[str, Column], derivation: Derivation
) -> _Specs:
    """The specs of each column that may be a feature."""
    label, features = settings.label, settings.features or "auto"
    named = set(() if features == "auto" else features)
    for role, name in ("label", label), ("weight", settings.weight):
        if name in named:
            raise InputError(f"features.{name}: {quote(str(name))} is the {role}. Remove its line.")
    for name in settings.exclude:
        if name in named:
            raise InputError(f"features.{name}: {quote(name)} is under `exclude` too. Remove one.")
    leaking = _leaking(label, derivation, named)
    if left_out := [name for name in leaking if name in columns and name not in settings.exclude]:
        notify(
            f"{listing(left_out)} would give away the label {quote(str(label))}, and so "
            f"{'is no feature' if len(left_out) == 1 else 'are no features'}. To use a column even "
            "so, name it under `features`."
        )
    formats = {name: column.column_format for name, column in columns.items()}
    indexes = unnamed_indexes(formats, [label, settings.weight, *settings.exclude, *named])
    reserved = {label, settings.weight, *settings.exclude, *leaking, *indexes}
    asked = specs_by_column(features, columns, [name for name in reserved if name])
    return {name: asked.get(name, [_AUTO]) for name in columns if name not in reserved}


def _leaking(label: str | None, derivation: Derivation, named: set[str]) -> list[str]:
    """The columns that leak the label: its sources, and whatever else is derived from them."""
    behind = [name for name in derivation.behind(filter(None, [label])) if name not in named]
    others = [name for name in derivation.expressions if name not in named and name not in behind]
    akin = [name for name in others if set(behind) & set(derivation.behind([name]))]
    return [name for name in (*behind, *akin) if name != label]


def _label_and_weight(
    settings: FeatureSettings, columns: Mapping[str, Column]
) -> Iterator[Unfitted]:
    """The label and the weight, which go to the Trainer but are no features."""
    if (label := settings.label) is not None:
        is_wide = columns[label].type == "float" and columns[label].is_wide
        is_double = is_wide and not columns[label].is_list
        dtype = "float64" if is_double else _DTYPES[columns[label].type]
        yield Unfitted(Kept(columns[label], label, dtype), EncodingSpec("label", key=TRAINER_KEY))
    if (weight := settings.weight) is not None:
        require_known(weight, columns, "trainer.weight: the data has no column {}")
        yield Unfitted(Number(columns[weight], weight), EncodingSpec("number", key=TRAINER_KEY))


def _encoding(column: Column, spec: EncodingSpec, coding: LabelCoding | None) -> Encoding | None:
    """The encoding for one spec, or None for `ignore`. An error says what the column holds."""
    name, options, is_time = column.name, spec.options, column.meaning in ("date", "time")
    if spec.kind == "number":
        if is_time:
            raise InputError("holds times. Make it `time`.")
        boundaries = [0.0] * (options["buckets"] - 1) if "buckets" in options else None
        fill = options.get("fill")  # Like the boundaries, a mean or a median is fitted later.
        fill = None if fill is None else 0.0 if isinstance(fill, str) else float(fill)
        of_digits = spec.is_tentative and column.meaning == "string"
        log = options.get("log", False)
        return Number(column, name, True, fill, log, boundaries=boundaries, of_digits=of_digits)
    if spec.kind == "category":
        return Category(column, name, _indexing(column, options, has_unseen_index=True))
    if spec.kind == "time":
        if column.is_list or not (is_time or column.meaning == "string"):
            raise InputError(
                f"holds {'lists' if column.is_list else f'values of type {column.meaning}'}, not "
                "times. Derive a time under `input.derive`, as with to_timestamp() for seconds."
            )
        return Time(column, name, list(dict.fromkeys(options.get("parts", _usual_parts(column)))))
    if spec.kind == "text" and column.type != "string":
        raise InputError("holds numbers, which have no words. Make it `number` or `category`.")
    if spec.kind == "list" and not column.is_list:
        raise InputError("holds one value a row. Make it `number` or `category`.")
    if spec.kind == "list" and column.type != "string" and not options:
        return Summary(column, name)
    if spec.kind in ("text", "list"):
        indexing, of_words = _indexing(column, {"top": _BAG_WORDS, **options}), spec.kind == "text"
        return Bag(column, name, indexing, of_words, with_symbols=of_words)
    return _score(column, spec, coding) if spec.kind in _SCORES else None


def _score(column: Column, spec: EncodingSpec, coding: LabelCoding | None) -> Encoding:
    if coding is None:
        raise InputError(f"cannot be `{spec.kind}` without a label that has one value a row.")
    if spec.kind == "label_mean":
        if column.is_list:
            raise InputError("holds lists. Make it `word_score`, which weighs their items.")
        indexing = _indexing(column, spec.options, has_unseen_index=True)
        return LabelMean(column, column.name, indexing, coding.width)
    if column.type != "string" and not column.is_list:
        raise InputError("holds numbers, which have no words. Make it `label_mean`.")
    indexing = _indexing(column, {"top": _WEIGHED_WORDS, **spec.options})
    of_words = not column.is_list
    return WordScore(column, column.name, indexing, of_words, coding.width, with_symbols=of_words)


def _indexing(
    column: Column, options: Mapping[str, Any], has_unseen_index: bool = False
) -> Indexing:
    if "hash" in options:
        return Indexing(options["hash"])
    min_count, is_text = options.get("min_count", _MIN_COUNT), column.type == "string"
    return Indexing(1, "", min_count, options.get("top"), is_text, has_unseen_index)


def _named(encoding: Encoding, spec: EncodingSpec, position: int, taken: set[str]) -> Encoding:
    """A column's first encoding has its name. Underscores set apart any that would clash."""
    is_single = [output.name for output in encoding.outputs] == [encoding.name]
    if is_single and not position:
        return encoding
    if is_single:
        suffix = next(text for key, text in _SUFFIXES.items() if key in (*spec.options, spec.kind))
        encoding = replace(encoding, name=f"{encoding.name}_{suffix}")
    while taken & (names := {output.name for output in encoding.outputs}):
        encoding = replace(encoding, name=f"{encoding.name}_")
    taken |= names
    return encoding


def _with_file(encoding: Encoding, positions: Mapping[str, int]) -> Encoding:
    """A vocabulary is named after its first output, where that makes a safe name for a file."""
    if not isinstance(encoding, Indexed) or encoding.indexing.file is None:
        return encoding
    file, column = encoding.outputs[0].name, encoding.column.name
    if not re.fullmatch(r"\w{1,100}", file, re.ASCII):
        file = f"column-{positions[column]}{file.removeprefix(column)}"
    return replace(encoding, indexing=replace(encoding.indexing, file=file))
