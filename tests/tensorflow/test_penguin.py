"""TFX's own penguin module, unchanged, on made-up penguins."""

import numpy as np
import pandas as pd
import pytest
import tensorflow_model_analysis as tfma
from tfx import v1 as tfx
from tfx.examples.penguin import penguin_utils_base, penguin_utils_keras

from fullcount.components import CsvExampleGen, ExampleGen, StatisticsGen, Trainer, Transform
from fullcount.data.manifest import read_manifest


def training_components(examples, suffix):
    module = penguin_utils_keras.__file__
    statistics = StatisticsGen(examples=examples.outputs["examples"]).with_id(f"Stats{suffix}")
    schema = tfx.components.SchemaGen(statistics=statistics.outputs["statistics"])
    schema = schema.with_id(f"Schema{suffix}")
    transform = Transform(
        examples=examples.outputs["examples"],
        schema=schema.outputs["schema"],
        module_file=module,
        disable_statistics=True,
    ).with_id(f"Transform{suffix}")
    trainer = Trainer(
        module_file=module,
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        schema=schema.outputs["schema"],
        train_args=tfx.proto.TrainArgs(num_steps=150),
        eval_args=tfx.proto.EvalArgs(num_steps=5),
    ).with_id(f"Trainer{suffix}")
    return [examples, statistics, schema, transform, trainer]


@pytest.mark.slow
def test_it_trains_on_both_formats_and_stock_evaluator_and_pusher_accept_it(tmp_path, run_pipeline):
    rng = np.random.default_rng(0)
    species = rng.integers(0, 3, 330)
    sizes = {key: rng.normal(40 + 6 * species, 2) for key in penguin_utils_base.FEATURE_KEYS}
    (tmp_path / "data").mkdir()
    pd.DataFrame({"species": species, **sizes}).to_csv(tmp_path / "data" / "all.csv", index=False)
    records = training_components(CsvExampleGen(input_base=str(tmp_path / "data")), "Records")
    parquet = training_components(ExampleGen(input_base=str(tmp_path / "data")), "Parquet")

    threshold = tfma.GenericValueThreshold(lower_bound={"value": 0.8})
    accuracy = tfma.MetricConfig(
        class_name="SparseCategoricalAccuracy",
        threshold=tfma.MetricThreshold(value_threshold=threshold),
    )
    model = tfma.ModelSpec(
        signature_name="serving_default",
        label_key="species_xf",
        preprocessing_function_names=["transform_features"],
    )
    evaluator = tfx.components.Evaluator(
        examples=records[0].outputs["examples"],
        model=records[-1].outputs["model"],
        eval_config=tfma.EvalConfig(
            model_specs=[model],
            slicing_specs=[tfma.SlicingSpec()],
            metrics_specs=[tfma.MetricsSpec(metrics=[accuracy])],
        ),
    )
    # With a dependency named, the stock executor does not build a source package of TFX.
    evaluator.with_beam_pipeline_args(["--runner=FnApiRunner", "--sdk_container_image=none"])
    destination = tfx.proto.PushDestination.Filesystem(base_directory=str(tmp_path / "pushed"))
    pusher = tfx.components.Pusher(
        model=records[-1].outputs["model"],
        model_blessing=evaluator.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem=destination),
    )
    output = run_pipeline(tmp_path, [*records, *parquet, evaluator, pusher])

    assert (output("Evaluator", "blessing") / "BLESSED").exists()
    assert list((tmp_path / "pushed").glob("*/saved_model.pb"))
    for trainer in ("TrainerRecords", "TrainerParquet"):
        details = read_manifest(output(trainer, "model")).details
        assert details["rows_offered"] == 330
        # tf.data reads a few batches ahead of the last step.
        assert 150 * 20 <= details["rows_read_by_split"]["train"] < 200 * 20
        assert (output(trainer, "model") / "Format-Serving" / "saved_model.pb").exists()
