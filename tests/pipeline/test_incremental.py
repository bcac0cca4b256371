"""A run that reuses earlier runs' work units, against a run from nothing on the same files."""

import json
import pickle
import shutil
import uuid
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fullcount.data.readers import dataset
from fullcount.engine import Unit, unit_cache
from fullcount.pipeline import execute
from fullcount.pipeline.cache import Cache
from fullcount.storage import client, locations, objects
from tests.compatibility.surface import printed
from tests.evaluation.support import shoppers
from tests.pipeline.test_stores import made, run

BY_TIME = {"examples": {"split_by_time": "seen"}, "splits": {"train": "rest", "eval": "36h"}}
SETTINGS = {
    "by hash": {"validation": {"per": "file"}},
    "by key": {"examples": {"split_by": "price"}, "input": {"derive": {"x": "price / visits"}}},
    "by time": BY_TIME,
    "a window": BY_TIME | {"splits": {"train": "2d", "eval": "1d"}, "input": {"where": "w > 0"}},
}


def day(number, rows=120):
    start = pd.Timestamp("2024-03-01") + pd.Timedelta(days=number)
    return shoppers(rows, number).assign(seen=pd.date_range(start, periods=rows, freq="12min"))


class Project:
    """`computed` counts the units that the last run did not find in the cache, by job."""

    def __init__(self, folder, monkeypatch, output="out", **sections):
        self.folder, self.data, self.computed = folder, folder / "data", Counter()
        self.data.mkdir()
        self._config = {"name": "t", "trainer": {"label": "y", "trees": 3}, **sections}
        self._config["input"] = {"path": "data", **sections.get("input", {})}
        self.config = self._write("t.yaml", output)
        run_units = unit_cache.run_units

        def counting(function, units, **options):
            self.computed[options["label"]] += len(units) * bool(
                unit_cache.cache_for(options["work_dir"])
            )
            return run_units(function, units, **options)

        monkeypatch.setattr(unit_cache, "run_units", counting)

    def _write(self, name, output):
        (self.folder / name).write_text(json.dumps(self._config | {"output": output}))
        return self.folder / name

    def add(self, number, rows=None):
        (day(number) if rows is None else rows).to_csv(self.data / f"{number:02}.csv", index=False)

    def run(self, *flags):
        """Checks everything that the run made against a run from nothing."""
        shutil.rmtree(self.folder / "fresh", ignore_errors=True)
        expected = run(self._write("fresh.yaml", "fresh"))
        self.computed.clear()
        summary = run(self.config, *flags)
        assert made(summary) == made(expected)
        for name, step in summary["components"].items():
            for key in "rows_in", "rows_out", "rows_dropped", "odd_cells":
                assert step.get(key) == expected["components"][name].get(key), (name, key)
        return summary


@pytest.fixture
def project(tmp_path, monkeypatch):
    def make(days=4, **sections):
        made = Project(tmp_path, monkeypatch, **sections)
        for number in range(days):
            made.add(number)
        if days:
            run(made.config)
        return made

    return make


def files_of(summary):
    folder = Path(summary["components"]["ExampleGen"]["artifacts"]["examples"])
    return {path.stat().st_ino for path in folder.glob("Split-*/*")}


@pytest.mark.parametrize("case", SETTINGS)
def test_a_new_day_is_the_only_one_read(project, case):
    daily = project(**SETTINGS[case])
    before = files_of(run(daily.config))
    daily.add(4)
    after = files_of(daily.run())
    # The day that the boundary crosses is written again, and so is the one that it has left.
    assert daily.computed["Scanning"] == daily.computed["Typing text"] == 1
    by_time = case in ("by time", "a window")
    assert daily.computed["Splitting"] in ((2, 3) if by_time else (1,))
    assert daily.computed["Statistics"] <= len(after - before) <= (4 if by_time else 2)


@pytest.mark.parametrize("case", ["by hash", "by time"])
def test_every_change_of_the_files_gives_the_result_from_nothing(project, case):
    daily, rows = project(**SETTINGS[case]), day(4)
    changes = [
        lambda: daily.add(4, rows.assign(visits=rows.visits + 0.5)),  # Whole numbers no more.
        lambda: daily.add(5, day(5).assign(visits="many", extra=1)),
        lambda: (daily.data / "05.csv").unlink(),
        lambda: daily.add(1, day(1).assign(price=day(1).price.astype(object).replace(30, "?!"))),
        lambda: (daily.data / "00.csv").unlink(),
    ]
    for change in changes if case == "by hash" else changes[3:]:
        change()
        daily.run()
    (daily.data / "02.csv").rename(daily.data / "02-again.csv")
    daily.run()
    assert not +daily.computed


def test_a_stray_early_time_in_every_file_has_none_read_again(project):
    daily = project(days=0, **BY_TIME | {"splits": {"train": "rest", "eval": "4d"}})
    for number in range(7):
        rows = day(number)
        rows.loc[5, "seen"] = pd.Timestamp("1970-01-01")
        daily.add(number, rows)
        if number >= 5:
            daily.run()
    assert daily.computed["Splitting"] <= 3


@pytest.mark.parametrize("seed", range(3))
def test_late_rows_gaps_and_a_window_give_the_result_from_nothing(project, seed):
    random = np.random.default_rng(seed)
    splits = {"train": "3d", "eval": "1d", "test": "12h"}
    daily = project(days=0, examples={"split_by_time": "seen", "gap": "6h"}, splits=splits)
    for number in range(8):
        rows = day(number)
        rows.loc[:2, "seen"] -= pd.to_timedelta(random.integers(100, size=3), "h")
        daily.add(number, rows)
        if number >= 4:
            daily.run()


def test_a_partition_may_have_a_time_that_python_cannot_hold(project):
    daily = project(days=0)
    for number, value in enumerate(["0000-01-01T00:00:00Z", "9999-12-31T23:59:59-05:00"]):
        (folder := daily.data / f"until={value}").mkdir()
        day(number).to_csv(folder / "rows.csv", index=False)
        daily.run()
    assert daily.computed["Splitting"] == 1


def test_copies_of_earlier_rows_are_moved_once(project):
    daily = project(days=2)
    for number in 2, 3:
        daily.add(number, pd.concat([day(0)[:60], day(number), day(1)[:60], day(0)[:30]]))
        daily.run()
        assert daily.computed["Splitting copies"] == 1
    daily.add(0, day(9))
    daily.run()
    (daily.data / "03.csv").rename(daily.data / "04.csv")
    daily.run()
    assert not daily.computed["Splitting"]


def test_a_file_with_a_row_of_totals_is_read_once(project):
    daily = project(days=1)
    rows = day(1)[["town", "visits", "w", "y"]]
    (daily.data / "00.csv").write_text(
        rows.to_csv(index=False) + f"Total,{rows.visits.sum()},{rows.w.sum()},{rows.y.sum()}\n"
    )
    assert daily.run()["components"]["ExampleGen"]["rows_out"] == len(rows)
    daily.add(1, day(2)[rows.columns])
    daily.run()
    assert daily.computed["Splitting"] == 1


def test_each_file_keeps_its_own_bad_rows(project):
    daily = project(days=1, input={"on_bad_row": "quarantine"})
    for name in "a.csv", "b.csv":
        (daily.data / name).write_text(day(1)[:15].to_csv(index=False) + "too,short\n")
        examples = daily.run()["components"]["ExampleGen"]["artifacts"]["examples"]
    lines = Path(examples, "_quarantine.jsonl").read_text().splitlines()
    assert [Path(json.loads(line)["file"]).name for line in lines] == ["a.csv", "b.csv"]


def test_damaged_entries_another_version_and_no_cache_mean_reading_again(project, monkeypatch):
    daily = project()
    entries = daily.folder / "out" / ".cache" / ".units"
    part, *_ = entries.glob("ExampleGen/*/*.parquet")
    part.write_bytes(part.read_bytes()[:-9] + b"altered!!")
    for receipt in entries.glob("StatisticsGen/*/receipt"):
        receipt.write_bytes(receipt.read_bytes()[:50])
    daily.add(4)
    daily.run()
    assert (daily.computed["Splitting"], daily.computed["Statistics"]) == (2, 10)
    daily.run("--no-cache")
    assert daily.computed["Splitting"] == 5
    monkeypatch.setattr(execute, "library_versions", lambda: {"fullcount": "next"})
    daily.run()
    assert daily.computed["Scanning"] == daily.computed["Splitting"] == 5


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_file_that_changes_while_it_is_read_leaves_no_entry(
    project, monkeypatch, capfd, is_removed
):
    daily, store = project(days=1), unit_cache.UnitCache.store
    daily.add(1)
    change = (daily.data / "01.csv").unlink if is_removed else lambda: daily.add(1, day(7))
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(unit_cache.UnitCache, "store", lambda *a: change() or store(*a))
        run(daily.config)
    assert "changed while it was read" in capfd.readouterr().err
    daily.add(1)
    daily.run()
    assert daily.computed["Scanning"] == 1


def test_a_file_that_arrives_after_the_cache_key_was_taken_waits_for_the_next_run(
    project, monkeypatch
):
    daily, look_up = project(days=1), Cache.look_up
    daily.add(1)
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "look_up", lambda *a: daily.add(2) or look_up(*a))
        assert run(daily.config)["components"]["ExampleGen"]["rows_in"] == 240
    assert daily.run()["components"]["ExampleGen"]["rows_in"] == 360
    (daily.data / "02.csv").unlink()
    assert daily.run()["components"]["ExampleGen"]["rows_in"] == 240


def test_a_refit_learns_from_the_files_that_its_run_began_with(project, monkeypatch, capfd):
    trainer = {"label": "y", "trees": 3, "refit": True}
    daily, look_up = project(days=1, trainer=trainer), Cache.look_up

    def run_with(change):
        def changing(cache, key, *rest):
            if "schema" in key.artifacts:
                change()
            return look_up(cache, key, *rest)

        monkeypatch.setattr(Cache, "look_up", changing)
        return run(daily.config)

    daily.add(1)
    assert run_with(lambda: daily.add(2))["components"]["RefitExampleGen"]["rows_in"] == 240
    with pytest.raises(AssertionError):
        run_with(lambda: (daily.data / "00.csv").unlink(missing_ok=True))
    assert "00.csv was removed during the run. Run again." in capfd.readouterr().err


def test_clean_removes_only_the_units_of_no_kept_run(project):
    daily = project()
    (daily.data / "00.csv").unlink()
    kept = files_of(daily.run())
    printed("clean", daily.config, "--keep", 1)
    assert {
        path.stat().st_ino
        for path in daily.folder.glob("out/**/*.parquet")
        if "Trainer" not in path.parts
    } == kept
    daily.add(4)
    daily.run()
    assert daily.computed["Splitting"] == 1


def test_clean_removes_units_after_a_run_of_some_components(project):
    daily = project()
    before = {*daily.folder.glob("out/**/*.parquet")}
    daily.add(9)
    run(daily.config, "--until=StatisticsGen")
    (daily.data / "09.csv").unlink()
    run(daily.config, "--until=StatisticsGen")
    printed("clean", daily.config, "--keep", 1)
    assert {*daily.folder.glob("out/**/*.parquet")} == before


@pytest.mark.parametrize("on_a_cluster", [False, True])
@pytest.mark.slow
def test_units_are_shared_in_a_store(project, far_workers, on_a_cluster):
    root = f"memory://bucket/{uuid.uuid4().hex}"
    daily = project(days=2, output=root, validation={"per": "file"})
    flags = [f"--beam-arg={arg}" for arg in far_workers if on_a_cluster]
    for number in 2, 3:
        daily.add(number, pd.concat([day(number), day(0)[:50]]))
        daily.run(*flags)
        assert daily.computed["Splitting"] == daily.computed["Splitting copies"] == 1
        assert daily.computed["Statistics"] == 2
    before = objects.find(units := locations.Url(f"{root}/.cache/.units"))
    (daily.data / "00.csv").unlink()
    daily.run(*flags)
    printed("clean", daily.config, "--keep", 0)
    assert before.keys() - objects.find(units).keys() and before.keys() & objects.find(units).keys()


def test_a_store_holds_each_part_once_and_an_altered_part_is_read_again(project):
    root = locations.Url(f"memory://bucket/{uuid.uuid4().hex}")
    daily = project(days=2, output=root)

    def parts(folder):
        return [file for file in objects.find(root / folder).values() if ".parquet" in file]

    assert len(parts("ExampleGen")) == 4 and not parts(".cache")
    daily.add(2)
    daily.run()
    printed("clean", daily.config, "--keep", 1)
    daily.add(3)
    daily.run()
    assert daily.computed["Splitting"] == 1 and not parts(".cache")
    for part in parts("ExampleGen"):
        if part.endswith("Split-train/part-00000.parquet"):
            objects.write(part, b"altered")
    daily.add(4)
    daily.run()
    assert daily.computed["Splitting"] == 2


def test_an_altered_copy_in_an_entry_is_not_trusted_after_its_unit_ran_again(project):
    root = locations.Url(f"memory://bucket/{uuid.uuid4().hex}")
    daily = project(days=1, output=root)
    for hashes in objects.find(root / ".cache" / ".units" / "ExampleGen").values():
        if hashes.endswith(".hashes"):
            objects.write(hashes.replace("0.hashes", "1.parquet"), b"altered")
    daily.run("--no-cache")
    daily.add(1)
    daily.run()
    assert daily.computed["Splitting"] == 1


def test_one_object_has_the_receipts_and_clean_prunes_it(project):
    root = locations.Url(f"memory://bucket/{uuid.uuid4().hex}")
    daily, receipts = project(days=3, output=root), root / ".cache/.units/ExampleGen/.receipts"
    (daily.data / "00.csv").unlink()
    daily.run()
    before = len(pickle.loads(objects.read(receipts)))
    printed("clean", daily.config, "--keep", 1)
    assert len(pickle.loads(objects.read(receipts))) == before * 2 // 3
    daily.add(3)
    daily.run()
    assert daily.computed["Scanning"] == daily.computed["Splitting"] == 1
    objects.write(receipts, objects.read(receipts)[:50])
    daily.add(4)
    daily.run()
    assert daily.computed["Scanning"] == daily.computed["Splitting"] == 4


def test_a_run_succeeds_and_says_so_if_the_store_refuses_the_units(project, monkeypatch, capfd):
    write = objects.write

    def refusing(url, content):
        if url.endswith("/.receipts"):
            raise client.AccessDenied("Check the credentials.")
        write(url, content)

    with monkeypatch.context() as patch:
        patch.setattr(objects, "write", refusing)
        daily = project(days=1, output=f"memory://bucket/{uuid.uuid4().hex}")
    assert "is incomplete, so the next run may take longer" in capfd.readouterr().err
    daily.add(1)
    daily.run()
    assert daily.computed["Splitting"] == 2


def test_most_groups_of_small_files_outlast_a_change_at_either_end():
    sizes = np.random.default_rng(0).integers(2**19, 2**21, 400).tolist()
    units = [Unit(str(number), "file", size, size // 100) for number, size in enumerate(sizes)]
    before, after = (
        {tuple(unit.key for unit in group.units) for group in dataset.group_units(window)}
        for window in (units[:-7], units[7:])
    )
    assert len(before) > 20 and len(after - before) <= 5
