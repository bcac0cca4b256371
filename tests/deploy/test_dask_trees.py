"""Streamed trees on a real Dask cluster, against the same job on this machine."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from distributed import Client, LocalCluster

from tests.deploy import support
from tests.deploy.dask_cluster import beam_args, dask_cluster
from tests.features.support import configure
from tests.model.test_histogram_trees import OBJECTIVES, SAMPLING, rows_for

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Its trees grow for well over the five seconds until the first checkpoint."""
    trainer = {"label": "label", "weight": "weight", "method": "streaming", "params": SAMPLING}
    rows, folder = rows_for(OBJECTIVES[1], 900_000), tmp_path_factory.mktemp("trees")
    return configure(folder, rows, examples={"num_files": 5}, trainer=trainer | {"trees": 60})


def model_of(summary):
    folder = Path(summary["components"]["Trainer"]["artifacts"]["model"])
    return (folder / "Format-Serving" / "model.json").read_bytes()


@pytest.fixture(scope="module")
def local(config):
    return model_of(support.run(config))


@pytest.fixture
def cluster(tmp_path):
    """The flags for it, its workers, and a function that lists each one's pages."""
    with dask_cluster(tmp_path) as (address, workers):
        with Client(address, set_as_default=False) as client:
            folders = client.run(lambda dask_worker: dask_worker.local_directory).values()
        yield (
            [f"--beam-arg={arg}" for arg in beam_args(address)],
            workers,
            lambda: [list(Path(folder).glob("fullcount-*/*.state")) for folder in folders],
        )


def test_both_workers_keep_pages_and_give_the_local_bytes(cluster, config, local, tmp_path):
    flags, _, pages = cluster
    with ThreadPoolExecutor() as pool:
        running = pool.submit(support.run, config, "--output", tmp_path / "out", *flags)
        support.wait_for(lambda: all(pages()) or running.done(), 300)
        assert all(pages()) and not list(tmp_path.glob("out/.work/**/binned"))
        assert model_of(running.result()) == local
    assert not any(pages())


def test_a_killed_workers_pages_are_made_again(cluster, config, local, tmp_path):
    flags, workers, pages = cluster
    with ThreadPoolExecutor() as pool:
        running = pool.submit(support.run, config, "--output", tmp_path / "out", *flags)
        support.wait_for(lambda: list(tmp_path.glob("out/.work/**/checkpoint/*")), 300)
        shards = sum(map(len, pages()))
        workers[0].kill()
        support.wait_for(lambda: max(map(len, pages())) == shards, 60)
        assert model_of(running.result()) == local


def test_a_killed_command_leaves_no_pages_and_continues(cluster, config, local, tmp_path):
    flags, _, pages = cluster
    arguments = [config, "--output", tmp_path / "out", *flags]
    with subprocess.Popen([sys.executable, "-m", "fullcount", "run", *arguments]) as command:
        try:
            support.wait_for(lambda: list(tmp_path.glob("out/.work/**/checkpoint/[0-9a-f]*")), 300)
        finally:
            command.kill()
    support.wait_for(lambda: not any(pages()), 120)
    assert model_of(support.run(*arguments)) == local


@pytest.mark.parametrize("method", ["streaming", "memory"])
def test_the_scheduler_does_not_take_training_for_idleness(config, local, tmp_path, method):
    """With `memory`, the command trains on its own, and the Evaluator needs the cluster again."""
    settings = yaml.safe_load(config.read_text()) | {"evaluation": {"gate": "none"}}
    settings["trainer"]["method"] = method
    (changed := config.with_name(f"{method}.yaml")).write_text(
        yaml.safe_dump(settings, sort_keys=False)
    )
    with small_cluster(tmp_path, n_workers=2) as cluster, ThreadPoolExecutor() as pool:
        running = pool.submit(
            support.run, changed, "--output", tmp_path / "out", *flags_for(cluster)
        )
        support.wait_for(lambda: cluster.scheduler.tasks or running.done(), 120, 0.02)
        cluster.scheduler.idle_timeout = 1
        assert model_of(running.result()) == local
        support.wait_for(lambda: cluster.scheduler.status.name == "closed", 60)


def test_an_adaptive_cluster_keeps_its_busy_workers_and_then_lets_them_go(config, local, tmp_path):
    with small_cluster(tmp_path, n_workers=0) as cluster:
        cluster.adapt(minimum=0, maximum=2, interval="200ms", wait_count=2)
        arguments = config, "--json", "--output", tmp_path / "out", *flags_for(cluster)
        ran = support.fullcount("run", *arguments, timeout=600)
        assert (
            model_of(json.loads(ran.stdout)) == local and "Lost the Dask worker" not in ran.stderr
        )
        support.wait_for(lambda: not cluster.scheduler.workers, 60)


def small_cluster(folder, **settings):
    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
    return LocalCluster(threads_per_worker=1, memory_limit=0, **places, **settings)


def flags_for(cluster):
    return [f"--beam-arg={arg}" for arg in beam_args(cluster.scheduler_address)]
