"""The server's routes, and a request's way through it."""

import asyncio
import math
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fullcount import __version__
from fullcount.errors import InputError, notify
from fullcount.server import docs_page, openapi, tensors
from fullcount.server.access import Access
from fullcount.server.examples import NO_ROUTE, Examples, examples_of, refused
from fullcount.server.lanes import Lane, Ticket, new_lanes
from fullcount.server.limits import Limits, Refusal
from fullcount.server.metrics import Metrics
from fullcount.server.reloading import Follower, Served
from fullcount.server.requests import TRANSFER_SECONDS, check_model, read_body
from fullcount.server.scoring import Inference, Prediction, Reply, Scoring, to_json

VERSION_HEADER = "Model-Version"
# Less work is done on the event loop, since handing it to a thread would add much to it.
_INLINE_SECONDS = 0.005
# Work that the estimate did not foresee is stopped at this many times the limit.
_OVERRUN = 3
_CHUNK_BYTES = 2**18
_CLIENT_LEFT = 499
_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class _Response(NamedTuple):
    status: int
    parts: Sequence[bytes | bytearray]
    headers: Mapping[str, str]


_Pages = dict[str, Callable[[Served], _Response]]
Handler = Callable[[Request, Served, Ticket], Awaitable[_Response]]


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> _Response:
    typed = {"Content-Type": "application/json", **(headers or {})}
    return _Response(status, [to_json(content).encode()], typed)


def _error(status: int, message: str, field: str | None = None) -> _Response:
    return _json({"error": message, "field": field}, status, _REFUSAL_HEADERS.get(status))


@dataclass(frozen=True)
class _Endpoint:
    """Starlette calls anything but a function as an ASGI application."""

    server: "Server"
    route: str
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.server.answer(self.route, self.handler, Request(scope, receive), send)


class Server:
    """`stops_at` is when, by `time.monotonic`, a server that is stopping gives up its work."""

    def __init__(
        self, follower: Follower, limits: Limits, access: Access, is_one_of_many: bool
    ) -> None:
        self._follower, self._limits, self._access = follower, limits, access
        self._metrics, self._lanes = Metrics(follower, is_one_of_many), new_lanes()
        self.stops_at = math.inf

    def app(self) -> Starlette:
        about = {"name": "fullcount", "version": __version__, "extensions": ["binary_tensor_data"]}
        pages: _Pages = {
            "/v2": lambda _: _json(about),
            "/v2/health/live": lambda _: _json({"live": True}),
            "/v2/health/ready": lambda _: _json({"live": True, "ready": True}),
            "/openapi.json": lambda served: _json(self._document(served, pages)[0]),
            "/metrics": self._exposition,
        }
        routes = [self._route("POST", "/predict", partial(self._score, Prediction))]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.append(self._route("POST", f"{model}/infer", partial(self._score, Inference)))
            pages[model] = _metadata
            pages[f"{model}/ready"] = lambda served: _json({"name": served.name, "ready": True})
        routes += [self._route("GET", path, _as_handler(page)) for path, page in pages.items()]
        routes += [self._route("GET", path, partial(self._page, pages)) for path in ("/", "/docs")]
        handlers: Any = {HTTPException: self._no_route}
        return Starlette(routes=routes, exception_handlers=handlers)

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        return Route(path, _Endpoint(self, path, handler), methods=[method])

    async def _no_route(self, _: Request, error: HTTPException) -> _Endpoint:
        content = {"error": NO_ROUTE.format(error.detail), "field": None}
        response = _json(content, error.status_code, error.headers)
        return _Endpoint(self, "none", _as_handler(lambda _: response))

    async def answer(self, route: str, handler: Handler, request: Request, send: Send) -> None:
        start, served, ticket = time.perf_counter(), self._follower.served, Ticket(self._lanes)
        try:
            response = await self._response(route, handler, request, served, ticket)
            self._metrics.answered(route, response.status, time.perf_counter() - start)
            headers = {**response.headers, VERSION_HEADER: served.version}
            headers |= {"Connection": "close"} if self.stops_at < math.inf else {}
            sending = _send(response._replace(headers=headers), send)
            with suppress(asyncio.TimeoutError):  # uvicorn then closes the connection.
                await (asyncio.wait_for(sending, TRANSFER_SECONDS) if ticket.lane else sending)
        finally:
            ticket.give_up()

    async def _response(
        self, route: str, handler: Handler, request: Request, served: Served, ticket: Ticket
    ) -> _Response:
        try:
            # A cluster's probes have no token.
            self._access.check(request.headers, not route.endswith(("/live", "/ready")))
            check_model(request.path_params, served.name, served.version)
            return await handler(request, served, ticket)
        except (Refusal, InputError) as error:
            status, content = refused(error)
            return _error(status, content["error"], content["field"])
        except ClientDisconnect:
            return _error(_CLIENT_LEFT, "The client has gone.")
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__))  # Not its data.
            notify(f"{route} failed with a {type(error).__name__}:\n{frames}")
            return _error(500, "The server failed. Its log says where.")

    def _document(self, served: Served, pages: _Pages) -> tuple[dict[str, Any], Examples]:
        shown = examples_of(served, self._limits, lambda path: b"".join(pages[path](served).parts))
        return openapi.document(served, self._limits, bool(self._access.token), shown), shown

    async def _page(self, pages: _Pages, request: Request, served: Served, _: Ticket) -> _Response:
        page = docs_page.page(*self._document(served, pages), str(request.base_url)).encode()
        return _Response(200, [page], {"Content-Type": "text/html; charset=utf-8", **_POLICY})

    def _exposition(self, served: Served) -> _Response:
        text = generate_latest(self._metrics)
        return _Response(200, [text], {"Content-Type": CONTENT_TYPE_LATEST})

    async def _score(
        self, kind: type[Prediction | Inference], request: Request, served: Served, ticket: Ticket
    ) -> _Response:
        body = await read_body(request, self._limits, ticket)
        parse = partial(kind, body, request.headers, served, self._limits)
        lane, reply = ticket.lane, None
        if lane is None:
            scoring = parse()
            is_light = served.costs.is_known and not scoring.explain
            if is_light and scoring.cost.seconds <= _INLINE_SECONDS:
                reply = scoring.reply(lambda: None)
            lane = ticket.lane_for(scoring.cost)
        if reply is None:
            reply = await _until_disconnect(request, self._in_lane(parse, lane, ticket))
        self._metrics.scored(served.predictor.inputs, reply.rows, reply.flags)
        return _Response(200, reply.parts, reply.headers)

    async def _in_lane(self, parse: Callable[[], Scoring], lane: Lane, ticket: Ticket) -> Reply:
        """A request waits as its body, and is parsed again in each lane, since that is smaller."""
        abandoned = threading.Event()
        outcome: Lane | Reply = lane

        def work() -> Lane | Reply:
            limit = time.thread_time() + _OVERRUN * max(1, self._limits.seconds)
            (checkpoint := partial(self._checkpoint, abandoned, limit))()
            needed = ticket.lane_for((scoring := parse()).cost)
            return scoring.reply(checkpoint) if needed is ticket.lane else needed

        try:
            while isinstance(outcome, Lane):
                thread = (await ticket.move_to(outcome)).thread
                outcome = await asyncio.get_running_loop().run_in_executor(thread, work)
            return outcome
        finally:
            abandoned.set()

    def _checkpoint(self, abandoned: threading.Event, thread_time_limit: float) -> None:
        if abandoned.is_set():
            raise ClientDisconnect
        if time.monotonic() > self.stops_at:
            raise Refusal(503, None, "The server is stopping. Send the request again.")
        if time.thread_time() > thread_time_limit:
            limit = f"--max-seconds, which is {self._limits.seconds:g}"
            raise Refusal(413, None, f"The request took far longer than {limit}. Send fewer rows.")


async def _until_disconnect(request: Request, work: Awaitable[Reply]) -> Reply:
    """Once the body is read, the only message that can still come says that the client left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _send(response: _Response, send: Send) -> None:
    """In chunks, each of which waits for the client, so that no second copy is buffered."""
    named = {**response.headers, "Content-Length": str(left := sum(map(len, response.parts)))}
    headers = [(name.lower().encode(), value.encode("latin-1")) for name, value in named.items()]
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    for part in response.parts:
        for start in range(0, len(part), _CHUNK_BYTES):
            left -= len(chunk := bytes(part[start : start + _CHUNK_BYTES]))
            await send({"type": "http.response.body", "body": chunk, "more_body": left > 0})


def _as_handler(page: Callable[[Served], _Response]) -> Handler:
    async def handler(request: Request, served: Served, ticket: Ticket) -> _Response:
        return page(served)

    return handler


def _metadata(served: Served) -> _Response:
    named = {"name": served.name, "versions": [served.version], "platform": "xgboost_json"}
    return _json(named | tensors.described_tensors(served.predictor))
