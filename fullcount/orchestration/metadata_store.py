"""Which ML Metadata store a pipeline uses: a SQLite file, or a MySQL-compatible server."""

import logging
import os
import re
import socket
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fullcount.errors import InputError

SQLITE_FILE = "metadata.sqlite"
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class MetadataConfig:
    """The config's `metadata` keys. Without `host`, the store is a file in the output folder.

    Attributes:
        password_env: The name of the environment variable that holds the password.
        ssl_ca: A certificate authority's file, to verify the server over TLS.
    """

    host: str | None = None
    port: int = 3306
    database: str | None = None
    user: str | None = None
    password_env: str | None = None
    ssl_ca: str | None = None

    def problems(self) -> list[str]:
        if self.host is None:
            given = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
            return [f"{key} is for a MySQL server, and needs metadata.host." for key in given]
        found = [
            f"{key} is required with metadata.host."
            for key in ("database", "user")
            if not getattr(self, key)
        ]
        # No value is quoted: it may be a URL with a password in it, or the password itself.
        if not re.fullmatch(r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", self.host):
            found.append("host must be a bare name or address, with no scheme, user or port.")
        if not 0 < self.port < 2**16:
            found.append("port must be between 1 and 65535.")
        # ML Metadata puts the name into its SQL unquoted.
        if self.database and not re.fullmatch(r"[A-Za-z_]\w{0,63}", self.database, re.ASCII):
            found.append("database may hold only letters, digits and _, up to 64.")
        if self.password_env is not None and not self.password_env.isidentifier():
            found.append("password_env must be the name of an environment variable.")
        return found


def connection_config(metadata: MetadataConfig, output: Path) -> Any:
    """ML Metadata's ConnectionConfig. It holds the password, so it must never be stored."""
    from ml_metadata.proto import ConnectionConfig

    connection = ConnectionConfig()
    if metadata.host is None:
        connection.sqlite.filename_uri = str(output / SQLITE_FILE)
        connection.sqlite.connection_mode = connection.sqlite.READWRITE_OPENCREATE
        return connection
    server = connection.mysql
    # MySQL's client takes "localhost" to mean a Unix socket, and then ignores the port.
    server.host = "127.0.0.1" if metadata.host == "localhost" else metadata.host
    server.port, server.database, server.user = metadata.port, metadata.database, metadata.user
    if metadata.password_env is not None:
        if metadata.password_env not in os.environ:
            raise InputError(
                "The environment variable that metadata.password_env names is not set. "
                f"Put the password of {metadata.user!r} in it."
            )
        server.password = os.environ[metadata.password_env]
        logging.getLogger("absl").addFilter(_hide_password)
    if metadata.ssl_ca is not None:
        server.ssl_options.ca, server.ssl_options.verify_server_cert = metadata.ssl_ca, True
    return connection


def open_store(metadata: MetadataConfig, output: Path) -> Any:
    """A connected MetadataStore. A server that is down or refuses the login is an InputError."""
    from ml_metadata import MetadataStore, errors

    connection = connection_config(metadata, output)
    if metadata.host is None:
        return MetadataStore(connection)
    try:
        # ML Metadata's own attempt has no time limit.
        socket.create_connection((metadata.host, metadata.port), _CONNECT_SECONDS).close()
        return MetadataStore(connection)
    except (OSError, RuntimeError, errors.StatusError) as error:
        cause = getattr(error, "strerror", None) or str(error)[:200]
        if cause.startswith("mysql_real_connect"):  # ML Metadata drops the server's reason.
            cause = f"it refused the login of {metadata.user!r}, or TLS failed"
        raise InputError(
            f"Cannot open the metadata store {metadata.database!r} on {metadata.host}, port "
            f"{metadata.port}: {cause.rstrip('. ')}. Check the server and the `metadata` keys."
        ) from None


def _hide_password(record: logging.LogRecord) -> bool:
    """TFX logs its whole connection config."""
    if "password: " in (message := record.getMessage()):
        record.msg, record.args = re.sub(r'password: ".*"', 'password: "..."', message), ()
    return True
