"""A results file as Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.suite.results import Entry


def entries_of(results: Mapping[str, Any], kind: str) -> list[Entry]:
    parts = results["parts"].values()
    return [entry for part in parts for entry in part["entries"] if entry["kind"] == kind]


def timings(results: Mapping[str, Any]) -> dict[str, list[Entry]]:
    """The timed commands under each title, from whichever parts."""
    titles: dict[str, list[Entry]] = {}
    for entry in entries_of(results, "timing"):
        titles.setdefault(entry["title"], []).append(entry)
    return titles


def machines(results: Mapping[str, Any]) -> list[str]:
    found = (part["environment"] for part in results["parts"].values())
    described = (f"{m['cores']} cores of {m['cpu']}, {m['memory_gb']:g} GB" for m in found)
    return list(dict.fromkeys(described))


def markdown(results: Mapping[str, Any]) -> str:
    return "\n\n".join(_blocks(results))


def _blocks(results: Mapping[str, Any]) -> Iterator[str]:
    parts = results["parts"]
    versions = {
        f"{k} {v}": 0 for p in parts.values() for k, v in p["environment"]["versions"].items()
    }
    yield f"On {'; '.join(machines(results))}. The Criteo-shaped rows are synthetic."
    yield ", ".join(versions) + "."
    for title, runs in timings(results).items():
        header = ["", "seconds", "/ first row", "cores busy", "peak MB", "runs"]
        yield _table(title, header, (_timing_row(run, runs[0]) for run in runs))
    for entry in entries_of(results, "table"):
        header = ["", *next(iter(entry["rows"].values()))]
        rows = ([name, *(f"{v:,.1f}" for v in row.values())] for name, row in entry["rows"].items())
        yield _table(entry["title"], header, rows)
    yield from (entry["text"] for entry in entries_of(results, "note"))
    if checks := entries_of(results, "check"):
        rows = ([c["claim"], "yes" if c["passed"] else "NO", c["detail"]] for c in checks)
        yield _table("Agreement", ["", "holds", "detail"], rows)
    if targets := entries_of(results, "target"):
        rows = ([t["claim"], f"{t['value']:.2f}", t["bound"], t["verdict"]] for t in targets)
        yield _table("Targets", ["ratio", "measured", "target", "verdict"], rows)
    for name, part in parts.items():
        if part["state"] != "complete":
            yield f"**The part `{name}` is incomplete:** {part['state']}"


def _timing_row(run: Entry, first: Entry) -> list[str]:
    repeats = run.get("repeats", [run["seconds"]])
    spread = f" ({min(repeats):.1f} to {max(repeats):.1f})" if len(repeats) > 1 else ""
    return [
        run["name"],
        f"{run['seconds']:,.1f}{spread}",
        f"{run['seconds'] / first['seconds']:.2f}",
        f"{run['cpu_seconds'] / run['seconds']:.2f}",
        f"{run['peak_mb']:,}",
        str(len(repeats)),
    ]


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([f"### {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:]])
