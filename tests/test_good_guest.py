"""Used as a library, fullcount leaves the process as it found it."""

import subprocess
import sys

import pytest

from tests.support import write_project

SCRIPT = """
import gc, logging, os, signal, sys, warnings
import psutil, pyarrow as pa
{preamble}

def state():
    loggers = [logging.root, logging.getLogger("fullcount")]
    return {{
        "environment": dict(os.environ),
        "logging": [(each.level, each.handlers[:], each.filters[:]) for each in loggers],
        "pool": pa.default_memory_pool().backend_name,
        "threads": (pa.cpu_count(), pa.io_thread_count(), sys.getswitchinterval()),
        "collector": (gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "children": psutil.Process().children(),
    }}

before = state()
import fullcount
from fullcount.engine import runner
runner._INLINE_BYTES = 0
{use}
after = state()
assert not (changed := {{k: (v, after[k]) for k, v in before.items() if after[k] != v}}), changed
"""
STATISTICS = """
files = ["data/shop.csv", "data/more.csv"]
for settings in ({}, {"mode": "processes"}, {"beam_args": ["--runner=FnApiRunner"]}):
    found = fullcount.generate_statistics(files, parallelism=fullcount.Parallelism(2, **settings))
    assert found.datasets[0].num_examples == 200
assert sum(map(len, fullcount.read_examples("data"))) == 200
"""
COMPONENTS = """
from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform
rows = ExampleGen("data")
statistics = StatisticsGen(rows.outputs["examples"])
Transform(rows.outputs["examples"], tfx.dsl.Channel(tfx.types.standard_artifacts.Schema))
store = tfx.orchestration.metadata.sqlite_metadata_connection_config("db")
flags = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
nodes = [rows, statistics]
tfx.orchestration.LocalDagRunner().run(
    tfx.dsl.Pipeline("shop", os.path.abspath("out"), store, nodes, beam_pipeline_args=flags)
)
"""
ON_BEAM = ', {"beam_args": ["--runner=FnApiRunner"]}'
# What Beam, TFX and absl do to the process as they load, or first log, is theirs.
BEAM = "import apache_beam"
TFX = "from tfx import v1 as tfx; import absl.logging; absl.logging.warning('')"


@pytest.mark.parametrize(
    ("preamble", "use"),
    [
        pytest.param("", STATISTICS.replace(ON_BEAM, ""), id="functions"),
        pytest.param(BEAM, STATISTICS, id="functions on Beam", marks=pytest.mark.tfx),
        pytest.param(TFX, COMPONENTS, id="components", marks=pytest.mark.tfx),
    ],
)
def test_nothing_is_changed_for_the_whole_process(tmp_path, monkeypatch, preamble, use):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS")
    write_project(tmp_path, 100)
    header, *rows = (tmp_path / "data" / "shop.csv").read_text().splitlines(keepends=True)
    (tmp_path / "data" / "more.csv").write_text("".join([header, *reversed(rows)]))
    script = SCRIPT.format(preamble=preamble, use=use)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
