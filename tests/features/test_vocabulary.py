"""Counting, partitioning and merging, against a Counter and a sort."""

import hashlib
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullcount import LedgerError, Parallelism
from fullcount.features import token_counts, vocabulary
from fullcount.features.token_counts import (
    SpillWriter,
    count_tokens,
    token_buckets,
    without_line_breaks,
)
from fullcount.features.vocabulary import Vocabulary, VocabularyFile, write_vocabularies

tokens = st.lists(st.sampled_from([b"a", b"b", b"\xff", b"\0", b"\n", b" "]), max_size=3).map(
    b"".join
)


def spilled(path, units):
    blocks = []
    with path.open("wb") as file:
        for unit in units:
            counts = without_line_breaks(count_tokens([pa.array(unit, pa.large_binary())]))
            block = SpillWriter(file).append_bucketed(counts, token_buckets(counts))
            blocks.append(replace(block, path=path))
    return blocks


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    units=st.lists(st.lists(tokens, min_size=0, max_size=80), max_size=4),
    threshold=st.integers(0, 3),
    top_k=st.none() | st.integers(1, 40),
    shuffle=st.booleans(),
)
def test_many_partitions_and_merge_rounds_give_the_exact_vocabulary(
    tmp_path_factory, units, threshold, top_k, shuffle
):
    folder = tmp_path_factory.mktemp("vocabulary")
    file = VocabularyFile(folder / "tokens", False, True, shuffle, (), b"dummy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary, "PARTITION_BYTES", 500)
        patch.setattr(token_counts, "_MERGE_ROWS", 1)
        patch.setattr(token_counts, "_MIN_ROWS_PER_RUN", 3)
        unranked = Vocabulary(spilled(folder / "spill", units), threshold, top_k, file)
        (sizes,) = write_vocabularies([unranked], Parallelism(workers=1), folder)

    counts = Counter(token for unit in units for token in unit if token and b"\n" not in token)
    kept = sorted(((n, token) for token, n in counts.items() if n >= threshold), reverse=True)
    kept = kept[:top_k]
    assert (sizes.distinct, sizes.kept) == (len(counts), len(kept))
    if shuffle:
        kept.sort(key=lambda entry: hashlib.sha1(entry[1]).digest())
    assert file.path.read_bytes() == b"".join(b"%d %s\n" % e for e in kept or [(1, b"dummy")])


def test_a_shortened_spill_file_is_noticed(tmp_path):
    blocks = spilled(tmp_path / "spill", [[b"a", b"b"], [b"c"]])
    (tmp_path / "spill").write_bytes((tmp_path / "spill").read_bytes()[:-16])
    file = VocabularyFile(tmp_path / "tokens", False, False, False, (), b"dummy")
    with pytest.raises(LedgerError, match="shorter"):
        write_vocabularies([Vocabulary(blocks, 0, None, file)], Parallelism(), tmp_path)
    assert not file.path.exists()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_weights_are_spelled_as_python_spells_them(tmp_path_factory, weights):
    file = VocabularyFile(tmp_path_factory.mktemp("weights") / "v", False, True, False, (), b"")
    weights = [weight + 0.0 for weight in weights]  # A sum is never minus zero.
    names = pa.array([b"t"] * len(weights), pa.large_binary())
    file.write([pa.record_batch([pa.array(weights), names], ["count", "token"])])
    assert file.path.read_text() == "".join(f"{weight} t\n" for weight in weights)
