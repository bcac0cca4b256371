"""What the page carries, against pandas and NumPy."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import generate_statistics
from fullcount.cli import main
from fullcount.report import write_run_report
from fullcount.report.features import describe_splits
from tests.features.support import configure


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
    assert (x["std"], y["std"], y["infinite"]) == (1, "NaN", 1)
    assert main(["stats", str(data), "--html", str(data)]) == 2
    assert data.read_text().startswith("x,y")


def people(rows=400):
    """Every value that must stay out of a page has `secret` or 7777 in it."""
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "email": [f"secret{n}@example.org" for n in range(rows)],
            "faith": random.choice(["secret-a", "secret-b"], rows),
            "salary": random.integers(1, 4, rows) + 777700,
            "town": [f"secret O'Town {n}" if n % 20 == 0 else f"town{n % 3}" for n in range(rows)],
            "x": random.integers(0, 50, rows),
            "y": ["secret class", *random.choice(["stay", "leave"], rows - 1)],
        }
    )


def pinned(folder, **more):
    """A `validation` section under which `people` has findings that quote values."""
    (folder / "schema.pbtxt").write_text("""
        feature { name: "email" type: BYTES int_domain {} }
        feature { name: "faith" type: BYTES string_domain { value: "none" } }
        feature { name: "salary" type: INT int_domain { max: 5 } }
        feature { name: "town" type: BYTES string_domain { value: "town0" } }
        feature { name: "x" type: INT }
        feature { name: "y" type: BYTES }""")
    return {"schema": "schema.pbtxt", **more}


def shown_of(page):
    """Its text and its whole numbers, without the lineage's paths and digests."""
    contents = carried(page)
    for component in contents.get("run", {}).get("components", {}).values():
        del component["artifacts"]
    return re.sub(r"\.\d+|\d+-\w{4}", "", json.dumps({**contents, "lineage": None}))


@pytest.mark.parametrize(
    "sections",
    [
        {"features": {"x": "number", "town": "category", "faith": "ignore", "*": "ignore"}},
        {"trainer": {"exclude": ["faith"]}, "transform": {"exclude": ["salary"]}},
    ],
)
def test_a_page_has_no_value_of_an_ignored_column_or_of_one_row(tmp_path, capfd, sections):
    gate = {"accuracy": {"min": 1.1, "each_slice": True, "min_rows": 1}}
    evaluation = {"slices": ["faith", "town", "email"], "gate": gate}
    config = configure(
        tmp_path, people(), evaluation=evaluation, validation=pinned(tmp_path), **sections
    )
    assert main(["run", str(config), "--json"]) == 2
    summary = json.loads(capfd.readouterr().out)
    assert "secret" in json.dumps(summary["findings"]) and "secret" in summary["error"]
    run = carried(page := Path(summary["report"]))["run"]
    assert not re.search("secret|7777", shown_of(page))
    assert "town1 (~" in json.dumps(run["findings"])
    assert len(run["evaluation"]["slices"]) == len(summary["evaluation"]["slices"])
    assert {"town": "town1"} in (figures["slice"] for figures in run["evaluation"]["slices"])
    town = next(f for f in carried(page)["stages"][0]["features"] if f["name"] == "town")
    assert sorted(value for value, _ in town["top"]) == ["town0", "town1", "town2"]


def test_nor_has_that_of_a_run_that_ended_early_or_of_stats(tmp_path, capfd):
    endings = [
        {"validation": pinned(tmp_path, stop_on=["anomalies"])},
        {"input": {"derive": {"n": "email::INT"}}},
        {"features": {"faith": "ignore", "salry": "ignore"}},
    ]
    for sections in endings:
        features = {"features": {"faith": "ignore", "salary": "ignore"}}
        assert main(["run", str(configure(tmp_path, people(), **features | sections))]) == 2
    pages = list(tmp_path.rglob("reports/*.html"))
    assert len(pages) == 3 and "secret" in capfd.readouterr().err
    flags = ["--exclude=faith,salary", f"--html={tmp_path}/a.html"]
    assert main(["stats", str(tmp_path / "data"), *flags]) == 0
    for page in (*pages, tmp_path / "a.html"):
        assert not re.search("secret|7777", shown_of(page))


def test_text_that_one_row_repeats_in_a_list_is_still_one_rows(tmp_path):
    tags = [["once"] * 3, *[["often"]] * 9]
    assert described(tmp_path, train={"tags": tags})["tags"]["top"] == [("often", [9])]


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
