"""Starts a server on loopback, and keeps it busy."""

import asyncio
import itertools
import json
import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from benchmarks.measure import ROOT


@dataclass
class Load:
    """`first` has the first reply to each body."""

    seconds: float = 0.0
    statuses: Counter[int] = field(default_factory=Counter)
    versions: set[bytes] = field(default_factory=set)
    first: dict[int, Any] = field(default_factory=dict)
    longest_wait: float = 0.0

    @property
    def rate(self) -> float:
        return self.statuses[200] / self.seconds


@contextmanager
def started(command: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The port that it prints, and its process ID."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline().rpartition(b":")[2]), process.pid
        finally:
            process.terminate()


def post(port: int, bodies: Sequence[bytes], clients: int, seconds: float) -> Load:
    """Each client keeps one connection, and sends the next body when it has its reply."""
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    requests = [b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body) for body in bodies]
    load, turns, start = Load(), itertools.cycle(enumerate(requests)), time.perf_counter()

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while time.perf_counter() - start < seconds:
            number, request = next(turns)
            sent = time.perf_counter()
            writer.write(request)
            reply = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(
                int(re.findall(rb"(?i)content-length: (\d+)", reply)[0])
            )
            load.longest_wait = max(load.longest_wait, time.perf_counter() - sent)
            load.statuses[int(reply[9:12])] += 1
            load.versions.update(re.findall(rb"(?i)model-version: (\w+)", reply))
            load.first.setdefault(number, body)
        writer.close()

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())
    load.seconds = time.perf_counter() - start
    load.first = {number: json.loads(body) for number, body in load.first.items()}
    return load
