"""Examples that TFX's schema describes badly, and examples that are given to the wrong step."""

import numpy as np
import pandas as pd
import pytest
from tfx import v1 as tfx

from fullcount import InputError, Parallelism, Predictor
from fullcount.components import CsvExampleGen, ExampleGen, StatisticsGen, Trainer, Transform
from fullcount.components.local import run_local


def prices(seed=0):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"price": random.normal(50, 9, 600), "city": random.choice([*"abc"], 600)})
    return rows.assign(y=rows.price + 20 * (rows.city == "a")).round(1)


def described(source):
    statistics = StatisticsGen(source.outputs["examples"])
    schema = tfx.components.SchemaGen(statistics.outputs["statistics"])
    return [source, statistics, schema], schema.outputs["schema"]


def trained(folder, components, examples, graph):
    trainer = Trainer(examples, None, graph, label="y", trees=30)
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{folder}/db.sqlite")
    flags = [*Parallelism(1).to_beam_args()]
    steps = [*components, trainer]
    run_local(tfx.dsl.Pipeline("p", f"{folder}/root", metadata, steps, beam_pipeline_args=flags))
    return Predictor(max((folder / "root" / "Trainer" / "model").iterdir()))


@pytest.mark.parametrize("example_gen", [CsvExampleGen, tfx.components.CsvExampleGen])
def test_a_column_with_blanks_is_no_list(tmp_path, example_gen):
    (rows := prices()).loc[:5, ["price", "city"]] = None
    (tmp_path / "data").mkdir()
    rows.to_csv(tmp_path / "data" / "a.csv", index=False)
    components, schema = described(source := example_gen(str(tmp_path / "data")))
    transform = Transform(source.outputs["examples"], schema, label="y", graph=False)
    outputs = (transform.outputs[key] for key in ("transformed_examples", "transform_graph"))
    model = trained(tmp_path, [*components, transform], *outputs)
    assert sorted(model.model.feature_set.columns) == ["city", "price"]


def window(folder, tables):
    """The last span's components, and a channel with all spans."""
    for span, rows in enumerate(tables):
        (folder / "data" / str(span)).mkdir(parents=True)
        rows.to_csv(folder / "data" / str(span) / "a.csv", index=False)
        splits = [{"name": "all", "pattern": "{SPAN}/*"}]
        source = ExampleGen(str(folder / "data"), input_config=tfx.proto.Input(splits=splits))
        metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(
            f"{folder}/db.sqlite"
        )
        run_local(tfx.dsl.Pipeline("p", f"{folder}/root", metadata, [source]))
    spans = tfx.dsl.Resolver(
        strategy_class=tfx.dsl.experimental.SpanRangeStrategy,
        config={"range_config": tfx.proto.RangeConfig(rolling_range={"num_spans": len(tables)})},
        examples=source.outputs["examples"],
    ).with_id("spans")
    components, schema = described(source)
    return [*components, spans], spans.outputs["examples"], schema


@pytest.mark.parametrize("whole", [0, 1])
def test_a_column_may_be_whole_in_one_span_of_a_window(tmp_path, whole):
    tables = [prices(seed) for seed in range(2)]
    tables[whole] = tables[whole].round().astype({"price": int, "y": int})
    components, examples, schema = window(tmp_path, tables)
    transform = Transform(examples, schema, label="y", graph=False)
    outputs = (transform.outputs[key] for key in ("transformed_examples", "transform_graph"))
    model, new = trained(tmp_path, [*components, transform], *outputs), prices(2)
    assert (model(new).prediction - new.y).abs().mean() < 1


def test_raw_examples_beside_a_graph_are_refused_wherever_they_come_from(tmp_path):
    components, examples, schema = window(tmp_path, [prices()[["price", "y"]]])
    (module := tmp_path / "scaling.py").write_text(
        "def preprocessing_fn(inputs):\n    return {**inputs, 'price': 2 * inputs['price']}\n"
    )
    transform = Transform(examples, schema, module_file=str(module))
    raw, graph = components[0].outputs["examples"], transform.outputs["transform_graph"]
    with pytest.raises(InputError, match="these are raw"):
        trained(tmp_path, [*components, transform], raw, graph)
