"""The sums, the ranking and the metrics, against scikit-learn and simulation."""

import numpy as np
import pytest
from sklearn import calibration, metrics

from fullcount.evaluation import ranking
from fullcount.evaluation.metrics import MetricSpec, figures_of
from fullcount.model.target import Target
from tests.evaluation.support import expected_metrics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def draw(random, rows, classes, digits=None):
    """Labels that follow the scores, so that those are calibrated."""
    if not classes:
        scores = 1e6 + random.normal(size=rows)
        return scores + random.normal(0.1, 0.7, rows), scores
    odds = np.exp(random.normal(size=(rows, classes)) + np.arange(classes) / 3)
    odds = odds if digits is None else odds.round(digits) + 0.5
    scores = (odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)
    return (scores.cumsum(axis=1)[:, :-1] < random.random((rows, 1))).sum(axis=1), scores


def figures(folder, labels, scores, weights, slices, parts=1):
    classes = scores.shape[1] if scores.ndim == 2 else 0
    measure = MetricSpec(
        int(slices.max(initial=0)) + 1, Target("y", range(classes)), center=float(labels[0])
    )
    sums, runs = measure.zeros(), {ranked: [] for ranked in measure.ranked}
    with (folder / "runs").open("wb") as file:
        for rows in np.array_split(np.arange(len(labels)), parts):
            row_arrays = weights[rows].astype(np.float32), slices[rows].astype(np.uint32)
            measure.add(sums, labels[rows], scores[rows], *row_arrays)
            for ranked in runs:
                runs[ranked].append(ranking.Run(folder / "runs", file.tell(), len(rows)))
                hits = labels[rows] == ranked
                ranking.sorted_records(scores[rows, ranked], hits, *row_arrays).tofile(file)
    sizes = {"slicings": slices.shape[1], "slices": measure.slices}
    units = [
        ranking.RankingUnit("", "", 0, runs=class_runs, totals=totals, **sizes)
        for ranked, class_runs in runs.items()
        for totals in [(weights[labels == ranked].sum(), weights[labels != ranked].sum())]
    ]
    return figures_of(measure, sums, [ranking.rank(unit).value for unit in units])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [0, 2, 3, 7])
def test_every_metric_is_scikit_learns_on_each_slice(tmp_path, monkeypatch, classes, seed):
    monkeypatch.setattr(ranking, "_MERGED_ROWS", 64)
    monkeypatch.setattr(ranking, "_LEAST_HEAD_ROWS", 4)
    random, rows = np.random.default_rng(seed), 1500
    labels, scores = draw(random, rows, classes, digits=[None, 0, 1, -2][seed])
    if seed == 2:  # Runs that do not overlap.
        order = np.argsort(scores.reshape(rows, -1)[:, -1])
        labels, scores = labels[order], scores[order]
    weights = random.integers(0, 40, rows) / 8 if seed else np.ones(rows)
    weights[:3] = 1
    by_size = np.minimum(random.geometric(0.5, rows), 5)
    by_label = np.where(labels == labels[0], 6, np.where(labels == labels.max(), 7, 8))
    slices = np.column_stack([by_size, by_label, np.where(np.arange(rows) == 1, 9, 10)])
    by_slice = figures(tmp_path, labels, scores, weights, slices, parts=1 + 3 * seed)
    for number, result in enumerate(by_slice):
        chosen = (slices == number).any(axis=1) | (number == 0)
        assert result["rows"] == chosen.sum()
        if not weights[chosen].sum():
            assert result["metrics"] == {}
            continue
        arrays = labels[chosen], scores[chosen], weights[chosen]
        assert result["metrics"].pop("calibration_error") >= 0
        assert result["metrics"] == pytest.approx(expected_metrics(*arrays), rel=1e-7, abs=1e-9)
        for name, (low, high) in result["intervals"].items():
            assert low <= result["metrics"][name] <= high
        if classes:
            table = metrics.confusion_matrix(
                arrays[0], arrays[1].argmax(axis=1), labels=range(classes), sample_weight=arrays[2]
            )
            assert result["confusion"] == table.tolist()


def test_the_curves_are_scikit_learns(tmp_path):
    random = np.random.default_rng(0)
    labels, scores = draw(random, 20_000, 2, digits=1)
    weights = random.integers(1, 4, len(labels))
    (result,) = figures(tmp_path, labels, scores, weights, np.zeros((len(labels), 0)), parts=3)
    repeated = np.repeat(labels, weights), np.repeat(scores[:, 1].astype(float), weights)
    observed, predicted = calibration.calibration_curve(*repeated, n_bins=10)
    bins = {
        key: np.array([entry[key] for entry in result["calibration"]])
        for key in result["calibration"][0]
    }
    assert bins["observed"] == pytest.approx(observed)
    assert bins["predicted"] == pytest.approx(predicted)
    error = np.average(abs(observed - predicted), weights=bins["weight"])
    assert result["metrics"]["calibration_error"] == pytest.approx(error)
    points = np.column_stack(metrics.roc_curve(*repeated, drop_intermediate=False)[:2])
    assert all(abs(points - point).max(axis=1).min() < 1e-5 for point in result["roc"])
    assert metrics.auc(*np.array(result["roc"]).T) == pytest.approx(
        result["metrics"]["auc"], abs=1e-4
    )


@pytest.mark.parametrize("classes", [0, 2, 4])
def test_intervals_hold_the_true_value_about_as_often_as_they_say(tmp_path, classes):
    """Each slice is a sample of the same rows, all of which give the true value."""
    random, samples, rows = np.random.default_rng(1), 1000, 300
    labels, scores = draw(random, samples * rows, classes)
    weights, slices = random.gamma(3, size=len(labels)), np.arange(len(labels))[:, None] // rows + 1
    whole, *by_slice = figures(tmp_path, labels, scores, weights, slices)
    assert whole["intervals"].keys() == whole["metrics"].keys() - {"calibration_error"}
    for name in whole["intervals"]:
        low, high = np.array([result["intervals"][name] for result in by_slice]).T
        held = np.mean((low <= whole["metrics"][name]) & (whole["metrics"][name] <= high))
        assert 0.92 <= held <= (0.999 if "auc" in name else 0.975), name
