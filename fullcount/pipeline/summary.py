"""What the commands show of runs: a summary, the lineage, and how two runs differ."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fullcount.pipeline.artifact import EVALUATION_KEY, read_evaluation
from fullcount.pipeline.record import BASELINE_RUN, RunRecord, StepRecord, as_time
from fullcount.pipeline.step import REFIT
from fullcount.statistics import findings
from fullcount.storage.files import REPORTS_FOLDER
from fullcount.storage.locks import is_locked
from fullcount.storage.paths import Location

_NO_ROWS = {"rows_in": 0, "rows_out": 0, "rows_dropped": {}}
# Parameters that follow from others, and that no user sets.
_DERIVED = re.compile(
    "outputs|opaque_records|output_(data|file)_format|replaces_stock|baseline_fault|is_held_back"
)
# Parameters that follow from earlier runs, so that they always differ between runs.
_FROM_HISTORY = ("baseline_file", "known_partitions", "first_partitions")


def summarize(run: RunRecord, root: Location | None = None) -> dict[str, Any]:
    """The run as `fullcount run --json` prints it. `root` is its output, if that is known."""
    steps = run.steps.values()
    status = run.status or next((step.state for step in steps if not step.is_complete), "complete")
    if run.status == "running" and root and not is_locked(root):
        status = "interrupted"
    components = {step.step: _component(step, run, status) for step in steps}

    def values(key: str) -> list[Any]:
        return [value for step in steps for value in step.output_values(key)]

    summary: dict[str, Any] = {
        "run_id": run.run_id,
        "pipeline": run.pipeline,
        "status": status,
        "started": as_time(run.started).isoformat(timespec="seconds"),
        "seconds": run.seconds or sum(step.seconds for step in steps),
        "metrics": next(map(json.loads, values("metrics")), {}),
        "constant": next(map(json.loads, values("constant")), {}),
        "leaks": next(map(json.loads, values("leaks")), []),
        "findings": [finding for text in values(findings.KEY) for finding in json.loads(text)],
        "components": components,
        "cleaned": any(artifact.is_removed for artifact in run.artifacts),
    }
    if evaluators := [step for step in steps if any(step.output_values(EVALUATION_KEY))]:
        summary["evaluation"] = _evaluation(evaluators[-1])
    elif "Evaluator" in run.graph:
        summary["evaluation"] = None
    optional = {
        "pushed": next(reversed(values("pushed_destination")), None),
        "store": run.traffic,
        "error": run.error,
        "report": root and str(root / REPORTS_FOLDER / f"{run.run_id.replace(':', '-')}.html"),
    }
    return summary | {key: value for key, value in optional.items() if value}


def _component(step: StepRecord, run: RunRecord, run_status: str) -> dict[str, Any]:
    provenance, is_repeated = step.provenance, step.state == "cached"
    state = "complete" if step.is_complete else step.state
    read = {uri for uris in step.inputs.values() for uri in uris}
    producers = [
        name
        for name, other in run.steps.items()
        if any(output.uri in read for output in other.outputs.values())
    ]
    return {
        "state": "interrupted" if state == "running" and run_status != "running" else state,
        "seconds": step.seconds,
        "cached": is_repeated or bool(provenance and provenance.cached),
        "reason": "nothing changed" if is_repeated else provenance and provenance.reason,
        "upstream": run.graph.get(step.step, producers),
        **_ledger(step),
        "artifacts": {key: output.uri for key, output in step.outputs.items()},
    }


def _ledger(step: StepRecord) -> dict[str, Any]:
    """The counts of its examples if it wrote any, or else of the first output that has some."""
    if not (counted := [output for output in step.outputs.values() if "rows_in" in output.custom]):
        return {}
    counts = min(counted, key=lambda output: output.type != "Examples").custom
    in_json = ("rows_dropped", "odd_cells", "time_split", "tables")
    shown = (key for key in (*_NO_ROWS, "rows_offered", "rows_read", *in_json) if key in counts)
    ledger = {key: json.loads(counts[key]) if key in in_json else counts[key] for key in shown}
    for table in ledger.get("tables", {}).values():
        del table["files"]  # The lineage has them.
    return ledger


def _evaluation(step: StepRecord) -> dict[str, Any]:
    figures = read_evaluation(step.outputs["evaluation"].uri, *step.output_values(EVALUATION_KEY))
    if (run_id := step.properties.get(BASELINE_RUN)) or figures["baseline"]:
        # A model is not scored a second time to compare it with itself.
        metrics = {} if figures["baseline_fault"] else figures["metrics"]
        baseline = figures["baseline"] or {"rows": figures["rows"], "metrics": metrics}
        figures["baseline"] = {"run_id": run_id, **baseline}
    return figures


def lineage(run: RunRecord, root: Location | None = None) -> dict[str, Any]:
    """Which files, rows, code and settings made the run's artifacts."""
    steps = run.completed
    keys = {name: made.cache_key for name, step in steps.items() if (made := step.provenance)}
    keys = {name: key for name, key in keys.items() if not name.startswith(REFIT)}
    settings = {name: _chosen_settings(key.settings) for name, key in keys.items()}
    if REFIT + "Trainer" in run.graph and "Trainer" in settings:
        settings["Trainer"]["refit"] = True
    inputs = dict[str, Any]()
    for name in (name for name in keys if "examples" in steps[name].outputs):
        rows: Any = next(map(json.loads, steps[name].output_values("rows_by_file")), {})
        tables: Any = next(map(json.loads, steps[name].output_values("tables")), {})
        rows |= {path: n for table in tables.values() for path, n in table["files"].items()}
        for path, digest in keys[name].files.items():
            listed = {"path": path, "digest": digest, **rows.get(path, _NO_ROWS)}
            # An outcome's rows are made, so only the Join counts those of its table.
            is_made = "outcome" in keys[name].settings
            inputs |= {} if path in inputs or (is_made and "Join" in keys) else {path: listed}
    files = {p: digest for key in keys.values() for p, digest in {**key.files, **key.code}.items()}
    models = [step.outputs["model"].uri for step in steps.values() if "model" in step.outputs]
    return {
        "run_id": run.run_id,
        "model": models[-1] if models else None,
        "inputs": list(inputs.values()),
        "code": [{"path": p, "digest": digest} for p, digest in files.items() if p not in inputs],
        "settings": settings,
        "versions": {name: value for key in keys.values() for name, value in key.versions.items()},
        "components": summarize(run, root)["components"],
    }


def _chosen_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in sorted(settings.items()) if not _DERIVED.fullmatch(key)}


def differing_settings(lineages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each run, its values of the settings that differ among the runs that had the step."""
    runs = [
        {step: flat_settings(values) for step, values in run["settings"].items()}
        for run in lineages
    ]
    for steps, run in zip(runs, lineages, strict=True):
        if "Trainer" in steps:  # A run that stopped early has not read all its code.
            steps["code"] = {file["path"]: file["digest"][:8] for file in run["code"]}
    keys = dict.fromkeys((step, key) for steps in runs for step in steps for key in steps[step])
    differing = [
        (step, key)
        for step, key in keys
        if key not in _FROM_HISTORY
        and len({json.dumps(steps[step].get(key)) for steps in runs if step in steps}) > 1
    ]
    return [
        {f"{step}.{key}": steps[step].get(key) for step, key in differing if step in steps}
        for steps in runs
    ]


def flat_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        value = json.loads(value) if (prefix, key) == ("", "features") else value
        is_nested = isinstance(value, Mapping)
        flat |= flat_settings(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def compare(runs: Sequence[RunRecord], root: Location) -> dict[str, Any]:
    """Two runs side by side. Each figure is a pair, with null where a run has none."""
    summaries, lineages = [summarize(run, root) for run in runs], [*map(lineage, runs)]
    evaluations = [summary.get("evaluation") or {} for summary in summaries]
    first, second = ({file["path"]: file["digest"] for file in run["inputs"]} for run in lineages)
    ledgers = [summary["components"].get("ExampleGen", {}) for summary in summaries]
    slices = [{json.dumps(s["slice"]): s for s in run.get("slices", ())} for run in evaluations]
    metrics = [
        evaluation.get("metrics") or summary["metrics"]
        for evaluation, summary in zip(evaluations, summaries, strict=True)
    ]
    return {
        "runs": [run.run_id for run in runs],
        **{key: [summary[key] for summary in summaries] for key in ("status", "started")},
        "blessed": [evaluation.get("blessed") for evaluation in evaluations],
        "data": {
            "files": [len(first), len(second)],
            **{key: [ledger.get(key) for ledger in ledgers] for key in ("rows_in", "rows_out")},
            "added": [path for path in second if path not in first],
            "removed": [path for path in first if path not in second],
            "changed": [path for path in first if second.get(path, first[path]) != first[path]],
        },
        "settings": _paired(differing_settings(lineages)),
        "metrics": _paired(metrics),
        "constant": _paired([summary["constant"] for summary in summaries]),
        "test": _paired([(run.get("test") or {}).get("metrics", {}) for run in evaluations]),
        "slices": [
            {
                "slice": json.loads(name),
                "rows": [side and side["rows"] for side in pair],
                "metrics": _paired([side["metrics"] if side else {} for side in pair]),
            }
            for name, pair in _paired(slices).items()
        ],
    }


def _paired(sides: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for side in sides for key in side)
    return {key: [side.get(key) for side in sides] for key in keys}
