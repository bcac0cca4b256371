"""Under a split by time, removes the encodings that `auto` chose and that fail on later rows."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import sample_rows
from fullcount.data.times import DAY
from fullcount.engine import Parallelism
from fullcount.engine import parallelism as machine
from fullcount.engine.kernels.columns import as_floats, take
from fullcount.features.encoder import Encoder
from fullcount.features.encodings import Time
from fullcount.features.target_encodings import LabelCoding, clipped_targets
from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.options import MOST_BINS
from fullcount.model.training.feature_selection import FeatureSelector
from fullcount.model.training.memory import room_beside_libraries
from fullcount.model.training.seasons import YEAR_DAYS, has_season
from fullcount.model.training.timeline import FEWEST_ROWS, Timeline

_MOST_CELLS, _ENOUGH_ROWS = 2_000_000, 5000
_SEASON_PARTS = ("month", "day_of_year")
# A calendar part that has not come round again says only what `elapsed` does, until it wraps.
_CYCLE_DAYS = {"day": 31, "weekday": 7, "hour": 1}
_CYCLE_DAYS |= dict.fromkeys(["year", *_SEASON_PARTS], YEAR_DAYS)


def failing_outputs(
    encoder: Encoder,
    candidates: Collection[str],
    coding: LabelCoding,
    train: Chain,
    parallelism: Parallelism,
    work_dir: Path,
    history: Collection[str],
) -> set[str]:
    """Those of `candidates` to leave out. `encoder` is the one for the rows of `train`.

    `history` are the features that come from a related table's events.
    """
    plan, folding = encoder.plan, encoder.folding
    rows, _ = sample_rows(train, [*{*plan.columns, *folding.columns}], parallelism, work_dir)
    dates = [encoding for encoding in plan.encodings if isinstance(encoding, Time)]
    season, unproven = set[str](), set[str]()
    for date in (date for date in dates if "elapsed" in date.parts):
        days = as_floats(date.column.times(date.column.values(rows)[0])) / DAY
        is_own_time = folding.time is not None and date.column.name == folding.time.name
        is_seasonal = is_own_time and _has_season(days, *coding(rows))
        season |= _outputs([date], _SEASON_PARTS if is_seasonal else ()) & {*candidates}
        unproven |= _outputs([date], _unproven_parts(days, is_seasonal)) & {*candidates}
    timeline = _timeline(encoder, rows, coding, unproven)
    del rows
    if timeline is None:
        return unproven
    tested = {*candidates} - unproven - season
    elapsed, years = (_outputs(dates, [part]) & tested for part in ("elapsed", "year"))
    room = room_beside_libraries(parallelism.memory_bytes)
    threads = max(1, min(parallelism.worker_count, room // timeline.model_bytes))
    machine.resident_memory(room)  # Arrow returns what sampling freed only from this thread.
    selector = FeatureSelector(timeline, tested, history, elapsed, years, bool(season), threads)
    return unproven | selector.failing()


def _outputs(dates: Iterable[Time], parts: Collection[str]) -> set[str]:
    return {f"{date.name}_{part}" for date in dates for part in parts}


def _has_season(days: np.ndarray, targets: np.ndarray, is_usable: np.ndarray) -> bool:
    usable = np.flatnonzero(is_usable & np.isfinite(days))
    if len(usable) < FEWEST_ROWS:
        return False
    order = usable[np.argsort(days[usable], kind="stable")]
    days = days[order] - days[order[0]]
    return any(has_season(days, target) for target in clipped_targets(targets[order]))


def _unproven_parts(days: np.ndarray, is_seasonal: bool) -> set[str]:
    """Those that the rows span too few days to test."""
    known = days[~np.isnan(days)]
    span = np.ptp(known) if len(known) else 0
    acyclic = {part for part, cycle in _CYCLE_DAYS.items() if span < cycle}
    if is_seasonal and span < YEAR_DAYS:  # The elapsed time would carry the last month's level on.
        return acyclic - {*_SEASON_PARTS} | {"elapsed"}
    return acyclic


def _timeline(
    encoder: Encoder, rows: pa.RecordBatch, coding: LabelCoding, left_out: Collection[str]
) -> Timeline | None:
    """None if there are too few labels."""
    feature_set = FeatureSet(
        [
            Feature(output.name, output.width, _categories(output.indices))
            for output in encoder.plan.outputs
            if output.width and output.name not in (*coding.names, *left_out)
        ]
    )
    usable = np.flatnonzero(coding(rows)[1])[: max(_ENOUGH_ROWS, _MOST_CELLS // feature_set.width)]
    if len(usable) < FEWEST_ROWS:
        return None
    folding = encoder.folding
    rows = take(rows, usable[np.argsort(folding.times(rows)[usable], kind="stable")])
    times, (start, end) = folding.times(rows), (folding.starts[-1], folding.ends[-1])
    features = feature_set.matrix(encoder(rows, feature_set.columns, np.arange(len(rows))))
    labels = clipped_targets(coding(rows)[0]), coding.weights(rows)
    return Timeline(
        feature_set, features, *labels, times, int(times.searchsorted(start)), start - end
    )


def _categories(indices: tuple[int, int] | None) -> int | None:
    return indices[1] + 1 if indices and indices[1] + 1 < MOST_BINS else None
