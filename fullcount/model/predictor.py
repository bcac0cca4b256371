"""Scores raw rows with a tree model, through the transform it was trained behind."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import (
    ColumnFormat,
    ColumnFormats,
    with_all_digits,
    with_fractions,
)
from fullcount.data.conversion import converted
from fullcount.data.derived_columns import Derivation
from fullcount.data.feature_types import BY_CODE, BYTES, feature_type
from fullcount.data.periods import period_frequencies, periods_as_text
from fullcount.data.readers.dataset import BATCH_ROWS
from fullcount.data.related.settings import MOMENT
from fullcount.engine import parallelism
from fullcount.engine.kernels.columns import is_text, make_batch
from fullcount.errors import InputError, notify, quote
from fullcount.features.plan import is_far
from fullcount.imports import require_extra
from fullcount.model.frames import Columns, Outputs, frame_of, has_column
from fullcount.model.publishing import local_model
from fullcount.model.row_encoder import FLAGS, RowEncoder
from fullcount.model.tree_model import TreeModel, load_plan, unpack_transform
from fullcount.model.versions import checked_listing
from fullcount.storage.files import Scratch
from fullcount.storage.layout import serving_folder
from fullcount.storage.paths import StrPath

if TYPE_CHECKING:
    from fullcount.data.related.plan import JoinPlan
    from fullcount.model.joining import Joiner

# Inputs, features and scores, each of which is held in a few forms.
_CELLS_AT_ONCE = 2**22


class Predictor:
    """A Model artifact, a pushed version, or the last of those in a folder, ready to score.

    Threads may share one. Its pickle holds the model's files, so it works on any machine.

    Args:
        tables: By name, a path or a data frame to read in place of a related table of training.
        is_joined: The rows have the related tables' columns already, as examples do.

    Attributes:
        inputs: The raw columns that predictions depend on, each "int", "float" or "string".
        formats: How training read each of `inputs`. Empty if the model does not say.
        optional: The inputs that rows may lack. An outcome's moment is then the present.
    """

    def __init__(
        self,
        model_path: StrPath,
        threads: int = 0,
        tables: Mapping[str, Any] | None = None,
        *,
        is_joined: bool = False,
    ) -> None:
        self.folder, self._threads = serving_folder(local_model(model_path)).absolute(), threads
        self.listing = checked_listing(self.folder)
        self.model = TreeModel.load(self.folder, threads or parallelism.usable_cores())
        features = self.model.feature_set.columns
        self.plan, self.graph = load_plan(self.folder, features), None
        self._derivation = Derivation.from_stored(self.model.derivation)
        read = dict.fromkeys(features, "float")
        if self.plan:
            self.plan.load_vocabularies()
            self._derivation = self.plan.derivation
            read = {name: column.type for name, column in self.plan.columns.items()}
        elif graph := unpack_transform(self.folder, (scratch := Scratch()).path):
            require_extra("tfx", f"The model in {self.folder} has a transform graph, and so")
            from fullcount.tensorflow.transform.apply import SavedTransform

            self._scratch, self.graph = scratch, SavedTransform(graph, self.model.skips_filters)
            types = self.graph.input_types(features)
            read = {name: BY_CODE.get(kind, BYTES).name for name, kind in types.items()}
        stored, derivation = self.model.formats or {}, self._derivation
        self._derived = {
            n: _for_input(stored[n], read[n]) for n in read if n in derivation.expressions
        }
        self.inputs = {
            name: read.get(name) or (feature_type(stored[name].arrow_type) or BYTES).name
            for name in derivation.sources(read)
        }
        self.formats = {
            n: _for_input(stored[n], kind) for n, kind in self.inputs.items() if n in stored
        }
        for name, column_format in self.formats.items():
            if column_format.type == "float":
                self.formats[name] = replace(column_format, keeps_float32=True)
        # SQL and a graph were written for the types that training had.
        for name in () if self.graph else self.formats.keys() - derivation.formats.keys():
            self.formats[name] = with_fractions(self.formats[name])
        for name in derivation.huge_inputs & self.formats.keys():
            self._derived |= {name: self.formats[name]} if name in read else {}  # After the SQL.
            self.formats[name], self.inputs[name] = with_all_digits(self.formats[name]), "string"
        self.input_formats = {
            n: self.formats.get(n) or ColumnFormat(k) for n, k in self.inputs.items()
        }
        self._encoded_formats, self._tables, self._is_joined = self.input_formats, tables, is_joined
        self.joiner: Joiner | None = None
        self.optional = set[str]()
        if self.model.join and not is_joined:
            self._add_tables(self.model.join, tables or {})
        elif tables:
            raise InputError(f"The model in {self.folder} has no related tables to replace.")

    def _add_tables(self, plan: "JoinPlan", tables: Mapping[str, Any]) -> None:
        """The keys and the moment become inputs, in place of the features that they give."""
        from fullcount.model.joining import Joiner

        self.joiner = joiner = Joiner(plan, self.input_formats, tables)
        kept = {n: f for n, f in self.input_formats.items() if n not in plan.feature_formats}
        keys = {n: f for n, f in joiner.keys.formats.items() if n not in kept or f.is_huge}
        self.optional = {MOMENT} & {*kept, *keys} if plan.outcome else set()
        self.formats = self.input_formats = kept | keys
        kinds = {name: (feature_type(f.arrow_type) or BYTES).name for name, f in keys.items()}
        self.inputs = {name: self.inputs[name] for name in kept} | kinds

    def for_joined_rows(self) -> "Predictor":
        return Predictor(self.folder, self._threads, is_joined=True) if self.joiner else self

    @property
    def required(self) -> list[str]:
        return [name for name in self.inputs if name not in self.optional]

    def formats_for(self, data: Any) -> ColumnFormats:
        """Those of the inputs, less the optional ones that these rows lack."""
        absent = {name for name in self.optional if not has_column(data, name)}
        return (
            {n: f for n, f in self.input_formats.items() if n not in absent}
            if absent
            else self.input_formats
        )

    def __reduce__(self) -> tuple[Any, ...]:
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}
        return _unpacked, (files, self._threads, self._tables, self._is_joined)

    def __call__(self, batch: Any, explain: bool = False) -> Any:
        """`prediction` for each row and, for classes, `probability_<class>`.

        `batch` is a RecordBatch, a Table, a pandas or Polars DataFrame, or a list of dicts, and so
        is the result. `explain` adds `contribution_<column>` and `contribution_bias`, which sum to
        the margin.
        """
        if isinstance(batch, pa.RecordBatch | pa.Table) and not self.model.learned_stored_values:
            batch = periods_as_text(batch, period_frequencies(batch.schema))
        inputs, rows, like = frame_of(batch, self.formats_for(batch), self.model.target.as_arrow)
        if self.joiner:
            self.joiner.loaded.refresh()
        if not isinstance(inputs, pa.Table):
            return like(self.score_values(inputs, rows, explain)[0])
        self._note_gaps(inputs)
        # A model that stores no formats can still take numbers as text.
        texts = {f.name: self.input_formats[f.name] for f in inputs.schema if is_text(f.type)}
        batches = filter(len, inputs.to_batches(self.batch_rows * self.model.trees.threads))
        matrices = (self.matrix(converted(part, texts | self.formats)) for part in batches)
        return like(self._joined([self._outputs(matrix, explain) for matrix in matrices], explain))

    def _note_gaps(self, inputs: pa.Table) -> None:
        """As `predict` does. pandas reads a category such as `None` as missing, and we do not."""
        shares, rows = self.plan.shares if self.plan else {}, len(inputs)
        for name in (name for name in inputs.column_names if name in shares):
            missing, usual = inputs[name].null_count, shares[name]
            if missing > usual.missing * rows and is_far(missing / rows, usual.missing, rows):
                notify(f"In {quote(name)}, {usual.describe_gaps(missing, rows)}.")

    def score_values(
        self, columns: Columns, rows: int, explain: bool
    ) -> tuple[Outputs, np.ndarray]:
        """Scores columns of Python values. Also counts the rows with each flag in each input."""
        parts, counts, step = [], np.zeros((len(self._encoded_formats) + 1, FLAGS)), self.batch_rows
        for first in range(0, rows, step):
            part = {name: values[first : first + step] for name, values in columns.items()}
            if self.joiner:
                part |= self.joiner.values(part, min(step, rows - first))
            matrix, flags = self._encoder(part, min(step, rows - first))
            parts.append(self._outputs(matrix, explain))
            counts[:-1] += flags.sum(axis=0)
        return self._joined(parts, explain), counts[self._encoded_places]

    @cached_property
    def _encoded_places(self) -> np.ndarray:
        """Each input's place among the encoded columns, or -1 for one that is only a key."""
        places = {name: at for at, name in enumerate(self._encoded_formats)}
        return np.array([places.get(name, -1) for name in self.inputs], np.intp)

    def score(self, batch: pa.RecordBatch, explain: bool = False) -> pa.RecordBatch:
        """Scores rows that are already in the training formats."""
        outputs = self._outputs(matrix := self.matrix(batch), explain)
        return make_batch(self._as_arrow(outputs), len(matrix))

    def matrix(self, batch: pa.RecordBatch) -> np.ndarray:
        """The trees' input matrix, for rows that are already in the training formats."""
        if self.joiner:
            batch = converted(self.joiner.added(batch), self._encoded_formats)
        return self._encode(batch)

    def _encode(self, batch: pa.RecordBatch) -> np.ndarray:
        if self.plan is not None:
            batch = self.plan.apply(batch)
        else:
            batch = self._derivation.added(batch, self._derived)
            batch = converted(batch, self._derived)
        if self.graph is not None:
            batch = self.graph.apply(batch, self.model.feature_set.columns)
        return self.model.feature_set.matrix(batch)

    def output_schema(self, explain: bool = False) -> pa.Schema:
        return make_batch(self._as_arrow(self._joined([], explain)), 0).schema

    @property
    def output_names(self) -> list[str]:
        return list(self.output_types)

    @cached_property
    def output_types(self) -> dict[str, np.dtype]:
        return {name: values.dtype for name, values in self._joined([], explain=False).items()}

    @cached_property
    def label_inputs(self) -> list[str]:
        """The raw columns that only the label was made from."""
        read = [self.model.target.label]
        read = list(self.graph.input_types(read)) if self.graph else read
        return [name for name in self.whole_derivation.sources(read) if name not in self.inputs]

    @cached_property
    def whole_derivation(self) -> Derivation:
        """With the columns that only the label or the weight needs."""
        whole = self.plan and load_plan(self.folder)
        return whole.derivation if whole else self._derivation

    @cached_property
    def list_inputs(self) -> set[str]:
        """The inputs that are known to hold lists."""
        columns = self.plan.columns.values() if self.plan else ()
        fixed = (name for name, column in self.formats.items() if column.width)
        return {
            *self._derivation.lists,
            *fixed,
            *(column.name for column in columns if column.is_list),
        }

    @cached_property
    def batch_rows(self) -> int:
        """How many rows to score at once."""
        width = (
            self.model.feature_set.width
            + len(self._encoded_formats)
            + len(self.model.target.classes)
        )
        return max(1, min(BATCH_ROWS, _CELLS_AT_ONCE // width))

    @cached_property
    def sources(self) -> Mapping[str, Sequence[str]]:
        """The columns that each feature is made from, unless it is one itself."""
        if (graph := self.graph) is None:
            return self.plan.output_sources if self.plan else {}
        return {name: list(graph.input_types([name])) for name in self.model.feature_set.columns}

    @cached_property
    def _encoder(self) -> RowEncoder:
        return RowEncoder(self.model.feature_set, self._encoded_formats, self.plan, self._encode)

    @cached_property
    def _explainer(self) -> Any:
        from fullcount.model.explanation import Explainer  # It loads XGBoost.

        return Explainer(self.model, self.sources)

    def _outputs(self, matrix: np.ndarray, explain: bool) -> Outputs:
        outputs = self.model.outputs(scores := self.model.score(matrix))
        return outputs | self._explainer(matrix, scores) if explain else outputs

    def _as_arrow(self, outputs: Outputs) -> dict[str, pa.Array]:
        return {name: self.model.target.as_arrow(values) for name, values in outputs.items()}

    def _joined(self, parts: Sequence[Outputs], explain: bool) -> Outputs:
        if not parts:
            return self._outputs(np.empty((0, self.model.feature_set.width), np.float32), explain)
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _for_input(column_format: ColumnFormat, kind: str) -> ColumnFormat:
    """A schema may take whole numbers as floats, or numbers as text, and then so may new rows."""
    if column_format.type not in ("int", "float") or kind == "int":
        return column_format
    return replace(column_format, type=kind)


def _unpacked(
    files: Mapping[str, bytes], threads: int, tables: Any = None, is_joined: bool = False
) -> Predictor:
    scratch = Scratch.holding(files)
    predictor = Predictor(scratch.path, threads, tables, is_joined=is_joined)
    vars(predictor)["_files"] = scratch
    return predictor
