"""A plan's matching of tokens, in TensorFlow's operations. Its tables are sorted constants."""

from collections.abc import Collection
from functools import cache

import numpy as np
import tensorflow as tf
import tensorflow_transform as tft

from fullcount.engine.kernels.buffers import binary_parts
from fullcount.engine.kernels.farmhash import fingerprints
from fullcount.features.matching import AMBIGUOUS, Aliases, Matcher
from fullcount.features.token_keys import NUMBER_KEY, character_key, token_keys
from fullcount.features.tokens import Indexing, Vocabularies

_NUMBER = r"[-+]?\d+(\.\d*)?"
_NUMBER_CHARACTERS = " +-.0123456789"
_FINGERPRINTS = 2**63 - 1
# Unicode's later planes have neither letter case nor normal forms.
_CODES = 0x30000


def indices_of(indexing: Indexing, vocabularies: Vocabularies, tokens: tf.Tensor) -> tf.Tensor:
    """What `Vocabularies.indices` gives."""
    flat = tf.reshape(tokens, [-1])
    if indexing.file is None:
        indices = tf.strings.to_hash_bucket_fast(flat, indexing.size)
        indices = tf.where(tf.equal(flat, ""), np.int64(-1), indices)
    elif indexing.matches_loosely:
        indices = _matched(indexing, vocabularies.load(indexing.file), flat)
    else:
        indices = tft.compute_and_apply_vocabulary(flat, vocab_filename=indexing.file)
        indices = _or_unseen(indexing, indices, flat)
    return tf.reshape(indices, tf.shape(tokens))


def spelled_numbers(tokens: tf.Tensor) -> tf.Tensor:
    keys = _keys(tf.reshape(tokens, [-1]), True, _NUMBER_CHARACTERS)
    text = tf.where(tf.strings.regex_full_match(keys, NUMBER_KEY), keys, "nan")
    return tf.reshape(tf.strings.to_number(text, tf.float64), tf.shape(tokens))


def _matched(indexing: Indexing, matcher: Matcher, tokens: tf.Tensor) -> tf.Tensor:
    loose_keys = _keys(tokens, True, _alphabet(matcher, True))
    spellings = [tokens, loose_keys]
    if is_unclear := (matcher.loose.owners == AMBIGUOUS).any():
        spellings.append(_keys(tokens, False, _alphabet(matcher, False)))
    # A vocabulary is applied once.
    found = tft.compute_and_apply_vocabulary(tf.concat(spellings, 0), vocab_filename=indexing.file)
    exact, *by_key = tf.split(found, len(spellings))
    near = _aliased(matcher.loose, loose_keys, by_key[0])
    if is_unclear:
        tidy = _aliased(matcher.tidy, spellings[2], by_key[1])
        near = tf.where(tf.equal(near, AMBIGUOUS), tidy, near)
    return tf.where(exact >= 0, exact, _or_unseen(indexing, near, loose_keys))


def _or_unseen(indexing: Indexing, indices: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    indices = tf.where(indices >= 0, indices, np.int64(indexing.unseen))
    return tf.where(tf.equal(keys, ""), np.int64(-1), indices)


def _aliased(aliases: Aliases, keys: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    known = (fingerprints(aliases.keys) % np.uint64(_FINGERPRINTS)).astype(np.int64)
    asked, order = tf.strings.to_hash_bucket_fast(keys, _FINGERPRINTS), np.argsort(known)
    return _looked_up(asked, known[order], aliases.owners[order], others)


def _looked_up(
    asked: tf.Tensor, known: np.ndarray, values: Collection[object], others: tf.Tensor
) -> tf.Tensor:
    """The value of each that is among the sorted `known`, and otherwise its one in `others`."""
    if not len(known):
        return others
    places = tf.minimum(tf.searchsorted(known, asked), len(known) - 1)
    return tf.where(tf.equal(tf.gather(known, places), asked), tf.gather(values, places), others)


def _alphabet(matcher: Matcher, is_loose: bool) -> set[str]:
    offsets, data = binary_parts(token_keys(matcher.tokens, is_loose))
    return {*data[: offsets[-1]].tobytes().decode(), *_NUMBER_CHARACTERS}


@cache
def _character_keys(is_loose: bool) -> dict[int, str]:
    keys = ((code, character_key(chr(code), is_loose)) for code in range(_CODES))
    return {code: key for code, key in keys if key != chr(code)}


def _keys(tokens: tf.Tensor, is_loose: bool, alphabet: Collection[str]) -> tf.Tensor:
    """`token_keys`, except for characters whose keys are not in `alphabet` and so match nothing."""
    known = set(alphabet)
    table = {code: key for code, key in _character_keys(is_loose).items() if known.issuperset(key)}
    splits, codes = tf.raw_ops.UnicodeDecode(input=tokens, input_encoding="UTF-8", Tsplits=tf.int32)
    bounds = tf.range(tf.size(codes) + 1)
    characters = tf.raw_ops.UnicodeEncode(
        input_values=codes, input_splits=bounds, output_encoding="UTF-8"
    )
    characters = _looked_up(
        codes, np.array(list(table), np.int32), list(table.values()), characters
    )
    rows = tf.searchsorted(splits[1:], bounds[:-1], "right")
    keys = tf.strings.unsorted_segment_join(characters, rows, tf.size(tokens))
    keys = tf.strings.strip(tf.strings.regex_replace(keys, "  +", " "))
    if not is_loose:
        return keys
    short = tf.strings.regex_replace(keys, r"^\+?(-?)0*(\d)", r"\1\2")
    short = tf.strings.regex_replace(short, r"(\.\d*[1-9])0+$|\.0*$", r"\1")
    return tf.where(tf.strings.regex_full_match(keys, _NUMBER), short, keys)
