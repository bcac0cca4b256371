"""Compares the files that a model scores with the training rows: their columns and their gaps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from fullcount.data.readers.dataset import Dataset
from fullcount.data.readers.tables import find_input
from fullcount.errors import InputError, listing, notify, quote, refuse, require_known
from fullcount.features.coverage import Coverage
from fullcount.features.plan import Plan, Shares, is_far
from fullcount.model.predictor import Predictor
from fullcount.storage.paths import Paths

# In these a column exists only where some row has a value for it.
_SPARSE_FORMATS = ("jsonl", "tfrecord")
# A sparse column counts as absent if it had less than this chance to be empty in so many rows.
_LEAST_CHANCE = 0.01
# Fewer values may all be new by chance, and so may those of a column where this share usually is.
_HANDFUL, _MOSTLY = 20, 0.5


class FileColumns(NamedTuple):
    """The columns that any of a file's rows has."""

    names: Collection[str]
    rows: int


def check_header(
    dataset: Dataset, names: Sequence[str], predictor: Predictor, keep: Sequence[str] = ()
) -> None:
    """Refuses what needs no rows to be seen."""
    source = dataset.units[0].source
    for name in keep:
        require_known(name, names, f"{source} has no column {{}} to keep")
    files = {source: FileColumns(names, rows=0)}
    _refuse_absent(files, dataset.format, predictor.required, predictor.plan)


def check_columns(
    input: Paths,
    dataset: Dataset,
    by_unit: Sequence[tuple[Collection[str], int]],
    predictor: Predictor,
    keep: Sequence[str] = (),
) -> None:
    """`by_unit` has the columns and the number of rows that each unit turned out to have."""
    files: dict[str, FileColumns] = {}
    for unit, (columns, count) in zip(dataset.units, by_unit, strict=True):
        names, rows = files.get(unit.source, ((), 0))
        files[unit.source] = FileColumns({*names, *columns}, rows + count)
    if not any(file.rows for file in files.values()):
        return
    if dataset.schema is None:
        names = sorted({name for file in files.values() for name in file.names})
        check_header(dataset, names, predictor, keep)
    if dataset.format == "parquet" and any(
        predictor.inputs.keys() - f.names for f in files.values()
    ):
        # A Delta table's older files lack the columns that were added since.
        logged = find_input(input, quiet=True).schemas
        files = {source: file for source, file in files.items() if source not in logged}
    if files:
        _refuse_absent(files, dataset.format, predictor.required, predictor.plan)


def _refuse_absent(
    files: Mapping[str, FileColumns], format: str, inputs: Sequence[str], plan: Plan | None
) -> None:
    """Refuses a column that all the files lack, or any one of them."""
    names = {name for file in files.values() for name in file.names}
    whole = FileColumns(names, sum(file.rows for file in files.values()))
    shares = plan.shares if plan else {}

    def may_be_empty(name: str, file: FileColumns) -> bool:
        if format not in _SPARSE_FORMATS:
            return False
        if name not in shares:  # Only the other files can then tell that it is sparse.
            return file is not whole or not file.rows
        tries = 1 if file is whole else len(files)
        return shares[name].missing ** file.rows >= _LEAST_CHANCE / tries

    for source, file in (next(iter(files)), whole), *files.items():
        absent = [n for n in inputs if n not in file.names and not may_be_empty(n, file)]
        if absent and (file.rows or file is whole):
            blank = "null" if format == "jsonl" else "left empty"
            raise InputError(
                f"{source} lacks {listing(absent)}, which the model uses. Check the column names; "
                f"a column whose values are unknown can be {blank}."
            )


def check_coverage(coverage: Mapping[str, Coverage], plan: Plan, allowed: Collection[str]) -> None:
    """Refuses a column of which the model knows no value, unless `allowed`, and reports others."""
    pairs = {name: (coverage[name], plan.shares[name]) for name in coverage if name in plan.shares}
    refuse(
        "",
        (
            f"The model knows none of the values in {quote(name)}, so it would score them all "
            "alike. Check that the column holds what it did in training, or name it with "
            "--allow-unseen."
            for name, (found, usual) in pairs.items()
            if _HANDFUL <= found.unseen == found.looked_up
            and usual.unseen < _MOSTLY
            and name not in {*allowed, *plan.numeric}
        ),
    )
    for name, (found, usual) in pairs.items():
        for difference in _differences(found, usual):
            notify(f"In {quote(name)}, {difference}.")


def history_notes(coverage: Mapping[str, Coverage], plan: Plan) -> Iterator[str]:
    """For features from events, which a table that is out of date leaves missing."""
    shares = {
        name: found.shares.missing for name, found in coverage.items() if found.rows >= _HANDFUL
    }
    if empty := [
        n for n in shares if n in plan.shares and shares[n] > plan.shares[n].missing + _MOSTLY
    ]:
        yield (
            f"{listing(empty)}: far more values are missing than in training. Check that the "
            "tables reach up to these rows' moments, or name newer ones with --table."
        )


def _differences(found: Coverage, usual: Shares) -> Iterator[str]:
    is_new_gap = found.missing and not usual.missing
    if is_new_gap or is_far(found.shares.missing, usual.missing, found.rows):
        yield usual.describe_gaps(found.missing, found.rows)
    if is_far(found.shares.unseen, usual.unseen, found.looked_up):
        yield (
            f"{found.shares.unseen:.0%} of the values are unseen, against {usual.unseen:.0%} when "
            "the model was trained"
        )
