"""The standalone Criteo command, against pandas."""

import json

import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_transform as tft

from benchmarks import criteo_workflow
from benchmarks.criteo_data import COLUMNS, write_criteo


def run(capsys, source, output, *flags):
    assert criteo_workflow.main(["--input", str(source), "--output", str(output), *flags]) == 0
    files = sorted(map(str, output.glob("features_train-*-of-*.tfrecord.gz")))
    records = next(iter(tf.data.TFRecordDataset(files, "GZIP").batch(10_000)))
    graph = tft.TFTransformOutput(str(output))
    rows = tf.io.parse_example(records, graph.transformed_feature_spec())
    return json.loads(capsys.readouterr().out), graph, rows


@pytest.mark.slow
def test_criteo_rows_are_shuffled_transformed_and_counted(tmp_path, capsys):
    source = write_criteo(tmp_path / "clicks", 1000, files=2)
    flags = ["--classifier", "criteo", "--benchmark_type", "tft", "--frequency_threshold", "3"]
    counts, graph, rows = run(capsys, source, tmp_path / "out", *flags, "--direct_num_workers=1")
    files = sorted(source.iterdir())
    raw = pd.concat(pd.read_csv(file, sep="\t", names=COLUMNS, dtype={"C3": str}) for file in files)

    assert (counts["rows_in"], counts["rows_out"], len(rows)) == (1000, 1000, 53)
    assert set(graph.raw_feature_spec()) == set(COLUMNS)
    frequent = [token for token, count in raw.C3.value_counts().items() if count >= 3]
    vocabulary = [token.decode() for token in graph.vocabulary_by_name("C3")]
    assert sorted(vocabulary) == sorted(frequent)
    ids = [vocabulary.index(token) if token in frequent else -1 for token in raw.C3]
    expected = list(zip(raw.label, raw.I1.fillna(-1), ids, strict=True))
    actual = list(zip(*(rows[name].numpy() for name in ("label", "I1", "C3_id")), strict=True))
    assert actual != expected
    assert sorted(actual) == sorted(expected)


def test_one_column_variant_and_the_old_shuffle_flag(tmp_path, capsys, caplog):
    (tmp_path / "tokens.txt").write_text("7\nb\n7\nc\nNA\n")
    flags = ["--classifier", "synthetic", "--shuffle"]
    _, graph, rows = run(capsys, tmp_path / "tokens.txt", tmp_path / "out", *flags)
    assert graph.vocabulary_by_name("x") == [b"7", b"c", b"b", b"NA"]
    assert rows["x"].values.numpy().tolist() == [0, 2, 0, 1, 3]
    assert graph.num_buckets_for_transformed_feature("x") == 14
    assert "--shuffle turns shuffling off" in caplog.text
