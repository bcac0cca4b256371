"""What each earlier release wrote and offered, under today's code. freeze.py made the archives."""

import functools
import json
import re
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import fullcount
from fullcount.cli import main
from fullcount.imports import has_extra
from fullcount.statistics.files import read_statistics, statistics_path
from tests.compatibility import surface
from tests.compatibility.surface import printed
from tests.support import needs_ml_metadata

FIRST, MIDDLE, LAST = RELEASES = "bbce139", "bb7fa45", "d851edc"
ROWS = 600
JOBS = [
    *((commit, name) for commit in RELEASES for name in ("module", "plain", "script")),
    *((LAST, name) for name in ("gated", "windows")),
]
WITH_PLAN = [(LAST, name) for name in ("plain", "gated", "windows")]
WITH_GRAPH = [job for job in JOBS if job not in WITH_PLAN]
every_job = pytest.mark.parametrize(("commit", "name"), JOBS)
every_release = pytest.mark.parametrize("commit", RELEASES)


class Release:
    """A release's outputs, somewhere else than where it wrote them, and what it said of them."""

    def __init__(self, commit, folder):
        with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        self.folder, self.said = folder, json.loads((folder / "said.json").read_text())

    def config(self, name):
        return self.folder / f"{name}.yaml"

    def data(self, name):
        return self.folder / json.loads(self.config(name).read_text())["input"]["path"]

    def as_written(self, text):
        return text.replace(str(self.folder), self.said["folder"])

    def here(self, path):
        return self.folder / Path(path).relative_to(self.said["folder"])

    def artifact(self, name, component, key):
        return self.here(self.said[name]["runs"][0]["components"][component]["artifacts"][key])

    def json(self, command, name, *flags):
        return json.loads(self.as_written(printed(command, self.config(name), "--json", *flags)))


@pytest.fixture
def release(commit, tmp_path):
    release = Release(commit, tmp_path / "release")
    if commit == LAST:  # The upgrade step that CHANGELOG.md gives.
        config = json.loads(release.config("windows").read_text())
        config["trainer"] = {"label": "bought", "trees": 3}
        release.config("windows").write_text(json.dumps(config))
    return release


def assert_holds(today, then):
    """Today's JSON may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(today[key], value)
    elif isinstance(then, list):
        for ours, theirs in zip(today, then, strict=True):
            assert_holds(ours, theirs)
    else:  # Python 3.12 adds floats with less rounding.
        assert today == (pytest.approx(then, rel=1e-15, abs=0) if isinstance(then, float) else then)


@every_job
def test_runs_and_lineage_are_shown_as_they_were(release, name):
    for command in ("runs", "lineage"):
        assert_holds(release.json(command, name), release.said[name][command])
        assert release.said[name]["lineage"]["run_id"] in printed(command, release.config(name))


@pytest.mark.parametrize(("commit", "name"), [job for job in JOBS if job[1] != "script"])
def test_the_report_has_what_it_had(release, name, tmp_path):
    def data(page):
        text = release.as_written(Path(page).read_text())
        return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])

    printed("report", release.config(name), "--to", tmp_path / "page.html")
    then = data(release.here(release.said[name]["runs"][-1]["report"]))
    assert then["stages"] and then["model"]
    del then["release"], then["version"]
    assert_holds(data(tmp_path / "page.html"), then)


@pytest.mark.parametrize(
    ("commit", "name"),
    [*WITH_PLAN, *(pytest.param(*job, marks=pytest.mark.tfx) for job in WITH_GRAPH)],
)
def test_its_models_predict_what_they_did(release, name, tmp_path):
    printed("predict", release.config(name), release.data(name), "--to", tmp_path / "scores.csv")
    assert (tmp_path / "scores.csv").read_bytes() == (release.folder / f"{name}.csv").read_bytes()


@pytest.mark.skipif(has_extra("tfx"), reason="the extra is installed")
@pytest.mark.parametrize(("commit", "name"), WITH_GRAPH)
def test_a_model_with_only_a_graph_names_the_extra(release, name, tmp_path, capsys):
    flags = [release.config(name), release.data(name), "--to", tmp_path / "scores.csv"]
    assert main(["predict", *map(str, flags)]) == 2
    assert "pip install '.[tfx]'" in capsys.readouterr().err


@pytest.mark.parametrize("commit", [LAST])
def test_a_pushed_version_predicts_what_it_did(release, tmp_path):
    scores, expected = tmp_path / "scores.csv", release.folder / "gated.csv"
    assert fullcount.predict(release.folder / "serving", release.data("gated"), scores) == ROWS
    assert scores.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("commit", [LAST])
def test_the_promoted_model_stays_in_use_until_a_new_run_passes_the_gate(release):
    config, then = release.config("gated"), release.said["gated"]["runs"]

    def in_use():
        return [
            line.split()[0] for line in printed("runs", config).splitlines() if "in use" in line
        ]

    assert in_use() == ["promoted"]
    summary = release.json("run", "gated", "--run-id", "today")
    baseline, promoted = summary["evaluation"]["baseline"], then[2]["evaluation"]
    assert baseline["run_id"] == "promoted"
    assert baseline["metrics"] == pytest.approx(promoted["metrics"])
    assert in_use() == ["today"]
    # The earlier runs now have records, and no longer depend on ML Metadata's file.
    (release.folder / "gated" / "metadata.sqlite").unlink()
    assert_holds(release.json("runs", "gated")[:-1], then)
    printed("promote", config, "--run", "blessed")
    printed("clean", config, "--keep", 0)
    assert in_use() == ["blessed"]
    assert [run["cleaned"] for run in release.json("runs", "gated")].count(False) == 1


@every_release
def test_unique_rows_keep_their_splits_and_their_statistics(release, tmp_path):
    flags = ["--output", tmp_path / "new", "--until", "StatisticsGen"]
    components = release.json("run", "plain", *flags)["components"]

    def today(_, component, key):
        return Path(components[component]["artifacts"][key])

    results = []
    for artifact in (release.artifact, today):
        held_out = pd.read_parquet(artifact("plain", "ExampleGen", "examples") / "Split-eval")
        path = statistics_path(artifact("plain", "StatisticsGen", "statistics"), "eval")
        features = read_statistics(path).datasets[0].features
        # A decimal without a fraction was FLOAT, and times were counted as they were written.
        same = [f for f in features if f.path.step[0] not in ("grade", "at_text")]
        results.append([sorted(held_out.id), same])
    assert results[0] == results[1]


@every_release
def test_its_examples_are_read_and_still_checked(release):
    split = release.artifact("module", "ExampleGen", "examples") / "Split-train"
    rows = pd.concat(batch.to_pandas() for batch in fullcount.read_examples(split))
    assert rows.reset_index(drop=True).equals(pd.read_parquet(split))
    (file,) = split.iterdir()
    file.write_bytes(file.read_bytes().replace(b"town1", b"city1"))
    with pytest.raises(fullcount.LedgerError, match="was altered"):
        list(fullcount.read_examples(split))


@pytest.mark.tfx
@every_release
def test_its_analyzer_cache_spares_the_rows(release, tmp_path, monkeypatch):
    import tensorflow_data_validation as tfdv

    from tests.tensorflow.support import assets, details, run_transform

    stored = functools.partial(release.artifact, "script")
    # An entry is named after its file's inode, which an archive does not keep.
    (entry,) = stored("Transform", "updated_analyzer_cache").glob("*.state")
    monkeypatch.setattr("fullcount.tensorflow.transform.analysis.unit_key", lambda *_: entry.stem)
    run_transform(
        folder := tmp_path / "new",
        stored("ExampleGen", "examples"),
        tfdv.load_schema_text(str(stored("SchemaGen", "schema") / "schema.pbtxt")),
        cache=stored("Transform", "updated_analyzer_cache"),
        module_file=release.folder / "shop.py",
    )
    analysis = details(folder)["analysis"]
    assert analysis["cached_rows"] == analysis["ledger"]["rows_in"] > 0
    towns = stored("Transform", "transform_graph") / "transform_fn" / "assets" / "towns"
    assert assets(folder) == {"towns": towns.read_bytes()}


@pytest.mark.tfx
@every_release
def test_a_new_run_joins_its_history_and_has_a_promoted_model_as_baseline(release):
    config, then = release.config("module"), release.said["module"]["runs"]
    summary = release.json("run", "module")
    assert summary["metrics"] == pytest.approx(then[0]["metrics"], abs=1e-5)
    assert summary["findings"] == then[0]["findings"]
    listed = [run["run_id"] for run in release.json("runs", "module")]
    assert listed == [run["run_id"] for run in (*then, summary)]

    settings = json.loads(config.read_text()) | {"evaluation": {}}
    settings["trainer"]["trees"] += 1
    config.write_text(json.dumps(settings))
    printed("promote", config, "--run", then[0]["run_id"])
    baseline = release.json("run", "module")["evaluation"]["baseline"]
    assert baseline["run_id"] == then[0]["run_id"]
    assert baseline["metrics"]["logloss"] == pytest.approx(then[0]["metrics"]["logloss"])


@pytest.mark.tfx
@every_release
def test_its_models_take_data_frames(release):
    rows = pd.read_csv(release.folder / "data" / "shop.csv")
    expected = pd.read_csv(release.folder / "module.csv")["probability_1"].astype("float32")
    predictor = fullcount.Predictor(release.artifact("module", "Trainer", "model"))
    for frame in (rows, rows[:3], rows.astype(str)):
        assert predictor(frame)["probability_1"].equals(expected[: len(frame)])


@needs_ml_metadata
@every_job
def test_ml_metadatas_own_client_reads_what_sqlite3_does(release, name):
    from fullcount.pipeline.config import MetadataConfig
    from fullcount.pipeline.mlmd import open_store
    from fullcount.pipeline.mlmd_import import MetadataSource, runs_in_store

    # Without the steps' folders, the artifacts keep the paths that they were written with.
    shutil.copy(release.folder / name / "metadata.sqlite", release.folder)
    source = MetadataSource(MetadataConfig(), release.folder)
    ours, theirs = source.runs(()), runs_in_store(open_store(source.config, source.file), name)
    for step in (step for run in (*ours, *theirs) for step in run.attempts):
        step.seconds = 0  # A config's run has more exact ones.
    assert [run.attempts for run in ours] == [run.attempts for run in theirs] != []


@pytest.mark.tfx
@every_release
def test_every_name_and_argument_is_still_offered(release):
    today = surface.signatures()
    assert len(release.said["signatures"]) > 40
    for name, parameters in release.said["signatures"].items():
        positional = [p for p in parameters if p[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name
        assert [p for p in parameters if p not in today[name]] == [], name


@every_release
def test_every_flag_is_still_offered(release):
    today = surface.flags()
    assert "--no-cache" in release.said["flags"]["run"]
    for command, flags in release.said["flags"].items():
        assert set(flags) <= set(today[command]), command


@every_release
def test_every_config_key_is_known_or_has_its_upgrade_step(release, tmp_path, capsys):
    config = {}
    for key in [*release.said["keys"], "trainer.no_such_key"]:
        *sections, name = key.split(".")
        functools.reduce(lambda inner, s: inner.setdefault(s, {}), sections, config)[name] = None
    (tmp_path / "all.yaml").write_text(json.dumps(config))
    assert main(["check", str(tmp_path / "all.yaml")]) == 2
    assert len(release.said["keys"]) > 70
    problems = capsys.readouterr().err
    assert re.findall(r"unknown key '(.*?)'", problems) == ["trainer.no_such_key"]
    assert "line 1: trainer.window_rows: The `windows` method is gone" in problems
