"""The Open Inference Protocol's tensors, in JSON and in Triton's binary extension."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fullcount.data.names import renames
from fullcount.errors import quote, suggestion
from fullcount.model.frames import Columns, Outputs, lacking
from fullcount.model.predictor import Predictor
from fullcount.server.requests import Limits, Refusal, checked_object, parse_object

HEADER_LENGTH = "Inference-Header-Content-Length"
_BYTES = "BYTES"
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    _BYTES: np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}
_INPUT_DATATYPES = {"int": "INT64", "float": "FP64", "bool": "BOOL"}
# Ignoring these would give the client something else than it asked for.
_UNSUPPORTED = ("classification", "shared_memory_region")


class Inference(NamedTuple):
    """A parsed request. `outputs` maps each requested output to whether to send it in binary."""

    columns: Columns
    rows: int
    outputs: Mapping[str, bool]
    id: str | None


def described_tensors(predictor: Predictor) -> dict[str, list[dict[str, Any]]]:
    inputs = [
        {
            "name": name,
            "datatype": _INPUT_DATATYPES.get(column.type, _BYTES),
            "shape": [-1, column.width or -1] if name in predictor.list_inputs else [-1],
        }
        for name, column in predictor.input_formats.items()
    ]
    empty = predictor.score_values({}, 0, explain=False)[0].items()
    outputs = [
        {"name": n, "datatype": _DATATYPES[values.dtype], "shape": [-1]} for n, values in empty
    ]
    return {"inputs": inputs, "outputs": outputs}


def read_inference(
    body: bytes, header_length: str | None, predictor: Predictor, limits: Limits
) -> Inference:
    stated = header_length or str(len(body))
    if not (stated.isdecimal() and len(stated) < 12 and int(stated) <= len(body)):
        raise Refusal(400, HEADER_LENGTH, "it must be a length within the body.")
    request = parse_object(body[: int(stated)], ["inputs", "outputs", "id", "parameters"], limits)
    if not isinstance(request.get("id", ""), str):
        raise Refusal(400, "id", "it must be text.")
    rest, columns = memoryview(body)[int(stated) :], dict[str, Sequence[Any]]()
    for at, entry in enumerate(_list_in(request, "inputs")):
        keys = ["name", "shape", "datatype", "data", "parameters"]
        tensor = checked_object(entry, f"inputs[{at}]", keys)
        if not isinstance(name := tensor.get("name"), str) or name in columns:
            raise Refusal(400, f"inputs[{at}].name", "each tensor needs a name of its own.")
        columns[name], rest = _read_tensor(tensor, f"input {quote(name)}", rest, limits)
    if len(rest):
        raise Refusal(400, "binary_data_size", f"{len(rest):,} bytes are in no tensor.")
    if not columns.keys() >= predictor.inputs.keys():
        spelled = renames(columns, predictor.inputs)
        columns = {spelled.get(name, name): values for name, values in columns.items()}
    if absent := [name for name in predictor.inputs if name not in columns]:
        raise lacking(absent, "The request")
    (first, rows), *others = ((name, len(values)) for name, values in columns.items())
    for name, count in ((name, count) for name, count in others if count != rows):
        cause = f"it has {count:,} rows, and {quote(first)} has {rows:,}."
        raise Refusal(400, f"input {quote(name)}", cause)
    return Inference(columns, rows, _requested_outputs(request, predictor), request.get("id"))


def _list_in(request: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(request.get(key), list):
        raise Refusal(400, key, "it must be a list of tensors.")
    return request[key]


def _parameters(owner: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    if not isinstance(parameters := owner.get("parameters") or {}, dict):
        raise Refusal(400, field, "its parameters must be an object.")
    for name in (name for name in _UNSUPPORTED if parameters.get(name)):
        raise Refusal(400, field, f"the parameter {name} is not supported. Remove it.")
    return parameters


def _requested_outputs(request: Mapping[str, Any], predictor: Predictor) -> dict[str, bool]:
    is_binary = bool(_parameters(request, "the request").get("binary_data_output"))
    known = predictor.output_names
    if request.get("outputs") in (None, []):
        return dict.fromkeys(known, is_binary)
    requested = {}
    for at, entry in enumerate(_list_in(request, "outputs")):
        output = checked_object(entry, field := f"outputs[{at}]", ["name", "parameters"])
        if (name := output.get("name")) not in known:
            raise Refusal(
                400, field, f"there is no such output. {suggestion(str(name)[:60], known)}"
            )
        requested[name] = bool(_parameters(output, field).get("binary_data", is_binary))
    return requested


def _read_tensor(
    tensor: Mapping[str, Any], field: str, rest: memoryview, limits: Limits
) -> tuple[Sequence[Any], memoryview]:
    """A value or a list for each row, and the binary data that is left."""
    shape, datatype = tensor.get("shape"), tensor.get("datatype")
    is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    if not (isinstance(shape, list) and is_shape and 1 <= len(shape) <= 2):
        raise Refusal(400, field, "its shape must be [rows], or [rows, width].")
    limits.check_rows(shape[0], field)
    if not isinstance(datatype, str) or datatype not in _DTYPES:
        raise Refusal(400, field, f"its datatype must be one of {', '.join(_DTYPES)}.")
    size = _parameters(tensor, field).get("binary_data_size")
    if size is None:
        values = _json_values(tensor.get("data"), shape, datatype, field)
    elif type(size) is int and 0 <= size <= len(rest) and "data" not in tensor:
        values, rest = _binary_values(rest[:size], _DTYPES[datatype], field), rest[size:]
    else:
        raise Refusal(400, field, "its binary_data_size must be within the body, in place of data.")
    if len(values) != math.prod(shape):
        raise Refusal(400, field, f"it has {len(values):,} values, which its shape does not hold.")
    if (width := math.prod(shape[1:])) != 1:
        values = [values[row * width : (row + 1) * width] for row in range(shape[0])]
    return values, rest


def _json_values(data: Any, shape: Sequence[int], datatype: str, field: str) -> list[Any]:
    if not isinstance(data, list):
        raise Refusal(400, field, "its data must be a list.")
    if len(shape) == 2 and all(type(row) is list and len(row) == shape[1] for row in data):
        data = list(chain.from_iterable(data))
    if odd := set(map(type, data)) - _JSON_TYPES[_DTYPES[datatype].kind] - {type(None)}:
        example = next(value for value in data if type(value) in odd)
        raise Refusal(400, field, f"{quote(json.dumps(example))} is not one value of {datatype}.")
    return data


def _binary_values(data: memoryview, dtype: np.dtype, field: str) -> list[Any]:
    if dtype.kind != "O" and not len(data) % dtype.itemsize:
        return np.frombuffer(data, dtype).tolist()
    values, at = list[Any](), 0
    while dtype.kind == "O" and at + 4 <= len(data):  # Each has its length before it.
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
        try:
            values.append(str(data[start:at], "utf-8"))
        except UnicodeDecodeError:
            values.append(bytes(data[start:at]))
    if at != len(data):
        raise Refusal(400, field, "its binary data ends inside a value.")
    return values


def write_outputs(outputs: Outputs, requested: Mapping[str, bool]) -> tuple[list[Any], bytes]:
    """The tensors, and the binary data that follows them."""
    tensors, parts = [], []
    for name, is_binary in requested.items():
        values = outputs[name]
        tensor: dict[str, Any] = {
            "name": name,
            "datatype": _DATATYPES[values.dtype],
            "shape": [len(values)],
        }
        if is_binary:
            parts.append(_binary_texts(values) if values.dtype == object else values.tobytes())
            tensor["parameters"] = {"binary_data_size": len(parts[-1])}
        tensors.append(tensor if is_binary else tensor | {"data": values.tolist()})
    return tensors, b"".join(parts)


def class_text(label: Any) -> str:
    """A date or a time is sent in ISO 8601."""
    return label if isinstance(label, str) else label.isoformat()


def _binary_texts(classes: np.ndarray) -> bytes:
    encoded = {label: class_text(label).encode() for label in set(classes)}
    framed = {label: len(text).to_bytes(4, "little") + text for label, text in encoded.items()}
    return b"".join(map(framed.__getitem__, classes))
