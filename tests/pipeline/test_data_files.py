"""A step runs again when a file that its module reads has changed, and only then."""

import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import Parallelism
from fullcount.engine.user_modules import UserModule
from fullcount.pipeline.artifact import Artifact
from fullcount.pipeline.cache import Cache
from fullcount.pipeline.execute import RunOptions, execute
from fullcount.pipeline.step import Settings

PRELUDE = """
import glob, json, pathlib, tempfile
import numpy as np, pyarrow.parquet as pq
HERE = pathlib.Path(__file__).parent
COMPUTED = "".join(reversed("txt.timil"))
"""
READERS = {
    "at import": "LIMIT = (HERE / COMPUTED).read_text()\nlimit = lambda _: LIMIT",
    "through a library": "limit = lambda _: np.loadtxt(HERE / COMPUTED)",
    "from the working folder": "limit = lambda _: open(COMPUTED).read()",
    "natively": "limit = lambda _: pq.read_table(f'{HERE}/tables/limit.parquet')[0][0]",
    "in parts": "limit = lambda _: pq.read_table(HERE / 'tables' / 'limit.parquet')[0][0]",
    "by a setting": "limit = lambda config: pq.read_table(config['files'][0])[0][0]",
    "by a listing": "limit = lambda _: max(glob.glob('*', root_dir=HERE / 'marks'))",
    "if it exists": "limit = lambda _: 80 if (HERE / 'marks/80.on').exists() else 20",
}


@dataclass(frozen=True)
class CallsAModule(Settings):
    OUTPUTS = {"result": "Schema"}  # noqa: RUF012

    module_file: str
    custom_config: dict

    def modules(self):
        return [UserModule(Path(self.module_file))]

    def function(self):
        def step(_, execution):
            with self.modules()[0].loaded() as module:
                limit = str(module.limit(self.custom_config))
            Path(execution.outputs["result"][0].uri, "limit").write_text(limit[:2])

        return step


def set_limit(project, limit):
    for folder in ("tables", "marks"):
        (project / folder).mkdir(parents=True, exist_ok=True)
    (project / "limit.txt").write_text(str(limit))
    (project / "marks" / f"{limit}.on").touch()
    pq.write_table(pa.table({"limit": [limit]}), project / "tables" / "limit.parquet")


def run(project, **config):
    output = Artifact("Schema", str(project.parent / "out" / "Step" / "result" / "1"))
    settings, options = CallsAModule(str(project / "m.py"), config), RunOptions(Parallelism(1))
    provenance = execute("Step", settings, {}, {"result": [output]}, options)
    return int(Path(output.uri, "limit").read_text()), provenance


@pytest.mark.parametrize("how", READERS)
def test_an_edit_is_noticed_however_the_file_is_read(tmp_path, monkeypatch, how):
    set_limit(project := tmp_path / "project", 20)
    monkeypatch.chdir(project if how == "from the working folder" else tmp_path)
    (project / "m.py").write_text(PRELUDE + READERS[how])
    config = {"files": [str(project / "tables" / "limit.parquet")]} if "setting" in how else {}
    assert run(project, **config)[0] == 20
    (project / "unread.txt").write_text("new")
    assert run(project, **config)[1].cached
    set_limit(project, 80)
    limit, provenance = run(project, **config)
    assert limit == 80
    assert provenance.reason.startswith("1 data file was changed")
    assert provenance.cache_key.versions["duckdb"] == metadata.version("duckdb")


def test_a_copy_of_the_project_is_judged_by_its_own_files(tmp_path):
    set_limit(project := tmp_path / "project", 20)
    (project / "m.py").write_text(PRELUDE + READERS["at import"])
    run(project)
    shutil.copytree(project, copy := tmp_path / "copy")
    assert run(copy)[1].cached
    set_limit(copy, 80)
    assert run(copy)[0] == 80


def test_what_the_module_writes_is_not_its_input(tmp_path):
    set_limit(project := tmp_path / "project", 20)
    module = """
def limit(_):
    with open(HERE / "calls.log", "a") as log, tempfile.NamedTemporaryFile("w") as scratch:
        print("called", file=log)
        print(20, file=scratch, flush=True)
        return open(scratch.name).read()
"""
    (project / "m.py").write_text(PRELUDE + module)
    assert [run(project)[1].cached for _ in range(2)] == [False, True]


def test_a_module_that_is_edited_after_its_cache_key_was_taken_leaves_no_result(
    tmp_path, monkeypatch, caplog
):
    (project := tmp_path / "project").mkdir()
    module, look_up = project / "m.py", Cache.look_up
    module.write_text("limit = lambda _: 20")
    with monkeypatch.context() as patch:
        patch.setattr(
            Cache, "look_up", lambda *a: module.write_text("limit = lambda _: 80") and look_up(*a)
        )
        assert run(project)[0] == 80
    module.write_text("limit = lambda _: 20")
    assert run(project)[0] == 20
    assert "m.py' changed while it ran" in caplog.text
