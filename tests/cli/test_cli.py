import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.agreement import load_statistics
from fullcount.cli import main

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "data" / "flights_sample.csv"


def test_a_terminal_without_some_letters_shows_their_codes(tmp_path):
    (tmp_path / "a.csv").write_text("shop,n\nCafé,1\nCafé,2\n", encoding="utf-8")
    command = [sys.executable, "-m", "fullcount", "stats", tmp_path / "a.csv"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"Caf\xe9 (2)" in printed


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
