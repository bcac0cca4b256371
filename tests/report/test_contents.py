"""What the page carries, against pandas and NumPy."""

import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import generate_statistics
from fullcount.cli import main
from fullcount.report import write_run_report
from fullcount.report.features import describe_splits


def carried(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def described(folder, **splits):
    datasets = {}
    for split, columns in splits.items():
        pq.write_table(pa.table(columns), folder / f"{split}.parquet")
        datasets[split] = generate_statistics(folder / f"{split}.parquet").datasets[0]
    return {feature["name"]: feature for feature in describe_splits(datasets)["features"]}


NUMBERS = st.sampled_from([st.integers(-3, 8), st.integers(-500, 500), st.floats(-1e6, 1e6)])


@settings(max_examples=40)
@given(NUMBERS.flatmap(lambda n: st.tuples(*[st.lists(n, min_size=1, max_size=60)] * 2)))
def test_buckets_hold_the_counts_they_name_and_the_gap_is_never_overstated(tmp_path_factory, pair):
    train, other = map(np.array, pair)
    feature = described(tmp_path_factory.mktemp("x"), train={"x": train}, eval={"x": other})["x"]
    for values, buckets in zip((train, other), feature["histogram"]["buckets"], strict=True):
        below = np.cumsum([count for _, _, count in buckets])
        assert below == pytest.approx([(values <= high).sum() for _, high, _ in buckets])
        assert (buckets[0][0], buckets[-1][1]) == (values.min(), values.max())
    true_gap = max(abs((train <= x).mean() - (other <= x).mean()) for x in [*train, *other])
    assert feature["gap"] <= true_gap + 1e-9


def test_splits_are_compared_value_by_value(tmp_path):
    tail = np.r_[np.arange(99), 10**6]
    features = described(
        tmp_path,
        train={"city": ["Oslo"] * 99 + ["Bern"], "x": tail, "same": tail, "only": tail},
        eval={"city": ["Bern"] * 60 + [None] * 40, "x": tail + 50, "same": tail},
    )
    assert features["city"]["top"] == [("Oslo", [99, 0]), ("Bern", [1, 60])]
    assert [figures["missing"] for figures in features["city"]["figures"]] == [0, 40]
    assert [figures["missing"] for figures in features["only"]["figures"]] == [0, 100]
    assert features["same"]["gap"] == 0
    assert 0.35 < features["x"]["gap"] <= 0.5
    assert features["same"]["histogram"]["show"][1] < 200  # One outlier does not set the axis.


def test_stats_writes_a_page_and_never_over_its_input(tmp_path, capsys):
    data, page = tmp_path / "a.csv", tmp_path / "new" / "a.html"
    data.write_text("x,y\n1,inf\n3,2.5\n,\n")
    assert main(["stats", str(data), "--html", str(page)]) == 0
    contents = carried(page)
    assert contents["total"] == {"rows_in": 3, "rows_out": 2, "rows_dropped": {"blank": 1}}
    x, y = (feature["figures"][0] for feature in contents["stages"][0]["features"])
    assert (x["mean"], y["max"]) == (2, "∞")
    assert main(["stats", str(data), "--html", str(data)]) == 2
    assert data.read_text().startswith("x,y")


def test_artifacts_that_cannot_be_read_are_named(tmp_path):
    (tmp_path / "cut" / "Split-train").mkdir(parents=True)
    (tmp_path / "cut" / "Split-train" / "FeatureStats.pb").write_bytes(b"\x0a\xff")
    components = {
        "StatisticsGen": {"artifacts": {"statistics": str(tmp_path / "cut")}},
        "Transform": {"state": "failed"},
        "Trainer": {"artifacts": {"model": str(tmp_path / "gone")}},
    }
    write_run_report({"pipeline": "p", "components": components}, {}, tmp_path / "run.html")
    contents = carried(tmp_path / "run.html")
    assert [note.split("'")[0] for note in contents["notes"]] == ["StatisticsGen", "Trainer"]
    assert (contents["stages"], contents["model"]) == ([], None)


def test_writing_a_report_loads_no_large_library():
    code = "import sys, fullcount.report; print(*{'tfx', 'tensorflow', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
