import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount import InputError, LedgerError, Parallelism
from fullcount.data.examples import open_examples
from fullcount.data.ingest import run, shuffle, splitting
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.manifest import read_manifest
from fullcount.engine.kernels.hashing import hash_cells, hash_rows
from fullcount.read_options import ReadOptions
from fullcount.statistics.compute import compute_statistics

SHARES = {"train": 2, "eval": 1}
TABLE = pd.DataFrame(
    {"id": range(3000), "user": [f"ü{i % 50}" for i in range(3000)], "x": np.arange(3000) / 8}
)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    TABLE[:2000].to_csv(tmp_path / "data" / "a.csv", index=False)
    TABLE[2000:].to_csv(tmp_path / "data" / "b.csv", index=False)
    return tmp_path / "data"


@pytest.fixture
def examples(tmp_path, small_units):
    numbers = itertools.count()

    def examples(inputs, options=None, parallelism=None, **settings):
        uri = tmp_path / f"examples-{next(numbers)}"
        if not isinstance(inputs, dict):
            inputs, settings = {"all": inputs}, {"shares": SHARES, **settings}
        options, parallelism = options or ReadOptions(), parallelism or Parallelism()
        ingest(
            inputs, options, IngestSettings(**settings), uri, parallelism, tmp_path / f".{uri.name}"
        )
        return uri

    return examples


def split(uri, name="train"):
    return pd.concat(map(pd.read_parquet, sorted(uri.glob(f"Split-{name}/*"))), ignore_index=True)


def test_every_row_lands_in_one_split_and_the_ledger_says_so(examples, data):
    uri = examples(data, num_files=3)
    train, both = split(uri), pd.concat([split(uri), split(uri, "eval")])
    pd.testing.assert_frame_equal(both.sort_values("id", ignore_index=True), TABLE)
    assert 1900 < len(train) < 2100
    assert len(list(uri.glob("Split-*/*"))) == 6
    files = read_manifest(uri).ledger.files
    assert {Path(name).name: counts.rows_out for name, counts in files.items()} == {
        "a.csv": 2000,
        "b.csv": 1000,
    }


@pytest.mark.parametrize(
    "beam_args", [[], pytest.param(["--runner=DirectRunner"], marks=pytest.mark.tfx)]
)
def test_workers_and_mode_change_no_byte(examples, data, never_inline, beam_args):
    settings = [
        Parallelism(1),
        Parallelism(2),
        Parallelism(8, beam_args=beam_args),
        Parallelism(2, mode="processes"),
    ]
    uris = [examples(data, parallelism=parallelism, num_files=2) for parallelism in settings[:3]]
    stored = [[path.read_bytes() for path in sorted(uri.glob("Split-*/*"))] for uri in uris]
    assert stored[0] == stored[1] == stored[2]
    dataset = open_examples(uris[0]).dataset("train")
    protos = {
        compute_statistics(dataset, p, data.parent / "w").proto.SerializeToString()
        for p in settings
    }
    assert len(protos) == 1


@pytest.mark.parametrize("heap_bytes", [2**20, 4000])
def test_the_shuffle_is_seeded_and_thorough(examples, data, monkeypatch, heap_bytes):
    monkeypatch.setattr(shuffle, "SHUFFLE_BYTES", heap_bytes)
    first, again, other = (split(examples(data, seed=seed))["id"] for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()
    assert sorted(first) == sorted(other)
    assert abs(np.corrcoef(first, range(len(first)))[0, 1]) < 0.08
    assert 0.45 < (np.diff(first) > 0).mean() < 0.55


def test_unshuffled_output_keeps_input_order_in_equal_files(examples, data):
    uri = examples(data, shuffle=False, num_files=7)
    assert split(uri)["id"].is_monotonic_increasing
    assert np.ptp([pq.read_metadata(path).num_rows for path in uri.glob("Split-train/*")]) <= 1


def test_a_rows_split_depends_on_its_values_alone(examples, data, tmp_path):
    expected = set(split(examples(data))["id"])
    other = TABLE[["x", "user", "id"]].assign(empty=None).sample(frac=1, random_state=0)
    other.to_csv(tmp_path / "german.csv", sep=";", decimal=",", encoding="utf-16", index=False)
    other.astype({"id": "float32"}).to_parquet(tmp_path / "floats.parquet", index=False)
    other.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    widened = pd.concat([other, pd.DataFrame({"id": [-1], "x": ["unknown"]})])
    widened.to_csv(tmp_path / "widened.csv", index=False)
    records = examples({"all": data}, format="tfrecord")
    for path in ["german.csv", "floats.parquet", "rows.jsonl", "widened.csv", records]:
        assert set(split(examples(tmp_path / path))["id"]) - {-1} == expected, path


def test_the_split_hash_is_pinned():
    """Worked out from the formula in docs/formats.md. Changing it would move users' rows."""

    def mix(value):
        value = (value + 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    def text(word):
        state = 0xCBF29CE484222325
        for byte in word.encode():
            state = (state ^ byte) * 0x100000001B3 % 2**64
        return mix(state)

    number = mix(int(np.float64(7).view(np.uint64)))
    expected = (mix(number ^ text("n")) + mix(text("é") ^ text("s"))) % 2**64
    assert hash_rows(pa.record_batch([[7], ["é"], [None]], ["n", "s", "gap"])).tolist() == [
        expected
    ]


@given(st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False))
def test_a_number_hashes_alike_as_text_and_in_a_list(number):
    hashes = {hash_cells(pa.array([form]))[0] for form in (number, str(number), [number])}
    assert len(hashes) == 1


@pytest.mark.parametrize("rows", [0, 1, 500, 30_000])
def test_a_rows_hash_is_the_sum_of_its_columns_hashes(rows):
    random = np.random.default_rng(rows)
    kinds = [pa.int64(), pa.string(), pa.float64(), pa.int32()] * 3
    numbers = random.integers(-50, 50, (len(kinds), rows + 3))
    columns = [pa.array(n, mask=n < -40).cast(k) for n, k in zip(numbers, kinds, strict=True)]
    batch = pa.record_batch(columns, list("abcdefghijkl")).slice(3)
    alone = [hash_rows(pa.record_batch([batch[name]], [name])) for name in "abcdeghijkl"]
    assert hash_rows(batch, besides=["f"]).tolist() == np.sum(alone, axis=0).tolist()


def test_a_key_column_keeps_its_rows_together(examples, data):
    uri = examples(data, split_by="user")
    train, held_out = set(split(uri)["user"]), set(split(uri, "eval")["user"])
    assert held_out
    assert not train & held_out
    with pytest.raises(InputError, match="Did you mean 'user'"):
        examples(data, split_by="usr")


def test_file_splits_splits_share_their_types(examples, tmp_path):
    (tmp_path / "train.csv").write_text("v,k\n1,a\n")
    (tmp_path / "eval.csv").write_text("v,k\n0.5,b\n")
    uri = examples({name: tmp_path / f"{name}.csv" for name in SHARES})
    assert [split(uri, name)["v"].dtype for name in SHARES] == [np.float64] * 2
    with pytest.raises(InputError, match="in both split"):
        examples(dict.fromkeys(SHARES, tmp_path / "train.csv"))


def test_records_become_scalars_or_lists_and_copy_unchanged(examples, read, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1, "l": [1, 2]}\n{"l": []}\n')
    records = examples({"all": tmp_path / "a.jsonl"}, format="tfrecord", shuffle=False)
    table = read(examples({"all": records}, shuffle=False))
    assert table.to_pydict() == {"l": [[1, 2], []], "n": [1, None]}
    copy = examples({"all": records}, format="tfrecord", shuffle=False)
    assert read_manifest(copy).files == read_manifest(records).files


def test_quarantined_rows_are_published_beside_the_splits(examples, data):
    with (data / "b.csv").open("a") as file:
        file.write("1,2\n")
    uri = examples(data, ReadOptions(on_bad_row="quarantine", expected_rows=3001))
    total = read_manifest(uri).ledger.total
    assert (total.rows_in, total.rows_out, total.rows_dropped) == (3001, 3000, {"malformed": 1})
    assert json.loads((uri / "_quarantine.jsonl").read_text())["line"] == 1002


def test_an_expected_row_count_catches_a_missing_file(examples, data, tmp_path):
    (data / "b.csv").unlink()
    with pytest.raises(InputError, match="holds 2,000 rows but `expected_rows` is 3,000"):
        examples(data, ReadOptions(expected_rows=3000))
    assert not list(tmp_path.glob("examples-*"))


def lose_block(receipts):
    receipts[-1].value.segments[0].batches[0].pop()


def repeat_block(receipts):
    blocks = receipts[-1].value.segments[0].batches[0]
    blocks.append(blocks[0])


def cut_spill(receipts):
    path = Path(receipts[-1].value.segments[0].blocks[0].path)
    path.write_bytes(path.read_bytes()[:-200])


def shorten_file(receipts):
    path = receipts[0].outputs[0].path
    pq.write_table(pq.read_table(path).slice(1), path)


def copy_file(receipts):
    path = receipts[0].outputs[0].path
    shutil.copy(path, path.replace("part-00000", "part-00009"))


def short_receipt(receipts):
    last = receipts[-1]
    receipts[-1] = replace(last, rows_in=last.rows_in - 1, rows_out=last.rows_out - 1)


@pytest.mark.parametrize(
    ("job", "sabotage", "named"),
    [
        ("Splitting", lambda receipts: receipts.pop(), r"b\.csv.*missing"),
        ("Splitting", lambda receipts: receipts.append(receipts[0]), r"a\.csv.*repeated"),
        ("Splitting", short_receipt, r"b\.csv.*counted before"),
        ("Splitting", lose_block, r"b\.csv"),
        ("Splitting", repeat_block, r"b\.csv"),
        ("Splitting", cut_spill, r"b\.csv.*lost"),
        ("Writing", lambda receipts: receipts.pop(), "Split-eval.*missing"),
        (
            "Writing",
            lambda receipts: Path(receipts[0].outputs[0].path).unlink(),
            "Split-train.*missing",
        ),
        ("Writing", copy_file, "part-00009"),
        ("Writing", shorten_file, "Split-train.*were written"),
    ],
)
def test_a_dropped_repeated_or_short_unit_is_caught_and_nothing_is_published(
    examples, data, tmp_path, monkeypatch, job, sabotage, named
):
    module, name = (splitting, "run_cached") if job == "Splitting" else (run, "run_units")
    run_units = getattr(module, name)

    def sabotaged(*args, label, **kwargs):
        receipts = run_units(*args, label=label, **kwargs)
        if label == job:
            sabotage(receipts)
        return receipts

    monkeypatch.setattr(module, name, sabotaged)
    with pytest.raises(LedgerError, match=named):
        examples(data)
    assert not list(tmp_path.glob("examples-*"))


def test_an_extra_file_splits_split_may_be_empty_but_not_absent(examples, tmp_path):
    paths = {name: tmp_path / f"{name}.jsonl" for name in ("train", "eval", "test")}
    for name, path in paths.items():
        path.write_text("" if name == "test" else '{"n": 1}\n')
    assert read_manifest(examples(paths)).details["split_rows"] == {
        "train": 1,
        "eval": 1,
        "test": 0,
    }
    with pytest.raises(InputError, match=r"'test\.jsonl' is empty"):
        examples(paths["test"])
    paths["test"].unlink()
    with pytest.raises(InputError, match=r"test\.jsonl: no data files"):
        examples(paths)
