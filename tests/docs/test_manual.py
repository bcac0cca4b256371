"""Runs the manual's examples as a reader would, follows its links, and checks it for gaps."""

import importlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fullcount import ReadOptions, cli
from fullcount.pipeline.config_file import FIELDS, load_config

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A block that starts with a file's name is one that the reader saves.
FILE_NAME = re.compile(r"# ([\w-]+\.(?:yaml|py))\n")
# Commands that are not run here, by how they start, and what covers each.
ELSEWHERE = {
    "pip install": "tests/deploy/test_install.py",
    "docker ": "never run, as the manual says",
    "fullcount run examples/keras_flights": "tests/tensorflow/test_run_fn.py",
}
# What each Python example leaves behind, by words that only it has.
OUTCOMES = {
    "import CsvExampleGen": lambda names: "late" in names["trainer"].exec_properties["options"],
    "LocalDagRunner": lambda names: Path("tfx-models/1/model.json").is_file(),
    "worker_shard()": lambda names: names["rows"] == 3368,
    "generate_statistics(": lambda names: names["statistics"].datasets[0].num_examples == 3368,
    "fullcount.fit(pandas": lambda names: len(names["predictions"]) == 1200,
    "save_config(": lambda names: cli.main(["run", "tips.yaml"]) == 0,
    "cross_val_score(": lambda names: names["accuracies"].min() > 0.95,
    "Predictor(": lambda names: (
        names["scores"][0]["prediction"] == 1 and len(pd.read_csv("scores.csv")) == 3368
    ),
}


def blocks_of(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{n}", marks=[pytest.mark.tfx] * ("from tfx" in text))
        for page in PAGES
        for n, text in enumerate(blocks_of(page, language))
        if language == "yaml" or not FILE_NAME.match(text)  # A module runs with its page.
    ]


def commands_in(text):
    """Each command's words. A command goes on after a backslash, or while a quote is open."""
    pending = ""
    for line in text.replace("\\\n", "").splitlines():
        pending += line
        if pending.count("'") % 2 == 0:
            yield shlex.split(pending, comments=True)
            pending = ""
    assert not pending


@contextmanager
def server(arguments):
    """Runs `fullcount serve` on a free port, and gives that port."""
    command = [sys.executable, "-m", "fullcount", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[1])
        finally:
            process.terminate()
    assert process.returncode == 0


def post(port, url, body):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", url.removeprefix("localhost:8080"), body)
    reply = connection.getresponse()
    assert reply.status == 200
    return json.load(reply)


def follow(page):
    """Saves the page's files and gives its commands, in order. Returns the server's replies."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    replies = []
    with ExitStack() as servers:
        for kind, text in BLOCK.findall(page.read_text()):
            if name := FILE_NAME.match(text):
                Path(name[1]).write_text(text)
            for words in commands_in(text) if kind == "sh" else ():
                match words:
                    case _ if " ".join(words).startswith(tuple(ELSEWHERE)):
                        pass
                    case ["make", target, *_]:
                        assert target in targets
                    case ["cd", folder]:
                        os.chdir(folder)
                    case ["mkdir" | "cp", *_]:
                        subprocess.run(words, check=True)
                    case ["fullcount", "serve", *_]:
                        port = servers.enter_context(server(words[1:]))
                    case ["curl", url, "-d", body]:
                        replies.append(post(port, url, body))
                    case _:
                        assert words[0] == "fullcount"
                        assert cli.main(words[1:]) == 0, words
    return replies


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder in which the tutorial ends, and the replies that its server gave."""
    clone = tmp_path_factory.mktemp("clone")
    (clone / "data").symlink_to(ROOT / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(clone)
        replies = follow(TUTORIAL)
        return Path.cwd(), replies


@pytest.fixture
def reader_folder(tutorial, tmp_path, monkeypatch):
    """A copy of the tutorial's folder, with synthetic trips for the pages that name them."""
    monkeypatch.chdir(shutil.copytree(tutorial[0], tmp_path / "reader"))
    Path("pipeline.yaml").unlink()
    Path("configs").symlink_to(ROOT / "configs")
    random = np.random.default_rng(0)
    fare = random.gamma(2, 6, 1200).round(2)
    company = random.choice(["Blue", "Sun", "Flash"], 1200)
    trips = pd.DataFrame({"fare": fare, "company": company, "tipped": (fare > 10).astype(int)})
    trips.to_csv("trips.csv", index=False)
    trips.drop(columns="tipped").to_csv("new.csv", index=False)
    for day in range(4):
        (folder := Path(f"days/date=2024-03-2{day}")).mkdir(parents=True)
        trips[day::4].to_csv(folder / "trips.csv", index=False)


def test_the_tutorial_gives_the_results_that_it_shows(tutorial, reader_folder, capfd):
    (reply,), (shown,) = tutorial[1], map(json.loads, blocks_of(TUTORIAL, "json"))
    assert reply.pop("predictions") == [pytest.approx(shown.pop("predictions")[0], abs=0.05)]
    assert reply == shown
    assert len(pd.read_csv("predictions.csv")) == 3368

    assert cli.main(["runs", "delays.yaml", "--json"]) == 0
    (run,) = json.loads(capfd.readouterr().out)
    auc = re.search(r"is\s+about\s+(0\.\d+)", TUTORIAL.read_text())[1]
    assert run["metrics"]["auc"] == pytest.approx(float(auc), abs=0.02)
    (ledger,) = blocks_of(TUTORIAL, "text")
    rows = [line.replace(",", "").split() for line in ledger.splitlines()[1:]]
    assert {row[0]: [*map(int, row[1:3])] for row in rows} == {
        name: [step[key] for key in ("rows_in", "rows_out") if key in step]
        for name, step in run["components"].items()
    }


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.tfx] * (page.stem == "tfx"))
        for page in PAGES
        if page != TUTORIAL and blocks_of(page, "sh")
    ],
)
def test_commands_succeed(page, reader_folder):
    assert all(reply["predictions"] for reply in follow(page))


@pytest.mark.parametrize("text", examples("python"))
def test_python_examples_do_what_they_say(text, reader_folder):
    names = {}
    exec(text, names)
    (check,) = (check for mark, check in OUTCOMES.items() if mark in text)
    assert check(names)


@pytest.mark.parametrize("text", examples("yaml"))
def test_configs_are_whole_and_valid(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    assert load_config(tmp_path / "config.yaml").trees["label"]


def test_the_summary_has_the_keys_shown(reader_folder, capfd):
    (shown,) = map(json.loads, blocks_of(DOCS / "commands.md", "json"))
    assert cli.main(["run", "delays.yaml", "--json"]) == 0
    summary = json.loads(capfd.readouterr().out)
    assert shown.keys() == summary.keys()
    assert shown["components"]["ExampleGen"].keys() == summary["components"]["ExampleGen"].keys()


@pytest.mark.parametrize(
    "module",
    [
        "fullcount",
        "fullcount.sharding",
        "fullcount.sklearn",
        pytest.param("fullcount.components", marks=pytest.mark.tfx),
    ],
)
def test_the_python_page_lists_exactly_the_public_names(module):
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (DOCS / "python.md").read_text(), re.M)
    cells = (re.findall(r"`(\w+)`", names) for home, names in rows if home == module)
    assert set(itertools.chain(*cells)) == set(importlib.import_module(module).__all__)


def test_every_config_key_is_documented_in_its_section():
    top, *rest = re.split(r"^## `(\w+)`$", (DOCS / "config.md").read_text(), flags=re.M)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    sections["input"] = top + (DOCS / "inputs.md").read_text()
    missing = []
    for section, fields in FIELDS.items():
        if section in sections:
            keys, text = fields.keys() - {"parallelism"}, sections[section]
            if section == "tables":
                keys = fields["*"].keys() - vars(ReadOptions()).keys()
        elif not isinstance(fields, dict):
            keys, text = [section], top
        else:
            keys, text = [f"{section}.{key}" for key in fields if key != "parallelism"], top
        missing += [(section, key) for key in keys if f"`{key}`" not in text]
        if isinstance(fields, dict) and "parallelism" in fields:
            assert f"`{section}`" in sections["parallelism"]
    assert not missing


def test_every_command_and_flag_is_documented(capfd):
    def help_of(*words):
        with pytest.raises(SystemExit):
            cli.main([*words, "--help"])
        return capfd.readouterr().out

    page, flag = (DOCS / "commands.md").read_text(), re.compile(r"--[a-z][a-z-]*")
    table, shared = page.split("## Shared flags")
    rows = dict(re.findall(r"^\| `(\w+) (.*)", table, re.M))
    assert rows.keys() == set(re.findall(r"^    (\w+) ", help_of(), re.M))
    for command, row in rows.items():
        usage = help_of(command).split("\n\n")[0]
        # The page gives one example of the switches' negations.
        actual = set(flag.findall(re.sub(r"\| --no-[a-z-]+", "", usage)))
        assert set(flag.findall(row)) <= actual <= set(flag.findall(row + shared)), command


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_blocks_name_their_language(page):
    text = page.read_text()
    assert {kind for kind, _ in BLOCK.findall(text)} <= {"sh", "python", "yaml", "json", "text"}
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
