"""Beam's Criteo benchmark for tf.Transform, with its flags and output layout, on fullcount.

    python -m benchmarks.criteo_workflow --input 'clicks/*.tsv' --output out --classifier criteo

Any other option goes to Beam, such as --direct_num_workers=4 or --fullcount_memory=3GB.
"""

import argparse
import json
import logging
import shutil
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions
from tensorflow_metadata.proto.v0 import schema_pb2

from benchmarks.criteo_data import CATEGORIES, COLUMNS
from benchmarks.measure import ROOT
from fullcount import InputError, LedgerError, Parallelism
from fullcount.data.examples import open_dataset, open_examples
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.manifest import check_size, write_manifest
from fullcount.data.readers.dataset import Chain, Dataset
from fullcount.engine import Ledger, reconcile
from fullcount.engine.user_modules import UserModule
from fullcount.read_options import ReadOptions
from fullcount.storage.files import work_area
from fullcount.tensorflow.transform.fitting import Preprocessing, fit

MODULE_FILE = ROOT / "configs" / "criteo.py"
CRITEO_TYPES = {name: "string" if name in CATEGORIES else "int" for name in COLUMNS}
_FEATURE_TYPES = {"int": schema_pb2.INT, "float": schema_pb2.FLOAT, "string": schema_pb2.BYTES}


def schema_of(types: dict[str, str]) -> schema_pb2.Schema:
    """Every feature may be missing."""
    features = [schema_pb2.Feature(name=n, type=_FEATURE_TYPES[kind]) for n, kind in types.items()]
    return schema_pb2.Schema(feature=features)


def read_options(types: dict[str, str]) -> ReadOptions:
    return ReadOptions(
        format="csv",
        delimiter="\t",
        quote="none",
        header=False,
        columns=list(types),
        types=types,
        null_values=[""],
    )


def one_vocabulary(inputs: dict[str, Any], top_k: int = 2**31 - 1) -> dict[str, Any]:
    """The synthetic variant: a pure test of a huge vocabulary."""
    import tensorflow_transform as tft

    ids = tft.compute_and_apply_vocabulary(
        inputs["x"], frequency_threshold=1, top_k=top_k, num_oov_buckets=10, vocab_filename="x"
    )
    return {"x": ids}


def run(args: argparse.Namespace, parallelism: Parallelism, work_dir: Path) -> Ledger:
    if args.classifier == "criteo":
        types, module = CRITEO_TYPES, UserModule(MODULE_FILE)
        threshold = 5 if args.frequency_threshold is None else args.frequency_threshold
        config = {"frequency_threshold": threshold}
        function = partial(module.load().preprocessing_fn, custom_config=config)
        preprocessing = Preprocessing(function, schema_of(types), module)
    else:
        types = {"x": "string"}
        preprocessing = Preprocessing(one_vocabulary, schema_of(types))
    dataset, read = _rows(args, read_options(types), parallelism, work_dir)
    staging = work_dir / "output"
    fitted = fit(preprocessing, [dataset], staging, parallelism, work_dir / "analysis")
    chain = Chain([dataset])
    count = len(chain.units)
    paths = [staging / f"features_train-{i:05d}-of-{count:05d}.tfrecord.gz" for i in range(count)]
    receipts = fitted.materialize(chain, paths, "tfrecord", parallelism, work_dir)
    written = reconcile(chain.units, receipts)
    for receipt in receipts:
        (output,) = receipt.outputs
        check_size(output.path, Path(output.path).stat().st_size, output, "Nothing was published.")
    ledger = read or written + dataset.set_aside
    if ledger.total.rows_out != written.total.rows_out:
        raise LedgerError(f"Read {ledger.total.rows_out:,} rows, wrote {written.total.rows_out:,}.")
    write_manifest(staging, ledger)
    _replace_outputs(staging, args.output)
    return ledger


def _rows(
    args: argparse.Namespace, options: ReadOptions, parallelism: Parallelism, work_dir: Path
) -> tuple[Dataset, Ledger | None]:
    """The rows in the order to write them, and the ledger of the shuffle, if there is one."""
    if not args.shuffle:
        return open_dataset(args.input, options, parallelism, work_dir), None
    shuffled, settings = work_dir / "shuffled", IngestSettings(shuffle=True)
    ledger = ingest({"train": args.input}, options, settings, shuffled, parallelism, work_dir)
    return open_examples(shuffled).dataset("train"), ledger


def _replace_outputs(staging: Path, output: Path) -> None:
    for earlier in output.glob("features_train-*-of-*.tfrecord.gz"):
        earlier.unlink()
    for path in staging.iterdir():
        if path.is_dir():
            shutil.rmtree(output / path.name, ignore_errors=True)
        path.replace(output / path.name)


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--input", required=True, help="a file, folder or glob of tab-separated text"
    )
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument(
        "--classifier",
        choices=["criteo", "synthetic"],
        default="criteo",
        help="synthetic reads one token a line, as the column x",
    )
    parser.add_argument("--benchmark_type", choices=["tft"], default="tft")
    parser.add_argument("--frequency_threshold", type=int, help="default: 5")
    parser.add_argument("--no-shuffle", dest="shuffle", action="store_false")
    parser.add_argument("--shuffle", dest="old_flag", action="store_true", help="as --no-shuffle")
    args, beam_args = parser.parse_known_args(argv)
    known = PipelineOptions([]).get_all_options().keys() | {"fullcount_memory"}
    for name in (arg[2:].partition("=")[0] for arg in beam_args if arg.startswith("--")):
        if name not in known:
            logging.warning("--%s is not an option of this command; passing it to Beam.", name)
    if args.classifier == "synthetic" and args.frequency_threshold is not None:
        parser.error("the synthetic variant has a fixed frequency_threshold of 1")
    if args.old_flag:
        logging.warning("--shuffle turns shuffling off, as in the original. Use --no-shuffle.")
        args.shuffle = False
    return args, beam_args


def main(argv: Sequence[str] | None = None) -> int:
    args, beam_args = _parse(argv)
    start = time.perf_counter()
    try:
        with work_area(args.output) as work_dir:
            total = run(args, Parallelism(beam_args=beam_args), work_dir).total
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    print(json.dumps({**vars(total), "seconds": round(time.perf_counter() - start, 2)}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
