import itertools
import os
import pickle

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, settings

from fullcount.data.examples import ExamplesWriter, open_dataset
from fullcount.data.readers import planning
from fullcount.data.readers.schemas import unify
from fullcount.data.readers.streams import Source
from fullcount.engine import Parallelism, runner
from fullcount.engine.clusters import jobs
from fullcount.engine.job import Job
from fullcount.engine.kernels.columns import conform
from fullcount.engine.processes import POOL
from fullcount.engine.stored_job import StoredJob
from fullcount.imports import has_extra
from fullcount.read_options import ReadOptions
from fullcount.storage.locations import children
from fullcount.storage.mirror import own_mirror

# Set before any test imports TensorFlow or a cloud library, and inherited by subprocesses.
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_WAIT_POLICY="PASSIVE",  # Tests share the cores, and XGBoost's idle threads would spin.
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_USE_LEGACY_KERAS="1",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Every test in these folders needs the `tfx` extra. Elsewhere, one that does is marked `tfx`.
# The other tests of `data` run again on the old pyarrow.
NOT_READERS = ("test_copies", "test_repeats", "test_time_split")
TFX_FOLDERS = ("components", "deploy", "tensorflow")
collect_ignore = [] if has_extra("tfx") else list(TFX_FOLDERS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in TFX_FOLDERS:
            item.add_marker("tfx")
        if item.path.parent.name == "data" and item.path.stem not in NOT_READERS:
            item.add_marker("old_pyarrow")
        if item.get_closest_marker("tfx") and not has_extra("tfx"):
            item.add_marker(pytest.mark.skip(reason="needs the tfx extra"))


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="runs that the fault test kills")


@pytest.fixture
def read(tmp_path):
    """Reads any input into one table, and checks its rows against the plan on the way."""

    def read(path, parallelism=None, **options):
        parallelism = parallelism or Parallelism()
        dataset = open_dataset(path, ReadOptions(**options), parallelism, tmp_path / ".work")
        batches = []
        for unit in dataset.units:
            unit_batches = list(dataset.read(unit))
            assert unit.rows in (None, sum(batch.num_rows for batch in unit_batches))
            batches += unit_batches
        schema = dataset.schema or unify(batch.schema for batch in batches)
        return pa.Table.from_batches([conform(batch, schema) for batch in batches], schema)

    return read


@pytest.fixture
def small_units(monkeypatch):
    """Makes a file of a few kilobytes span many units and chunks, as a large one does."""
    monkeypatch.setattr(planning, "MIN_UNIT_BYTES", 1500)
    monkeypatch.setattr(Source.chunks, "__defaults__", (0, None, 211))
    monkeypatch.setattr("fullcount.data.readers.streams.CHUNK_BYTES", 211)


@pytest.fixture
def never_inline(monkeypatch):
    """Gives even the smallest job to the workers."""
    monkeypatch.setattr(runner, "_INLINE_BYTES", 0)


@pytest.fixture
def only_in_processes(monkeypatch):
    """With mode="processes", hands this process's own units to a worker process too."""

    def run(job, index):
        job.save()
        with POOL.borrowed(1) as (process,):
            runner._call(process, job, index)

    def switch_on():
        monkeypatch.setattr(runner, "_worker_count", lambda units, cores: cores)
        monkeypatch.setattr(Job, "run", run)

    return switch_on


@pytest.fixture(scope="session")
def run_pipeline():
    """Runs components on TFX's local runner, and returns a function that finds their outputs."""

    def run(folder, components):
        from tfx import v1 as tfx

        store = tfx.orchestration.metadata.sqlite_metadata_connection_config(
            str(folder / "root" / "metadata.sqlite")
        )
        pipeline = tfx.dsl.Pipeline(
            pipeline_name="test",
            pipeline_root=str(folder / "root"),
            components=components,
            metadata_connection_config=store,
            beam_pipeline_args=Parallelism(workers=1).to_beam_args(),
        )
        tfx.orchestration.LocalDagRunner().run(pipeline)
        return lambda component, key: next((folder / "root" / component / key).iterdir())

    return run


@pytest.fixture(scope="module")
def running_s3():
    import s3fs

    from tests.deploy.object_store import object_store

    with object_store() as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield store
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(running_s3, monkeypatch):
    """moto's server, well behaved and with no requests so far."""
    monkeypatch.setattr("fullcount.storage.client._PAUSES", (0, 0))
    running_s3.intercept = lambda environ: None
    running_s3.requests.clear()
    return running_s3


@pytest.fixture
def far_workers(monkeypatch):
    """Beam arguments for workers that run here, but while the command's mirror is out of sight."""

    def run(job, parallelism):
        assert isinstance(job, StoredJob)
        job.save()
        folders = children(own_mirror().root)
        for folder in folders:
            folder.rename(f"{folder}-hidden")
        try:
            for index in job.left():
                pickle.loads(pickle.dumps(job.entry))(index)
        finally:
            for folder in folders:
                os.rename(f"{folder}-hidden", folder)

    monkeypatch.setattr(runner, "run_on_cluster", run)
    monkeypatch.setattr(jobs, "cluster_of", lambda _: None)
    monkeypatch.setattr(Parallelism, "require_extras", lambda _: None)
    return ["--runner=PortableRunner", "--fullcount_local_below=0"]


@pytest.fixture(scope="session")
def write_files(tmp_path_factory):
    """Writes files of the given row counts. Column `id` numbers the rows across all of them."""

    def write(sizes, format="parquet"):
        folder = tmp_path_factory.mktemp("files")
        edges = itertools.accumulate(sizes, initial=0)
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            ids = pa.array(range(start, end), pa.int64())
            names = pa.array([f"row {i}" for i in range(start, end)], pa.string())
            batch = pa.record_batch([ids, names], ["id", "name"])
            if format == "csv":
                lines = [f"{i},row {i}\n" for i in range(start, end)]
                (folder / f"{number:03d}.csv").write_text("id,name\n" + "".join(lines))
                continue
            name = f"{number:03d}.{'parquet' if format == 'parquet' else 'gz'}"
            writer = ExamplesWriter(folder / name, format, batch.schema)
            writer.write(batch)
            writer.close()
        return folder

    return write
