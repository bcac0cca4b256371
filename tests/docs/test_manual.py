"""Runs the manual's examples in a folder that holds the files they name, and follows its links."""

import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

import fullcount
from fullcount.cli import main
from fullcount.data.examples import ExamplesWriter
from fullcount.pipeline.config_file import load_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Commands that are not run here, by how they start, and what covers each.
ELSEWHERE = {
    "make ": "its target is looked up below",
    "source .venv": "the tests run in that environment",
    "fullcount serve": "tests/server",
    "curl ": "tests/server",
    "uv ": "tests/deploy",
    "docker ": "never run, as the manual says",
    "export TF_CONFIG": "tests/model",
    "fullcount run examples/keras_flights": "tests/model",
    "fullcount run configs/criteo.yaml": "the benchmark suite runs its module",
    "python -m benchmarks.criteo_": "tests/tensorflow",
}
# What each Python example leaves behind, by words that only it has.
OUTCOMES = {
    "import CsvExampleGen": lambda n: n["StatisticsGen"].__module__.startswith("fullcount."),
    "DaskRunner": lambda n: "--fullcount_runner=DaskRunner" in n["pipeline"].beam_pipeline_args,
    "quarantine": lambda n: "quarantine" in n["example_gen"].exec_properties["read_options"],
    "8GB": lambda n: "--fullcount_memory=8GB" in n["pipeline"].beam_pipeline_args,
    "for epoch": lambda n: n["batch"].schema.names == ["fare", "company", "tipped"],
    "shard_dataset(": lambda n: list(n["dataset"].as_numpy_iterator()) == [0, 1, 2, 3],
    "generate_statistics(": lambda n: n["statistics"].datasets[0].num_examples == 600,
    "trainer = Trainer(": lambda n: '"label": "late"' in n["trainer"].exec_properties["options"],
    "tips.parquet": lambda n: len(pd.read_parquet("tips.parquet")) == 600,
    "pusher = ": lambda n: "model_blessing" in n["pusher"].inputs,
    "keep_counts": lambda n: "buckets" in n["transform"].exec_properties["features"],
    "clicks.py": lambda n: n["transform"].exec_properties["label"] == "clicked",
}


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (kind, text) in enumerate(BLOCK.findall(page.read_text()))
        if kind == language
    ]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    fare = random.gamma(2, 6, 600).round(2)
    company = random.choice(["Blue", "Sun", "Flash"], 600)
    trips = pd.DataFrame({"fare": fare, "company": company, "tipped": (fare > 10).astype(int)})
    for name in ("trips.csv", "new.csv", "data/trips/march.csv", "data/clicks/day0.csv"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        trips.to_csv(folder / name, index=False)
    for day in range(6):
        (folder / f"days/date=2024-03-2{day}").mkdir(parents=True)
        trips[day::6].to_csv(folder / f"days/date=2024-03-2{day}/trips.csv", index=False)
    page = (ROOT / "docs/evaluation.md").read_text()
    (daily,) = (text for _, text in BLOCK.findall(page) if text.startswith("# daily.yaml"))
    (folder / "daily.yaml").write_text(daily)
    with ExamplesWriter(folder / "logs" / "0.tfrecord.gz", "tfrecord") as writer:
        writer.write(pa.RecordBatch.from_pandas(trips))
        writer.close()
    shutil.copy(ROOT / "configs" / "criteo.py", folder / "clicks.py")
    (config,) = (text for kind, text in BLOCK.findall(PAGES[0].read_text()) if kind == "yaml")
    (folder / "trips.yaml").write_text(config)
    assert main(["run", str(folder / "trips.yaml")]) == 0
    (folder / "examples").symlink_to(next(folder.glob("runs/trips/ExampleGen/examples/*")))
    return folder


@pytest.mark.parametrize("text", blocks("sh"))
def test_commands(text, stage, monkeypatch):
    monkeypatch.chdir(stage)
    targets = re.findall(r"^([\w%-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in text.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[0] == "make":
            assert words[1] in targets or ("bench-%" in targets and words[1].startswith("bench-"))
        if not line.startswith(tuple(ELSEWHERE)):
            assert words[0] == "fullcount"
            assert main(words[1:]) == 0, line


@pytest.mark.parametrize("text", blocks("python"))
def test_python(text, stage, monkeypatch):
    import tensorflow as tf
    from tfx import v1 as tfx

    from fullcount import components, sharding

    monkeypatch.chdir(stage)
    example_gen = components.ExampleGen("trips.csv")
    statistics_gen = components.StatisticsGen(example_gen.outputs["examples"])
    schema_gen = tfx.components.SchemaGen(statistics_gen.outputs["statistics"])
    # What the text around the examples takes as given.
    names = {
        "tfx": tfx,
        "example_gen": example_gen,
        "schema_gen": schema_gen,
        "transform": components.Transform(
            example_gen.outputs["examples"], schema_gen.outputs["schema"]
        ),
        "trainer": components.Trainer(example_gen.outputs["examples"], label="tipped"),
        "model_folder": next(stage.glob("runs/trips/Trainer/model/*")),
        "dataset": tf.data.Dataset.range(4),
    }
    for package in (fullcount, components, sharding):
        names |= {name: getattr(package, name) for name in package.__all__}
    exec(text, names)
    (check,) = (check for mark, check in OUTCOMES.items() if mark in text)
    assert check(names)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_configs(text, tmp_path):
    least = {"name": "a", "input": {"path": "a.csv"}, "trainer": {"label": "b"}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(least | yaml.safe_load(text), sort_keys=False))
    assert load_config(tmp_path / "c.yaml").trees["label"]


def test_the_summary_has_the_keys_shown(stage, capfd):
    page = (ROOT / "docs" / "commands.md").read_text()
    (shown,) = (json.loads(text) for kind, text in BLOCK.findall(page) if kind == "json")
    assert main(["run", str(stage / "trips.yaml"), "--json"]) == 0
    summary = json.loads(capfd.readouterr().out)
    assert shown.keys() == summary.keys()
    assert shown["components"]["ExampleGen"].keys() == summary["components"]["ExampleGen"].keys()


def test_the_python_page_lists_exactly_the_public_names():
    from fullcount import components, sharding

    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs/python.md").read_text(), re.M)
    for package in (fullcount, components, sharding):
        cells = (re.findall(r"`(\w+)`", names) for home, names in rows if home == package.__name__)
        assert set(itertools.chain(*cells)) == set(package.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_blocks_name_their_language(page):
    text = page.read_text()
    assert {kind for kind, _ in BLOCK.findall(text)} <= {"sh", "python", "yaml", "json", "text"}
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
