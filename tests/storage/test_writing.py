"""Conditional writes, leases and uploads: against moto's S3, and a store that can only create."""

import contextvars
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from werkzeug.wrappers import Request, Response

from fullcount import InputError
from fullcount.errors import LockLost
from fullcount.storage import client, locations, locks, mirror, objects
from fullcount.storage.client import UPLOAD_SETTINGS, abort_uploads
from fullcount.storage.locks import is_locked, locked
from fullcount.storage.objects import VersionedObject, require_conditional_writes
from fullcount.storage.paths import Url, output_location


@pytest.fixture(params=["s3://data", "memory://data"])
def folder(request, s3):
    return Url(request.param) / uuid.uuid4().hex


@pytest.fixture
def bucket(s3):
    return Url("s3://data") / uuid.uuid4().hex


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.5)
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.02)


def refusal(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>No.</Message></Error>", status)


def test_a_versioned_object_is_replaced_only_by_whoever_saw_its_latest_content(folder):
    first, second = VersionedObject(folder / "slot"), VersionedObject(folder / "slot")
    assert first.read() is None and second.read() is None
    assert first.replace(b"a") and not second.replace(b"b")
    assert second.read() == b"a" and second.replace(b"b")
    assert second.replace(b"c") and second.replace(b"d") and not first.replace(b"e")
    assert first.read() == b"d" and len(objects.find(folder)) == 1


def test_no_increment_is_lost_among_writers_that_can_only_create():
    url = Url(f"memory://{uuid.uuid4().hex}/count")

    def increment(_):
        slot, token = VersionedObject(url), uuid.uuid4().hex.encode()
        while token not in (seen := slot.read() or b"") and not slot.replace(seen + token):
            pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(40)))
    assert len(VersionedObject(url).read()) == 40 * 32


@pytest.mark.parametrize("fault", ["ConditionalRequestConflict", "SlowDown", "lost answer"])
def test_a_conditional_write_outlasts_a_passing_fault(s3, bucket, fault):
    (slot := VersionedObject(bucket / "slot")).replace(b"a")

    def once(environ):
        s3.intercept = lambda environ: None
        if fault == "lost answer":
            list(s3._moto(environ, lambda *_: None))
        return refusal({"SlowDown": 503, "lost answer": 500}.get(fault, 409), fault)

    s3.intercept = once
    assert slot.replace(b"b") and slot.replace(b"c") and objects.read(bucket / "slot") == b"c"


@pytest.mark.parametrize("header", ["HTTP_IF_NONE_MATCH", "HTTP_IF_MATCH"])
@pytest.mark.parametrize("says_so", [False, True])
def test_a_store_without_a_conditional_write_is_refused(s3, bucket, header, says_so):
    s3.intercept = lambda env: env.pop(header, None) and says_so and refusal(501, "NotImplemented")
    with pytest.raises(InputError, match="has no conditional writes"), locked(bucket, ""):
        pytest.fail("It was locked.")
    assert not objects.find(bucket)


def test_a_file_system_that_looks_before_it_creates_is_refused():
    class Looking(MemoryFileSystem):
        pipe_file = fsspec.AbstractFileSystem.pipe_file

    fsspec.register_implementation("looking", Looking, clobber=True)
    with pytest.raises(InputError, match="has no conditional writes"):
        require_conditional_writes(Url("looking://data/out"))


def test_a_missing_bucket_and_refused_credentials_are_named(s3, bucket):
    with pytest.raises(InputError, match="no such bucket"):
        require_conditional_writes(Url("s3://absent/out"))
    s3.intercept = lambda environ: refusal(403, "AccessDenied")
    with pytest.raises(InputError, match=r"cannot be written: .* Check the credentials"):
        require_conditional_writes(bucket)


def test_a_lease_that_is_renewed_keeps_another_waiting(folder, short_leases, caplog):
    events = []

    def wait():
        with locked(folder, "Busy."):
            events.append("second")

    with locked(folder, "Busy."), locked(folder / "below", "Covered."):
        (other := threading.Thread(target=wait)).start()
        time.sleep(2.5)
        assert is_locked(folder)
        events.append("first")
    other.join()
    assert events == ["first", "second"] and not is_locked(folder)
    assert caplog.text.count("Busy.") == 1 and "Covered" not in caplog.text


def test_a_holder_that_fell_silent_is_replaced_and_can_neither_commit_nor_remove(
    folder, short_leases, monkeypatch
):
    monkeypatch.setattr(locks._Lease, "renewing", lambda lease: nullcontext())
    objects.write(folder / "kept" / "file", b"x")
    (copy := mirror.mirrored(folder / "artifact")).mkdir(parents=True)
    for name in "rows", "manifest":
        (copy / name).write_text(name)
    other, second = contextvars.Context(), locked(folder, "")

    def send_and_fall_silent(paths, send=mirror.send):
        send(paths)
        other.run(second.__enter__)

    with locked(folder, ""):
        monkeypatch.setattr(locations.mirror, "send", send_and_fall_silent)
        with pytest.raises(LockLost):
            locations.commit(copy, {"rows": "1", "manifest": "2"}, last="manifest")
        with pytest.raises(LockLost):
            locations.discard([folder / "kept"])
    other.run(locks.confirm_leases)  # The first one's release did not free it.
    other.run(second.__exit__, None, None, None)
    assert list(objects.find(folder / "artifact")) == ["rows"] and objects.find(folder / "kept")


@pytest.mark.parametrize("clock", [0, 1])
def test_a_lease_is_confirmed_by_a_write_only_once_either_clock_has_moved_on(
    folder, monkeypatch, clock
):
    now = [0.0, 0.0]
    monkeypatch.setattr(locks, "_clocks", lambda: tuple(now))
    monkeypatch.setattr(locks._Lease, "renewing", lambda lease: nullcontext())
    with locked(folder, ""):
        lock = objects.VersionedObject(folder / ".lock")
        first = lock.read()
        now[clock] = 1
        locks.confirm_leases()
        assert lock.read() == first
        assert lock.replace(b"another run's")
        now[clock] = 30
        for _ in range(2):
            with pytest.raises(LockLost):
                locks.confirm_leases()


def test_a_large_file_goes_in_parts_and_is_known_by_its_recorded_digest(s3, bucket):
    (copy := mirror.mirrored(bucket)).mkdir(parents=True)
    (copy / "large").write_bytes(content := os.urandom(2 * UPLOAD_SETTINGS["chunksize"] + 1))
    locations.commit(copy, digests := locations.folder_digests(copy), last="manifest")
    assert objects.look_up(bucket / "large").mark.endswith("-3")  # No MD5.
    mirror.forget(copy)
    client.TRAFFIC.take(), s3.requests.clear()
    assert locations.contents(bucket) == digests
    traffic = client.TRAFFIC.take()
    assert traffic["bytes_read"] < 1000 and traffic["requests"] == len(s3.requests)
    objects.write(bucket / "large", content)  # As a copy between buckets: another ETag.
    assert locations.contents(bucket) == digests
    objects.write(bucket / "large", content[::-1])
    assert locations.contents(bucket) != digests
    assert (mirror.fetched(bucket) / "large").read_bytes() == content[::-1]


def test_a_failed_upload_leaves_neither_an_object_nor_parts(s3, bucket, tmp_path):
    (tmp_path / "large").write_bytes(bytes(2 * UPLOAD_SETTINGS["chunksize"] + 1))

    def spoil_a_part(environ):
        if "partNumber=3" in environ["QUERY_STRING"]:
            return Request(environ).get_data() and refusal(400, "InvalidArgument")

    s3.intercept = spoil_a_part
    with pytest.raises(InputError, match="large cannot be written"):
        objects.upload(tmp_path / "large", bucket / "large")
    assert not objects.find(bucket) and abort_uploads(bucket, 0) == 0


def test_a_key_that_the_store_keeps_is_an_error(s3, bucket):
    kept = "<DeleteResult><Error><Key>k</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    objects.write(bucket / "k", b"x")
    s3.intercept = lambda environ: environ["REQUEST_METHOD"] == "POST" and Response(kept)
    with pytest.raises(InputError, match="cannot be removed: AccessDenied for k"):
        locations.discard([bucket])


def test_listings_and_removals_go_beyond_one_page(s3, bucket):
    from moto.s3.models import s3_backends

    backend = next(iter(s3_backends["123456789012"].values()))
    for name in [*(f"many/{n}" for n in range(1100)), "many-more/0"]:
        backend.put_object("data", f"{bucket.name}/{name}", b"x")
    assert len(objects.find(bucket / "many")) == len(objects.children(bucket / "many")) == 1100
    s3.requests.clear()
    locations.discard([bucket / "many"])
    assert len(s3.requests) == 4 and list(objects.find(bucket)) == ["many-more/0"]


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@b/out",
        "s3://b/out?token=hunter2",
        "s3://b/../c",
        "s3://b//c",
        "s3://",
        "https://b/c",
    ],
)
def test_a_url_that_cannot_be_an_output_is_refused_without_its_secret(url):
    with pytest.raises(InputError) as refused:
        output_location(url)
    assert "hunter2" not in str(refused.value)


def test_a_dead_processes_mirror_goes_and_a_live_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    live, dead = mirror.Mirror(), mirror.private_folder() / f"mirror-{'0' * 32}"
    dead.mkdir()
    (dead / ".lock").touch()
    root = mirror.Mirror().root
    assert live.root.exists() and not dead.exists() and not root.exists()
    mirror.private_folder().chmod(0o777)
    with pytest.raises(InputError, match="not this user's own"):
        mirror.Mirror()


def test_a_run_that_loses_the_race_for_a_lease_says_that_it_waits(
    folder, short_leases, monkeypatch
):
    notes, write = [], locks._Lease._write

    def after_a_whole_other_run(lease, **how):
        monkeypatch.setattr(locks._Lease, "_write", write)
        with locked(folder, "First."):
            pass
        return write(lease, **how)

    monkeypatch.setattr(locks._Lease, "_write", after_a_whole_other_run)
    monkeypatch.setattr(locks, "notify", notes.append)
    with locked(folder, "Second."):
        assert is_locked(folder) and [note.split()[0] for note in notes] == ["Second."]
