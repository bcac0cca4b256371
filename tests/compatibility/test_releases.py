"""What release 1's own code wrote and offered, under today's code."""

import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

import fullcount
from fullcount.cli import main
from fullcount.statistics.files import read_statistics, statistics_path
from tests.compatibility import surface
from tests.compatibility.surface import printed
from tests.support import shop_rows, write_project

COMMIT = "bbce139"
HERE = Path(__file__).parent
ROWS = 1500
both_configs = pytest.mark.parametrize("name", ["shop", "derived", "times"])


def write_times(folder):
    """Times, booleans and decimals, as text and in their own types."""
    rows = shop_rows(ROWS).assign(id=range(ROWS))
    at = pd.Timestamp("2024-03-13", tz="UTC") + pd.to_timedelta(rows.visits % 5, "h")
    rows = rows.assign(at=at, cheap=rows.price < 30, grade=(rows.visits // 10).map(Decimal))
    rows = rows.assign(at_text=at.dt.strftime("%d/%m/%Y %H:%M"), cheap_text=rows.cheap.map(str))
    folder.mkdir()
    rows.drop(columns=["price", "visits"]).to_parquet(folder / "a.parquet", coerce_timestamps="ms")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two runs of `shop.yaml`, which has a module file, and two each of two configs without."""
    code, folder = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("release-1")
    git = ["git", "-C", HERE.parents[1], "archive", COMMIT, "fullcount"]
    if (archive := subprocess.run(git, capture_output=True)).returncode:
        pytest.skip(f"this checkout's history lacks {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    shop = json.loads(write_project(folder, ROWS).read_text())
    derived = shop | {"name": "derived", "transform": {}, "output": "derived"}
    (folder / "derived.yaml").write_text(json.dumps(derived))
    (folder / "times.yaml").write_text(
        json.dumps(derived | {"name": "times", "output": "times", "input": {"path": "times.d"}})
    )
    write_times(folder / "times.d")
    command = [sys.executable, HERE / "release_1.py", folder]
    environment = os.environ | {"PYTHONPATH": str(code)}
    done = subprocess.run(command, cwd=code, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def said(folder):
    return json.loads((folder / "said.json").read_text())


def artifact(said, name, component, key):
    return Path(said[name]["runs"][0]["components"][component]["artifacts"][key])


def assert_holds(today, then):
    """Today's JSON may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(today[key], value)
    elif isinstance(then, list):
        for own, theirs in zip(today, then, strict=True):
            assert_holds(own, theirs)
    else:
        assert today == then


@both_configs
@pytest.mark.parametrize("command", ["runs", "lineage"])
def test_runs_and_lineage_are_shown_as_they_were(folder, said, name, command):
    config = folder / f"{name}.yaml"
    assert_holds(json.loads(printed(command, config, "--json")), said[name][command])
    assert said[name]["lineage"]["run_id"] in printed(command, config)


@both_configs
def test_the_report_has_what_it_had(folder, said, name, tmp_path):
    def data(page):
        return json.loads(re.search(r'id="data">(.*?)</script>', Path(page).read_text())[1])

    printed("report", folder / f"{name}.yaml", "--to", tmp_path / "page.html")
    then = data(said[name]["runs"][-1]["report"])
    assert then["stages"] and then["model"]
    del then["release"], then["version"]
    assert_holds(data(tmp_path / "page.html"), then)


@both_configs
def test_its_models_predict_what_they_did(folder, said, name, tmp_path):
    data = folder / json.loads((folder / f"{name}.yaml").read_text())["input"]["path"]
    printed("predict", folder / f"{name}.yaml", data, "--to", tmp_path / "command.csv")
    model = artifact(said, name, "Trainer", "model")
    assert fullcount.predict(model, data, tmp_path / "function.csv") == ROWS
    for scores in ("command.csv", "function.csv"):
        assert (tmp_path / scores).read_bytes() == (folder / f"{name}.csv").read_bytes()


def test_unique_rows_keep_their_splits_and_their_statistics(folder, said, tmp_path):
    flags = ["--output", tmp_path, "--until", "StatisticsGen", "--json"]
    today = {"times": {"runs": [json.loads(printed("run", folder / "times.yaml", *flags))]}}
    found = []
    for own in (said, today):
        held_out = pd.read_parquet(artifact(own, "times", "ExampleGen", "examples") / "Split-eval")
        path = statistics_path(artifact(own, "times", "StatisticsGen", "statistics"), "eval")
        features = read_statistics(path).datasets[0].features
        # A decimal without a fraction was FLOAT.
        found.append([held_out.id.tolist(), [f for f in features if f.path.step != ["grade"]]])
    assert found[0] == found[1]


def test_its_examples_are_read_and_still_checked(said, tmp_path):
    examples = shutil.copytree(artifact(said, "shop", "ExampleGen", "examples"), tmp_path / "copy")
    read = pd.concat(b.to_pandas() for b in fullcount.read_examples(examples / "Split-train"))
    assert read.reset_index(drop=True).equals(pd.read_parquet(examples / "Split-train"))
    (file,) = examples.glob("Split-train/*")
    file.write_bytes(file.read_bytes().replace(b"town1", b"city1"))
    with pytest.raises(fullcount.LedgerError, match="was altered"):
        list(fullcount.read_examples(examples / "Split-train"))


def test_its_analyzer_cache_spares_the_rows(folder, said, tmp_path):
    import tensorflow_data_validation as tfdv

    from tests.tensorflow.support import assets, details, run_transform

    stored = functools.partial(artifact, said, "shop")
    run_transform(
        tmp_path,
        stored("ExampleGen", "examples"),
        tfdv.load_schema_text(str(stored("SchemaGen", "schema") / "schema.pbtxt")),
        cache=stored("Transform", "updated_analyzer_cache"),
        module_file=folder / "modules" / "shop.py",
    )
    analysis = details(tmp_path)["analysis"]
    assert analysis["cached_rows"] == analysis["ledger"]["rows_in"] > 0
    towns = stored("Transform", "transform_graph") / "transform_fn" / "assets" / "towns"
    assert assets(tmp_path) == {"towns": towns.read_bytes()}


def test_a_new_run_joins_its_history_and_shows_its_settings(folder, said, tmp_path):
    flags = [folder / "shop.yaml", "--output", shutil.copytree(folder / "out", tmp_path / "out")]
    summary = json.loads(printed("run", *flags, "--json"))
    then = said["shop"]["runs"]
    assert (summary["metrics"], summary["findings"]) == (then[0]["metrics"], then[0]["findings"])
    listed = [run["run_id"] for run in json.loads(printed("runs", *flags, "--json"))]
    assert listed == [run["run_id"] for run in (*then, summary)]
    settings = json.loads(printed("lineage", *flags, "--json"))["settings"]
    assert_holds(settings, said["shop"]["lineage"]["settings"])


def test_every_name_and_argument_is_still_offered(said):
    today = surface.signatures()
    assert len(said["signatures"]) > 40
    for name, parameters in said["signatures"].items():
        positional = [p for p in parameters if p[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name
        assert [p for p in parameters if p not in today[name]] == [], name


def test_every_flag_is_still_offered(said):
    today = surface.flags()
    assert "--no-cache" in said["flags"]["run"]
    for command, flags in said["flags"].items():
        assert set(flags) <= set(today[command]), command


def test_every_config_key_is_still_known(said, tmp_path, capsys):
    config = {}
    for key in [*said["keys"], "trainer.no_such_key"]:
        *sections, name = key.split(".")
        functools.reduce(lambda found, s: found.setdefault(s, {}), sections, config)[name] = None
    (tmp_path / "all.yaml").write_text(json.dumps(config))
    assert main(["check", str(tmp_path / "all.yaml")]) == 2
    assert len(said["keys"]) > 70
    assert re.findall(r"unknown key '(.*?)'", capsys.readouterr().err) == ["trainer.no_such_key"]


def test_its_models_take_data_frames_and_are_a_baseline_once_promoted(folder, said, tmp_path):
    rows, expected = pd.read_csv(folder / "data/shop.csv"), pd.read_csv(folder / "shop.csv")
    predictor = fullcount.Predictor(artifact(said, "shop", "Trainer", "model"))
    for given in (rows, rows[:3], rows.astype(str)):
        found = predictor(given)["probability_1"]
        assert found.equals(expected["probability_1"][: len(given)].astype("float32"))
    config = json.loads((folder / "shop.yaml").read_text()) | {"evaluation": {}}
    config["trainer"]["trees"] += 1
    (folder / "judged.yaml").write_text(json.dumps(config))
    flags = [folder / "judged.yaml", "--output", shutil.copytree(folder / "out", tmp_path / "out")]
    then = said["shop"]["runs"][0]
    printed("promote", *flags, "--run", then["run_id"])
    baseline = json.loads(printed("run", *flags, "--json"))["evaluation"]["baseline"]
    assert baseline["run_id"] == then["run_id"]
    assert baseline["metrics"]["logloss"] == pytest.approx(then["metrics"]["logloss"])
