"""Units that read parts of each other's files, where workers share only a store."""

import uuid
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from fullcount import InputError, LedgerError, Parallelism
from fullcount.engine import Receipt, Unit, always, run_units, stored_job
from fullcount.storage import mirror, objects
from fullcount.storage.byte_ranges import ByteRange, local_range, read_array
from fullcount.storage.client import TRAFFIC
from fullcount.storage.files import atomic_path
from fullcount.storage.paths import Url

FILE_BYTES = 2**21


@dataclass(frozen=True)
class Reader(Unit):
    spans: tuple = ()

    def reads(self):
        return self.spans


def content_of(key):
    return np.random.default_rng(int(key)).bytes(FILE_BYTES)


def write(unit, folder):
    with atomic_path(folder / unit.key) as path:
        path.write_bytes(content_of(unit.key))
    return Receipt(unit.key, value=folder / unit.key)


def read(unit):
    local = [(span, *local_range(*span)) for span in unit.spans if span.size]
    assert all(offset % 64 == span.offset % 64 for span, _, offset in local)
    parts = [read_array(span.path, span.offset, np.uint8, span.size) for span, _, _ in local]
    return Receipt(unit.key, value=b"".join(parts))


@pytest.fixture
def run(far_workers):
    folder = mirror.mirrored(Url(f"memory://{uuid.uuid4().hex}/work"))
    options = {
        "parallelism": Parallelism(beam_args=far_workers),
        "work_dir": folder,
        "label": "Test",
    }
    return folder, partial(run_units, **options)


@pytest.mark.parametrize(
    ("seed", "files", "readers"), [(0, 1, 1), (1, 3, 4), (2, 30, 40), (3, 9, 60)]
)
def test_every_unit_gets_its_bytes_in_requests_that_follow_the_bytes(
    run, monkeypatch, seed, files, readers
):
    monkeypatch.setattr(stored_job, "_MOST_BYTES", 2**22)
    (folder, run), random = run, np.random.default_rng(seed)
    writers = [Unit(str(n), "rows", 1) for n in range(files)]
    paths = [receipt.value for receipt in run(partial(write, folder=folder), writers, stays=always)]
    assert paths == [folder / writer.key for writer in writers] and not any(
        p.exists() for p in paths
    )

    def spans():
        starts, sizes = random.integers(0, [[FILE_BYTES - 999], [999]], (2, 4 * files)).tolist()
        return tuple(map(ByteRange, map(str, paths * 4), starts, sizes))

    units = [Reader(str(n), "rows", 1, spans=spans()) for n in range(readers)]
    TRAFFIC.take()
    receipts, contents = run(read, units), {str(path): content_of(path.name) for path in paths}
    for unit, receipt in zip(units, receipts, strict=True):
        assert receipt.value == b"".join(contents[s.path][s.offset : s.end] for s in unit.spans)
    assert TRAFFIC.take()["requests"] < 64 + 10 * (files + readers)


def test_files_named_by_a_path_travel_along_and_a_workers_own_come_back(run):
    def join(unit, inputs, folder):
        with atomic_path(folder / "joined") as path:
            path.write_bytes(b"".join(file.read_bytes() for file in sorted(inputs.rglob("*.txt"))))
        return Receipt(unit.key, value=folder)

    folder, run = run
    (folder / "inputs" / "below").mkdir(parents=True)
    for name in "a.txt", "below/b.txt", "below/empty.txt":
        (folder / "inputs" / name).write_text(name * ("empty" not in name))
    (receipt,) = run(partial(join, inputs=folder / "inputs", folder=folder), [Unit("0", "a", 1)])
    assert (receipt.value / "joined").read_text() == "a.txtbelow/b.txt"


def test_a_failure_names_the_object_and_leaves_nothing_of_its_unit(run):
    def fail(unit, folder):
        write(unit, folder)
        raise InputError(f"{folder / 'rows'}, line 7: too many cells.")

    folder, run = run
    url = mirror.url_of(folder)
    with pytest.raises(InputError, match=f"^{url}/rows, line 7: too many cells.$"):
        run(partial(fail, folder=folder), [Unit(str(n), "a", 1) for n in range(3)])
    assert [name.rpartition(".")[2] for name in objects.find(url)].count("failure") == 1
    assert objects.look_up(url / "0") is None


def test_an_array_beyond_the_end_of_its_file_is_an_error(tmp_path):
    np.arange(4, dtype=np.uint16).tofile(tmp_path / "spill")
    assert read_array(tmp_path / "spill", 2, np.uint16, 3).tolist() == [1, 2, 3]
    with pytest.raises(LedgerError, match="shorter than it was written"):
        read_array(tmp_path / "spill", 4, np.uint16, 3)
