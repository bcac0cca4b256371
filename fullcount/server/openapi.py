"""The OpenAPI document of a served model, and a page that shows it."""

import json
from html import escape
from typing import Any

import numpy as np

from fullcount.data.column_formats import ColumnFormat, typed
from fullcount.server.limits import Limits
from fullcount.server.reloading import Served
from fullcount.server.requests import MAX_NESTING
from fullcount.server.tensors import described_tensors

_INPUT_TYPES = {"int": "integer", "float": "number", "bool": "boolean"}
_OUTPUT_TYPES = {"BOOL": "boolean", "INT64": "integer", "BYTES": "string"}
_EXAMPLES = {"int": 1, "float": 1.5, "bool": True, "string": "text"}
_BEARER = {"type": "http", "scheme": "bearer"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }}
body {{ max-width: 760px; margin: 32px auto; padding: 0 16px; }}
td {{ padding: 2px 24px 2px 0; }} pre {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
</style>
<h1>{title}</h1><p>{description} See also <a href="openapi.json">openapi.json</a>.</p>
<h2>Routes</h2>{routes}<h2>A row</h2>{row}<pre>{example}</pre><h2>A prediction</h2>{prediction}
</html>
"""


def document(served: Served, limits: Limits, needs_token: bool) -> dict[str, Any]:
    predictor, model = served.predictor, f"/v2/models/{served.name}"
    inputs = {
        name: _input_schema(column, name in predictor.list_inputs)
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
    request["examples"] = [
        {"rows": [{name: schema["examples"][0] for name, schema in inputs.items()}]}
    ]
    text = {"type": "string"}
    reply = _object({"predictions": _array(_named("Prediction")), "model_version": text})
    shape = _array({"type": "integer"})
    tensors = _array(_object({"name": text, "shape": shape, "datatype": text}, data=_array({})))
    inference = _object({"inputs": tensors}, id=text, outputs=_array(_object({"name": text})))
    inferred = _object({"model_name": text, "model_version": text, "outputs": tensors}, id=text)
    pages = {
        "/v2": "The server's name, version and extensions",
        "/v2/health/live": "Whether the server is up",
        "/v2/health/ready": "Whether it has a model",
        model: "The model's tensors",
        f"{model}/ready": "Whether the model is loaded",
        "/metrics": "Prometheus metrics",
    }
    description = (
        f"Predicts {predictor.model.target.label}. A request may have {most:,} rows, or "
        f"{most_explained:,} with `explain`, in {limits.body_bytes:,} bytes, nested {MAX_NESTING} "
        f"deep. It may take {limits.seconds:g} s of work, and a reply {limits.reply_bytes:,} bytes."
    )
    paths = {
        "/predict": _post("Scores rows", request, reply),
        f"{model}/infer": _post("Scores a tensor for each column", inference, inferred),
    }
    for path, summary in pages.items():
        paths[path] = {"get": {"summary": summary, "responses": {"200": {"description": summary}}}}
    error = _object({"error": text}, field={"type": ["string", "null"]})
    schemas = {"Row": _object(inputs), "Prediction": _object(outputs), "Error": error}
    return {
        "openapi": "3.1.0",
        "info": {"title": served.name, "version": served.version, "description": description},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": _BEARER}},
        "security": [{"token": []}] if needs_token else [],
    }


def _input_schema(column_format: ColumnFormat, is_list: bool) -> dict[str, Any]:
    meaning = typed(column_format).type
    kind = _INPUT_TYPES.get(meaning, "string")
    example = {"date": "2024-03-01", "time": "2024-03-01T12:00:00Z"}.get(meaning)
    example = _EXAMPLES.get(meaning, example)  # type: ignore[assignment]
    if is_list:
        schema = {"type": ["array", "null"], "items": {"type": [kind, "null"]}}
        return schema | {
            "description": f"list of {meaning}",
            "examples": [[example] * (column_format.width or 1)],
        }
    return {"type": [kind, "null"], "description": meaning, "examples": [example]}


def _object(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _array(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _named(schema: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{schema}"}


def _post(summary: str, request: Any, reply: Any) -> dict[str, Any]:
    def content(schema: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schema}}}

    responses = {
        "200": {"description": "The predictions", **content(reply)},
        "4XX": {"description": "The request is refused", **content(_named("Error"))},
    }
    body = {"required": True, **content(request)}
    return {"post": {"summary": summary, "requestBody": body, "responses": responses}}


def page(described: dict[str, Any]) -> str:
    """It loads nothing, so it works where the internet is out of reach."""

    def table(rows: Any) -> str:
        cells = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

    def fields(name: str) -> str:
        properties = described["components"]["schemas"][name]["properties"].items()
        return table(
            (key, schema.get("description") or schema["type"]) for key, schema in properties
        )

    info, paths = described["info"], described["paths"]
    request = paths["/predict"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return _PAGE.format(
        title=escape(f"{info['title']}, version {info['version']}"),
        description=escape(info["description"]),
        routes=table(
            (verb.upper(), path, operation["summary"])
            for path in paths
            for verb, operation in paths[path].items()
        ),
        row=fields("Row"),
        example=escape(json.dumps(request["examples"][0], ensure_ascii=False)),
        prediction=fields("Prediction"),
    )
