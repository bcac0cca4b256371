import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tfx_bsl.coders import example_coder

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
    name: st.just({})
    | st.lists(KINDS[kind], max_size=4).map(lambda v, kind=kind: {kind: {"value": v}})
    for name, kind in NAMES.items()
}
RECORDS = st.lists(st.fixed_dictionaries({}, optional=FEATURES), min_size=1, max_size=6).map(
    lambda rows: [serialized(row) for row in rows]
)


def serialized(features):
    features = {name: tf.train.Feature(**feature) for name, feature in features.items()}
    return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()


def example(number):
    features = {
        "id": {"int64_list": {"value": [number]}},
        "tag": {"bytes_list": {"value": [b"t%d" % (number * 7919 % 1000)]}},
    }
    return serialized(features)


def write_with_tensorflow(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def ours(records):
    offsets = offsets_of(np.array([len(record) for record in records]))
    (batch,) = tf_example_decoder.decode_examples(
        view(b"".join(records)), offsets[:-1], offsets[1:]
    )
    batch.validate(full=True)
    return batch


def theirs(records):
    return example_coder.ExamplesToRecordBatchDecoder().DecodeBatch(records)


def content(batch):
    """Types and values, in a form in which NaN equals itself."""
    return {name: (batch[name].type, repr(batch[name].to_pylist())) for name in batch.schema.names}


@given(RECORDS)
def test_the_kernel_decodes_as_tfx_bsl_does(monkeypatch, records):
    monkeypatch.setattr(tf_example_decoder, "_decode_with_tfx_bsl", None)
    assert content(ours(records)) == content(theirs(records))


def has_nul_in_a_name(record):
    try:
        return any("\0" in name for name in tf.train.Example.FromString(record).features.feature)
    except DecodeError:
        return False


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


@given(RECORDS, st.integers(0, 5))
def test_the_encoder_writes_what_tfx_bsl_does(records, start):
    batch = theirs([example(0), *records]).slice(min(start, len(records)))

    def canonical(found):
        return [str(tf.train.Example.FromString(record).features) for record in found]

    # tfx-bsl wants a type even for a feature that never has a value.
    typed = [
        pa.nulls(len(c), pa.large_list(pa.int64())) if c.type == pa.null() else c
        for c in batch.columns
    ]
    expected = example_coder.RecordBatchToExamples(pa.record_batch(typed, batch.schema.names))
    assert canonical(encode_examples(batch).to_pylist()) == canonical(expected)


@given(st.lists(st.binary(max_size=40), max_size=5))
def test_frames_are_tensorflows(tmp_path, records):
    expected = write_with_tensorflow(tmp_path / "a", records).read_bytes()
    assert frame(pa.array(records, pa.binary())).tobytes() == expected


def test_tensorflow_reads_what_the_writer_wrote(tmp_path):
    with ExamplesWriter(tmp_path / "a.gz", "tfrecord") as writer:
        writer.write(pa.record_batch([[1, None], [0.5, 2.0], [["x", None], []]], ["n", "f", "s"]))
        assert writer.close().rows == 2
    records = list(tf.data.TFRecordDataset(str(tmp_path / "a.gz"), "GZIP").as_numpy_iterator())
    assert theirs(records).to_pydict() == {"f": [[0.5], [2.0]], "n": [[1], None], "s": [[b"x"], []]}


def test_a_large_plain_file_becomes_many_units(read, tmp_path, small_units):
    path = write_with_tensorflow(tmp_path / "a", map(example, range(500)))
    assert len(open_dataset(path, ReadOptions(), Parallelism(), tmp_path / "w").units) > 10
    assert read(path)["id"].to_pylist() == [[number] for number in range(500)]


def test_none_of_300_random_cuts_of_a_gzip_file_is_accepted(read, tmp_path):
    whole = write_with_tensorflow(
        tmp_path / "whole.gz", map(example, range(3000)), "GZIP"
    ).read_bytes()
    assert read(tmp_path / "whole.gz").num_rows == 3000
    ends = [*range(12), *range(len(whole) - 12, len(whole))]
    for size in [*random.Random(0).sample(range(len(whole)), 300), *ends]:
        (tmp_path / "cut.gz").write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"cut\.gz.*(byte.*cut|cut at byte 0)"):
            read(tmp_path / "cut.gz")


def test_no_cut_of_a_zstd_file_is_accepted(read, tmp_path):
    plain = write_with_tensorflow(tmp_path / "a", map(example, range(20))).read_bytes()
    whole = pa.compress(plain, "zstd", asbytes=True)
    for size in range(1, len(whole)):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(InputError, match="cut or corrupt"):
            read(tmp_path / "cut")


def test_no_flipped_bit_in_a_plain_file_is_accepted(read, tmp_path):
    whole = write_with_tensorflow(tmp_path / "a", map(example, range(3))).read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        (tmp_path / "a").write_bytes(damaged)
        with pytest.raises(InputError, match=r"a, (record [123]|byte 0)"):
            read(tmp_path / "a")


def test_a_cut_inside_a_complete_gzip_stream_is_caught(read, tmp_path):
    plain = write_with_tensorflow(tmp_path / "a", map(example, range(3))).read_bytes()
    (tmp_path / "a.gz").write_bytes(gzip.compress(plain[:-3]))
    with pytest.raises(InputError, match=r"record 3 .*cut inside"):
        read(tmp_path / "a.gz")


def test_a_record_that_is_no_example_fails_or_is_quarantined(read, tmp_path):
    path = write_with_tensorflow(tmp_path / "a", [example(0), b"\xff\xff", example(2)])
    with pytest.raises(InputError, match=r"record 2: .*not a valid tf\.Example"):
        read(path)
    assert read(path, on_bad_row="quarantine")["id"].to_pylist() == [[0], [2]]
    dataset = open_dataset(
        path, ReadOptions(on_bad_row="quarantine"), Parallelism(), tmp_path / "w"
    )
    saved = json.loads(dataset.quarantine[0].read_text())
    assert (saved["record"], saved["base64"]) == (2, "//8=")


def test_a_feature_with_two_types_is_refused_unless_given_one(read, tmp_path):
    other = serialized({"id": {"float_list": {"value": [0.5]}}})
    path = write_with_tensorflow(tmp_path / "a", [example(1), other])
    with pytest.raises(InputError, match="feature 'id' is int64 in some records and float"):
        read(path)
    assert read(path, types={"id": "float"})["id"].to_pylist() == [[1.0], [0.5]]


def test_a_mistyped_feature_name_is_pointed_out(read, tmp_path, caplog):
    path = write_with_tensorflow(tmp_path / "a", [example(1)])
    assert read(path, exclude=["tag", "idd"]).column_names == ["id"]
    assert "have no 'idd'." in caplog.text


def test_zlib_records_are_read_and_a_cut_stream_is_an_error(read, tmp_path, small_units):
    records = [example(number) for number in range(300)]
    write_with_tensorflow(tmp_path / "plain", records)
    (tmp_path / "t").mkdir()
    write_with_tensorflow(tmp_path / "t" / "a", records, "ZLIB")
    write_with_tensorflow(tmp_path / "t" / "empty", [], "ZLIB")
    assert read(tmp_path / "t").equals(read(tmp_path / "plain"))
    (tmp_path / "cut").write_bytes((tmp_path / "t" / "a").read_bytes()[:-2])
    with pytest.raises(InputError, match="zlib stream is cut"):
        read(tmp_path / "cut")
    (tmp_path / "text").write_text("x^2,y\n4,2\n")
    assert read(tmp_path / "text").to_pydict() == {"x^2": [4], "y": [2]}
