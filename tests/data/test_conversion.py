"""A value becomes the same thing whatever its spelling, type and neighbours."""

import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import InputError
from fullcount.data import spellings
from fullcount.data.column_formats import (
    ColumnFormat,
    common_formats,
    from_stored,
    stored_form,
)
from fullcount.data.conversion import read_as, wall_clock
from fullcount.data.observed_formats import complete_formats, observe
from fullcount.data.times import Times
from fullcount.engine.kernels.columns import cast
from fullcount.read_options import ReadOptions

UTC = dt.timezone.utc
TIMES = st.datetimes(dt.datetime(1971, 1, 1), dt.datetime(2060, 1, 1)).map(
    lambda time: time.replace(second=0, microsecond=0)
)
SPELLINGS = {
    "iso": lambda t: t.isoformat(),
    "pandas": lambda t: f"{t}+00:00",
    "javascript": lambda t: f"{t.isoformat(timespec='milliseconds')}Z",
    "india": lambda t: (
        t.replace(tzinfo=UTC).astimezone(dt.timezone(dt.timedelta(hours=5.5))).isoformat()
    ),
    "postgres": lambda t: f"{t - dt.timedelta(hours=8)}-08",
    "bigquery": lambda t: f"{t} UTC",
    "german": lambda t: f"{t:%d.%m.%Y %H:%M}",
    "british": lambda t: f"{t:%d/%m/%Y %H:%M:%S}",
    "excel": lambda t: f"{t.month}/{t.day}/{t:%y} {t.hour}:{t:%M}",
    "american": lambda t: f"{t:%m/%d/%Y %I:%M:%S %p}",
    "words": lambda t: f"{t:%b %d, %Y %H:%M}",
}
ORDERS = {"british": "dmy", "excel": "mdy", "american": "mdy"}
TELLING = dt.datetime(2024, 3, 25, 7, 5)


def learned(*batches, **options):
    """The format of a column that came in these batches, each on a worker of its own."""
    parts = [{} for _ in batches]
    for part, values in zip(parts, batches, strict=True):
        observe(part, pa.record_batch([pa.array(values)], ["c"]))
    schema = pa.schema([("c", pa.array([v for values in batches for v in values]).type)])
    return from_stored(stored_form(complete_formats(schema, {}, parts, ReadOptions(**options))))[
        "c"
    ]


def as_read(values, column_format):
    return read_as(
        values if isinstance(values, pa.Array) else pa.array(values), column_format, "c"
    ).to_pylist()


@settings(max_examples=40)
@given(st.lists(TIMES, min_size=1, max_size=6), *[st.sampled_from(list(SPELLINGS))] * 2)
def test_an_instant_gets_trainings_spelling_from_any_other(times, trained, scored):
    written = [SPELLINGS[trained](time) for time in (*times, TELLING)]
    column_format = learned([*written[:-1], None], ["NA"], written[-1:])
    order = (ORDERS | {"german": "dmy"}).get(trained)
    assert (column_format.meaning, column_format.date_order) == ("time", order)
    assert as_read(written, column_format) == written
    # A model of instants takes any zone. Other models take the clock, so it has to be UTC's.
    is_utc = column_format.zone == "UTC"
    zoned = pa.array(times, pa.timestamp("ms", "UTC"))
    zoned = zoned.cast(pa.timestamp("ns", "Asia/Tokyo")) if is_utc else zoned
    assert as_read(zoned, column_format) == written[:-1]
    other = [SPELLINGS[scored](time) for time in times]
    assert as_read(other, ColumnFormat("time", "ms", date_order=ORDERS.get(scored))) == times
    has_offset = scored in ("india", "postgres")
    is_ordered = scored in ORDERS or (scored, order) == ("german", "mdy")
    if not is_ordered and (is_utc or (column_format.zone == "plain" and not has_offset)):
        assert as_read(other, column_format) == written[:-1]


def test_the_date_order_is_trainings_and_is_never_guessed(caplog):
    days_first = learned(["01/02/2024"], ["13/02/2024"])
    assert (
        as_read([dt.date(2024, 2, 1)], days_first)
        == as_read(["1/2/2024"], days_first)
        == ["01/02/2024"]
    )
    with pytest.raises(InputError, match="no date in the order dmy"):
        as_read(["02/13/2024"], days_first)
    assert as_read(["25/03/2024", "03/03/2024"], ColumnFormat("date")) == [
        dt.date(2024, 3, d) for d in (25, 3)
    ]
    with pytest.raises(InputError, match=r"'01/03/2024' the day or the month.*`date_order`"):
        as_read(["25/03/2024", "01/03/2024"], ColumnFormat("date"))
    either = learned(["01/02/2024", "03/04/2024"])
    assert "Set `date_order`" in caplog.text
    assert as_read(["01/02/2024"], either) == ["01/02/2024"]
    with pytest.raises(InputError, match="train again"):
        as_read(["2024-02-01"], either)
    assert as_read(["2024-01-02"], learned(["01/02/2024"], date_order="mdy")) == ["01/02/2024"]
    with pytest.raises(InputError, match="cannot be in the order mdy"):
        learned(["13/02/2024"], date_order="mdy")
    assert learned(["13/02/2024"], date_order="mdy", types={"c": "string"}).meaning is None


@pytest.mark.parametrize(
    ("trained", "scored", "expected"),
    [
        (["TRUE", "FALSE"], [False, True, None], ["FALSE", "TRUE", None]),
        (["yes", "no"], ["True", "0", "maybe"], ["yes", "no", "maybe"]),
        (["t", "y"], ["true"], ["true"]),
        (["08:30:00"], [dt.time(17, 5)], ["17:05:00"]),
        (["1 days 02:00:00"], ["PT26H", "1 day, 2:00:00"], ["1 days 02:00:00"] * 2),
        (["0 days 00:00:01"], [dt.timedelta(hours=1)], ["0 days 01:00:00"]),
        (["2024-03-01", "soon"], ["2024-3-1"], ["2024-3-1"]),
        (["007", "A1"], [700.0], ["700"]),
        ([True], ["false", "T", "NA", "1"], [False, True, None, True]),
        ([dt.timedelta(1)], ["0 days 00:00:02", "P1D"], [dt.timedelta(seconds=2), dt.timedelta(1)]),
        ([dt.timedelta(1)], pa.array([5], pa.duration("s")), [dt.timedelta(seconds=5)]),
        ([dt.time(1)], ["1:30 PM"], [dt.time(13, 30)]),
        ([dt.date(2024, 1, 1)], [dt.datetime(2024, 3, 1)], [dt.date(2024, 3, 1)]),
        ([1], ["1400", " 1,400 ", "1.4e3", "nan", str(2**62 + 1)], [1400] * 3 + [None, 2**62 + 1]),
        ([1], [1400.0, float("nan")], [1400, None]),
        ([0.5], [Decimal("0.1"), Decimal("428.43")], [0.1, 428.43]),
        ([[0.5]], [["1", None], None], [[1.0, None], None]),
    ],
)
def test_other_values_take_the_form_they_had_in_training(trained, scored, expected):
    column_format = learned(trained)
    assert as_read(scored, column_format) == expected
    alone = [as_read(scored[row : row + 1], column_format)[0] for row in range(len(scored))]
    assert alone == expected


@pytest.mark.parametrize(
    ("column_format", "values", "message"),
    [
        (ColumnFormat("int"), ["2.5"], "2.5"),
        (ColumnFormat("float"), ["1", "free"], "'free' is not a number"),
        (ColumnFormat("float", nulls=["-999"]), ["NA"], "'NA' is not a number"),
        (ColumnFormat("float", decimal=None), ["1.234"], "set `decimal`"),
        (ColumnFormat(meaning="time", spelling="%Y-%m-%d"), ["45293"], "'45293' is not a time"),
        (ColumnFormat("bool"), [2], "neither 0 nor 1"),
        (ColumnFormat("time", "us"), [1709280000000], "holds int64"),
        (ColumnFormat("time", "us"), ["2024-02-30"], "not a time"),
    ],
)
def test_a_value_that_does_not_fit_is_named(column_format, values, message):
    with pytest.raises(InputError, match=f"column 'c' .*{message}"):
        as_read(values, column_format)


def test_a_number_that_marked_missing_does_so_in_every_format():
    column_format = ColumnFormat("float", nulls=["-999", "?"])
    assert as_read([-999, 5], column_format) == as_read(["-999", "5"], column_format) == [None, 5]


def test_declared_types_make_typed_columns_of_text(read, tmp_path):
    (tmp_path / "a").write_text("at,ok,n\n01/02/2024 09:00+01:00,Yes,1\nNA,no,2\n")
    table = read(tmp_path / "a", types={"at": "time", "ok": "bool"}, date_order="dmy")
    at = dt.datetime(2024, 2, 1, 8, tzinfo=UTC)
    assert table.to_pydict() == {"at": [at, None], "ok": [True, False], "n": [1, 2]}


@given(st.lists(st.none() | st.datetimes(dt.datetime(1000, 1, 1)), min_size=1))
def test_times_are_written_and_parsed_as_python_does(times):
    array = pa.array(times, pa.timestamp("us"))
    for ours, pythons in {
        "%Y-%m-%dT%H:%M:%S%.6f": "{0:%Y-%m-%dT%H:%M:%S.%f}",
        "%B %-d, %Y %I:%M:%S%.6f %p": "{0:%B} {0.day}, {0:%Y %I:%M:%S.%f %p}",
    }.items():
        text = spellings.spell_times(Times.of(array), ours)
        assert text.to_pylist() == [time and pythons.format(time) for time in times]
        assert spellings.parse_times(text, None).clock.equals(array)


@given(st.lists(st.integers(-(2**62), 2**62), min_size=1), st.sampled_from([1, 10**3, 10**9]))
def test_durations_are_written_and_parsed_as_pandas_does(ticks, step):
    durations = [pd.Timedelta(tick // step * step) for tick in ticks]
    array = pa.array([duration.value for duration in durations], pa.duration("ns"))
    text = spellings.spell(array, "duration", "days")
    assert text.to_pylist() == list(map(str, durations))
    assert spellings.parse(text, "duration", "ns").equals(array)


@pytest.mark.parametrize(
    ("meaning", "text"),
    [
        *(("time", text) for text in ("2023-02-29", "2024-13-01", "2024-01-00", "Septic 1 2024")),
        *(("time", f"2024-01-01 {text}") for text in ("24:00", "1:60", "0:10 AM", "1:00+24:00")),
        *(("time", text) for text in ("9999-01-01", "\u0662\u0660\u0662\u0664-01-01")),
        ("clock", "23:59:60"),
        *(("duration", text) for text in ("PT", "PT1.2.3S", "1:00:.", "9" * 30 + " days")),
    ],
)
def test_text_that_only_looks_like_a_time_is_none(meaning, text):
    text = pa.array([text])
    is_time = meaning == "time"
    parsed = (
        spellings.parse_times(text, None, "ns").clock if is_time else spellings.parse(text, meaning)
    )
    assert parsed.null_count == 1


@given(st.data(), st.sampled_from([(5, 2), (38, 0), (38, 38), (76, 9)]))
def test_decimals_become_plain_digits(data, digits):
    precision, scale = digits
    units = data.draw(st.lists(st.integers(00**precision, 10**precision - 1), min_size=1))
    decimals = [Decimal(f"{unit}e-{scale}") for unit in units]
    kind = (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    text = cast(pa.array([0, None, *decimals], kind).slice(1), pa.string())
    assert text.to_pylist() == [None, *(f"{decimal:f}" for decimal in decimals)]


@pytest.mark.parametrize(
    "zones", [["Europe/Berlin"], ["America/Santiago"], ["Europe/Berlin", "Europe/London"]]
)
def test_offsets_of_one_zone_give_its_clock_to_times_in_utc_and_to_no_others(zones):
    days = pd.date_range("2023-01-01", "2023-12-31", freq="13h", tz="UTC").to_pydatetime()
    written = [str(t.astimezone(ZoneInfo(zones[n % len(zones)]))) for n, t in enumerate(days)]
    column_format = learned(written[:200], written[200:])
    new = [
        "2024-01-15T12:00:00Z",
        "2024-07-15T12:00:00Z",
        "2024-07-15T12:00+09:00",
        "2024-07-15 12:00",
    ]
    home = zones[0] if len(zones) == 1 else "UTC"
    expected = [pd.Timestamp(text).tz_convert(home).hour for text in new[:2]] + [12, 12]
    for text in new, as_read(new, column_format):
        assert [
            t.hour for t in wall_clock(pa.array(text), column_format, "c").to_pylist()
        ] == expected


def test_spans_of_winter_and_summer_give_the_latest_offset_to_times_in_utc():
    spans = [
        {"c": learned([text])} for text in ("2024-01-15 08:00-05:00", "2024-07-15 08:00-04:00")
    ]
    clock = wall_clock(pa.array(["2024-07-16T12:00:00Z"]), common_formats(spans)["c"], "c")
    assert clock.to_pylist() == [dt.datetime(2024, 7, 16, 8)]


def test_dates_of_either_order_show_no_zone():
    written = ["01/02/2024 08:00-05:00", "07/06/2024 08:00-04:00"]
    assert learned(written, date_order="mdy").home_zone is None
