"""The suite's own machinery, at sizes that measure nothing."""

import json
import sys

import pandas as pd
import pytest

from benchmarks import __main__ as suite
from benchmarks.measure import measure
from benchmarks.suite import results
from benchmarks.suite.against_peers import summary_differences
from benchmarks.suite.bench import Bench
from benchmarks.suite.inputs import Inputs
from benchmarks.suite.workers import serial_share


@pytest.mark.slow
def test_every_tool_gives_our_statistics_and_a_failed_part_loses_nothing(
    tmp_path, monkeypatch, capsys
):
    def broken(bench):
        yield results.note("Saved before the failure.")
        measure([sys.executable, "-c", "raise SystemExit('no luck')"])

    monkeypatch.setitem(suite.PARTS, "stock", broken)
    place = ["--data", str(tmp_path)]
    assert suite.main([*place, "--large", "500", "--parts", "stock", "statistics"]) == 1
    printed = capsys.readouterr().out
    assert "Saved before the failure." in printed
    assert "no luck" in printed
    entries = json.loads((tmp_path / "suite-quick.json").read_text())["parts"]["statistics"][
        "entries"
    ]
    assert [entry["passed"] for entry in entries if entry["kind"] == "check"] == [True, True]
    assert {entry["verdict"] for entry in entries if "verdict" in entry} == {"set for another size"}

    chart = tmp_path / "again.png"
    assert suite.main([*place, "--show", "--parts", "statistics", "--chart", str(chart)]) == 0
    assert "| DuckDB SUMMARIZE |" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_figure_or_a_missed_target_is_noticed():
    ours = {"rows": 3, "columns": {"x": {"mean": 2.0, "max": 3}}}
    theirs = {"rows": 2, "columns": {"x": {"mean": 2.001, "max": 3}}}
    assert summary_differences(ours, theirs) == ["rows: 3 != 2", "x.mean: 2.0 != 2.001"]
    bounds = [{"least": 15}, {"least": 14}, {"most": 14}, {"most": 15}]
    verdicts = [results.target("", 14.5, **bound)["verdict"] for bound in bounds]
    assert verdicts == ["MISSED", "met", "MISSED", "met"]


@pytest.mark.parametrize("workers", [2, 8])
def test_idle_time_gives_a_known_serial_share(workers):
    assert serial_share(10 + 90 / workers, 100, workers) == pytest.approx(0.1)


def test_memory_is_that_of_the_whole_process_tree():
    child = "import time; held = b'x' * 200_000_000; time.sleep(1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert measure([sys.executable, "-c", parent]).peak_bytes > 200_000_000


def test_wide_and_scattered_inputs_extend_the_usual_one(tmp_path):
    def read(folder):
        return pd.concat(pd.read_csv(file, dtype=str) for file in sorted(folder.iterdir()))

    inputs = Inputs(tmp_path)
    usual, wide = read(inputs.csv(50)), read(inputs.csv(50, columns=100))
    assert wide.shape == (50, 100)
    assert wide.iloc[:, :40].equals(usual)
    assert not wide["I2_1"].equals(wide["I2"])
    assert (len(list(inputs.csv(50, 20).iterdir())), len(read(inputs.csv(50, 20)))) == (20, 50)


@pytest.mark.parametrize(("ratio", "status"), [(1, 0), (3, 1)])
def test_a_missed_target_changes_the_exit_status(tmp_path, monkeypatch, ratio, status):
    monkeypatch.setitem(suite.PARTS, "stock", lambda _: [results.target("a / b", ratio, most=2)])
    monkeypatch.setattr(suite, "measure", lambda _: None)
    assert suite.main(["--data", str(tmp_path), "--parts", "stock"]) == status


def test_pages_that_processes_share_count_once():
    script = "import os, time; held = b'x' * 200_000_000; os.fork(); os.fork(); time.sleep(1)"
    assert 200_000_000 < measure([sys.executable, "-c", script]).peak_bytes < 400_000_000


def test_commands_that_are_compared_take_turns(tmp_path):
    bench, order = Bench(None, None, tmp_path, workers=1, repeats=3), []

    def timed(name):
        return bench.run(name, lambda _: order.append(name) or [sys.executable, "-c", ""])

    runs = bench.in_turns(lambda: timed("a"), lambda: timed("b"))
    assert [timed("a"), timed("b")] == runs and len(timed("c").figures["repeats"]) == 3
    assert "".join(order) == "abababccc"


def test_a_command_that_failed_has_no_measurement(tmp_path):
    bench = Bench(None, None, tmp_path, workers=1)
    with pytest.raises(RuntimeError, match="exited 3"):
        bench.run("a", lambda _: [sys.executable, "-c", "raise SystemExit(3)"])
    assert bench.measured("a") is None
