"""The page at /docs. It loads nothing, so it works where the internet is out of reach."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any
from urllib.parse import quote

from fullcount.server.access import TOKEN_VARIABLE
from fullcount.server.examples import Examples, Exchange, Route

# JSON up to this long stays on one line.
_LINE = 100
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }}
body {{ max-width: 860px; margin: 24px auto; padding: 0 14px; overflow-wrap: anywhere; }}
h1 {{ font-size: 24px; }} h2 {{ margin: 32px 0 8px; font-size: 18px; }}
h3 {{ margin: 14px 0 4px; font-size: 14px; }} p {{ margin: 8px 0; }}
pre, code {{ font: 13px/1.5 ui-monospace, Menlo, Consolas, monospace; }}
pre {{ margin: 4px 0; padding: 10px; border-radius: 8px; background: #8882; }}
pre {{ white-space: pre-wrap; max-height: 32em; overflow-y: auto; }}
dl div {{ display: flex; flex-wrap: wrap; gap: 0 16px; padding: 4px 0; }}
dl div {{ border-top: 1px solid #8884; }} dt {{ flex: 0 1 18em; }} dd {{ margin: 0; }}
</style>
<h1>{title}</h1><p>{description} See also <a href="openapi.json">openapi.json</a>.</p>
<h2>Routes</h2>{contents}
<h2>A row</h2><p>{about_row}</p>{row}
<h2>A prediction</h2>{prediction}
{routes}
</html>
"""


def page(described: Mapping[str, Any], examples: Examples, url: str) -> str:
    """`described` is the OpenAPI document, and `url` the server's as the reader reached it."""

    def fields(name: str) -> str:
        properties = described["components"]["schemas"][name]["properties"].items()
        return _pairs(
            (f"<code>{escape(key)}</code>", schema.get("description") or schema["type"])
            for key, schema in properties
        )

    info, has_token = described["info"], bool(described["security"])
    about_row = "Any value may be null. The examples have values that were typical in training"
    if examples.made_up:
        about_row += f", but made-up ones for {', '.join(examples.made_up)}"
    return _PAGE.format(
        title=escape(f"{info['title']}, version {info['version']}"),
        description=escape(info["description"]),
        contents=_pairs(
            (f'<a href="#route{at}">{_name(route)}</a>', route.summary)
            for at, route in enumerate(examples.routes)
        ),
        about_row=escape(f"{about_row}."),
        row=fields("Row"),
        prediction=fields("Prediction"),
        routes="\n".join(
            f'<section id="route{at}"><h2>{_name(route)}</h2><p>{escape(route.summary)}.</p>'
            f"{_exchange('A request', route.example, url, has_token)}"
            f"{_exchange('A mistake', route.error, url, has_token)}</section>"
            for at, route in enumerate(examples.routes)
        ),
    )


def _name(route: Route) -> str:
    return escape(f"{route.example.method} {route.example.path}")


def _pairs(pairs: Iterable[Sequence[str]]) -> str:
    """Each is markup and then text."""
    rows = (f"<div><dt>{term}</dt><dd>{escape(text)}</dd></div>" for term, text in pairs)
    return f"<dl>{''.join(rows)}</dl>"


def _exchange(title: str, exchange: Exchange, url: str, has_token: bool) -> str:
    method, path, body, status, reply = exchange
    words = ["curl", shlex.quote(url.rstrip("/") + quote(path))]
    if has_token:
        words.append(f'-H "Authorization: Bearer ${TOKEN_VARIABLE}"')
    if body is not None:
        words.append(f"-d {shlex.quote(_spelled(body))}")
    elif method != "GET":
        words.append(f"-X {method}")
    text = reply if isinstance(reply, str) else _spelled(reply)
    return (
        f"<h3>{title}</h3><pre>{escape(' '.join(words))}</pre>"
        f"<h3>The reply, with status {status}</h3><pre>{escape(text)}</pre>"
    )


def _spelled(value: Any, indent: str = "") -> str:
    """JSON that is broken into lines only where it is long."""
    whole, inner = json.dumps(value, ensure_ascii=False), indent + "  "
    if len(indent + whole) <= _LINE or not isinstance(value, dict | list):
        return whole
    if isinstance(value, list):
        lines = [_spelled(item, inner) for item in value]
    else:
        lines = [f"{_spelled(key)}: {_spelled(item, inner)}" for key, item in value.items()]
    return f"{whole[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{whole[-1]}"
