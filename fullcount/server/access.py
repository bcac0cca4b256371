"""Who may call the server."""

import hmac
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from fullcount.errors import InputError
from fullcount.server.limits import Refusal

TOKEN_VARIABLE = "FULLCOUNT_TOKEN"
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d*)?")


@dataclass(frozen=True)
class Access:
    """`own_host` is set where only programs on this machine may call, and is the --host."""

    own_host: str | None
    token: str | None = field(repr=False)

    @classmethod
    def of(cls, host: str, address: str, is_behind_proxy: bool) -> "Access":
        """`address` is the one that `host` resolves to."""
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
        is_loopback = ipaddress.ip_address(address).is_loopback
        if not (is_loopback or token or is_behind_proxy):
            raise InputError(
                f"Other machines can reach {host}. Set {TOKEN_VARIABLE} to a secret that clients "
                "send as a bearer token, or give --behind-proxy if a proxy checks who calls."
            )
        return cls(host.lower() if is_loopback and not is_behind_proxy else None, token)

    def check(self, headers: Mapping[str, str], needs_token: bool) -> None:
        # A web page can make a browser call this machine, but cannot choose these two headers.
        for name in ("Host", "Origin") if self.own_host else ():
            if (value := headers.get(name)) is not None and not _is_local(value, self.own_host):
                cause = "it is not this machine. If a proxy sent it, serve with --behind-proxy."
                raise Refusal(403, name, cause)
        if self.token and needs_token:
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(self.token))
            if not (is_right and scheme.lower() == "bearer"):
                cause = f"it must be `Bearer`, and then the server's {TOKEN_VARIABLE}."
                raise Refusal(401, "Authorization", cause)


@lru_cache(maxsize=16)
def _is_local(value: str, own_host: str) -> bool:
    if not (authority := _AUTHORITY.fullmatch(re.sub("^https?://", "", value.lower()))):
        return False
    name = authority[1] or authority[2]
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.removesuffix(".") in ("localhost", own_host)
