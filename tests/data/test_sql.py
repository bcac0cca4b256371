"""`input.derive` and `input.where`, against pandas."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import InputError, Predictor, predict
from fullcount.cli import main
from fullcount.data.examples import ExamplesWriter
from tests.features.support import configure, features, frame, line_of, refusal, run

RANDOM = np.random.default_rng(0)
ROWS = 600
TABLE = pd.DataFrame(
    {
        "id": range(ROWS),
        "delay": np.where(RANDOM.random(ROWS) < 0.1, np.nan, RANDOM.normal(10, 20, ROWS).round(1)),
        "Unit Price": RANDOM.integers(1, 9, ROWS),
        "town": RANDOM.choice(["Oslo", "O'Hare", "Zürich"], ROWS),
        "left": pd.Timestamp("2024-02-20") + pd.to_timedelta(RANDOM.integers(0, 10**6, ROWS), "s"),
        "paid": RANDOM.random(ROWS) < 0.8,
    }
)
SQL = {
    "derive": {
        "y": "delay > 15",
        "cost": '"unit price" * 1.5 + night::INT',
        "night": 'hour("left") < 6',
        "age": """"left" - TIMESTAMP '2024-01-01'""",
        "letter": "upper(town[2]) -- the second",
    },
    "where": "paid AND cost < 11 AND town <> 'O''Hare'",
}


def all_rows(summary):
    both = pd.concat(
        [frame(summary, split=split).assign(split=split) for split in ("train", "eval")]
    )
    return both.set_index("id").sort_index()


def saved_as(format):
    """Parquet holds NaN, where text leaves the cell empty."""
    columns = {
        name: pa.array(series.to_numpy(), from_pandas=False) for name, series in TABLE.items()
    }
    return pa.table(columns) if format == "parquet" else TABLE


@pytest.mark.parametrize("format", ["csv", "parquet", "jsonl", "tfrecord"])
def test_rows_are_derived_filtered_and_counted_alike_in_every_format(tmp_path, format):
    if format == "jsonl":
        TABLE.to_json(tmp_path / "data", orient="records", lines=True, date_format="iso")
    elif format == "tfrecord":
        with ExamplesWriter(tmp_path / "data", format) as writer:
            writer.write(pa.RecordBatch.from_pandas(TABLE))
            writer.close()
    summary = run(tmp_path, saved_as(format) if format in ("csv", "parquet") else None, input=SQL)
    night = TABLE.left.dt.hour < 6
    cost = TABLE["Unit Price"] * 1.5 + night
    kept = TABLE[TABLE.paid & (cost < 11) & (TABLE.town != "O'Hare")]
    result = all_rows(summary)
    assert list(result.index) == list(kept.id)
    assert list(result.cost) == list(cost[kept.id])
    assert list(result.age) == list(kept.left - pd.Timestamp("2024-01-01"))
    assert list(result.letter) == list(kept.town.str[1].str.upper())
    assert list(result.y) == [None if np.isnan(delay) else delay > 15 for delay in kept.delay]
    steps = summary["components"]
    assert steps["ExampleGen"]["rows_dropped"] == {"filtered": ROWS - len(kept)}
    assert steps["Trainer"]["rows_dropped"] == {"missing_label": kept.delay.isna().sum()}


def test_deriving_and_filtering_move_no_row_to_another_split(tmp_path):
    plain = all_rows(run(tmp_path / "a", TABLE, "--until=ExampleGen"))
    shaped = all_rows(run(tmp_path / "b", TABLE, "--until=ExampleGen", input=SQL))
    assert list(shaped.split) == list(plain.split[shaped.index])


def test_what_gives_the_label_away_is_a_feature_only_by_name(tmp_path):
    derive = {"y": "hours > 0.25", "hours": "delay / 60", "squared": "delay * delay", "z": "id % 2"}
    table, sql = TABLE[["id", "delay"]], {"derive": derive}
    assert features(run(tmp_path / "a", table, input=sql, features={"*": "number"})) == ["id", "z"]
    named = run(tmp_path / "b", table, input=sql, features={"delay": "number"})
    assert features(named) == ["delay", "squared", "z"]


MODULE = """
import tensorflow as tf

def preprocessing_fn(inputs):
    label = tf.sparse.to_dense(tf.sparse.reset_shape(inputs["y"], [inputs["y"].dense_shape[0], 1]))
    return {"y": label[:, 0], "cost": inputs["cost"]}
"""


@pytest.mark.parametrize("has_module", [False, pytest.param(True, marks=pytest.mark.tfx)])
def test_scoring_derives_only_what_the_model_uses_and_filters_nothing(tmp_path, has_module):
    (tmp_path / "module.py").write_text(MODULE)
    sections = {"features": {"cost": "number", "*": "ignore"}}
    if has_module:
        sections = {"features": None, "transform": {"module_file": "module.py"}}
    summary = run(tmp_path, TABLE, input=SQL, **sections)
    assert set(Predictor(summary["model"]).inputs) == {"Unit Price", "left"}
    evaluated = pd.read_parquet(summary["model_run"] / "eval_predictions.parquet").probability_1
    labelled = frame(summary, split="eval").dropna(subset="y").id
    # A stale column with a derived one's name is not trusted.
    new = TABLE[["Unit Price", "left"]].assign(cost=0)
    new.to_csv(tmp_path / "new.csv", index=False)
    new.to_parquet(tmp_path / "new.parquet")
    for file in ("new.csv", "new.parquet"):
        assert predict(summary["model"], tmp_path / file, tmp_path / "out.parquet") == ROWS
        assert list(pd.read_parquet(tmp_path / "out.parquet").probability_1[labelled]) == list(
            evaluated
        )


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("delay - avg(delay)", "avg() is an aggregate"),
        ("count(*)", "count() is an aggregate"),
        ("geomean(delay)", "is an aggregate"),
        ("lag(delay) over ()", "a window function"),
        ("(select 1)", "a subquery"),
        ("id in (from 'other.csv')", "a subquery"),
        ("read_text('other.csv')", "read_text() reads or makes a table"),
        ("unnest([1, 2])", "unnest() reads or makes a table"),
        ("random() < 0.5", "random() can give another value"),
        ("uuid()", "uuid() can give another value"),
        ("now()", "now() can give another value"),
        ("current_date", "current_date can give another value"),
        ('age("left")', "age() can give another value"),
        ("ago(interval 1 day)", "ago() can give another value"),
        ("current_setting('threads')", "current_setting() can give another value"),
        ("dealy > 1", "no column 'dealy'. Did you mean 'delay'?"),
        ('town = "Oslo"', "Text goes in single quotes"),
        ("columns('d.*')", "columns must be named"),
        ("id from 'other.csv'", "is not one expression"),
        ("id; select 2", "is not one expression"),
        ("id, delay", "is not one expression"),
        ("Unit Price", "in double quotes if it holds spaces"),
        ("delay >", "is not a SQL expression"),
        ("", "is not a SQL expression"),
        ("lenght(town)", "lenght does not exist"),
        ("town + 1", "No function matches"),
        ("{'a': 1}", "which a column cannot hold"),
        ("bad + 1", "no column 'bad'"),
        ("abs(" * 5000 + "1" + ")" * 5000, "input.derive.bad"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_sql_is_refused_with_its_line(tmp_path, capfd, command, sql, message):
    config = configure(tmp_path, TABLE[:40], input={"derive": {"y": "id % 2", "bad": sql}})
    error = refusal(capfd, command, config)
    assert error.startswith(
        f"{config}, line {line_of(config, json.dumps('bad'))}: input.derive.bad: "
    )
    assert message in error


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ({"where": "id + 1"}, "input.where: it gives int64, not true or false"),
        ({"where": "id < 0"}, "input.where: it is true for none of"),
        ({"where": "id < max(id)"}, "input.where: max() is an aggregate"),
        ({"derive": {"y": "z", "z": "y"}}, "are derived from each other"),
        ({"derive": {"town": "1"}}, "input.derive.town: the data has a column of this name"),
        ({"derive": {"y": "town::INT"}}, "Inside TRY(...), a value that fails is missing"),
    ],
)
def test_sql_that_does_not_fit_the_data_is_refused(tmp_path, capfd, command, sql, message):
    assert message in refusal(capfd, command, configure(tmp_path, TABLE[:40], input=sql))


def test_the_filter_keeps_rows_from_an_expression_that_would_fail_on_them(tmp_path):
    sql = {"derive": {"n": "text::INT"}, "where": "text <> 'many'"}
    summary = run(tmp_path, "text,y\n" + "1,0\nmany,1\n2,1\n" * 20, input=sql)
    assert set(frame(summary).n) == {1, 2}


def test_nested_fields_lists_and_names_that_differ_in_case(tmp_path):
    table = pa.table(
        {"user": [{"age": 30}, None] * 20, "a": [1] * 40, "A": [2] * 40, "tags": [[1, 2], []] * 20}
    )
    derive = {
        "y": "coalesce(user.age, 0)",
        "big": "A",
        "twice": "[x * 2 for x in tags]",
        "one": "1",
    }
    result = frame(run(tmp_path, table, "--until=ExampleGen", input={"derive": derive}))
    assert {(r.y, r.big, tuple(r.twice), r.one) for r in result.itertuples()} == {
        (30, 2, (2, 4), 1),
        (0, 2, (), 1),
    }


def test_dates_are_dates_in_any_spelling_and_the_machines_zone_plays_no_part(tmp_path):
    data = "born,seen,clock,y\n" + "25/12/2023,2024-01-01T23:30:00-02:00,9:05,1\n" * 30
    derive = {"days": "seen::DATE - born", "hour": "hour(seen)", "early": "clock < '10:00'"}
    result = frame(run(tmp_path, data, "--until=ExampleGen", input={"derive": derive}))
    assert result[["days", "hour", "early"]].iloc[0].tolist() == [7, 23, True]


def test_a_models_sql_is_vetted_when_it_is_loaded(tmp_path):
    summary = run(tmp_path, TABLE, input=SQL)
    plan = summary["model"] / "Format-Serving" / "plan" / "plan.json"
    stored = json.loads(plan.read_text())
    stored["derivation"]["sql"]["night"] = "(select count(*) from 'other.csv')"
    plan.unlink()
    plan.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="a subquery"):
        Predictor(summary["model"])


def test_a_derived_column_can_keep_groups_together(tmp_path):
    sections = {
        "input": {"derive": {"y": "id % 2", "g": "id // 10"}},
        "examples": {"split_by": "g"},
    }
    assert main(["check", str(configure(tmp_path, TABLE, **sections))]) == 0
    summary = run(tmp_path, TABLE, "--until=ExampleGen", **sections)
    groups = [
        set(pq.read_table(folder)["g"].to_pylist())
        for folder in summary["examples"].glob("Split-*")
    ]
    assert not groups[0] & groups[1]
