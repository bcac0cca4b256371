"""The shape of a config's pipeline, for code that must not wait for TFX to import."""

from fullcount.orchestration.config import Config

GATE = "ValidationGate"


def node_graph(config: Config) -> dict[str, list[str]]:
    """Each node with the nodes that it waits for, in an order in which they can run."""
    gate = {GATE: ["ExampleValidator"]} if config.validation.stop_on else {}
    return {
        "ExampleGen": [],
        "StatisticsGen": ["ExampleGen"],
        "SchemaGen": ["StatisticsGen"],
        "ExampleValidator": ["StatisticsGen", "SchemaGen"],
        **gate,
        "Transform": ["ExampleGen", "SchemaGen", *gate],
        "Trainer": ["SchemaGen", "Transform"],
    }
