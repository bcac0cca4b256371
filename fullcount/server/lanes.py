"""Queues requests by their size, so that a small one never waits behind a large one.

Each lane has a thread, which works on one request at a time, and a number of places. A request
holds a place while its body is read, scored and answered, which bounds the server's memory.
"""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

from fullcount.server.limits import Cost, Refusal

# A smaller body is read without a place, and parsed sooner than a thread could be woken for it.
SMALL_BODY_BYTES = 2**16
_MOST_WAITING = 256


class Lane:
    def __init__(self, body_bytes: float, seconds: float, places: int) -> None:
        self.body_bytes, self.seconds = body_bytes, seconds
        self.thread = ThreadPoolExecutor(1, "fullcount-score")
        self._places, self._waiting = asyncio.Semaphore(places), 0

    async def enter(self) -> None:
        if self._waiting >= _MOST_WAITING:
            raise Refusal(503, None, "Too many requests of this size are waiting. Try again.")
        self._waiting += 1
        try:
            await self._places.acquire()
        finally:
            self._waiting -= 1

    def leave(self) -> None:
        self._places.release()


def new_lanes() -> list[Lane]:
    return [Lane(SMALL_BODY_BYTES, 0.02, 256), Lane(2**20, 0.2, 32), Lane(math.inf, math.inf, 4)]


class Ticket:
    """A request's place. It only ever moves to a lane for larger requests."""

    def __init__(self, lanes: list[Lane]) -> None:
        self._lanes, self._body_bytes = lanes, 0
        self.lane: Lane | None = None

    def lane_for(self, cost: Cost) -> Lane:
        size = max(self._body_bytes, cost.reply_bytes // 4)
        fitting = (x for x in self._lanes if size <= x.body_bytes and cost.seconds <= x.seconds)
        return next(fitting)

    async def make_room(self, body_bytes: int) -> None:
        """Call it before so much of the body is read."""
        if body_bytes > max(SMALL_BODY_BYTES, self._body_bytes):
            self._body_bytes = body_bytes
            await self.move_to(self.lane_for(Cost(0, 0)))

    async def move_to(self, lane: Lane) -> Lane:
        if lane is not self.lane:
            self.give_up()
            await lane.enter()
            self.lane = lane
        return lane

    def give_up(self) -> None:
        if self.lane:
            self.lane.leave()
        self.lane = None
