"""Under a split by time, removes the encodings that `auto` chose and that fail on later rows."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from fullcount.data.readers.dataset import Chain
from fullcount.data.sampling import sample_rows
from fullcount.engine import Parallelism
from fullcount.engine import parallelism as machine
from fullcount.engine.kernels.columns import as_floats, take
from fullcount.features.encoder import Encoder
from fullcount.features.encodings import MICROSECONDS_A_DAY, Time
from fullcount.features.target_encodings import LabelCoding
from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.options import MOST_BINS
from fullcount.model.training.feature_selection import FEWEST_ROWS, Timeline, failing_features
from fullcount.model.training.memory import room_beside_libraries

_MOST_CELLS, _ENOUGH_ROWS = 2_000_000, 5000
# A calendar part that has not come round again says only what `elapsed` does, until it wraps.
_CYCLE_DAYS = {"year": 366, "month": 366, "day_of_year": 366, "day": 31, "weekday": 7, "hour": 1}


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
    acyclic = {
        f"{encoding.name}_{part}"
        for encoding in plan.encodings
        if isinstance(encoding, Time) and "elapsed" in encoding.parts
        for part in encoding.parts
        if _days_spanned(encoding, rows) < _CYCLE_DAYS.get(part, 0)
    } & set(candidates)
    feature_set = FeatureSet(
        [
            Feature(output.name, output.width, _categories(output.indices))
            for output in plan.outputs
            if output.width and output.name not in (*coding.names, *acyclic)
        ]
    )
    usable = np.flatnonzero(coding(rows)[1])[: max(_ENOUGH_ROWS, _MOST_CELLS // feature_set.width)]
    if len(usable) < FEWEST_ROWS:
        return acyclic
    rows = take(rows, usable[np.argsort(folding.times(rows)[usable], kind="stable")])
    times, (start, end) = folding.times(rows), (folding.starts[-1], folding.ends[-1])
    features = feature_set.matrix(encoder(rows, feature_set.columns, np.arange(len(rows))))
    labels = coding(rows)[0], coding.weights(rows)
    latest = int(times.searchsorted(start))
    timeline = Timeline(feature_set, features, *labels, times, latest, start - end)
    tested = {*candidates} - acyclic
    dates = [encoding.name for encoding in plan.encodings if isinstance(encoding, Time)]
    elapsed, years = ({f"{name}_{part}" for name in dates} & tested for part in ("elapsed", "year"))
    del rows
    room = room_beside_libraries(parallelism.memory_bytes)
    threads = max(1, min(parallelism.worker_count, room // timeline.model_bytes))
    machine.resident_memory(room)  # Arrow returns what sampling freed only from this thread.
    return acyclic | failing_features(timeline, tested, threads, history, elapsed, years)


def _categories(indices: tuple[int, int] | None) -> int | None:
    return indices[1] + 1 if indices and indices[1] + 1 < MOST_BINS else None


def _days_spanned(encoding: Time, rows: pa.RecordBatch) -> float:
    times = as_floats(encoding.column.times(encoding.column.values(rows)[0]))
    return float(np.ptp(known)) / MICROSECONDS_A_DAY if len(known := times[times == times]) else 0
