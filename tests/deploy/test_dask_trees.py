"""Streamed trees on a real Dask cluster, against the same job on this machine."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from distributed import Client

from tests.deploy import support
from tests.deploy.dask_cluster import beam_args, dask_cluster
from tests.features.support import configure
from tests.model.test_histogram_trees import OBJECTIVES, SAMPLING, rows_for

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    trainer = {"label": "label", "weight": "weight", "method": "streaming", "params": SAMPLING}
    rows, folder = rows_for(OBJECTIVES[1], 900_000), tmp_path_factory.mktemp("trees")
    return configure(folder, rows, examples={"num_files": 5}, trainer=trainer | {"trees": 30})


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
