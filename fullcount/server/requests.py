"""Reads and parses a request's body within the limits, or refuses it."""

import asyncio
import json
import time
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from starlette.requests import Request

from fullcount.errors import quote, suggestion
from fullcount.server.lanes import Ticket
from fullcount.server.limits import Limits, Refusal

MAX_NESTING = 16
# For a large body or reply as a whole, and for a pause in the body.
TRANSFER_SECONDS, _SILENT_SECONDS = 60, 10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
# The objects and arrays that a body may have for each row that it may have.
_CONTAINERS_A_ROW = 20


async def read_body(request: Request, limits: Limits, ticket: Ticket) -> bytes:
    too_large = f"The body is over the limit of {limits.body_bytes:,} bytes. Send fewer rows."
    if (stated := int(request.headers.get("content-length", 0))) > limits.body_bytes:
        raise Refusal(413, None, too_large)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "Content-Encoding", "a compressed body is not read. Send it plain.")
    await ticket.make_room(stated)
    parts, size, waited, stream = list[bytes](), 0, 0.0, request.stream()
    while True:
        start, coming = time.monotonic(), anext(stream, b"")
        try:  # A client may keep a place from others only for so long.
            patience = min(_SILENT_SECONDS, TRANSFER_SECONDS - waited)
            part = await (asyncio.wait_for(coming, patience) if ticket.lane else coming)
        except asyncio.TimeoutError:
            raise Refusal(408, None, "The body came too slowly. Send it again.") from None
        if not part:
            return b"".join(parts)
        waited += time.monotonic() - start
        if (size := size + len(part)) > limits.body_bytes:
            raise Refusal(413, None, too_large)
        await ticket.make_room(size)
        parts.append(part)


def check_model(asked: Mapping[str, Any], name: str, version: str) -> None:
    """The name and version in a request are only compared, and never become a path."""
    for key, actual in {"name": name, "version": version}.items():
        if (given := str(asked.get(key) or actual)) != actual:
            raise Refusal(404, key, f"{quote(given)} is not served here. {quote(actual)} is.")


def parse_object(body: bytes, keys: Collection[str], limits: Limits) -> dict[str, Any]:
    """NaN is allowed, as Python's clients write it, and means missing."""
    _check_structure(body, limits)
    try:
        parsed = json.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise Refusal(400, None, f"The body is not JSON in UTF-8: {str(error)[:120]}.") from None
    return checked_object(parsed, None, keys)


def checked_object(value: Any, field: str | None, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        cause = f"must be a JSON object with {quote(next(iter(keys)))}."
        raise Refusal(400, field, f"it {cause}" if field else f"The body {cause}")
    for key in value:
        if key not in keys:
            remedy = suggestion(key[:60], keys)
            raise Refusal(400, field, f"There is no field {quote(key)}. {remedy}")
    return value


def _check_structure(body: bytes, limits: Limits) -> None:
    """Limits nesting and size before parsing, which recurses and takes far more memory."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    steps = _STEPS[marks[~np.logical_xor.accumulate(marks == ord('"'))]]
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise Refusal(400, None, f"The body is nested over {MAX_NESTING} deep. Flatten it.")
    if np.count_nonzero(steps > 0) > (most := _CONTAINERS_A_ROW * max(limits.rows, 1000)):
        raise Refusal(413, None, f"The body has over {most:,} objects and arrays. Send fewer rows.")
