"""Every command with its output in a store, against the same with a local folder."""

import io
import json
import threading
import uuid
from collections import defaultdict
from pathlib import Path

import fsspec
import pandas as pd
import pytest

from fullcount import Predictor
from fullcount.data.ingest import hash_split
from fullcount.data.readers import downloads
from fullcount.engine import runner, stored_job
from fullcount.errors import LockLost
from fullcount.features import token_counts, vocabulary
from fullcount.model import versions
from fullcount.pipeline.cache import Cache
from fullcount.pipeline.config_file import load_config
from fullcount.pipeline.history import History
from fullcount.server.reloading import Follower, InConfig, TableSources
from fullcount.statistics import compute
from fullcount.storage import locations, mirror, objects
from fullcount.storage.paths import Url
from tests.compatibility.surface import printed
from tests.evaluation.support import shoppers
from tests.features.support import configure, refusal

COMPARED = (
    "Split-",
    "plan/",
    "model.json",
    "evaluation.json",
    "_latest.bits",
    "assets/",
    "_counts",
)
MODULE = """
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    code = tft.compute_and_apply_vocabulary(inputs["note"])
    median = tft.quantiles(inputs["visits"], 2, 0.01)[0, 0]
    rank = tft.scale_to_z_score(tf.cast(code, tf.float32))
    return {"rank": rank + median, "visits": inputs["visits"], "y": inputs["y"]}
"""
CASES = {
    "copies": {
        "examples": {"num_files": 5},
        "evaluation": {"slices": ["town", ["visits", "town"]]},
    },
    "by time": {
        "examples": {"split_by_time": "seen"},
        "splits": {"train": 4, "eval": 1, "test": 1},
        "features": {"note": "text", "visits": "category", "town": ["category", "label_mean"]},
        "validation": {"per": "file"},
        "trainer": {"trees": None},
        "evaluation": {},
    },
    "streamed records": {
        "examples": {"format": "tfrecord", "shuffle": False, "num_files": 2},
        "input": {"on_bad_row": "quarantine"},
        "trainer": {"method": "streaming"},
    },
    "module": {"features": None, "transform": {"module_file": "module.py"}, "evaluation": {}},
}


@pytest.fixture
def root():
    return Url(f"memory://bucket/{uuid.uuid4().hex} é/out")


def job(folder, root, rows=None, **sections):
    rows = shoppers(600) if rows is None else rows
    sections = {"output": str(root), "push": {"to": f"{root}-pushed"}, **sections}
    config = configure(folder, rows, **sections)
    given = json.loads(config.read_text())
    given["trainer"] = {key: value for key, value in given["trainer"].items() if value}
    config.write_text(
        json.dumps({k: v for k, v in given.items() if v is not None}, ensure_ascii=False)
    )
    return config


def run(config, *flags):
    """As on a machine that has never seen this output."""
    mirror.forget(mirror.own_mirror().root)
    return json.loads(printed("run", config, "--json", *flags))


def made(summary):
    found = {}
    for component in summary["components"].values():
        for key, uri in component["artifacts"].items():
            files = locations.contents(uri).items()
            found[key] = {
                name: any(p in name for p in COMPARED) and digest for name, digest in files
            }
    return found


def cached(summary):
    return {name for name, step in summary["components"].items() if step["cached"]}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.tfx] * (case == "module")) for case in CASES]
)
@pytest.mark.parametrize("local_below", ["0", "12kB", "1GB"])
@pytest.mark.services
def test_workers_that_share_only_the_store_give_the_local_result(
    tmp_path, root, far_workers, monkeypatch, small_units, case, local_below
):
    for module, name, value in [
        (hash_split, "SEGMENT_ROWS", 100),
        (hash_split, "RANGE_HASHES", 300),
        (vocabulary, "PARTITION_BYTES", 9000),
        (token_counts, "_UNIT_BYTES", 9000),
        (stored_job, "_FEW_REQUESTS", -(10**9)),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr("fullcount.data.readers.dataset._GROUP_BYTES", 9000)
    rows = shoppers(500).assign(note=[f"word{n % 170} and word{n % 7}" for n in range(500)])
    text = pd.concat([rows, rows[:200]]).to_csv(index=False) + "a,bad,row\n" * ("records" in case)
    (tmp_path / "module.py").write_text(MODULE)
    local = run(job(tmp_path, tmp_path / "out", text, **CASES[case]))
    flags = [
        f"--beam-arg={arg}" for arg in (*far_workers, f"--fullcount_local_below={local_below}")
    ]
    stored = run(config := job(tmp_path, root, text, **CASES[case]), *flags)
    assert made(stored) == made(local)
    assert [stored.get(key) for key in ("metrics", "findings", "evaluation")] == [
        local.get(key) for key in ("metrics", "findings", "evaluation")
    ]
    assert not objects.find(root / ".work") and "store" not in local
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "module.py").write_text(MODULE)
    moved = json.loads(config.read_text())
    moved["input"]["path"] = str(tmp_path / "data")
    (config := elsewhere / "t.yaml").write_text(json.dumps(moved))
    assert cached(run(config, *flags)) >= {"ExampleGen", "Transform", "Trainer", "Pusher"}


@pytest.mark.services
@pytest.mark.parametrize("case", ["copies", "by time", "streamed records", "tables"])
def test_a_unit_that_runs_twice_writes_the_same_bytes(
    tmp_path, root, far_workers, monkeypatch, case
):
    """A runner may let both finish, and leave the files of one with the receipt of the other."""
    uploads, upload, run_once = defaultdict(list), objects.upload, runner.run_on_cluster

    def noting(file, url):
        uploads[url].append(file.read_bytes())
        upload(file, url)

    def run_twice(job, parallelism):
        run_once(job, parallelism)
        objects.remove([job.url / f"{index}.receipt" for index in job.finished()])
        stored_job._load.cache_clear()
        run_once(job, parallelism)

    monkeypatch.setattr(objects, "upload", noting)
    monkeypatch.setattr(runner, "run_on_cluster", run_twice)
    rows = shoppers(500).assign(note=[f"word{n % 170} and word{n % 7}" for n in range(500)])
    text = pd.concat([rows, rows[:200]]).to_csv(index=False) + "a,bad,row\n" * ("records" in case)
    (tmp_path / "events.csv").write_text(rows[["town", "seen", "visits"]].to_csv(index=False))
    events = {"path": "events.csv", "by": "town", "time": "seen"}
    sections = CASES.get(case) or {"input": {"time": "seen"}, "tables": {"events": events}}
    run(job(tmp_path, root, text, **sections), *(f"--beam-arg={arg}" for arg in far_workers))
    repeated = {url: contents for url, contents in uploads.items() if len(contents) > 1}
    assert len(repeated) > 5
    assert not [url for url, contents in repeated.items() if len(set(contents)) > 1]


@pytest.mark.slow
def test_every_command_works_from_the_config_alone(tmp_path, s3):
    root, rows = Url(f"s3://data/{uuid.uuid4().hex}"), shoppers(600)
    gate = {"gate": {"logloss": {"max_increase": 5}}}
    config = job(tmp_path, root, rows, evaluation=gate, validation={"per": "file"})
    assert "No problems" in printed("check", config) and not objects.find(root)
    s3.requests.clear()
    first = run(config)
    assert 0 <= len(s3.requests) - first["store"]["requests"] < 25
    examples = first["components"]["ExampleGen"]["artifacts"]["examples"].removeprefix("s3:/")
    puts = [path for method, path, _ in s3.requests if method == "PUT" and f"{examples}/" in path]
    assert puts[-1].endswith("_fullcount.json") and len(puts) > 2
    second = run(job(tmp_path, root, rows[:400].assign(visits=9), evaluation=gate))
    assert second["evaluation"]["baseline"]["run_id"] == first["run_id"]
    assert ("drift", "visits") in {(f["kind"], f["feature"]) for f in second["findings"]}
    assert (first["pushed"], second["pushed"]) == (f"{root}-pushed/1", f"{root}-pushed/2")
    assert first["run_id"] in printed("compare", config, first["run_id"], second["run_id"])
    assert f"model: {root}/Trainer/model/" in printed("lineage", config)
    assert b'"importances"' in objects.read(second["report"])

    follower = Follower(InConfig(load_config(config)), "t", TableSources())
    assert f"as {root}-pushed/3" in printed("promote", config, "--run", first["run_id"])
    follower.refresh()
    assert follower.served.version == "3"
    rows.to_csv(tmp_path / "new.csv", index=False)
    printed("predict", config, tmp_path / "new.csv", "--to", root / "scored.csv")
    scored = pd.read_csv(io.BytesIO(objects.read(root / "scored.csv")))
    for model in f"{root}-pushed", first["components"]["Trainer"]["artifacts"]["model"]:
        assert list(scored.probability_1) == pytest.approx(
            list(Predictor(model)(rows).probability_1)
        )

    third = run(config, "--no-cache", "--until=ExampleGen")
    assert "Removed the artifacts of 2 runs" in printed("clean", config, "--keep=0")
    left = [
        objects.find(Url(s["components"]["ExampleGen"]["artifacts"]["examples"]))
        for s in (first, second, third)
    ]
    assert list(map(bool, left)) == [True, False, False]


@pytest.mark.parametrize("harm", ["altered", "removed", "added"])
def test_a_damaged_object_is_not_reused(tmp_path, root, harm):
    first = run(config := job(tmp_path, root))
    file = Url(first["components"]["ExampleGen"]["artifacts"]["examples"]) / "Split-eval"
    file /= "part-00009.parquet" if harm == "added" else "part-00000.parquet"
    if harm == "removed":
        objects.remove([file])
    else:
        objects.write(file, (objects.read(file) or b"extra")[::-1])
    second = run(config)
    assert file in second["components"]["ExampleGen"]["reason"] and made(second) != made(first)
    assert "ExampleGen" not in cached(second) and "Trainer" in cached(second)


@pytest.mark.parametrize("suffix", [".csv", ""])
@pytest.mark.parametrize("flags", [[], ["--no-cache"]])
def test_each_step_downloads_its_text_once_whatever_its_name(
    tmp_path, root, monkeypatch, suffix, flags
):
    rows, download, downloaded = shoppers(600), objects.download, []
    towns = rows.groupby("town", as_index=False)["price"].mean()
    for name, table in {"rows": rows, "towns": towns}.items():
        objects.write(root.parent / f"{name}{suffix}", table.to_csv(index=False).encode())
    monkeypatch.setattr(downloads, "_SMALLEST_BYTES", 0)
    monkeypatch.setattr(objects, "download", lambda *a: downloaded.append(a[0]) or download(*a))

    def config(folder, output):
        tables = {"towns": {"path": f"{folder}/towns{suffix}", "by": "town"}}
        return job(tmp_path, output, input={"path": f"{folder}/rows{suffix}"}, tables=tables)

    summary = run(config(root.parent, tmp_path / "out"), *flags)
    assert [Url(file).name for file in downloaded] == [f"rows{suffix}", f"towns{suffix}"]
    for name, table in {"rows": rows, "towns": towns}.items():
        table.to_csv(tmp_path / f"{name}{suffix}", index=False)
    assert summary["metrics"] == run(config(tmp_path, tmp_path / "local"))["metrics"]


def test_an_input_that_is_replaced_after_its_cache_key_was_taken_is_not_read(
    tmp_path, root, monkeypatch, capfd
):
    file, look_up = root.parent / "in" / "rows.csv", Cache.look_up
    rows, other_rows = (shoppers(count).to_csv(index=False).encode() for count in (600, 500))
    objects.write(file, rows)
    config = job(tmp_path, root, input={"path": str(file.parent)})
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Cache, "look_up", lambda *a: objects.write(file, other_rows) or look_up(*a))
        run(config)
    assert "rows.csv changed while it was read" in capfd.readouterr().err
    assert run(config)["components"]["ExampleGen"]["rows_in"] == 500


@pytest.mark.parametrize("is_far", [False, True])
def test_an_interrupted_step_continues(tmp_path, root, far_workers, monkeypatch, capfd, is_far):
    def interrupt(*_):
        raise KeyboardInterrupt

    config = job(tmp_path, root, examples={"shuffle": True})  # Other units would be in the cache.
    flags = [f"--beam-arg={arg}" for arg in far_workers if is_far]
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(compute, "_assemble", interrupt)
        run(config, *flags)
    assert bool(objects.find(root / ".work")) == is_far
    summary = run(config, *flags)
    assert "Statistics: continuing with 2 of 2" in capfd.readouterr().err
    assert made(summary) == made(run(job(tmp_path, tmp_path / "out", examples={"shuffle": True})))


def test_a_local_output_copied_into_a_store_keeps_its_runs_and_cache(tmp_path, s3):
    root = Url(f"s3://data/{uuid.uuid4().hex}")
    first = run(job(tmp_path, tmp_path / "out", push=None))
    fsspec.filesystem("s3").put(f"{tmp_path / 'out'}/", f"{root}/", recursive=True)
    second = run(config := job(tmp_path, root, push=None))
    assert cached(second) == set(first["components"]) and made(second) == made(first)
    for summary in json.loads(printed("runs", config, "--json")):
        assert summary["components"]["Trainer"]["artifacts"]["model"].startswith(root)


def test_a_record_that_another_run_has_replaced_is_not_overwritten(tmp_path, root):
    run(config := job(tmp_path, root), "--until=ExampleGen")
    stale, other = History(load_config(config)), History(load_config(config))
    other.runs[0].error = "first"
    other.save(other.runs[0])
    stale.runs[0].error = "late"
    with pytest.raises(LockLost):
        stale.save(stale.runs[0])
    assert History(load_config(config)).runs[0].error == "first"


def test_a_push_that_was_cut_off_is_no_version_and_two_at_once_get_two(tmp_path, root, monkeypatch):
    def model(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.json").write_text(name)
        return tmp_path / name

    def interrupt():
        raise KeyboardInterrupt

    assert (
        versions.push(model("a"), root, "t")
        == versions.push(tmp_path / "a", root, "t")
        == root / "1"
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(versions, "confirm_leases", interrupt)
        versions.push(model("b"), root, "t")
    assert objects.find(root / "2") and list(versions.versions(root)) == [root / "1"]
    pushers = [threading.Thread(target=versions.push, args=(model(n), root, "t")) for n in "cd"]
    for step in "start", "join":
        for pusher in pushers:
            getattr(pusher, step)()
    assert {objects.read(root / n / "model.json") for n in "34"} == {b"c", b"d"}
    versions.remove_abandoned(root)
    assert objects.find(root / "2")
    monkeypatch.setattr(versions, "ABANDONED_SECONDS", -1)
    versions.remove_abandoned(root)
    assert [name for name in "1234" if objects.find(root / name)] == ["1", "3", "4"]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"input": {"path": "s3://b/in"}, "output": "s3://b/in/out"},
            "output is inside input.path",
        ),
        (
            {"input": {"path": "s3://b/in"}, "push": {"to": "s3://b/in/m"}},
            "push.to is inside input",
        ),
        ({"output": "s3://id:hunter2@b/out"}, "output cannot be used: the URL holds a password"),
        ({"output": "memory://b/nothing"}, "memory://b/nothing holds no runs"),
    ],
)
def test_a_bad_place_is_named(tmp_path, capfd, sections, message):
    found = refusal(capfd, "runs", configure(tmp_path, shoppers(9), **sections))
    assert message in found and "hunter2" not in found and not list(Path(tmp_path).glob("s3:*"))
