"""Freezes what a release writes, for test_releases.py. Run it with that release's own Python:

    python tests/compatibility/freeze.py /srv/shop tests/compatibility/<commit>.tar.xz

The folder must be empty. Its path ends up in the outputs, which the tests then open elsewhere.
"""

import json
import subprocess
import sys
import tarfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
from surface import config_keys, flags, printed, signatures

from fullcount.cli import main

ROWS = 600
MODULE = """
import tensorflow as tf
import tensorflow_transform as tft


def preprocessing_fn(inputs):
    return {
        "bought": inputs["bought"],
        "price": tft.bucketize(tf.cast(inputs["price"], tf.float32), 8),
        "visits": tft.scale_to_z_score(inputs["visits"]),
        "town": tft.compute_and_apply_vocabulary(inputs["town"], vocab_filename="towns"),
    }
"""
SCRIPT = """
from pathlib import Path

from tfx import v1 as tfx

from fullcount.components import ExampleGen, StatisticsGen, Trainer, Transform

here = Path(__file__).parent
rows = ExampleGen(input_base=str(here / "data"))
examples = rows.outputs["examples"]
statistics = StatisticsGen(examples=examples)
schema = tfx.components.SchemaGen(statistics=statistics.outputs["statistics"])
transform = Transform(examples, schema.outputs["schema"], module_file=str(here / "shop.py"))
trainer = Trainer(
    examples=transform.outputs["transformed_examples"],
    transform_graph=transform.outputs["transform_graph"],
    label="bought",
    trees=3,
)
store = tfx.orchestration.metadata.sqlite_metadata_connection_config
tfx.orchestration.LocalDagRunner().run(
    tfx.dsl.Pipeline(
        pipeline_name="script",
        pipeline_root=str(here / "script"),
        metadata_connection_config=store(str(here / "script" / "metadata.sqlite")),
        components=[rows, statistics, schema, transform, trainer],
        beam_pipeline_args=["--runner=FnApiRunner"],
    )
)
"""


def write_data(folder):
    random = np.random.default_rng(0)
    price, town = random.gamma(2, 20, ROWS).round(2), random.zipf(1.5, ROWS) % 300
    bought = (price / 40 + town % 3 + random.normal(size=ROWS) < 2).astype(int)
    towns, visits = np.char.add("town", town.astype(str)), random.integers(10, 99, ROWS)
    rows = pd.DataFrame({"visits": visits, "price": price, "town": towns, "bought": bought})
    for name in ("data", "typed"):
        (folder / name).mkdir()
    rows.to_csv(folder / "data" / "shop.csv", index=False)
    # Times, booleans and decimals, as text and in their own types.
    at = pd.Timestamp("2024-03-13", tz="UTC") + pd.to_timedelta(rows.visits % 5, "h")
    rows = rows.assign(id=range(ROWS), at=at, cheap=price < 30)
    rows = rows.assign(grade=(rows.visits // 10).map(Decimal), cheap_text=rows.cheap.map(str))
    rows = rows.assign(at_text=at.dt.strftime("%d/%m/%Y %H:%M")).drop(columns=["price", "visits"])
    rows.to_parquet(folder / "typed" / "a.parquet", coerce_timestamps="ms")
    (folder / "shop.py").write_text(MODULE)
    (folder / "script.py").write_text(SCRIPT)


def write_config(folder, name, data="data", trainer=(), **sections):
    trainer = {"label": "bought", "trees": 3, **dict(trainer)}
    config = {"name": name, "input": {"path": data}, "trainer": trainer, "output": name}
    (folder / f"{name}.yaml").write_text(json.dumps(config | sections))
    return folder / f"{name}.yaml"


def run_gated(folder):
    """A run that is cleaned, one that is promoted, a better one, and one that the gate stops."""

    def config(trees, least_auc=0.5):
        evaluation = {"slices": ["cheap"], "gate": {"auc": {"min": least_auc}}}
        sections = {"features": "auto", "evaluation": evaluation, "push": {"to": "serving"}}
        return write_config(folder, "gated", "typed", {"trees": trees}, **sections)

    for run_id, trees in {"cleaned": 1, "dropped": 2, "promoted": 3, "blessed": 4}.items():
        printed("run", config(trees), "--run-id", run_id)
    printed("clean", config(4), "--keep", 2)
    assert main(["run", str(config(5, least_auc=0.999)), "--run-id", "stopped"]) == 2
    printed("promote", config(3), "--run", "promoted")


def describe(config):
    data = config.parent / json.loads(config.read_text())["input"]["path"]
    printed("predict", config, data, "--to", config.with_suffix(".csv"))
    return {name: json.loads(printed(name, config, "--json")) for name in ("runs", "lineage")}


def freeze(folder, archive):
    write_data(folder)
    keys = config_keys()
    module = {"module_file": "shop.py", "statistics": False}
    configs = [
        write_config(folder, "module", transform=module),
        write_config(folder, "plain", "typed"),
    ]
    if "features" in keys:
        in_windows = {"method": "windows", "window_rows": 200}
        configs.append(write_config(folder, "windows", trainer=in_windows, features="auto"))
    for config in configs * 2:  # A repeated run is stored in another way.
        printed("run", config)
    if "push.to" in keys:
        run_gated(folder)
    subprocess.run([sys.executable, folder / "script.py"], check=True)
    write_config(folder, "script", transform=module)
    said = {config.stem: describe(config) for config in sorted(folder.glob("*.yaml"))}
    said |= {"folder": str(folder), "signatures": signatures(), "flags": flags(), "keys": keys}
    (folder / "said.json").write_text(json.dumps(said))
    with tarfile.open(archive, "w:xz") as files:
        # These two only save time, and name files of the machine that froze them.
        skipped = ("__pycache__", "digests.json")
        files.add(folder, ".", filter=lambda file: None if file.name.endswith(skipped) else file)


if __name__ == "__main__":
    freeze(*map(Path, sys.argv[1:]))
