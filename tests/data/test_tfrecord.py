import gzip
import json
import random
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import InputError, Parallelism
from fullcount.data.examples import ExamplesWriter, open_dataset
from fullcount.data.readers import tf_example_decoder
from fullcount.data.readers.tf_example_encoder import encode_examples
from fullcount.data.readers.tfrecord import frame
from fullcount.engine.kernels.buffers import offsets_of, view
from fullcount.read_options import ReadOptions

KINDS = {
    "int64_list": st.integers(-(2**63), 2**63 - 1),
    "float_list": st.floats(width=32),
    "bytes_list": st.binary(max_size=6) | st.just(b"long" * 50),
}
NAMES = {
    "a": "int64_list",
    "b": "float_list",
    "c": "bytes_list",
    "": "int64_list",
    "é" * 80: "bytes_list",
}
FEATURES = {
    name: st.just({}) | st.lists(KINDS[kind], max_size=4).map(lambda v, kind=kind: {kind: v})
    for name, kind in NAMES.items()
}
RECORDS = st.lists(st.fixed_dictionaries({}, optional=FEATURES), min_size=1, max_size=6).map(
    lambda rows: [serialized(row) for row in rows]
)


def varint(number):
    number %= 2**64
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def field(number, *parts):
    content = b"".join(parts)
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(int64_list=None, float_list=None, bytes_list=None):
    if bytes_list is not None:
        return field(1, *(field(1, value) for value in bytes_list))
    if float_list is not None:
        packed = struct.pack(f"<{len(float_list)}f", *float_list)
        return field(2, packed and field(1, packed))
    if int64_list is not None:
        packed = b"".join(map(varint, int64_list))
        return field(3, packed and field(1, packed))
    return b""


def entry(name, *parts):
    return field(1, field(1, name.encode()), field(2, *parts))


def serialized(features):
    """A tf.Example, as protobuf writes it."""
    return field(1, *(entry(name, feature(**lists)) for name, lists in features.items()))


def example(number):
    features = {
        "id": {"int64_list": [number]},
        "tag": {"bytes_list": [b"t%d" % (number * 7919 % 1000)]},
    }
    return serialized(features)


def write_records(path, records, compress=bytes):
    path.write_bytes(compress(frame(pa.array(list(records), pa.binary())).tobytes()))
    return path


def ours(records):
    offsets = offsets_of(np.array([len(record) for record in records]))
    (batch,) = tf_example_decoder.decode_examples(
        view(b"".join(records)), offsets[:-1], offsets[1:]
    )
    batch.validate(full=True)
    return batch


def theirs(records):
    from tfx_bsl.coders import example_coder

    return example_coder.ExamplesToRecordBatchDecoder().DecodeBatch(records)


def content(batch):
    """Types and values, in a form in which NaN equals itself."""
    return {name: (batch[name].type, repr(batch[name].to_pylist())) for name in batch.schema.names}


ONE, TWO, UNKNOWN = feature([1]), feature([2]), field(9, b"new") + b"\x50\x07"
UNUSUAL = {
    "unpacked integers": (field(1, entry("a", field(3, b"\x08\x05\x08", varint(-6)))), [5, -6]),
    "unpacked floats": (field(1, entry("a", field(2, b"\x0d", struct.pack("<f", 0.5)))), [0.5]),
    "two packed runs": (field(1, entry("a", field(3, field(1, b"\x01") * 2))), [1, 1]),
    "a repeated name": (field(1, entry("a", ONE), entry("a", TWO)), [2]),
    "joined records": (field(1, entry("a", ONE)) + field(1, entry("a", TWO)), [2]),
    "a repeated list": (field(1, entry("a", ONE, TWO)), [1, 2]),
    "two kinds of list": (field(1, entry("a", ONE, feature(bytes_list=[b"x"]))), [b"x"]),
    "the name last": (field(1, field(1, field(2, ONE), field(1, b"a"))), [1]),
    "no value": (field(1, field(1, field(1, b"a"))), None),
    "unknown in the record": (field(1, entry("a", ONE)) + UNKNOWN, [1]),
    "unknown in the entry": (field(1, field(1, field(1, b"a"), UNKNOWN, field(2, ONE))), [1]),
    "unknown in the feature": (field(1, entry("a", UNKNOWN, ONE)), [1]),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_encodings_are_read(name):
    record, values = UNUSUAL[name]
    assert ours([b"", record]).to_pydict() == {"a": [None, values]}


@pytest.mark.tfx
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_encodings_mean_what_they_do_to_tfx_bsl(name):
    records = [example(0), UNUSUAL[name][0]]
    assert content(ours(records)) == content(theirs(records))


@pytest.mark.parametrize(
    "record",
    [
        example(1)[:-1],
        field(1, entry("a", field(2, field(1, b"odd")))),
        field(1, entry("a", field(3, field(1, b"\x80")))),
        field(1, field(1, field(1, b"\xff"), field(2, ONE))),
    ],
)
def test_damaged_records_are_refused(record):
    with pytest.raises(tf_example_decoder.InvalidExample):
        ours([example(0), record])


def test_a_long_file_of_unusual_records_keeps_its_rows_in_order(read, tmp_path):
    records = [example(number) + UNKNOWN * (number % 1500 < 1100) for number in range(4000)]
    table = read(write_records(tmp_path / "a", records))
    assert table["id"].to_pylist() == [[number] for number in range(4000)]


@pytest.mark.tfx
@given(RECORDS)
def test_the_kernel_decodes_as_tfx_bsl_does(monkeypatch, records):
    monkeypatch.setattr(tf_example_decoder, "_rewrite", None)
    assert content(ours(records)) == content(theirs(records))


def has_nul_in_a_name(record):
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    try:
        return any("\0" in name for name in tf.train.Example.FromString(record).features.feature)
    except DecodeError:
        return False


@pytest.mark.tfx
@settings(max_examples=150)
@given(RECORDS, st.integers(0, 2**32))
def test_mutated_bytes_get_tfx_bsls_verdict(records, seed):
    chance = random.Random(seed)
    for _ in range(20):
        mutant = bytearray(chance.choice(records) + chance.choice([b"", chance.choice(records)]))
        for _ in range(chance.randint(1, 2)):
            at = chance.randint(0, len(mutant))
            byte = chance.choice(
                [0, 1, 8, 0x0A, 0x12, 0x1A, 0x7F, 0x80, 0xFF, chance.randrange(256)]
            )
            mutant[at : at + chance.choice([0, 1, 1, 1, 999])] = bytes(
                [byte] * chance.choice([0, 1, 1, 1])
            )
        mutated = [*records, bytes(mutant)]
        if has_nul_in_a_name(mutated[-1]):  # tfx-bsl cuts the name there; we keep it whole.
            continue
        try:
            expected = content(theirs(mutated))
        except (RuntimeError, UnicodeDecodeError):
            with pytest.raises(tf_example_decoder.InvalidExample):
                ours(mutated)
        else:
            assert content(ours(mutated)) == expected


@pytest.mark.tfx
@given(RECORDS, st.integers(0, 5))
def test_the_encoder_writes_what_tfx_bsl_does(records, start):
    import tensorflow as tf
    from tfx_bsl.coders import example_coder

    batch = theirs([example(0), *records]).slice(min(start, len(records)))

    def canonical(encoded):
        return [str(tf.train.Example.FromString(record).features) for record in encoded]

    # tfx-bsl wants a type even for a feature that never has a value.
    typed = [
        pa.nulls(len(c), pa.large_list(pa.int64())) if c.type == pa.null() else c
        for c in batch.columns
    ]
    expected = example_coder.RecordBatchToExamples(pa.record_batch(typed, batch.schema.names))
    assert canonical(encode_examples(batch).to_pylist()) == canonical(expected)


@pytest.mark.tfx
@given(st.lists(st.binary(max_size=40), max_size=5))
def test_frames_are_tensorflows(tmp_path, records):
    import tensorflow as tf

    for compression, decompress in {
        "": bytes,
        "GZIP": gzip.decompress,
        "ZLIB": zlib.decompress,
    }.items():
        with tf.io.TFRecordWriter(str(tmp_path / "a"), compression) as writer:
            for record in records:
                writer.write(record)
        expected = decompress((tmp_path / "a").read_bytes())
        assert frame(pa.array(records, pa.binary())).tobytes() == expected


@pytest.mark.tfx
@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_files_that_tensorflow_wrote_are_read(read, tmp_path, compression):
    import tensorflow as tf

    (tmp_path / "t").mkdir()
    for name, rows in (("a", 300), ("b", 0 if compression else 1)):
        with tf.io.TFRecordWriter(str(tmp_path / "t" / name), compression) as writer:
            for number in range(rows):
                writer.write(tf.train.Example.FromString(example(number)).SerializeToString())
    expected = [[number] for number in range(300)] + ([] if compression else [[0]])
    assert read(tmp_path / "t")["id"].to_pylist() == expected


@pytest.mark.tfx
def test_tensorflow_reads_what_the_writer_wrote(tmp_path):
    import tensorflow as tf

    with ExamplesWriter(tmp_path / "a.gz", "tfrecord") as writer:
        writer.write(pa.record_batch([[1, None], [0.5, 2.0], [["x", None], []]], ["n", "f", "s"]))
        assert writer.close().rows == 2
    records = list(tf.data.TFRecordDataset(str(tmp_path / "a.gz"), "GZIP").as_numpy_iterator())
    assert theirs(records).to_pydict() == {"f": [[0.5], [2.0]], "n": [[1], None], "s": [[b"x"], []]}


def test_a_large_plain_file_becomes_many_units(read, tmp_path, small_units):
    path = write_records(tmp_path / "a", map(example, range(500)))
    assert len(open_dataset(path, ReadOptions(), Parallelism(), tmp_path / "w").units) > 10
    assert read(path)["id"].to_pylist() == [[number] for number in range(500)]


def test_none_of_300_random_cuts_of_a_gzip_file_is_accepted(read, tmp_path):
    whole = write_records(
        tmp_path / "whole.gz", map(example, range(3000)), gzip.compress
    ).read_bytes()
    assert read(tmp_path / "whole.gz").num_rows == 3000
    ends = [*range(12), *range(len(whole) - 12, len(whole))]
    for size in [*random.Random(0).sample(range(len(whole)), 300), *ends]:
        (tmp_path / "cut.gz").write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"cut\.gz.*(byte.*cut|cut at byte 0)"):
            read(tmp_path / "cut.gz")


def test_no_cut_of_a_zstd_file_is_accepted(read, tmp_path):
    plain = write_records(tmp_path / "a", map(example, range(20))).read_bytes()
    whole = pa.compress(plain, "zstd", asbytes=True)
    for size in range(1, len(whole)):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(InputError, match="cut or corrupt"):
            read(tmp_path / "cut")


def test_no_flipped_bit_in_a_plain_file_is_accepted(read, tmp_path):
    whole = write_records(tmp_path / "a", map(example, range(3))).read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        (tmp_path / "a").write_bytes(damaged)
        with pytest.raises(InputError, match=r"a, (record [123]|byte 0)"):
            read(tmp_path / "a")


def test_a_cut_inside_a_complete_gzip_stream_is_caught(read, tmp_path):
    plain = write_records(tmp_path / "a", map(example, range(3))).read_bytes()
    (tmp_path / "a.gz").write_bytes(gzip.compress(plain[:-3]))
    with pytest.raises(InputError, match=r"record 3 .*cut inside"):
        read(tmp_path / "a.gz")


def test_a_record_that_is_no_example_fails_or_is_quarantined(read, tmp_path):
    path = write_records(tmp_path / "a", [example(0), b"\xff\xff", example(2)])
    with pytest.raises(InputError, match=r"record 2: .*not a valid tf\.Example"):
        read(path)
    assert read(path, on_bad_row="quarantine")["id"].to_pylist() == [[0], [2]]
    dataset = open_dataset(
        path, ReadOptions(on_bad_row="quarantine"), Parallelism(), tmp_path / "w"
    )
    saved = json.loads(dataset.quarantine[0].read_text())
    assert (saved["record"], saved["base64"]) == (2, "//8=")


def test_a_feature_with_two_types_is_refused_unless_given_one(read, tmp_path):
    other = serialized({"id": {"float_list": [0.5]}})
    path = write_records(tmp_path / "a", [example(1), other])
    with pytest.raises(InputError, match="feature 'id' is int64 in some records and float"):
        read(path)
    assert read(path, types={"id": "float"})["id"].to_pylist() == [[1.0], [0.5]]


def test_a_mistyped_feature_name_is_pointed_out(read, tmp_path, caplog):
    path = write_records(tmp_path / "a", [example(1)])
    assert read(path, exclude=["tag", "idd"]).column_names == ["id"]
    assert "have no 'idd'." in caplog.text


def test_zlib_records_are_read_and_a_cut_stream_is_an_error(read, tmp_path, small_units):
    records = [example(number) for number in range(300)]
    write_records(tmp_path / "plain", records)
    (tmp_path / "t").mkdir()
    write_records(tmp_path / "t" / "a", records, zlib.compress)
    write_records(tmp_path / "t" / "empty", [], zlib.compress)
    assert read(tmp_path / "t").equals(read(tmp_path / "plain"))
    (tmp_path / "cut").write_bytes((tmp_path / "t" / "a").read_bytes()[:-2])
    with pytest.raises(InputError, match="zlib stream is cut"):
        read(tmp_path / "cut")
    (tmp_path / "text").write_text("x^2,y\n4,2\n")
    assert read(tmp_path / "text").to_pydict() == {"x^2": [4], "y": [2]}
