"""Runs from S3 to S3 on Flink, Spark and Dask, against the same runs on one machine."""

import json
import os
import re
import shutil

import psutil
import pytest

from tests.clusters.engines import Dask, Flink
from tests.clusters.install import TENSORFLOW_IO
from tests.deploy import support
from tests.deploy.seaweed import BUCKET
from tests.deploy.stored_jobs import output_of, summary_of

pytestmark = pytest.mark.services


def sent(notes):
    """The jobs that went to the cluster, by what `--verbose` says."""
    return re.findall(r"^note: (.*): [\d,.]+ MB on \w+Runner\.$", notes, re.MULTILINE)


def has_worked(host):
    return bool(list(host.folder.glob("fullcount-*")))


def writer(hosts, process):
    """Waits for a worker that has a unit's rows on its disk, and has not uploaded them."""

    def find():
        assert process.poll() is None, process.communicate()[1]
        for host in hosts.workers:
            for mirrors in host.folder.glob("fullcount-*"):
                if any(n.endswith(".parquet") for *_, names in os.walk(mirrors) for n in names):
                    return host

    return support.wait_for(find, 600, 0.02)


def has_examples(store, config):
    return any(name.endswith("_fullcount.json") for name in store.names(output_of(config)))


def job_servers():
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return [command for command in commands if "--job-port" in command]


def test_workers_share_no_folder(engine, hosts, tmp_path):
    first, second = hosts.workers
    first.call("touch", "mine")
    assert (first.folder / "mine").exists()
    second.call("test", "!", "-e", "mine", "-a", "!", "-e", tmp_path)
    for shared in support.ROOT, "/tmp", "/var/tmp":
        assert "Read-only" in first.call("touch", f"{shared}/mine", status=1).stderr


def test_check_names_the_workers(engine, jobs, store, machine):
    config = jobs("short").config(engine.beam_args)
    checked = machine()("check", config)
    assert "cluster: 'worker-1', 'worker-2' can work for" in checked.stdout
    assert re.search("[Tt]raining happens on", checked.stderr)
    assert not store.names(output_of(config))


@pytest.mark.parametrize("name", ["criteo", "related"])
def test_the_result_is_the_local_one(engine, hosts, jobs, store, machine, name):
    config = jobs(name).config(engine.beam_args)
    for folder in (path for host in hosts.workers for path in host.folder.glob("fullcount-*")):
        shutil.rmtree(folder)
    before = None if isinstance(engine, Dask) else engine.jobs()
    ran = machine()("run", config, "--json", "--verbose")
    jobs(name).assert_as_local(json.loads(ran.stdout))
    assert all(map(has_worked, hosts.workers)) and not job_servers()
    assert not [name for name in store.names(output_of(config)) if name.startswith(".work")]
    assert {"Splitting", *["Joining"] * (name == "related")} <= set(sent(ran.stderr))
    assert ran.stderr.index("raining happens on") < ran.stderr.index(" MB on ")
    if before is None:
        assert ("The trees grow on the Dask workers" in ran.stderr) == (name == "criteo")
    else:
        assert engine.jobs() - before == 1
        assert "The trees grow on this machine" in ran.stderr


def test_a_killed_worker_changes_nothing(engine, hosts, jobs, machine):
    with machine().running(jobs("short").config(engine.beam_args)) as process:
        (victim := writer(hosts, process)).kill_all()
        try:
            jobs("short").assert_as_local(summary_of(process))
        finally:
            engine.restart_workers([victim])


def test_a_worker_that_was_cut_off_comes_back_and_does_no_harm(engine, hosts, jobs, store, machine):
    """It is away until the other has done its unit too, and then goes on with that unit."""
    with machine().running(config := jobs("short").config(engine.beam_args)) as process:
        with hosts.cut_off(victim := writer(hosts, process)):
            support.wait_for(lambda: has_examples(store, config) or process.poll(), 900, 1)
        try:
            jobs("short").assert_as_local(summary_of(process))
        finally:
            engine.restart_workers([victim])
    assert not [name for name in store.names(output_of(config)) if name.startswith(".work")]


def test_a_killed_command_leaves_no_server_and_continues(engine, jobs, store, machine):
    config = jobs("short").config(engine.beam_args)

    def is_splitting():
        names = store.names(f"{output_of(config)}/.work")
        return len({os.path.dirname(name) for name in names if name.endswith(".receipt")}) > 1

    with machine().running(config) as process:
        support.wait_for(is_splitting, 600, 0.1)
        assert bool(job_servers()) == (not isinstance(engine, Dask))
        process.kill()
    support.wait_for(lambda: not job_servers(), 30)
    with machine().running(config) as process:
        jobs("short").assert_as_local(summary := summary_of(process))
    assert "Splitting: continuing with" in summary["notes"]


def test_check_names_a_worker_that_is_cut_off(engine, hosts, jobs, machine):
    config, victim = jobs("short").config(engine.beam_args), hosts.workers[1]
    try:
        with hosts.cut_off(victim):
            message = machine()("check", config, status=2).stderr
    finally:
        engine.restart_workers([victim])
    assert re.search(r"only 1 of its 2 hosts answered, and not '(worker-2|10.31.0.5)'", message)


def test_a_worker_with_other_versions_is_refused(engine, hosts, jobs, store, machine):
    config, odd = jobs("short").config(engine.beam_args), hosts.workers[1]
    (described := odd.folder / "other" / "duckdb-0.1.dist-info").mkdir(parents=True, exist_ok=True)
    (described / "METADATA").write_text("Name: duckdb\nVersion: 0.1\n")
    engine.restart_workers([odd], PYTHONPATH=str(odd.home / "other"))
    try:
        message = machine()("check", config, status=2).stderr
    finally:
        engine.restart_workers([odd])
    assert "Worker worker-2: It has duckdb 0.1 instead of" in message and len(message) < 600


def test_check_says_that_the_workers_cannot_see_a_local_output(engine, jobs, machine, tmp_path):
    config = jobs("short").config(engine.beam_args)
    message = machine()("check", config, "--output", tmp_path / "out", status=2).stderr
    assert re.search(r"Worker worker-.: It cannot see .* in an object store", message)


def test_a_wrong_address_is_named_before_any_work(engine, jobs, machine):
    wrong = [re.sub(r"master:\d+", "master:9", arg) for arg in engine.beam_args]
    config = jobs("short").config([*wrong, "--dask_connection_timeout=1"])
    message = machine()("run", config, status=2).stderr
    assert "does not answer" in message and "master:9" in message and "Traceback" not in message


def test_the_tfx_pipeline_gives_the_local_model(engine, store, machine, tmp_path):
    if not isinstance(engine, Flink):
        pytest.skip("One engine is enough.")
    tfx, flights = support.ROOT / ".venv-tfx" / "bin", support.ROOT / "data" / "flights"
    script = [tfx / "python", support.ROOT / "pipeline.py"]
    support.call(*script, "--output", tmp_path / "local")
    data, root = store.upload(flights.iterdir(), "inputs/tfx"), f"s3://{BUCKET}/outputs/tfx"
    places = "--input", data, "--output", root, "--metadata", tmp_path / "metadata.sqlite"
    environment, before = machine().environment | {"PYTHONPATH": str(TENSORFLOW_IO)}, engine.jobs()
    environment["S3_ENDPOINT"] = environment["AWS_ENDPOINT_URL"]
    support.call(
        *script, *places, *(f"--beam-arg={arg}" for arg in engine.beam_args), env=environment
    )
    assert engine.jobs() > before
    for pattern in "Trainer/model/*/*/model.json", "StatisticsGen/statistics/*/Split-train/*.pb":
        (local,) = (tmp_path / "local").glob(pattern)
        assert store.read(f"{root}/{local.relative_to(tmp_path / 'local')}") == local.read_bytes()
