"""Finds, in a sample, the columns whose rows belong together and so must share a split."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fullcount.data.names import is_named_as_id, words
from fullcount.engine.kernels.columns import count_true
from fullcount.engine.kernels.hashing import hash_cells
from fullcount.features.columns import Column
from fullcount.features.target_encodings import LabelCoding

_ENTITY_NAME = re.compile(
    r"(?i)(patient|person|subject|participant|student|employee|customer|client|user|member|account|"
    r"household|device|session)s?([\W_]?(id|no|nr|nbr|num|number|name|code|#))?$|(^|_)(mrn|e-?mail)$"
)
# A study's model is for other people than its own, however few those are.
_STUDIED = re.compile(r"(study )?(patient|participant|subject) ?(id|no|nr|nbr|num|number|code)?")
# A business's model is for the same stores, products and places as its own.
_CATALOGUED = re.compile(
    r"(?i)(store|shop|branch|warehouse|product|item|sku|supplier|vendor|route)s?"
    r"([\W_]?(id|no|nr|code))?$|(article|model|brand|zip|postal|postcode|city|town|county|"
    r"neighbou?rhood)s?([\W_]?(no|nr|code))?$"
)
# In two units, as in "2h 50m" or "5 ft 11 in".
_QUANTITY = r"^\d+ ?[a-z]+\.? \d+ ?[a-z]+\.?$"
_FEWEST_KEYS, _MANY_KEYS, _FEWEST_ROWS_A_KEY, _FEW_ROWS_A_KEY = 20, 100, 1.2, 100
# The shares of the label's variance between keys from which a key matters, may be an entity
# without being named as one, and settles the label.
_MATTERS, _CLUSTERS, _SETTLES = 0.05, 0.3, 0.9
# A difference is beyond chance from this many standard errors.
Z_SCORE = 4
# From this share the label describes the key itself, as a product's category does.
_IS_ATTRIBUTE = 0.999
# Chance must make this many rows agree in a key and a step, for it to mean something that none do.
_FEWEST_CHANCE_PAIRS = 50
# The quartiles of the keys' last steps are this share of the steps apart, unless all end together.
_UNEVEN_ENDS = 0.05
# A label lasts if it has this correlation with that of its key's next step.
_LASTS = 0.3
# From this correlation between neighbouring values' means, a column changes gradually.
_GRADUAL = 0.7
# Rows are nearly alike if most numbers have this correlation with those of the next row.
_NEARLY_ALIKE, _FEWEST_NUMBERS, _FEWEST_NEIGHBOURS, _SHORTEST_RUN = 0.7, 3, 100, 2


class KeyEvidence(NamedTuple):
    """The stronger sorts last. `share` is that of the label's variance between the key's values."""

    settles_label: bool
    is_named_as_key: bool
    share: float

    @property
    def reason(self) -> str:
        if self.share < _MATTERS:
            return "a model is used on other values of it than it learned"
        return "rows with one value of it have much the same label"


class _Groups(NamedTuple):
    """The rows by a column's value: each row's group, and each group's first row and size."""

    first: np.ndarray
    numbers: np.ndarray
    sizes: np.ndarray
    largest: int

    @classmethod
    def of(cls, values: np.ndarray) -> "_Groups":
        _, first, numbers, sizes = np.unique(
            values, return_index=True, return_inverse=True, return_counts=True
        )
        return cls(first, numbers, sizes, int(sizes.max(initial=0)))


def entity_keys(
    columns: Mapping[str, Column], rows: pa.RecordBatch, coding: LabelCoding
) -> dict[str, KeyEvidence]:
    labels, usable = label_ranks(rows, coding)
    numbers = {
        name: column.numbers(column.values(rows)[0])[usable]
        for name, column in columns.items()
        if column.meaning in ("int", "float", "bool") and column.type != "string"
    }
    cells = {name: hash_cells(rows.column(name))[usable] for name in columns}
    counters = [_Groups.of(numbers[name]) for name in numbers if columns[name].meaning == "int"]
    # Amounts differ that much between any shops or meters of different sizes.
    is_amount = not coding.classes and len(np.unique(labels[0])) > 2
    keys: dict[str, KeyEvidence] = {}
    for name in (name for name, column in columns.items() if _may_be_key(column, rows)):
        groups = _Groups.of(cells[name])
        if not _FEWEST_KEYS <= len(groups.sizes) <= len(groups.numbers) / _FEWEST_ROWS_A_KEY:
            continue
        share = max(_share_between(groups.numbers, ranks) for ranks in labels)
        if share < _IS_ATTRIBUTE and _CATALOGUED.search(name):
            continue
        # An entity has measures that never vary within it. Text may only be a wider category.
        others = (n for n in cells if n != name and columns[n].meaning != "string")
        attributes = [n for n in others if _is_attribute(cells[n], groups)]
        is_measure = {name, *attributes} <= numbers.keys() and _change_gradually(
            [labels[0], *(_ranks(numbers[n]) for n in attributes)], groups, numbers[name]
        )
        least = _IS_ATTRIBUTE if is_amount and not _is_studied(columns[name]) else _SETTLES
        evidence = KeyEvidence(share >= least, _is_named_as_entity(name), share)
        if _is_entity(columns[name], groups, evidence, bool(attributes) and not is_measure):
            keys[name] = evidence
        elif any(_lasts_through_steps(groups, steps, labels) for steps in counters):
            keys[name] = evidence._replace(settles_label=False)
    return keys


def _may_be_key(column: Column, rows: pa.RecordBatch) -> bool:
    values = column.values(rows)[0]
    if column.meaning == "string":
        are_quantities = pc.match_substring_regex(column.tokens(values), _QUANTITY)
        return count_true(are_quantities) <= len(values) / 2
    if column.meaning == "float":  # pandas holds whole numbers as floats once one is missing.
        numbers = column.numbers(values)
        return not (np.floor(numbers) < numbers).any()
    return column.meaning == "int"


def _is_named_as_entity(name: str) -> bool:
    return is_named_as_id(name) or bool(_ENTITY_NAME.search(name))


def _is_attribute(cells: np.ndarray, groups: _Groups) -> bool:
    """Whether a column varies between the groups, and never within one."""
    firsts = cells[groups.first]
    return np.array_equal(firsts[groups.numbers], cells) and len(np.unique(firsts)) > 1


def _change_gradually(columns: Iterable[np.ndarray], groups: _Groups, along: np.ndarray) -> bool:
    """As a price and a size class do along an area, and not along an id."""
    order = np.argsort(along[groups.first])
    return all(_lasts(_means(each, groups)[order], slice(None), _GRADUAL) for each in columns)


def _is_studied(column: Column) -> bool:
    is_topic = column.meaning == "string" and column.name.lower() == "subject"
    return bool(_STUDIED.fullmatch(words(column.name))) and not is_topic


def _is_entity(
    column: Column, groups: _Groups, evidence: KeyEvidence, has_attributes: bool
) -> bool:
    """Whether new rows are likely to have new values of it, and their labels to follow those."""
    count, share = len(groups.sizes), evidence.share
    has_few_rows = len(groups.numbers) <= _FEW_ROWS_A_KEY * count
    if evidence.is_named_as_key:
        return _is_studied(column) or (share >= _MATTERS and (count >= _MANY_KEYS or has_few_rows))
    settles = column.meaning == "string" and evidence.settles_label and has_few_rows
    return share >= _CLUSTERS and count >= _MANY_KEYS and (settles or has_attributes)


def _lasts_through_steps(keys: _Groups, steps: _Groups, labels: Sequence[np.ndarray]) -> bool:
    """Whether each key counts steps of its own, as an engine its cycles, and its label lasts.

    A random split would then judge each row by the steps just before and after it.
    """
    if keys.largest > len(steps.sizes) or steps.largest > len(keys.sizes):
        return False
    key_pairs, step_pairs = (side.sizes @ (side.sizes - 1.0) for side in (keys, steps))
    if key_pairs * step_pairs < 2 * _FEWEST_CHANCE_PAIRS * len(keys.numbers) ** 2:
        return False
    order = np.lexsort((steps.numbers, keys.numbers))
    ordered_steps, goes_on = steps.numbers[order], np.diff(keys.numbers[order]) == 0
    lower, upper = np.quantile(ordered_steps[np.append(~goes_on, True)], [0.25, 0.75])
    if not np.diff(ordered_steps)[goes_on].all() or upper - lower < _UNEVEN_ENDS * len(steps.sizes):
        return False
    return any(_lasts(_deviations(ranks, keys)[order], goes_on, _LASTS) for ranks in labels)


def _share_between(groups: np.ndarray, labels: np.ndarray) -> float:
    """The intraclass correlation, or 0 if chance explains it."""
    counts, labels = np.bincount(groups), labels - labels.mean()
    explained, rows, count = (
        (np.bincount(groups, labels) ** 2 / counts).sum(),
        len(labels),
        len(counts),
    )
    within = max(0.0, labels @ labels - explained) / (rows - count)
    excess = explained - (count - 1) * within
    if excess <= Z_SCORE * within * np.sqrt(2 * (count - 1) * (rows - 1) / (rows - count)):
        return 0.0
    between = excess / (rows - counts @ counts / rows)
    return float(between / (between + within))


def key_in_runs(columns: Iterable[str], rows: pa.RecordBatch) -> str | None:
    """A column that is named as a key, and whose rows lie together."""
    for name in filter(_is_named_as_entity, columns):
        cells = hash_cells(rows.column(name))
        runs = 1 + np.count_nonzero(cells[1:] != cells[:-1])
        if len(np.unique(cells)) >= _FEWEST_KEYS and len(cells) >= _SHORTEST_RUN * runs:
            return name
    return None


def are_neighbours_alike(
    columns: Mapping[str, Column], rows: pa.RecordBatch, coding: LabelCoding
) -> bool:
    """As in a recording: more than a label, or sorting by a column or two, makes them."""
    targets, usable = coding(rows)
    fractions = [column for column in columns.values() if column.meaning == "float"]
    if len(fractions) < _FEWEST_NUMBERS or usable.sum() < _FEWEST_NEIGHBOURS:
        return False
    labels = _Groups.of(hash_cells(rows.column(coding.label.name))[usable])
    if len(labels.sizes) > _MANY_KEYS:
        labels = _Groups.of(_ranks(targets[usable, 0]) * _MANY_KEYS // usable.sum())
    ranks = (_ranks(column.numbers(column.values(rows)[0])[usable]) for column in fractions)
    alike = [_lasts(_deviations(each, labels), slice(None), _NEARLY_ALIKE) for each in ranks]
    label_lasts = any(_lasts(_ranks(target), slice(None), _LASTS) for target in targets[usable].T)
    return label_lasts and sum(alike) > max(len(alike) / 2, _FEWEST_NUMBERS - 1)


def label_ranks(rows: pa.RecordBatch, coding: LabelCoding) -> tuple[list[np.ndarray], np.ndarray]:
    """The ranks of each of the label's targets, and the rows that have a label."""
    targets, usable = coding(rows)
    return [_ranks(target) for target in targets[usable].T], usable


def _ranks(numbers: np.ndarray) -> np.ndarray:
    return np.sort(numbers).searchsorted(numbers).astype(float)


def _means(values: np.ndarray, groups: _Groups) -> np.ndarray:
    return np.bincount(groups.numbers, values) / groups.sizes


def _deviations(values: np.ndarray, groups: _Groups) -> np.ndarray:
    return values - _means(values, groups)[groups.numbers]


def _lasts(values: np.ndarray, steps: np.ndarray | slice, correlation: float) -> bool:
    """Whether values have that correlation with the next, over these of the steps between them."""
    return bool(np.square(np.diff(values)[steps]).mean() < 2 * (1 - correlation) * values.var())
