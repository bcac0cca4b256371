"""The EvaluationGate step. It is never cached, so it imports little."""

from fullcount.errors import ValidationStop
from fullcount.evaluation.gate import describe
from fullcount.pipeline.artifact import EVALUATION_KEY, read_evaluation
from fullcount.pipeline.settings import EvaluationGateSettings
from fullcount.pipeline.step import Execution


def gate(settings: EvaluationGateSettings, execution: Execution) -> None:
    """Stops a run whose model was not blessed. As a step, it lets the evaluation be published."""
    (artifact,) = execution.inputs["evaluation"]
    if failures := read_evaluation(artifact.uri, artifact.custom.get(EVALUATION_KEY))["failures"]:
        lines = "".join(f"  {line}\n" for line in describe(failures))
        raise ValidationStop(
            f"The gate did not bless the model, so it is not used:\n{lines}Correct the data or the "
            "settings, or change `evaluation.gate`. `fullcount promote` uses a model regardless."
        )
