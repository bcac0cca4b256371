"""A library's default model, trained on train.csv. It writes predictions of test.csv as ours does.

    python -m benchmarks.peers.learners LEARNER TABLE FOLDER TO

It runs in the environment of learners.lock.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.quality_tables import CLASSES, TABLES

# The names of the classes, if there are any, and a row of scores for each test row.
Scores = tuple[Any, Any]


def with_text_filled(*tables: Any) -> list[Any]:
    text = [name for name, kind in tables[0].dtypes.items() if kind.kind not in "biuf"]
    return [
        frame.fillna(dict.fromkeys(text, "")).astype(dict.fromkeys(text, object))
        for frame in tables
    ]


def _fitted_scores(model: Any, train: Any, labels: Any, test: Any, has_classes: bool) -> Scores:
    model.fit(train, labels)
    return (model.classes_, model.predict_proba(test)) if has_classes else ((), model.predict(test))


def by_catboost(train: Any, labels: Any, test: Any, has_classes: bool) -> Scores:
    import catboost

    train, test = with_text_filled(train, test)
    text = list(train.select_dtypes(object))
    learner = catboost.CatBoostClassifier if has_classes else catboost.CatBoostRegressor
    model = learner(cat_features=text, silent=True, allow_writing_files=False)
    return _fitted_scores(model, train, labels, test, has_classes)


def by_skrub(train: Any, labels: Any, test: Any, has_classes: bool) -> Scores:
    import skrub

    model = skrub.tabular_pipeline("classifier" if has_classes else "regressor")
    return _fitted_scores(model, train, labels, test, has_classes)


def by_ydf(train: Any, labels: Any, test: Any, has_classes: bool) -> Scores:
    import ydf

    train, test = with_text_filled(train, test)
    task = ydf.Task.CLASSIFICATION if has_classes else ydf.Task.REGRESSION
    learner = ydf.GradientBoostedTreesLearner(label=labels.name, task=task)
    model = learner.train(pd.concat([train, labels], axis=1), verbose=0)
    scores = model.predict(test)
    if has_classes and scores.ndim == 1:
        scores = np.column_stack([1 - scores, scores])
    return model.label_classes() if has_classes else (), scores


LEARNERS = {"CatBoost": by_catboost, "YDF": by_ydf, "skrub": by_skrub}


def main(learner: str, name: str, folder: Path, to: Path) -> None:
    label, has_classes = TABLES[name].label, TABLES[name].task == CLASSES
    types = {label: str if has_classes else float}
    train, test = (pd.read_csv(folder / f"{split}.csv", dtype=types) for split in ("train", "test"))
    labels, _ = train.pop(label), test.pop(label)
    classes, scores = LEARNERS[learner](train, labels, test, has_classes)
    names = [f"probability_{name}" for name in classes] or ["prediction"]
    pd.DataFrame(scores, columns=names).to_csv(to, index=False)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
