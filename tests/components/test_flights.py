"""Copies of the flights sample through a command with one worker, and a script with two."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from ml_metadata import MetadataStore
from ml_metadata.proto import ConnectionConfig

from fullcount.data.examples import open_examples
from fullcount.data.manifest import read_manifest
from fullcount.engine import runner

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "data" / "flights_sample.csv"
# Enough rows that every step hands its units to workers.
FILES = [
    pd.concat([pd.read_csv(SAMPLE).assign(flight=10 * n + i) for i in range(5)]) for n in (0, 1)
]
FLIGHTS = pd.concat(FILES)
UNLABELLED = int(FLIGHTS["arr_delay"].isna().sum())
COMPONENTS = [
    "ExampleGen",
    "StatisticsGen",
    "SchemaGen",
    "ExampleValidator",
    "Transform",
    "Trainer",
]


def python(*args):
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flights é")
    (folder / "data").mkdir()
    for number, rows in enumerate(FILES):
        rows.convert_dtypes().to_csv(folder / "data" / f"{number}.csv", index=False, na_rep="NA")
    return folder


@pytest.fixture(scope="module")
def command(folder):
    config = (ROOT / "configs" / "flights-module.yaml").read_text()
    config = config.replace("../data/flights", "data").replace("336776", str(len(FLIGHTS)))
    (folder / "flights.yaml").write_text(config)
    shutil.copy(ROOT / "configs" / "flights.py", folder)
    flags = ["--workers", 1, "--output", folder / "one", "--json"]
    return python("-m", "fullcount", "run", folder / "flights.yaml", *flags)


@pytest.fixture(scope="module")
def script(folder):
    return python(
        "pipeline.py", "--input", folder / "data", "--output", folder / "two", "--workers", 2
    )


def test_every_row_is_accounted_for(command):
    summary = json.loads(command.stdout)
    assert summary["status"] == "complete"
    assert sorted(summary["components"]) == sorted(COMPONENTS)
    for name in ("ExampleGen", "StatisticsGen", "Transform", "Trainer"):
        found = summary["components"][name]
        dropped = {"missing_label": UNLABELLED} if name == "Trainer" else {}
        assert (found["rows_in"], found["rows_dropped"]) == (len(FLIGHTS), dropped)
        assert found["rows_out"] == len(FLIGHTS) - sum(dropped.values())
    assert summary["metrics"]["auc"] > 0.55


def test_features_give_the_model_that_the_module_file_does(command, folder):
    config = (ROOT / "benchmarks" / "flights.yaml").read_text()
    config = config.replace("../data/flights", "data").replace("336776", str(len(FLIGHTS)))
    (folder / "native.yaml").write_text(config)
    native = python(
        "-m", "fullcount", "run", folder / "native.yaml", "--output", folder / "n", "--json"
    )
    assert json.loads(native.stdout)["metrics"] == json.loads(command.stdout)["metrics"]


def test_standard_error_holds_only_our_notes(command):
    assert [line for line in command.stderr.splitlines() if not line.startswith("note: ")] == []


def test_ml_metadata_holds_the_ledger_and_the_lineage(command, folder):
    connection = ConnectionConfig()
    connection.sqlite.filename_uri = str(folder / "one" / "metadata.sqlite")
    store = MetadataStore(connection)
    examples = store.get_artifacts_by_type("Examples")[0]
    by_file = json.loads(examples.custom_properties["rows_by_file"].string_value)
    assert by_file == read_manifest(examples.uri).ledger.to_dict()["files"]
    assert by_file[str(folder / "data" / "0.csv")]["rows_in"] == len(FILES[0])
    assert len(store.get_events_by_artifact_ids([examples.id])) == 3  # Written once, read twice.


def test_the_script_ends_with_the_table(script):
    rows = {line.split()[0]: line.split()[1:4] for line in script.stdout.splitlines() if line}
    assert rows["Trainer"] == [
        f"{len(FLIGHTS):,}",
        f"{len(FLIGHTS) - UNLABELLED:,}",
        str(UNLABELLED),
    ]
    assert set(COMPONENTS) <= set(rows)


@pytest.mark.parametrize("key", ["ExampleGen/examples", "Transform/transformed_examples"])
def test_the_job_is_large_enough_for_workers_to_start(script, folder, key):
    examples = open_examples(next((folder / "two" / key).iterdir()))
    units = [unit for split in examples.splits for unit in examples.dataset(split).units]
    assert runner._worker_count(units, 2) == 2


@pytest.mark.parametrize(
    "pattern",
    [
        "ExampleGen/examples/*/Split-*/*",
        "StatisticsGen/statistics/*/Split-*/*",
        "Transform/transform_graph/*/transform_fn/assets/*",
        "Transform/transformed_examples/*/Split-*/*",
    ],
)
def test_one_and_two_workers_give_the_same_bytes(command, script, folder, pattern):
    one, two = (
        [p.read_bytes() for p in sorted((folder / run).glob(pattern))] for run in ("one", "two")
    )
    assert one
    assert one == two
