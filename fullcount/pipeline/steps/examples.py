"""ExampleGen: from input files to the splits of an Examples artifact."""

from pathlib import Path

from fullcount.data.ingest.run import ingest
from fullcount.data.manifest import read_manifest
from fullcount.errors import InputError, LedgerError, notify, quote, refuse
from fullcount.pipeline.settings import ExampleGenSettings
from fullcount.pipeline.step import Execution
from fullcount.storage.layout import SPLIT_NAME


def example_gen(settings: ExampleGenSettings, execution: Execution) -> None:
    (examples,), options = execution.outputs["examples"], settings.ingest
    for name in options.shares or settings.patterns:
        if not SPLIT_NAME.fullmatch(name):
            raise InputError(f"Split name {quote(name)} may hold only letters, digits, - and _.")
    if options.split_by and (options.opaque_records or not options.shares):
        raise InputError("`partition_feature_name` needs tf.Example input and output splits.")
    if options.split_by_time is not None and not options.shares:
        raise InputError("`split_by_time` divides one input, and these splits come ready-made.")
    refuse("", [*options.problems(), *options.time_problems()])
    if options.shares and settings.replaces_stock:
        notify(
            "Rows go to other splits than stock ExampleGen gave them, so do not evaluate a model "
            "trained on stock's splits on these."
        )
    uri = Path(examples.uri)
    where = uri, execution.parallelism, execution.work_dir
    ledger = ingest(settings.paths, settings.read, options, *where, settings.replaces_stock)
    if judged := (folder := execution.input_folder("judged_examples")) and read_manifest(folder):
        then, now = ({n: c.rows_in for n, c in x.files.items()} for x in (judged.ledger, ledger))
        if then != now:
            raise LedgerError("The input has changed since the model was judged. Run again.")
    examples.declared["span"] = settings.span
    properties = {
        "span": settings.span,
        "version": settings.version,
        "input_fingerprint": settings.fingerprint,
        "payload_format": settings.opaque_payload,
    }
    examples.custom |= {key: value for key, value in properties.items() if value is not None}
