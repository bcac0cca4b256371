"""The Examples artifact: `Split-<name>/` folders of data files, and a manifest that lists them."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from fullcount.engine import (
    Ledger,
    Manifest,
    OutputFile,
    Parallelism,
    Receipt,
    read_manifest,
    work_area,
    write_manifest,
)
from fullcount.engine.storage import StrPath, link_or_copy
from fullcount.errors import InputError, LedgerError, quote, suggestion
from fullcount.formats.dataset import Dataset
from fullcount.formats.planning import open_dataset, plan_files
from fullcount.formats.published import check_file, listed_files
from fullcount.read_options import ReadOptions

_SUFFIXES = {"parquet": ".parquet", "tfrecord": ".gz"}
_PREFIX = "Split-"


@dataclass(frozen=True)
class Examples:
    """An Examples artifact, ours or stock. `manifest` is None for a stock one."""

    uri: Path
    splits: Sequence[str]
    format: str
    manifest: Manifest | None

    def dataset(self, split: str) -> Dataset:
        """One split, after checking its files against the manifest."""
        if split not in self.splits:
            raise InputError(
                f"{self.uri} has no split {quote(split)}. {suggestion(split, self.splits)}"
            )
        folder = self.uri / f"{_PREFIX}{split}"
        options = ReadOptions(format=self.format)
        # Neither format needs a survey here, so nothing that the plan refers to is left in it.
        with work_area(None, "fullcount") as work_dir:
            if self.manifest is None:
                return open_dataset(folder, options, Parallelism(), work_dir)
            files = listed_files(folder) or {}
            return plan_files(list(files), options, Parallelism(), work_dir, files)


def open_examples(uri: StrPath) -> Examples:
    uri = Path(uri).absolute()
    if manifest := read_manifest(uri):
        return Examples(uri, manifest.details["splits"], manifest.details["format"], manifest)
    folders = sorted(uri.glob(f"{_PREFIX}*"))
    if not folders:
        raise InputError(f"{uri} is not an Examples artifact: it has no {_PREFIX}* folder.")
    splits = [folder.name.removeprefix(_PREFIX) for folder in folders]
    is_parquet = any(uri.glob(f"{_PREFIX}*/*.parquet"))
    return Examples(uri, splits, "parquet" if is_parquet else "tfrecord", None)


def part_path(staging: StrPath, split: str, index: int, format: str) -> Path:
    return Path(staging, f"{_PREFIX}{split}", f"part-{index:05d}{_SUFFIXES[format]}")


def publish_examples(
    uri: StrPath,
    staging: StrPath,
    splits: Sequence[str],
    format: str,
    ledger: Ledger,
    receipts: Sequence[Receipt],
    details: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """Checks the staged files against the receipts and the ledger, then links them into `uri`.

    Returns the rows in each split.
    """
    outputs = [output for receipt in receipts for output in receipt.outputs]
    _check_staged(Path(staging), outputs, format)
    written = sum(output.rows for output in outputs)
    if written != ledger.total.rows_out:
        raise LedgerError(
            f"{uri}: the files hold {written:,} rows but the ledger kept "
            f"{ledger.total.rows_out:,}. Nothing was published."
        )
    files = [replace(output, path=os.path.relpath(output.path, staging)) for output in outputs]
    rows = dict.fromkeys(splits, 0)
    for split in splits:
        Path(uri, f"{_PREFIX}{split}").mkdir(parents=True, exist_ok=True)
    for file in files:
        link_or_copy(Path(staging, file.path), Path(uri, file.path))
        rows[os.path.dirname(file.path).removeprefix(_PREFIX)] += file.rows
    described = {**(details or {}), "format": format, "splits": list(splits), "split_rows": rows}
    write_manifest(uri, ledger, described, files)
    return rows


def _check_staged(staging: Path, outputs: Sequence[OutputFile], format: str) -> None:
    claims = Counter(Path(output.path) for output in outputs)
    for path in staging.glob(f"{_PREFIX}*/[!.]*"):
        if claims[path] != 1:
            raise LedgerError(f"{path} is on {claims[path]} receipts. Nothing was published.")
    for output in outputs:
        check_file(output.path, output, "Nothing was published.")
        if format == "parquet" and (rows := pq.read_metadata(output.path).num_rows) != output.rows:
            raise LedgerError(
                f"{output.path} holds {rows:,} rows, not {output.rows:,}. Nothing was published."
            )
