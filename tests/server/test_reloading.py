"""A server's model changes under it, and it is stopped."""

import json
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fullcount import Predictor
from tests.deploy.support import is_listening, wait_for
from tests.evaluation.support import outcome, shoppers
from tests.features.support import run
from tests.server.support import serving

ROW = {"town": "Riga", "price": 30.5, "visits": 2, "seen": "2024-03-01 10:00:00", "w": 1}


def train(folder, name, trees, **sections):
    summary = run(folder, shoppers(600), f"--run-id={name}", trainer={"trees": trees}, **sections)
    return Predictor(summary["model"])([ROW])


def version(server):
    return server("/predict", {"rows": [ROW]})[1]["model_version"]


def test_a_new_version_takes_over_and_a_damaged_one_is_ignored(tmp_path, capfd):
    pushing, to = {"push": {"to": "serving"}}, tmp_path / "serving"
    expected, stopped = {"1": train(tmp_path, "a", 1, **pushing)}, threading.Event()

    def ask():
        replies = []
        while not stopped.wait(0.005):
            replies.append(server("/predict", {"rows": [ROW]}))
        return replies

    with serving(to, tmp_path / "log") as server, ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(ask) for _ in range(3)]
        try:
            expected["2"] = train(tmp_path, "b", 4, **pushing)
            wait_for(lambda: version(server) == "2", 30)
            shutil.copytree(to / "1", to / ".copy")
            (to / ".copy/model.json").write_text("{}")
            (to / ".copy").rename(to / "3")
            wait_for(lambda: "Version 3 is ignored" in server.log.read_text(), 30)
            assert (
                version(server) == "2" and server.metrics()["fullcount_damaged_models_total",] == 1
            )
            with serving(to, tmp_path / "other") as other:
                assert version(other) == "2"
            assert outcome(capfd, "promote", tmp_path / "t.yaml", "--run=a")[0] == 0
            expected["4"] = expected["1"]
            wait_for(lambda: version(server) == "4", 30)
            shutil.rmtree(to)
            wait_for(lambda: server.log.read_text().count("is ignored") > 1, 30)
            assert server("/predict", {"rows": [ROW | {"town": "Oslo"}]})[0] == 200
        finally:
            stopped.set()
        replies = [reply for future in asking for reply in future.result()]
    assert {status for status, _ in replies} == {200}
    assert {reply["model_version"] for _, reply in replies} == expected.keys()
    assert all(reply["predictions"] == expected[reply["model_version"]] for _, reply in replies)


def test_a_config_that_pushes_nothing_is_followed_by_its_runs(tmp_path, capfd):
    train(tmp_path, "a", 1)
    with serving(tmp_path / "t.yaml", tmp_path / "log") as server:
        assert version(server) == "a"
        expected = train(tmp_path, "b", 3)
        wait_for(lambda: version(server) == "b", 30)
        assert server("/predict", {"rows": [ROW]})[1]["predictions"] == expected
        outcome(capfd, "promote", tmp_path / "t.yaml", "--run=a")
        wait_for(lambda: version(server) == "a", 30)


@pytest.mark.tfx
def test_a_model_with_a_module_file_is_served_with_the_tfx_extra(tmp_path):
    (tmp_path / "m.py").write_text(
        "def preprocessing_fn(x): return {n: x[n] for n in ('visits', 'y')}"
    )
    sections = {"features": None, "transform": {"module_file": "m.py", "statistics": False}}
    expected = train(tmp_path, "a", 2, push={"to": "serving"}, **sections)
    assert "needs fullcount's `tfx` extra" in (tmp_path / "serving/1/requirements.txt").read_text()
    with serving(tmp_path / "t.yaml", tmp_path / "log") as server:
        assert server("/predict", {"rows": [{"visits": "2"}]})[1]["predictions"] == expected
        assert server("/predict", {"rows": [{"visits": "two"}]})[0] == 400
        assert server("/predict", {"rows": [{"visits": None}]})[0] in (200, 400)


def test_sigterm_finishes_the_request_in_flight(tmp_path):
    expected, body = train(tmp_path, "a", 1), json.dumps({"rows": [ROW]}).encode()
    with serving(tmp_path / "t.yaml", tmp_path / "log") as server, server.connect() as connection:
        connection.request("POST", "/predict", body[:9], {"Content-Length": len(body)})
        version(server)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not is_listening(int(server.address.split(":")[1])), 30)
        connection.send(body[9:])
        assert json.load(connection.getresponse())["predictions"] == expected
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("fault", ["holds no tree model", "holds no runs", "Cannot listen"])
def test_a_server_that_cannot_start_says_why(tmp_path, fault):
    from tests.deploy.support import fullcount

    train(tmp_path, "a", 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        target = [tmp_path] if "tree" in fault else [tmp_path / "t.yaml"]
        target += ["--output", tmp_path / "other"] * ("runs" in fault)
        target += ["--workers=2"] * ("tree" in fault)
        port = taken.getsockname()[1] * ("listen" in fault)
        done = fullcount("serve", *target, "--port", port, status=2)
    assert done.stderr.count(fault) == 1
