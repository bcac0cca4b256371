"""ExampleGen: from input files to the splits of an Examples artifact."""

from pathlib import Path

from fullcount.data.ingest.run import ingest
from fullcount.errors import InputError, notify, quote, refuse
from fullcount.pipeline.settings import ExampleGenSettings
from fullcount.pipeline.step import Execution
from fullcount.storage.layout import SPLIT_NAME


def example_gen(settings: ExampleGenSettings, execution: Execution) -> None:
    (examples,), wanted = execution.outputs["examples"], settings.ingest
    for name in wanted.shares or settings.patterns:
        if not SPLIT_NAME.fullmatch(name):
            raise InputError(f"Split name {quote(name)} may hold only letters, digits, - and _.")
    if wanted.split_by and (wanted.opaque_records or not wanted.shares):
        raise InputError("`partition_feature_name` needs tf.Example input and output splits.")
    if wanted.split_by_time is not None and not wanted.shares:
        raise InputError("`split_by_time` divides one input, and these splits come ready-made.")
    refuse("", [*wanted.problems(), *wanted.time_problems()])
    if wanted.shares and settings.replaces_stock:
        notify(
            "Rows go to other splits than stock ExampleGen gave them, so do not evaluate a model "
            "trained on stock's splits on these."
        )
    uri = Path(examples.uri)
    ingest(settings.paths, settings.read, wanted, uri, execution.parallelism, execution.work_dir)
    examples.declared["span"] = settings.span
    given = {
        "span": settings.span,
        "version": settings.version,
        "input_fingerprint": settings.fingerprint,
        "payload_format": settings.opaque_payload,
    }
    examples.custom |= {key: value for key, value in given.items() if value is not None}
