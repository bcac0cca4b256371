"""Continuing a job from its receipts."""

import errno

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount.engine import Parallelism, Receipt, Unit, run_units
from fullcount.engine.job import kept_work_area
from fullcount.storage.files import atomic_path

UNITS = [Unit(str(n), "file.csv", size=10 - n) for n in range(6)]


@given(failing=st.integers(0, 5), damaged=st.sets(st.integers(0, 5)), delete=st.booleans())
def test_only_unfinished_and_damaged_units_run_again(tmp_path_factory, failing, damaged, delete):
    parent, ran = tmp_path_factory.mktemp("areas"), []

    def attempt(full_at):
        def work(unit):
            ran.append(int(unit.key))
            with atomic_path(folder / unit.key) as path:
                path.write_text(unit.key)
                if unit.key == str(full_at):
                    raise OSError(errno.ENOSPC, "No space left on device")
            return Receipt(unit.key, value=folder / unit.key)

        with kept_work_area(parent, "key") as folder:
            receipts = run_units(work, UNITS, Parallelism(1), folder, label="test", resume="")
            return [receipt.value.read_text() for receipt in receipts]

    with pytest.raises(OSError, match="No space"):
        attempt(failing)
    for number in damaged:
        path = parent / "key" / str(number)
        path.unlink(missing_ok=True) if delete else path.write_text("altered")
    ran.clear()
    assert attempt(None) == [unit.key for unit in UNITS]
    assert ran == sorted(damaged | set(range(failing, 6)))
    assert list(parent.iterdir()) == []


def test_another_key_starts_afresh_and_frees_the_old_area(tmp_path):
    with pytest.raises(KeyboardInterrupt), kept_work_area(tmp_path, "old") as folder:
        (folder / "piece").touch()
        raise KeyboardInterrupt
    assert (folder / "piece").exists()
    with kept_work_area(tmp_path, "new") as folder:
        assert list(tmp_path.rglob("*")) == [folder]


def test_a_receipt_that_names_an_unknown_class_runs_its_unit_again(tmp_path):
    ran = []

    def work(unit):
        ran.append(unit.key)
        return Receipt(unit.key)

    with kept_work_area(tmp_path, "key") as folder:
        run_units(work, UNITS, Parallelism(1), folder, label="test", resume="")
        (receipt,) = folder.glob("job-*/2.receipt")
        receipt.write_bytes(receipt.read_bytes().replace(b"engine.ledger", b"engine.absent"))
        ran.clear()
        run_units(work, UNITS, Parallelism(1), folder, label="test", resume="")
    assert ran == ["2"]
