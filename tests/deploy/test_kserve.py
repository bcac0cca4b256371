"""KServe's own client, from an environment of its own."""

import json

import pytest

from fullcount import Predictor
from tests.deploy import support
from tests.evaluation.support import shoppers
from tests.features.support import run
from tests.server.support import serving

pytestmark = pytest.mark.services
CLIENT = """
import asyncio, json, sys
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def ask(url, is_binary):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_ready(url) and await client.is_model_ready(url, "t")
    inputs = [InferInput("price", [2], "FP64"), InferInput("town", [2], "BYTES")]
    for tensor, values in zip(inputs, [np.array([9.5, 80]), np.array(["Riga", "Åre"], object)]):
        tensor.set_data_from_numpy(values, binary_data=is_binary)
    reply = await client.infer(url, InferRequest("t", inputs), model_name="t")
    return reply.get_output_by_name("probability_1").as_numpy().tolist()

print(json.dumps([asyncio.run(ask(sys.argv[1], is_binary)) for is_binary in (False, True)]))
"""


def test_kserves_client_gets_the_predictions(tmp_path):
    features = {"price": "number", "town": "category", "*": "ignore"}
    model = run(tmp_path, shoppers(600), features=features)["model"]
    rows = Predictor(model)([{"price": 9.5, "town": "Riga"}, {"price": 80, "town": "Åre"}])
    python = support.tool_environment("kserve") / "python"
    with serving(tmp_path / "t.yaml", tmp_path / "log") as server:
        command = python, "-c", CLIENT, f"http://{server.address}"
        printed = support.call(*command, env=support.without_our_packages()).stdout
    assert json.loads(printed.splitlines()[-1]) == [[row["probability_1"] for row in rows]] * 2
