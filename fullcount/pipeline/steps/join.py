"""Join: adds to each example what the related tables held at its moment."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fullcount.data.column_formats import with_all_digits
from fullcount.data.derived_columns import Derivation
from fullcount.data.examples import Examples, open_examples
from fullcount.data.ingest.copies import refuse_repeated_files
from fullcount.data.ingest.time_split import NO_TIME
from fullcount.data.readers.bad_rows import save_quarantine
from fullcount.data.readers.planning import check_expected_rows
from fullcount.data.related import matching, planning
from fullcount.data.related.examples import ExampleRows
from fullcount.data.related.join import Match, join_rows, partition_tables
from fullcount.data.related.keys import key_kind
from fullcount.data.related.own_label import OwnLabelCheck
from fullcount.data.related.partitioning import PartitionedTable
from fullcount.data.related.plan import JoinPlan, TablePlan
from fullcount.data.related.planning import Inspector, Sample
from fullcount.data.related.settings import Outcome, duration_of, paths_of
from fullcount.data.sampling import sample_rows
from fullcount.errors import InputError, naming, notify, require_known
from fullcount.features.history import with_history
from fullcount.pipeline.settings import JoinSettings
from fullcount.pipeline.step import Execution
from fullcount.pipeline.steps.join_choice import FeatureChooser
from fullcount.storage.mirror import address


def join(settings: JoinSettings, execution: Execution) -> None:
    examples, (output,) = (
        open_examples(execution.inputs["examples"][0].uri),
        execution.outputs["examples"],
    )
    if examples.formats is None or "join" in examples.details:
        raise InputError(f"Join: {examples.uri} must come from fullcount's ExampleGen.")
    rows, where = (
        ExampleRows(examples, examples.splits),
        (execution.parallelism, execution.work_dir),
    )
    inspector = Inspector(*where)
    if judged := execution.input_folder("judged_examples"):
        plan = JoinPlan.from_stored(open_examples(judged).details["join"])
        plan = plan.with_paths(paths_of(settings.tables))
        tables, inner = partition_tables(plan.only(plan.chosen).tables, {}, *where)
    else:
        plan, sample = propose(settings, examples, inspector)
        tables, _ = partition_tables(plan.tables, inspector.readers, *where)
        inner = inspector.matches
        _check_tables(
            [*tables, *(table for match in inner for table in match.tables)],
            inspector,
            Path(output.uri),
        )
        plan = replace(plan, chosen=FeatureChooser(settings, plan, tables, sample, *where).chosen())
    joined = join_rows(
        rows.for_join(plan), tables, plan.chosen, execution.parallelism, execution.work_dir / "rows"
    )
    matches = [Match(tables, joined), *inner]
    matching.refuse_unmatched(matches)
    matching.note_stale_tables(matches[0])
    plan = replace(plan, matched=matching.matched_shares(matches))
    details = {"join": plan.stored_form(), "tables": matching.describe_tables(matches)}
    rows.write(joined, plan, details, Path(output.uri), *where)
    output.declared["span"] = execution.inputs["examples"][0].declared.get("span", 0)


def propose(
    settings: JoinSettings, examples: Examples, inspector: Inspector
) -> tuple[JoinPlan, Sample]:
    """A plan with every feature that may be of use, and a sample of the training rows."""
    details, formats = examples.details, examples.formats or {}
    time: Any = settings.time or (details.get("time_split") or {}).get("column")
    outcome = Outcome(**details["outcome"]) if "outcome" in details else None
    keys = [name for table in settings.tables.values() for keys in table.by for name, _ in keys]
    has_events = any(table.time for table in settings.tables.values())
    if has_events:
        if time is None:
            raise InputError("Join: a table with a `time` needs that of the rows. Give `time`.")
        require_known(time, formats, "input.time: the data has no column {}")
        planning.require_times("input.time", time, formats)
        keys.append(time)
    joining = [name for name in dict.fromkeys(keys) if name in formats]
    row_formats = {name: with_all_digits(formats[name]) for name in joining}
    train = ExampleRows(examples, ["train" if "train" in examples.splits else examples.splits[0]])

    def sample_of(names: Sequence[str]) -> Sample:
        rows, total = sample_rows(train.chain, names, inspector.parallelism, inspector.work_dir)
        return Sample(rows, {**formats, **row_formats}, total)

    read = list(dict.fromkeys([*joining, *{str(settings.label)} & formats.keys()]))
    rows, tables = sample_of(read or [*formats][:1]), []
    derivation = Derivation.from_stored(details.get("derivation"))
    check_own_label = OwnLabelCheck(str(settings.label), time, formats, derivation, sample_of)
    horizon = duration_of(outcome.within) if outcome else None
    named = [*settings.keep, *settings.ignore]
    for name, table in settings.tables.items():
        plan, sample = inspector.inspect(f"tables.{name}", table)
        planning.check_keys(plan, sample, rows)
        if table.time:
            plan = planning.with_clocks(plan, sample, time, formats)
            last_moment = int(rows.keyed.moments(time, plan).max(initial=NO_TIME))
            with naming(f"{plan.key}: {table.path}"):
                plan = with_history(plan, sample, rows, last_moment, horizon, named)
            plan = planning.with_float_amounts(plan, _read_by_sql(inspector, plan, outcome))
            planning.note_days(plan, rows, time)
            planning.check_hidden_dates(plan, sample)
        elif time in formats and key_kind(formats[time]) == "times":
            plan = planning.without_later_dates(plan, sample, time, sample_of)
        if not outcome and settings.label in formats:
            sql = inspector.readers[plan.key].sql
            check_own_label(plan, sample, sql, _is_the_input(inspector, plan, examples))
        tables.append(plan)
    planning.refuse_clashes(tables, formats)
    stored = derivation.stored_form(joining)
    return JoinPlan(tables, time if has_events else None, row_formats, stored, outcome), rows


def _read_by_sql(inspector: Inspector, plan: TablePlan, outcome: Outcome | None) -> list[str]:
    names = inspector.readers[plan.key].sql.sources()
    if outcome and outcome.table == plan.name:
        from fullcount.data.sql import compiled

        names += compiled("outcome.value", outcome.value, plan.formats, is_aggregate=True).columns
    return names


def _is_the_input(inspector: Inspector, plan: TablePlan, examples: Examples) -> bool:
    files = examples.manifest.ledger.files if examples.manifest else {}
    return any(unit.source in files for unit in inspector.readers[plan.key].dataset.units)


def _check_tables(tables: Sequence[PartitionedTable], inspector: Inspector, uri: Path) -> None:
    """As ExampleGen checks the input."""
    for table in tables:
        plan, dataset = table.plan, inspector.readers[table.plan.key].dataset
        with naming(plan.key):
            check_expected_rows(plan.table.options, table.ledger, plan.table.path)
            refuse_repeated_files(dataset, table.ledger)
        if dataset.quarantine:
            save_quarantine(dataset.quarantine, path := uri / f"_quarantine-{plan.name}.jsonl")
            notify(f"The malformed rows of {plan.key} are saved in {address(path)}.")
