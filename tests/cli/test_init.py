import gzip
import io

import fastavro
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount.cli import main
from fullcount.cli import sample as sampling
from fullcount.cli.sample import take_sample
from fullcount.data.examples import ExamplesWriter
from fullcount.pipeline.config_file import load_config
from fullcount.read_options import ReadOptions


def table(rows=400):
    random = np.random.default_rng(0)
    kind = random.choice(["yes", "no"], rows)
    return pd.DataFrame(
        {
            "trip": [f"t-{row:05d}" for row in random.permutation(rows)],
            "n": np.arange(rows),
            "userId": random.permutation(10 * rows)[:rows],
            "amount": random.normal(size=rows),
            "cents": random.permutation(10 * rows)[:rows],
            "city": random.choice(["Oslo", 'a "b",\nc'], rows),
            "stars": random.integers(1, 6, rows),
            "kind": kind,
            "is_yes": (kind == "yes").astype(int),
        }
    )


def save(frame, path):
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(frame.to_csv(index=False, sep=";").encode("utf-16")))
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True, double_precision=15)
    elif path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=50)
    elif path.suffix == ".avro":
        kinds = {"O": "string", "i": "long", "f": "double"}
        fields = [{"name": name, "type": kinds[frame[name].dtype.kind]} for name in frame]
        schema, file = {"type": "record", "name": "row", "fields": fields}, io.BytesIO()
        fastavro.writer(file, schema, frame.to_dict("records"))
        path.write_bytes(file.getvalue())
    else:
        with ExamplesWriter(path, "tfrecord") as writer:
            writer.write(pa.RecordBatch.from_pandas(frame))
            writer.close()
    return path


def ignored(config):
    return [name for name, encoding in config.features.items() if encoding == "ignore"]


def init(data, label, folder, *flags):
    assert main(["init", str(data), f"--label={label}", "--dir", str(folder), *flags]) == 0
    return load_config(folder / "pipeline.yaml", needs_input=True)


@pytest.mark.parametrize("suffix", ["csv", "gz", "jsonl", "parquet", "avro", "tfrecord"])
def test_every_format_gives_a_config_that_passes_check(tmp_path, suffix):
    data = save(table(), tmp_path / f"Mes données.{suffix}")
    config = init(data, "kind", tmp_path / "job")
    assert (config.name, config.input.path) == ("Mes-donnees-kind", str(data))
    assert config.trees["task"] == "classification"
    assert set(ignored(config)) == {"trip", "n", "userId", "is_yes"}
    assert main(["check", str(tmp_path / "job" / "pipeline.yaml")]) == 0


@pytest.mark.parametrize("suffix", ["csv", "gz", "jsonl", "parquet", "tfrecord"])
@pytest.mark.parametrize("size", [3000, 3011, 3023])
def test_a_large_input_is_read_only_at_its_start(tmp_path, monkeypatch, suffix, size):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", size)
    sample = take_sample(save(table(), tmp_path / f"a.{suffix}"), ReadOptions())
    found = np.ravel(sample.rows.column("cents").to_pylist())
    assert not sample.is_whole
    assert 5 < len(found) < 200
    assert list(found) == list(table()["cents"][: len(found)])


def test_a_sample_names_the_real_file_and_does_not_settle_a_task(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 3000)
    data = save(table(), tmp_path / "a.gz")
    assert "task" not in init(data, "stars", tmp_path / "job").trees
    assert f"note: {data}: cells are separated by ';'" in capsys.readouterr().err
    (tmp_path / "b.csv").write_text("a,b\n1,2\n3\n" + "4,5\n" * 2000)
    assert main(["init", str(tmp_path / "b.csv"), "--label", "b", "--dir", str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith(f"fullcount: {tmp_path / 'b.csv'}, line 3: ")


def test_the_task_follows_the_label(tmp_path):
    data = save(table(), tmp_path / "a.csv")
    tasks = [
        init(data, name, tmp_path / name).trees["task"] for name in ("amount", "cents", "stars")
    ]
    assert tasks == ["regression", "regression", "classification"]


NAMES = st.sampled_from(["no", "null", "007", "a: b", "#x", "- y", " z ", "~", "<<"]) | st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1
)


@settings(max_examples=60)
@given(st.lists(NAMES, min_size=3, max_size=3, unique=True))
def test_any_column_name_survives_the_config(tmp_path_factory, names):
    folder, frame = tmp_path_factory.mktemp("names"), table(40)
    pq.write_table(pa.table([frame.kind, frame.trip, frame.amount], names), folder / "a.parquet")
    config = init(folder / "a.parquet", names[0], folder)
    assert (config.trees["label"], ignored(config)) == (names[0], [names[1]])


def test_input_flags_go_into_the_config(tmp_path):
    table()[["kind", "amount"]].to_csv(tmp_path / "a", sep="\t", header=False, index=False)
    flags = ["--columns", "no,1", "--delimiter", "tab", "--types", "1=float", "--no-header"]
    expected = ReadOptions(delimiter="\t", columns=["no", "1"], types={"1": "float"}, header=False)
    assert init(tmp_path / "a", "no", tmp_path, *flags).input.options == expected


def test_a_config_inside_the_data_folder_is_not_read_as_data(tmp_path, capsys):
    save(table(), tmp_path / "a.csv")
    assert init(tmp_path, "kind", tmp_path).input.path == str(tmp_path / "*.csv")
    (tmp_path / "pipeline.yaml").unlink()
    (tmp_path / "a.csv").rename(tmp_path / "a")
    assert main(["init", str(tmp_path), "--label", "kind", "--dir", str(tmp_path)]) == 2
    assert "outside the data" in capsys.readouterr().err


def test_an_existing_config_is_kept_unless_forced(tmp_path, capsys):
    data = save(table(), tmp_path / "a.csv")
    (tmp_path / "pipeline.yaml").write_text("mine")
    assert main(["init", str(data), "--label", "kind", "--dir", str(tmp_path)]) == 2
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "pipeline.yaml").read_text() == "mine"
    assert init(data, "kind", tmp_path, "--force").trees["label"] == "kind"


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("KIND", "Did you mean 'kind'?"),
        ("trip", "more than 1,000 distinct values"),
        ("same", "nothing to learn"),
        ("none", "missing in every row"),
        ("lists", "several values a row"),
    ],
)
def test_a_label_that_cannot_be_learned_is_explained(tmp_path, capsys, label, message):
    frame = table(1200).assign(same=1, none=np.nan, lists=[[1, 2]] * 1200)
    data = save(frame, tmp_path / "a.parquet")
    assert main(["init", str(data), "--label", label, "--dir", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "pipeline.yaml").exists()


def test_durations_and_lists_with_gaps_are_kept(tmp_path):
    waits = pd.to_timedelta([row % 7 for row in range(90)], "h")
    pairs = [[None, 1.0], None, None] * 30
    pd.DataFrame({"wait": waits, "pair": pairs, "y": [0, 1] * 45}).to_parquet(tmp_path / "a")
    assert main(["init", str(tmp_path / "a"), "--label", "y", "--dir", str(tmp_path / "p")]) == 0
    features = load_config(tmp_path / "p" / "pipeline.yaml").features
    assert features == {"wait": "number", "pair": "number"}


def test_each_column_gets_a_line_and_a_time_splits_the_rows(tmp_path, capsys):
    rows = range(600)
    frame = pd.DataFrame(
        {
            "at": pd.date_range("2024-01-01", periods=600, freq="7h").astype(str),
            "note": [f"parcel {row} left at door {row % 7}" for row in rows],
            "shop": [f"s{row % 299}" for row in rows],
            "kind": ["a", "b", "c"] * 200,
            "tags": [["x", "y"][: row % 3] for row in rows],
            "y": [row % 5 == 0 for row in rows],
        }
    )
    frame.to_parquet(tmp_path / "a.parquet")
    config = init(tmp_path / "a.parquet", "y", tmp_path / "p")
    assert config.features == {
        "at": "auto",
        "note": "auto",
        "shop": "auto",
        "kind": "auto",
        "tags": "auto",
    }
    assert "split_by_time: 'at', since" in capsys.readouterr().out
    path = tmp_path / "p" / "pipeline.yaml"
    assert main(["run", str(path)]) == 0
    assert capsys.readouterr().out.count("split by at") == 1


@pytest.mark.parametrize("separator", ["::", "   "])
def test_a_separator_of_several_characters_is_named(tmp_path, capsys, separator):
    rows = [("one", "b", "c"), *((f"{n:3}", "2", "3") for n in range(50))]
    (data := tmp_path / "t.txt").write_text("".join(separator.join(r) + "\n" for r in rows))
    main(["stats", str(data)])
    assert f"{separator!r} is no delimiter" in capsys.readouterr().err
