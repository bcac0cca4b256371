"""A column of text gets the type of its cells, by one rule in every format."""

import csv
import datetime as dt
import json
import random
from decimal import Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import InputError, Parallelism
from fullcount.data.conversion import read_as, wall_clock
from fullcount.data.examples import open_dataset
from fullcount.read_options import ReadOptions

DRAW = random.Random(0)
AMOUNTS = [Decimal(DRAW.randrange(-300_000, 900_000)) / 100 for _ in range(60)]
TIMES = [
    dt.datetime(2024, 1, 1) + dt.timedelta(seconds=DRAW.randrange(3 * 10**7)) for _ in range(60)
]
GERMAN = str.maketrans(",.", ".,")
FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
WRITTEN = {
    "dollars": lambda a: f"{'-' * (a < 0)}${abs(a):,.2f}",
    "sign inside": lambda a: f"$ {a:,.2f}",
    "euros": lambda a: f"{a:,.2f}\N{NO-BREAK SPACE}€".translate(GERMAN),
    "a code": lambda a: f"CHF {a:,.2f}".replace(",", "'"),
    "accountant": lambda a: f"(£{-a:,.2f})" if a < 0 else f" £{a:,.2f} ",
    "brackets": lambda a: f"({-a})" if a < 0 else str(a),
    "minus last": lambda a: f"{abs(a)}{'-' * (a < 0)}",
    "percent": lambda a: f"{a * 100:.0f}%",
    "padded": lambda a: f"{a:010.2f}",
    "unit": lambda a: f"{a} kg",
    "square metres": lambda a: f"{a}m²",
    "thousands": lambda a: f"{a / 1000}K" if a > 1000 else str(a),
    "full width": lambda a: f"{a:,.2f}".translate(FULL_WIDTH),
    "arabic": lambda a: str(a).translate(str.maketrans("0123456789.", "٠١٢٣٤٥٦٧٨٩\u066b")),
}


@pytest.fixture
def opened(tmp_path):
    """Saves one column of text beside a plain one, and gives its dataset and its values."""

    def opened(cells, format="csv", **options):
        path, rows = tmp_path / f"a.{format}", [{"k": "a", "v": cell} for cell in cells]
        if format == "csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("k", "v"), *(row.values() for row in rows)])
        elif format == "jsonl":
            path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        else:
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=25)
        dataset = open_dataset(path, ReadOptions(**options), Parallelism(), tmp_path / "work")
        batches = [batch for unit in dataset.units for batch in dataset.read(unit)]
        return dataset, pa.Table.from_batches(batches)["v"].combine_chunks()

    return opened


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_numbers_as_people_write_them_are_the_plain_numbers(opened, format):
    for name, write in WRITTEN.items():
        cells = [write(amount) for amount in AMOUNTS]
        dataset, values = opened(cells, format)
        assert values.to_pylist() == list(map(float, AMOUNTS)), name
        assert not dataset.set_aside.odd_cells
        column_format = dataset.formats["v"].typed_as(values.type)
        alone = (read_as(pa.array([cell]), column_format, "v") for cell in cells[:5])
        assert [value[0].as_py() for value in alone] == values[:5].to_pylist(), name


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$950", "$1,200", "$ -"], [950, 1200, 0]),
        (["₹1,23,456", "Rs. 5"], ["₹1,23,456", "Rs. 5"]),
        (["₹1,23,456", "₹5"], [123456, 5]),
        (["12.3%", "0", "100 %"], [0.123, 0.0, 1.0]),
        (["1 year", "2 Years"], [1, 2]),
        (["1st", "2nd"], ["1st", "2nd"]),
        (["2WD", "4WD"], ["2WD", "4WD"]),
        (["1.5", "2,5"], [1.5, 2.5]),
        (["1.5"] * 30 + ["2,5", "1.234"], [1.5] * 30 + [2.5, 1.234]),
        (["A1", "A2"], ["A1", "A2"]),
        (["4G", "5G", "LTE"], ["4G", "5G", "LTE"]),
        (["18-25", "26-35"], ["18-25", "26-35"]),
        (["(555) 123-4567"], ["(555) 123-4567"]),
        (["10²", "½"], ["10²", "½"]),
    ],
)
def test_what_is_an_amount(opened, cells, expected):
    assert repr(opened(cells)[1].to_pylist()) == repr(expected)


def test_whole_numbers_in_quotes_are_numbers_unless_the_file_calls_them_text(opened):
    assert opened(["10001", "7"], "jsonl")[1].to_pylist() == [10001, 7]
    assert opened(["10001", "02134"], "jsonl")[1].to_pylist() == ["10001", "02134"]
    assert opened(["10001", "7"], "parquet")[1].to_pylist() == ["10001", "7"]
    assert opened(["$5"], types={"v": "string"})[1].to_pylist() == ["$5"]


@pytest.mark.parametrize(
    ("format", "place"), [("csv", "line"), ("jsonl", "line"), ("parquet", "row")]
)
@settings(max_examples=6)
@given(
    odd=st.dictionaries(
        st.integers(0, 59),
        st.sampled_from(["#DIV/0!", "unknown", "see note", "12..5", "0000-00-00 00:00:00"]),
        min_size=1,
        max_size=6,
    ),
    clean=st.sampled_from([list(map(float, AMOUNTS)), TIMES]),
)
def test_odd_cells_are_missing_and_counted(opened, small_units, format, place, odd, clean):
    rows = {row + 60: cell for row, cell in odd.items()}
    expected = [None if row in rows else value for row, value in enumerate(clean * 2)]
    dataset, values = opened([rows.get(row, str(v)) for row, v in enumerate(clean * 2)], format)
    assert values.to_pylist() == expected
    ((name, counted),) = dataset.set_aside.odd_cells.items()
    first = min(rows) + 1 + (format == "csv")
    assert (name, counted.count, counted.place) == ("v", len(rows), f"{place} {first}")


def test_a_word_that_marks_many_missing_values_does_so_in_scoring_too(opened):
    dataset, values = opened([*map(str, AMOUNTS), *["not asked"] * 100, "Jane Doe"])
    assert values.null_count == 101
    column_format = dataset.formats["v"]
    assert read_as(pa.array(["not asked", "5"]), column_format, "v").to_pylist() == [None, 5.0]
    assert "Jane Doe" not in column_format.nulls


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "3", "4"] * 30 + ["5+"] * 10,
        [f"{250 + n}.01" for n in range(200)] + [f"V{n}" for n in range(10)],
        [str(85_000 + n) for n in range(200)] + [f"{85_000 + n}A" for n in range(20)],
        [str(85_000 + n) for n in range(200)] + [f"{85_000 + n}B" for n in range(20)],
        [f"{row}{seat}" for row in range(1, 30) for seat in "ABCDF"],
        [
            f"{n} {street}"
            for n in range(30)
            for street in ("Elm", "Oak", "Ash", "Fir", "Yew", "Bay")
        ],
        [f"{n} {street} St" for n in range(1, 30) for street in ("Elm", "Main")],
        [f"{n} Main Street" for n in range(1, 30)],
        [f"{n} {side}" for n in range(2, 9) for side in ("North", "South", "East", "West")],
        [f"{n} {unit}" for n in (1, 2, 5, 10, 20, 50, 100, 250) for unit in ("g", "ml", "kg")],
        ["1", "2", "3", "4", "1OT"] * 9,
        [f"{n:03}.{n % 13}" for n in range(50)],
        ["50-", "55-", "60-"],
        ["yes", "no"] * 50 + ["none"],
    ],
)
def test_categories_and_codes_lose_no_value(opened, cells):
    assert opened(cells)[1].to_pylist() == cells


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d-%b-%y %H:%M"])
@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("built", range(1929, 2006)),
        ("built", range(1955, 1985, 3)),
        ("placed", [1970, 1999, *range(2018, 2025)]),
        ("matures", range(2025, 2056)),
        ("matures", range(2025, 2076)),
        ("dob", range(1925, 1961)),
        ("BirthDate", [1945, *range(2005, 2021)]),
        ("dob", range(2001, 2026)),
    ],
)
def test_years_of_two_digits_are_in_the_century_that_keeps_them_together(
    tmp_path, name, years, form
):
    times = [dt.datetime(year, 3, 25) for year in years]
    (path := tmp_path / "a.csv").write_text("\n".join([name, *(t.strftime(form) for t in times)]))
    dataset = open_dataset(path, ReadOptions(), Parallelism(), tmp_path)
    (read,) = (batch[name] for unit in dataset.units for batch in dataset.read(unit))
    assert [time.year for time in read.to_pylist()] == list(years)
    scored = read_as(pa.array([times[0].strftime(form)]), dataset.formats[name], name)
    assert scored[0] == read[0]


def test_versions_that_a_file_declares_as_text_stay_apart(opened):
    versions = ["3.1", "3.9", "3.10", "4"] * 20
    assert opened(versions, "parquet")[1].to_pylist() == versions
    for amounts in ["3.10", "3.9", "4", "4.0"], [*versions, *map(str, AMOUNTS)]:
        assert opened(amounts, "parquet")[1].to_pylist() == list(map(float, amounts))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{a} {'kg' if a > 0 else 'g'}" for a in AMOUNTS], "different units"),
        ([f"{'$€'[a > 0]}{abs(a)}" for a in AMOUNTS], "different units"),
        ([f"{abs(a)}{' CR' * (a < 0)}" for a in AMOUNTS], "different units"),
        (["12%", "15"], "'15' may or may not"),
        (["1.200 €", "950 €"], "`decimal`"),
        (["01/02/2024", "01/03/2024"], "`date_order`"),
        (["13/02/2024", "02/14/2024"], "one order"),
        (["2024-01-01 09:00", "2024-01-01 09:00+01:00", "2024-01-01 09:00Z"], "no time zone"),
    ],
)
def test_what_is_ambiguous_is_refused(opened, cells, message):
    with pytest.raises(InputError, match=f"a.csv, column 'v': .*{message}"):
        opened(cells)


def test_dates_follow_the_order_that_another_column_shows(read, tmp_path):
    (tmp_path / "a").write_text("a,b\n01/02/2024,02/13/2024\n")
    assert read(tmp_path / "a")["a"].to_pylist() == [dt.date(2024, 1, 2)]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y, %I:%M:%S %p",
        "%a, %d %B %Y %H:%M:%S",
        "%Y年%m月%d日 %H:%M:%S",
    ],
)
def test_times_are_typed(opened, pattern):
    dataset, values = opened([time.strftime(pattern) for time in TIMES])
    assert (values.to_pylist(), dataset.formats["v"].spelling) == (TIMES, pattern)


def clocks(dataset, values):
    return wall_clock(values, dataset.formats["v"], "v").to_pylist()


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/New_York"])
def test_the_clock_is_the_one_that_was_written_or_the_zones(opened, read, tmp_path, zone):
    zoned = [time.replace(tzinfo=ZoneInfo(zone)) for time in TIMES]
    text = opened([time.isoformat() for time in zoned])
    assert clocks(*text) == TIMES
    pq.write_table(pa.table({"v": pa.array(zoned, pa.timestamp("ms", zone))}), tmp_path / "b")
    typed = read(tmp_path / "b")["v"].combine_chunks()
    typed_format = text[0].formats["v"].typed_as(typed.type)
    for column_format in (
        text[0].formats["v"],
        typed_format,
        opened(map(str, TIMES))[0].formats["v"],
    ):
        for scored in typed, text[1], pa.array(TIMES):
            values = read_as(scored, column_format, "v")
            assert wall_clock(values, column_format, "v").to_pylist() == TIMES


def test_plain_times_are_in_the_one_zone_of_the_others(opened, read, tmp_path):
    cells = [f"{time}{'-07:00' * (row % 2)}" for row, time in enumerate(TIMES)]
    assert clocks(*opened(cells)) == TIMES
    zoned = [time.replace(tzinfo=ZoneInfo("Europe/Oslo")) for time in TIMES]
    (tmp_path / "d").mkdir()
    pq.write_table(pa.table({"v": TIMES}), tmp_path / "d" / "1")
    pq.write_table(
        pa.table({"v": pa.array(zoned, pa.timestamp("us", "Europe/Oslo"))}), tmp_path / "d" / "2"
    )
    assert read(tmp_path / "d")["v"].to_pylist() == zoned * 2
