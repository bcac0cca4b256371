"""Times a learner's `fit` on data frames, in a process where it has already fitted once.

    python -m benchmarks.peers.second_fit LEARNER FOLDER TO TABLE...

For each table it writes the predictions of test.csv, and the seconds beside them.
"""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.peers.learners import with_text_filled
from benchmarks.quality_tables import CLASSES, TABLES

Predict = Callable[[Any], Any]


def by_catboost(train: Any, label: str, task: str) -> Predict:
    import catboost

    (rows,) = with_text_filled(train.drop(columns=label))
    text = list(rows.select_dtypes(object))
    learner = catboost.CatBoostClassifier if task == CLASSES else catboost.CatBoostRegressor
    model = learner(cat_features=text, silent=True, allow_writing_files=False)
    model.fit(rows, train[label])
    return lambda test: _outputs(model, with_text_filled(rows, test)[1], task)


def by_estimator(train: Any, label: str, task: str) -> Predict:
    from fullcount.sklearn import Classifier, Regressor

    model: Any = Classifier() if task == CLASSES else Regressor()
    model.fit(train.drop(columns=label), train[label])
    return lambda test: _outputs(model, test, task)


def by_fit(train: Any, label: str, task: str) -> Predict:
    import fullcount

    return fullcount.fit(train, label, task=task)


def _outputs(model: Any, test: Any, task: str) -> Any:
    if task != CLASSES:
        return pd.DataFrame({"prediction": model.predict(test)})
    names = [f"probability_{name}" for name in model.classes_]
    return pd.DataFrame(model.predict_proba(test), columns=names)


LEARNERS: dict[str, Callable[[Any, str, str], Predict]] = {
    "CatBoost": by_catboost,
    "fit": by_fit,
    "sklearn": by_estimator,
}


def main(learner: str, folder: Path, to: Path, names: Sequence[str]) -> None:
    logging.disable(logging.WARNING)
    for name in [names[0], *names]:
        label, task = TABLES[name].label, TABLES[name].task
        types = {label: str if task == CLASSES else float}
        train, test = (
            pd.read_csv(folder / name / f"{s}.csv", dtype=types) for s in ("train", "test")
        )
        started = time.perf_counter()
        predict = LEARNERS[learner](train, label, task)
        (to / f"{name}.seconds").write_text(str(time.perf_counter() - started))
        predict(test.drop(columns=label)).to_csv(to / f"{name}.csv", index=False)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
