from pathlib import Path

import pytest

from fullcount import InputError
from fullcount.pipeline.config_file import load_config

ROOT = Path(__file__).parents[2]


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
        ("input: {path: a}\noutput: s3://bucket/../runs", "output cannot be used"),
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
