"""Names the classes of a label that a preprocessing_fn looks up in a vocabulary.

Their indices follow how common they are, and so may change places from one model to the next.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2

from fullcount.data.manifest import read_manifest
from fullcount.features.columns import values_of
from fullcount.imports import require_extra
from fullcount.model.target import MAX_CLASSES, Target
from fullcount.statistics.files import graph_schema
from fullcount.storage.layout import plan_in

_LONGEST_VOCABULARY_BYTES = MAX_CLASSES * 1000


def with_raw_class_names(target: Target, transform_graph: Path | None) -> Target:
    """`target` with each class named after the one vocabulary entry that becomes it, if any does.

    The graph does not record which vocabulary made an output, so each small one is put through it.
    """
    if transform_graph is None or not target.classes or not isinstance(target.classes[0], int):
        return target
    if plan_in(transform_graph):  # It leaves the label as it is.
        return target
    manifest = read_manifest(transform_graph)
    sources = manifest.details.get("output_sources", {}).get(target.label) if manifest else None
    assets = sorted(transform_graph.glob("transform_fn/assets/*"))
    vocabularies = [path for path in assets if path.stat().st_size <= _LONGEST_VOCABULARY_BYTES]
    if not (vocabularies and sources and len(sources) == 1):
        return target
    features = graph_schema(transform_graph, raw=True).feature
    is_text = any(f.name == sources[0] and f.type == schema_pb2.BYTES for f in features)
    require_extra("tfx", "Training behind a transform graph")
    from fullcount.tensorflow.transform.apply import SavedTransform

    transform = SavedTransform(transform_graph, unfiltered=True)

    def labels_of(values: list[str] | list[int]) -> list[int]:
        labels = transform.apply(pa.record_batch([pa.array(values)], sources), [target.label])
        return values_of(labels, target.label).to_pylist()

    for path in vocabularies:
        words = path.read_bytes().decode(errors="replace").removesuffix("\n").split("\n")
        indices = [*range(len(words))]
        with suppress(Exception):  # The user's function may refuse another column's words.
            values = words if is_text else [*map(int, words)]
            if labels_of(values) != indices or not {*target.classes} <= {*indices}:
                continue
            # `n > 5` may fit some vocabulary too, but gives other numbers a class as well.
            numbers = [] if is_text else sorted(map(int, words))
            if numbers and {*labels_of([numbers[0] - 1, numbers[-1] + 1])} & {*indices}:
                continue
            return replace(target, classes=tuple(words[index] for index in target.classes))
    return target
