"""Names what a saved transform graph computes, so that work on one graph never serves another.

A module's code does not tell: it may read a file, the clock or the environment while it is traced.
"""

import functools
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tensorflow_transform import TFTransformOutput

from fullcount.storage.digests import digest_of, folder_digests
from fullcount.tensors.tf_internals import saved_graph_def
from fullcount.transform.graph_walk import READS_OUTSIDE

# These differ from one trace to the next.
_NAMING_ATTRIBUTES = ("_", "shared_name", "debug_name")


def graph_key(folder: Path) -> str:
    """A graph that reads a file or calls Python as it runs gets a new key every time."""
    saved_model = folder / TFTransformOutput.TRANSFORM_FN_DIR
    graph = saved_graph_def(saved_model)
    functions = {function.signature.name: function for function in graph.library.function}

    @functools.cache
    def function_key(name: str) -> str:
        function = functions[name]
        arguments = [argument.name for argument in function.signature.input_arg]
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return nodes_key(function.node_def, arguments, results)

    def nodes_key(nodes: Sequence[Any], arguments: Sequence[str], results: Iterable[str]) -> str:
        places = {name: i for i, name in enumerate([*arguments, *(node.name for node in nodes)])}

        def wired(inputs: Iterable[str]) -> list[Any]:
            parts = (name.partition(":") for name in inputs if not name.startswith("^"))
            return [(places[node], output) for node, _, output in parts]

        described = [(operation(node), wired(node.input), attributes(node)) for node in nodes]
        return digest_of([described, wired(results)])

    def operation(node: Any) -> str:
        if node.op in READS_OUTSIDE:
            return uuid.uuid4().hex
        return function_key(node.op) if node.op in functions else node.op

    def attributes(node: Any) -> dict[str, Any]:
        found = {}
        for name, value in node.attr.items():
            called = [value.func] if value.HasField("func") else value.list.func
            if name.startswith(_NAMING_ATTRIBUTES):
                continue
            keys = [function_key(function.name) for function in called]
            found[name] = keys or value.SerializeToString(deterministic=True).hex()
        return found

    # The variables' file also lists objects by their names, so it counts only if there are some.
    has_variables = any(node.op in ("VarHandleOp", "VariableV2") for node in graph.node)
    kept = ("assets", "variables") if has_variables else ("assets",)
    files = [folder_digests(saved_model / name) for name in kept]
    schemas = folder_digests(folder / TFTransformOutput.TRANSFORMED_METADATA_DIR)
    return digest_of([nodes_key(graph.node, (), ()), files, schemas])
