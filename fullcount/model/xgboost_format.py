"""XGBoost's model document, with each tree's nodes in arrays.

As Python's lists, or in XGBoost's own parser of JSON, a model takes ten times its file's size. So
each tree is packed as soon as it is parsed, and XGBoost gets binary JSON (UBJSON).
"""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# As XGBoost's own binary files have them.
_NODE_TYPES: dict[str, type] = {
    **dict.fromkeys(["base_weights", "leaf_weights", "split_conditions"], np.float32),
    **dict.fromkeys(["loss_changes", "sum_hessian"], np.float32),
    **dict.fromkeys(["parents", "left_children", "right_children", "split_indices"], np.int32),
    **dict.fromkeys(["categories", "categories_nodes"], np.int32),
    **dict.fromkeys(["categories_segments", "categories_sizes"], np.int64),
    **dict.fromkeys(["default_left", "split_type"], np.uint8),
}
_MARKERS = {np.float32: b"d", np.int32: b"l", np.int64: b"L", np.uint8: b"U"}
_CONSTANTS = {None: b"Z", True: b"T", False: b"F"}
_PLAIN_BASE_SCORE = "base_score_without_offset"


def parse_model(document: bytes | bytearray) -> dict[str, Any]:
    """The model without the offset of `with_offset`, and with any trees' weights in its leaves."""
    parsed = json.loads(document, object_hook=packed_tree)
    learner = parsed["learner"]
    if start := learner.get("attributes", {}).pop(_PLAIN_BASE_SCORE, None):
        learner["learner_model_param"]["base_score"] = start
    _fold_tree_weights(learner["gradient_booster"]["model"])
    return parsed


def packed_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """Any other object of the document stays as it is."""
    if "left_children" in tree:
        for key in tree.keys() & _NODE_TYPES:
            tree[key] = np.array(tree[key], _NODE_TYPES[key])
    return tree


def _fold_tree_weights(model: dict[str, Any]) -> None:
    """Dropout gives the trees weights, which XGBoost before 3.3 would ignore in such a model."""
    if not (weights := model.pop("weight_drop", None)):
        return
    for tree, weight in zip(model["trees"], np.array(weights, np.float32), strict=True):
        scale_leaves(tree, weight)


def scale_leaves(tree: dict[str, Any], factor: float | np.floating) -> None:
    tree["split_conditions"][tree["left_children"] < 0] *= factor
    for key in tree.keys() & {"base_weights", "leaf_weights"}:
        tree[key] *= factor


def booster_of(parsed: Mapping[str, Any], params: Mapping[str, Any]) -> Any:
    import xgboost

    encoded = bytearray()
    for piece in _binary(parsed):
        encoded += piece
    return xgboost.Booster(dict(params), model_file=encoded)


def document_of(parsed: Mapping[str, Any]) -> bytes:
    """As JSON. XGBoost writes it, with the fewest digits that a float32 needs."""
    return bytes(booster_of(parsed, {"nthread": 1}).save_raw("json"))


def with_offset(document: bytes, offset: float) -> bytes:
    """Adds the offset to `base_score`, in float32, for users who load model.json by itself."""
    if not offset:
        return document
    learner = (parsed := parse_model(document))["learner"]
    params = learner["learner_model_param"]
    learner["attributes"][_PLAIN_BASE_SCORE] = start = params["base_score"]
    params["base_score"] = f"[{float(start.strip('[]')) + offset:.9E}]"
    return document_of(parsed)


def _binary(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        yield b"[$" + _MARKERS[value.dtype.type] + b"#" + _integer(len(value))
        yield value.astype(value.dtype.newbyteorder(">")).tobytes()
    elif isinstance(value, dict):
        yield b"{"
        for key, member in value.items():
            yield _text(key)
            yield from _binary(member)
        yield b"}"
    elif isinstance(value, list):
        yield b"[#" + _integer(len(value))
        for member in value:
            yield from _binary(member)
    elif isinstance(value, str):
        yield b"S" + _text(value)
    elif value is None or isinstance(value, bool):
        yield _CONSTANTS[value]
    else:
        yield _integer(value) if isinstance(value, int) else struct.pack(">cf", b"d", value)


def _integer(number: int) -> bytes:
    return struct.pack(">cq", b"L", number)


def _text(text: str) -> bytes:
    return _integer(len(encoded := text.encode())) + encoded
