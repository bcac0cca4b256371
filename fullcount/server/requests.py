"""Reads and parses a request's body within the limits, or refuses it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from starlette.requests import Request

from fullcount.errors import quote, suggestion

MAX_NESTING = 16
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
# The objects and arrays that a body may have for each row that it may have.
_CONTAINERS_A_ROW = 20


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    rows: int

    def check_rows(self, rows: int, field: str) -> None:
        if rows > self.rows:
            raise Refusal(
                413, field, f"{rows:,} rows are over the limit of {self.rows:,}. Send fewer."
            )


class Refusal(Exception):
    """A fault of the client's. `field` says where in the request, if anywhere."""

    def __init__(self, status: int, field: str | None, cause: str) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.status, self.field = status, field


async def read_body(request: Request, limits: Limits) -> bytes:
    too_large = f"The body is over the limit of {limits.body_bytes:,} bytes. Send fewer rows."
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise Refusal(413, None, too_large)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "Content-Encoding", "a compressed body is not read. Send it plain.")
    parts, size = [], 0
    async for part in request.stream():
        if (size := size + len(part)) > limits.body_bytes:
            raise Refusal(413, None, too_large)
        parts.append(part)
    return b"".join(parts)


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
    for key in (key for key in value if key not in keys):
        raise Refusal(400, field, f"There is no field {quote(key)}. {suggestion(key[:60], keys)}")
    return value


def _check_structure(body: bytes, limits: Limits) -> None:
    """Limits nesting and size before parsing, which recurses and takes far more memory."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    marks = np.frombuffer(_ESCAPE.sub(b"", body).translate(None, _NOT_STRUCTURE), np.uint8)
    steps = _STEPS[marks[~np.logical_xor.accumulate(marks == ord('"'))]]
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise Refusal(400, None, f"The body is nested over {MAX_NESTING} deep. Flatten it.")
    if np.count_nonzero(steps > 0) > (most := _CONTAINERS_A_ROW * max(limits.rows, 1000)):
        raise Refusal(413, None, f"The body has over {most:,} objects and arrays. Send fewer rows.")
