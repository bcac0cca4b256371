"""`fullcount check` for related tables: runs the steps that read them, on samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fullcount.cli.sample import InputSample, take_sample
from fullcount.data.column_formats import stored_form
from fullcount.data.examples import Examples, ExamplesWriter, link_examples, open_examples
from fullcount.data.frames import write_frame
from fullcount.data.readers.dataset import Chain
from fullcount.data.related.matching import NoOverlap
from fullcount.data.related.settings import Table
from fullcount.data.sampling import sample_rows
from fullcount.engine import Counts, Ledger, Parallelism
from fullcount.errors import files_named, naming, notify
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.config import Config
from fullcount.pipeline.graph import graph_of
from fullcount.pipeline.step import Execution
from fullcount.read_options import ReadOptions
from fullcount.storage.layout import data_path

_JOINED_ROWS = 20_000


@dataclass
class TableCheck:
    """`lines` say what was read, and `details` are those of the joined examples."""

    config: Config
    work_dir: Path
    is_whole: bool = True
    lines: list[str] = field(default_factory=list)
    details: Mapping[str, Any] = field(default_factory=dict)
    _paths: dict[str, str] = field(default_factory=dict)

    def joined(self, rows: InputSample | None, derivation: Any) -> InputSample | None:
        """`rows`, or an outcome's, with the tables' features. None if the samples do not meet."""
        graph, tables = graph_of(self.config), self._sampled(self.config.related, "tables")
        making: Any = graph["ExampleGen"].settings
        joining: Any = graph["Join"].settings
        try:
            with files_named(self._paths):
                if rows is None:
                    # A sample may be too short for the splits.
                    ingest = replace(
                        making.ingest, shares={"train": 1}, periods=(), split_by_time=None, gap=None
                    )
                    table = tables[making.outcome.table]
                    examples = self._run(replace(making, table=table, ingest=ingest), {})
                else:
                    examples = self._as_examples(rows, derivation)
                time = joining.time or self.config.examples.split_by_time
                unranked = replace(joining, tables=tables, time=time, label=None)
                examples = self._run(
                    unranked, {"examples": [Artifact("Examples", str(examples.uri))]}
                )
        except NoOverlap:
            if self.is_whole:
                raise
            notify("The samples of the tables share no key or time, so only a run checks the rest.")
            return None
        self.details, formats = examples.details, examples.formats or {}
        chain = Chain([examples.dataset("train")])
        sample, total = sample_rows(chain, list(formats), Parallelism(), self.work_dir)
        is_whole = self.is_whole and len(sample) == total
        return InputSample(sample, "parquet", (), is_whole, formats, formats.keys())

    def _sampled(self, tables: Mapping[str, Table], key: str) -> dict[str, Table]:
        sampled = {}
        for name, table in tables.items():
            with naming(f"{key}.{name}"):
                sample = take_sample(table.path, table.options)
            self.lines.append(f"{key}.{name}: {sample.description}")
            self.is_whole &= sample.is_whole
            path = self.work_dir / f"table-{len(self._paths)}.parquet"
            self._paths[str(path)] = table.path
            write_frame(sample.rows, path, table.path)
            texts = {name: kind for name, kind in table.options.types.items() if kind == "string"}
            options = ReadOptions(types=texts, date_order=table.options.date_order)
            lookups = self._sampled(table.tables, f"{key}.{name}.tables")
            sampled[name] = replace(table, path=str(path), options=options, tables=lookups)
        return sampled

    def _as_examples(self, sample: InputSample, derivation: Any) -> Examples:
        rows = sample.rows.take(
            list(range(0, len(sample.rows), -(-len(sample.rows) // _JOINED_ROWS)))
        )
        self.is_whole &= sample.is_whole and len(rows) == len(sample.rows)
        with ExamplesWriter(self.work_dir / "rows.parquet", "parquet", rows.schema) as writer:
            writer.write(rows)
            parts = {str(data_path("", "train", 0, "parquet")): writer.close()}
        details = {
            "readings": stored_form(sample.formats(self.config.input.options)),
            "derivation": derivation.stored_form(),
        }
        ledger, uri = Ledger({"": Counts(len(rows), len(rows))}), self.work_dir / "rows"
        link_examples(uri, parts, ["train"], "parquet", ledger, details)
        return open_examples(uri)

    def _run(self, settings: Any, inputs: Any) -> Examples:
        folder = self.work_dir / type(settings).__name__
        outputs = {"examples": [Artifact("Examples", str(uri := folder / "examples"))]}
        settings.function()(settings, Execution(inputs, outputs, Parallelism(), folder / "work"))
        return open_examples(uri)
