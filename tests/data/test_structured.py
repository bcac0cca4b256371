"""Parquet, JSON Lines and Avro."""

import datetime
import decimal
import gzip
import json
import struct

import fastavro
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount import InputError, Parallelism, generate_statistics
from fullcount.data.feature_types import to_tfx_batch
from fullcount.data.readers import json_parsing, json_scanning, streams

ROWS = [
    {
        "id": 1,
        "who": {"name": "Zoë"},
        "tags": ["a", "b"],
        "items": [{"price": 0.5}, {"price": 2.0}],
    },
    {"id": 2, "who": None, "tags": [], "items": None},
] * 150
FLAT = {
    "id": [1, 2] * 150,
    "who.name": ["Zoë", None] * 150,
    "tags": [["a", "b"], []] * 150,
    "items.price": [[0.5, 2.0], None] * 150,
}


def record(name, /, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": k, "type": v} for k, v in fields.items()],
    }


AVRO_SCHEMA = record(
    "row",
    id="long",
    who=["null", record("who", name="string")],
    tags={"type": "array", "items": "string"},
    items=["null", {"type": "array", "items": record("item", price="double")}],
)


def write(path, format, rows=ROWS, schema=AVRO_SCHEMA):
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=40)
    elif format == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("wb") as file:
            fastavro.writer(file, schema, rows, codec=format.split()[1], sync_interval=500)
    return path


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("format", ["parquet", "jsonl", "avro null", "avro deflate", "avro bzip2"])
def test_nested_rows_flatten_alike_in_every_format(read, tmp_path, small_units, format, compressed):
    path = write(tmp_path / "no-suffix", format)
    if compressed:
        path.write_bytes(gzip.compress(path.read_bytes()))
    assert read(path).to_pydict() == FLAT
    assert read(path, exclude=["who", "tags"]).column_names == ["id", "items.price"]


@pytest.mark.parametrize("format", ["parquet", "jsonl", "avro deflate"])
def test_a_cut_file_is_an_error(read, tmp_path, format):
    path = write(tmp_path / "data", format)
    whole = path.read_bytes()
    for size in (len(whole) - 3, len(whole) // 2 + 3, 30):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"data, (line|byte|footer)"):
            read(path)


def test_files_with_different_columns_and_types_unify(read, tmp_path, caplog):
    pq.write_table(pa.table({"n": pa.array([1], pa.int8()), "code": [7]}), tmp_path / "a")
    pq.write_table(pa.table({"code": ["x"], "n": [0.5], "new": [[1, 2]]}), tmp_path / "b")
    assert read(tmp_path).to_pydict() == {
        "n": [1.0, 0.5],
        "code": ["7", "x"],
        "new": [None, [1, 2]],
    }
    assert "'code' is int64" in caplog.text


@pytest.mark.parametrize("text", ['{"a": 1, "b": 2}\n', "a,b\n1,2\n"])
@pytest.mark.parametrize(
    "blank", [b"\n", b"\r\n\r\n", b"\xef\xbb\xbf", gzip.compress(b"")], ids=len
)
def test_a_day_without_rows_may_be_a_blank_file(read, tmp_path, caplog, text, blank):
    (tmp_path / "1").write_bytes(blank)
    (tmp_path / "2").write_text(text)
    (tmp_path / "3").write_bytes(blank)
    assert read(tmp_path).to_pylist() == [{"a": 1, "b": 2}]
    assert "lack" not in caplog.text


def test_mixed_formats_and_settings_without_a_use_are_refused(read, tmp_path):
    with pytest.raises(InputError, match="no use for 'delimiter'"):
        read(write(tmp_path / "a", "parquet"), delimiter=";")
    write(tmp_path / "b", "jsonl")
    with pytest.raises(InputError, match="b looks like jsonl but the other files are parquet"):
        read(tmp_path)


def test_every_kind_of_parquet_column_reaches_tensorflow_and_the_statistics(read, tmp_path):
    moment = datetime.datetime(2024, 3, 1, 12, 30)
    columns = {
        "flag": ([True], pa.bool_(), 1),
        "small": ([200], pa.uint8(), 200),
        "money": ([decimal.Decimal("1.50")], pa.decimal128(5, 2), 1.5),
        "day": ([moment.date()], pa.date32(), b"2024-03-01"),
        "moment": ([moment], pa.timestamp("ms", "UTC"), b"2024-03-01 12:30:00.000Z"),
        "time": ([moment.time()], pa.time32("ms"), b"12:30:00.000"),
        "category": (["x"], pa.dictionary(pa.int32(), pa.string()), b"x"),
        "digest": ([b"\xff\x00"], pa.binary(2), b"\xff\x00"),
    }
    table = pa.table(
        {name: pa.array([*values, None], kind) for name, (values, kind, _) in columns.items()}
    )
    table = table.append_column("m", pa.array([[("k", 3)], None], pa.map_(pa.string(), pa.int64())))
    pq.write_table(table, tmp_path / "a", version="2.6")
    (batch,) = read(tmp_path / "a").to_batches()
    expected = {name: [[value], None] for name, (_, _, value) in columns.items()}
    assert to_tfx_batch(batch).to_pydict() == expected | {
        "m.key": [[b"k"], None],
        "m.value": [[3], None],
    }
    assert len(generate_statistics(tmp_path / "a").datasets[0].features) == 10


def test_avros_rarer_types(read, tmp_path):
    schema = record(
        "row",
        suit={"type": "enum", "name": "suit", "symbols": ["a", "b"]},
        counts={"type": "map", "values": "int"},
        members={"type": "map", "values": "null"},
        number=["null", "int", "double"],
        day={"type": "int", "logicalType": "date"},
    )
    day = datetime.date(2024, 3, 1)
    path = write(
        tmp_path / "a",
        "avro null",
        [
            {
                "suit": "b",
                "counts": {"k": 1},
                "members": {"a": None, "b": None},
                "number": 2,
                "day": day,
            }
        ],
        schema,
    )
    assert read(path).to_pylist() == [
        {"suit": "b", "counts.key": ["k"], "counts.value": [1], "number": 2.0, "day": day}
        | {"members.key": ["a", "b"], "members.value": [None, None]}
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["2024-03-01", "2024-03-01T10:00:00Z", "soon"], None),
        ([2**63 - 1, -1], None),
        ([2**64, 1], [str(2**64), "1"]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([1, "n/a", True], ["1", "n/a", "true"]),
        ([1, [2, 3], None], [[1], [2, 3], None]),
        ([[None], [1.5]], None),
    ],
)
@pytest.mark.parametrize("padding", [0, 3000])
def test_json_values_lose_nothing(read, tmp_path, small_units, values, expected, padding):
    path = write(tmp_path / "a", "jsonl", [{"v": value, "pad": "x" * padding} for value in values])
    assert read(path)["v"].to_pylist() == (expected or values)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"a": }', "not valid JSON"),
        ('{"a": 1} {"a": 2}', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ("null", "not a JSON object"),
        ('{"a": 1, "a": 2}', "appears twice"),
        ('{"a":' * 100_000, "nested deeper than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_json_line_fails_or_is_quarantined(read, tmp_path, line, cause):
    (tmp_path / "a").write_text(f'{{"a": 1}}\n\n{line}\n{{"a": 2}}')
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read(tmp_path / "a")
    assert read(tmp_path / "a", on_bad_row="quarantine").to_pydict() == {"a": [1, 2]}


def test_pythons_nan_and_infinity_stay_on_the_fast_path(read, tmp_path, monkeypatch):
    nan, inf = float("nan"), float("inf")
    rows = [{"x": nan, "l": [inf, None, 1], "s": 'a \\" NaN'}, {"x": -inf, "s": "Inf"}, {"x": 2}]
    expected = {"x": [None, -inf, 2.0], "l": [[inf, None, 1.0], None, None]}
    expected["s"] = [row.get("s") for row in rows]
    with monkeypatch.context() as patch:
        patch.delattr(json_parsing, "_parse_each")
        assert repr(read(write(tmp_path / "a", "jsonl", rows)).to_pydict()) == repr(expected)
    stand_in = float(json_scanning._STAND_INS[1])
    path = write(tmp_path / "a", "jsonl", [{"x": stand_in}, {"x": inf}])
    assert read(path)["x"].to_pylist() == [stand_in, inf]
    for word in "1NaN", "NaN1", "Infinite":
        path.write_text(f'{{"x": 1}}\n{{"x": {word}}}\n')
        with pytest.raises(InputError, match="line 2: not valid JSON"):
            read(path)


@pytest.mark.parametrize("other", [7, "mixed, and so parsed by Python"])
def test_a_json_row_is_read_alike_whatever_its_neighbours(read, tmp_path, small_units, other):
    nan = float("nan")
    kinds = [
        {"items": [{"p": 1, "q": 2}], "plan": "a", "ok": True, "tags": ["t"], "amount": 1},
        {"items": [], "plan": nan, "ok": nan, "tags": nan, "amount": 2},
        {"items": [{"q": 3}, {}], "plan": nan, "ok": False, "amount": 3},
    ]
    order = [0, 1, 2] * 20 + [1] * 60 + [2] * 60
    rows = [kinds[at] | {"ref": other if n % 2 else 7} for n, at in enumerate(order)]
    expected = {"items.p": [[1], [], [None, None]], "items.q": [[2], [], [3, None]]}
    expected |= {"plan": ["a", None, None], "ok": [True, None, False], "amount": [1, 2, 3]}
    expected |= {"tags": [["t"], None, None]}
    found = read(write(tmp_path / "a", "jsonl", rows)).drop(["ref"]).to_pydict()
    assert found == {name: [values[at] for at in order] for name, values in expected.items()}


@pytest.mark.parametrize("last", [{"t": 3}, {"t": 3, "T": 4}])
def test_keys_that_differ_in_case_are_apart_in_whichever_rows(read, tmp_path, caplog, last):
    rows = [{"t": 1}, {"T": 2}, last]
    found = read(write(tmp_path / "a", "jsonl", rows)).to_pandas()
    pd.testing.assert_frame_equal(found, pd.DataFrame(rows))
    assert "'t'" in caplog.text and "as different columns" in caplog.text


def test_a_key_may_hold_an_object_a_list_of_them_or_a_word(read, tmp_path):
    rows = [
        {"by": {"name": "a", "id": "x"}},
        {"by": [{"name": "b"}, {"name": "c"}]},
        {"by": "anon"},
    ]
    expected = {"by.name": [["a"], ["b", "c"], None], "by.id": ["x", None, None]}
    assert read(write(tmp_path / "a", "jsonl", rows)).to_pydict() == expected | {
        "by": [None, None, "anon"]
    }


def test_a_field_in_a_list_may_be_spelled_otherwise_in_another_file(read, tmp_path):
    write(tmp_path / "a", "jsonl", [{"items": [{"unit_price": 1}]}])
    write(tmp_path / "b", "jsonl", [{"items": [{"Unit Price": 2}]}])
    assert read([tmp_path / "a", tmp_path / "b"]).to_pydict() == {"items.unit_price": [[1], [2]]}


def test_keys_used_as_data_are_refused(read, tmp_path):
    path = write(tmp_path / "a", "jsonl", [{f"k{i}": 1 for i in range(streams.MAX_COLUMNS + 1)}])
    with pytest.raises(InputError, match="more columns than the limit"):
        read(path)
    rows = [{"n": i, "clicks": {f"page{i}": 1}} for i in range(6000)]
    with pytest.raises(InputError, match=r"different keys, such as 'clicks\.page.*`exclude`"):
        read(write(tmp_path / "a", "jsonl", rows))
    assert read(path, exclude=["clicks"]).to_pydict() == {"n": list(range(6000))}


@pytest.mark.parametrize("format", ["parquet", "jsonl", "avro null", "avro zstandard"])
def test_lists_of_lists_are_one_list_and_get_statistics(read, tmp_path, caplog, format):
    grid = {"type": "array", "items": ["null", {"type": "array", "items": "long"}]}
    rows = [{"grid": [[1, 2], None, [6]]}, {"grid": []}, {"grid": None}]
    path = write(tmp_path / "a", format, rows, record("row", grid=["null", grid]))
    assert read(path).to_pydict() == {"grid": [[1, 2, 6], [], None]}
    assert "lists of lists in 'grid'" in caplog.text
    assert generate_statistics(path).datasets[0].features[0].num_stats.mean == 3


ITEM = {"p": st.integers(0, 9), "tags": st.lists(st.integers(0, 9), max_size=2)}
VALUES = {
    "n": st.none() | st.integers(-(2**63), 2**63 - 1),
    "x": st.floats(allow_nan=False, allow_infinity=False),
    "s": st.text(),
    "l": st.none() | st.lists(st.none() | st.integers(0, 9), max_size=3),
    "o": st.fixed_dictionaries({"b": st.booleans()}),
    "items": st.none() | st.lists(st.fixed_dictionaries({}, optional=ITEM), max_size=3),
}


@given(st.lists(st.fixed_dictionaries({"id": st.just(1)}, optional=VALUES), min_size=1, max_size=8))
def test_arrows_json_parser_agrees_with_pythons(read, tmp_path, rows):
    path = write(tmp_path / "a", "jsonl", rows)
    fast = read(path).to_pydict()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parsing, "_parse_with_arrow", lambda *_: None)
        assert fast == read(path).to_pydict()


@pytest.mark.parametrize("codec", ["null", "snappy", "zstandard", "xz"])
def test_avros_logical_types_under_every_codec(read, tmp_path, codec):
    money = {"logicalType": "decimal", "precision": 9, "scale": 2}
    schema = record(
        "row",
        price={"type": "fixed", "name": "price", "size": 4, **money},
        wait=["null", {"type": "fixed", "name": "wait", "size": 12}],
        exact={"type": "long", "logicalType": "timestamp-nanos"},
        far={"type": "long", "logicalType": "timestamp-millis"},
        again=["null", "price"],
    )
    price, wait = decimal.Decimal("-12.50"), struct.pack("<3I", 1, 2, 3)
    rows = [{"price": price, "wait": wait, "exact": 10**18 + 1, "far": 10**15, "again": price}]
    schema["fields"][1]["type"][1]["logicalTypo"] = "duration"  # So that it is written as bytes.
    path = write(tmp_path / "a", f"avro {codec}", rows, schema)
    path.write_bytes(path.read_bytes().replace(b"logicalTypo", b"logicalType"))
    table = read(path)
    assert table["price"].to_pylist() == table["again"].to_pylist() == [price]
    assert table["wait"].to_pylist() == [datetime.timedelta(days=32, milliseconds=3)]
    assert (table["exact"][0].value, table["far"][0].value) == (10**18 + 1, 10**15)


def test_an_avro_codec_that_we_lack_is_not_called_corrupt(read, tmp_path):
    path = write(tmp_path / "a", "avro bzip2")
    path.write_bytes(path.read_bytes().replace(b"bzip2", b"lzo1x", 1))
    with pytest.raises(InputError, match="codec 'lzo1x' is not supported"):
        read(path)


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_a_line_too_long_for_the_budget_is_refused_and_read_under_a_larger(read, tmp_path, format):
    frame = pd.DataFrame({"n": [1, 2], "text": ["short", "x" * 13 * 10**6]})
    text = (
        frame.to_csv(index=False)
        if format == "csv"
        else frame.to_json(orient="records", lines=True)
    )
    (tmp_path / "a").write_text(text)
    with pytest.raises(InputError, match=r"line [23]: the record is over .* of `memory`"):
        read(tmp_path / "a", Parallelism(memory="512MB"))
    assert read(tmp_path / "a", Parallelism(memory="2GB")).num_rows == 2
