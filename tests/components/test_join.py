"""OutcomeGen and Join in a TFX pipeline."""

import pandas as pd
from tfx import v1 as tfx

from fullcount import Parallelism
from fullcount.components import Join, OutcomeGen
from tests.related.support import assert_same, examples_of, run, write
from tests.related.test_outcome import config, orders


def test_the_components_make_a_configs_rows_and_tfx_notices_new_events(tmp_path):
    settings = config()
    table = {"path": str(tmp_path / "orders.parquet"), "by": "who", "windows": ["7d"]}
    settings["tables"]["orders"] |= table
    rows = OutcomeGen(settings["tables"], settings["outcome"], "y")
    store = tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{tmp_path}/m.sqlite")
    steps = [rows, Join(rows.outputs["examples"], settings["tables"])]
    flags = Parallelism(1).to_beam_args()
    pipeline = tfx.dsl.Pipeline("t", f"{tmp_path}/root", store, steps, True, flags)
    for days in (60, 70):
        write(tmp_path, {"orders": orders(days)})
        tfx.orchestration.LocalDagRunner().run(pipeline)
    joined = max((tmp_path / "root/Join/examples").iterdir())
    ours = pd.concat([pd.read_parquet(joined / f"Split-{name}") for name in ("eval", "train")])
    assert_same(ours, examples_of(run(tmp_path, settings, "Join")).drop(columns="split"))
