"""Results as text tables."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fullcount.evaluation.gate import slice_name
from fullcount.evaluation.options import OWN_METRICS
from fullcount.pipeline.step import REFIT

_CELL_CHARACTERS = 24
_LISTED_SETTINGS, _LISTED_CHANGES, _LISTED_FILES = 6, 10, 20
_VERDICTS = {True: "blessed", False: "not blessed", None: ""}
_LOSSES = ("logloss", "rmse")
_MAIN_METRICS = ("auc", "logloss", "accuracy", "rmse", "mae", "r2", *OWN_METRICS)


def run_table(summary: Mapping[str, Any]) -> str:
    components = summary["components"]
    judged = [step for name, step in components.items() if not name.startswith(REFIT)]
    details = {"odd_cells": _odd_cells_table, "time_split": _splits_table, "tables": _related_table}
    tables = [make(step[key]) for key, make in details.items() for step in judged if step.get(key)]
    return "\n\n".join([_steps_table(components), *tables, "\n".join(_result_lines(summary))])


def _steps_table(components: Mapping[str, Any]) -> str:
    rows = []
    for name, component in components.items():
        seconds, rows_in = component["seconds"], component.get("rows_in")
        dropped = component.get("rows_dropped", {})
        counts = [rows_in, component.get("rows_out"), rows_in and sum(dropped.values())]
        rate = number(round(rows_in / seconds)) if rows_in and seconds else ""
        speed = ["cached", ""] if component["cached"] else [f"{seconds:.1f}", rate]
        rows.append([name, *map(number, counts), *speed, _reasons(dropped)])
    header = ["component", "rows in", "rows out", "dropped", "seconds", "rows/s", "why dropped"]
    return table(header, rows, left={0, 6})


def _reasons(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def _odd_cells_table(odd_cells: Mapping[str, Any]) -> str:
    rows = [
        [printable(name), number(odd["count"]), f"{odd['file']}, {odd['place']}"]
        for name, odd in odd_cells.items()
    ]
    return table(["column", "odd cells", "the first"], rows, left={0, 2})


def _splits_table(by_time: Mapping[str, Any]) -> str:
    rows = []
    for split in by_time["splits"]:
        span = [str(split["from"]), str(split["to"])] if split["rows"] else ["", ""]
        rows.append([split["split"], number(split["rows"]), *span])
    header = [f"split by {printable(by_time['column'])}", "rows", "from", "to"]
    return table(header, rows, left={0, 2, 3})


def _result_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    evaluation = summary.get("evaluation") or {}
    if summary["metrics"]:
        yield f"eval: {_metrics(summary)}"
    if constant := summary["constant"] or evaluation.get("constant"):
        yield f"constant: {_metrics({'metrics': constant})}"
    if evaluation:
        yield from _verdict_lines(evaluation)
    for name, component in summary["components"].items():
        if model := component["artifacts"].get("model"):
            yield f"{'refit on all rows' if name.startswith(REFIT) else 'model'}: {model}"
    if "pushed" in summary:
        yield f"pushed: {summary['pushed']}"
    if store := summary.get("store"):
        read, written = (f"{store[key] / 1e6:,.1f} MB" for key in ("bytes_read", "bytes_written"))
        yield f"store: {store['requests']:,} requests, {read} read, {written} written"
    yield f"run: {summary['run_id']} ({_status(summary)})"
    yield from (f"{key}: {summary[key]}" for key in ("error", "report") if key in summary)


def _related_table(tables: Mapping[str, Any]) -> str:
    rows = []
    for name, related in tables.items():
        counts = [printable(name), number(related["rows_in"]), _reasons(related["rows_dropped"])]
        for key in related["by"]:
            columns = printable(", ".join(key["columns"]) or "(all)", 48)
            rows.append([*counts, columns, number(key["without_key"]), f"{key['matched']:.1%}"])
            counts = [""] * len(counts)
    header = ["table", "rows", "dropped", "by", "without the key", "rows that match"]
    return table(header, rows, left={0, 2, 3})


def _verdict_lines(evaluation: Mapping[str, Any]) -> Iterator[str]:
    baseline, test = evaluation["baseline"], evaluation["test"]
    if baseline and baseline["metrics"]:
        run = f" (run {baseline['run_id']})" if baseline["run_id"] else ""
        yield f"baseline: {_metrics(baseline)}{run}"
        if baseline["rows"] < evaluation["rows"]:
            compared = _metrics({"metrics": evaluation["compared"]})
            yield f"this model, on the same {baseline['rows']:,} rows: {compared}"
    if test and test["metrics"]:
        yield f"test: {_metrics(test)}"
    if test and test.get("constant"):
        yield f"constant, on test: {_metrics({'metrics': test['constant']})}"
    yield from verdict_line(evaluation)


def verdict_line(evaluation: Mapping[str, Any]) -> Iterator[str]:
    if evaluation["blessed"] is None:
        return
    checks = evaluation["checks"]
    passed = f"{checks - len(evaluation['failures']):,} of {checks:,} checks passed"
    passed = passed if checks else "no threshold applied"
    slices = f", {len(evaluation['slices']):,} slices" if evaluation["slices"] else ""
    yield f"gate: {'' if evaluation['blessed'] else 'not '}blessed ({passed}{slices})"


def runs_table(
    summaries: Sequence[Mapping[str, Any]],
    settings: Sequence[Mapping[str, Any]],
    in_use: str | None,
) -> str:
    """`settings` has each run's values of those that differ between the runs."""
    rows = []
    for summary, differing in zip(summaries, settings, strict=True):
        components = summary["components"].values()
        rows.append(
            [
                summary["run_id"],
                summary["started"][:19].replace("T", " "),
                _status(summary) + (", in use" if summary["run_id"] == in_use else ""),
                f"{summary['seconds']:.1f}",
                number(next((c["rows_in"] for c in components if "rows_in" in c), None)),
                f"{sum(c['cached'] for c in components)}/{len(components)}",
                number(len(summary["findings"])),
                _metrics(summary),
                _metrics(
                    {"metrics": {k: v for k, v in summary["constant"].items() if k in _LOSSES}}
                ),
                _settings(differing),
            ]
        )
    header = ["run", "started (UTC)", "status", "seconds", "rows", "cached", "findings", "eval"]
    header += ["constant", "settings that differ" * any(settings)]
    return table(header, rows, left={0, 1, 2, 7, 8, 9})


def _settings(settings: Mapping[str, Any]) -> str:
    shown = [
        f"{printable(key.partition('.')[2].rpartition('/')[2], 40)}={_setting(value)}"
        for key, value in settings.items()
        if value is not None
    ]
    more = [f"{len(rest)} more"] if (rest := shown[_LISTED_SETTINGS:]) else []
    return ", ".join(shown[:_LISTED_SETTINGS] + more)


def _setting(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "" if value is None else printable(text, 40)


def _status(summary: Mapping[str, Any]) -> str:
    return summary["status"] + ", cleaned" * summary["cleaned"]


def main_metrics(metrics: Mapping[str, Any]) -> list[str]:
    return [key for key in metrics if key in _MAIN_METRICS]


def _metrics(summary: Mapping[str, Any]) -> str:
    shown = main_metrics(summary["metrics"])
    return ", ".join(f"{key} {number(summary['metrics'][key])}" for key in shown)


def comparison_lines(comparison: Mapping[str, Any]) -> Iterator[str]:
    data = comparison["data"]
    rows: list[Any] = [
        ["status", *comparison["status"], ""],
        ["started (UTC)", *(time[:19].replace("T", " ") for time in comparison["started"]), ""],
        *[["gate", *map(_VERDICTS.get, comparison["blessed"]), ""]]
        * (comparison["blessed"] != [None, None]),
        *_section("data", {k.replace("_", " "): data[k] for k in ("files", "rows_in", "rows_out")}),
        *_heading(
            "settings that differ" if comparison["settings"] else "the settings are the same"
        ),
        *(
            [printable(k, 48), *map(_setting, pair), ""]
            for k, pair in comparison["settings"].items()
        ),
        *_section("eval metrics", comparison["metrics"]),
        *_section(
            "a constant on eval", {k: v for k, v in comparison["constant"].items() if k in _LOSSES}
        ),
        *_section("test metrics", comparison["test"]),
        *_slice_rows(
            comparison["slices"], "logloss" if "logloss" in comparison["metrics"] else "rmse"
        ),
    ]
    yield table(["", *comparison["runs"], "change"], rows, left={0})
    for change in (change for change in ("added", "removed", "changed") if data[change]):
        yield f"\nInput files {change}:"
        yield from (f"  {printable(path, 200)}" for path in data[change][:_LISTED_CHANGES])
        if rest := data[change][_LISTED_CHANGES:]:
            yield f"  {len(rest):,} more, listed by --json"


def _slice_rows(slices: Sequence[Mapping[str, Any]], metric: str) -> list[list[str]]:
    """A change counts by the root of its rows, so that chance in small slices does not lead."""

    def weight(entry: Mapping[str, Any]) -> float:
        pair = entry["metrics"].get(metric, [None])
        return -1 if None in pair else abs(pair[1] - pair[0]) * min(entry["rows"]) ** 0.5

    shown = sorted(slices, key=weight, reverse=True)[:_LISTED_CHANGES]
    pairs = {
        slice_name(entry["slice"]): entry["metrics"].get(metric, [None] * 2) for entry in shown
    }
    title = f"{metric} by slice"
    if len(slices) > _LISTED_CHANGES:
        title += f", {len(shown)} of {len(slices):,}"
    return _section(title, pairs)


def _heading(title: str) -> list[list[str]]:
    return [[""] * 4, [title.upper(), "", "", ""]]


def _section(title: str, pairs: Mapping[str, Sequence[Any]]) -> list[list[str]]:
    rows = [
        [printable(name, 48), *map(number, pair), _change(*pair)] for name, pair in pairs.items()
    ]
    return [*_heading(title), *rows] if rows else []


def _change(first: Any, second: Any) -> str:
    if first is None or second is None or first == second:
        return ""
    return f"{second - first:+,}" if isinstance(first, int) else f"{second - first:+.3g}"


def lineage_lines(lineage: Mapping[str, Any]) -> Iterator[str]:
    yield f"run: {lineage['run_id']}\nmodel: {lineage['model'] or 'none'}\n"
    inputs = lineage["inputs"]
    rows = [
        [printable(f["path"], 200), number(f["rows_in"]), number(f["rows_out"]), f["digest"]]
        for f in inputs[:_LISTED_FILES]
    ]
    if rest := inputs[_LISTED_FILES:]:
        totals = [number(sum(file[key] for file in rest)) for key in ("rows_in", "rows_out")]
        rows.append([f"{len(rest):,} more, listed by --json", *totals, ""])
    yield table(["input file", "rows in", "rows out", "digest"], rows, left={0, 3})
    if code := [[printable(file["path"], 200), file["digest"]] for file in lineage["code"]]:
        yield "\n" + table(["code or schema", "digest"], code, left={0, 1})
    for name, component in lineage["components"].items():
        counts = ""
        if "rows_in" in component:
            counts = f": {component['rows_in']:,} rows in, {component['rows_out']:,} out"
            counts += "".join(f", {n:,} {why}" for why, n in component["rows_dropped"].items())
        yield f"\n{name}{counts}"
        for key, value in lineage["settings"].get(name, {}).items():
            if value not in ([], {}, ""):
                yield printable(f"  {key}: {json.dumps(value, ensure_ascii=False)}", 200)
    yield "\n" + ", ".join(f"{name} {version}" for name, version in lineage["versions"].items())


def statistics_table(result: Mapping[str, Any]) -> str:
    numbers = ("missing", "min", "max", "mean", "std", "unique")
    rows = [
        [
            printable(name, 2 * _CELL_CHARACTERS) + ("*" if "approximate" in column else ""),
            column["type"],
            *(number(column.get(key)) for key in numbers),
            ", ".join(
                f"{printable(value)} ({count:,})" for value, count in column.get("top", [])[:2]
            ),
        ]
        for name, column in result["columns"].items()
    ]
    dropped = "".join(f", {n:,} dropped as {why}" for why, n in result["rows_dropped"].items())
    files = f"{len(result['files']):,} file" + "s" * (len(result["files"]) != 1)
    lines = [f"{result['rows']:,} rows in {files}{dropped}", ""]
    lines.append(table(["column", "type", *numbers, "top"], rows, left={0, 1, 8}))
    if any("approximate" in column for column in result["columns"].values()):
        lines += ["", "* Quantiles, top values or the distinct count are approximate: see --json."]
    return "\n".join(lines)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: set[int]) -> str:
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[index]) if index in left else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in table
    )


def number(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"


def printable(text: str, width: int = _CELL_CHARACTERS) -> str:
    """Data must not move the cursor or break the line."""
    shown = text if text.isprintable() and text else repr(text)
    return shown if len(shown) <= width else f"{shown[: width - 3]}..."
