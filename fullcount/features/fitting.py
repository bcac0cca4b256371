"""Fits a plan's encodings to the training rows.

It uses StatisticsGen's value counts where those serve, and reads the other columns again.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from fullcount.data.folds import Folding
from fullcount.data.readers.dataset import Chain, ChainUnit, UnitGroup, group_units
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.columns import as_floats, make_batch
from fullcount.errors import InputError, naming, quote
from fullcount.features.encodings import Category, Encoding, Indexed, Number, Summary, Time
from fullcount.features.number_fitting import Numeric, fitted_to_numbers, needs_numbers
from fullcount.features.resolve import TRAINER_KEY, UnfittedPlan
from fullcount.features.target_encodings import LabelMean, Score
from fullcount.features.token_counts import (
    COUNT,
    SpillBlock,
    SpillWriter,
    count_tokens,
    token_buckets,
    without_line_breaks,
)
from fullcount.features.tokens import Vocabularies
from fullcount.features.vocabulary import (
    Vocabulary,
    VocabularyFile,
    write_from_totals,
    write_vocabularies,
)
from fullcount.statistics.compute import compute_statistics
from fullcount.statistics.distribution import Distribution
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.value_counts import LEAST_COUNT, SavedCounts
from fullcount.storage.files import atomic_path

# Tokens a worker holds before it counts them and writes the counts out.
_BUFFER_BYTES = 48 * 2**20
# tf.Transform's one token in a vocabulary that would be empty.
_DUMMY = b"49d0cd50-04bb-48c0-bc6f-5b575dce351a"
# The vocabularies' lookup tables may take this share of the budget.
_LOOKUP_SHARE = 1 / 3
# Label means without a `top` keep as many tokens as fit in this share.
_MEANS_SHARE, _BYTES_PER_MEAN, _FEWEST_MEANS = 1 / 10, 200, 20_000


@dataclass(frozen=True)
class _Numbers:
    """The rows as the numbers that the encodings see, each under its encoding's name."""

    chain: Chain
    encodings: Sequence[Numeric]

    @property
    def units(self) -> Sequence[Unit]:
        return self.chain.units

    def read(self, unit: ChainUnit) -> Iterator[pa.RecordBatch]:
        names = list(dict.fromkeys(encoding.column.name for encoding in self.encodings))
        for batch in self.chain.read(unit, names):
            with naming(unit.source):
                columns = {encoding.name: _numbers(encoding, batch) for encoding in self.encodings}
            yield make_batch(columns, batch.num_rows)


def _numbers(encoding: Numeric, batch: pa.RecordBatch) -> pa.Array:
    column = encoding.column
    if isinstance(encoding, Time):
        return column.mapped(batch, lambda values: pa.array(as_floats(column.times(values))))
    numbers = encoding.numbers if isinstance(encoding, Number) else column.numbers
    return column.mapped(batch, lambda values: pa.array(numbers(values)))


def _count_numbers(
    encodings: Sequence[Numeric], chain: Chain, parallelism: Parallelism, folder: Path
) -> SavedCounts:
    """Counts each encoding's numbers, into a table that is named after the encoding's position."""
    tables = SavedCounts(folder / "tables")
    numbered = [replace(encoding, name=str(index)) for index, encoding in enumerate(encodings)]
    if numbered:
        settings = SummarySettings(histogram_filter=_never)
        compute_statistics(_Numbers(chain, numbered), parallelism, folder, settings, tables)
    return tables


def _never(name: str) -> bool:
    return False


def _count_all_tokens(
    encodings: Sequence[Indexed], chain: Chain, parallelism: Parallelism, folder: Path
) -> Mapping[int, list[SpillBlock]]:
    """By each encoding's position, its tokens' counts in the parts of the rows."""
    unit_groups = group_units(chain.units) if encodings else []
    work = partial(_count_tokens, encodings=encodings, chain=chain, folder=folder)
    # The memory budget decides which encodings are counted here, and the work area's key lacks it.
    resume = " ".join(str(encoding.indexing.file) for encoding in encodings)
    receipts = run_units(
        work, unit_groups, parallelism, folder, label="Counting tokens", resume=resume, stays=always
    )
    reconcile(unit_groups, receipts)
    blocks = defaultdict(list)
    for receipt in receipts:
        for index, block in receipt.value:
            blocks[index].append(block)
    return blocks


def _count_tokens(
    unit_group: UnitGroup, encodings: Sequence[Indexed], chain: Chain, folder: Path
) -> Receipt:
    receipt, path = Receipt(unit_group.key, value=[]), folder / f"tokens-{unit_group.key}"
    names = list(dict.fromkeys(encoding.column.name for encoding in encodings))
    buffered: list[list[pa.Array]] = []

    def flush(spill: SpillWriter) -> None:
        for index, tokens in enumerate(zip(*buffered, strict=True)):
            counts = without_line_breaks(count_tokens(tokens))
            block = spill.append_bucketed(counts, token_buckets(counts))
            receipt.value.append((index, replace(block, path=path)))
        buffered.clear()

    with atomic_path(path) as temporary, temporary.open("wb") as file, naming(unit_group.source):
        for batch in unit_group.batches(partial(chain.read, columns=names)):
            receipt.rows_in = receipt.rows_out = receipt.rows_in + batch.num_rows
            buffered.append([encoding.counted_tokens(batch) for encoding in encodings])
            if sum(tokens.nbytes for columns in buffered for tokens in columns) > _BUFFER_BYTES:
                flush(SpillWriter(file))
        flush(SpillWriter(file))
    return receipt


@dataclass(frozen=True)
class PlanFitter:
    """Fits encodings to the rows of `chain`. `value_counts` are StatisticsGen's, if it kept any."""

    chain: Chain
    folding: Folding
    value_counts: SavedCounts | None
    plan_folder: Path
    parallelism: Parallelism
    work_dir: Path
    # The columns that had to be read.
    read: set[str] = field(default_factory=set)

    @property
    def folds_folder(self) -> Path:
        return self.work_dir / "folds"

    def fit(self, unfitted: UnfittedPlan) -> tuple[list[Encoding], dict[str, str]]:
        """Returns the fitted encodings, and why `auto` leaves out each column that it does."""
        features = unfitted.features
        fitted = [feature.encoding for feature in features]
        numeric = [index for index, feature in enumerate(features) if needs_numbers(feature)]
        distributions = self._distributions([fitted[index] for index in numeric])
        for index, distribution in zip(numeric, distributions, strict=True):
            fitted[index] = fitted_to_numbers(features[index], distribution)

        indexed = {
            index: encoding
            for index, encoding in enumerate(fitted)
            if isinstance(encoding, Indexed) and encoding.indexing.file
        }
        sizes = dict(zip(indexed, self._vocabularies(list(indexed.values())), strict=True))
        for index, encoding in indexed.items():
            indexing = replace(encoding.indexing, size=max(1, sizes[index]))
            fitted[index] = replace(encoding, indexing=indexing)
        self._check_memory([encoding for encoding in fitted if type(encoding) is Category])
        useless = {index for index, size in sizes.items() if not size}

        scores = {index: score for index, score in enumerate(fitted) if isinstance(score, Score)}
        if unfitted.coding and scores:
            from fullcount.features.target_fitting import learn_scores  # It loads SciPy.

            rows, folders = (self.folding, self.chain), (self.plan_folder, self.folds_folder)
            informative = learn_scores(
                list(scores.values()), unfitted.coding, *rows, *folders, self.parallelism
            )
            useless |= {index for index in scores if scores[index].indexing.file not in informative}
        dropped = {index for index in useless if features[index].spec.is_tentative}
        return self._without(dropped, fitted, unfitted)

    def _without(
        self, dropped: set[int], fitted: list[Encoding], unfitted: UnfittedPlan
    ) -> tuple[list[Encoding], dict[str, str]]:
        """Removes the encodings at the positions in `dropped`, with their files."""
        if len(dropped) == sum(feature.spec.key != TRAINER_KEY for feature in unfitted.features):
            dropped = set()  # The Trainer needs at least one feature.
        kept = [encoding for index, encoding in enumerate(fitted) if index not in dropped]
        paths, used = Vocabularies(self.plan_folder), {encoding.column.name for encoding in kept}
        left_out = dict(unfitted.left_out)
        for encoding in (fitted[index] for index in sorted(dropped)):
            assert isinstance(encoding, Indexed)
            paths.path(str(encoding.indexing.file)).unlink()
            paths.table_path(encoding.indexing.file).unlink(missing_ok=True)
            if encoding.column.name not in used:
                left_out[encoding.column.name] = "no value recurs"
        return kept, left_out

    def _has_table(self, encoding: Encoding) -> bool:
        """Whether StatisticsGen counted the very values that the encoding sees."""
        name, column_format = encoding.column.name, encoding.column.column_format
        if isinstance(encoding, Number | Summary):
            # The table counts the gaps of rows and not of items, which matters to a fill.
            fills_items = isinstance(encoding, Number) and encoding.fill is not None
            fills_items &= encoding.column.is_list
            serves = column_format.type in ("int", "float") and not fills_items
        else:
            is_text = column_format.type == "string" and not column_format.has_line_breaks
            serves = isinstance(encoding, Category) and is_text and not encoding.column.is_list
            serves &= isinstance(encoding, Category) and encoding.indexing.min_count >= LEAST_COUNT
        serves &= not self.chain.is_converted(name)
        return bool(serves and self.value_counts and self.value_counts.path(name).exists())

    def _distributions(self, encodings: Sequence[Any]) -> Iterator[Distribution | None]:
        """Each encoding's distribution of numbers, or None for a column without values."""
        unread = [encoding for encoding in encodings if not self._has_table(encoding)]
        self.read.update(encoding.column.name for encoding in unread)
        new_tables = _count_numbers(unread, self.chain, self.parallelism, self.work_dir / "numbers")
        table_names = {id(encoding): str(index) for index, encoding in enumerate(unread)}
        for encoding in encodings:
            tables, name = self.value_counts or new_tables, encoding.column.name
            if id(encoding) in table_names:
                tables, name = new_tables, table_names[id(encoding)]
            yield tables.numbers(name) if tables.path(name).exists() else None

    def _vocabularies(self, encodings: Sequence[Indexed]) -> list[int]:
        """Writes the encodings' vocabularies, and returns their sizes."""
        paths, folder = Vocabularies(self.plan_folder), self.work_dir / "tokens"
        means = sum(isinstance(encoding, LabelMean) for encoding in encodings) or 1
        room = _MEANS_SHARE * self.parallelism.memory_bytes
        most_means = max(_FEWEST_MEANS, int(room / means / _BYTES_PER_MEAN))

        def vocabulary(encoding: Indexed, counts: Any = ()) -> Vocabulary:
            indexing = encoding.indexing
            file = VocabularyFile(paths.path(str(indexing.file)), False, False, False, (), _DUMMY)
            top = indexing.top or (most_means if isinstance(encoding, LabelMean) else None)
            return Vocabulary(counts, indexing.min_count, top, file)

        unread = [encoding for encoding in encodings if not self._has_table(encoding)]
        self.read.update(encoding.column.name for encoding in unread)
        blocks = _count_all_tokens(unread, self.chain, self.parallelism, folder)
        spilled = [vocabulary(encoding, blocks[index]) for index, encoding in enumerate(unread)]
        written = write_vocabularies(spilled, self.parallelism, folder)
        sizes = {
            encoding.indexing.file: size.kept
            for encoding, size in zip(unread, written, strict=True)
        }
        units = [
            _RankUnit.of(encoding.column.name, self.value_counts, vocabulary(encoding))
            for encoding in encodings
            if self.value_counts and encoding.indexing.file not in sizes
        ]
        receipts = run_units(_rank, units, self.parallelism, folder, label="Ranking tokens")
        reconcile(units, receipts)
        sizes |= {receipt.unit: receipt.value for receipt in receipts}
        return [sizes[encoding.indexing.file] for encoding in encodings]

    def _check_memory(self, encodings: Sequence[Category]) -> None:
        """Refuses vocabularies that outgrow the memory budget, except those with a `top`."""
        bytes_of = Vocabularies(self.plan_folder).bytes_of
        needs = {e.column.name: bytes_of(e.indexing) for e in encodings if e.indexing.top is None}
        room = _LOOKUP_SHARE * self.parallelism.memory_bytes
        if sum(needs.values()) > room:
            largest = max(needs, key=needs.__getitem__)
            raise InputError(
                f"features: the vocabularies need {sum(needs.values()) / 1e6:,.0f} MB, and the "
                f"budget leaves them {room / 1e6:,.0f} MB. The largest is that of "
                f"{quote(largest)}. Give it `min_count`, `top` or `hash`, or raise `memory`."
            )


@dataclass(frozen=True, kw_only=True)
class _RankUnit(Unit):
    """Ranks the tokens of the column `source`, which StatisticsGen has counted in `tables`."""

    tables: SavedCounts
    vocabulary: Vocabulary

    @classmethod
    def of(cls, column: str, tables: SavedCounts, vocabulary: Vocabulary) -> "_RankUnit":
        size = tables.path(column).stat().st_size
        return cls(vocabulary.file.path.name, column, size, tables=tables, vocabulary=vocabulary)


def _rank(unit: _RankUnit) -> Receipt:
    totals = unit.tables.tokens(unit.source)
    frequent = totals.filter(totals.column(COUNT).to_numpy() >= unit.vocabulary.threshold)
    return Receipt(
        unit.key, value=write_from_totals(without_line_breaks(frequent), unit.vocabulary).kept
    )
