"""What a change to a project that has run once makes run again."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from fullcount.cli import main
from fullcount.engine import runner
from tests.support import WITH_MODULE, results_of, write_config, write_project

ROWS = 3000


@pytest.fixture
def config(tmp_path_factory, request):
    """A test that is marked `tfx` gets a module file."""
    sections = WITH_MODULE if request.node.get_closest_marker("tfx") else {}
    config = write_project(tmp_path_factory.mktemp("cache é"), ROWS, **sections)
    assert main(["run", str(config)]) == 0
    return config


@pytest.fixture
def command(config, capfd):
    def command(name, *flags):
        capfd.readouterr()
        status = main([name, str(config), *map(str, flags)])
        command.out, command.notes = capfd.readouterr()
        assert status == 0, command.notes
        return json.loads(command.out) if "--json" in flags else command.out

    return command


def ran(summary):
    return [name for name, step in summary["components"].items() if not step["cached"]]


def replace_keeping_size_and_time(path, old, new):
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def artifact(summary, component, key):
    return Path(summary["components"][component]["artifacts"][key])


@pytest.mark.parametrize("way", ["features", pytest.param("module", marks=pytest.mark.tfx)])
def test_other_workers_and_a_touched_file_rerun_nothing_and_import_no_tfx(config, command, way):
    (first,) = command("runs", "--json")
    (config.parent / "data" / "shop.csv").touch()
    (config.parent / "modules" / "unrelated.py").write_text("x = 1")
    script = (
        "import sys; from fullcount.cli import main; status = main(sys.argv[1:]);"
        "sys.exit(status or sorted({'tfx', 'tensorflow', 'numba'} & set(sys.modules)) or 0)"
    )
    flags = ["run", config, "--json", "--workers", "1", "--mode", "processes"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    second = json.loads(done.stdout)
    assert ran(second) == []
    assert second["status"] == "complete"
    assert results_of(second) == results_of(first)
    assert Path(second["report"]).is_file()


def test_a_setting_reruns_only_its_step(config, command):
    write_config(config.parent, trainer={"label": "bought", "trees": 6})
    summary = command("run", "--json", "--workers", 3)
    assert ran(summary) == ["Trainer"]
    assert "Trainer runs again because `trees` went from 5 to 6." in command.notes
    write_config(config.parent)
    assert ran(command("run", "--json")) == []


@pytest.mark.tfx
def test_a_helper_outside_the_module_folder(config, command):
    replace_keeping_size_and_time(config.parent / "library" / "shop_rules.py", b"8", b"3")
    summary = command("run", "--json")
    assert ran(summary) == ["Transform", "Trainer"]
    assert "shop_rules.py" in summary["components"]["Transform"]["reason"]
    rows = pd.read_parquet(artifact(summary, "Transform", "transformed_examples") / "Split-train")
    assert rows["price"].nunique() == 3


def test_data_with_the_same_size_and_time(config, command):
    replace_keeping_size_and_time(config.parent / "data" / "shop.csv", b"town1,", b"Oslo1,")
    summary = command("run", "--json")
    assert {"ExampleGen", "StatisticsGen", "Transform", "Trainer"} <= set(ran(summary))
    assert "1 input file was changed ('shop.csv')" in command.notes
    folder = artifact(summary, "ExampleGen", "examples")
    assert sum((pd.read_parquet(s)["town"] == "Oslo1").sum() for s in folder.glob("Split-*")) == 1


@pytest.mark.tfx
def test_deleted_and_altered_artifact_files_are_made_again(config, command, capfd):
    before = command("runs", "--json")[-1]
    expected = results_of(before)
    next(artifact(before, "ExampleGen", "examples").glob("Split-eval/*")).unlink()
    vocabulary = artifact(before, "Transform", "transform_graph") / "transform_fn/assets/towns"
    replace_keeping_size_and_time(vocabulary, b"town", b"city")
    next(artifact(before, "Trainer", "model").rglob("metrics.json")).write_text("{}")

    flags = [config, config.parent / "data", "--to", config.parent / "scores.csv"]
    assert main(["predict", *map(str, flags)]) == 1
    assert "missing or altered" in capfd.readouterr().err

    after = command("run", "--json")
    assert ran(after) == ["ExampleGen", "Transform", "Trainer"]
    assert after["components"]["ExampleGen"]["reason"].endswith(".parquet is missing")
    assert after["components"]["Transform"]["reason"].endswith("towns was altered")
    assert results_of(after) == expected


@pytest.mark.tfx
def test_lineage_names_files_rows_code_and_settings(config, command):
    replace_keeping_size_and_time(config.parent / "data" / "shop.csv", b"town1,", b"Oslo1,")
    command("run")
    lineage = command("lineage", "--json")
    (data,) = lineage["inputs"]
    assert (data["path"], data["rows_in"]) == (str(config.parent / "data" / "shop.csv"), ROWS)
    assert sorted(Path(file["path"]).name for file in lineage["code"]) == [
        "shop.py",
        "shop_rules.py",
    ]
    assert lineage["settings"]["Trainer"]["trees"] == 5
    first = command("lineage", "--json", "--run", command("runs", "--json")[0]["run_id"])
    assert first["inputs"][0]["digest"] != data["digest"]
    assert "shop_rules.py" in command("lineage")


def test_clean_keeps_what_the_last_run_uses(config, command):
    write_config(config.parent, trainer={"label": "bought", "trees": 6})
    last = command("run", "--json")  # It shares all but its model with the run before it.
    expected, folders = results_of(last), lambda: set(config.parent.glob("out/[A-Z]*/[!.]*/*"))
    before = folders()
    assert "Would remove" in command("clean", "--dry-run")
    assert folders() == before
    command("clean")
    used = {Path(uri) for step in last["components"].values() for uri in step["artifacts"].values()}
    assert folders() == used < before
    runs = command("runs", "--json")
    assert (runs[0]["cleaned"], runs[-1]["cleaned"]) == (True, False)
    assert results_of(runs[-1]) == expected
    command("predict", config.parent / "data", "--to", config.parent / "scores.csv")
    write_config(config.parent, trainer={"label": "bought", "trees": 2})
    assert ran(command("run", "--json")) == ["Trainer"]


def test_cleaning_a_copy_leaves_the_original(config, command):
    shutil.copytree(config.parent / "out", config.parent / "copy")
    files = set(config.parent.glob("out/**/*"))
    command("clean", "--keep", 0, "--output", config.parent / "copy")
    assert set(config.parent.glob("out/**/*")) == files


def test_no_cache_and_single_nodes(config, command, capfd):
    assert ran(command("run", "--json", "--no-cache", "--until", "ExampleGen")) == ["ExampleGen"]
    assert main(["run", str(config), "--only", "StatisticsGen", "--run-id", "night"]) == 2
    assert "needs ExampleGen" in capfd.readouterr().err
    for node in ("ExampleGen", "ExampleGen", "StatisticsGen"):
        summary = command("run", "--json", "--only", node, "--run-id", "night")
    assert (summary["status"], list(summary["components"])) == (
        "partial",
        ["ExampleGen", "StatisticsGen"],
    )


@pytest.mark.tfx
def test_a_python_pipeline_with_tfx_s_cache(tmp_path):
    from tfx import v1 as tfx

    from fullcount import Parallelism
    from fullcount.components import ExampleGen, StatisticsGen, Transform
    from fullcount.components.local import run_local

    config = write_project(tmp_path, ROWS)

    def run(workers, enable_cache=True):
        examples = ExampleGen(str(config.parent / "data"))
        statistics = StatisticsGen(examples.outputs["examples"])
        schema = tfx.components.SchemaGen(statistics.outputs["statistics"])
        module = str(config.parent / "modules" / "shop.py")
        transform = Transform(
            examples.outputs["examples"], schema.outputs["schema"], module, disable_statistics=True
        )
        store = tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{tmp_path}/db")
        pipeline = tfx.dsl.Pipeline(
            "shop",
            str(tmp_path),
            store,
            [examples, statistics, schema, transform][: 4 if enable_cache else 1],
            enable_cache=enable_cache,
            beam_pipeline_args=Parallelism(workers).to_beam_args(),
        )
        return ran(run_local(pipeline))

    assert len(run(1)) == 4
    assert run(2) == ["SchemaGen"]  # Stock's, which is given a new artifact.
    replace_keeping_size_and_time(
        config.parent / "library" / "shop_rules.py", b"BUCKETS = ", b"BUCKETS=1+"
    )
    assert run(2) == ["Transform"]
    assert run(2, enable_cache=False) == ["ExampleGen"]


@pytest.mark.tfx
def test_a_config_run_writes_no_analyzer_cache(config, command):
    (summary,) = command("runs", "--json")
    assert "updated_analyzer_cache" not in summary["components"]["Transform"]["artifacts"]
    assert list(config.parent.glob("out/**/*.spill")) == []


def test_a_run_whose_processes_start_early_gives_the_same_results(config, command, monkeypatch):
    (first,) = command("runs", "--json")
    started, start = [], runner._start
    monkeypatch.setattr(runner, "_WORTH_AN_EARLY_START", 1)
    monkeypatch.setattr(runner, "_start", lambda *how: (started.append(how[0]), start(*how)))
    flags = "--json", "--workers", 2, "--memory", "100GB"
    assert results_of(command("run", "--no-cache", *flags)) == results_of(first)
    assert ran(command("run", *flags)) == [] and started == [1]
