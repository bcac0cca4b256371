"""Changes to a column that a distance between its values would miss."""

import math
from collections.abc import Collection, Iterator, Mapping

from fullcount.errors import quote
from fullcount.statistics.feature_view import FeatureView
from fullcount.statistics.findings import Topic

# The smallest jump that counts, in the arcsine square root of the missing share. That transform
# gives every share the same variance: 0.3 is from 0% to 9%, or from 50% to 78%.
LEAST_MISSING_JUMP = 0.3
# In a column that is mostly zero, a new unit moves too few values for a distance to show it.
MOSTLY, LEAST_RESCALING = 0.7, 5
_FEWEST_AMOUNTS, _Z_SCORE = 30, 4


def changed_columns(
    now: Mapping[str, FeatureView],
    before: Mapping[str, FeatureView],
    contents: tuple[Mapping[str, str], Mapping[str, str]],
    other: str,
    ignored: Collection[str],
    threshold: float,
) -> Iterator[tuple[str, Topic, str]]:
    """At most one change to each column, with its description. `other` says what `before` is.

    `contents` are each side's, where known. The values of `ignored` columns may be new.
    """
    for name, old in before.items():
        if not old.common.num_non_missing:
            continue
        if (new := now.get(name)) is None:
            yield name, Topic.LOST, f"is gone, and {other} had it."
            continue
        is_described = all(name in side for side in contents)
        is_now, was = (
            side[name] if is_described else _stored_contents(view)
            for side, view in zip(contents, (new, old), strict=True)
        )
        if new.common.num_non_missing and is_now != was:
            yield name, Topic.TYPE, f"holds {is_now}, where {other} had {was}."
        elif _missing_jumps(new, old):
            shares = (f"{1 - view.fraction_present:.1%}" for view in (new, old))
            text = "is missing in {} of the rows, and in {} in {}.".format(*shares, other)
            yield name, Topic.MISSING if new.common.num_non_missing else Topic.LOST, text
        elif name in ignored:
            continue
        elif means := _rescaled_means(new, old):
            text = "has values other than 0 that average {:.3g}, against {:.3g} in {}."
            yield name, Topic.VALUES, text.format(*means, other)
        elif is_now == "text":
            (came, example), (went, _) = _unmatched(new, old), _unmatched(old, new)
            if min(came, went) > threshold:
                yield (
                    name,
                    Topic.RENAMED,
                    f"has values that {other} lacked, such as {quote(example)}, in {came:.0%} of "
                    "the rows, and has lost others. They may have been renamed.",
                )


def _stored_contents(view: FeatureView) -> str:
    return "numbers" if view.proto.HasField("num_stats") else "text"


def _missing_jumps(new: FeatureView, old: FeatureView) -> bool:
    angles = [math.asin(math.sqrt(view.fraction_present)) for view in (new, old)]
    chance = 1.5 * math.sqrt(1 / new.rows + 1 / old.rows)
    return abs(angles[0] - angles[1]) > LEAST_MISSING_JUMP + chance


def _rescaled_means(*views: FeatureView) -> list[float]:
    """Each one's mean without its zeros, if those are far apart. An outlier widens the margins."""
    means, lows, highs = [], [], []
    for view in views:
        numbers, values = view.proto.num_stats, view.common.tot_num_values
        if numbers.num_zeros < MOSTLY * values or values - numbers.num_zeros < _FEWEST_AMOUNTS:
            return []
        share = 1 - numbers.num_zeros / values
        mean, root_mean_square = numbers.mean / share, math.hypot(numbers.mean, numbers.std_dev)
        variance = max(0, root_mean_square * root_mean_square / share - mean * mean)
        margin = _Z_SCORE * math.sqrt(variance / (share * values))
        means.append(mean)
        lows.append(abs(mean) - margin)
        highs.append(abs(mean) + margin)
    return means if max(lows) > LEAST_RESCALING * min(highs) else []


def _unmatched(view: FeatureView, other: FeatureView) -> tuple[float, str]:
    """The share of values that are common here and absent from `other`, and the commonest one."""
    known, values, others = other.counts, view.common.tot_num_values, other.common.tot_num_values
    # Chance, or the end of the other's list, can hide a value with fewer rows than this.
    hidden = max(5, 3 * min(known.values()) if other.has_unlisted_values and known else 0)
    absent = {
        value: count
        for value, count in view.counts.items()
        if value not in known and count >= 5 and count * others / values > hidden
    }
    return sum(absent.values()) / max(1, values), next(iter(absent), "")
