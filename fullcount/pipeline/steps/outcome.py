"""ExampleGen for an `outcome`: makes the rows and their labels from events, then splits them."""

from dataclasses import asdict
from pathlib import Path

from fullcount.data.ingest.run import ingest
from fullcount.data.manifest import read_manifest, write_manifest
from fullcount.data.related.outcome import labelled_rows
from fullcount.data.related.planning import Inspector, with_clocks
from fullcount.data.related.settings import MOMENT
from fullcount.engine import Counts, Ledger
from fullcount.errors import refuse
from fullcount.pipeline.settings import OutcomeSettings
from fullcount.pipeline.step import Execution
from fullcount.read_options import ReadOptions

_ENTITY = "it names the entity, whose own labels a model would memorise"
_MOMENT = "a model is used at later moments than it learned"


def outcome_gen(settings: OutcomeSettings, execution: Execution) -> None:
    (examples,), outcome, table = execution.outputs["examples"], settings.outcome, settings.table
    refuse("", [*settings.ingest.problems(), *settings.ingest.time_problems()])
    where, uri = (execution.parallelism, execution.work_dir / "outcome"), Path(examples.uri)
    inspector = Inspector(*where)
    plan, sample = inspector.inspect(f"tables.{outcome.table}", table)
    plan = with_clocks(plan, sample, str(table.time), plan.formats)
    rows = labelled_rows(plan, outcome, inspector.readers, *where)
    options = ReadOptions(types=dict.fromkeys(rows.text_columns, "string"))
    split = ingest(
        {"rows": rows.files},
        options,
        settings.ingest,
        uri,
        execution.parallelism,
        execution.work_dir,
        True,
    )
    # The rows are the table's, and not those of the files that they passed through.
    not_over = Counts(rows.counts.rows_in - rows.counts.rows_out, 0, rows.counts.rows_dropped)
    ledger, manifest = Ledger({table.path: split.total + not_over}), read_manifest(uri)
    assert manifest is not None
    unused = {name: _ENTITY for name, _ in outcome.keys(table)} | {MOMENT: _MOMENT}
    details = {**manifest.details, "outcome": asdict(outcome), "no_features": unused}
    write_manifest(uri, ledger, details, manifest.files)
    examples.declared["span"] = 0
