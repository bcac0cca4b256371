"""Against real MLflow, on SQLite."""

import socket

import pandas as pd
import pytest

import fullcount
from fullcount import Predictor
from tests.support import shop_rows, write_config, write_project

mlflow = pytest.importorskip("mlflow")


def test_runs_are_logged_also_after_the_server_was_down(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{closed.getsockname()[1]}"
        first = fullcount.run(write_project(tmp_path, 500, mlflow={"uri": uri}))
    assert first["status"] == "complete" and "did not take run" in caplog.text
    features = {"*": "auto", "price": {"buckets": 4}}
    second = fullcount.run(
        write_config(tmp_path, mlflow={"uri": "sqlite:///m.db"}, features=features)
    )

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/m.db")
    client = mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("shop").experiment_id])
    assert [run.info.run_name for run in runs] == [second["run_id"], first["run_id"]]
    for run, summary in zip(runs, (second, first), strict=True):
        assert run.info.status == "FINISHED" and run.data.params["Trainer.trees"] == "5"
        assert summary["metrics"].items() <= run.data.metrics.items()
        assert "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]
    rows = shop_rows(20, seed=1).drop(columns="bought")
    loaded = mlflow.pyfunc.load_model(f"runs:/{runs[0].info.run_id}/model")
    ours = Predictor(second["components"]["Trainer"]["artifacts"]["model"])
    pd.testing.assert_frame_equal(loaded.predict(rows), ours(rows))
    assert not list((tmp_path / "out" / "mlflow-pending").iterdir())
