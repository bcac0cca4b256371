"""Parquet that one version of pyarrow or another cannot read, or misreads."""

import datetime as dt
import gzip
import random
import re
import zlib
from decimal import Decimal
from pathlib import Path

import duckdb
import fsspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import InputError, read_examples
from fullcount.data import examples, old_pyarrow
from fullcount.data.cell_tally import Tally
from fullcount.data.readers import parquet, streams, text_columns
from fullcount.data.uuids import uuids_as_bytes
from fullcount.engine import Parallelism
from fullcount.engine.kernels.hashing import hash_rows
from fullcount.read_options import ReadOptions

QUERY = """
select i, 'word ' || i as s, i % 3 = 0 as b, (i / 8)::decimal(9, 3) as d, i::ubigint as u,
    [i, null] as l, {'a': 'x' || i} as "o ""1\""", date '2020-01-01' + i::int as day,
    to_days(i::int) + interval 1 month as wait
from range(5000) t(i)
"""
EXPECTED = [
    {
        **{"i": i, "s": f"word {i}", "b": i % 3 == 0, "d": Decimal(i) / 8, "u": i, "l": [i, None]},
        **{'o "1".a': f"x{i}", "day": dt.date(2020, 1, 1) + dt.timedelta(i)},
        "wait": dt.timedelta(i + 30),
    }
    for i in range(5000)
]
# They decide the rows' splits, so no version of any library may change them.
HASHES = {"newer_types": 10580333868602330786, "newer_types_and_milliseconds": 12940400162313276100}


@pytest.mark.parametrize("codec", ["snappy", "gzip", "zstd"])
@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("unknown_type", ["", ", 7::variant as v"])
def test_duckdbs_files(read, tmp_path, monkeypatch, version, codec, unknown_type):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 20_000)
    options = f"parquet_version {version}, codec {codec}, row_group_size 2048"
    duckdb.sql(
        f"copy (select *{unknown_type} from ({QUERY})) to '{tmp_path}/a.parquet' ({options})"
    )
    path = (tmp_path / "a.parquet").rename(tmp_path / "it's [1]*.parquet")
    expected = [row | {"v": "7"} for row in EXPECTED] if unknown_type else EXPECTED
    assert read(path).to_pylist() == expected
    shard = read_examples(path, num_shards=2, index=1, columns=["s"])
    assert [s for batch in shard for s in batch["s"].to_pylist()] == [
        r["s"] for r in EXPECTED[2500:]
    ]
    fsspec.filesystem("memory").pipe("/newer/a.parquet", path.read_bytes())
    assert read("memory://newer/a.parquet").to_pylist() == expected


@pytest.mark.parametrize("half", [pl.Float16, pl.Float32])
def test_polars_files(read, tmp_path, half):
    frame = pl.DataFrame(
        {
            "half": pl.Series([0.5, None]).cast(half),
            "pair": pl.Series([None, ["a", "b"]], dtype=pl.Array(pl.String, 2)),
            "wait": pl.Series([dt.timedelta(hours=1), None]).cast(pl.Duration("ms")),
            "kind": pl.Series(["x", None], dtype=pl.Enum(["x"])),
        }
    )
    frame.write_parquet(tmp_path / "a")
    assert read(tmp_path / "a").to_pylist() == frame.to_dicts()


@pytest.mark.parametrize("name", ["newer_types", "newer_types_and_milliseconds"])
def test_newer_types_are_read_alike_by_every_pyarrow(read, name):
    """pyarrow 27 wrote the files. Each column has the type that it is named after, and one null."""
    table = read(Path(__file__).with_name(f"{name}.parquet"))
    expected = {
        "string_view": (pa.string(), "more than twelve bytes"),
        "binary_view": (pa.binary(), b"\xff"),
        "list_view": (pa.large_list(pa.int64()), [1, None]),
        "float16": (pa.float32(), 0.5),
        "decimal32": (pa.decimal128(5, 2), Decimal("1.50")),
        "decimal64": (pa.decimal128(15, 9), Decimal("1e-7")),
        "uuid": (pa.string(), "00010203-0405-0607-0809-0a0b0c0d0e0f"),
    }
    if "milliseconds" in name:
        expected["time32"] = pa.time64("us"), dt.time(12, 30)
        expected["duration"] = pa.duration("s"), dt.timedelta(hours=1)
    assert table.schema == pa.schema((key, kind) for key, (kind, _) in expected.items())
    assert table.to_pydict() == {key: [value, None] for key, (_, value) in expected.items()}
    hashed = uuids_as_bytes(table.to_batches()[0].slice(0, 1), ["uuid"])
    assert hash_rows(hashed, ["duration"]).tolist() == [HASHES[name]]


def test_a_page_of_two_gzip_members_is_read_whole_and_a_damaged_one_is_not(read, tmp_path):
    table, path = pa.table({"n": [i % 50 for i in range(20_000)]}), tmp_path / "a"
    pq.write_table(table, path, compression="gzip", compression_level=1, use_dictionary=False)
    stored, inflater = path.read_bytes(), zlib.decompressobj(31)
    start = stored.index(b"\x1f\x8b\x08")
    page, end = inflater.decompress(stored[start:]), len(stored) - len(inflater.unused_data)
    first, second = gzip.compress(page[:-800]), gzip.compress(page[-800:])
    name = b"x" * (end - start - len(first + second) - 1) + b"\0"  # Keeps the page's size.
    second = second[:3] + b"\x08" + second[4:10] + name + second[10:]
    path.write_bytes(stored[:start] + first + second + stored[end:])
    assert read(path).equals(table)
    path.write_bytes(stored[: end - 6] + bytes([stored[end - 6] ^ 1]) + stored[end - 5 :])
    with pytest.raises(InputError, match="cut or corrupt"):
        read(path)


def test_int96_keeps_nanoseconds_unless_a_date_is_beyond_them(read, tmp_path):
    near, far = dt.datetime(2024, 3, 1, 8), dt.datetime(1, 1, 1)
    (tmp_path / "t").mkdir()
    for name, born in ("a", near), ("b", far):
        table = pa.table({"born": [[born]], "seen": [near]})
        pq.write_table(table, tmp_path / "t" / name, use_deprecated_int96_timestamps=True)
    assert read(tmp_path / "t" / "a")["born"].type.value_type == pa.timestamp("ns")
    both = read(tmp_path / "t")
    assert both.to_pydict() == {"born": [[near], [far]], "seen": [near, near]}
    assert both["seen"].type == pa.timestamp("ns")


def test_an_infinite_time_is_the_last_or_the_first_day(read, tmp_path):
    values = "unnest(['infinity', '-infinity', '2024-03-01', null]) v"
    columns = "v::date d, v::timestamp t, [v::date] l"
    duckdb.sql(f"copy (select {columns} from (select {values})) to '{tmp_path}/a.parquet'")
    days = [dt.date(9999, 12, 31), dt.date(1, 1, 1), dt.date(2024, 3, 1), None]
    assert read(tmp_path / "a.parquet").to_pydict() == {
        "d": days,
        "t": [day and dt.datetime.combine(day, dt.time()) for day in days],
        "l": [[day] for day in days],
    }


def test_files_that_differ_in_unit_zone_or_scale_keep_their_values(read, tmp_path):
    noon, hour = dt.datetime(2024, 3, 1, 12, tzinfo=dt.timezone.utc), dt.timedelta(hours=1)
    (tmp_path / "t").mkdir()
    for name, unit, zone, price in ("a", "ms", "Asia/Tokyo", "1.5"), ("b", "us", "UTC", "100.125"):
        columns = {"at": pa.array([noon], pa.timestamp(unit, zone)), "price": [Decimal(price)]}
        columns["wait"] = pa.array([hour], pa.duration(unit))
        columns["id"] = pa.array([2**64 - 1], pa.uint64()) if name == "a" else pa.array([-1])
        pq.write_table(pa.table(columns), tmp_path / "t" / name, version="2.6")
    assert read(tmp_path / "t").to_pydict() == {
        "at": [noon, noon],
        "price": [Decimal("1.5"), Decimal("100.125")],
        "wait": [hour, hour],
        "id": [2**64 - 1, -1],
    }


def test_a_valid_file_that_we_cannot_read_is_not_called_corrupt(read, tmp_path):
    pl.DataFrame({"n": [1], "big": pl.Series([2], dtype=pl.Int128)}).write_parquet(tmp_path / "a")
    with pytest.raises(InputError, match=r"not supported \(column 'big' is Int128"):
        read(tmp_path / "a")
    assert read(tmp_path / "a", exclude=["big"]).to_pydict() == {"n": [1]}
    (tmp_path / "b").write_bytes(b"PARE\0\1\2\3" + bytes(40) + b"PARE")
    with pytest.raises(InputError, match=r"not supported \(it is encrypted"):
        read(tmp_path / "b")


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def with_checksum(stored, chunk):
    """Adds a CRC to a file's only page, of plain 64-bit values. pyarrow 10 cannot write one."""
    end = 4 + (size := chunk.total_compressed_size)
    # The page's type and two sizes, and then the first byte of a struct, with its field's step.
    at = re.match(rb"PAR1(\x15[\x80-\xff]*[\x00-\x7f]){3}", stored).end()
    crc = zlib.crc32(stored[end - 8 * chunk.num_values : end])
    crc -= 2**32 * (crc >= 2**31)
    added = b"\x15" + varint((crc << 1) ^ (crc >> 31)) + bytes([stored[at] - 16])
    sizes = (b"\x16" + varint(2 * total) for total in (size, size + len(added) - 1))
    return stored[:at] + added + stored[at + 1 : end] + stored[end:].replace(*sizes)


@pytest.mark.parametrize("by_duckdb", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_page_that_does_not_match_its_checksum_is_refused(
    read, tmp_path, monkeypatch, by_duckdb, seed
):
    monkeypatch.setattr(parquet, "_needs_duckdb", lambda file: by_duckdb)
    draw, path = random.Random(seed), tmp_path / "a"
    numbers = draw.sample(range(10**6), 50)
    table = pa.table([numbers], schema=pa.schema([pa.field("n", pa.duration("us"), False)]))
    pq.write_table(table, path, compression="none", use_dictionary=False)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    stored = bytearray(with_checksum(path.read_bytes(), chunk))
    path.write_bytes(stored)
    assert read(path)["n"].cast(pa.int64()).to_pylist() == numbers
    middle = stored.index(sorted(numbers)[25].to_bytes(8, "little"))
    stored[middle + draw.randrange(8)] ^= 1 << draw.randrange(8)
    path.write_bytes(stored)
    with pytest.raises(InputError, match=r"corrupt .*checksum"):
        read(path)


@pytest.mark.skipif(not old_pyarrow.VERIFIES_CHECKSUMS, reason="it cannot write checksums")
@pytest.mark.parametrize("pages", ["1.0", "2.0"])
def test_our_check_of_pages_agrees_with_pyarrows(read, tmp_path, monkeypatch, pages):
    table = pa.table(
        {"s": [f"s{i % 9}" for i in range(900)], "l": [[{"a": i}] for i in range(900)]}
    )
    small = {"data_page_size": 200, "write_batch_size": 100, "row_group_size": 500}
    pq.write_table(
        table, path := tmp_path / "a", write_page_checksum=True, data_page_version=pages, **small
    )
    monkeypatch.setattr(old_pyarrow, "VERIFIES_CHECKSUMS", False)
    assert read(path).num_rows == 900
    whole, detected = path.read_bytes(), 0
    for at in random.Random(0).sample(
        range(4, len(whole) - pq.read_metadata(path).serialized_size), 60
    ):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            pq.read_table(path, page_checksum_verification=True)
        except (OSError, pa.ArrowException):
            detected += 1
            with pytest.raises(InputError):
                read(path)
    assert detected > 30


def test_damage_that_arrow_detects_is_never_read_past(read, tmp_path):
    table = pa.table({"s": [f"s{i % 9}" for i in range(200)], "l": [[i, None] for i in range(200)]})
    pq.write_table(table, tmp_path / "whole", compression="none")
    whole, detected = (tmp_path / "whole").read_bytes(), 0
    for at in range(4, len(whole) - pq.read_metadata(tmp_path / "whole").serialized_size - 8, 3):
        (tmp_path / "a").write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        try:
            pq.ParquetFile(tmp_path / "a").read()
        except (OSError, pa.ArrowException):
            detected += 1
            with pytest.raises(InputError):
                read(tmp_path / "a")
    assert detected > 10


@pytest.mark.parametrize("long_from", [0, 3600])
def test_long_values_that_a_dictionary_hides_come_in_small_batches(
    tmp_path, monkeypatch, long_from
):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 2**14)
    monkeypatch.setattr(parquet, "_STEP_ROWS", 16)
    texts = [f"{i % 7}" * (1000 if i >= long_from else 1) for i in range(4000)]
    pq.write_table(table := pa.table({"i": range(4000), "text": texts}), tmp_path / "a.parquet")
    dataset = examples.open_dataset(tmp_path / "a.parquet", ReadOptions(), Parallelism(), tmp_path)
    batches = [batch for unit in dataset.units for batch in dataset.read(unit)]
    assert pa.Table.from_batches(batches).to_pydict() == table.to_pydict()
    assert max(batch.nbytes for batch in batches) < 6 * 2**14


def test_long_text_in_the_last_rows_is_decoded_and_typed_in_small_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 2**16)
    monkeypatch.setattr(parquet, "_STEP_BYTES", 2**13)
    monkeypatch.setattr(parquet, "_COLUMN_STEP_BYTES", 2**10)
    monkeypatch.setattr(text_columns, "_TALLIED_BYTES", 2**15)
    tallied, tally = [], Tally.of
    monkeypatch.setattr(Tally, "of", lambda text, nulls: tallied.append(text) or tally(text, nulls))
    texts = [None] * 19_000 + [f"word {i:04} " * 200 for i in range(1000)]
    pq.write_table(table := pa.table({"text": texts}), tmp_path / "a.parquet")
    dataset = examples.open_dataset(tmp_path / "a.parquet", ReadOptions(), Parallelism(), tmp_path)
    batches = [batch for unit in dataset.units for batch in dataset.read(unit)]
    assert pa.Table.from_batches(batches).to_pydict() == table.to_pydict()
    assert max(batch.nbytes for batch in batches) < 2**19
    assert sum(map(len, tallied)) == len(texts)
    assert max(len("".join(text.drop_null().to_pylist())) for text in tallied) <= 2**15 + 2000


def test_row_groups_hold_equal_bytes_when_a_few_rows_are_long(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_ROW_GROUP_BYTES", 2**16)
    table = pa.table({"text": ["x" * (1000 if i >= 3600 else 1) for i in range(4000)]})
    with examples.ExamplesWriter(tmp_path / "a.parquet", "parquet") as writer:
        for batch in table.to_batches(20):
            writer.hold(batch)
        writer.close()
    file = pq.ParquetFile(tmp_path / "a.parquet")
    assert file.read() == table
    assert max(file.read_row_group(i).nbytes for i in range(file.num_row_groups)) < 2**17


def test_steps_are_joined_around_empty_row_groups(read, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_STEP_ROWS", 16)
    rows = [{"kind": f"k{i // 30}", "codes": [i] * (i % 3), "o": {"a": str(i)}} for i in range(99)]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(0, "kind", table["kind"].dictionary_encode())
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for first, count in (0, 0), (0, 50), (50, 0), (50, 49):
            writer.write_table(table.slice(first, count))
    assert read(tmp_path / "a.parquet").to_pydict() == table.flatten().to_pydict()
