"""A request for each route, with the reply and an error as the server itself gives them."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import accumulate
from typing import Any, NamedTuple

from fullcount.data.column_formats import typed
from fullcount.errors import InputError
from fullcount.model.predictor import Predictor
from fullcount.model.tree_model import training_report
from fullcount.server.limits import Limits, Refusal
from fullcount.server.reloading import Served
from fullcount.server.requests import check_model
from fullcount.server.scoring import Inference, Prediction
from fullcount.server.tensors import described_tensors

NO_ROUTE = "{}. /docs lists the routes."
_PAGES = {
    "/v2": "The server's name, version and extensions",
    "/v2/health/live": "Whether the server is up",
    "/v2/health/ready": "Whether it has a model",
    "/v2/models/{name}": "The model's tensors",
    "/v2/models/{name}/ready": "Whether the model is loaded",
    "/metrics": "Prometheus metrics, of which the example shows one",
}
_STAND_INS = {"int": 1, "float": 1.5, "bool": True, "string": "text", "clock": "12:00:00"}
_ANY_TIME = datetime(2024, 3, 1, 12)


class Exchange(NamedTuple):
    """A request and its reply, which is JSON's values or text."""

    method: str
    path: str
    body: Any
    status: int
    reply: Any


class Route(NamedTuple):
    summary: str
    example: Exchange
    error: Exchange


class Examples(NamedTuple):
    """`made_up` are the columns of `row` for which the model keeps no typical value."""

    row: dict[str, Any]
    made_up: list[str]
    routes: list[Route]


def examples_of(served: Served, limits: Limits, get: Callable[[str], bytes]) -> Examples:
    """`get` gives the reply of a route that takes no body."""

    def post(kind: type[Prediction | Inference], path: str, body: Any) -> Exchange:
        try:
            reply = kind(json.dumps(body).encode(), {}, served, limits).reply(lambda: None)
        except (Refusal, InputError) as error:
            return Exchange("POST", path, body, *refused(error))
        return Exchange("POST", path, body, 200, json.loads(b"".join(reply.parts)))

    def predict(row: Mapping[str, Any]) -> Exchange:
        return post(Prediction, "/predict", {"rows": [row]})

    def infer(row: Mapping[str, Any]) -> Exchange:
        body = {"inputs": _tensors(served.predictor, row)}
        return post(Inference, f"/v2/models/{served.name}/infer", body)

    row, made_up = _typical_row(served.predictor)
    scored = predict(row)
    # The user's SQL may refuse a value that was made up, and takes a missing one.
    for emptied in ([name for name in made_up if row[name] == "text"], made_up):
        if scored.status != 200:
            scored = predict(row | dict.fromkeys(emptied))
    row = scored.body["rows"][0]
    lacking = dict(list(row.items())[1:])
    routes = [
        Route("Scores rows", scored, predict(lacking) if row else post(Prediction, "/predict", {})),
        Route("Scores a tensor for each column", infer(row), infer(lacking)),
    ]
    routes += [_page(route, get(route).decode(), served) for route in _PAGES]
    return Examples(row, made_up, routes)


def refused(error: Refusal | InputError) -> tuple[int, dict[str, Any]]:
    if isinstance(error, Refusal):
        return error.status, {"error": str(error), "field": error.field}
    return 400, {"error": str(error), "field": getattr(error, "column", None)}


def _page(route: str, text: str, served: Served) -> Route:
    path = route.format(name=served.name)
    if route == "/metrics":
        reply = "".join(line for line in text.splitlines(True) if "fullcount_model" in line)
    else:
        reply = json.loads(text)
    wrong_method = {"error": NO_ROUTE.format("Method Not Allowed"), "field": None}
    error = Exchange("POST", path, None, 405, wrong_method)
    if "{name}" in route:
        other = "other" if served.name != "other" else "another"
        try:
            check_model({"name": other}, served.name, served.version)
        except Refusal as refusal:
            error = Exchange("GET", route.format(name=other), None, *refused(refusal))
    return Route(_PAGES[route], Exchange("GET", path, None, 200, reply), error)


def _tensors(predictor: Predictor, row: Mapping[str, Any]) -> list[dict[str, Any]]:
    tensors = []
    for tensor in described_tensors(predictor)["inputs"]:
        if (name := tensor["name"]) in row:
            is_list = isinstance(row[name], list)
            data = row[name] if is_list else [row[name]]
            if tensor["datatype"] == "BYTES":
                data = [v if isinstance(v, str | None) else json.dumps(v) for v in data]
            tensors.append(tensor | {"shape": [1, len(data)] if is_list else [1], "data": data})
    return tensors


def _typical_row(predictor: Predictor) -> tuple[dict[str, Any], list[str]]:
    """From the profiles that a model keeps to measure drift, which hold no single row's value."""
    data: Mapping[str, Any] = {}
    with suppress(InputError):  # The version's folder may be gone while it is still served.
        data = training_report(predictor.folder).get("data", {})
    time, row, made_up = _recent_time(predictor, data), {}, []
    for name in predictor.required:
        column, is_list = predictor.input_formats[name], name in predictor.list_inputs
        kind, stored = typed(column).type, data.get("profiles", {}).get(name)
        value = _typical(stored["profile"], kind) if stored and not is_list else None
        if value is None:
            made_up.append(name)
            zone = "Z" * typed(column).is_utc
            times = {"date": f"{time:%Y-%m-%d}", "time": f"{time:%Y-%m-%dT%H}:00:00{zone}"}
            value = (_STAND_INS | times).get(kind)
        row[name] = [value] * (column.width or 1) if is_list else value
    return row, made_up


def _recent_time(predictor: Predictor, data: Mapping[str, Any]) -> datetime:
    """That of the newest event, since the server may refuse older ones, or the end of training."""
    tables = predictor.joiner.loaded.tables if predictor.joiner else ()
    ends = [table.newest for table in tables if table.plan.table.time]
    with suppress(KeyError, TypeError, OverflowError):
        last = max(ends) if ends else data["selection"]["trained_until"]
        return datetime(1970, 1, 1) + timedelta(microseconds=last)
    return _ANY_TIME


def _typical(profile: Mapping[str, Any], kind: str) -> Any:
    """The commonest text, or a number in the bin of the median."""
    if kind == "string":
        return next(iter(profile["tokens"] or ()), None)
    if kind not in ("int", "float", "bool") or not (edges := profile["edges"]):
        return None
    below = [*accumulate(profile["shares"][:-1])]
    at = sum(share < below[-1] / 2 for share in below)
    ends = edges[max(0, at - 1) : at + 1]
    middle = sum(ends) / len(ends)
    if kind == "float":
        spread = edges[-1] - edges[0] or abs(middle) or 1
        return round(middle, 2 - math.floor(math.log10(spread))) if spread < math.inf else middle
    whole = round(middle) if len(ends) == 2 else math.ceil(middle) if at else math.floor(middle)
    return bool(whole) if kind == "bool" else whole
