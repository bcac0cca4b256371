"""A part of a transform graph that workers can run."""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from fullcount.engine import Needs
from fullcount.engine.user_modules import UserModule
from fullcount.errors import InputError
from fullcount.tensorflow.tf_internals import call_flat, pruned
from fullcount.tensorflow.transform.graph import InputFinder, components, row_filters
from fullcount.tensorflow.transform.tft_internals import load_transform

# Runs a call's operations one after another, so that N workers use N cores.
_ONE_THREAD = "SINGLE_THREADED_EXECUTOR"
_NODE_IN_MESSAGE = re.compile(r"\{\{node (\S+?)\}\}|Detected at node '?([^\s']+)")
_MESSAGE_CHARACTERS = 400
KEPT = "\0kept"
# To run a program. A process also loads TensorFlow, and the graph.
NEEDS = Needs(unit=350 * 10**6, process=900 * 10**6, runs_user_code=True)


class GraphError(InputError):
    """An operation refused the data. `node` is its name in the graph, where TensorFlow says."""

    node = ""


@dataclass(frozen=True)
class Graph:
    """A traced or loaded function with its named input and output tensors.

    `owner` holds the lookup tables and variables that the function uses. `pruned` is the
    function from all inputs to all outputs, if one is at hand: pruning a large graph takes seconds.
    """

    function_graph: Any
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    owner: Any
    pruned: Any = None

    @classmethod
    def load(cls, saved_model: Path) -> "Graph":
        """Reads a transform that was saved in either TF1 or TF2 mode."""
        return cls(*load_transform(saved_model))


class Program:
    """Computes some tensors of a graph from only those inputs that they need.

    Threads share one program. For other processes it is pickled as the path of a SavedModel with
    the same outputs, which `export` writes when first asked, along with the user's module.

    If the output `followed` is filtered, each result has under KEPT the rows that each filter kept.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, Any],
        export: Callable[[], tuple[Path, UserModule | None]] | None = None,
        followed: str | None = None,
    ) -> None:
        if followed and (kept := row_filters(outputs[followed], graph.inputs, chain=True)):
            outputs = {**outputs, KEPT: kept}
        self.inputs = InputFinder(graph.inputs, control=True)(outputs)
        self._graph = graph
        self._export, self._followed = export, followed
        if graph.pruned and outputs is graph.outputs and len(self.inputs) == len(graph.inputs):
            self._function, self.inputs = graph.pruned, sorted(self.inputs)
        else:
            feeds = components([graph.inputs[name] for name in self.inputs])
            self._function = pruned(graph.function_graph, feeds, dict(outputs))
        self._fits_one_thread = all(map(_never_waits, self._function.graph.get_operations()))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._export is None:
            raise TypeError("This program was not made to be sent to other processes.")
        return _load_program, (*self._export(), self._followed)

    def __call__(self, features: Mapping[str, Any]) -> dict[str, Any]:
        arguments = components([features[name] for name in self.inputs])
        if self._fits_one_thread:
            # After a failure, the usual executor runs it again to tell which operation failed.
            with suppress(tf.errors.OpError), tf.experimental.function_executor_type(_ONE_THREAD):
                return call_flat(self._function, arguments)
        try:
            return call_flat(self._function, arguments)
        except (tf.errors.ResourceExhaustedError, tf.errors.InternalError):
            raise
        except tf.errors.OpError as error:
            raise _graph_error(error) from None


@functools.lru_cache(maxsize=1)
def _load_program(saved_model: Path, module: UserModule | None, followed: str | None) -> Program:
    if module is not None:  # It may register operations, or hold functions that the graph calls.
        module.load()
    graph = Graph.load(saved_model)
    return Program(graph, graph.outputs, followed=followed)


def _never_waits(op: tf.Operation) -> bool:
    """Calls, control flow and queues wait for other threads, and would deadlock on a single one."""
    if op.type in ("Switch", "RefSwitch") or any("func" in a.type for a in op.op_def.attr):
        return False
    return not op.op_def.is_stateful or op.type.startswith(("LookupTable", "Assert"))


def _graph_error(error: tf.errors.OpError) -> GraphError:
    # The message is a stack trace, then the cause, then the node in double brackets.
    cause = error.message.split("\n\t [[")[0].rsplit("\n\n", 1)[-1].strip()
    cause = re.sub(r"\{\{function_node \S+\}\} ?| \[Op:\S+\]", "", cause)
    failure = GraphError(f"the preprocessing_fn failed: {cause[:_MESSAGE_CHARACTERS]}")
    if match := _NODE_IN_MESSAGE.search(error.message):
        failure.node = match[1] or match[2]
    return failure
