"""The Avro kernel, against fastavro."""

import io
import itertools
import random
import zlib

import fastavro
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount import InputError
from fullcount.data.readers import avro, avro_decoder
from fullcount.data.readers.avro_decoder import Decoder
from tests.data.test_structured import AVRO_SCHEMA, FLAT, ROWS, record, write

NAMES = (f"type{number}" for number in itertools.count())
INTS, LONGS = (st.integers(-(2**bits), 2**bits - 1) for bits in (31, 63))
# Each is a schema, and a strategy for its values.
LEAVES = st.sampled_from(
    [
        ("boolean", st.booleans()),
        ("int", INTS),
        ("long", LONGS),
        ("float", st.floats(width=32)),
        ("double", st.floats()),
        ("bytes", st.binary(max_size=20)),
        ("string", st.text(max_size=20)),
        ({"type": "int", "logicalType": "date"}, INTS),
        ({"type": "int", "logicalType": "time-millis"}, st.integers(0, 86_399_999)),
        ({"type": "long", "logicalType": "timestamp-micros"}, LONGS),
    ]
) | st.builds(
    lambda: ({"type": "enum", "name": next(NAMES), "symbols": ["a", "b"]}, st.sampled_from("ab"))
)


def nullable(inner, null_first):
    schema, values = inner
    if isinstance(schema, list):
        return inner
    return ["null", schema] if null_first else [schema, "null"], st.none() | values


def array_of(inner):
    return {"type": "array", "items": inner[0]}, st.lists(inner[1], max_size=3)


def map_of(inner):
    return {"type": "map", "values": inner[0]}, st.dictionaries(st.text("ké"), inner[1], max_size=2)


def record_of(fields):
    schema = record(next(NAMES), **{f"f{i}": field[0] for i, field in enumerate(fields)})
    return schema, st.fixed_dictionaries({f"f{i}": field[1] for i, field in enumerate(fields)})


def records(inner):
    return st.lists(inner, min_size=1, max_size=4).map(record_of)


def containers(inner):
    optional = st.builds(nullable, inner, st.booleans())
    return optional | inner.map(array_of) | inner.map(map_of) | records(inner)


def long(number):
    fastavro.schemaless_writer(file := io.BytesIO(), "long", number)
    return file.getvalue()


def write_block(path, schema, rows, block, codec="null"):
    """A file of one block, whose stored bytes are given."""
    header = write(path, f"avro {codec}", [], schema).read_bytes()
    path.write_bytes(header + long(rows) + long(len(block)) + block + header[-16:])
    return path


def by_fastavro(read, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "for_schema", lambda schema: None)
        return read(path)


def stored_values(table):
    """As text, so that NaN equals itself and no time is beyond Python's."""
    return table.schema, [
        column.combine_chunks().to_string(window=10**6, container_window=10**6)
        for column in table.columns
    ]


@given(st.data(), records(st.recursive(LEAVES, containers, max_leaves=6)))
def test_the_kernel_agrees_with_fastavro(read, tmp_path, data, generated):
    schema, values = generated
    assert Decoder.for_schema(schema)
    rows = data.draw(st.lists(values, min_size=1, max_size=8))
    path = write(tmp_path / "a", "avro deflate", rows, schema)
    assert stored_values(read(path)) == stored_values(by_fastavro(read, path))


def test_changed_bytes_are_refused_or_read_as_fastavro_reads_them(read, tmp_path):
    whole = write(tmp_path / "a", "avro null", ROWS[:6]).read_bytes()
    generator, start, refused = random.Random(0), whole.index(whole[-16:]) + 16, 0
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(generator.randint(1, 2)):
            byte = generator.choice([0, 1, 2, 0x7F, 0x80, 0xFF, generator.randrange(256)])
            damaged[generator.randrange(start, len(whole) - 16)] = byte
        (tmp_path / "a").write_bytes(damaged)
        try:
            table = read(tmp_path / "a")
        except InputError as error:
            assert "cut or corrupt" in str(error)
            refused += 1
        else:
            assert stored_values(table) == stored_values(by_fastavro(read, tmp_path / "a"))
    assert 100 < refused < 400


@pytest.mark.parametrize(
    ("kind", "block"),
    [
        ("string", long(2**40) + b"a"),
        ("string", long(-1)),
        ("string", long(1) + b"\xff"),
        ("long", b"\xff" * 40),
        ("long", long(1) + long(2)),
        ("int", long(2**31)),
        ("double", bytes(7)),
        ("boolean", b"\2"),
        (["null", "long"], long(2) + long(1)),
        ({"type": "enum", "name": "e", "symbols": ["a"]}, long(1)),
        ({"type": "array", "items": "long"}, long(2**62) + long(1)),
        ({"type": "array", "items": "long"}, long(-(2**63)) + long(1)),
        ({"type": "array", "items": "long"}, long(1) + long(1)),
    ],
)
def test_a_record_that_does_not_fit_its_schema_is_refused(read, tmp_path, kind, block):
    with pytest.raises(InputError, match=r"a, byte \d+: the Avro file is cut or corrupt"):
        read(write_block(tmp_path / "a", record("row", v=kind), 1, block))


def test_arrays_may_come_in_blocks_that_state_their_size(read, tmp_path):
    block = long(-2) + long(2) + long(5) + long(6) + long(1) + long(7) + long(0)
    path = write_block(tmp_path / "a", record("row", v={"type": "array", "items": "int"}), 1, block)
    assert read(path).to_pydict() == {"v": [[5, 6, 7]]}


def test_snappys_checksum_is_checked(read, tmp_path):
    whole = bytearray(write(tmp_path / "a", "avro snappy").read_bytes())
    whole[-17] ^= 1
    (tmp_path / "a").write_bytes(whole)
    with pytest.raises(InputError, match="fails its checksum"):
        read(tmp_path / "a")


def test_a_block_that_inflates_hugely_is_streamed_up_to_a_limit(read, tmp_path, monkeypatch):
    schema = record("row", **{f"f{number}": "long" for number in range(8)})
    block = zlib.compress(bytes(8 * 10**6))[2:-4]
    path = write_block(tmp_path / "a", schema, 10**6, block, "deflate")
    batches = read(path).to_batches()
    assert sum(map(len, batches)) == 10**6
    assert max(batch.nbytes for batch in batches) <= avro_decoder._BATCH_BYTES
    assert len(batches) > 1
    monkeypatch.setattr(avro, "_MAX_INFLATED_BYTES", 2**22)
    with pytest.raises(InputError, match=r"a: byte \d+: .* over the limit of 4 MiB"):
        read(path)


def test_nulls_that_stand_for_too_many_values_are_refused(read, tmp_path):
    wide = record("wide", **{f"f{number}": "long" for number in range(1000)})
    schema = record("row", v={"type": "array", "items": ["null", wide]})
    path = write_block(tmp_path / "a", schema, 1, long(10**5) + bytes(10**5) + long(0))
    with pytest.raises(InputError, match="the record is over the limit"):
        read(path)


@pytest.mark.parametrize("codec", avro._CODECS)
def test_no_codec_needs_the_slow_decoder(read, tmp_path, caplog, codec):
    assert read(write(tmp_path / "a", f"avro {codec}", ROWS, AVRO_SCHEMA)).to_pydict() == FLAT
    assert "row-by-row" not in caplog.text
