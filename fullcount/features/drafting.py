"""From the settings and the columns, to the encodings that are yet to be fitted."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fullcount.data.column_formats import UNNAMED_INDEX, unused_indexes
from fullcount.data.derived_columns import Derivation
from fullcount.errors import InputError, listing, notify, quote, refuse, require_known
from fullcount.features.automatic import Sample, automatic, why_useless
from fullcount.features.columns import Column
from fullcount.features.encodings import Bag, Category, Encoding, Kept, Number, Summary, Time
from fullcount.features.spec import Choice, choices_by_column
from fullcount.features.target_encodings import LabelCoding, LabelMean, WordScore
from fullcount.features.tokens import Indexing

# The key of the label and the weight, which are no features.
PASSED_ON = "trainer"
_BAG_DEFAULTS = {"min_count": 2, "top": 200}
_SCORES, _WEIGHED_WORDS = ("label_mean", "word_score"), 50_000
_DATE_PARTS = ["elapsed", "month", "day", "day_of_year", "weekday"]
_DTYPES = {"int": "int64", "float": "float32", "string": "string"}
# What a column's later encodings add to its name, by their option or else their kind.
_SUFFIXES = {"buckets": "bucketized", "log": "log", "scale": "scaled", "hash": "hashed"}
_SUFFIXES |= {"fill": "filled", "number": "number", "category": "id"}


@dataclass(frozen=True)
class Request:
    """The settings that decide the encodings. `features` of None means "auto"."""

    features: Any
    label: str | None
    weight: str | None = None
    exclude: Sequence[str] = ()


class Draft(NamedTuple):
    """An encoding without its fitted values, and the options that say which it needs."""

    encoding: Encoding
    choice: Choice


class Drafts(NamedTuple):
    """`left_out` says why `auto` makes nothing of a column."""

    drafts: Sequence[Draft]
    coding: LabelCoding | None
    left_out: Mapping[str, str]


def draft_encodings(
    request: Request,
    columns: Mapping[str, Column],
    derivation: Derivation,
    training_sample: Callable[[Sequence[str]], Sample],
) -> Drafts:
    """`training_sample` gives some training rows, with the columns that it is asked for."""
    _check_names(request, columns)
    chosen = _chosen(request, columns, derivation)
    label = columns.get(str(request.label))
    unsure = [name for name, own in chosen.items() if Choice("auto") in own]
    may_learn = unsure or any(c.kind in _SCORES for own in chosen.values() for c in own)
    label = (
        label if request.label is not None and may_learn and label and not label.is_list else None
    )
    sample = training_sample([*unsure, *([label.name] if label else [])])
    weight = None if request.weight is None else columns.get(request.weight)
    coding = LabelCoding.of(label, weight, sample.rows) if label else None
    left_out = {
        name: reason
        for name in unsure
        if len(chosen[name]) == 1 and (reason := why_useless(columns[name], sample, coding))
    }
    if all(name in left_out or own == [Choice("ignore")] for name, own in chosen.items()):
        left_out = {name: why for name, why in left_out.items() if columns[name].is_list}

    def resolved(column: Column, choice: Choice) -> list[Choice]:
        if choice.kind != "auto":
            return [choice]
        meant = automatic(column, sample, bool(label))
        return [replace(own, key=choice.key, is_tentative=True) for own in meant]

    drafts, problems = list(_passed_on(request, columns)), []
    # Names that their columns' first encodings will take are not free for others.
    taken = {*chosen, *(draft.encoding.name for draft in drafts)}
    for name in (name for name in chosen if name not in left_out):
        choices = [own for given in chosen[name] for own in resolved(columns[name], given)]
        for place, choice in enumerate(choices):
            try:
                encoding = _encoding(columns[name], choice, coding)
            except InputError as error:
                problems.append(f"{choice.key}: {quote(name)} {error}")
                continue
            if encoding is not None:
                drafts.append(Draft(_named(encoding, choice, place, taken), choice))
    refuse("", problems)
    if all(draft.encoding.name in (request.label, request.weight) for draft in drafts):
        raise InputError(f"No column is left to predict {quote(str(request.label))} from.")
    positions = {name: position for position, name in enumerate(sorted(columns))}
    drafts = [own._replace(encoding=_with_file(own.encoding, positions)) for own in drafts]
    return Drafts(drafts, coding, left_out)


def _check_names(request: Request, columns: Mapping[str, Column]) -> None:
    named = [("label", request.label), *(("exclude", name) for name in request.exclude)]
    for setting, name in named:
        if name is not None and not UNNAMED_INDEX.fullmatch(name):
            require_known(name, columns, f"{setting}: the data has no column {{}}")
    if request.label in request.exclude:
        raise InputError(
            f"exclude: {quote(str(request.label))} is the label. Take it off the list."
        )


def _chosen(
    request: Request, columns: Mapping[str, Column], derivation: Derivation
) -> dict[str, list[Choice]]:
    """For each column that may be a feature."""
    label, features = request.label, request.features or "auto"
    named = set(() if features == "auto" else features)
    for role, name in ("label", label), ("weight", request.weight):
        if name in named:
            raise InputError(f"features.{name}: {quote(str(name))} is the {role}. Remove its line.")
    for name in named & set(request.exclude):
        raise InputError(f"features.{name}: {quote(name)} is under `exclude` too. Remove one.")
    giving_away = _giving_away(label, derivation, named)
    if left_out := [
        name for name in giving_away if name in columns and name not in request.exclude
    ]:
        notify(
            f"{listing(left_out)} would give away the label {quote(str(label))}, and so "
            f"{'is no feature' if len(left_out) == 1 else 'are no features'}. To use a column even "
            "so, name it under `features`."
        )
    formats = {name: column.column_format for name, column in columns.items()}
    indexes = unused_indexes(formats, [label, request.weight, *request.exclude, *named])
    reserved = {label, request.weight, *request.exclude, *giving_away, *indexes}
    asked = choices_by_column(features, columns, [name for name in reserved if name])
    return {name: asked.get(name, [Choice("auto")]) for name in columns if name not in reserved}


def _giving_away(label: str | None, derivation: Derivation, named: set[str]) -> list[str]:
    """What the label is computed from, and whatever else is computed from that or the label."""
    behind = [name for name in derivation.behind(filter(None, [label])) if name not in named]
    others = [name for name in derivation.expressions if name not in named and name not in behind]
    akin = [name for name in others if set(behind) & set(derivation.behind([name]))]
    return [name for name in (*behind, *akin) if name != label]


def _passed_on(request: Request, columns: Mapping[str, Column]) -> Iterator[Draft]:
    if (label := request.label) is not None:
        is_wide = columns[label].type == "float" and columns[label].is_wide
        dtype = (
            "float64" if is_wide and not columns[label].is_list else _DTYPES[columns[label].type]
        )
        yield Draft(Kept(columns[label], label, dtype), Choice("label", key=PASSED_ON))
    if (weight := request.weight) is not None:
        require_known(weight, columns, "trainer.weight: the data has no column {}")
        yield Draft(Number(columns[weight], weight), Choice("number", key=PASSED_ON))


def _encoding(column: Column, choice: Choice, coding: LabelCoding | None) -> Encoding | None:
    """An error says what is wrong with the column."""
    name, options, is_time = column.name, choice.options, column.meaning in ("date", "time")
    if choice.kind == "number":
        if is_time:
            raise InputError("holds times. Make it `time`.")
        boundaries = [0.0] * (options["buckets"] - 1) if "buckets" in options else None
        fill = None if isinstance(fill := options.get("fill"), str | None) else float(fill)
        return Number(column, name, True, fill, options.get("log", False), boundaries=boundaries)
    if choice.kind == "category":
        return Category(column, name, _indexing(options))
    if choice.kind == "time":
        if column.is_list or not (is_time or column.meaning == "string"):
            raise InputError(
                f"holds {'lists' if column.is_list else f'values of type {column.meaning}'}, not "
                "times. Derive a time under `input.derive`, as with to_timestamp() for seconds."
            )
        usual = _DATE_PARTS + ["hour"] * (column.meaning != "date")
        return Time(column, name, list(dict.fromkeys(options.get("parts", usual))))
    if choice.kind == "text" and column.type != "string":
        raise InputError("holds numbers, which have no words. Make it `number` or `category`.")
    if choice.kind == "list" and not column.is_list:
        raise InputError("holds one value a row. Make it `number` or `category`.")
    if choice.kind == "list" and column.type != "string" and not options:
        return Summary(column, name)
    if choice.kind in ("text", "list"):
        return Bag(column, name, _indexing({**_BAG_DEFAULTS, **options}), choice.kind == "text")
    return _score(column, choice, coding) if choice.kind in _SCORES else None


def _score(column: Column, choice: Choice, coding: LabelCoding | None) -> Encoding:
    if coding is None:
        raise InputError(f"cannot be `{choice.kind}` without a label that has one value a row.")
    indexing = _indexing({"min_count": 2, **choice.options})
    if choice.kind == "label_mean":
        if column.is_list:
            raise InputError("holds lists. Make it `word_score`, which weighs their items.")
        return LabelMean(column, column.name, indexing, coding.width)
    if column.type != "string" and not column.is_list:
        raise InputError("holds numbers, which have no words. Make it `label_mean`.")
    indexing = replace(indexing, top=indexing.top or _WEIGHED_WORDS)
    return WordScore(column, column.name, indexing, not column.is_list, coding.width)


def _indexing(options: Mapping[str, Any]) -> Indexing:
    if "hash" in options:
        return Indexing(options["hash"])
    return Indexing(1, "", options.get("min_count", 1), options.get("top"))


def _named(encoding: Encoding, choice: Choice, place: int, taken: set[str]) -> Encoding:
    """A column's first encoding has its name. Underscores set apart any that would clash."""
    is_single = [output.name for output in encoding.outputs] == [encoding.name]
    if is_single and not place:
        return encoding
    if is_single:
        suffix = next(
            own for key, own in _SUFFIXES.items() if key in (*choice.options, choice.kind)
        )
        encoding = replace(encoding, name=f"{encoding.name}_{suffix}")
    while taken & (names := {output.name for output in encoding.outputs}):
        encoding = replace(encoding, name=f"{encoding.name}_")
    taken |= names
    return encoding


def _with_file(encoding: Encoding, positions: Mapping[str, int]) -> Encoding:
    """A vocabulary is named after its first output, where that makes a safe name for a file."""
    if not isinstance(encoding, Category | Bag) or encoding.indexing.file is None:
        return encoding
    file, column = encoding.outputs[0].name, encoding.column.name
    if not re.fullmatch(r"\w{1,100}", file, re.ASCII):
        file = f"column-{positions[column]}{file.removeprefix(column)}"
    return replace(encoding, indexing=replace(encoding.indexing, file=file))
