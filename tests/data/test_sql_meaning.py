"""NaN, float32 and time zones in SQL, against Python's own arithmetic and calendar."""

import datetime as dt
import math
import operator
import random
import sys
from dataclasses import replace
from decimal import ROUND_DOWN, ROUND_HALF_UP, Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import InputError, Predictor, predict
from fullcount.data.column_formats import ColumnFormat
from fullcount.data.derived_columns import Derivation
from fullcount.engine.kernels.columns import is_list
from tests.features.support import frame, run


def derivation_of(batch, derive):
    formats = {field.name: ColumnFormat().typed_as(field.type) for field in batch.schema}
    lists = [field.name for field in batch.schema if is_list(field.type)]
    return replace(Derivation.of(derive, batch.schema.names), formats=formats, lists=lists)


def derived(sql, **columns):
    """The values of `sql`, which are the same once it has been stored."""
    batch = pa.RecordBatch.from_pydict(columns)
    stored = derivation_of(batch, {"out": sql}).stored_form()
    return Derivation.from_stored(stored).added(batch, ["out"])["out"].to_pylist()


def strict(function):
    """Null for a null argument, and in place of NaN."""

    def apply(*numbers):
        with np.errstate(all="ignore"):
            result = math.nan if None in numbers else function(*map(np.float64, numbers))
        return None if math.isnan(result) else float(result)

    return apply


FORMS = {
    "({} + {})": strict(operator.add),
    "({} - {})": strict(operator.sub),
    "({} * {})": strict(operator.mul),
    "({} / {})": strict(operator.truediv),
    "sqrt({})": strict(np.sqrt),
    "ln({})": strict(np.log),
    "pow(1, {})": strict(lambda _: 1),
    "({} > {})::DOUBLE": strict(operator.gt),
    "({} = {})::DOUBLE": strict(operator.eq),
    "({} IS NULL)::DOUBLE": lambda x: float(x is None),
    "coalesce({}, {})": lambda x, y: y if x is None else x,
    "greatest({}, {})": lambda *both: max((x for x in both if x is not None), default=None),
    "list_count([{}, {}])::DOUBLE": lambda *both: float(sum(x is not None for x in both)),
    "list_max([e / e FOR e IN [{}]])": strict(lambda x: x / x),
    "CASE WHEN {} > 0 THEN {} ELSE {} END": lambda x, y, z: y if x is not None and x > 0 else z,
}
NUMBERS = [0.0, 1.0, -4.0, math.inf, math.nan, None]
COLUMNS = {"a": [a for a in NUMBERS for _ in NUMBERS], "b": NUMBERS * len(NUMBERS)}


def random_expression(draw, depth):
    """Its SQL, and its value in each row."""
    if not depth:
        name = draw.choice("ab")
        return name, [*map(strict(float), COLUMNS[name])]
    form = draw.choice(list(FORMS))
    parts = [random_expression(draw, draw.randrange(depth)) for _ in range(form.count("{}"))]
    return form.format(*(sql for sql, _ in parts)), [*map(FORMS[form], *(v for _, v in parts))]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="ln(0) is an error in DuckDB 1")
def test_nan_is_null_at_every_step_of_an_expression():
    draw = random.Random(0)
    for _ in range(30):
        sql, expected = random_expression(draw, 4)
        assert derived(sql, **COLUMNS) == pytest.approx(expected), sql


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("n / n > 0.5", None),
        ("(n / n)::INT", None),
        ("n % n", None),
        ("text::DOUBLE > 1", None),
        ("text::FLOAT BETWEEN 1 AND 'inf'", None),
        ("n / n IN (1, 'nan')", None),
        ("INTERVAL 1 DAY * (n / n)", None),
        ("list_max(string_split(text || ',2', ',')::DOUBLE[])", 2),
        ("list_max(items)", 3),
        ("[n / n, 1]", [None, 1]),
        ("[x FOR x IN items IF x * n / n > 0]", []),
        ("list_reduce([0.0, 0.0], lambda x, y: (x / y > 1)::INT)", None),
        ("struct_pack(r := n / n).r IS NULL", True),
        ("CASE WHEN isnan(n / n) THEN 0 ELSE n / n END", 0),
        ("CASE WHEN n > 0 THEN text::INT / 2 ELSE 7 END", 7),
        ("cbrt(" * 18 + "n / n" + ")" * 18 + " > 0", None),
        (" + ".join(["n / n"] * 70) + " > 0", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_nan_is_null_wherever_it_comes_from(sql, expected):
    assert derived(sql, n=[0], text=["nan"], items=[[math.nan, 3.0]]) == [expected]


def test_a_float32_is_the_number_that_was_written():
    draw = random.Random(0)
    written = [
        float(f"{draw.randint(-999_999, 999_999)}e{draw.randint(-12, 9)}") for _ in range(500)
    ]
    narrow = pa.array(written, pa.float32())
    assert derived("r", r=narrow) == derived("d::FLOAT", d=written) == written
    assert all(derived("r = d AND NOT r > d", r=narrow, d=written))
    assert derived("0.2 IN l", l=pa.array([[0.2, None]], pa.list_(pa.float32()))) == [True]


@pytest.mark.parametrize("trained_on", [pa.float32(), pa.float64()])
def test_a_float32_is_scored_as_it_was_written(tmp_path, trained_on):
    table = pa.table({"r": pa.array([0.1, 0.2, 0.3] * 40, trained_on), "y": [1, 1, 0] * 40})
    sections = {"input": {"derive": {"low": "r <= 0.2"}}, "features": {"r": "ignore"}}
    model = run(tmp_path, table, **sections)["model"]
    for kind in (pa.float32(), pa.float64()):
        pq.write_table(new := pa.table({"r": pa.array([0.2, 0.3], kind)}), tmp_path / "new")
        predict(model, tmp_path / "new", tmp_path / "scores.parquet")
        scored = pq.read_table(tmp_path / "scores.parquet"), Predictor(model)(new)
        assert [rows["prediction"].to_pylist() for rows in scored] == [[1, 0]] * 2
        assert list(Predictor(model)(new.to_pandas())["prediction"]) == [1, 0]


@pytest.mark.parametrize("scale", [2, 4, 9])
def test_decimals_add_up_exactly_in_training_and_scoring(tmp_path, scale):
    cents = np.random.default_rng(scale).integers(0, 10**6, (2, 400))
    amounts = {"paid": cents[0], "credit": cents[1], "total": cents.sum(0) + np.arange(400) % 2}
    amounts = {name: [Decimal(int(n)) / 100 for n in values] for name, values in amounts.items()}
    table = pa.table({n: pa.array(v, pa.decimal128(38, scale)) for n, v in amounts.items()})
    derive = {
        "sum": "paid + credit",
        "even": "sum + coalesce(credit, 0) - credit >= total",
        "y": "total - paid - credit = 0",
    }
    derive |= {"power": "paid * paid * paid * paid * paid"}
    features = {"even": "number", "*": "ignore"}
    summary = run(tmp_path, table, input={"derive": derive}, features=features)
    result = frame(summary)
    assert list(result.y) == list(result.even) == list(result.paid + result.credit == result.total)
    assert list(result.power) == pytest.approx(list(result.paid.astype(float) ** 5))
    rows = pd.DataFrame(amounts).astype(float)
    assert list(Predictor(summary["model"])(rows)["prediction"]) == [True, False] * 200


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("coalesce(none, rate) + 0", 0.0749),
        ("greatest(price - price, 0.001)", 0.001),
        ("price * rate", 0.00749),
        ("price / 3 + price", 0.1 / 3 + 0.1),
        ("price + price + price + 1e-9", 0.3 + 1e-9),
    ],
)
def test_a_decimal_is_rounded_only_where_its_digits_are_known(sql, expected):
    price = pa.array([Decimal("0.10")], pa.decimal128(12, 2))
    rate = pa.array([Decimal("0.0749")], pa.decimal128(9, 4))
    assert derived(sql, price=price, rate=rate, none=pa.nulls(1, price.type)) == [expected]


def test_an_error_says_how_to_keep_text_that_was_read_as_another_type():
    with pytest.raises(InputError, match="To take 'churn' as written, make it a `string`"):
        derived("lower(churn) = 'yes'", churn=[True])


def test_sql_that_another_duckdb_ran_is_refused():
    stored = derivation_of(pa.record_batch([pa.array([1])], ["n"]), {"v": "n % 2"}).stored_form()
    with pytest.raises(InputError, match="run by DuckDB 0"):
        Derivation.from_stored(stored | {"duckdb": 0})


def test_a_model_from_before_the_version_keeps_its_meaning():
    batch = pa.RecordBatch.from_pydict({"n": [0], "r": pa.array([0.2], pa.float32())})
    stored = derivation_of(batch, {"ratio": "n / n > 0.5", "low": "r <= 0.2"}).stored_form()

    def values(stored):
        restored = Derivation.from_stored(Derivation.from_stored(stored).stored_form())
        return [restored.added(batch, [name])[name][0].as_py() for name in ("ratio", "low")]

    assert values(stored) == [None, True]
    assert values({key: stored[key] for key in ("sql", "readings", "lists")}) == [True, False]
    with pytest.raises(InputError, match="later release"):
        values(stored | {"version": 3})


def midnight(time):
    return time.replace(hour=0, minute=0, second=0, tzinfo=None)


def later(time, hours):
    return (time.astimezone(dt.timezone.utc) + dt.timedelta(hours=hours)).astimezone(time.tzinfo)


def next_month(time):
    return (pd.Timestamp(time.date()) + pd.DateOffset(months=1)).date()


# Of two zoned times. Python takes the difference of two in one zone by their clocks.
CALENDAR = {
    "hour(a)": lambda a, b: a.hour,
    "extract(isodow FROM a) * 100 + minute(b)": lambda a, b: a.isoweekday() * 100 + b.minute,
    "strftime(a, '%d at %H')": lambda a, b: a.strftime("%d at %H"),
    "a::DATE::VARCHAR": lambda a, b: str(a.date()),
    "date_trunc('day', a)": lambda a, b: midnight(a),
    "a - date_trunc('day', a)": lambda a, b: a.replace(tzinfo=None) - midnight(a),
    "hour(a + INTERVAL 900 HOUR)": lambda a, b: later(a, 900).hour,
    "hour(moved)": lambda a, b: later(b, 5).hour,
    "hour(greatest(a, b))": lambda a, b: max(a, b).hour,
    "hour(a AT TIME ZONE 'UTC')": lambda a, b: a.utctimetuple().tm_hour,
    "hour(CASE WHEN a IS NOT NULL THEN b END)": lambda a, b: b.hour,
    "hour(a + (b - b))": lambda a, b: a.hour,
    "date_diff('day', a, b)": lambda a, b: (b.date() - a.date()).days,
    "date_diff('second', a, b)": lambda a, b: b.timestamp() - a.timestamp(),
    "(a + INTERVAL 1 MONTH)::DATE::VARCHAR": lambda a, b: str(next_month(a)),
    "(INTERVAL '1 month' + a)::DATE::VARCHAR": lambda a, b: str(next_month(a)),
    "hour(a - INTERVAL 90 DAY)": lambda a, b: a.hour,
    "hour(a + 2 * INTERVAL '45 days' - INTERVAL 1 YEAR + INTERVAL '1 mon')": lambda a, b: a.hour,
    "minute(a + INTERVAL '1 month 7 minutes')": lambda a, b: (a.minute + 7) % 60,
    "date_diff('hour', date_trunc('day', a), a)": lambda a, b: a.hour,
    "hour(to_timestamp(floor(epoch(a) / 900) * 900))": lambda a, b: a.hour,
    "a < b": operator.lt,
    "a < '2024-06-01 00:00:00+00'": lambda a, b: a.timestamp() < 1717200000,
    "epoch(b - a)": lambda a, b: b.timestamp() - a.timestamp(),
    "extract(epoch FROM a)": lambda a, b: a.timestamp(),
}


@pytest.mark.parametrize("stored_as", ["zones", "text"])
def test_calendar_parts_are_the_clocks_and_comparisons_the_instants(tmp_path, stored_as):
    draw, zones = random.Random(0), {"a": "America/New_York", "b": "Asia/Kolkata"}
    offsets = [dt.timezone(dt.timedelta(hours=hours)) for hours in (-8, 0, 5.5, 9)]
    times = {name: [] for name in zones}
    for _ in range(120):
        start = draw.randrange(1704067200, 1735689600)
        for name, zone in zones.items():
            clock = ZoneInfo(zone) if stored_as == "zones" else draw.choice(offsets)
            times[name].append(dt.datetime.fromtimestamp(start + draw.randrange(20_000), clock))
    columns = {name: [time.isoformat() for time in times[name]] for name in zones}
    if stored_as == "zones":
        columns = {name: pa.array(times[name], pa.timestamp("us", zones[name])) for name in zones}
    table = pa.table({**columns, "row": range(120)})
    derive = {f"c{number}": sql for number, sql in enumerate(CALENDAR)}
    derive |= {"moved": "b + INTERVAL 5 HOUR", "y": "hour(a) >= 12", "h": "hour(a)"}
    summary = run(
        tmp_path, table, input={"derive": derive}, features={"h": "number", "*": "ignore"}
    )
    result = frame(summary)
    for number, (sql, answer) in enumerate(CALENDAR.items()):
        expected = [answer(times["a"][row], times["b"][row]) for row in result.row]
        assert list(result[f"c{number}"]) == expected, sql
    predicted = Predictor(summary["model"])(table)["prediction"].to_pylist()
    assert predicted == [time.hour >= 12 for time in times["a"]]


@pytest.mark.parametrize(
    ("kind", "transform"),
    [
        (pa.uint64(), {}),
        (pa.decimal128(38), {}),
        pytest.param(pa.uint64(), {"graph": True}, marks=pytest.mark.tfx),
    ],
)
def test_whole_numbers_beyond_int64_keep_their_digits(tmp_path, kind, transform):
    users = [2**63 + 4096 * (number % 7) + number for number in range(600)]
    table = pa.table({"user": pa.array(users, kind), "y": [user % 10 < 3 for user in users]})
    sql = {"derive": {"arm": "user % 10", "half": "user / 2"}, "where": f"user <> {users[5]}"}
    features = {"arm": "number", "user": "number", "half": "ignore"}
    summary = run(tmp_path, table, input=sql, features=features, transform=transform)
    kept = [user for user in users if user != users[5]]
    found = [frame(summary, split=split) for split in ("train", "eval")]
    rows = sorted(row for part in found for row in zip(part.user, part.arm, part.half, strict=True))
    assert rows == sorted((user, user % 10, user / 2) for user in kept)
    predictor, labels = Predictor(summary["model"]), table["y"].to_pylist()
    assert predictor(table)["prediction"].to_pylist() == labels
    assert [row["prediction"] for row in predictor([{"user": user} for user in users])] == labels
    (tmp_path / "new.csv").write_text("user\n" + "\n".join(map(str, users)))
    predict(summary["model"], tmp_path / "new.csv", tmp_path / "scores.parquet")
    assert pq.read_table(tmp_path / "scores.parquet").equals(predictor(table))


@pytest.mark.parametrize("name", ["new.csv", "new.parquet"])
def test_a_fraction_is_an_odd_cell_to_sql_that_had_whole_numbers(tmp_path, caplog, name):
    table = pa.table({"n": range(300), "y": np.arange(300) // 2 * 1.5})
    summary = run(tmp_path, table, input={"derive": {"half": "n // 2"}}, features={"n": "ignore"})
    predictor, numbers = Predictor(summary["model"]), pd.DataFrame({"n": [*range(20), 2.5]})
    with pytest.raises(InputError, match=r"2\.5 is not a whole number"):
        predictor(numbers)
    (numbers.to_csv if name == "new.csv" else numbers.to_parquet)(tmp_path / name)
    predict(summary["model"], tmp_path / name, tmp_path / "scores.parquet")
    expected = predictor(numbers.mask(numbers == 2.5))
    assert pd.read_parquet(tmp_path / "scores.parquet").equals(expected) and "2.5" in caplog.text


def rounded(number, places, how=ROUND_HALF_UP):
    return number.quantize(Decimal(1).scaleb(-places), how)


EXACT = {
    "round(a, 2)": lambda a, b: rounded(a, 2),
    "round(a * b, 5) - round(b)": lambda a, b: rounded(a * b, 5) - rounded(b, 0),
    "round(a, -1)": lambda a, b: rounded(a, -1),
    "trunc(a, 2) + trunc(100 * b)": lambda a, b: rounded(a, 2, ROUND_DOWN) + int(100 * b),
    "floor(a * 100) - ceil(b * 1000)": lambda a, b: math.floor(a * 100) - math.ceil(b * 1000),
    "a % 0.1": lambda a, b: a % Decimal("0.1"),
    "a % 0.005 = 0": lambda a, b: a % Decimal("0.005") == 0,
    "mod(a, abs(b) + 0.001)": lambda a, b: a % (abs(b) + Decimal("0.001")),
    "a::DECIMAL(9, 2)": lambda a, b: rounded(a, 2),
    "(a * 100)::INT": lambda a, b: rounded(a * 100, 0),
    "a * b": operator.mul,
    " + ".join("ab" * 20): lambda a, b: 20 * (a + b),
    "(a + b) / 4": lambda a, b: (a + b) / 4,
    "a + b - b IN (a, 7)": lambda a, b: True,
    "round(CASE WHEN a + 0.1 - 0.1 = a THEN b END, 2)": lambda a, b: rounded(b, 2),
    "coalesce(nullif(a + b - b, a), 0.0001)": lambda a, b: 0.0001,
    "list_max([round(a, 2) FOR x IN [1]])": lambda a, b: rounded(a, 2),
}


@pytest.mark.parametrize("scale", [3, 13, 18, 30])
def test_arithmetic_on_decimals_is_that_of_pythons_decimals(scale):
    draw = random.Random(scale)
    a, b = ([Decimal(draw.randint(-20_000, 20_000) * 5) / 1000 for _ in range(300)] for _ in "ab")
    columns = {"a": pa.array(a, pa.decimal128(38, scale)), "b": pa.array(b, pa.decimal128(9, 3))}
    batch, as_doubles = map(
        pa.RecordBatch.from_pydict, (columns, {"a": [*map(float, a)], "b": [*map(float, b)]})
    )
    for sql, answer in EXACT.items():
        derivation = derivation_of(batch, {"out": sql})
        expected = [float(answer(*pair)) for pair in zip(a, b, strict=True)]
        for rows in batch, as_doubles:
            assert derivation.added(rows, ["out"])["out"].to_pylist() == expected, sql


def test_decimals_keep_more_digits_than_a_double_has(tmp_path):
    draw, kind = random.Random(0), pa.decimal128(38, 18)
    a, b = ([Decimal(draw.randrange(10**22)).scaleb(-18) for _ in range(200)] for _ in "ab")
    total = [x + y + Decimal(n % 2).scaleb(-18) for n, (x, y) in enumerate(zip(a, b, strict=True))]
    table = pa.table([pa.array(column, kind) for column in (a, b, total)], ["a", "b", "total"])
    table = table.append_column("y", pa.array([True, False] * 100))
    sql = {"derive": {"sum": "a + b", "even": "sum = total"}, "where": "total >= a + b"}
    summary = run(tmp_path, table, input=sql, features={"even": "number", "*": "ignore"})
    result = pd.concat(frame(summary, split=split) for split in ("train", "eval"))
    assert len(result) == 200 and list(result.even) == list(result.y)
    predictor = Predictor(summary["model"])
    assert predictor(table)["prediction"].to_pylist() == table["y"].to_pylist()
    assert [row["prediction"] for row in predictor(table.to_pylist())] == table["y"].to_pylist()


def test_a_number_that_no_decimal_of_its_column_holds_stays_a_double():
    batch = pa.RecordBatch.from_pydict({"a": [Decimal("0.10")]})
    new = [0.1, 0.104, 1e-9, 1e300, math.inf, math.nan, None]
    rows = pa.RecordBatch.from_pydict({"a": new})
    found = derivation_of(batch, {"out": "coalesce(a + 0.2, 7)"}).added(rows, ["out"])["out"]
    assert found.to_pylist() == [0.3, *(x + 0.2 for x in new[1:5]), 7, 7]


@pytest.mark.parametrize("other", [pa.float64(), pa.int64()])
def test_a_float32_is_as_written_beside_files_of_another_type(tmp_path, other):
    (tmp_path / "data").mkdir()
    narrow = pa.table({"r": pa.array([0.1, 0.7] * 40, pa.float32()), "y": [1, 0] * 40})
    pq.write_table(narrow, tmp_path / "data" / "a")
    pq.write_table(pa.table({"r": pa.array([2] * 9, other), "y": [0] * 9}), tmp_path / "data" / "b")
    summary = run(
        tmp_path,
        None,
        input={"derive": {"low": "r = 0.1"}},
        features={"r": "category", "low": "ignore"},
    )
    result = frame(summary)
    assert set(result.r) == {0.1, 0.7, 2} and list(result.low) == list(result.y)
    assert Predictor(summary["model"])(narrow)["prediction"].equals(narrow["y"])


@pytest.mark.parametrize("feature", [{"low": "number"}, {"r": "category"}])
@pytest.mark.parametrize("others", [[], [None], [0.3], [1, "0.3"]])
def test_a_float32_in_a_dict_is_as_written(tmp_path, others, feature):
    table = pa.table({"r": [0.1, 0.2, 0.3] * 40, "y": [0, 1, 0] * 40})
    sections = {"input": {"derive": {"low": "r = 0.2"}}, "features": {**feature, "*": "ignore"}}
    rows = [{"r": value} for value in (np.float32(0.2), np.float32(0.1), *others)]
    scored = Predictor(run(tmp_path, table, **sections)["model"])(rows)
    assert [row["prediction"] for row in scored[:2]] == [1, 0]
