import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.agreement import load_statistics
from fullcount import InputError
from fullcount.cli import main
from fullcount.config.loading import load_config

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "data" / "flights_sample.csv"


def test_stats_agree_with_pandas(capsys, tmp_path):
    assert main(["stats", str(SAMPLE), "--json", "--output", str(tmp_path / "stats.pb")]) == 0
    found, frame = json.loads(capsys.readouterr().out), pd.read_csv(SAMPLE)
    assert (
        found["rows"]
        == len(frame)
        == load_statistics(tmp_path / "stats.pb").datasets[0].num_examples
    )
    assert list(found["columns"]) == list(frame)
    for name, column in found["columns"].items():
        values = frame[name]
        assert column["missing"] == values.isna().sum()
        if column["type"] == "STRING":
            assert (column["unique"], column["top"][0][1]) == (
                values.nunique(),
                values.value_counts().max(),
            )
        else:
            expected = values.min(), values.max(), values.mean(), values.std(ddof=0)
            assert [column[key] for key in ("min", "max", "mean", "std")] == pytest.approx(expected)


def test_the_table_shows_data_as_text(capsys, tmp_path):
    (tmp_path / "a.csv").write_text("n,s\n1,\x1b[2Jx\n")
    assert main(["stats", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "1 rows in 1 file" in shown
    assert "\x1b" not in shown


def test_bad_input_is_a_short_message_and_keeps_the_earlier_result(capsys, tmp_path):
    data, output = tmp_path / "a.csv", tmp_path / "stats.pb"
    data.write_text("a,b\n1,2\n3\n4,5\n")
    output.write_text("earlier")
    assert main(["stats", str(data), "--output", str(output)]) == 2
    assert capsys.readouterr().err.startswith(f"fullcount: {data}, line 3: ")
    assert output.read_text() == "earlier"
    assert main(["stats", str(data), "--json", "--quarantine", str(tmp_path / "bad")]) == 0
    assert json.loads(capsys.readouterr().out)["rows_dropped"] == {"malformed": 1}
    assert json.loads((tmp_path / "bad").read_text())["text"] == "3"


def test_a_config_lists_all_its_problems_with_lines(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "name: a b\n"
        "input: {path: nowhere, delimeter: ';'}\n"
        "splits: {train: 0.8, eval: 0.2}\n"
        "parallelism: {memory: lots}\n"
        "trainer:\n"
        "  trees: many\n"
        "  task: clasification\n"
        "  task: regresion\n"
    )
    with pytest.raises(InputError) as raised:
        load_config(tmp_path / "c.yaml", needs_input=True)
    expected = [
        "line 1: name may hold",
        "line 2: input.path: ",
        "line 2: unknown key 'input.delimeter'. Did you mean 'delimiter'?",
        "line 3: splits must all be whole shares",
        "line 4: parallelism.memory must be a size",
        "line 5: trainer.label is required",
        "line 6: trainer.trees must be a whole number, not 'many'",
        "line 8: 'trainer.task' is given twice",
        "Did you mean 'regression'",
    ]
    assert [text for text in expected if text not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("input: {path: .}", "output is inside input.path"),
        ("input: {path: a}\noutput: s3://bucket/runs", "output must be a local or mounted folder"),
        ("input: {path: 'ftp://me:secret@localhost/a'}", "input.path holds a password"),
        ("input: {path: a}\nvalidation: {stop_on: [anomaly]}", "Did you mean 'anomalies'"),
        ("input: {path: a}\nvalidation: {skew_threshold: 10}", "between 0 and 1"),
    ],
)
def test_places_and_checks_that_cannot_work_are_refused(tmp_path, lines, problem):
    (tmp_path / "c.yaml").write_text(f"name: a\ntrainer: {{label: b}}\n{lines}\n")
    with pytest.raises(InputError, match=problem) as raised:
        load_config(tmp_path / "c.yaml")
    assert "secret" not in str(raised.value)


def test_config_text_stays_as_written_and_paths_follow_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "name: a\n"
        "input: {path: ../in, null_values: [NO, null, -1], columns: [007, on]}\n"
        "trainer: {label: 2020, parallelism: {workers: 1}}\n"
    )
    config = load_config(tmp_path / "c.yaml")
    options = config.input.options
    assert (options.null_values, options.columns) == (["NO", "null", "-1"], ["007", "on"])
    assert (config.input.path, config.output) == (
        str(tmp_path.parent / "in"),
        tmp_path / "runs" / "a",
    )
    assert (config.trees, config.overrides["trainer"].workers) == ({"label": "2020"}, 1)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_are_valid(path):
    assert load_config(path).name == path.stem


@pytest.mark.parametrize(
    ("command", "status", "unwanted"),
    [
        (["run", "missing.yaml"], 2, {"numpy", "pyarrow", "apache_beam", "ml_metadata", "tfx"}),
        (["stats", str(SAMPLE)], 0, {"tensorflow", "tfx"}),
    ],
)
def test_heavy_libraries_are_not_loaded_without_need(command, status, unwanted):
    script = "import sys; from fullcount.cli import main; print(main(sys.argv[1:]), *sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, *command], capture_output=True, text=True, check=True
    )
    found, *modules = done.stdout.splitlines()[-1].split()
    assert (int(found), unwanted & set(modules)) == (status, set())
