"""Text encodings, and bytes that are not text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount import InputError
from fullcount.data.readers.sniff import find_invalid_utf8

WORDS = ["Zürich", "é", "São Paulo", "€5", "naïve – really", "Œuvre", "Ærø", "l’eau", "ß"]  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("row", [0, 20_000])
def test_one_accented_word_anywhere_reads_back(read, tmp_path, encoding, row):
    for word in WORDS:
        cells = ["plain"] * row + [word, "plain"]
        text = "id,name\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        assert read(tmp_path / "a.csv")["name"].to_pylist() == cells


@pytest.mark.parametrize("word", ["東京", "Москва", "🙂", "القاهرة"])
def test_other_scripts_are_utf_8(read, tmp_path, word):
    (tmp_path / "a.csv").write_text(f"id,name\n1,{word}\n", encoding="utf-8")
    assert read(tmp_path / "a.csv")["name"].to_pylist() == [word]


def test_a_stray_byte_in_utf_8_is_a_bad_row(read, tmp_path):
    (tmp_path / "a.csv").write_bytes("id,name\n1,Zürich\n".encode() + b"2,Z\xfcrich\n")
    with pytest.raises(InputError, match=r"line 3: .* not UTF-8"):
        read(tmp_path / "a.csv")


@given(st.lists(st.binary(max_size=3) | st.text(max_size=3).map(str.encode)).map(b"".join))
def test_stray_bytes_are_those_that_python_cannot_decode(data):
    expected, at = [], 0
    for character in data.decode(errors="surrogateescape"):
        if character == "\0" or "\udc80" <= character <= "\udcff":
            expected.append(at)
        at += len(character.encode(errors="surrogateescape"))
    assert find_invalid_utf8(data).tolist() == expected


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Москва Санкт-Петербург Казань"),
        ("cp932", "東京都 大阪府 北海道 さいたま"),
        ("cp1250", "Łódź Kraków Gdańsk Poznań Wrocław"),
    ],
)
def test_other_code_pages_read_back(read, tmp_path, encoding, words):
    text = "id,name\n" + "".join(f"{n},{word}\n" for n, word in enumerate(words.split()))
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read(tmp_path / "a.csv")["name"].to_pylist() == words.split()


def test_an_encoding_that_cannot_be_told_is_refused(read, tmp_path):
    (tmp_path / "a.csv").write_bytes("id,name\n1,北京\n".encode("gbk"))
    with pytest.raises(InputError, match=r"a\.csv.*Set `encoding`"):
        read(tmp_path / "a.csv")


def test_a_stray_byte_before_any_utf_8_is_a_bad_row(read, tmp_path):
    text = "2,plain\n" * 20_000 + "3,Zürich\n4,Málaga\n"
    (tmp_path / "a.csv").write_bytes(b"id,name\n1,O\x92Hare\n" + text.encode())
    with pytest.raises(InputError, match=r"line 2: .* not UTF-8"):
        read(tmp_path / "a.csv")
