"""The Open Inference Protocol's tensors, in JSON and in Triton's binary extension."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fullcount.data.names import renames
from fullcount.errors import quote, suggestion
from fullcount.model.frames import lacking
from fullcount.model.predictor import Predictor
from fullcount.server.limits import Limits, Refusal
from fullcount.server.requests import checked_object, parse_object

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


class InferenceRequest(NamedTuple):
    """A parsed request.

    Attributes:
        columns: Only those that the model reads.
        list_items: How many values those hold in lists.
        outputs: For each that is requested, whether to send it in binary.
        model: The name and version that the body asks for.
    """

    columns: Mapping[str, Any]
    rows: int
    list_items: int
    outputs: Mapping[str, bool]
    id: str | None
    model: Mapping[str, Any]


class _Tensor(NamedTuple):
    """`data` is JSON's, or else a part of the binary data."""

    field: str
    shape: Sequence[int]
    datatype: str
    data: Any


@dataclass(frozen=True)
class _Column:
    """Makes Python's values and lists only for the rows that are being scored."""

    values: list[Any] | np.ndarray
    rows: int
    width: int

    def __getitem__(self, rows: slice) -> list[Any]:
        (start, stop, _), width = rows.indices(self.rows), self.width
        part = self.values[start * width : stop * width]
        values = part if isinstance(part, list) else part.tolist()
        if width == 1:
            return values
        return [values[row * width : (row + 1) * width] for row in range(stop - start)]


def output_datatypes(predictor: Predictor) -> dict[str, str]:
    return {name: _DATATYPES[dtype] for name, dtype in predictor.output_types.items()}


def described_tensors(predictor: Predictor) -> dict[str, list[dict[str, Any]]]:
    inputs = [
        {
            "name": name,
            "datatype": _INPUT_DATATYPES.get(column.type, _BYTES),
            "shape": [-1, column.width or -1] if name in predictor.list_inputs else [-1],
        }
        for name, column in predictor.input_formats.items()
    ]
    outputs = [
        {"name": name, "datatype": datatype, "shape": [-1]}
        for name, datatype in output_datatypes(predictor).items()
    ]
    return {"inputs": inputs, "outputs": outputs}


def read_inference(
    body: bytes, header_length: str | None, predictor: Predictor, limits: Limits
) -> InferenceRequest:
    stated = header_length or str(len(body))
    if not (stated.isdecimal() and len(stated) < 12 and int(stated) <= len(body)):
        raise Refusal(400, HEADER_LENGTH, "it must be a length within the body.")
    keys = ["inputs", "outputs", "id", "parameters", "model_name", "model_version"]
    request = parse_object(body[: int(stated)], keys, limits)
    if not isinstance(request.get("id", ""), str):
        raise Refusal(400, "id", "it must be text.")
    rest, tensors = memoryview(body)[int(stated) :], dict[str, _Tensor]()
    for at, entry in enumerate(_list_in(request, "inputs")):
        keys = ["name", "shape", "datatype", "data", "parameters"]
        given = checked_object(entry, f"inputs[{at}]", keys)
        if not isinstance(name := given.get("name"), str) or name in tensors:
            raise Refusal(400, f"inputs[{at}].name", "each tensor needs a name of its own.")
        tensors[name], rest = _read_tensor(given, f"input {quote(name)}", rest, limits)
    if len(rest):
        raise Refusal(400, "binary_data_size", f"{len(rest):,} bytes are in no tensor.")
    if not tensors.keys() >= predictor.inputs.keys():
        spelled = renames(tensors, predictor.inputs, predictor.formats)
        tensors = {spelled.get(name, name): tensor for name, tensor in tensors.items()}
    if absent := [name for name in predictor.required if name not in tensors]:
        raise lacking(absent, "The request")
    columns = {name: _decoded(tensors[name]) for name in predictor.inputs if name in tensors}
    first, rows = next((name, tensor.shape[0]) for name, tensor in tensors.items())
    for tensor in (tensor for tensor in tensors.values() if tensor.shape[0] != rows):
        cause = f"it has {tensor.shape[0]:,} rows, and {quote(first)} has {rows:,}."
        raise Refusal(400, tensor.field, cause)
    items = sum(rows * (1 + column.width) for column in columns.values() if column.width != 1)
    model = {key: request.get(f"model_{key}") for key in ("name", "version")}
    outputs = _requested_outputs(request, predictor)
    return InferenceRequest(columns, rows, items, outputs, request.get("id"), model)


def _list_in(request: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(request.get(key), list):
        raise Refusal(400, key, "it must be a list of tensors.")
    return request[key]


def _parameters(owner: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    if not isinstance(parameters := owner.get("parameters") or {}, dict):
        raise Refusal(400, field, "its parameters must be an object.")
    if name := next(filter(parameters.get, _UNSUPPORTED), None):
        raise Refusal(400, field, f"the parameter {name} is not supported. Remove it.")
    return parameters


def _requested_outputs(request: Mapping[str, Any], predictor: Predictor) -> dict[str, bool]:
    is_binary = bool(_parameters(request, "the request").get("binary_data_output"))
    known = predictor.output_types
    if request.get("outputs") in (None, []):
        return dict.fromkeys(known, is_binary)
    requested = {}
    for at, entry in enumerate(_list_in(request, "outputs")):
        output = checked_object(entry, field := f"outputs[{at}]", ["name", "parameters"])
        if not isinstance(name := output.get("name"), str) or name not in known:
            raise Refusal(
                400, field, f"there is no such output. {suggestion(str(name)[:60], known)}"
            )
        requested[name] = bool(_parameters(output, field).get("binary_data", is_binary))
    return requested


def _read_tensor(
    tensor: Mapping[str, Any], field: str, rest: memoryview, limits: Limits
) -> tuple[_Tensor, memoryview]:
    """Also gives the binary data that is left."""
    shape, datatype = tensor.get("shape"), tensor.get("datatype")
    is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    if not (isinstance(shape, list) and is_shape and 1 <= len(shape) <= 2):
        raise Refusal(400, field, "its shape must be [rows], or [rows, width].")
    limits.check_rows(shape[0], field)
    if not isinstance(datatype, str) or datatype not in _DTYPES:
        raise Refusal(400, field, f"its datatype must be one of {', '.join(_DTYPES)}.")
    size = _parameters(tensor, field).get("binary_data_size")
    if size is None:
        return _Tensor(field, shape, datatype, tensor.get("data")), rest
    if not (type(size) is int and 0 <= size <= len(rest) and "data" not in tensor):
        raise Refusal(400, field, "its binary_data_size must be within the body, in place of data.")
    return _Tensor(field, shape, datatype, rest[:size]), rest[size:]


def _decoded(tensor: _Tensor) -> _Column:
    field, shape, datatype, data = tensor
    if isinstance(data, memoryview):
        values = _binary_values(data, _DTYPES[datatype], field)
    else:
        values = _json_values(data, shape, datatype, field)
    if len(values) != math.prod(shape):
        raise Refusal(400, field, f"it has {len(values):,} values, which its shape does not hold.")
    return _Column(values, shape[0], math.prod(shape[1:]))


def _json_values(data: Any, shape: Sequence[int], datatype: str, field: str) -> list[Any]:
    if not isinstance(data, list):
        raise Refusal(400, field, "its data must be a list.")
    if len(shape) == 2 and all(type(row) is list and len(row) == shape[1] for row in data):
        data = list(chain.from_iterable(data))
    if odd := set(map(type, data)) - _JSON_TYPES[_DTYPES[datatype].kind] - {type(None)}:
        example = next(value for value in data if type(value) in odd)
        raise Refusal(400, field, f"{quote(json.dumps(example))} is not one value of {datatype}.")
    return data


def _binary_values(data: memoryview, dtype: np.dtype, field: str) -> list[Any] | np.ndarray:
    if dtype.kind != "O" and not len(data) % dtype.itemsize:
        return np.frombuffer(data, dtype)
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


def class_text(label: Any) -> str:
    """A date or a time is sent in ISO 8601."""
    return label if isinstance(label, str) else label.isoformat()


def as_binary(values: np.ndarray) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    encoded = {label: class_text(label).encode() for label in set(values)}
    framed = {label: len(text).to_bytes(4, "little") + text for label, text in encoded.items()}
    return b"".join(map(framed.__getitem__, values))
