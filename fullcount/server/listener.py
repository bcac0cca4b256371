"""Listens, and serves until it is told to stop."""

import signal
import socket
import threading

import uvicorn

from fullcount.errors import InputError
from fullcount.server.app import Server
from fullcount.server.reloading import Follower
from fullcount.server.requests import Limits
from fullcount.server.warm_up import warm_up_scoring

# For the requests in flight. Kubernetes kills a pod after 30.
_GRACE_SECONDS = 25


def serve(follower: Follower, host: str, port: int, limits: Limits) -> None:
    warm_up_scoring()
    # h11 limits the size of a request's head.
    config = uvicorn.Config(
        Server(follower, limits).app(),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server, stopped = uvicorn.Server(config), threading.Event()
    # uvicorn raises the signal again once it has stopped, which would make that a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    following = threading.Thread(target=follower.follow, args=[stopped], name="fullcount-follow")
    with _listener(host, port) as listener:
        shown = f"[{host}]" if ":" in host else host
        print(f"http://{shown}:{listener.getsockname()[1]}", flush=True)
        following.start()
        try:
            server.run([listener])
        finally:
            stopped.set()
            following.join()


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from None
    # Connections inherit it. Without it, a reply's body waits 40 ms for its head's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
