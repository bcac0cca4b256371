"""A run in a folder that moves, under limits, and while what it depends on changes."""

import errno
import fcntl
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pandas as pd
import pytest

import fullcount
from fullcount import InputError
from fullcount.cli import main
from fullcount.data.ingest import run as ingesting
from fullcount.evaluation import eval_predictions
from fullcount.pipeline.steps import transform_run
from tests.compatibility.surface import printed
from tests.support import WITH_MODULE, shop_rows, write_project

ROWS = 1500
READS_A_FILE = """
from pathlib import Path
import tensorflow as tf

def preprocessing_fn(inputs):
    towns = (Path(__file__).parent / "towns.txt").read_text().split()
    with tf.init_scope():
        pairs = tf.lookup.KeyValueTensorInitializer(towns, tf.ones(len(towns), tf.int64))
        known = tf.lookup.StaticHashTable(pairs, 0)
    return {"bought": inputs["bought"], "known": known.lookup(inputs["town"])}
"""


def run(config, *flags):
    return json.loads(printed("run", config, "--json", *flags))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fail_once(monkeypatch, owner, name):
    def failing(*_, **__):
        monkeypatch.undo()
        raise InputError("stopped here")

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_an_output_folder_works_elsewhere_and_leaves_the_original_alone(tmp_path, carry):
    config, there = write_project(tmp_path, ROWS), tmp_path / "elsewhere"
    first = run(config)
    carry(tmp_path / "out", there)
    original = files_in(tmp_path / "out")
    flags = [config, "--output", there]
    assert json.loads(printed("lineage", *flags, "--json"))["model"].startswith(str(there))
    printed("predict", *flags, tmp_path / "data", "--to", tmp_path / "scores.csv")
    again = run(*flags)
    assert all(step["cached"] for step in again["components"].values())
    assert again["metrics"] == first["metrics"]
    assert str(tmp_path / "out") not in json.dumps(again)
    printed("clean", *flags, "--keep", 0)
    assert list(there.glob("Trainer/model/[0-9]*/*"))
    assert files_in(tmp_path / "out") == original


def test_interrupted_work_that_was_copied_does_not_lean_on_the_original(tmp_path, monkeypatch):
    config = write_project(tmp_path, ROWS)
    fail_once(monkeypatch, ingesting, "link_examples")
    assert main(["run", str(config)]) == 2
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    summary = run(config, "--output", tmp_path / "copy", "--until", "ExampleGen")
    assert summary["components"]["ExampleGen"]["rows_out"] == ROWS


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.tfx
def test_transform_continues_only_with_the_same_graph(tmp_path, monkeypatch, capfd, changes):
    config = write_project(tmp_path, ROWS, **WITH_MODULE)
    (tmp_path / "modules" / "shop.py").write_text(READS_A_FILE)
    (tmp_path / "modules" / "towns.txt").write_text("town1")
    fail_once(monkeypatch, transform_run, "publish_examples")
    assert main(["run", str(config)]) == 2
    (tmp_path / "modules" / "towns.txt").write_text("town2" if changes else "town1")
    examples = run(config, "--memory", "2GB")["components"]["Transform"]["artifacts"]
    assert ("Transforming: continuing" in capfd.readouterr().err) != changes
    known = pd.read_parquet(examples["transformed_examples"], columns=["known"]).known.sum()
    assert known == (shop_rows(ROWS).town == ("town2" if changes else "town1")).sum()


def test_less_memory_keeps_the_finished_steps_and_units(tmp_path, monkeypatch, capfd):
    config = write_project(tmp_path, ROWS)
    fail_once(monkeypatch, eval_predictions, "score_eval")
    assert main(["run", str(config), "--memory", "8GB"]) == 2
    components = run(config, "--memory", "3GB")["components"]
    assert [name for name, step in components.items() if not step["cached"]] == ["Trainer"]
    assert "Reading examples: continuing" in capfd.readouterr().err
    assert not run(config, "--memory", "9GB")["components"]["StatisticsGen"]["cached"]


def test_an_empty_extra_split_goes_through_every_step(tmp_path):
    splits = {"none": 1, "train": 2000, "eval": 1000}
    config = write_project(tmp_path, 60, splits=splits, validation={"stop_on": ["anomalies"]})
    summary = run(config)
    assert summary["status"] == "complete"
    assert not [finding for finding in summary["findings"] if finding["split"] == "none"]


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch, capfd):
    write_project(tmp_path, 30)
    monkeypatch.chdir(tmp_path)
    before, url = set(tmp_path.iterdir()), f"memory://bucket/{tmp_path.name}"
    for command, name in {
        f"run shop.yaml --until=ExampleGen --output={url}": "reports",
        f"report shop.yaml --output={url} --to={url}/page.html": "page.html",
        f"compile shop.yaml --target=airflow --to={url}/dag.py": "dag.py",
        f"stats data --html={url}/stats.html": "stats.html",
        f"stats data --output={url}/stats.pb": "stats.pb",
    }.items():
        assert main(command.split()) == 0 and fsspec.filesystem("memory").exists(f"{url}/{name}")
    fullcount.generate_statistics_from_csv("data", output_path=f"{url}/statistics")
    assert fsspec.filesystem("memory").size(f"{url}/statistics")
    for command, message in {
        f"init data --label=bought --dir={url}": "cannot be written to a URL",
        "stats data --quarantine=unknown://bucket/rows": "a scheme that fsspec knows",
        f"compile shop.yaml --target=airflow --to=dag.py --output={url} "
        "--beam-arg=--s3_secret_access_key=hunter2": "AWS's variables",
    }.items():
        assert main(command.split()) == 2
        assert message in (error := capfd.readouterr().err) and "hunter2" not in error
    with pytest.raises(InputError, match="a Path cannot hold a URL"):
        fullcount.predict("model", "data", Path("s3://bucket/scores.csv"))
    assert set(tmp_path.iterdir()) == before


def test_predictions_are_not_written_where_the_next_run_would_read_them(tmp_path, capfd):
    config = write_project(tmp_path, 30)
    assert main(["predict", str(config), "new.csv", "--to", str(tmp_path / "data/scores.csv")]) == 2
    assert "inside input.path" in capfd.readouterr().err


def test_a_mount_without_locks_gives_a_result_and_a_note(tmp_path, monkeypatch, capfd):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    summary = run(write_project(tmp_path, ROWS), "--until", "StatisticsGen")
    assert summary["components"]["StatisticsGen"]["rows_out"] == ROWS
    assert "has no locks" in capfd.readouterr().err


@pytest.mark.parametrize("limit", [2_000, 100_000, 400_000])
@pytest.mark.slow
def test_a_file_size_limit_is_a_short_error(tmp_path, limit):
    config = write_project(tmp_path, 40_000)
    done = subprocess.run(
        [sys.executable, "-m", "fullcount", "run", config, "--until", "ExampleGen"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert f"size limit of {limit:,} bytes" in done.stderr
    assert "Traceback" not in done.stderr


def test_kernels_load_and_compile_where_nothing_can_be_written(tmp_path):
    (tmp_path / "doubling.py").write_text(
        "from fullcount.engine.kernels.compiler import kernel\n"
        "@kernel\ndef twice(n):\n    return 2 * n\n"
    )
    script = """
import tempfile
from numba.core import caching
def read_only(*_, **__):
    raise OSError(30, "Read-only file system")
tempfile.TemporaryFile = caching.IndexDataCacheFile._open_for_write = read_only
import doubling, pyarrow as pa
from fullcount.engine.kernels.hashing import _hash_all, hash_bytes
hash_bytes(pa.array(["a"]))
print(doubling.twice(21), sum(_hash_all.stats.cache_hits.values()))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["42", "1"], done.stderr
    assert "Set NUMBA_CACHE_DIR" in done.stderr
