"""Scripts that score with the flights model's trees and vocabularies, without fullcount.

python -m benchmarks.peers.scoring file MODEL INPUT OUTPUT
python -m benchmarks.peers.scoring server MODEL
"""

import json
import socket
import sys
from pathlib import Path
from typing import Any

import xgboost


def load(model: Path) -> tuple[xgboost.Booster, dict[str, dict[str, int] | None]]:
    """The trees, and each feature's vocabulary if it has one."""
    plan = json.loads((model / "plan/plan.json").read_text())
    files = {
        encoding["name"]: encoding["indexing"]["file"]
        for encoding in plan["encodings"]
        if "indexing" in encoding
    }
    features: dict[str, dict[str, int] | None] = {}
    for feature in json.loads((model / "signature.json").read_text())["features"]:
        name = feature["name"]
        words = (model / "plan/vocabularies" / files[name]).read_text() if name in files else None
        features[name] = {word: at for at, word in enumerate(words.split())} if words else None
    return xgboost.Booster(model_file=str(model / "model.json")), features


def score_file(model: Path, input: str, output: str) -> None:
    import polars as pl

    booster, features = load(model)
    columns = [
        (
            pl.col(name).replace_strict(indices, default=len(indices)) if indices else pl.col(name)
        ).cast(pl.Float32)
        for name, indices in features.items()
    ]
    rows = pl.scan_csv(input) if input.endswith(".csv") else pl.scan_parquet(input)
    chances = booster.inplace_predict(rows.select(columns).collect().to_numpy(order="c"))
    found = {"prediction": (chances > 0.5).astype(int), "probability_0": 1 - chances}
    pl.DataFrame(found | {"probability_1": chances}).write_parquet(output)


def serve(model: Path) -> None:
    """At its best: no validation, no thread pool, no encoder, and uvloop with httptools."""
    import pandas as pd
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse

    (booster, features), app = load(model), FastAPI()
    booster.set_param({"nthread": 1})

    @app.post("/predict")
    async def predict(request: Request) -> Any:
        rows = pd.DataFrame((await request.json())["rows"], columns=list(features))
        for name, indices in features.items():
            if indices:
                rows[name] = [indices.get(word, len(indices)) for word in rows[name]]
        chances = booster.inplace_predict(rows.to_numpy("float32")).tolist()
        found = [
            {"prediction": int(chance > 0.5), "probability_0": 1 - chance, "probability_1": chance}
            for chance in chances
        ]
        return JSONResponse({"predictions": found})

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    (serve if sys.argv[1] == "server" else score_file)(Path(sys.argv[2]), *sys.argv[3:])
