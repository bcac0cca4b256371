"""All that calls MLflow, and what MLflow calls to load a model."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fullcount import __version__
from fullcount.pipeline.config import SQLITE

_RUN_TAG = "fullcount.run_id"
# MLflow's limits.
_KEY_CHARACTERS, _VALUE_CHARACTERS = 250, 6000


class TrackedRun(NamedTuple):
    """`times` are its start and end, in milliseconds. `model` is a local folder of trees."""

    run_id: str
    status: str
    times: tuple[int, int]
    settings: Mapping[str, Any]
    metrics: Mapping[str, float]
    files: Mapping[str, bytes]
    model: str | None


def log_run(uri: str, experiment: str, run: TrackedRun) -> None:
    """Replaces what an earlier attempt logged of this run."""
    import mlflow

    mlflow.set_tracking_uri(uri)
    client = mlflow.MlflowClient()
    if found := client.get_experiment_by_name(experiment):
        experiment_id = found.experiment_id
    else:  # By default the files would go below the working folder, whichever that is.
        beside = Path(uri.removeprefix(SQLITE)).parent / "mlruns" / "fullcount"
        experiment_id = client.create_experiment(
            experiment, beside.as_uri() if uri.startswith(SQLITE) else None
        )
    for earlier in client.search_runs([experiment_id], f"tags.`{_RUN_TAG}` = '{run.run_id}'"):
        client.delete_run(earlier.info.run_id)
    start, end = run.times
    created = client.create_run(experiment_id, start, {_RUN_TAG: run.run_id}, run.run_id)
    with mlflow.start_run(created.info.run_id), tempfile.TemporaryDirectory() as folder:
        mlflow.log_params(_params(run.settings))
        mlflow.log_metrics(dict(run.metrics))
        for name, content in run.files.items():
            Path(folder, name).write_bytes(content)
        mlflow.log_artifacts(folder)
        if run.model:
            mlflow.pyfunc.log_model(
                name="model",
                loader_module=__name__,
                data_path=run.model,
                pip_requirements=[f"fullcount[mlflow]=={__version__}"],
            )
    client.set_terminated(created.info.run_id, run.status, end)


def _params(settings: Mapping[str, Any]) -> dict[str, str]:
    """Keys lose the characters that MLflow refuses. lineage.json has them all as they are."""
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()}
    return {
        re.sub(r"[^\w. -]|\.(?=\.)", "_", key)[:_KEY_CHARACTERS]: text[:_VALUE_CHARACTERS]
        for key, text in texts.items()
    }


class _Pyfunc:
    def __init__(self, folder: str) -> None:
        from fullcount.model.predictor import Predictor

        self._predictor = Predictor(folder)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        return self._predictor(model_input)

    def get_raw_model(self) -> Any:
        return self._predictor


def _load_pyfunc(data_path: str) -> _Pyfunc:
    """Logged models name this module and this function, so neither may move."""
    return _Pyfunc(data_path)
