import subprocess
import sys

import pytest
import yaml

from fullcount.cli import main
from fullcount.cli import sample as sampling

ROWS = "fare,city,tip\n" + "".join(f"{row / 4},{'ab'[row % 2]},{row % 3}\n" for row in range(60))
FUNCTION = "import tensorflow as tf\ndef preprocessing_fn(inputs):\n    return {%s}\n"
GOOD = FUNCTION % "'tip': inputs['tip'], 'fare': inputs['fare']"
SCHEMA = "feature {name: 'tip' type: INT} feature {name: '%s' type: FLOAT shape {dim {size: 1}}}"
PATTERNS = {"train": "*.csv", "eval": "e*"}
BY_A_DATE = {"input": {"derive": {"day": "DATE '2024-01-01'"}}, "trainer": {"weight": "day"}}
MODULE, PINNED = {"module_file": "given"}, {"schema": "given"}


def needing_tfx(*case):
    return pytest.param(*case, marks=pytest.mark.tfx)


def write_config(folder, given="", rows=ROWS, **sections):
    (folder / "trips.csv").write_text(rows)
    (folder / "given").write_text(given)
    config = {"name": "trips", "input": {"path": "trips.csv"}, "trainer": {"label": "tip"}}
    for key, value in sections.items():
        config[key] = {**config.get(key, {}), **value} if isinstance(value, dict) else value
    (folder / "a.yaml").write_text(yaml.safe_dump(config))
    return str(folder / "a.yaml")


@pytest.mark.parametrize(
    ("sections", "given", "message"),
    [
        ({"input": {"path": "trip.csv"}}, "", "trip.csv does not exist"),
        ({"input": {"types": {"city": "int"}}}, "", "trips.csv, line 2"),
        ({"input": {"types": {"cty": "int"}}}, "", "Did you mean 'city'?"),
        ({"input": {"expected_rows": 61}}, "", "holds 60 rows"),
        ({"trainer": {"label": "tips"}}, "", "trainer.label: the data has no column 'tips'. Did"),
        ({"trainer": {"label": "city", "task": "regression"}}, "", "regression needs numbers"),
        ({"trainer": {"weight": "fair"}}, "", "trainer.weight: the data has no column 'fair'"),
        (BY_A_DATE, "", "trainer.weight: 'day' holds dates"),
        ({"trainer": {"params": {"max_dept": 3}}}, "", "max_dept"),
        ({"transform": {"exclude": ["town"]}}, "", "transform.exclude: the data has no column"),
        ({"transform": {"exclude": ["fare", "city"]}}, "", "No column is left"),
        ({"examples": {"split_by": "City"}}, "", "split_by: the data has no column 'City'. Did"),
        ({"input": {"path": "."}, "splits": PATTERNS, "output": "../out"}, "", "e*: no data files"),
        ({"output": "given/runs"}, "", "given is not a folder"),
        ({"validation": PINNED}, "feature {nam: 'x'}", "given, line 1: not a schema"),
        ({"validation": PINNED}, SCHEMA % "city", "'city' is FLOAT there and BYTES in the data"),
        ({"validation": PINNED}, SCHEMA % "miles", "requires 'miles', which the data lacks"),
        needing_tfx({"transform": MODULE}, "x = 1\ndef f(:\n", "given, line 2: SyntaxError"),
        needing_tfx({"transform": MODULE}, "import absent\n", "given, line 1: ModuleNotFoundError"),
        needing_tfx({"transform": MODULE}, "x = 1\n", "no function named preprocessing_fn"),
        needing_tfx(
            {"transform": MODULE},
            FUNCTION % "'tip': inputs['tips']",
            "lacks it. Did you mean 'tip'",
        ),
        needing_tfx(
            {"transform": MODULE}, FUNCTION % "'tips': inputs['tip']", "no output 'tip' to use as"
        ),
        needing_tfx(
            {"transform": MODULE}, FUNCTION % "'tip': inputs['city'] * 2.5", "given, line 3: "
        ),
        needing_tfx(
            {"transform": MODULE}, FUNCTION % "**inputs", "Trees need numbers, which 'city'"
        ),
        needing_tfx({"trainer": MODULE}, "x = 1\n", "no function named run_fn"),
    ],
)
def test_each_mistake_is_named_and_nothing_is_written(tmp_path, capsys, sections, given, message):
    assert main(["check", write_config(tmp_path, given, **sections)]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, len(list(tmp_path.iterdir()))) == ("", 3)


@pytest.mark.parametrize(
    ("sections", "given", "message"),
    [
        ({}, "", "from 2 features; classification into '0', '1', '2'"),
        ({"validation": PINNED}, SCHEMA % "fare", "schema: 2 features"),
        needing_tfx({"transform": MODULE}, GOOD, "preprocessing_fn returns 2 features"),
        needing_tfx(
            {"trainer": MODULE}, "def run_fn(args):\n    raise SystemExit\n", "run_fn is defined"
        ),
    ],
)
def test_a_sound_config_passes(tmp_path, capsys, sections, given, message):
    assert main(["check", write_config(tmp_path, given, **sections)]) == 0
    assert message in capsys.readouterr().out


@pytest.mark.tfx
def test_gaps_beyond_the_sample_do_not_fail_a_sound_function(tmp_path, capsys, monkeypatch):
    function = FUNCTION % "'tip': inputs['tip'], 'fare': tf.sparse.to_dense(inputs['fare'])"
    config = write_config(tmp_path, function, ROWS + ",a,1\n", transform=MODULE)
    assert main(["check", config]) == 0
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 200)
    assert main(["check", config]) == 0
    assert "may not happen in a run" in capsys.readouterr().err


def test_a_config_error_needs_no_large_library(tmp_path):
    config = write_config(tmp_path, trainer={"tres": 3})
    code = (
        f"import sys; from fullcount.cli import main; main(['check', {config!r}]); "
        "print(*{'tensorflow', 'pyarrow', 'numba', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Did you mean 'trees'?" in done.stderr
    assert done.stdout.strip() == ""


def test_patterns_that_overlap_are_refused_as_a_run_refuses_them(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.csv").write_text(ROWS)
    (tmp_path / "data" / "link.txt").symlink_to("a.csv")
    config = write_config(tmp_path, input={"path": "data"}, splits={"train": "*.csv", "eval": "l*"})
    for command in ("check", "run"):
        assert main([command, config]) == 2
        assert "is in both split 'eval' and split 'train'" in capsys.readouterr().err
