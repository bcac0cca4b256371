"""What Transform, the runners and the stores do when an extra is not installed."""

import fsspec
import pytest

from fullcount import InputError, Parallelism, imports
from fullcount.engine import Receipt, Unit, run_units
from fullcount.pipeline.settings import TransformSettings
from fullcount.storage.listing import list_files

UNITS = [Unit(key, "file.csv", size=1) for key in "ab"]


@pytest.fixture(autouse=True)
def no_extras(monkeypatch):
    monkeypatch.setattr(imports, "find_spec", lambda name: None)


def work(unit):
    return Receipt(unit.key)


@pytest.mark.parametrize(
    ("flag", "extra"),
    [("--runner=DaskRunner", "dask"), ("--runner=FlinkRunner", "beam"), ("--job_name=a", "beam")],
)
def test_beam_args_name_their_extra_before_any_work(tmp_path, flag, extra):
    with pytest.raises(InputError, match=f"needs fullcount's `{extra}` extra"):
        run_units(work, UNITS, Parallelism(beam_args=[flag]), tmp_path, label="test")
    assert list(tmp_path.rglob("*.receipt")) == []


def test_local_workers_and_their_beam_flags_need_no_extra(tmp_path, never_inline):
    parallelism = Parallelism(beam_args=["--direct_num_workers=2"])
    assert parallelism.to_beam_args()[-1] == "--direct_num_workers=2"
    assert run_units(work, UNITS, parallelism, tmp_path, label="test") == list(map(work, UNITS))


@pytest.mark.parametrize(
    "settings",
    [
        {"module_file": "module.py"},
        {"preprocessing_fn": "module.function"},
        {"stats_options_updater_fn": "module.function"},
        {"graph": True},
        {"force_tf_compat_v1": True},
    ],
)
def test_a_transform_that_needs_tensorflow_is_refused_before_it_starts(settings):
    settings = TransformSettings(**settings)
    with pytest.raises(InputError, match="needs fullcount's `tfx` extra"):
        settings.function()(settings, None)


def test_an_s3_url_names_its_extra(monkeypatch):
    def without_s3fs(url, **settings):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec.core, "url_to_fs", without_s3fs)
    with pytest.raises(InputError, match="s3://data/rows needs fullcount's `s3` extra"):
        list_files("s3://data/rows")


@pytest.mark.parametrize(
    "statement",
    ["from fullcount.components import Trainer", "from fullcount.sharding import make_dataset"],
)
def test_importing_a_name_that_needs_tensorflow_is_an_import_error(statement):
    with pytest.raises(ImportError, match=r"pip install '\.\[tfx\]'"):
        exec(statement)
