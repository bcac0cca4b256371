import gzip
import io
import itertools
import pickle
import re
from contextlib import nullcontext
from pathlib import Path

import fastavro
import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.wrappers import Response

from fullcount import InputError, Parallelism
from fullcount.data.examples import ExamplesWriter, open_dataset
from fullcount.data.ingest.run import ingest
from fullcount.data.ingest.settings import IngestSettings
from fullcount.data.readers import downloads
from fullcount.data.readers.streams import open_file
from fullcount.read_options import ReadOptions
from fullcount.storage import client, objects, remote
from fullcount.storage.digests import file_state
from fullcount.storage.listing import list_files

ROWS = 1000
TABLE = pa.table({"id": np.arange(ROWS), "city": [f"city {n % 37}" for n in range(ROWS)]})
CSV = TABLE.to_pandas().to_csv(index=False).encode()


@pytest.fixture
def store(s3, monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK_BYTES", 2048)
    yield s3
    remote._first_blocks.clear()


def encoded(format, folder):
    file = io.BytesIO()
    if format == "parquet":
        pq.write_table(TABLE, file, row_group_size=150)
    elif format == "avro":
        fields = [{"name": "id", "type": "long"}, {"name": "city", "type": "string"}]
        schema = {"type": "record", "name": "row", "fields": fields}
        fastavro.writer(file, schema, TABLE.to_pylist(), sync_interval=900)
    elif format == "jsonl":
        return TABLE.to_pandas().to_json(orient="records", lines=True).encode()
    elif format == "tfrecord":
        with ExamplesWriter(folder / "rows.gz", "tfrecord", TABLE.schema) as writer:
            writer.write(TABLE.to_batches()[0])
            writer.close()
        return gzip.decompress((folder / "rows.gz").read_bytes())
    elif format == "csv.zst":
        return pa.compress(CSV, "zstd", asbytes=True)
    else:
        return gzip.compress(CSV) if format == "csv.gz" else CSV
    return file.getvalue()


@pytest.mark.parametrize(
    "format", ["csv", "csv.gz", "csv.zst", "jsonl", "tfrecord", "parquet", "avro"]
)
def test_an_object_reads_like_the_same_file(store, read, small_units, tmp_path, format):
    content = encoded(format, tmp_path)
    (tmp_path / "rows").write_bytes(content)
    table = read(store.put(f"formats/rows.{format}", content))
    assert table.num_rows == ROWS
    assert table.equals(read(tmp_path / "rows"))
    assert all(span for method, path, span in store.requests if method == "GET" and "rows" in path)


NAMES = [
    *("2024/01/a.csv", "2024/01/_SUCCESS", "2024/01-b.csv", "2024/_tmp/c.csv", "2024/empty.csv"),
    *("2025/d [1].csv", "2025/é+%20#.csv", "2025/.hidden.csv", "2025/_part.csv", "20250.csv"),
]


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "2024", "2024/", "2025", "202*", "*/*.csv", "**/a.csv", "2024/**", "2025/_p*"),
        *("2025/d [1].csv", "2025/_part.csv", "2024/_tmp", "202[45]/d*"),
    ],
)
def test_a_prefix_or_glob_names_what_it_would_on_a_disk(store, tmp_path, pattern):
    for name in NAMES:
        content = b"" if "empty" in name else b"a\n1\n"
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        store.put(f"tree/{name}", content)
    store.put("tree/2024/", b"")
    urls = list_files(f"s3://data/tree/{pattern}")
    local = list_files(f"{tmp_path}/{pattern}")
    assert urls == [path.replace(str(tmp_path), "s3://data/tree") for path in local]
    assert open_file(urls[-1]).read() == b"a\n1\n"


def test_the_version_comes_with_the_listing_and_follows_the_content(store):
    store.put("versions/a.csv", b"a\n1\n")
    (first,) = pickle.loads(pickle.dumps(list_files("s3://data/versions")))
    store.requests.clear()
    before = file_state(first)
    assert not store.requests
    assert file_state("s3://data/versions/a.csv") == before
    store.put("versions/a.csv", b"a\n2\n")
    assert file_state(*list_files("s3://data/versions")) != before


@pytest.mark.parametrize("format", ["csv", "parquet", "avro"])
def test_an_object_replaced_after_planning_is_an_error(store, tmp_path, format):
    content = encoded(format, tmp_path)
    url = store.put(f"replaced/rows.{format}", content)
    dataset = open_dataset(url, ReadOptions(), Parallelism(), tmp_path)
    store.put(f"replaced/rows.{format}", content.replace(b"city 1", b"town 1"))
    with pytest.raises(InputError, match=f"{url} changed while it was read"):
        list(dataset.read(dataset.units[0]))


def answering(store, response, times):
    """Gives `response` to the first few requests for bytes."""
    left = [response] * times
    store.intercept = lambda environ: left.pop() if left and "HTTP_RANGE" in environ else None


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response(CSV[:100], 206), r"got 100 of [\d,]+ bytes at byte 0"),
        (Response("<Error><Code>Unlucky</Code></Error>", 409), "cannot be read"),
    ],
)
def test_a_failed_or_short_read_is_retried_and_then_an_error(store, read, response, message):
    url = store.put("flaky/rows.csv", CSV)
    answering(store, response, times=3)
    with pytest.raises(InputError, match=message):
        read(url)
    answering(store, response, times=2)
    assert read(url).equals(TABLE)


def test_refusals_say_what_to_do(store, read):
    url = store.put("refused/rows.csv", CSV)
    answering(store, Response("<Error><Code>AccessDenied</Code></Error>", 403), times=1)
    with pytest.raises(InputError, match="Check the credentials"):
        read(url)
    for absent in ("s3://data/absent", "s3://absent/rows*", "s3://absent"):
        with pytest.raises(InputError, match="no data files found"):
            read(absent)
    with pytest.raises(InputError, match="scheme that fsspec knows"):
        read("nosuch://data/rows.csv")
    with pytest.raises(InputError, match="holds a password") as caught:
        read(f"http://me:hunter2@127.0.0.1:{store.server.port}/rows.csv")
    assert "hunter2" not in str(caught.value)


def test_http_is_read_by_ranges(store, read):
    store.client.put_object(Bucket="data", Key="public.csv", Body=CSV, ACL="public-read")
    url = f"http://127.0.0.1:{store.server.port}/data/public.csv"
    answering(store, Response(CSV), times=1)
    with pytest.raises(InputError, match="does not send byte ranges"):
        read(url)
    assert read(url).equals(TABLE)


def test_any_sequence_of_reads_gives_the_objects_bytes(store):
    content = np.random.default_rng(0).bytes(300_000)
    fsspec.filesystem("memory").pipe("/reads/object", content)
    (url,) = list_files("memory://reads")

    @given(st.lists(st.tuples(st.none() | st.integers(0, 310_000), st.integers(0, 90_000))))
    def check(steps):
        expected = io.BytesIO(content)
        with open_file(url) as file:
            for position, size in steps:
                if position is not None:
                    assert file.seek(position) == expected.seek(position)
                assert file.read(size) == expected.read(size)

    check()


def public(store, key, content, **settings):
    store.client.put_object(Bucket="data", Key=key, Body=content, ACL="public-read", **settings)
    return f"http://127.0.0.1:{store.server.port}/data/{key}"


@pytest.mark.parametrize("status", [429, 502, 503])
@pytest.mark.parametrize("after", [0, 1, 2, 5])
def test_a_busy_web_server_is_tried_again(store, read, status, after):
    url, count = public(store, "busy.csv", CSV), itertools.count()
    store.intercept = lambda _: Response("", status) if after <= next(count) < after + 2 else None
    assert read(url).equals(TABLE)
    store.intercept = lambda _: Response("", status)
    with pytest.raises(InputError, match=f"cannot be read: {status}"):
        read(url)


def test_an_object_with_a_content_encoding_is_read_as_it_is_stored(store, read):
    url = public(store, "encoded.csv", gzip.compress(CSV), ContentEncoding="gzip")
    assert read(url).equals(TABLE)
    assert read("s3://data/encoded.csv").equals(TABLE)


@pytest.mark.parametrize("below", ["", "/", "/*.csv", "/**", "/a.csv"])
def test_a_url_whose_names_are_listed_in_another_form(read, below):
    class Azure(MemoryFileSystem):
        protocol, store, pseudo_dirs = "abfss", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + re.sub(r"abfss://(\w+)@[^/]*", r"\1", path).strip("/")

    fsspec.register_implementation("abfss", Azure, clobber=True)
    url = "abfss://lake@account.example/rows"
    Azure().pipe(f"{url}/a.csv", CSV)
    assert list_files(url + below) == [f"{url}/a.csv"]
    assert read(url + below).equals(TABLE)


def test_lake_tables_in_a_store(store, read, tmp_path):
    write_deltalake(tmp_path, pl.DataFrame({"n": [1, 2], "k": ["a b", "c"]}), partition_by=["k"])
    DeltaTable(tmp_path).delete("n = 2")
    for file in (file for file in tmp_path.rglob("*") if file.is_file()):
        store.put(f"delta/{file.relative_to(tmp_path)}", file.read_bytes())
    assert read("s3://data/delta").to_pydict() == {"n": [1], "k": ["a b"]}
    for name in ("hive/k=1/a.csv", "hive/_temporary/k=1/a.csv", "ice/data/a.csv"):
        store.put(name, b"n\n5\n")
    assert read("s3://data/hive/**/*.csv").to_pydict() == {"n": [5], "k": [1]}
    store.put("ice/metadata/v1.metadata.json", b"{}")
    with pytest.raises(InputError, match="Iceberg tables are not supported"):
        read("s3://data/ice/data")


@pytest.mark.parametrize("marker", ["_delta_log", "metadata"])
def test_only_a_denial_means_that_a_folder_is_no_table(store, read, marker):
    def failing(code, status):
        answer = Response(f"<Error><Code>{code}</Code></Error>", status)
        store.intercept = lambda e: answer if marker in e["PATH_INFO"] + e["QUERY_STRING"] else None

    url = store.put("unsure/rows.csv", CSV)
    failing("AccessDenied", 403)
    assert read(url).equals(TABLE)
    failing("Unlucky", 409)  # Like a 503, but botocore does not spend seconds on retrying it.
    with pytest.raises(InputError, match=f"{marker} cannot be read"):
        read(url)


def test_example_gen_has_remote_text_sent_once(store, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_SMALLEST_BYTES", 0)
    url = store.put("once/rows.csv", content := CSV + CSV.partition(b"\n")[2] * 199)
    settings = IngestSettings(shares={"train": 1})
    client.TRAFFIC.take()
    ledger = ingest({"": url}, ReadOptions(), settings, tmp_path / "out", Parallelism(), tmp_path)
    assert ledger.files.keys() == {url} and ledger.total.rows_out == 200 * ROWS
    assert 1 <= client.TRAFFIC.take()["bytes_read"] / len(content) < 1.5


@pytest.mark.parametrize("replacement", [CSV.replace(b"city", b"town"), CSV[:100], None])
@pytest.mark.parametrize(("at_once", "reads"), [(1, 1), (2, -(-len(CSV) // 2048))])
def test_a_download_checks_the_version_once_and_keeps_nothing_of_another(
    store, tmp_path, monkeypatch, replacement, at_once, reads
):
    monkeypatch.setattr(objects, "RANGE_BYTES", 2048)
    file = remote.remote_file(url := store.put("download/rows.csv", CSV))
    store.requests.clear()
    objects.download(file, tmp_path / "first", at_once)
    assert (tmp_path / "first").read_bytes() == CSV
    assert len(store.requests) == reads + 1
    objects.write(url, replacement) if replacement else objects.remove([url])
    with pytest.raises(InputError, match="changed while it was read"):
        objects.download(file, tmp_path / "second", at_once)
    assert not (tmp_path / "second").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
def test_a_full_disk_is_not_blamed_on_the_store(store, monkeypatch):
    monkeypatch.setattr(objects, "RANGE_BYTES", 2048)
    monkeypatch.setattr(objects, "atomic_path", nullcontext)
    with pytest.raises(OSError, match="No space left"):
        objects.download(remote.remote_file(store.put("full/rows.csv", CSV)), Path("/dev/full"))
