"""The whole flights job on a real Dask cluster, against the same job on this machine."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from distributed import Client

from fullcount import InputError, Parallelism
from fullcount.engine import Receipt, Unit, run_units
from fullcount.errors import WorkerDied
from tests.deploy import support
from tests.deploy.dask_cluster import beam_args, dask_cluster

pytestmark = pytest.mark.services

FLIGHTS = support.ROOT / "data" / "flights" / "flights.csv"
# Says which process imported it, and from where.
WITNESS = """
import json, os
with open({log!r}, "a") as log:
    print(json.dumps([os.getpid(), __file__]), file=log)
"""
SAME_BYTES = {
    ("ExampleGen", "examples"): "Split-*/*",
    ("StatisticsGen", "statistics"): "Split-*/*",
    ("Transform", "transform_graph"): "transform_fn/assets/*",
    ("Transform", "transformed_examples"): "Split-*/*",
    ("Transform", "post_transform_stats"): "*.pb",
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    config = support.flights_config(folder, FLIGHTS)
    (folder / "own").mkdir()
    (folder / "own" / "witness.py").write_text(WITNESS.format(log=str(folder / "imports")))
    with (folder / "flights.py").open("a") as module:
        module.write("import own.witness\n")
    return config


@pytest.fixture(scope="module")
def local(config):
    return support.run(config)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def run_on(address, config, output):
    flags = [f"--beam-arg={arg}" for arg in beam_args(address)]
    return support.run(config, "--output", output, *flags)


def assert_same(summary, local):
    trainer = summary["components"]["Trainer"]
    assert (trainer["rows_in"], trainer["rows_out"]) == support.trainer_counts(FLIGHTS)
    assert summary["metrics"] == local["metrics"]
    for (name, key), pattern in SAME_BYTES.items():
        found, expected = (
            {path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern)}
            for folder in (Path(s["components"][name]["artifacts"][key]) for s in (summary, local))
        )
        assert found and found == expected, key
    graph = Path(summary["components"]["Transform"]["artifacts"]["transform_graph"])
    train = Path(summary["components"]["ExampleGen"]["artifacts"]["examples"], "Split-train")
    carriers = pd.read_parquet(train, columns=["carrier"])["carrier"].value_counts()
    assert (graph / "transform_fn/assets/carrier").read_text().split() == list(carriers.index)


def test_both_workers_get_the_users_code_and_give_the_local_result(
    cluster, config, local, tmp_path
):
    address, workers = cluster
    assert_same(run_on(address, config, tmp_path), local)
    imports = list(map(json.loads, config.with_name("imports").read_text().splitlines()))
    for worker in workers:
        files = [Path(file) for pid, file in imports if pid == worker.pid]
        assert files and all(file.is_relative_to(tmp_path / ".work") for file in files)


def test_a_units_failure_reaches_the_caller_unchanged(cluster, tmp_path):
    def fail(unit):
        if unit.key == "2":
            raise InputError("rows.csv, line 7: too many cells.")
        return Receipt(unit.key)

    units = [Unit(str(number), "rows.csv", 1) for number in range(4)]
    parallelism = Parallelism(beam_args=beam_args(cluster[0]))
    with pytest.raises(InputError, match=r"^rows.csv, line 7: too many cells.$"):
        run_units(fail, units, parallelism, tmp_path, label="Failing")


def test_a_scheduler_that_is_down_is_named(tmp_path):
    args = [*beam_args(f"tcp://127.0.0.1:{support.free_port()}"), "--dask_connection_timeout=1"]
    with pytest.raises(InputError, match="Check --dask_client_address"):
        run_units(print, [Unit("0", "a", 1)], Parallelism(beam_args=args), tmp_path, label="Down")


def test_a_scheduler_that_dies_stops_the_job(tmp_path):
    def kill_scheduler(unit):
        os.kill(scheduler, signal.SIGKILL)
        time.sleep(60)

    with dask_cluster(tmp_path) as (address, _):
        with Client(address, set_as_default=False) as client:
            scheduler = client.run_on_scheduler(os.getpid)
        parallelism = Parallelism(beam_args=[*beam_args(address), "--dask_connection_timeout=3"])
        with pytest.raises(WorkerDied, match="1 of 1 work units not done"):
            run_units(kill_scheduler, [Unit("0", "a", 1)], parallelism, tmp_path, label="Lost")


def test_a_stock_component_in_the_same_pipeline_keeps_every_row(cluster, tmp_path, monkeypatch):
    from tfx import v1 as tfx

    from fullcount.components import StatisticsGen
    from fullcount.components.local import run_local

    monkeypatch.setattr("sys.argv", ["pipeline.py"])  # Stock would take pytest's -v for its own.
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(300)))
    stock = tfx.components.CsvExampleGen(str(tmp_path / "data"))
    stock.with_beam_pipeline_args(["--sdk_container_image=none"])  # Or it builds TFX's package.
    connection = tfx.orchestration.metadata.sqlite_metadata_connection_config
    pipeline = tfx.dsl.Pipeline(
        "mixed",
        str(tmp_path / "root"),
        connection(str(tmp_path / "metadata.sqlite")),
        [stock, StatisticsGen(stock.outputs["examples"])],
        beam_pipeline_args=Parallelism(beam_args=beam_args(cluster[0])).to_beam_args(),
    )
    before = tasks_done(cluster[0])
    assert run_local(pipeline)["components"]["StatisticsGen"]["rows_in"] == 300
    assert tasks_done(cluster[0]) > before


def tasks_done(address):
    with Client(address, set_as_default=False) as client:
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_a_worker_killed_while_it_writes_changes_nothing(cluster, config, local, tmp_path):
    address, workers = cluster

    def writer():
        for worker in workers:
            with suppress(psutil.Error, OSError):
                for file in psutil.Process(worker.pid).open_files():
                    in_transform = Path(file.path).is_relative_to(tmp_path / ".work" / "Transform")
                    if in_transform and file.mode != "r" and file.path.endswith(".parquet"):
                        return worker
        assert not running.done(), running.result()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_on, address, config, tmp_path)
        victim = support.wait_for(writer, 600, pause=0.02)
        victim.kill()
        assert_same(running.result(), local)
    assert sorted(worker.poll() is None for worker in workers) == [False, True]
    # These workers had the earlier run's copy of the module, and must not have used it.
    imports = map(json.loads, config.with_name("imports").read_text().splitlines())
    fresh = {pid for pid, file in imports if Path(file).is_relative_to(tmp_path)}
    assert fresh == {worker.pid for worker in workers}
