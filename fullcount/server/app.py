"""The server's routes, and the metrics that it gives Prometheus."""

import asyncio
import json
import time
import traceback
from collections import Counter as Tally
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from fullcount import __version__
from fullcount.engine import parallelism
from fullcount.errors import InputError, notify, quote
from fullcount.model.frames import as_rows, columns_of_rows
from fullcount.model.row_encoder import MISSING, UNSEEN
from fullcount.server import openapi, tensors
from fullcount.server.reloading import Follower, Served
from fullcount.server.requests import Limits, Refusal, parse_object, read_body

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_FLAGS = {"missing": (MISSING, "missing"), "unseen": (UNSEEN, "not in the vocabulary")}

VERSION_HEADER = "Model-Version"
# A smaller request is answered sooner than a thread could be woken for it.
_INLINE_BYTES = 2**16
_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=tensors.class_text)

Handler = Callable[[Request, Served], Awaitable[Response]]


class Metrics:
    """Only the event loop's thread may use it. No label is a client's text."""

    def __init__(self, follower: Follower) -> None:
        self.registry, self._follower = CollectorRegistry(), follower
        common: Any = {"namespace": "fullcount", "registry": self.registry}
        self._requests = Counter("requests", "Requests answered.", ["route", "status"], **common)
        self._seconds = Histogram(
            "request_seconds", "Latency.", ["route"], buckets=_SECONDS, **common
        )
        self._rows, self._flags = Tally[tuple[str, ...]](), dict[tuple[str, ...], np.ndarray]()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def scored(self, columns: Sequence[str], rows: int, flags: np.ndarray) -> None:
        self._rows[key := tuple(columns)] += rows
        self._flags[key] = self._flags.get(key, 0) + flags

    def collect(self) -> Iterator[Any]:
        served, rows = self._follower.served, Tally[str]()
        model = GaugeMetricFamily("fullcount_model", "The one in use.", labels=["name", "version"])
        model.add_metric([served.name, served.version], 1)
        yield model
        refused = self._follower.refused
        yield CounterMetricFamily(
            "fullcount_damaged_models", "Versions that did not load.", refused
        )
        yield CounterMetricFamily("fullcount_rows", "Rows scored.", self._rows.total())
        for columns, count in self._rows.items():
            rows.update(dict.fromkeys(columns, count))
        for word, (place, meaning) in _FLAGS.items():
            flagged = Tally[str]()
            for columns, flags in self._flags.items():
                flagged.update(dict(zip(columns, flags[:, place].tolist(), strict=True)))
            counts = CounterMetricFamily(
                f"fullcount_{word}_values", f"Values that were {meaning}.", labels=["column"]
            )
            shares = GaugeMetricFamily(
                f"fullcount_{word}_share", "Their share of all rows so far.", labels=["column"]
            )
            for name in dict.fromkeys([*served.predictor.inputs, *rows]):
                counts.add_metric([name], flagged[name])
                shares.add_metric([name], flagged[name] / max(1, rows[name]))
            yield from (counts, shares)


class _Scored(NamedTuple):
    response: Response
    rows: int
    flags: np.ndarray


def _json(content: Any, status: int = 200) -> Response:
    return Response(_ENCODER.encode(content), status, None, "application/json")


def _error(status: int, message: str, field: str | None = None) -> Response:
    return _json({"error": message, "field": field}, status)


class Server:
    def __init__(self, follower: Follower, limits: Limits) -> None:
        self._follower, self._limits, self._metrics = follower, limits, Metrics(follower)
        self._threads = ThreadPoolExecutor(parallelism.usable_cores(), "fullcount-score")

    def app(self) -> Starlette:
        about = {"name": "fullcount", "version": __version__, "extensions": ["binary_tensor_data"]}
        pages: dict[str, Callable[[Served], Response]] = {
            "/v2": lambda _: _json(about),
            "/v2/health/live": lambda _: _json({"live": True}),
            "/v2/health/ready": lambda _: _json({"live": True, "ready": True}),
            "/openapi.json": lambda served: _json(openapi.document(served, self._limits)),
            **dict.fromkeys(["/", "/docs"], self._page),
            "/metrics": self._exposition,
        }
        routes = [self._route("POST", "/predict", self._predict)]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.append(self._route("POST", f"{model}/infer", self._infer))
            pages[model] = _metadata
            pages[f"{model}/ready"] = lambda served: _json({"name": served.name, "ready": True})
        routes += [self._route("GET", path, _as_handler(page)) for path, page in pages.items()]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._no_route})

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        async def answer(request: Request) -> Response:
            start, served = time.perf_counter(), self._follower.served
            try:
                _check_model(request.path_params, served)
                response = await handler(request, served)
            except Refusal as refusal:
                response = _error(refusal.status, str(refusal), refusal.field)
            except InputError as error:
                response = _error(400, str(error), getattr(error, "column", None))
            except ClientDisconnect:
                response = _error(400, "The body was cut short.")
            except Exception as error:
                frames = "".join(traceback.format_tb(error.__traceback__))  # Not its data.
                notify(f"{path} failed with a {type(error).__name__}:\n{frames}")
                response = _error(500, "The server failed. Its log says where.")
            response.headers[VERSION_HEADER] = served.version
            self._metrics.answered(path, response.status_code, time.perf_counter() - start)
            return response

        return Route(path, answer, methods=[method])

    async def _no_route(self, request: Request, error: Any) -> Response:
        self._metrics.answered("none", error.status_code, 0)
        response = _error(error.status_code, f"{error.detail}. /docs lists the routes.")
        response.headers.update(
            {**(error.headers or {}), VERSION_HEADER: self._follower.served.version}
        )
        return response

    def _page(self, served: Served) -> Response:
        return HTMLResponse(openapi.page(openapi.document(served, self._limits)), 200, _POLICY)

    def _exposition(self, served: Served) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _predict(self, request: Request, served: Served) -> Response:
        def score(body: bytes) -> _Scored:
            document = parse_object(body, ["rows", "explain"], self._limits)
            if not isinstance(rows := document.get("rows"), list):
                raise Refusal(400, "rows", "it must be a list, with an object for each row.")
            if not isinstance(explain := document.get("explain", False), bool):
                raise Refusal(400, "explain", "it must be true or false.")
            self._limits.check_rows(len(rows), "rows")
            columns = columns_of_rows(rows, served.predictor.inputs)
            outputs, flags = served.predictor.score_values(columns, len(rows), explain)
            reply = {"predictions": as_rows(outputs), **_naming(served)}
            return _Scored(_json(reply), len(rows), flags)

        return await self._scored(request, served, score)

    async def _infer(self, request: Request, served: Served) -> Response:
        def score(body: bytes) -> _Scored:
            length = request.headers.get(tensors.HEADER_LENGTH)
            asked = tensors.read_inference(body, length, served.predictor, self._limits)
            outputs, flags = served.predictor.score_values(asked.columns, asked.rows, False)
            described, binary = tensors.write_outputs(outputs, asked.outputs)
            named = _naming(served) | ({} if asked.id is None else {"id": asked.id})
            response = _json({**named, "outputs": described})
            if any(asked.outputs.values()):
                headers = {tensors.HEADER_LENGTH: str(len(response.body))}
                content = bytes(response.body) + binary
                response = Response(content, 200, headers, "application/octet-stream")
            return _Scored(response, asked.rows, flags)

        return await self._scored(request, served, score)

    async def _scored(
        self, request: Request, served: Served, score: Callable[[bytes], _Scored]
    ) -> Response:
        body = await read_body(request, self._limits)
        if len(body) <= _INLINE_BYTES and served.predictor.plan and b'"explain"' not in body:
            scored = score(body)
        else:
            scored = await asyncio.get_running_loop().run_in_executor(self._threads, score, body)
        self._metrics.scored(list(served.predictor.inputs), scored.rows, scored.flags)
        return scored.response


def _as_handler(page: Callable[[Served], Response]) -> Handler:
    async def handler(request: Request, served: Served) -> Response:
        return page(served)

    return handler


def _check_model(asked: dict[str, str], served: Served) -> None:
    """The name and version in a URL are only compared, and never become a path."""
    for key, actual in {"name": served.name, "version": served.version}.items():
        if asked.get(key, actual) != actual:
            raise Refusal(404, key, f"{quote(asked[key])} is not served here. {quote(actual)} is.")


def _naming(served: Served) -> dict[str, str]:
    return {"model_name": served.name, "model_version": served.version}


def _metadata(served: Served) -> Response:
    named = {"name": served.name, "versions": [served.version], "platform": "xgboost_json"}
    return _json(named | tensors.described_tensors(served.predictor))
