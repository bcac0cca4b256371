"""Writes a report: one HTML file that holds its data, styles and script, and loads nothing else."""

import base64
import hashlib
import html
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from fullcount import __version__
from fullcount.credentials import redacted, without_credentials
from fullcount.data.manifest import MANIFEST_NAME, read_manifest
from fullcount.engine import Ledger
from fullcount.errors import InputError, LedgerError
from fullcount.pipeline.config import Config
from fullcount.pipeline.step import REFIT
from fullcount.report.features import describe_splits
from fullcount.report.masking import Mask
from fullcount.report.weaknesses import find_weaknesses
from fullcount.statistics.files import read_statistics
from fullcount.storage.layout import SERVING_FOLDER, STATISTICS_FILE, split_folders
from fullcount.storage.locations import written_to
from fullcount.storage.mirror import fetched
from fullcount.storage.paths import StrPath

_REPORT_VERSION = 1
# The artifacts that hold statistics, by output key.
_STAGES = {"statistics": "Input", "post_transform_stats": "After Transform"}
# The module that writes it loads Numba.
_SIGNATURE = "signature.json"
_MODEL_FILES = (MANIFEST_NAME, _SIGNATURE)
# Each script may use those before it.
_SCRIPTS = (
    *("numbers", "dom", "charts", "flow", "features", "model", "run", "slices", "evaluation"),
    *("thresholds", "drivers", "weaknesses", "summary", "monitoring", "main"),
)
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="fullcount {release}">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<noscript>This report is drawn by a script inside the file. Allow JavaScript to see it.</noscript>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def write_run_report(
    summary: Mapping[str, Any],
    lineage: Mapping[str, Any],
    path: StrPath,
    config: Config | None = None,
) -> None:
    """Writes the page of a run in any state. It says which artifacts it could not read.

    Args:
        config: It says which columns are ignored, even if the run ended before it used that.
    """
    statistics, model, notes = {}, None, []
    for name, component in summary["components"].items():
        for key, folder in () if name.startswith(REFIT) else component.get("artifacts", {}).items():
            try:
                if key in _STAGES:
                    local = fetched(folder, besides=lambda path: path.name != STATISTICS_FILE)
                    statistics[key] = _splits(local)
                elif key == "model":
                    model = _model_details(
                        fetched(folder, lambda path: path.name not in _MODEL_FILES)
                    )
            except (OSError, DecodeError, InputError, LedgerError):
                notes.append(f"{name}'s {key} is left out: {folder} is missing or damaged.")
    mask = Mask.of(statistics.get("statistics", {}), lineage.get("settings", {}), config)
    run, model = mask.summary(summary), model and mask.model(model)
    contents = {
        "run": run,
        "weaknesses": find_weaknesses(run.get("evaluation"), model),
        "lineage": {key: value for key, value in lineage.items() if key != "components"},
        # Pairs, since JavaScript reorders keys that look like numbers.
        "model": model and _with_importance_pairs(model),
        "stages": [
            {"name": _STAGES[key], **describe_splits(splits, mask.ignored)}
            for key, splits in statistics.items()
        ],
        "notes": notes,
    }
    _write_page(summary["pipeline"], contents, path)


def write_statistics_report(
    statistics: Any, ledger: Ledger, paths: Sequence[str], path: StrPath
) -> None:
    """Writes the page of a DatasetFeatureStatisticsList that was computed from `paths`."""
    contents = {
        "total": asdict(ledger.total),
        "lineage": {"inputs": [{"path": p, **asdict(c)} for p, c in ledger.files.items()]},
        "stages": [{"name": "Input", **describe_splits({"all": statistics.datasets[0]})}],
        "notes": [],
    }
    more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    first = redacted(str(paths[0]))
    _write_page(f"{Path(first).name or first}{more}", contents, path)


def write_evaluation_report(
    evaluation: Mapping[str, Any], title: str, input: str, path: StrPath
) -> None:
    """Writes the page of a model on the new rows in `input`."""
    masked = Mask({}, (), None).results({k: v for k, v in evaluation.items() if k != "notes"})
    contents = {"evaluation": {**evaluation, **masked}, "input": redacted(input)}
    _write_page(title, contents, path)


def write_backtest_report(backtest: Mapping[str, Any], path: StrPath) -> None:
    _write_page(backtest["pipeline"], {"backtest": backtest}, path)


def _with_importance_pairs(model: Mapping[str, Any]) -> dict[str, Any]:
    """Prefers importances by column. Older manifests have them only by feature."""
    shown = {key: value for key, value in model.items() if key != "column_importances"}
    importances = model.get("column_importances") or model.get("importances", {})
    return shown | {"importances": list(importances.items())}


def _splits(folder: Path) -> dict[str, Any]:
    """Each split's statistics over all its rows, with `train` first."""
    folders, splits = split_folders(folder) or {"all": folder}, {}
    for split in sorted(folders, key=lambda split: split != "train"):
        if slices := read_statistics(folders[split] / STATISTICS_FILE).datasets:
            splits[split] = slices[0]
    return splits


def _model_details(folder: Path) -> Mapping[str, Any] | None:
    if not folder.is_dir():
        raise FileNotFoundError(folder)
    manifest = read_manifest(folder)
    return {**_target(folder), **manifest.details} if manifest else None


def _target(folder: Path) -> dict[str, Any]:
    """What a tree model predicts. A run_fn's model does not say."""
    try:
        signature = json.loads((folder / SERVING_FOLDER / _SIGNATURE).read_text())
        label, classes = signature["label"], signature["classes"]
    except (OSError, ValueError, KeyError):
        return {}
    reading = (signature.get("readings") or {}).get(label, {})
    return {
        "label": label,
        "classes": classes,
        "positive": classes[signature.get("positive", 1)] if len(classes) == 2 else None,
        "is_boolean": reading.get("type") == "bool" and classes == [0, 1],
        "quantile": signature.get("quantile"),
    }


def _write_page(title: str, contents: Mapping[str, Any], path: StrPath) -> None:
    """Users' text travels only as JSON, and the script puts it only in text nodes."""
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    stored = {"version": _REPORT_VERSION, "release": __version__, "title": title, **contents}
    stored = without_credentials(stored)  # An earlier release's records may hold some.
    data = json.dumps(_finite(stored), separators=(",", ":"), default=str).replace("<", "\\u003c")
    parts = {"policy": policy, "style": style, "data": data, "script": script}
    page = _PAGE.format(release=__version__, title=html.escape(title), **parts)
    with written_to(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _finite(value: Any) -> Any:
    """JSON has no spelling for NaN or infinity, so they become text."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "-∞"
    return value
