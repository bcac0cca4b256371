"""Runs each kernel that scoring Python values can need, so that no request compiles one.

`python -m fullcount.server.warm_up` does it ahead of the first start.
"""

import numpy as np
import pyarrow as pa

from fullcount.data.column_formats import ColumnFormat
from fullcount.data.conversion import read_as
from fullcount.engine.kernels.columns import as_floats, bucket_numbers
from fullcount.engine.kernels.farmhash import fingerprints
from fullcount.features.matching import Matcher
from fullcount.features.words import tokens_in
from fullcount.model.inputs import Feature, FeatureSet
from fullcount.model.tree_inference import Trees

_NO_TREES = b"""{"learner": {"objective": {"name": "reg:squarederror"},
"gradient_booster": {"model": {"trees": [], "tree_info": []}},
"learner_model_param": {"num_feature": "2", "num_class": "0", "num_target": "1",
"base_score": "0"}}}"""


def warm_up_scoring() -> None:
    numbers = pa.array(range(9))
    words = numbers.cast(pa.string())
    Matcher(words[1:])(words, loosely=True, unseen=-1)
    fingerprints(words)
    tokens_in(words)
    read_as(words, ColumnFormat("int"), "n")
    for column in numbers, numbers.cast(pa.float64()):
        bucket_numbers(as_floats(column), np.zeros(1, np.float32))
    batch = pa.record_batch([numbers, numbers.cast(pa.float32())], ["a", "b"])
    Trees(_NO_TREES)(FeatureSet([Feature("a"), Feature("b")]).matrix(batch))


if __name__ == "__main__":
    warm_up_scoring()
