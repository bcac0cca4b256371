"""What a part finds, in the form that the results file stores."""

from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.suite.bench import Run

OURS = "fullcount"
MISSED = "MISSED"

Entry = dict[str, Any]
Entries = Iterator[Entry]


def timing(title: str, name: str, run: Run) -> Entry:
    """One row of the table `title`, whose first row the others are compared with."""
    return {"kind": "timing", "title": title, "name": name, **run.figures}


def table(title: str, rows: Mapping[str, Mapping[str, Any]]) -> Entry:
    return {"kind": "table", "title": title, "rows": rows}


def check(claim: str, passed: Any, detail: str = "") -> Entry:
    return {"kind": "check", "claim": claim, "passed": bool(passed), "detail": detail}


def note(text: str) -> Entry:
    return {"kind": "note", "text": text}


def target(
    claim: str,
    value: float,
    *,
    least: float | None = None,
    most: float | None = None,
    applies: bool = True,
) -> Entry:
    """A ratio and its bound. It `applies` at the sizes and workers that the bound was set for."""
    met = (least is None or value >= least) and (most is None or value <= most)
    return {
        "kind": "target",
        "claim": claim,
        "value": round(value, 3),
        "bound": f"at least {least:g}" if most is None else f"at most {most:.3g}",
        "verdict": ("met" if met else MISSED) if applies else "set for another size",
    }


def rows_text(rows: int) -> str:
    if rows < 1000:
        return f"{rows} rows"
    unit, suffix = (10**6, "M") if rows >= 10**6 else (1000, "k")
    return f"{rows / unit:g}{suffix} rows"
