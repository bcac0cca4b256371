"""Tells the user how long the trees will take, and how far they are."""

import time

from fullcount.errors import notify

_SECONDS_BETWEEN_NOTES = 60
# A shorter wait needs no note.
_SECONDS_WORTH_A_NOTE = 30


class TimeEstimate:
    def __init__(self, rounds: int, done: int, may_stop: bool) -> None:
        self.done, self._rounds, self._first, self._may_stop = done, rounds, done, may_stop
        self._started = self._noted = time.monotonic()
        self._round_seconds = 0.0

    def count_round(self) -> None:
        self.done, now = self.done + 1, time.monotonic()
        if not (timed := self.done - self._first - 1):  # The first round may compile kernels.
            self._started = now
            return
        self._round_seconds = (now - self._started) / timed
        is_long = self._round_seconds * (self._rounds - self.done) >= _SECONDS_WORTH_A_NOTE
        if (timed == 1 and is_long) or now - self._noted >= _SECONDS_BETWEEN_NOTES:
            self._noted = now
            notify(f"Growing trees: {self}.")

    def __str__(self) -> str:
        done = f"{self.done:,} of {self._rounds:,} rounds"
        if not (seconds := self._round_seconds * (self._rounds - self.done)):
            return done
        if seconds < 100:
            left = f"{max(1, seconds):.0f} s"
        else:
            left = f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
        return f"{done}, {'at most' if self._may_stop else 'about'} {left} left"
