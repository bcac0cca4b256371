"""Our own trees, against XGBoost's own."""

import json
import re
import shutil
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st

from fullcount import InputError, Parallelism
from fullcount.errors import FullDisk
from fullcount.model.histogram_trees import counters, histograms, pages, passes
from fullcount.model.histogram_trees.bins import Bins
from fullcount.model.histogram_trees.growth import TreeGrower
from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.training import boosting, growth, loading, matrices, memory, row_copy
from fullcount.model.training.labelled_rows import LabelledRows
from fullcount.model.training.row_copy import CopyWriter
from tests.model.test_trees import model_bytes, predictions, schema_of

CATEGORIES = {"few": 2, "shop": 12, "town": 90}
NUMBERS = [f"n{number}" for number in range(7)]
FEATURES = sorted([*CATEGORIES, *NUMBERS])
OBJECTIVES = [
    "binary:logistic",
    "multi:softprob",
    "reg:squarederror",
    "count:poisson",
    "reg:tweedie",
]
SAMPLING = {"subsample": 0.7, "colsample_bytree": 0.8, "colsample_bynode": 0.6}


def rows_for(objective, count=4000, seed=0):
    """A number has under 256 values, so that any two ways to bin it agree."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(count, 7)).round(1), columns=NUMBERS)
    for name, size in CATEGORIES.items():
        table[name] = random.integers(-1, size, count)
    gaps = random.random((count, 3)) < [0.1, 0.3, 0.5]
    score = table.n0 + np.sin(table.shop * 2.3) + np.cos(table.town) / 2 + table.few * table.n5 / 2
    score += gaps @ [0.5, -1, 1] + table.n1 * table.n6 / 2 + random.normal(size=count)
    table[NUMBERS[:3]] = table[NUMBERS[:3]].mask(gaps)
    labels = [score > 0, np.digitize(score, [-1, 0, 2]), score, random.poisson(np.exp(score / 2))]
    labels.append(labels[-1] * random.gamma(2, size=count))
    label = np.asarray(labels[OBJECTIVES.index(objective)], float)
    return table.assign(label=label, weight=random.exponential(size=count))


def matrix_of(table, weighted=True):
    features = table[FEATURES].copy()
    for name, size in CATEGORIES.items():
        features[name] = features[name].replace(-1, size)
    kinds = ["c" if name in CATEGORIES else "q" for name in FEATURES]
    return xgboost.DMatrix(
        features.to_numpy(np.float32),
        table.label,
        weight=table.weight if weighted else None,
        feature_names=FEATURES,
        feature_types=kinds,
        enable_categorical=True,
    )


@pytest.fixture
def stream(write_examples, train):
    def run(table, new=None, format="parquet", **options):
        splits = {"train": table, "eval": table[:500] if new is None else new}
        splits = {name: pa.Table.from_pandas(split, None, False) for name, split in splits.items()}
        uri, schema = write_examples(splits, format, 3), schema_of(splits["train"], CATEGORIES)
        return train(uri, schema, **{"method": "streaming", "weight": "weight", **options})

    return run


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_ROWS", (8, 504))


def trees_of(model):
    return json.loads(model)["learner"]["gradient_booster"]["model"]["trees"]


def assert_same_trees(job, expected, rows):
    """Of two splits that part the rows alike, either may win, so the rows' fates are compared."""
    streamed_model = xgboost.Booster(model_file=bytearray(model_bytes(job)))
    margins = [booster.predict(rows, output_margin=True) for booster in (streamed_model, expected)]
    np.testing.assert_allclose(*margins, atol=2e-5)
    pairs = list(zip(trees_of(model_bytes(job)), trees_of(expected.save_raw("json")), strict=True))
    for key in "loss_changes", "sum_hessian":
        for ours, theirs in pairs:
            np.testing.assert_allclose(sorted(ours[key]), sorted(theirs[key]), 1e-3, 1e-3)
    for key in "split_indices", "left_children", "parents", "categories":
        assert np.mean([ours[key] == theirs[key] for ours, theirs in pairs]) > 0.5, key


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 4},
        {"max_depth": 5, "learning_rate": 0.1, "lambda": 7, "min_child_weight": 9, "gamma": 2},
        {"max_depth": 3, "reg_alpha": 2.5, "max_cat_to_onehot": 20, "max_cat_threshold": 8},
        # Under a constraint, XGBoost has one more split for missing values. These have none.
        {"max_depth": 4, "monotone_constraints": {"n4": 1, "n3": -1, "n5": 1}},
    ],
)
def test_the_trees_are_xgboosts(stream, objective, params):
    table, params = rows_for(objective), {"objective": objective, **params}
    job, _, report = stream(table, trees=6, params=params)
    classes = {"num_class": 4} if objective == "multi:softprob" else {}
    assert_same_trees(job, xgboost.train(params | classes, matrix_of(table), 6), matrix_of(table))
    assert (report["method"], report["train_rows_used"]) == ("streaming", len(table))


@pytest.mark.parametrize("objective", OBJECTIVES[1:3])
def test_a_base_model_is_continued_as_xgboost_would(stream, objective):
    table, params = rows_for(objective), {"objective": objective, "max_depth": 3}
    first = stream(rows_for(objective, seed=1), method="memory", params=params, trees=3)[0]
    job = stream(table, params=params, trees=4, base_model=first.model_dir)[0]
    base = xgboost.Booster(model_file=bytearray(model_bytes(first)))
    classes = {"num_class": 4} if objective == "multi:softprob" else {}
    expected = xgboost.train(params | classes, matrix_of(table), 4, xgb_model=base)
    assert_same_trees(job, expected, matrix_of(table))


def test_early_stopping_keeps_xgboosts_round(stream):
    table = rows_for(OBJECTIVES[0], 3000)
    params = {"objective": OBJECTIVES[0], "max_depth": 2, "eta": 0.5, "eval_metric": "auc"}
    ours, theirs = (
        stream(table, method=method, trees=200, early_stopping=4, params=params)[2]
        for method in ("streaming", "external")
    )
    assert ours["trees"] == theirs["trees"] < 100 and ours["learner"] != theirs["learner"]
    assert ours["learning_curve"]["auc"] == pytest.approx(theirs["learning_curve"]["auc"], abs=1e-4)


def test_sampling_takes_its_shares_and_follows_the_seed(stream):
    table = rows_for(OBJECTIVES[2]).drop(columns="weight")
    params = {"subsample": 0.25, "colsample_bytree": 0.5, "colsample_bylevel": 0.4}
    first, second = (
        trees_of(model_bytes(stream(table, weight=None, params=params, seed=seed)[0]))
        for seed in (0, 1)
    )
    covers = [tree["sum_hessian"][0] for tree in first]
    assert covers == pytest.approx([1000] * 10, rel=0.1) and len(set(covers)) > 5
    used = [
        {
            feature
            for feature, left in zip(t["split_indices"], t["left_children"], strict=True)
            if left > 0
        }
        for t in first
    ]
    assert max(map(len, used)) == 5 and len(set().union(*used)) > 7
    assert all(len(set(tree["split_indices"][3:7])) <= 3 for tree in first)
    assert first != second


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_workers_budget_and_pages_do_not_change_a_byte(stream, monkeypatch, objective):
    table, options = (
        rows_for(objective),
        {"trees": 4, "params": {"objective": objective} | SAMPLING},
    )
    usual = stream(table, **options)
    monkeypatch.setattr(pages, "_PAGE_ROWS", (8, 1000))
    monkeypatch.setattr(growth, "room_beside_libraries", lambda _: 2_000_000)  # Few nodes a pass.
    other = stream(table, parallelism=Parallelism(workers=3, memory="1GB"), **options)
    assert model_bytes(usual[0]) == model_bytes(other[0]) and usual[2] == other[2]


@pytest.mark.parametrize("method", ["streaming", "memory"])
def test_the_classes_start_from_the_same_margins_on_any_number_of_threads(stream, method):
    for rows in range(300, 305):
        table, options = rows_for("multi:softprob", rows), {"trees": 1, "method": method}
        one, two = (stream(table, parallelism=Parallelism(n), **options)[0] for n in (1, 2))
        assert model_bytes(one) == model_bytes(two)


@pytest.mark.parametrize("objective", OBJECTIVES[1:])
def test_a_kill_or_forgotten_pages_give_the_same_model(stream, monkeypatch, tmp_path, objective):
    table, options = (
        rows_for(objective),
        {"trees": 5, "params": {"objective": objective} | SAMPLING},
    )
    undisturbed, run, seen = stream(table, **options), passes.PageWorker.run, []

    def troubled(page_worker, request, *others):
        seen.append(request.rounds)
        if len(seen) % 4 == 0 and page_worker._seen:
            page_worker._seen.popitem()
        sums = run(page_worker, request, *others)
        if request.rounds == 3 and seen.count(3) == 2:
            raise KeyboardInterrupt
        return sums

    monkeypatch.setattr(passes.PageWorker, "run", troubled)
    monkeypatch.setattr(boosting, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(boosting, "time", types.SimpleNamespace(monotonic=lambda: 0))
    with pytest.raises(KeyboardInterrupt):
        stream(table, work_dir=tmp_path / "kept", **options)
    before = len(seen)
    resumed = stream(table, work_dir=tmp_path / "kept", **options)
    assert seen[before] == 3
    assert model_bytes(resumed[0]) == model_bytes(undisturbed[0]) and resumed[2] == undisturbed[2]


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
@pytest.mark.parametrize("objective", OBJECTIVES[1:3])
def test_only_a_sample_is_copied_and_every_row_is_scored(stream, monkeypatch, objective, format):
    monkeypatch.setattr(matrices, "_SAMPLE_ROWS", (200, 200))
    table, new = rows_for(objective, 20_000), rows_for(objective, 3000, 1)
    table.loc[table.index % 4 > 0, "label"] = np.nan
    job, counts, report = stream(table, new, format, params={"max_depth": 3})
    assert (counts.rows_in, counts.rows_out, report["eval_rows"]) == (23_000, 8000, 3000)
    copied = sum(path.stat().st_size for path in job.work_dir.glob("sample-*-1/0*"))
    assert 125 < copied / (4 * len(FEATURES) + 12) < 225
    booster = xgboost.Booster(model_file=bytearray(model_bytes(job)))
    scores = predictions(job).filter(like="probability" if "multi" in objective else "prediction")
    np.testing.assert_array_equal(scores.squeeze(), booster.predict(matrix_of(new)))
    assert list(predictions(job).label) == pytest.approx(list(new.label))


@pytest.mark.slow
def test_auto_streams_what_does_not_fit(stream, monkeypatch, caplog):
    table = rows_for(OBJECTIVES[1])
    monkeypatch.setattr(memory, "room_in", lambda *_: 300_000)  # Enough for one class.
    job, _, report = stream(table, method="auto")
    assert report["method"] == "streaming" and not (job.work_dir / "rows").exists()
    assert model_bytes(job) == model_bytes(stream(table)[0])
    assert "The pages need 0.2 MB of disk" in caplog.text


def test_what_neither_streams_nor_fits_is_refused_before_any_copy(stream, monkeypatch, tmp_path):
    table, options = rows_for(OBJECTIVES[0]), {"method": "auto", "params": {"max_leaves": 9}}
    monkeypatch.setattr(memory, "room_in", lambda budget, taken=0: budget // 40_000)
    message = r"params.max_leaves: .* 4,000 rows .* of 4 GB\. .* to (\d+GB), or .*external"
    with pytest.raises(InputError, match=message) as refusal:
        stream(table, **options)
    assert not list(tmp_path.glob("run*/work/rows"))
    enough = Parallelism(1, re.search(message, str(refusal.value))[1])
    assert stream(table, parallelism=enough, **options)[2]["learner"] == "xgboost"
    table.loc[table.index % 8 > 0, "label"] = np.nan  # Rows without a label take no memory.
    assert stream(table, **options)[2]["train_rows_used"] == 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"max_leaves": 8}}, "max_leaves.*`memory` or `external`"),
        ({"params": {"objective": "reg:gamma"}}, "the objective 'reg:gamma'"),
        ({"params": {"max_bin": 257}}, "max_bin outside 2 to 256"),
        ({"params": {"max_depth": 0}}, "max_depth outside 1 to 15"),
        ({"tune": {"ranges": {"max_delta_step": [0, 1]}}}, "tune.ranges: .* max_delta_step"),
        ({"max_categories": 256}, "max_categories: streaming"),
        ({"params": {"objective": "count:poisson"}}, "count:poisson needs counts"),
        ({"params": {"objective": "reg:tweedie"}}, "reg:tweedie needs amounts"),
        ({"params": {"monotone_constraints": {"shop": 1}}}, "'shop', whose categories have no"),
        ({"trees": 300, "params": {"eta": 9}}, "the gradients overflowed in round"),
    ],
)
def test_what_streaming_cannot_do_is_refused_by_name(stream, options, message):
    with pytest.raises(InputError, match=message):
        stream(rows_for(OBJECTIVES[2], 100), **options)


def test_too_little_disk_is_refused_before_a_page_is_written(stream, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    with pytest.raises(FullDisk, match=r"0\.1 MB for the trees' pages"):
        stream(rows_for(OBJECTIVES[0]))
    assert not list(tmp_path.glob("run*/work/binned/*/*"))


def booster_of(job):
    return xgboost.Booster(model_file=bytearray(model_bytes(job)))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.slow
def test_narrow_sums_are_exact_and_as_good_as_wide_ones(stream, monkeypatch, objective):
    table, options = rows_for(objective), {"trees": 6, "params": {"objective": objective}}
    table.loc[::500, "weight"] = 1000  # These do not fit a narrow sum.
    wide = stream(table, **options)[2]["learning_curve"]
    monkeypatch.setattr(histograms, "_FEWEST_NARROW_CELLS", 0)
    job, _, report = stream(table, **options)
    for name, values in report["learning_curve"].items():
        assert values == pytest.approx(wide[name], rel=0.03)
    monkeypatch.setattr(counters, "_HALF_WORD", 0)  # Widens the sums after every page.
    other = stream(table, parallelism=Parallelism(workers=3), **options)[0]
    assert model_bytes(job) == model_bytes(other)


@pytest.mark.parametrize("half_word", [2**31, 0])
def test_threads_that_share_counters_give_the_same_trees(stream, monkeypatch, half_word):
    table = rows_for(OBJECTIVES[0])
    table.loc[::500, "weight"] = 1000  # These do not fit a narrow sum.
    monkeypatch.setattr(histograms, "_FEWEST_NARROW_CELLS", 0)
    monkeypatch.setattr(pages, "_PAGE_ROWS", (8, 200))
    alone = stream(table, parallelism=Parallelism(workers=1))[0]
    monkeypatch.setattr(counters, "_HALF_WORD", half_word)
    monkeypatch.setattr(counters, "_WORDS_A_THREAD", 1)
    threads, create = [], counters.Counters
    monkeypatch.setattr(passes, "Counters", lambda *a: threads.append(a[-1]) or create(*a))
    together = stream(table, parallelism=Parallelism(workers=5))[0]
    assert max(threads) > 1 and len(threads) > 1
    assert model_bytes(together) == model_bytes(alone)


def test_the_default_has_the_same_bytes_in_memory_and_on_disk(stream, monkeypatch):
    monkeypatch.setattr(loading, "_FEWEST_ROWS", 1000)
    monkeypatch.setattr(pages, "_PAGE_ROWS", (8, 9000))
    table, results = rows_for(OBJECTIVES[0], 80_000), {}
    for room in 10**9, 3 * 10**6, 0:
        monkeypatch.setattr(growth, "room_beside_libraries", lambda _, room=room: room)
        job, _, report = stream(table, method="auto", trees=2, params=SAMPLING)
        assert report["learner"] == "fullcount" and not (job.work_dir / "rows").exists()
        results.setdefault(model_bytes(job), []).append(report["method"])
    assert list(results.values()) == [["memory", "streaming", "streaming"]]
    assert stream(table[:999], method="auto")[2]["learner"] == "xgboost"


def test_pages_make_way_for_the_growing_model(stream, monkeypatch):
    monkeypatch.setattr(loading, "_FEWEST_ROWS", 1000)
    monkeypatch.setattr(pages, "_PAGE_ROWS", (8, 500))
    monkeypatch.setattr(growth, "room_beside_libraries", lambda _: 10**9)
    table, options = rows_for("multi:softprob"), {"trees": 6, "params": {"max_depth": 2}}
    on_disk, run, kept = stream(table, **options)[0], passes.PageWorker.run, []
    room = 4000 * (12 + 4 * 8 + len(FEATURES))

    def counting(page_worker, *arguments):
        page_worker._room = room
        sums = run(page_worker, *arguments)
        kept.append(len(page_worker._kept))
        return sums

    monkeypatch.setattr(passes.PageWorker, "run", counting)
    monkeypatch.setattr(passes, "_HELD_NODE_BYTES", room // 100)
    assert model_bytes(stream(table, method="auto", **options)[0]) == model_bytes(on_disk)
    assert kept == sorted(kept, reverse=True) and len(set(kept)) > 3 and not kept[-1]


def test_a_model_that_cannot_fit_is_refused_after_its_first_round(stream, monkeypatch):
    table, budget = rows_for("multi:softprob"), Parallelism(memory="1GB")
    monkeypatch.setattr(memory, "_TREE_BYTES", 10**7)
    assert stream(table, parallelism=budget, trees=12)[2]["trees"] == 12
    rounds, grow = [], TreeGrower.grow
    monkeypatch.setattr(TreeGrower, "grow", lambda *given: rounds.append(1) or grow(*given))
    with pytest.raises(InputError, match=r"4 classes.* 14 of up to 100 rounds.*memory` to 5GB"):
        stream(table, parallelism=budget, trees=100)
    assert len(rounds) == 1
    stopping = {"trees": 100, "early_stopping": 1, "params": {"eta": 1}}
    assert stream(table, parallelism=budget, **stopping)[2]["trees"] < 12


@pytest.mark.parametrize("objective", OBJECTIVES[:3])
def test_a_large_eval_is_decoded_once_and_still_gives_the_curve(stream, monkeypatch, objective):
    table, options = rows_for(objective), {"trees": 4, "params": {"objective": objective}}
    table["label"] *= 1e12 if objective == "reg:squarederror" else 1  # It trains on scaled labels.
    watched = stream(table, table, **options)[2]
    monkeypatch.setattr(matrices, "_CURVE_ROWS", 3999)
    monkeypatch.setattr(row_copy, "_SAMPLE_SHARE", 4000 / 3999)
    monkeypatch.setattr("fullcount.model.histogram_trees.curve.watched_rows", lambda *_: 4000)
    encoded, features = [], LabelledRows.features

    def note_eval(rows, *how):
        encoded.extend([len(rows.labels)] * (not rows.unit.is_train))
        return features(rows, *how)

    monkeypatch.setattr(LabelledRows, "features", note_eval)
    assert stream(table, table, **options)[2] == watched and sum(encoded) == 4000


def test_fewer_rows_of_many_classes_are_watched_and_scored_at_once(stream, monkeypatch):
    monkeypatch.setattr(matrices, "_WATCHED_MARGINS", 4000)
    monkeypatch.setattr(matrices, "_SAMPLE_ROWS", (1000, 1000))
    monkeypatch.setattr("fullcount.evaluation.eval_predictions.CHUNK_BYTES", 4 * 8000)
    assert matrices.watched_rows(len(FEATURES), 40, stops_early=True) == 100
    sizes, write = [], CopyWriter.write

    def note_scores(writer, rows, numbers):
        sizes.extend([len(numbers)] * (numbers.shape[1] == 40))
        write(writer, rows, numbers)

    monkeypatch.setattr(CopyWriter, "write", note_scores)
    table = rows_for("multi:softprob").assign(label=[f"c{row % 40}" for row in range(4000)])
    stream(table, table, trees=1, params={"max_depth": 1})
    assert sum(sizes) == 4000 and max(sizes) * 40 <= 8000


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("weight", [None, "weight"])
def test_a_leaf_is_the_quantile_of_its_residuals(stream, share, weight):
    table = rows_for(OBJECTIVES[2])
    params = {"objective": "reg:quantileerror", "quantile_alpha": share}
    params = {"objective": "reg:absoluteerror"} if share == 0.5 else params
    params |= {"max_depth": 3, "eta": 0.5}
    job = stream(table if weight else table.drop(columns="weight"), weight=weight, params=params)[0]
    booster, rows = booster_of(job), matrix_of(table, bool(weight))
    weights = table.weight if weight else pd.Series(1.0, table.index)
    before, after = (booster.predict(rows, iteration_range=(0, end)) for end in (9, 10))
    for _, leaf in table.groupby(booster.predict(rows, pred_leaf=True)[:, 9]):
        residuals = (leaf.label - before[leaf.index]).sort_values()
        is_reached = weights[residuals.index].cumsum() >= share * weights[leaf.index].sum() - 1e-9
        step = (after - before)[leaf.index[0]]
        assert step == pytest.approx(0.5 * residuals[is_reached].iloc[0], abs=1e-5)

    def pinball(model):
        errors = table.label - model.predict(rows)
        return np.average(np.maximum(share * errors, (share - 1) * errors), weights=weights)

    assert pinball(booster) < 1.02 * pinball(xgboost.train(params, rows, 10))


@pytest.mark.parametrize("objective", ["reg:squarederror", "reg:absoluteerror"])
def test_predictions_follow_the_monotone_constraints(stream, objective):
    table = rows_for(OBJECTIVES[2])
    params = {"objective": objective, "monotone_constraints": {"n1": 1, "n6": -1}}
    method = "auto" if "absolute" in objective else "streaming"
    booster = booster_of(stream(table, method=method, params=params, trees=20)[0])
    for name, direction in params["monotone_constraints"].items():
        swept = [matrix_of(table[:300].assign(**{name: x})) for x in np.arange(-3, 3, 0.1)]
        steps = direction * np.diff([booster.predict(rows) for rows in swept], axis=0)
        assert steps.min() >= 0 and steps.max() > 0


def test_a_flag_that_the_sample_lacks_is_learned(stream, monkeypatch):
    monkeypatch.setattr(matrices, "_SAMPLE_ROWS", (20, 20))
    table = rows_for(OBJECTIVES[2]).assign(n3=0.0, weight=1.0)
    table.loc[100:104, ["n3", "label"]] = 1.0, 50.0
    predicted = booster_of(stream(table)[0]).predict(matrix_of(table))
    assert predicted[100:105].min() > 30 > np.delete(predicted, range(100, 105)).max()


@pytest.mark.parametrize("method", ["streaming", "external"])
@pytest.mark.parametrize("scale", [1e-9, 1.0])
def test_rare_amounts_are_told_from_zero_if_the_sample_lacks_the_lowest(
    stream, monkeypatch, method, scale
):
    monkeypatch.setattr(matrices, "_SAMPLE_ROWS", (300, 300))
    monkeypatch.setattr(matrices, "ENOUGH_ROWS", 300)
    table = rows_for(OBJECTIVES[2]).assign(n3=0.0, weight=1.0, label=0.0)
    rare = table.index[7::40]
    table.loc[rare, "n3"] = scale * np.arange(1, len(rare) + 1)
    table.loc[rare, "label"] = 1.0
    predicted = booster_of(stream(table, method=method)[0]).predict(matrix_of(table))
    assert predicted[rare].min() > 0.5 > np.delete(predicted, rare).max()


@given(st.integers(0, 99), st.lists(st.sampled_from([1, 2, 5, 255, 4000]), min_size=1, max_size=9))
def test_a_rows_bytes_give_the_bin_of_each_of_its_values(seed, sizes):
    random = np.random.default_rng(seed)
    values = np.array([random.choice(random.standard_cauchy(size), 3000) for size in sizes])
    values = np.vstack([values, random.integers(0, 4, 3000)]).astype(np.float32)
    values[:-1, : seed % 2 * 100] = np.nan
    features = FeatureSet([Feature("numbers", len(sizes)), Feature("category", categories=3)])
    bins = Bins.of(values, features, 256, is_whole=True)
    codes = bins.packed(values).T.copy().view(np.uint8)
    found = [
        bins.layout.bins_by_code[at][codes[:, column]]
        for at, column in enumerate(bins.layout.columns)
    ]
    assert found.pop().tolist() == values[-1].tolist()
    for numbers, ends, count, places in zip(values, bins.ends, bins.counts, found, strict=False):
        assert places.tolist() == ends[:count].searchsorted(numbers, "right").tolist()
        distinct = len(np.unique(numbers[~np.isnan(numbers)]))
        assert count == distinct if distinct < 256 else 250 <= count < 256


@pytest.mark.tfx
@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(2, 4))
def test_a_lost_workers_shards_go_to_the_others(sizes, workers):
    from fullcount.model.histogram_trees.on_dask import assign_shards

    shards = [types.SimpleNamespace(key=at, size_in_rows=size) for at, size in enumerate(sizes)]
    before = assign_shards(shards, dict.fromkeys("abcd"[:workers], 1), {})
    after = assign_shards(shards, dict.fromkeys("bcd"[: workers - 1], 1), before)
    assert sorted(shard.key for assigned in after.values() for shard in assigned) == list(
        range(len(sizes))
    )
    loads = [sum(shard.size_in_rows for shard in assigned) for assigned in after.values()]
    assert max(loads) <= 1.1 * sum(sizes) / len(after) + max(sizes)
