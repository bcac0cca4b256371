"""The server's routes, on the flights model."""

import html
import json
import re
import shlex
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from fullcount import Predictor, predict
from tests.features.support import frame, run
from tests.server.support import serving

ROOT = Path(__file__).parents[2]
INFER = "/v2/models/t/infer"


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    numbers = ["month", "day", "sched_dep_time", "sched_arr_time", "distance"]
    features = dict.fromkeys(numbers, "number") | {"*": "ignore"}
    return run(
        tmp_path_factory.mktemp("flights"),
        (ROOT / "data/flights_sample.csv").read_text(),
        input={
            "derive": {
                "y": "CASE WHEN arr_delay > 15 THEN '<b>late' WHEN arr_delay <= 15 THEN 'ök' END"
            }
        },
        features=features | dict.fromkeys(["carrier", "origin", "dest"], "category"),
        evaluation={"gate": "none"},
        trainer={"trees": 20},
        push={"to": "serving"},
    )


@pytest.fixture(scope="module")
def server(summary, tmp_path_factory):
    log, flags = tmp_path_factory.mktemp("log") / "log", ["--max-rows=5000", "--max-bytes=1000000"]
    with serving(Path(summary["pushed"]).parent, log, *flags) as running:
        yield running
        assert "failed" not in log.read_text()


@pytest.fixture(scope="module")
def held(summary):
    return frame(summary, split="eval").dropna(subset="y")[list(Predictor(summary["model"]).inputs)]


@pytest.fixture(scope="module")
def expected(summary):
    return pd.read_parquet(summary["model_run"] / "eval_predictions.parquet").drop(columns="label")


def tensors(rows, **changes):
    kinds = {name: "INT64" if kind == "int64" else "BYTES" for name, kind in rows.dtypes.items()}
    inputs = [
        {"name": name, "shape": [len(rows)], "datatype": kind, "data": rows[name].tolist()}
        for name, kind in kinds.items()
    ]
    return [tensor | changes.get(tensor["name"], {}) for tensor in inputs]


def test_predict_and_both_routes_give_the_eval_predictions(
    summary, server, held, expected, tmp_path
):
    held.to_csv(tmp_path / "rows.csv", index=False)
    predict(summary["pushed"], tmp_path / "rows.csv", tmp_path / "found.parquet")
    assert pd.read_parquet(tmp_path / "found.parquet").equals(expected)
    answer = {"predictions": expected.to_dict("records"), "model_name": "t", "model_version": "1"}
    assert server("/predict", {"rows": held.to_dict("records")}) == (200, answer)
    assert server("/predict", {"rows": held.astype(str).to_dict("records")}) == (200, answer)
    nested = {"shape": [len(held), 1], "data": held[["day"]].values.tolist()}
    status, reply = server(INFER, {"id": "é", "inputs": tensors(held, day=nested)})
    assert (status, reply["id"], reply["model_version"]) == (200, "é", "1")
    assert {tensor["name"]: tensor["data"] for tensor in reply["outputs"]} == expected.to_dict(
        "list"
    )


@pytest.mark.parametrize("is_binary", [False, True])
def test_nvidias_client_gets_them_too(server, held, expected, is_binary):
    with triton.InferenceServerClient(server.address) as client:
        assert (
            client.is_server_live() and client.is_server_ready() and client.is_model_ready("t", "1")
        )
        assert not client.is_model_ready("t", "2")
        assert client.get_server_metadata()["name"] == "fullcount"
        inputs, described = [], client.get_model_metadata("t")
        for tensor in described["inputs"]:
            values = held[tensor["name"]].to_numpy(triton_to_np_dtype(tensor["datatype"]))
            inputs.append(triton.InferInput(tensor["name"], [len(held)], tensor["datatype"]))
            inputs[-1].set_data_from_numpy(values, is_binary)
        names = [tensor["name"] for tensor in described["outputs"]]
        outputs = (
            None if is_binary else [triton.InferRequestedOutput(name, False) for name in names]
        )
        result = client.infer("t", inputs, outputs=outputs)
        predicted = pd.DataFrame({name: result.as_numpy(name) for name in names})
        predicted["prediction"] = (
            predicted["prediction"].str.decode("utf-8") if is_binary else predicted["prediction"]
        )
        assert predicted.equals(expected)
        with pytest.raises(InferenceServerException, match="'other' is not served here"):
            client.infer("other", inputs)


def test_explanations_add_up_to_the_margin(server, held):
    (prediction,) = server("/predict", {"rows": held[:1].to_dict("records"), "explain": True})[1][
        "predictions"
    ]
    margin = sum(value for name, value in prediction.items() if name.startswith("contribution_"))
    assert 1 / (1 + np.exp(-margin)) == pytest.approx(prediction["probability_ök"], abs=1e-5)


def test_metrics_count_requests_and_missing_and_unseen_values(server, held):
    before, row = server.metrics(), held.to_dict("records")[0]
    rows = [row, row | {"dest": "Mars"}, row | {"dest": None, "day": float("nan")}] * 2
    assert server("/predict", {"rows": rows})[0] == 200 and server("/predict", b"")[0] == 400
    after = server.metrics()
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert {k[1:]: n for k, n in grown.items() if k[0].endswith("missing_values_total") and n} == {
        ("day",): 2,
        ("dest",): 2,
    }
    assert {k[1:]: n for k, n in grown.items() if k[0].endswith("unseen_values_total") and n} == {
        ("dest",): 2
    }
    assert [grown["fullcount_requests_total", "/predict", code] for code in ("200", "400")] == [
        1,
        1,
    ]
    assert grown["fullcount_request_seconds_count", "/predict"] == 2
    share = after["fullcount_unseen_values_total", "dest"] / after["fullcount_rows_total",]
    assert after["fullcount_unseen_share", "dest"] == share


def test_the_openapi_document_describes_the_model_and_its_example_works(server, held):
    described = server("/openapi.json")[1]
    assert described["components"]["schemas"]["Row"]["required"] == list(held)
    body = described["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]
    (prediction,) = server("/predict", body["schema"]["examples"][0])[1]["predictions"]
    assert list(prediction) == described["components"]["schemas"]["Prediction"]["required"]
    assert all(
        server(path)[0] == 200 for path, methods in described["paths"].items() if "get" in methods
    )
    row = body["example"]["rows"][0]
    assert row["carrier"] in held["carrier"].value_counts().index[:3]
    assert held["distance"].quantile(0.3) < row["distance"] < held["distance"].quantile(0.7)


def test_each_command_on_the_docs_page_gets_the_reply_that_it_shows(server):
    page = server("/docs")[1]
    assert "probability_&lt;b&gt;late" in page and "<b>" not in page
    shown = re.findall(r"<pre>(curl .*?)</pre>.*?status (\d+)</h3><pre>(.*?)</pre>", page, re.S)
    routes = len(server("/openapi.json")[1]["paths"])
    assert [status == "200" for _, status, _ in shown] == [True, False] * routes
    for command, status, reply in (map(html.unescape, example) for example in shown):
        _, url, *flags = shlex.split(command)
        body = None if not flags else flags[1].encode() if flags[0] == "-d" else b""
        found = server(url.removeprefix(f"http://{server.address}"), body)
        if url.endswith("/metrics") and status == "200":
            assert "fullcount_model{" in reply and reply in found[1]
        else:
            assert found == (int(status), json.loads(reply))


def test_a_bad_request_gets_its_field_and_its_cause(server, held):
    row, one = held.to_dict("records")[0], held[:1]
    cases = [
        ("/predict", b'{"rows": [', 400, "not JSON in UTF-8: Expecting value: line 1 column 11"),
        ("/predict", b'{"rows": "\xff"}', 400, "not JSON in UTF-8"),
        ("/predict", b'{"rows": [' + b"9" * 5000 + b"]}", 400, "not JSON"),
        ("/predict", b"[" * 100_000, 400, "nested over 16 deep"),
        ("/predict", b"[" + b"{}," * 200_000 + b"{}]", 413, "over 100,000 objects and arrays"),
        ("/predict", [row], 400, "must be a JSON object with 'rows'"),
        ("/predict", {"row": [row]}, 400, "no field 'row'. Did you mean 'rows'?"),
        ("/predict", {"rows": row}, 400, "rows: it must be a list"),
        ("/predict", {"rows": [row, []]}, 400, "Row 1 is list"),
        ("/predict", {"rows": [{}] * 5001}, 413, "5,001 rows are over the limit of 5,000"),
        ("/predict", {"rows": [row, {"day": 1}]}, 400, "Row 1 lacks 'month'"),
        (
            "/predict",
            {"rows": [row | {"day": "x"}]},
            400,
            "column 'day' cannot be read as int: 'x'",
        ),
        ("/predict", None, 405, "Method Not Allowed"),
        ("/v2/models/..%2Fserving/infer", {}, 404, "Not Found"),
        ("/v2/models/u/infer", {}, 404, "name: 'u' is not served here"),
        ("/v2/models/t/versions/2", None, 404, "version: '2' is not served here"),
        (INFER, {"inputs": tensors(one)[1:]}, 400, "lacks 'month'"),
        (INFER, {"inputs": tensors(one) * 2}, 400, "inputs[8].name"),
        (INFER, {"inputs": tensors(one), "outputs": [{"name": "p"}]}, 400, "no such output"),
    ]
    changes = [
        ({"shape": [2]}, 400, "it has 1 values"),
        ({"shape": [2], "data": [1, 2]}, 400, "it has 2 rows, and 'month' has 1"),
        ({"shape": [10**12, 0], "data": []}, 413, "1,000,000,000,000 rows are over the limit"),
        ({"shape": [-1]}, 400, "its shape must be"),
        ({"datatype": "INT"}, 400, "its datatype must be"),
        ({"data": ["1"]}, 400, "'\"1\"' is not one value of INT64"),
        ({"parameters": {"binary_data_size": 8}}, 400, "its binary_data_size must be"),
        ({"parameters": {"shared_memory_region": "/a"}}, 400, "the parameter shared_memory_region"),
    ]
    cases += [
        (INFER, {"inputs": tensors(one, day=c)}, s, f"input 'day': {f}") for c, s, f in changes
    ]
    for path, body, expected_status, fault in cases:
        status, reply = server(path, body)
        assert status == expected_status and fault in reply["error"], reply
    assert server("/predict", {"rows": [row | {"day": "x"}]})[1]["field"] == "day"
    assert server("/predict", {"rows": [row | {"dest": '[{\\"' * 99}]})[0] == 200


@pytest.mark.parametrize(
    "head",
    [
        b"Content-Length: 1000001\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nfffff\r\n" + b" " * 1_000_001,
    ],
    ids=["stated", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_all_come(server, head):
    with socket.create_connection(server.address.split(":"), timeout=30) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\n" + head)
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


TEXT = st.text(st.characters(), max_size=6) | st.sampled_from(["\ud800", "NA", "1e999", "BYTES"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**400), 10**400)
    | st.integers(-2, 3)
    | st.floats()
    | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=250)
@given(VALUES, VALUES, st.sampled_from(["day", "dest"]), st.integers(0, 99))
def test_no_value_anywhere_gets_a_500(server, held, first, second, name, choice):
    row = held[:1].to_dict("records")[0]
    key = ["name", "shape", "datatype", "data", "parameters"][choice % 5]
    requests = [
        ("/predict", {"rows": [row | {name: first}, row | {name: second}]}),
        (INFER, {"inputs": tensors(held[:2], **{name: {key: first}})}),
        (INFER, {"inputs": tensors(held[:2], **{name: {"data": [first, second]}})}),
        (INFER, {"inputs": tensors(held[:2]), ["id", "outputs", "parameters"][choice % 3]: first}),
        (INFER, {"inputs": tensors(held[:2]), "outputs": [{"name": first, "parameters": second}]}),
    ]
    for path, body in requests:
        assert server(path, json.dumps(body).encode())[0] < 500, server.log.read_text()
