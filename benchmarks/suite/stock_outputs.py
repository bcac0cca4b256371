"""Holds what stock wrote against our answer for the same input. Nothing here is timed."""

from pathlib import Path

import numpy as np

from benchmarks.agreement import differences, load_statistics, row_hashes
from benchmarks.peers.stock import PREPROCESSING_FN
from benchmarks.suite.bench import Bench, script_summary
from benchmarks.suite.results import Entries, check, note, rows_text
from benchmarks.transform_executor import run_executor
from fullcount import Parallelism, generate_statistics
from fullcount.data.examples import open_dataset, open_examples
from fullcount.read_options import ReadOptions
from fullcount.statistics.files import read_pinned_schema
from fullcount.storage.files import work_area


def agreement(bench: Bench) -> Entries:
    """Stock's rows, statistics and transform against ours, from what the part `stock` left."""
    for rows in sorted({bench.sizes.small, bench.sizes.rows}):
        data = bench.inputs.csv(rows)
        summary = script_summary(bench.root(f"stock prepare {data.name}"))
        if summary is None or summary["status"] != "complete":
            yield note(f"Stock's outputs at {rows_text(rows)} were not checked: there are none.")
            continue
        steps = summary["components"].values()
        uris = {key: Path(uri) for step in steps for key, uri in step["artifacts"].items()}
        with work_area(bench.work) as scratch:
            yield from _compare(f"At {rows_text(rows)}", data, uris, scratch)


def _compare(where: str, data: Path, uris: dict[str, Path], scratch: Path) -> Entries:
    """The sides split rows differently, so our later steps are run again on stock's splits."""
    from benchmarks.transform_data import check_agreement  # It loads TensorFlow.

    examples = open_examples(uris["examples"])
    given = row_hashes([open_dataset(data, ReadOptions(), Parallelism(), scratch)])
    kept = row_hashes(map(examples.dataset, examples.splits))
    detail = f"it kept {len(kept):,} of {len(given):,}"
    yield check(f"{where}, stock's rows are rows that we read", np.isin(kept, given).all(), detail)
    found = [
        difference
        for split in (f"Split-{name}" for name in examples.splits)
        for difference in differences(
            generate_statistics(uris["examples"] / split),
            load_statistics(uris["statistics"] / split / "FeatureStats.pb"),
        )
    ]
    yield check(f"{where}, stock's exact statistics are ours", not found, "; ".join(found[:3]))
    schema, ours, theirs = (
        read_pinned_schema(uris["schema"] / "schema.pbtxt"),
        scratch / "a",
        scratch / "b",
    )
    run_executor(uris["examples"], schema, ours, {"preprocessing_fn": PREPROCESSING_FN})
    theirs.mkdir()
    for key in ("transform_graph", "transformed_examples"):
        (theirs / key).symlink_to(uris[key])
    claim = f"{where}, stock's vocabularies and transformed rows are ours"
    try:
        check_agreement(ours, theirs)
    except AssertionError as error:
        yield check(claim, False, str(error))
    else:
        yield check(claim, True)
