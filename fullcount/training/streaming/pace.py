"""Says how long the trees will take, and how far they are."""

import time

from fullcount.errors import notify

# A pass after the root's reads every row, and adds up under half of them.
_LATER_PASS = 0.8
_SECONDS_BETWEEN_NOTES = 60


class Pace:
    def __init__(self, rounds: int, done: int, depth: int, may_stop: bool) -> None:
        self.done, self._passes = done, 0
        self._rounds, self._first, self._depth, self._may_stop = rounds, done, depth, may_stop
        self._started = self._noted = self._round_started = time.monotonic()
        self._round_seconds = 0.0

    def count_pass(self) -> None:
        self._passes, now = self._passes + 1, time.monotonic()
        if self._passes == 1:
            self._round_seconds = (now - self._started) * (1 + _LATER_PASS * (self._depth - 1))
            rounds = f"{'up to ' * self._may_stop}{self._rounds - self.done:,} rounds"
            notify(f"Expecting {rounds} of {self._depth} passes, in about {self._time_left()}.")
        elif now - self._noted >= _SECONDS_BETWEEN_NOTES:
            self._noted = now
            notify(f"Growing trees: {self}.")

    def count_round(self) -> None:
        self.done, self._round_started = self.done + 1, time.monotonic()
        self._round_seconds = (self._round_started - self._started) / (self.done - self._first)

    def _time_left(self) -> str:
        spent = min(self._round_seconds, time.monotonic() - self._round_started)
        seconds = self._round_seconds * (self._rounds - self.done) - spent
        if seconds < 100:
            return f"{max(1, seconds):.0f} s"
        return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"

    def __str__(self) -> str:
        left = f"{'at most' if self._may_stop else 'about'} {self._time_left()} left"
        return f"{self.done:,} of {self._rounds:,} rounds, {self._passes:,} passes, {left}"
