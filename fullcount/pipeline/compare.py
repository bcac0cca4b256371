"""How runs differ: in their data, settings, metrics and slices."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fullcount.pipeline.history import History

# These follow from earlier runs or from a run's place, and are no one's choice.
_NOT_CHOSEN = ("baseline_file", "known_partitions")


def differing_settings(lineages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each run, its values of those settings that are not the same in all that had the step."""
    steps = [{name: _flat(own) for name, own in run["settings"].items()} for run in lineages]
    for own, run in zip(steps, lineages, strict=True):
        if "Trainer" in own:  # A run that stopped early has not read all its code.
            own["code"] = {file["path"]: file["digest"][:8] for file in run["code"]}
    keys = dict.fromkeys((name, key) for own in steps for name in own for key in own[name])
    differing = [
        (name, key)
        for name, key in keys
        if key not in _NOT_CHOSEN
        and len({json.dumps(own[name].get(key)) for own in steps if name in own}) > 1
    ]
    return [
        {f"{name}.{key}": own[name].get(key) for name, key in differing if name in own}
        for own in steps
    ]


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in settings.items():
        value = json.loads(value) if (prefix, key) == ("", "features") else value
        is_nested = isinstance(value, Mapping)
        found |= _flat(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return found


def compare(history: History, run_ids: Sequence[str]) -> dict[str, Any]:
    """Each figure is a pair, with null where a run has none."""
    summaries, lineages = ([*map(read, run_ids)] for read in (history.summary, history.lineage))
    judged = [summary.get("evaluation") or {} for summary in summaries]
    first, second = ({file["path"]: file["digest"] for file in own["inputs"]} for own in lineages)
    read = [summary["components"].get("ExampleGen", {}) for summary in summaries]
    slices = [{json.dumps(own["slice"]): own for own in run.get("slices", ())} for run in judged]
    metrics = [run.get("metrics") or s["metrics"] for run, s in zip(judged, summaries, strict=True)]
    return {
        "runs": list(run_ids),
        **{key: [summary[key] for summary in summaries] for key in ("status", "started")},
        "blessed": [run.get("blessed") for run in judged],
        "data": {
            "files": [len(first), len(second)],
            **{key: [own.get(key) for own in read] for key in ("rows_in", "rows_out")},
            "added": [path for path in second if path not in first],
            "removed": [path for path in first if path not in second],
            "changed": [path for path in first if second.get(path, first[path]) != first[path]],
        },
        "settings": _paired(differing_settings(lineages)),
        "metrics": _paired(metrics),
        "test": _paired([(run.get("test") or {}).get("metrics", {}) for run in judged]),
        "slices": [
            {
                "slice": json.loads(name),
                "rows": [own and own["rows"] for own in pair],
                "metrics": _paired([own["metrics"] if own else {} for own in pair]),
            }
            for name, pair in _paired(slices).items()
        ],
    }


def _paired(sides: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {key: [side.get(key) for side in sides] for own in sides for key in own}
