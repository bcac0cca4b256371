"""Listens, and serves in this process until it is told to stop."""

import asyncio
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from fullcount.errors import InputError
from fullcount.server.access import Access
from fullcount.server.app import Server
from fullcount.server.limits import Limits
from fullcount.server.reloading import Follower
from fullcount.server.warm_up import warm_up_scoring

# For the requests in flight. Kubernetes kills a pod after 30.
_GRACE_SECONDS, _REFUSING_SECONDS = 25, 2
_TURNS, _TURN_SECONDS = 25, 0.01
# How long the event loop waits for Python's lock, after each system call, while a thread scores.
_SWITCH_SECONDS = 0.0005


class _Uvicorn(uvicorn.Server):
    def __init__(self, server: Server) -> None:
        config = uvicorn.Config(
            server.app(),
            http="h11",  # It limits the size of a request's head.
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._server, self._parent = server, multiprocessing.parent_process()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self._parent and not self._parent.is_alive())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """By itself, uvicorn resets the connections whose request it has not begun to read."""
        self._server.stops_at = time.monotonic() + _GRACE_SECONDS - _REFUSING_SECONDS
        for _ in range(_TURNS):
            if not select.select(sockets or [], [], [], 0)[0]:
                break
            await asyncio.sleep(_TURN_SECONDS)
        for listening in self.servers:
            listening.close()
        for _ in range(_TURNS):
            await asyncio.sleep(_TURN_SECONDS)
        await super().shutdown(sockets)


def serve(
    follower: Follower,
    listener: socket.socket,
    limits: Limits,
    access: Access,
    on_ready: Callable[[], None],
    is_one_of_many: bool = False,
) -> None:
    warm_up_scoring()
    server, stopped = _Uvicorn(Server(follower, limits, access, is_one_of_many)), threading.Event()
    # uvicorn raises the signal again once it has stopped, which would make that a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    sys.setswitchinterval(_SWITCH_SECONDS)
    following = threading.Thread(target=follower.follow, args=[stopped], name="fullcount-follow")
    with _refusing(*listener.getsockname()[:2]):
        listener.listen(server.config.backlog)
    on_ready()
    following.start()
    try:
        server.run([listener])
    finally:
        stopped.set()
        following.join()
    # A thread cannot be stopped within a slice, which SQL or a graph may make a long one.
    (last_resort := threading.Timer(_REFUSING_SECONDS, os._exit, [0])).daemon = True
    last_resort.start()


def resolved(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """The address to listen on, and its family."""
    with _refusing(host, port):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, None, family, socket.SOCK_STREAM)[0][4]
        return family, (address[0], port, *address[2:])


def bound(family: socket.AddressFamily, address: Any) -> socket.socket:
    """It refuses connections until a server has loaded its model."""
    listener = socket.socket(family)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit it. Without it, a reply's body waits 40 ms for its head's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with _refusing(*address[:2]):
        listener.bind(address)
    return listener


@contextmanager
def _refusing(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from None
