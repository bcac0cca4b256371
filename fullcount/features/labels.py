"""Which spellings of a label are one class, for the Trainer, the encodings and the Evaluator."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.engine.kernels.columns import is_bytes, is_present, is_text
from fullcount.features.token_keys import text_key, token_keys

_TRUTHS = dict.fromkeys(["true", "yes", "1", "1.0"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "0", "0.0"], False)


def _class_key(label: Any) -> str:
    """Padding never makes a class. Letter case does only in a code such as `a`, `A1` or `Aa`."""
    label = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    folded = text_key(label, is_loose=True)
    is_word = len(set(filter(str.isalpha, folded))) > 1
    return folded if is_word else text_key(label, is_loose=False)


def are_truths(labels: Iterable[Any]) -> bool:
    """Whether they all say true or false."""
    return all(_class_key(label) in _TRUTHS for label in labels)


def _key_among(labels: Iterable[Any]) -> Callable[[Any], Any]:
    """Among truths, 1 and yes are one class, as after a change of export."""
    if are_truths(labels):
        return lambda label: _TRUTHS.get(_class_key(label))
    return _class_key


def class_positions(labels: Iterable[Any], classes: Sequence[Any]) -> np.ndarray:
    """Each label's position among `classes`, or -1. A class that is spelled like it comes first."""
    exact = {name: position for position, name in enumerate(classes)}
    key = _key_among(classes)
    by_key = {key(name): position for name, position in exact.items()}
    positions = (exact.get(label, by_key.get(key(label), -1)) for label in labels)
    return np.fromiter(positions, np.int64)


def classes_of(labels: pa.Array, classes: Sequence[Any]) -> np.ndarray:
    """`class_positions` for a column of text. A null is in no class."""
    encoded = labels.dictionary_encode()
    positions = np.append(class_positions(encoded.dictionary.to_pylist(), classes), -1)
    return positions[encoded.indices.fill_null(-1).to_numpy()]


def class_names(counts: Mapping[str, int]) -> dict[str, str]:
    """For each spelling, the commonest spelling of its class, without padding."""
    unpadded, names, key = Counter[str](), dict[Any, str](), _key_among(counts)
    for label, count in counts.items():
        unpadded[label.strip()] += count
    for label in sorted(unpadded, key=lambda label: (-unpadded[label], label)):
        names.setdefault(key(label), label)
    return {label: names[key(label)] for label in counts}


def is_labelled(labels: pa.Array) -> np.ndarray:
    """False for a missing label, and for one that is only padding."""
    if is_text(labels.type) or is_bytes(labels.type):
        labels = token_keys(labels, is_loose=False)
    return is_present(labels)
