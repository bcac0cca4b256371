"""Which spellings of a label are one class, for the Trainer, the encodings and the Evaluator."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.columns import is_bytes, is_present, is_text
from fullcount.features.token_keys import text_key, token_keys


def class_key(label: Any) -> Any:
    """Padding never makes a class. Letter case does only in a code such as `a`, `A1` or `Aa`."""
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if not isinstance(label, str):
        return label
    folded = text_key(label, is_loose=True)
    is_word = len(set(filter(str.isalpha, folded))) > 1
    return folded if is_word else text_key(label, is_loose=False)


def class_positions(labels: Iterable[Any], classes: Sequence[Any]) -> np.ndarray:
    """Each label's position among `classes`, or -1. A class that is spelled like it comes first."""
    exact = {name: position for position, name in enumerate(classes)}
    by_key = {class_key(name): position for name, position in exact.items()}
    positions = (exact.get(label, by_key.get(class_key(label), -1)) for label in labels)
    return np.fromiter(positions, np.int64)


def classes_of(labels: pa.Array, classes: Sequence[Any]) -> np.ndarray:
    """`class_positions` for a column of text. A null is in no class."""
    encoded = labels.dictionary_encode()
    positions = np.append(class_positions(encoded.dictionary.to_pylist(), classes), -1)
    return positions[encoded.indices.fill_null(-1).to_numpy()]


def class_names(counts: Mapping[str, int]) -> dict[str, str]:
    """For each spelling, the commonest spelling of its class, without padding."""
    unpadded, names = Counter[str](), dict[str, str]()
    for label, count in counts.items():
        unpadded[label.strip()] += count
    for label in sorted(unpadded, key=lambda label: (-unpadded[label], label)):
        names.setdefault(class_key(label), label)
    return {label: names[class_key(label)] for label in counts}


def is_labelled(labels: pa.Array) -> np.ndarray:
    """False for a missing label, and for one that is only padding."""
    if is_text(labels.type) or is_bytes(labels.type):
        labels = token_keys(labels, is_loose=False)
    return is_present(labels)
