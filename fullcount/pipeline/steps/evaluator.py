"""The steps after the Trainer: the Evaluator and the Pusher."""

from dataclasses import replace
from pathlib import Path

from fullcount.data.column_formats import ColumnFormats, differing, from_stored
from fullcount.data.examples import open_examples
from fullcount.data.manifest import read_manifest, write_manifest
from fullcount.data.related.examples import joined_now
from fullcount.data.related.plan import JoinPlan
from fullcount.errors import InputError, notify, quote
from fullcount.evaluation.evaluator import EvaluationJob, evaluate
from fullcount.evaluation.labels import Labeller, labeller_of
from fullcount.evaluation.models import JOINED_AGAIN, TreeScorer, open_model
from fullcount.evaluation.slices import TEST, Splits
from fullcount.features.plan import Plan
from fullcount.model.publishing import publish
from fullcount.model.tree_model import join_plan
from fullcount.model.versions import checked_listing
from fullcount.pipeline.artifact import write_evaluation
from fullcount.pipeline.settings import ALREADY_TRANSFORMED, EvaluatorSettings, PusherSettings
from fullcount.pipeline.step import Execution
from fullcount.storage.digests import digest_of
from fullcount.storage.files import copy_tree, link_or_copy
from fullcount.storage.layout import JUDGED_FOLDER, graph_in, plan_in, serving_folder
from fullcount.storage.paths import location_of


def evaluator(settings: EvaluatorSettings, execution: Execution) -> None:
    """Measures a model by slice, beside its baseline, and blesses it if it passes the gate."""
    for source in execution.inputs["examples"]:
        if not source.is_table:
            raise InputError(f"{source.uri} holds {source.payload}. Use stock Evaluator for these.")
    spans = [open_examples(artifact.uri) for artifact in execution.inputs["examples"]]
    splits, options = Splits(spans, settings.example_splits), settings.options
    folder = Path(execution.inputs["model"][0].uri).absolute()
    if isinstance(model := open_model(folder, options.output), TreeScorer):
        labeller = _for_trees(settings, model, splits, execution.work_dir / "graph")
    else:
        labeller = _for_run_fn(settings, execution.input_folder("transform_graph"), splits)
    if (labeller.plan or labeller.graph) and any(s.details.get("is_transformed") for s in spans):
        raise InputError(ALREADY_TRANSFORMED)
    baseline, model_run = map(execution.input_folder, ("baseline_model", "model_run"))
    # A refit model has learned the eval rows, so the one that it was grown from stands in for it.
    if baseline and (judged := serving_folder(baseline) / JUDGED_FOLDER).is_dir():
        baseline = judged
    fault = settings.baseline_fault
    try:
        splits = _with_features_of(baseline, splits, execution) if baseline else splits
    except InputError as error:
        baseline, fault = None, str(error)
    earlier = open_examples(uri) if (uri := execution.input_folder("baseline_examples")) else None
    job = EvaluationJob(options, splits, model, labeller, baseline, fault, model_run, earlier)
    ledger, result = evaluate(job, execution.parallelism, execution.work_dir)
    (evaluation,), (blessing,) = execution.outputs["evaluation"], execution.outputs["blessing"]
    write_evaluation(evaluation, blessing, result)
    write_manifest(evaluation.uri, ledger, {"metrics": result["metrics"]})
    for note in result["notes"]:
        notify(note)


def _with_features_of(baseline: Path, splits: Splits, execution: Execution) -> Splits:
    """An earlier run may have chosen other features of the related tables, or defined them anew."""
    if not (whole := join_plan(baseline)):
        return splits
    used = whole.only(open_model(baseline, None).columns)
    now = {
        table.name: table.definition for table in JoinPlan.among(splits.spans[-1].details).tables
    }
    redefined = [t for t in used.tables if t.name in now and t.definition != now[t.name]]
    if redefined:
        renamed = [t.with_prefix(JOINED_AGAIN) if t in redefined else t for t in used.tables]
        used = replace(used, tables=renamed)
    if not (plan := used.only(splits.lacking(list(used.feature_formats)))).tables:
        return splits
    try:
        return _joined(plan, splits, execution)
    except InputError:
        if redefined:
            raise
        return splits  # The evaluation then says what the baseline lacks.


def _joined(plan: JoinPlan, splits: Splits, execution: Execution) -> Splits:
    spans = []
    for number, span in enumerate(splits.spans):
        paths = JoinPlan.among(span.details).paths
        moved = plan.with_paths({name: paths[name] for name in plan.paths if name in paths})
        names = [name for name in span.splits if name in (*splits.eval_names, TEST)]
        folder = execution.work_dir / f"baseline-{number}"
        spans.append(joined_now(span, names, moved, execution.parallelism, folder))
    return Splits(spans, splits.eval_names)


def _for_trees(
    settings: EvaluatorSettings, model: TreeScorer, splits: Splits, scratch: Path
) -> Labeller:
    trees = model.predictor.model
    if settings.label not in (None, label := trees.target.label):
        raise InputError(f"Evaluator label: the model predicts {quote(label)}. Remove it.")
    if settings.options.output is not None:
        raise InputError("evaluation.output: only a run_fn's model has several. Remove it.")
    return labeller_of(model.predictor, _conversions(trees.formats, splits), scratch)


def _for_run_fn(settings: EvaluatorSettings, transform: Path | None, splits: Splits) -> Labeller:
    if not settings.label:
        raise InputError("Evaluator: a run_fn's model does not say what it predicts. Give `label`.")
    manifest, plan = transform and read_manifest(transform), plan_in(transform)
    details = manifest.details if manifest else {}
    formats = _conversions(from_stored(details.get("readings")), splits)
    if plan:
        return Labeller(settings.label, None, formats, Plan.load(plan, derives=False))
    care = details.get("label_care")
    return Labeller(settings.label, None, formats, None, graph_in(transform), care)


def _conversions(trained: ColumnFormats | None, splits: Splits) -> ColumnFormats:
    shared = {name: column for name, column in splits.formats.items() if name in (trained or {})}
    return differing(trained or {}, shared)


def pusher(settings: PusherSettings, execution: Execution) -> None:
    """Publishes a blessed model as the next numbered version."""
    (model,), (pushed,) = execution.inputs["model"], execution.outputs["pushed_model"]
    verdicts = (execution.inputs.get(key, ()) for key in ("model_blessing", "infra_blessing"))
    is_refused = any(v.custom.get("blessed") != 1 for artifacts in verdicts for v in artifacts)
    if is_refused or settings.is_held_back:
        if is_refused:
            notify("The model is not blessed, so it is not pushed.")
        pushed.custom["pushed"] = 0
        return
    version = publish(Path(model.uri), location_of(settings.to), settings.name)
    source = serving_folder(model.uri)
    copy_tree(source, Path(pushed.uri), link_or_copy)
    pushed.custom |= {
        "pushed": 1,
        "pushed_destination": str(version),
        "pushed_version": version.name,
        "pushed_digest": digest_of(checked_listing(version)),
    }
