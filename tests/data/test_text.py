import bz2
import csv
import datetime as dt
import gzip
import io
import json
import math

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount import InputError, Parallelism
from fullcount.data.examples import open_dataset
from fullcount.data.readers import streams
from fullcount.read_options import ReadOptions

CLEAN = "id,city,fare\n1,Zürich,1209.5\n2,Oslo,\n3,Bern,-1.25\n"
EXPECTED = {"id": [1, 2, 3], "city": ["Zürich", "Oslo", "Bern"], "fare": [1209.5, None, -1.25]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


SAVED_AS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1209", "1.209"),
    "thousands spaces": GERMAN.replace("1209", "1\N{NO-BREAK SPACE}209"),
    "thousands commas": CLEAN.replace("1209.5", '"1,209.5"'),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "separator hint": "sep=;\n" + GERMAN,
    "title": "Trips, March\n\n" + CLEAN,
    "padded title": "Trips,,\n,,\n" + CLEAN,
    "comments": "# exported today\n# by the app\n" + CLEAN,
    "blank rows": CLEAN.replace("\n2", "\n\n,,\n2") + "\n\n",
    "spaces after commas": CLEAN.replace(",", ", "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "joined files": CLEAN.replace("\n3", "\nid,city,fare\n3"),
    "null spelled out": CLEAN.replace("Oslo,", "Oslo,NULL"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip members": gzip.compress(CLEAN[:15].encode()) + gzip.compress(CLEAN[15:].encode()),
    "zstd frames": zstd(CLEAN[:15].encode()) + zstd(CLEAN[15:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "gzip of utf-16": gzip.compress(GERMAN.encode("utf-16")),
}


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.csv"):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(read, save, name):
    assert read(save(SAVED_AS[name])).to_pydict() == EXPECTED


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["02134", "10001"], ["02134", "10001"]),
        (["9007199254740993", "+1"], [9007199254740993, 1]),
        (["-9223372036854775808", "0"], [-(2**63), 0]),
        (["9223372036854775808", "1"], ["9223372036854775808", "1"]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["0.1", "1234567.891", "1e3", ".5"], [0.1, 1234567.891, 1000.0, 0.5]),
        (["1", "-inf"], [1.0, -math.inf]),
        (["12e4567", "1"], ["12e4567", "1"]),
        (["2024-03-01", "01.02.2024"], [dt.date(2024, 3, 1), dt.date(2024, 2, 1)]),
        (["192.168.100.200", "172.116.100.200"], ["192.168.100.200", "172.116.100.200"]),
        (["NA", "DE"], ["NA", "DE"]),
        (["NA", " 4 "], [None, 4]),
    ],
)
def test_types_lose_nothing(read, save, cells, expected):
    values = read(save("v,k\n" + "".join(f"{cell},x\n" for cell in cells)))["v"].to_pylist()
    assert values == expected
    assert list(map(type, values)) == list(map(type, expected))


def test_na_is_missing_in_text_only_where_numbers_use_it_too(read, save):
    table = read(save("tail,n,note\nNA,NA,null\nN14,2,x\n"))
    assert table.to_pydict() == {"tail": [None, "N14"], "n": [None, 2], "note": ["null", "x"]}


def test_types_and_encoding_are_decided_on_all_the_data(read, save, small_units, monkeypatch):
    monkeypatch.setattr("fullcount.data.readers.sniff._HEAD_BYTES", 64)
    text = "v,w\n" + "".join(f"{i},a\n" for i in range(5000)) + "0.5,é\n"
    table = read(save(text.encode("cp1252")))
    assert table.slice(4999).to_pydict() == {"v": [4999.0, 0.5], "w": ["a", "é"]}


def test_folders_mix_column_orders_and_markers_are_skipped(read, save, caplog):
    save("x,y\n1,10\n", "2024/a.csv")
    save("y;x;z\n30;3;q\n", "2025/deep/b.txt")
    save("x,y\n", "c.csv")
    save("", "_SUCCESS")
    folder = save(b"\0\1Bud1", ".DS_Store").parent
    assert read(folder).to_pydict() == {"x": [1, 3], "y": [10, 30], "z": [None, "q"]}
    assert "_SUCCESS" in caplog.text
    assert "some files lack" in caplog.text
    assert read(folder / "**" / "*.txt").to_pydict() == {"y": [30], "x": [3], "z": ["q"]}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1,a\n2,b\n", {}, {"column_1": [1, 2], "column_2": ["a", "b"]}),
        ("1,a\n2,b\n", {"columns": ["n", "s"]}, {"n": [1, 2], "s": ["a", "b"]}),
        ("x,y\n2,b\n", {"columns": ["n", "s"]}, {"n": [2], "s": ["b"]}),
        ("x,y\nz,b\n", {"columns": ["n", "s"]}, {"n": ["x", "z"], "s": ["y", "b"]}),
        ("1,2\n3,4\n", {"header": True}, {"1": [3], "2": [4]}),
        ("0,1,2\n5,6,7\n", {}, {"0": [5], "1": [6], "2": [7]}),
        ("land,2019,2020\nDE,1,2\n", {}, {"land": ["DE"], "2019": [1], "2020": [2]}),
        ("a,b\nc,d\n1,2\n", {"skip_rows": 1}, {"c": [1], "d": [2]}),
        ("a;b\n1.234;x\n", {"decimal": ","}, {"a": [1234], "b": ["x"]}),
        ("a;b\n1.234;x\n", {"decimal": "."}, {"a": [1.234], "b": ["x"]}),
        ("a,b\n007,1\n", {"types": {"a": "int", "b": "string"}}, {"a": [7], "b": ["1"]}),
        ("a,b\n-1,NA\n2,-1\n", {"null_values": ["-1"]}, {"a": [None, 2], "b": ["NA", None]}),
        ('a\tb\n"Big" deal\t1\n', {"quote": "none"}, {"a": ['"Big" deal'], "b": [1]}),
        ('a,b\n"5\\" nail",1\n', {"escape": "\\"}, {"a": ['5" nail'], "b": [1]}),
        ("a,b\n1,2\n,\n", {"keep_all_rows": True}, {"a": [1, None], "b": [2, None]}),
        ("a,b\n1,2\n", {"exclude": ["a"]}, {"b": [2]}),
        ("a,b\nЖизнь,1\n".encode("cp1251"), {"encoding": "cp1251"}, {"a": ["Жизнь"], "b": [1]}),
        ("note\nplain\nwith; both\n", {}, {"note": ["plain", "with; both"]}),
    ],
)
def test_guesses_and_their_overrides(read, save, text, options, expected):
    assert read(save(text), **options).to_pydict() == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Trips\n\n" + GERMAN, ["title rows", "separated by ';'", "decimal commas"]),
        ("v,k\n1,a\n2,b\n#DIV/0!,c\n", ["'#DIV/0!'", "line 4"]),
        ("v,k\n1,a\n2,b\nsome,c\n", ["read as text", "'some'"]),
        ("k,v\na,1\nTotal,1\n", ["1 rows as totals"]),
    ],
)
def test_what_was_guessed_is_said(read, save, caplog, text, said):
    read(save(text))
    assert [words for words in said if words not in caplog.text] == []


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('a,b\n"x\ny",1\n2\n3,4\n', {}, "line 4: found 1 cells"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2: found 3 cells"),
        ("a\n1,5\n2,5\n", {}, "line 2: found 2 cells"),
        ("Census\nAnn,Oslo\nBo,Rome\n", {}, "line 2: found 2 cells.*a title, set `skip_rows`"),
        ('a,b\n1,"x\n2,y\n', {"on_bad_row": "quarantine"}, "line 2: a quote opens"),
        ('a,b\n1,"x"y\n', {}, "line 2: text follows a closing quote"),
        ("a,a\n1,2\n", {}, "2 columns are named 'a'"),
        ("a;b\n1.234;x\n", {}, "could have decimals or thousands"),
        ("a,b\n1,2\nx,3\n", {"types": {"a": "int"}}, "line 3: column 'a' is int but holds 'x'"),
        ("a,b\né,é\n".encode() + b"\xff,1\n", {}, "line 3: .*not UTF-8"),
        ("a,b\n1,2\n", {"columns": ["x"]}, "has 2 columns but `columns` names 1"),
        (CLEAN.encode("utf-16")[:-1], {}, "cut"),
        (b"PK\x03\x04rest", {}, "zip archive"),
    ],
)
def test_faults_name_the_file_and_place(read, save, text, options, message):
    with pytest.raises(InputError, match=f"a.csv.*{message}"):
        read(save(text), **options)


@pytest.mark.parametrize("encoding", ["", "hex", "utf-9"])
def test_an_encoding_must_be_one_of_text(read, save, encoding):
    with pytest.raises(InputError, match="is unknown"):
        read(save(CLEAN), encoding=encoding)


def test_a_file_that_shares_no_column_is_refused(read, save):
    save(CLEAN)
    with pytest.raises(InputError, match=r"notes\.csv has columns 'other'"):
        read(save("other,stuff\n1,2\n", "notes.csv").parent)


def test_limits_are_enforced(read, save, monkeypatch, small_units):
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 20_000)
    with pytest.raises(InputError, match="line 202: the record is over the limit"):
        read(save(gzip.compress(b"a,b\n" + b"1,2\n" * 200 + b'3,"' + b"x" * 90_000)))
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 2**20)
    with pytest.raises(InputError, match="more columns than the limit"):
        read(save(",".join(f"c{i}" for i in range(streams.MAX_COLUMNS + 1)) + "\n"))


def test_quarantine_saves_and_counts_bad_rows_across_units(save, tmp_path, small_units):
    lines = ["id,note"] + [f"{i},fine" for i in range(2000)]
    bad = {700: "1,2,3", 1200: '5,"stray" quote', 1999: "alone"}
    for line, text in bad.items():
        lines[line - 1] = text
    options = ReadOptions(on_bad_row="quarantine")
    dataset = open_dataset(save("\n".join(lines)), options, Parallelism(), tmp_path / "work")
    saved = [json.loads(line) for part in dataset.quarantine for line in part.open()]
    assert {entry["line"]: entry["text"] for entry in saved} == bad
    assert dataset.set_aside.total.rows_dropped == {"malformed": 3}
    assert sum(batch.num_rows for unit in dataset.units for batch in dataset.read(unit)) == 1997


def test_quoted_lines_that_look_like_rows_do_not_fool_the_split(read, save, tmp_path, small_units):
    notes = ["".join(f"{i},{j}\n" for j in range(300)) for i in range(8)]
    path = save("id,note\n" + "".join(f'{i},"{note}"\n' for i, note in enumerate(notes)))
    assert read(path).to_pydict() == {"id": list(range(8)), "note": notes}


def test_one_file_with_quoted_newlines_becomes_many_units(save, tmp_path, small_units):
    path = save("id,note\n" + "".join(f'{i},"a\n{i},""b""\nc"\n' for i in range(1000)))
    dataset = open_dataset(path, ReadOptions(), Parallelism(), tmp_path / "work")
    assert len(dataset.units) == round(path.stat().st_size / 1500)
    assert sum(unit.rows for unit in dataset.units) == 1000


@given(
    rows=st.lists(
        st.tuples(
            st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.text('ab ,;"\n\r\té')
        ),
        min_size=1,
        max_size=30,
    ),
    repeats=st.sampled_from([1, 20]),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_python_writes_reads_back(
    read, save, small_units, rows, repeats, delimiter, quoting
):
    rows = [(number, real, f"t{text}") for number, real, text in rows] * repeats
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("n", "x", "s"), *rows])
    table = read(save(text.getvalue()), decimal=".")
    assert list(zip(*table.to_pydict().values(), strict=True)) == rows


@pytest.mark.parametrize(
    ("text", "note", "remedy"),
    [
        ("red,cat\nblue,dog\ngreen,fox\n", "taken for a header", {"header": True}),
        ('n\tsize\n1\tok\n2\t"5\n3\t6"\n4\tok\n', "quotes are plain text", {"quote": "none"}),
        ('n|size\r\n1|"5\r\n2|6"', "quotes are plain text", {"quote": '"'}),
    ],
)
def test_a_guess_that_can_cost_rows_gets_a_note(read, tmp_path, caplog, text, note, remedy):
    (tmp_path / "a").write_bytes(text.encode())
    read(tmp_path / "a", **remedy)
    assert note not in caplog.text
    read(tmp_path / "a")
    assert note in caplog.text
