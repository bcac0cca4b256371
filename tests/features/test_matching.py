"""Categories, words and classes match as a person would match them."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount.features import matching
from fullcount.features.labels import class_names, class_positions
from fullcount.features.matching import Matcher
from fullcount.features.token_keys import spelled_numbers
from fullcount.features.words import tokens_in

UNSEEN = 99


def positions(vocabulary, values):
    return Matcher(pa.array(vocabulary, pa.large_binary()))(pa.array(values), True, UNSEEN).tolist()


@pytest.mark.parametrize(
    ("known", "spellings"),
    [
        ("New York", ["NEW YORK", " new  york\t", "\xa0New\xa0York\xa0", "\ufeffNew\r\nYork"]),
        ("Zürich ", ["Zu\u0308rich", "ZÜRICH", "\uff3aürich"]),
        ("Straße", ["STRASSE"]),
        ("ΟΔΟΣ", ["οδος"]),
        ("İzmir", ["IZMIR"]),
        ("02134", ["2134", "2134.0", "+002134", "\uff12134"]),
        ("1", ["1.0", "01", "1."]),
        ("-0.50", ["-0.5", "-00.500"]),
        ("TRUE", ["true"]),
        ("a b" * 85, ["A b" * 85, "A B" * 85 + " ", "a B" * 85 + "  "]),
    ],
)
def test_another_spelling_finds_its_token(known, spellings):
    assert positions(["other", known], spellings) == [1] * len(spellings)


def test_values_that_differed_in_training_stay_apart():
    vocabulary = ["ab", "AB", "01", "1", "e", "10", "x", "x "]
    values = ["ab", "AB", "AB ", "Ab", " 01", "1.0", "é", "100", "-1", "x ", " x", "", " ", None]
    expected = [0, 1, 1, UNSEEN, 2, UNSEEN, UNSEEN, UNSEEN, UNSEEN, 7, UNSEEN, -1, -1, -1]
    assert positions(vocabulary, values) == expected
    assert positions([b"\xff", b"a"], [b"\xff", b"\xfe", b"A"]) == [0, UNSEEN, 1]


def by_hand(vocabulary, value):
    def tidy(text):
        return " ".join(unicodedata.normalize("NFKC", text).split())

    def loose(text):
        return Decimal(tidy(text)) if re.fullmatch(r"\d+\.?\d*", tidy(text)) else tidy(text).lower()

    for key in str, tidy, loose:
        if (
            len(alike := [at for at, token in enumerate(vocabulary) if key(token) == key(value)])
            == 1
        ):
            return alike[0]
    return UNSEEN


TOKENS = st.lists(st.sampled_from([*"aAéÉ01. \xa0", "e\u0301"]), max_size=3).map("".join)


@given(st.lists(TOKENS.filter(str.strip), min_size=1, unique=True), st.lists(TOKENS, min_size=1))
def test_the_strictest_unique_match_wins(vocabulary, values):
    expected = [by_hand(vocabulary, value) if value.strip() else -1 for value in values]
    assert positions(vocabulary, values) == expected
    assert [positions(vocabulary, [value])[0] for value in values] == expected


def test_exact_matches_need_no_aliases_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(matching, "_MOST_ALIASES", 2)
    matcher = Matcher(pa.array(["A", "b", "C", "d"], pa.large_binary()))
    assert matcher(pa.array(["C", None]), True, UNSEEN).tolist() == [2, -1]
    assert "loose" not in vars(matcher)
    assert matcher(pa.array(list("aBcD")), True, UNSEEN).tolist() == [0, 1, UNSEEN, 3]
    assert len(matcher.loose.keys) == 1


def test_digits_are_numbers_and_other_codes_are_not():
    numbers = spelled_numbers(pa.array(["007", " 12.50", "A1", "1e3", "", None]))
    np.testing.assert_array_equal(numbers, [7, 12.5, *[np.nan] * 4])


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Très bien,\xa0C++!", "très bien , c + + !"),
        ("很好用ok", "很 好 很好 用 好用 ok"),
        ("ดีมาก", "ดี ม ดีม า มา ก าก"),
        ("すし。好", "す し すし 。 好"),
        ("\u2764\ufe0f👍x\U0001fae8", "\u2764 👍 x \U0001fae8"),
        ("नमस्ते 안녕", "नमस्ते 안녕"),
    ],
)
def test_symbols_and_letters_without_spaces_are_tokens(text, tokens):
    found, rows = tokens_in(pa.array(["好", None, text, ""], pa.large_string()))
    assert found.to_pylist() == ["好", *tokens.split()]
    assert rows.tolist() == [0, *[2] * len(tokens.split())]


def test_a_class_has_its_commonest_spelling_and_codes_keep_their_case():
    counts = {"spam": 2, "Spam ": 2, "Spam": 1, "\xa0ham": 1, "a": 1, "A ": 1, "Aa": 1, "AA": 1}
    names = class_names(counts)
    assert list(names.values()) == ["Spam", "Spam", "Spam", "ham", "a", "A", "Aa", "AA"]
    assert class_positions(["SPAM", " A", "b"], ["A", "Spam", "a"]).tolist() == [1, 0, -1]
