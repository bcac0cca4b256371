"""Runs from s3:// to s3:// on SeaweedFS, with workers that see no one else's folders."""

import functools
import json
import os
import signal
import sys
from contextlib import ExitStack

import pandas as pd
import pytest
from distributed import Client

from tests.deploy import support
from tests.deploy.dask_cluster import beam_args, dask_cluster
from tests.deploy.proxy import FAULTS, proxy
from tests.deploy.seaweed import BUCKET
from tests.deploy.stored_jobs import Job, Machine, output_of, summary_of

pytestmark = pytest.mark.services

BOTH = ["flights", "criteo"]


@pytest.fixture(scope="module")
def jobs(store, tmp_path_factory):
    return functools.cache(lambda name: Job.named(name, store, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def gate(store):
    """The workers' and the commands' way to the store."""
    with proxy(store.port) as running:
        yield running


@pytest.fixture(scope="module")
def cluster(store, gate, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with dask_cluster(folder, None, store.environment(gate.port), are_apart=True) as (address, _):
        yield address, folder


@pytest.fixture
def machine(store, gate, tmp_path):
    gate.every = 0
    return functools.partial(Machine, store, tmp_path, gate.port)


def work_in(store, config, step, ending):
    return [n for n in store.names(f"{output_of(config)}/.work/{step}") if n.endswith(ending)]


@pytest.mark.parametrize("name", [*BOTH, "module"])
def test_two_workers_that_share_only_the_store_give_the_local_result(
    jobs, store, gate, cluster, machine, name
):
    job, (address, folder), first = jobs(name), cluster, machine()
    config, before = job.config(beam_args(address)), gate.seen["requests"]
    with Client(address, set_as_default=False) as client:
        assert not any(client.run(os.path.exists, str(job.folder)).values())
        done = functools.partial(client.run, lambda dask_worker: dask_worker.state.executed_count)
        earlier, ran = done(), first("run", config, "--json", "--verbose")
        assert all(count > earlier[worker] for worker, count in done().items())
    job.assert_as_local(summary := json.loads(ran.stdout))
    # The last commit, the report and the lock's release come after the count.
    assert -5 <= gate.seen["requests"] - before - summary["store"]["requests"] < 25

    names = store.names(output_of(config))
    assert not [name for name in names if name.startswith(".work")]
    contents = {name: store.read(f"{output_of(config)}/{name}") for name in names}
    for name, content in (contents | {"log": ran.stderr.encode()}).items():
        assert store.key.encode() not in content and store.secret.encode() not in content
        # TensorFlow notes where a graph and its assets were first written.
        assert b"/mirror-" not in content or name.endswith((".pb", ".zip", "log")), name
    assert not list(first.folder.glob("fullcount-*/mirror-*"))
    left = [path for path in folder.glob("worker-*/fullcount-*/**/*") if path.is_file()]
    # A worker keeps its last job, and so the Evaluator's model, until the next one.
    assert sum(path.stat().st_size for path in left if path.parent.name != "vocabularies") < 10**6


def test_a_second_machine_sees_the_runs_reuses_their_cache_and_predicts(
    jobs, store, cluster, machine, tmp_path
):
    job, other = jobs("flights"), machine()
    first = machine().run(config := job.config())
    job.assert_as_local(first)
    assert [run["run_id"] for run in json.loads(other("runs", config, "--json").stdout)] == [
        first["run_id"]
    ]
    again = other.run(config)["components"]
    assert all(again[name]["cached"] for name in (*support.NODES, "Pusher"))
    assert b"<!doctype html>" in store.read(other("report", config).stdout.strip())

    flags = [f"--beam-arg={arg}" for arg in beam_args(cluster[0])]
    model = job.local["components"]["Trainer"]["artifacts"]["model"]
    other("predict", model, job.files[0], "--to", tmp_path / "local.csv")
    other("predict", config, job.input, "--to", tmp_path / "here.csv", *flags)
    other(
        "predict", f"{output_of(config)}/serving", job.input, "--to", f"s3://{BUCKET}/p.csv", *flags
    )
    expected = (tmp_path / "local.csv").read_bytes()
    assert (tmp_path / "here.csv").read_bytes() == store.read(f"s3://{BUCKET}/p.csv") == expected
    flags.append(f"--beam-arg=--temp_location=s3://{BUCKET}/scratch")
    described = json.loads(other("stats", job.input, "--json", *flags).stdout)
    assert described["rows"] == len(pd.read_csv(tmp_path / "local.csv"))
    assert not store.names(f"s3://{BUCKET}/scratch")


@pytest.mark.parametrize("name", BOTH)
def test_one_request_in_twenty_failing_changes_nothing(jobs, gate, cluster, machine, name):
    job, before = jobs(name), gate.seen.copy()
    gate.every = 20
    summary = machine().run(job.config(beam_args(cluster[0])))
    job.assert_as_local(summary)
    assert all(gate.seen[fault] > before[fault] + 5 for fault in FAULTS)


@pytest.mark.parametrize("name", BOTH)
def test_a_killed_command_continues_on_another_machine(jobs, store, cluster, machine, name):
    job = jobs(name)
    config = job.config(beam_args(cluster[0]), transform={"materialize": True})
    with machine().running(config) as process:
        support.wait_for(lambda: work_in(store, config, "Transform", ".parquet"), 600, 0.05)
        process.kill()
    with machine().running(config) as process:
        summary = summary_of(process)
    job.assert_as_local(summary)
    assert "A dead run's lock frees itself" in summary["notes"]
    assert summary["components"]["StatisticsGen"]["cached"]
    assert "Transforming: continuing with" in summary["notes"]
    runs = json.loads(machine()("runs", config, "--json").stdout)
    assert [run["status"] for run in runs] == ["interrupted", "complete"]


@pytest.mark.parametrize("name", BOTH)
def test_a_worker_killed_while_it_writes_changes_nothing(jobs, store, tmp_path, name):
    job = jobs(name)
    with dask_cluster(tmp_path, None, store.environment(), are_apart=True) as (address, workers):
        config = job.config(beam_args(address))

        def writer():
            for number, worker in enumerate(workers, 1):
                for _, _, files in os.walk(tmp_path / f"worker-{number}"):
                    if any(file.endswith(".parquet") for file in files):
                        return worker
            assert process.poll() is None

        with Machine(store, tmp_path).running(config) as process:
            support.wait_for(writer, 600, 0.01).kill()
            job.assert_as_local(summary_of(process))
        assert sorted(worker.poll() is None for worker in workers) == [False, True]


def test_of_two_runs_started_at_once_one_waits(jobs, machine):
    job = jobs("flights")
    config = job.config()
    with machine().running(config) as first, machine().running(config) as second:
        summaries = sorted(map(summary_of, (first, second)), key=lambda s: "Waiting" in s["notes"])
    assert ["Waiting" in run["notes"] for run in summaries] == [False, True]
    assert [run["components"]["Trainer"]["cached"] for run in summaries] == [False, True]
    for summary in summaries:
        job.assert_as_local(summary)
    assert len(json.loads(machine()("runs", config, "--json").stdout)) == 2


def test_a_run_that_has_lost_its_lease_commits_nothing(jobs, store, machine):
    job, shared = jobs("flights"), machine()
    config = job.config()
    with shared.running(config) as frozen:
        support.wait_for(
            lambda: list(shared.folder.glob("*/work-*/.work/Transform/[!.]*")), 300, 0.01
        )
        frozen.send_signal(signal.SIGSTOP)
        summary = shared.run(config)
        before = {n: store.read(f"{output_of(config)}/{n}") for n in store.names(output_of(config))}
        frozen.send_signal(signal.SIGCONT)
        notes = frozen.communicate(timeout=300)[1]
    assert frozen.returncode == 1 and "another run took over" in notes and "Traceback" not in notes
    assert {name: store.read(f"{output_of(config)}/{name}") for name in before} == before
    added = set(store.names(output_of(config))) - set(before)
    assert not [name for name in added if name.endswith("_fullcount.json") or ".cache" in name]
    job.assert_as_local(summary)


def test_clean_removes_old_runs_and_abandoned_parts(jobs, store, machine):
    job, command = jobs("flights"), machine()
    config = job.config()
    old = command.run(config)["components"]["ExampleGen"]["artifacts"]["examples"]
    summary = command.run(config, "--no-cache")
    key = output_of(config).split("/", 3)[3]
    for name in f"{key}/Trainer/model/99/large", f"{key}-of-another/large":
        upload = {"Bucket": BUCKET, "Key": name}
        upload["UploadId"] = store.client.create_multipart_upload(**upload)["UploadId"]
        store.client.upload_part(**upload, PartNumber=1, Body=b"part")
    assert "the parts of 1 unfinished" in command("clean", config).stdout
    left = store.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key)["Uploads"]
    assert [upload["Key"] for upload in left] == [f"{key}-of-another/large"]
    assert not store.names(old)
    again = command.run(config)
    assert again["components"]["Trainer"]["cached"] and again["metrics"] == summary["metrics"]


def test_beams_portable_job_service_with_worker_processes_gives_the_local_result(
    jobs, store, tmp_path
):
    job, ports = jobs("flights"), {role: support.free_port() for role in ("jobs", "workers")}
    environment = store.environment() | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    with ExitStack() as stack:
        for role, port in ports.items():
            script = support.ROOT / "tests" / "deploy" / "beam_services.py"
            command = [*support.apart(tmp_path / role), sys.executable, script, role, port]
            stack.enter_context(support.service(command, tmp_path / f"{role}.log", env=environment))
        support.wait_for(lambda: all(map(support.is_listening, ports.values())))
        args = ["--runner=PortableRunner", f"--job_endpoint=127.0.0.1:{ports['jobs']}"]
        args += [
            "--environment_type=EXTERNAL",
            f"--environment_config=127.0.0.1:{ports['workers']}",
        ]
        args += ["--sdk_location=container", "--fullcount_local_below=0"]
        job.assert_as_local(Machine(store, tmp_path).run(job.config(args)))
    assert list((tmp_path / "workers").glob("fullcount-*"))
    assert not list((tmp_path / "jobs").glob("fullcount-*"))
