"""Text encodings, and bytes that are not text."""

import random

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


@pytest.mark.parametrize("letter", ["é", "東", "🙂"])
@pytest.mark.parametrize("edge", [200, 256, 2**16])
def test_utf_8_reads_back_wherever_its_first_letter_lies(read, tmp_path, letter, edge):
    for at in range(edge - 4, edge + 1):
        cells = ["x" * (at - len("id,name\n1,")) + letter, "Zürich"]
        (tmp_path / "a.csv").write_bytes("id,name\n1,{}\n2,{}\n".format(*cells).encode())
        assert read(tmp_path / "a.csv")["name"].to_pylist() == cells


def test_utf_8_reads_back_however_long_its_word(read, tmp_path):
    for word in (f"é{'x' * length}🙂" for length in range(35, 42)):
        (tmp_path / "a.csv").write_bytes(f"id,name\n1,{word}\n".encode())
        assert read(tmp_path / "a.csv")["name"].to_pylist() == [word]


@pytest.mark.parametrize("row", [0, 21, 90])
def test_a_control_character_counts_alike_in_every_row(read, tmp_path, row):
    def write(cell):
        cells = ["Zürich"] * row + [cell] + ["Zürich"] * 9
        text = "id,name\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))
        (tmp_path / "a.csv").write_bytes(text.encode())
        return cells

    cells = write("a\bb")
    assert read(tmp_path / "a.csv")["name"].to_pylist() == cells
    write("a\0b")
    with pytest.raises(InputError, match=f"line {row + 2}: the row holds a NUL"):
        read(tmp_path / "a.csv")
    kept = read(tmp_path / "a.csv", on_bad_row="quarantine")
    assert kept["name"].to_pylist() == ["Zürich"] * (row + 9)


@pytest.mark.parametrize("start", [b"", b"\x89PNG\r\n\x1a\n\0\0\0\r", b"ORC\n\x06\n\x04"])
def test_other_bytes_are_refused_as_a_whole(read, tmp_path, start):
    (tmp_path / "a.csv").write_bytes(start + random.Random(0).randbytes(10**5))
    with pytest.raises(InputError, match="not delimited text"):
        read(tmp_path / "a.csv")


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
