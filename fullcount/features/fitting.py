"""Counts what a plan's encodings are fitted on, where StatisticsGen has not counted it already.

Fits encodings to the training rows, from StatisticsGen's tables as far as those serve.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.readers.dataset import Bundle, Chain, ChainUnit, bundled
from fullcount.engine import Parallelism, Receipt, Unit, always, reconcile, run_units
from fullcount.engine.kernels.columns import as_floats, make_batch
from fullcount.errors import InputError, naming, quote
from fullcount.features.drafting import PASSED_ON, Draft, Drafts
from fullcount.features.encodings import Bag, Category, Encoding, Number, Time, signed_log
from fullcount.features.target_encodings import LabelMean, Score
from fullcount.features.target_fitting import learn_scores
from fullcount.features.token_counts import (
    COUNT,
    Extent,
    SpillWriter,
    count_tokens,
    token_buckets,
    without_line_breaks,
)
from fullcount.features.tokens import Vocabularies
from fullcount.features.vocabulary import (
    Vocabulary,
    VocabularyFile,
    write_totalled,
    write_vocabularies,
)
from fullcount.statistics.compute import compute_statistics
from fullcount.statistics.distribution import Distribution
from fullcount.statistics.settings import SummarySettings
from fullcount.statistics.value_counts import Counted
from fullcount.storage.files import atomic_path

# Tokens a worker holds before it counts them and writes the counts out.
_HELD_BYTES = 48 * 2**20


@dataclass(frozen=True)
class _Numbers:
    """The rows as the numbers that the encodings see, each under its encoding's name."""

    chain: Chain
    encodings: Sequence[Number | Time]

    @property
    def units(self) -> Sequence[Unit]:
        return self.chain.units

    def read(self, unit: ChainUnit) -> Iterator[pa.RecordBatch]:
        names = list(dict.fromkeys(encoding.column.name for encoding in self.encodings))
        for batch in self.chain.read(unit, names):
            with naming(unit.source):
                columns = {own.name: _numbers(own, batch) for own in self.encodings}
            yield make_batch(columns, batch.num_rows)


def _numbers(encoding: Number | Time, batch: pa.RecordBatch) -> pa.Array:
    column = encoding.column
    if isinstance(encoding, Time):
        return column.mapped(batch, lambda values: pa.array(as_floats(column.times(values))))
    return column.mapped(batch, lambda values: pa.array(column.numbers(values)))


def count_numbers(
    encodings: Sequence[Number | Time], chain: Chain, parallelism: Parallelism, folder: Path
) -> Counted:
    """The tables are under the encodings' positions."""
    counted = Counted(folder / "tables")
    numbered = [replace(own, name=str(place)) for place, own in enumerate(encodings)]
    if numbered:
        settings = SummarySettings(histogram_filter=_never)
        compute_statistics(_Numbers(chain, numbered), parallelism, folder, settings, counted)
    return counted


def _never(name: str) -> bool:
    return False


def count_all_tokens(
    encodings: Sequence[Category | Bag], chain: Chain, parallelism: Parallelism, folder: Path
) -> Mapping[int, list[Extent]]:
    """By each encoding's position, its tokens' counts in the parts of the rows."""
    bundles = bundled(chain.units) if encodings else []
    work = partial(_count_tokens, encodings=encodings, chain=chain, folder=folder)
    # Which encodings are counted here follows from the budget, as the work area's key does not.
    resume = " ".join(str(encoding.indexing.file) for encoding in encodings)
    receipts = run_units(
        work, bundles, parallelism, folder, label="Counting tokens", resume=resume, stays=always
    )
    reconcile(bundles, receipts)
    extents = defaultdict(list)
    for receipt in receipts:
        for place, extent in receipt.value:
            extents[place].append(extent)
    return extents


def _count_tokens(
    bundle: Bundle, encodings: Sequence[Category | Bag], chain: Chain, folder: Path
) -> Receipt:
    receipt, path = Receipt(bundle.key, value=[]), folder / f"tokens-{bundle.key}"
    names = list(dict.fromkeys(encoding.column.name for encoding in encodings))
    held: list[list[pa.Array]] = []

    def flush(spill: SpillWriter) -> None:
        for place, tokens in enumerate(zip(*held, strict=True)):
            counts = without_line_breaks(count_tokens(tokens))
            extent = spill.append_bucketed(counts, token_buckets(counts))
            receipt.value.append((place, replace(extent, path=path)))
        held.clear()

    with atomic_path(path) as temporary, temporary.open("wb") as file, naming(bundle.source):
        for batch in bundle.batches(partial(chain.read, columns=names)):
            receipt.rows_in = receipt.rows_out = receipt.rows_in + batch.num_rows
            held.append([encoding.tokens(batch) for encoding in encodings])
            if sum(tokens.nbytes for own in held for tokens in own) > _HELD_BYTES:
                flush(SpillWriter(file))
        flush(SpillWriter(file))
    return receipt


# tf.Transform's one token in a vocabulary that would be empty.
_DUMMY = b"49d0cd50-04bb-48c0-bc6f-5b575dce351a"
# The vocabularies' lookup tables may take this share of the budget.
_LOOKUP_SHARE = 1 / 3
# Label means without a `top` keep as many tokens as fit in this share.
_MEANS_SHARE, _BYTES_PER_MEAN, _FEWEST_MEANS = 1 / 10, 200, 20_000
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Fitting:
    """`counted` are the tables of the rows in `chain`, as they are stored, if there are any."""

    chain: Chain
    counted: Counted | None
    plan_folder: Path
    parallelism: Parallelism
    work_dir: Path
    # The columns that had to be read.
    read: set[str] = field(default_factory=set)

    @property
    def folds_folder(self) -> Path:
        return self.work_dir / "folds"

    def fit(self, drafted: Drafts) -> tuple[list[Encoding], dict[str, str]]:
        """And why `auto` makes nothing of each column that it leaves out."""
        drafts = drafted.drafts
        fitted = [draft.encoding for draft in drafts]
        numeric = {place: own for place, own in enumerate(drafts) if _needs_numbers(own)}
        tables = self._distributions([draft.encoding for draft in numeric.values()])
        for (place, draft), table in zip(numeric.items(), tables, strict=True):
            fitted[place] = _fitted_to_numbers(draft, table)
        indexed = {
            place: own
            for place, own in enumerate(fitted)
            if isinstance(own, Category | Bag) and own.indexing.file
        }
        sizes = dict(zip(indexed, self._vocabularies(list(indexed.values())), strict=True))
        for place, own in indexed.items():
            fitted[place] = replace(own, indexing=replace(own.indexing, size=max(1, sizes[place])))
        self._check_room([own for own in fitted if type(own) is Category])
        scores = {place: own for place, own in enumerate(fitted) if isinstance(own, Score)}
        useless = {place for place, size in sizes.items() if not size}
        if drafted.coding and scores:
            folders = self.plan_folder, self.folds_folder
            telling = learn_scores(
                list(scores.values()), drafted.coding, self.chain, *folders, self.parallelism
            )
            useless |= {at for at, own in scores.items() if own.indexing.file not in telling}
        dropped = {place for place in useless if drafts[place].choice.is_tentative}
        return self._without(dropped, fitted, drafted)

    def _without(
        self, dropped: set[int], fitted: list[Encoding], drafted: Drafts
    ) -> tuple[list[Encoding], dict[str, str]]:
        features = {at for at, own in enumerate(drafted.drafts) if own.choice.key != PASSED_ON}
        dropped = set() if dropped == features else dropped  # The Trainer needs one.
        kept = [own for place, own in enumerate(fitted) if place not in dropped]
        paths, used = Vocabularies(self.plan_folder), {own.column.name for own in kept}
        left_out = dict(drafted.left_out)
        for own in (fitted[place] for place in sorted(dropped)):
            assert isinstance(own, Category | Bag)
            paths.path(str(own.indexing.file)).unlink()
            paths.table_path(own.indexing.file).unlink(missing_ok=True)
            left_out |= {} if own.column.name in used else {own.column.name: "no value recurs"}
        return kept, left_out

    def _has_table(self, encoding: Encoding) -> bool:
        """Whether StatisticsGen counted the very values that the encoding sees."""
        name, column_format = encoding.column.name, encoding.column.column_format
        if isinstance(encoding, Number):
            serves = column_format.type in ("int", "float") and not encoding.column.is_list
        else:
            is_text = column_format.type == "string" and not column_format.has_line_breaks
            serves = isinstance(encoding, Category) and is_text
        serves &= not any(name in own.conversions for own in self.chain.datasets)
        return bool(serves and self.counted and self.counted.path(name).exists())

    def _distributions(self, encodings: Sequence[Any]) -> list[Distribution | None]:
        """None for a column that has no values at all."""
        unread = [own for own in encodings if not self._has_table(own)]
        self.read.update(own.column.name for own in unread)
        own_tables = count_numbers(unread, self.chain, self.parallelism, self.work_dir / "numbers")
        places = {id(own): str(place) for place, own in enumerate(unread)}
        found = []
        for own in encodings:
            tables = own_tables if id(own) in places or not self.counted else self.counted
            name = places.get(id(own), own.column.name)
            found.append(tables.numbers(name) if tables.path(name).exists() else None)
        return found

    def _vocabularies(self, encodings: Sequence[Category | Bag]) -> list[int]:
        """Writes them, and returns their sizes."""
        paths, folder = Vocabularies(self.plan_folder), self.work_dir / "tokens"
        means = sum(isinstance(own, LabelMean) for own in encodings) or 1
        room = _MEANS_SHARE * self.parallelism.memory_bytes
        most_means = max(_FEWEST_MEANS, int(room / means / _BYTES_PER_MEAN))

        def vocabulary(encoding: Category | Bag, counts: Any = ()) -> Vocabulary:
            own = encoding.indexing
            file = VocabularyFile(paths.path(str(own.file)), False, False, False, (), _DUMMY)
            top = own.top or (most_means if isinstance(encoding, LabelMean) else None)
            return Vocabulary(counts, own.min_count, top, file)

        unread = [own for own in encodings if not self._has_table(own)]
        self.read.update(own.column.name for own in unread)
        extents = count_all_tokens(unread, self.chain, self.parallelism, folder)
        spilled = [vocabulary(own, extents[place]) for place, own in enumerate(unread)]
        written = write_vocabularies(spilled, self.parallelism, folder)
        sizes = {own.indexing.file: size.kept for own, size in zip(unread, written, strict=True)}
        units = [
            _Totalled.of(own.column.name, self.counted, vocabulary(own))
            for own in encodings
            if self.counted and own.indexing.file not in sizes
        ]
        receipts = run_units(_rank, units, self.parallelism, folder, label="Ranking tokens")
        reconcile(units, receipts)
        sizes |= {receipt.unit: receipt.value for receipt in receipts}
        return [sizes[own.indexing.file] for own in encodings]

    def _check_room(self, encodings: Sequence[Category]) -> None:
        """A vocabulary with a `top` is as large as the user allowed."""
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
class _Totalled(Unit):
    """The column `source`, whose tokens are in `tables`."""

    tables: Counted
    vocabulary: Vocabulary

    @classmethod
    def of(cls, column: str, tables: Counted, vocabulary: Vocabulary) -> "_Totalled":
        size = tables.path(column).stat().st_size
        return cls(vocabulary.file.path.name, column, size, tables=tables, vocabulary=vocabulary)


def _rank(unit: _Totalled) -> Receipt:
    totals = unit.tables.tokens(unit.source)
    frequent = totals.filter(totals.column(COUNT).to_numpy() >= unit.vocabulary.threshold)
    return Receipt(
        unit.key, value=write_totalled(without_line_breaks(frequent), unit.vocabulary).kept
    )


def _needs_numbers(draft: Draft) -> bool:
    options = draft.choice.options
    if isinstance(draft.encoding, Time):
        return "elapsed" in draft.encoding.parts
    is_fitted = options.get("scale") or "buckets" in options or isinstance(options.get("fill"), str)
    return isinstance(draft.encoding, Number) and bool(is_fitted)


def _fitted_to_numbers(draft: Draft, table: Distribution | None) -> Encoding:
    encoding, options = draft.encoding, draft.choice.options
    table = table or Distribution.of(np.zeros(0))
    if isinstance(encoding, Time):
        return replace(encoding, origin=int(table.values[0]) if len(table.values) else 0)
    assert isinstance(encoding, Number)
    fill = encoding.fill
    if fitted_fill := {"mean", "median"} & {options.get("fill")}:
        finite = _finite(table)
        fill = finite.mean if "mean" in fitted_fill else float(finite.quantiles(2)[0][1])
    if fill is not None and table.nans:
        filled = Distribution(np.array([float(fill)]), np.array([int(table.nans)]))
        table = Distribution.merge([table, filled])
    if encoding.boundaries is not None and table.weight:
        edges = table.quantiles(options["buckets"])[0][1:-1].clip(-_LARGEST, _LARGEST)
        encoding = replace(encoding, boundaries=edges.astype(np.float32).tolist())
    if scale := options.get("scale"):
        table = _finite(table)
        table = Distribution(signed_log(table.values), table.weights) if encoding.log else table
        low, high = table.bounds
        center, spread = (low, high - low) if scale == "range" else (table.mean, table.deviation)
        encoding = replace(encoding, center=center, spread=spread or 1.0)
    return replace(encoding, fill=fill)


def _finite(table: Distribution) -> Distribution:
    """Without its infinities. If nothing is left, a single zero."""
    if not len(table.values):
        return Distribution.of(np.zeros(1))
    return replace(table, minus_infinities=0, plus_infinities=0)
