import threading
from pathlib import Path

import pytest

from fullcount import InputError, LedgerError, Parallelism
from fullcount.data.manifest import read_manifest, write_manifest
from fullcount.engine import (
    Ledger,
    Needs,
    OutputFile,
    Receipt,
    Unit,
    map_in_order,
    reconcile,
    run_units,
    runner,
)
from fullcount.storage.files import atomic_path, written_so_far

UNITS = [Unit(f"u{n}", f"file{n % 2}.csv", size=n + 1, rows=10) for n in range(6)]


def receipts():
    return [Receipt(unit.key, 10, 7, {"malformed": 3}) for unit in UNITS]


@pytest.mark.parametrize(
    "beam_args", [[], pytest.param(["--runner=DirectRunner"], marks=pytest.mark.tfx)]
)
def test_threads_run_at_once_and_receipts_keep_unit_order(tmp_path, never_inline, beam_args):
    together = threading.Barrier(3, timeout=60)

    def work(unit):
        together.wait()
        return Receipt(unit.key, value=threading.get_ident())

    results = run_units(work, UNITS, Parallelism(3, beam_args=beam_args), tmp_path, label="test")
    assert [receipt.unit for receipt in results] == [unit.key for unit in UNITS]
    assert len({receipt.value for receipt in results}) == 3


def test_the_budget_limits_how_many_units_run_at_once(tmp_path, never_inline):
    def work(unit):
        return Receipt(unit.key, value=threading.get_ident())

    tight = Parallelism(4, memory="1GB")
    results = run_units(work, UNITS, tight, tmp_path, label="test", needs=Needs(10**9))
    assert len({receipt.value for receipt in results}) == 1


def test_fewer_units_of_wide_rows_fit_the_budget(tmp_path, never_inline, monkeypatch):
    def work(unit):
        return Receipt(unit.key, value=runner._current.idle_cores.total)

    def cores(rows):
        units = [Unit(str(number), "a.csv", 2**25, rows) for number in range(8)]
        parallelism = Parallelism(8, "1GB", "threads")
        return run_units(work, units, parallelism, tmp_path, label="test")[0].value

    monkeypatch.setattr(runner.machine, "resident_memory", lambda enough: 200 * 10**6)
    assert (cores(2**17), cores(2**12)) == (4, 2)


def test_one_unit_borrows_the_idle_cores(tmp_path):
    together = threading.Barrier(2, timeout=60)

    def square(number):
        if number < 2:
            together.wait()
        return number**2

    def work(unit):
        return Receipt(unit.key, value=list(map_in_order(square, range(20))))

    (receipt,) = run_units(work, UNITS[:1], Parallelism(2), tmp_path, label="test")
    assert receipt.value == [number**2 for number in range(20)]


def test_files_that_borrowed_cores_write_are_the_units_own(tmp_path):
    together, paths = threading.Barrier(2, timeout=60), {tmp_path / "a", tmp_path / "b"}

    def write(path):
        together.wait()
        with atomic_path(path) as temporary:
            temporary.touch()

    def work(unit):
        list(map_in_order(write, paths))
        return Receipt(unit.key, value=set(filter(Path.exists, written_so_far())))

    (receipt,) = run_units(work, UNITS[:1], Parallelism(2), tmp_path, label="test")
    assert receipt.value == paths


def test_the_ledger_counts_by_file_and_survives_storage(tmp_path):
    ledger = reconcile(UNITS, receipts())
    assert ledger.to_dict()["files"]["file1.csv"] == {
        "rows_in": 30,
        "rows_out": 21,
        "rows_dropped": {"malformed": 9},
    }
    write_manifest(tmp_path, ledger)
    assert read_manifest(tmp_path).ledger == ledger


@pytest.mark.parametrize(
    ("replacement", "fault"),
    [
        ([], "is missing"),
        ([Receipt("u3", 10, 10)] * 2, "was repeated"),
        ([Receipt("u3", 9, 9)], "read 9 rows where 10"),
        ([Receipt("u3", 10, 9)], "accounts for 9 kept"),
        ([Receipt("u3", 10, 10, outputs=[OutputFile("x", 9, 1, "")])], "but wrote 9"),
    ],
)
def test_a_unit_that_does_not_balance_is_named(replacement, fault):
    tampered = receipts()
    tampered[3:4] = replacement
    with pytest.raises(LedgerError, match=f"file1.csv: work unit u3 .*{fault}"):
        reconcile(UNITS, tampered)


def test_a_manifest_from_a_later_release_is_refused(tmp_path):
    write_manifest(tmp_path, Ledger())
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text().replace('"version": ', '"version": 9'))
    with pytest.raises(InputError, match="Upgrade"):
        read_manifest(tmp_path)


@pytest.mark.tfx
def test_other_runners_get_an_element_for_each_unit(tmp_path):
    # It ships with Beam, and would never return from a job whose tasks wait for a queue.
    args = ["--runner=BundleBasedDirectRunner", "--fullcount_local_below=0"]
    other = Parallelism(beam_args=args)
    results = run_units(lambda unit: Receipt(unit.key), UNITS, other, tmp_path, label="test")
    assert not other.is_local
    assert [receipt.unit for receipt in results] == [unit.key for unit in UNITS]
