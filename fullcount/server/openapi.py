"""The OpenAPI document of a served model."""

from typing import Any

import numpy as np

from fullcount.data.column_formats import ColumnFormat, typed
from fullcount.server.examples import Examples, Route
from fullcount.server.limits import Limits
from fullcount.server.reloading import Served
from fullcount.server.requests import MAX_NESTING
from fullcount.server.tensors import described_tensors

_INPUT_TYPES = {"int": "integer", "float": "number", "bool": "boolean"}
_OUTPUT_TYPES = {"BOOL": "boolean", "INT64": "integer", "BYTES": "string"}
_BEARER = {"type": "http", "scheme": "bearer"}


def document(
    served: Served, limits: Limits, needs_token: bool, examples: Examples
) -> dict[str, Any]:
    predictor, model = served.predictor, f"/v2/models/{served.name}"
    inputs = {
        name: _input_schema(column, name in predictor.list_inputs, examples.row.get(name))
        for name, column in predictor.input_formats.items()
    }
    outputs: dict[str, Any] = {
        tensor["name"]: {"type": _OUTPUT_TYPES.get(tensor["datatype"], "number")}
        for tensor in described_tensors(predictor)["outputs"]
    }
    if (target := predictor.model.target).classes:
        outputs["prediction"]["enum"] = target.decode(np.arange(len(target.classes))).tolist()
    most, most_explained = map(limits.most_rows, (served.costs.plain, served.costs.explained))
    rows = _array(_named("Row")) | {"maxItems": most}
    request = _object({"rows": rows}, explain={"type": "boolean"})
    request["examples"] = [{"rows": [examples.row]}]
    text = {"type": "string"}
    reply = _object({"predictions": _array(_named("Prediction")), "model_version": text})
    shape = _array({"type": "integer"})
    tensors = _array(_object({"name": text, "shape": shape, "datatype": text}, data=_array({})))
    inference = _object({"inputs": tensors}, id=text, outputs=_array(_object({"name": text})))
    inferred = _object({"model_name": text, "model_version": text, "outputs": tensors}, id=text)
    description = (
        f"Predicts {predictor.model.target.label}. A request may have {most:,} rows, or "
        f"{most_explained:,} with `explain`, in {limits.body_bytes:,} bytes, nested {MAX_NESTING} "
        f"deep. It may take {limits.seconds:g} s of work, and a reply {limits.reply_bytes:,} bytes."
    )
    bodies = {"/predict": (request, reply), f"{model}/infer": (inference, inferred)}
    paths = {
        route.example.path: _operation(route, *bodies.get(route.example.path, (None, None)))
        for route in examples.routes
    }
    error = _object({"error": text}, field={"type": ["string", "null"]})
    schemas = {"Row": _object(inputs), "Prediction": _object(outputs), "Error": error}
    return {
        "openapi": "3.1.0",
        "info": {"title": served.name, "version": served.version, "description": description},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": _BEARER}},
        "security": [{"token": []}] if needs_token else [],
    }


def _input_schema(column_format: ColumnFormat, is_list: bool, example: Any) -> dict[str, Any]:
    meaning = typed(column_format).type
    accepted = "number" if column_format.allows_fractions else _INPUT_TYPES.get(meaning, "string")
    schema = {"type": [accepted, "null"], "description": meaning}
    if is_list:
        items = {"type": schema["type"]}
        return {
            "type": ["array", "null"],
            "items": items,
            "description": f"list of {meaning}",
            "examples": [example],
        }
    return {**schema, "examples": [example]}


def _object(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _array(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _named(schema: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{schema}"}


def _operation(route: Route, request: Any, reply: Any) -> dict[str, Any]:
    """`request` and `reply` are schemas, which only the routes that score have."""

    def content(schema: Any, example: Any) -> dict[str, Any]:
        kind = "text/plain" if isinstance(example, str) else "application/json"
        return {"content": {kind: {"schema": schema or {}, "example": example}}}

    responses = {
        "200": {"description": route.summary, **content(reply, route.example.reply)},
        "4XX": {
            "description": "The request is refused",
            **content(_named("Error"), route.error.reply),
        },
    }
    operation = {"summary": route.summary, "responses": responses}
    if request:
        operation["requestBody"] = {"required": True, **content(request, route.example.body)}
    return {route.example.method.lower(): operation}
