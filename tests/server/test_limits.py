"""What one client can cost the others, who may call, and several workers."""

import json
import os
import signal
from contextlib import ExitStack

import numpy as np
import pandas as pd
import psutil
import pytest

from fullcount import InputError, Predictor
from fullcount.server.access import Access
from tests.deploy.support import wait_for
from tests.features.support import run
from tests.server.support import serving

ROW, INFER = {"x": 0.5, "z": 0.25}, "/v2/models/t/infer"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Deep trees of noise, which are slow to explain."""
    rows = pd.DataFrame(np.random.default_rng(0).random((6000, 3)), columns=["x", "z", "y"])
    trainer = {"trees": 100, "params": {"max_depth": 12}}
    sections = {"trainer": trainer, "evaluation": {"gate": "none"}, "push": {"to": "serving"}}
    return run(tmp_path_factory.mktemp("noise"), rows, **sections)["pushed"]


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = "--max-seconds=600", "--max-reply-bytes=3000000"
    with serving(model, tmp_path_factory.mktemp("log") / "log", *flags) as running:
        yield running
        assert "failed" not in running.log.read_text()


def tensors(rows, *more):
    inputs = [
        {"name": n, "shape": [rows], "datatype": "FP64", "data": [ROW[n]] * rows} for n in ROW
    ]
    return {"inputs": [*inputs, *more]}


def test_the_stated_number_of_rows_is_the_limit_and_its_reply_fits(server, model):
    request = server("/openapi.json")[1]["paths"]["/predict"]["post"]["requestBody"]["content"]
    assert request["application/json"]["schema"]["properties"]["rows"]["maxItems"] == 50_000
    status, refusal = server("/predict", {"rows": [ROW] * 50_000, "explain": True})
    assert status == 413 and "Send at most" in refusal["error"]
    rows = [{"x": x, "z": 0.5} for x in np.linspace(0, 1, 30_000)]
    assert server("/predict", {"rows": rows})[1]["predictions"] == Predictor(model)(rows)
    (output,) = server(INFER, tensors(30_000))[1]["outputs"]
    assert output["data"] == [Predictor(model)([ROW])[0]["prediction"]] * 30_000


def test_small_requests_pass_large_ones_which_stop_when_their_clients_go(server):
    def left():
        return server.metrics().get(("fullcount_requests_total", "/predict", "499"), 0)

    with ExitStack() as stack:
        for _ in range(3):  # Each would take a minute.
            body = json.dumps({"rows": [ROW] * 15_000, "explain": True})
            stack.enter_context(server.connect()).request("POST", "/predict", body)
        assert server("/v2/health/live")[0] == 200
        assert server("/predict", {"rows": [ROW], "explain": True})[0] == 200
        assert server("/predict", {"rows": [ROW] * 3000})[0] == 200
        assert left() == 0
    wait_for(lambda: left() == 3, 20)
    assert server("/predict", {"rows": [ROW] * 50_000})[0] == 200


def test_tensors_that_the_model_does_not_read_are_not_decoded(server):
    empty = [{"name": f"n{i}", "shape": [50_000, 0], "datatype": "FP64"} for i in range(2000)]
    assert server(INFER, tensors(50_000, *empty))[0] == 200
    assert psutil.Process(server.process.pid).memory_info().rss < 10**9


def test_the_body_may_name_the_model_as_kserve_does(server):
    assert server(INFER, tensors(1) | {"model_name": "t", "model_version": "1"})[0] == 200
    assert server(INFER, tensors(1) | {"model_name": "other"})[0] == 404


def test_on_loopback_only_this_machine_may_be_named(server):
    for host in "localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:8080":
        assert server("/v2", None, {"Host": host, "Origin": f"http://{host}"})[0] == 200
    for host in "other.example", "localhost.other.example", "127.0.0.1.example", "a@localhost", "":
        assert server("/predict", {"rows": [ROW]}, {"Host": host})[0] == 403
        assert server("/v2/health/live", None, {"Origin": f"http://{host}"})[0] == 403
    assert server("/nowhere", None, {"Origin": "null"})[0] == 403


def test_any_other_address_needs_a_token_or_a_proxy(monkeypatch):
    monkeypatch.setenv("FULLCOUNT_TOKEN", " ")
    with pytest.raises(InputError, match="FULLCOUNT_TOKEN"):
        Access.of("0.0.0.0", "0.0.0.0", is_behind_proxy=False)
    assert Access.of("::", "::", is_behind_proxy=True) == Access(None, None)
    monkeypatch.setenv("FULLCOUNT_TOKEN", "secret")
    assert Access.of("0.0.0.0", "0.0.0.0", is_behind_proxy=False) == Access(None, "secret")


@pytest.mark.slow
def test_workers_share_metrics_outlast_a_death_and_answer_all_on_sigterm(model, tmp_path):
    env, token = os.environ | {"FULLCOUNT_TOKEN": "secret"}, {"Authorization": "Bearer secret"}
    with serving(model, tmp_path / "log", "--workers=2", env=env) as server, ExitStack() as stack:
        assert server("/v2/health/ready")[0] == 200
        for headers in {}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic secret"}:
            assert server("/metrics", None, headers)[0] == 401
        children = psutil.Process(server.process.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        for paused in workers:
            paused.suspend()
            assert server("/predict", {"rows": [ROW, ROW | {"x": None}]}, token)[0] == 200
            paused.resume()
        workers[0].kill()
        metrics = server.metrics(token)
        assert (metrics["fullcount_rows_total",], metrics["fullcount_missing_share", "x"]) == (
            4,
            0.5,
        )
        wait_for(lambda: server.log.read_text().count("Serving version") == 3, 30)
        sent = [stack.enter_context(server.connect()) for _ in range(30)]
        for connection in sent:
            connection.request("POST", "/predict", json.dumps({"rows": [ROW] * 2000}), token)
        server.process.send_signal(signal.SIGTERM)
        assert [connection.getresponse().status for connection in sent] == [200] * 30
        stack.close()
        assert server.process.wait(30) == 0 and not workers[1].is_running()
