"""Reads a file on a web server. It is a module of its own because aiohttp is slow to import."""

from typing import Any

from aiohttp import ClientResponse
from fsspec.implementations.http import HTTPFileSystem

from fullcount.credentials import redacted

# A server that would compress on the fly must not, since ranges count the bytes that it sends.
_AS_STORED = {"Accept-Encoding": "identity"}


class RawHttpFileSystem(HTTPFileSystem):
    """Reads bytes as stored. fsspec's takes any failure for a missing file, and inflates ranges."""

    def __init__(self, **settings: Any) -> None:
        client = {**settings.pop("client_kwargs", {}), "auto_decompress": False}
        headers = {**settings.pop("headers", {}), **_AS_STORED}
        super().__init__(client_kwargs=client, headers=headers, **settings)

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        session = await self.set_session()
        for method in ("HEAD", "GET"):  # A signed URL allows only GET.
            async with session.request(method, self.encode_url(url), **self.kwargs) as response:
                if response.ok and response.content_length is not None:
                    break
        _raise_for_status(response, url)
        marks = {key: response.headers.get(key) for key in ("ETag", "Last-Modified")}
        return {"name": url, "type": "file", "size": response.content_length, **marks}


def _raise_for_status(response: ClientResponse, url: str) -> None:
    if response.status in (404, 410):
        raise FileNotFoundError(redacted(url))
    if response.status in (401, 403):
        raise PermissionError(f"{response.status} {response.reason}")
    response.raise_for_status()
