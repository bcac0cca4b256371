"""A file's digest is taken once: while it is written, or when it is first read."""

import collections
import os

import xxhash

from fullcount.cli import main
from fullcount.data.manifest import read_manifest
from fullcount.storage import digests
from tests.support import write_project


def test_a_run_reads_no_examples_file_for_a_digest_and_its_input_once(tmp_path, monkeypatch):
    opened = collections.Counter()

    def counting(path, *arguments, **keywords):
        opened[os.fspath(path)] += 1
        return open(path, *arguments, **keywords)

    monkeypatch.setattr(digests, "open", counting, raising=False)
    monkeypatch.setattr(digests, "_COARSEST_TICK_NS", 0)
    config = write_project(tmp_path, 500)
    for _ in range(2):
        assert main(["run", str(config)]) == 0
    assert opened[str(tmp_path / "data" / "shop.csv")] == 1
    assert [path for path in opened if path.endswith(".parquet") and "Trainer" not in path] == []
    folders = [*tmp_path.glob("out/*/*examples/*")]
    files = [(folder, file) for folder in folders for file in read_manifest(folder).files]
    assert len(files) == 2
    for folder, file in files:
        assert file.digest == xxhash.xxh3_128((folder / file.path).read_bytes()).hexdigest()


def test_an_edit_that_keeps_size_and_time_changes_the_digest(tmp_path):
    path = tmp_path / "a"
    path.write_text("one")
    before, first = path.stat(), digests.file_digest(str(path))
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.file_digest(str(path)) != first
