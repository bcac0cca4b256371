"""The work of the two scoring routes: parsing a body, and then scoring it a slice at a time."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fullcount.model.frames import Columns, Outputs, as_rows, columns_of_rows
from fullcount.model.row_encoder import FLAGS
from fullcount.server import tensors
from fullcount.server.limits import Cost, Limits, Refusal
from fullcount.server.reloading import Served
from fullcount.server.requests import check_model, parse_object

to_json = json.JSONEncoder(separators=(",", ":"), default=tensors.class_text).encode
# Between slices, a request can be stopped, and other threads get Python's lock.
_SLICE_SECONDS = 0.02


class Reply(NamedTuple):
    """`flags` counts the missing and unseen values of each input."""

    parts: Sequence[bytes | bytearray]
    headers: Mapping[str, str]
    rows: int
    flags: np.ndarray


class Scoring:
    """A request that is parsed and within the limits."""

    def __init__(self, served: Served, rows: int, cost: Cost, explain: bool = False) -> None:
        self.served, self.rows, self.cost, self.explain = served, rows, cost, explain
        self._flags = np.zeros((len(served.predictor.inputs), FLAGS))

    def reply(self, checkpoint: Callable[[], None]) -> Reply:
        """`checkpoint` is called before each slice, and raises an error to stop the work."""
        raise NotImplementedError

    def _slices(self, columns: Columns, checkpoint: Callable[[], None]) -> Iterator[Outputs]:
        seconds = max(_SLICE_SECONDS, 4 * self.served.costs.setup_seconds)
        step = max(1, int(self.rows * seconds / self.cost.seconds))
        for first in range(0, self.rows, step):
            checkpoint()
            part = {name: values[first : first + step] for name, values in columns.items()}
            rows = min(step, self.rows - first)
            outputs, flags = self.served.predictor.score_values(part, rows, self.explain)
            self._flags += flags
            yield outputs

    def _naming(self) -> dict[str, Any]:
        return {"model_name": self.served.name, "model_version": self.served.version}


class Prediction(Scoring):
    """For `/predict`, with an object for each row."""

    def __init__(self, body: bytes, _: Mapping[str, str], served: Served, limits: Limits) -> None:
        document = parse_object(body, ["rows", "explain"], limits)
        if not isinstance(rows := document.get("rows"), list):
            raise Refusal(400, "rows", "it must be a list, with an object for each row.")
        if not isinstance(explain := document.get("explain", False), bool):
            raise Refusal(400, "explain", "it must be true or false.")
        row = served.costs.explained if explain else served.costs.plain
        limits.check_cost(len(rows), row, "rows")
        cost = served.costs.of_request(len(rows), row, len(body))
        super().__init__(served, len(rows), cost, explain)
        self._rows = rows

    def reply(self, checkpoint: Callable[[], None]) -> Reply:
        columns = columns_of_rows(self._rows, self.served.predictor.formats_for(self._rows))
        content = bytearray(b'{"predictions":[')
        for number, outputs in enumerate(self._slices(columns, checkpoint)):
            content += b"," * bool(number) + to_json(as_rows(outputs))[1:-1].encode()
        content += b"]," + to_json(self._naming())[1:].encode()
        return Reply([content], {"Content-Type": "application/json"}, self.rows, self._flags)


class Inference(Scoring):
    """For the Open Inference Protocol, with a tensor for each column."""

    def __init__(
        self, body: bytes, headers: Mapping[str, str], served: Served, limits: Limits
    ) -> None:
        length = headers.get(tensors.HEADER_LENGTH)
        self._asked = asked = tensors.read_inference(body, length, served.predictor, limits)
        check_model(asked.model, served.name, served.version)
        binary = sum(asked.outputs.values())
        row = served.costs.of_tensors(len(asked.outputs) - binary, binary)
        limits.check_cost(asked.rows, row, "inputs")
        cost = served.costs.of_request(asked.rows, row, len(body), asked.list_items)
        super().__init__(served, asked.rows, cost)

    def reply(self, checkpoint: Callable[[], None]) -> Reply:
        asked, datatypes = self._asked, tensors.output_datatypes(self.served.predictor)
        data = {name: bytearray() for name in asked.outputs}
        for number, outputs in enumerate(self._slices(asked.columns, checkpoint)):
            for name, is_binary in asked.outputs.items():
                if is_binary:
                    data[name] += tensors.as_binary(outputs[name])
                else:
                    text = to_json(outputs[name].tolist())[1:-1]
                    data[name] += b"," * bool(number) + text.encode()
        named = self._naming() | ({} if asked.id is None else {"id": asked.id})
        content = bytearray(to_json(named)[:-1].encode() + b',"outputs":[')
        for number, (name, is_binary) in enumerate(asked.outputs.items()):
            tensor = {"name": name, "datatype": datatypes[name], "shape": [self.rows]}
            content += b"," * bool(number) + to_json(tensor)[:-1].encode()
            if is_binary:
                content += b',"parameters":{"binary_data_size":%d}}' % len(data[name])
            else:
                content += b',"data":[' + data.pop(name) + b"]}"
        content += b"]}"
        headers = {"Content-Type": "application/octet-stream" if data else "application/json"}
        headers |= {tensors.HEADER_LENGTH: str(len(content))} if data else {}
        return Reply([content, *data.values()], headers, self.rows, self._flags)
