"""One job as a config and as a TFX pipeline: the same artifacts, and the same lineage."""

from pathlib import Path

import pytest
from ml_metadata import MetadataStore
from ml_metadata.proto import Event, Execution
from tfx import v1 as tfx

from fullcount import Parallelism
from fullcount.cli import main
from fullcount.components import Evaluator, ExampleGen, Pusher, StatisticsGen, Trainer, Transform
from fullcount.components.local import run_local
from fullcount.pipeline.artifact import read_values
from fullcount.pipeline.config_file import load_config
from fullcount.pipeline.history import History
from fullcount.pipeline.mlmd_import import runs_in_store
from fullcount.pipeline.summary import summarize
from fullcount.statistics.files import read_schema
from tests.support import COMPONENTS, results_of, write_project

STOCK_NODES = ["SchemaGen", "ExampleValidator"]
OUR_NODES = [*COMPONENTS, "Evaluator", "Pusher"]
SECTIONS = {
    "transform": {"module_file": "modules/shop.py"},
    "evaluation": {"slices": ["visits"], "gate": "none"},
    "push": {"to": "serving"},
}


def connection(root):
    return tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{root}/metadata.sqlite")


def run_in_tfx(root, nodes):
    arguments = Parallelism(1, beam_args=["--sdk_container_image=unused"]).to_beam_args()
    return run_local(
        tfx.dsl.Pipeline("shop", str(root), connection(root), nodes, beam_pipeline_args=arguments)
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("both"), 2000, **SECTIONS).parent


@pytest.fixture(scope="module")
def plain(folder):
    assert main(["run", str(folder / "shop.yaml")]) == 0
    return MetadataStore(connection(folder / "out")), History(
        load_config(folder / "shop.yaml")
    ).runs[0]


@pytest.fixture(scope="module")
def adapted(folder):
    rows = ExampleGen(str(folder / "data"), shuffle=False)
    statistics = StatisticsGen(rows.outputs["examples"])
    schema = tfx.components.SchemaGen(statistics.outputs["statistics"])
    validator = tfx.components.ExampleValidator(
        statistics.outputs["statistics"], schema.outputs["schema"]
    )
    transform = Transform(
        rows.outputs["examples"],
        schema.outputs["schema"],
        str(folder / "modules" / "shop.py"),
        label="bought",
        disable_analyzer_cache=True,
    )
    trainer = Trainer(
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        schema=schema.outputs["schema"],
        label="bought",
        trees=5,
    )
    model = trainer.outputs["model"]
    evaluator = Evaluator(rows.outputs["examples"], model, slices=["visits"], gate="none")
    pusher = Pusher(model, evaluator.outputs["blessing"], to=folder / "tfx-serving", name="shop")
    nodes = [rows, statistics, schema, validator, transform, trainer, evaluator, pusher]
    run_in_tfx(folder / "tfx", nodes)
    store = MetadataStore(connection(folder / "tfx"))
    return store, runs_in_store(store, "shop")[0]


def summary_of(run):
    return summarize(run[1])


def execution_of(run, name):
    store, record = run
    return next(e for e in store.get_executions() if e.name == record.steps[name].execution)


def outputs_of(run, node):
    return {k: Path(v) for k, v in summary_of(run)["components"][node]["artifacts"].items()}


def test_rows_statistics_vocabularies_and_predictions_are_the_same(plain, adapted):
    assert results_of(summary_of(plain)) == results_of(summary_of(adapted))
    assert summary_of(plain)["evaluation"] == summary_of(adapted)["evaluation"]


@pytest.mark.parametrize("node", [*OUR_NODES, *STOCK_NODES])
def test_artifacts_hold_the_same_files(plain, adapted, node):
    def names(run):
        outputs = outputs_of(run, node).items()
        return {key: sorted(p.relative_to(uri) for p in uri.rglob("*")) for key, uri in outputs}

    assert names(plain) == names(adapted)


def test_the_schema_and_the_anomalies_are_stocks(plain, adapted):
    ours, stock = (read_schema(outputs_of(run, "SchemaGen")["schema"]) for run in (plain, adapted))
    assert ours == stock
    ours, stock = (outputs_of(run, "ExampleValidator")["anomalies"] for run in (plain, adapted))
    for file in ("Split-train/SchemaDiff.pb", "Split-eval/SchemaDiff.pb"):
        assert (ours / file).read_bytes() == (stock / file).read_bytes()


def lineage_of(run, name):
    """A node's records, without IDs, times and paths."""
    (store, record), execution = run, execution_of(run, name)
    stored = {artifact.uri: artifact for artifact in store.get_artifacts()}
    makers = {
        stored[output.uri].id: (step.step, key)
        for step in record.attempts
        for key, output in step.outputs.items()
    }
    contexts = store.get_contexts_by_execution(execution.id)
    events = store.get_events_by_execution_ids([execution.id])
    named = {c.type: c.name if c.type in ("pipeline", "node") else None for c in contexts}
    artifacts = {}
    for key, output in record.steps[name].outputs.items():
        artifact = stored[output.uri]
        kind = store.get_artifact_type(artifact.type)
        artifacts[key] = {
            "type": (kind.name, kind.base_type, dict(kind.properties)),
            "state": artifact.state,
            "declared": read_values(artifact.properties),
            "custom": sorted(artifact.custom_properties),
            "contexts": sorted(c.type for c in store.get_contexts_by_artifact(artifact.id)),
            "folder": Path(artifact.uri).parts[-3:-1],
        }
    return {
        "state": Execution.State.Name(execution.last_known_state),
        "contexts": named,
        "events": sorted(
            (Event.Type.Name(e.type), str(e.path), makers[e.artifact_id]) for e in events
        ),
        "artifacts": artifacts,
    }


@pytest.mark.parametrize("node", OUR_NODES)
def test_the_lineage_is_the_launchers(plain, adapted, node):
    assert lineage_of(plain, node) == lineage_of(adapted, node)


@pytest.mark.parametrize("node", STOCK_NODES)
def test_the_lineage_of_stock_nodes_lacks_only_our_own_properties(plain, adapted, node):
    ours, stock = lineage_of(plain, node), lineage_of(adapted, node)
    for key, artifact in stock["artifacts"].items():
        assert set(artifact.pop("custom")) <= set(ours["artifacts"][key].pop("custom"))
    assert ours == stock


@pytest.mark.parametrize("node", [*COMPONENTS, "Evaluator"])
def test_executions_have_the_same_type_and_parameters(plain, adapted, node):
    def described(run):
        execution = execution_of(run, node)
        kind = run[0].get_execution_type(execution.type)
        parameters = read_values(execution.custom_properties)
        return kind.name, kind.base_type, {k: v for k, v in parameters.items() if k[:2] != "__"}

    assert described(plain) == described(adapted)


def test_a_stock_resolver_finds_the_artifacts_and_stock_components_read_them(tmp_path):
    config = write_project(tmp_path, 500)
    assert main(["run", str(config), "--until", "StatisticsGen"]) == 0
    kinds = tfx.types.standard_artifacts
    latest = tfx.dsl.Resolver(
        strategy_class=tfx.dsl.experimental.LatestArtifactStrategy,
        statistics=tfx.dsl.Channel(type=kinds.ExampleStatistics),
        examples=tfx.dsl.Channel(type=kinds.Examples),
    ).with_id("latest")
    schema = tfx.components.SchemaGen(latest.outputs["statistics"])
    again = StatisticsGen(latest.outputs["examples"]).with_id("again")
    later = run_in_tfx(tmp_path / "out", [latest, schema, again])
    ours, theirs = History(load_config(config)).runs
    statistics = ours.steps["StatisticsGen"].outputs["statistics"]
    assert theirs.run_id == later["run_id"]
    assert theirs.steps["SchemaGen"].inputs == {"statistics": [statistics.uri]}
    features = read_schema(later["components"]["SchemaGen"]["artifacts"]["schema"]).feature
    assert {feature.name for feature in features} == {"visits", "price", "town", "bought"}
    assert later["components"]["again"]["rows_in"] == 500
    assert statistics.splits == ["train", "eval"]
