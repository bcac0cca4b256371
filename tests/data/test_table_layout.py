"""Rows that are no data, doubtful headers, words for missing, and names that differ by file."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import InputError, Parallelism
from fullcount.data.examples import open_dataset
from fullcount.read_options import ReadOptions

DRAW = random.Random(0)
ROWS = [(f"s{n // 100}", DRAW.randrange(1, 90), DRAW.randrange(9000) / 4) for n in range(300)]
CLEAN = dict(zip(("shop", "n", "sales"), map(list, zip(*ROWS, strict=True)), strict=True))
HEADER = "shop,n,sales\n"


def lines(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def totals(label, rows=ROWS, divisor=1):
    return lines([(label, *(round(sum(row[i] for row in rows) / divisor, 2) for i in (1, 2)))])


BODY = lines(ROWS)
GROUPS = [ROWS[start : start + 100] for start in (0, 100, 200)]
SAVED_AS = {
    "total": (HEADER + BODY + totals("Total"), {"totals": 1}),
    "total first": (HEADER + totals("TOTAL") + BODY, {"totals": 1}),
    "no label": (HEADER + BODY + totals(""), {"totals": 1}),
    "another language": (HEADER + BODY + "\n" + totals("Razem"), {"totals": 1}),
    "sum and mean": (HEADER + BODY + totals("Sum") + totals("Mean", ROWS, 300), {"totals": 2}),
    "subtotals": (
        HEADER
        + "".join(lines(g) + totals(f"{g[0][0]} Total", g) for g in GROUPS)
        + totals("Grand Total"),
        {"totals": 4},
    ),
    "units": (HEADER + ",pieces,EUR\n" + BODY, {"units": 1}),
    "second header": (
        HEADER + "Shop name,Items sold,Turnover\n,[-],[$]\n" + BODY,
        {"units": 2},
    ),
    "groups above": (",This year,\n" + HEADER + BODY, {"units": 1}),
    "notes": (
        HEADER + BODY + "\nFigures are provisional,,\nSource: our tills, 2024\n",
        {"notes": 2},
    ),
    "row count": (HEADER + BODY + totals("Total") + "(300 rows)", {"notes": 1, "totals": 1}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_row_that_is_no_data_is_dropped_and_counted(read, path, small_units, name):
    text, dropped = SAVED_AS[name]
    path.write_text(text)
    assert repr(read(path).to_pydict()) == repr(CLEAN)
    dataset = open_dataset(path, ReadOptions(), Parallelism(), path.parent / "work")
    assert len(dataset.units) > 1
    assert dataset.set_aside.total.rows_dropped == dropped


@pytest.mark.parametrize(
    "rows",
    [
        [("Total" if n % 3 == 2 else "Shell", *row[1:]) for n, row in enumerate(ROWS)],
        [*ROWS, ("s9", 5000, 900_000.0)],
        [*ROWS, ("Average", 45, 1000.0)],
        [("Ann Lee", "absent", "absent"), *ROWS],
        [*ROWS, ("Ann Lee", "", "")],
        [("a", 1, 1.0), ("b", 2, 2.0), ("c", 3, 3.0)],
    ],
)
def test_a_row_that_only_looks_so_is_data(read, path, rows):
    path.write_text(HEADER + lines(rows))
    assert read(path)["shop"].to_pylist() == [row[0] for row in rows]


def test_totals_that_do_not_add_up_and_a_cut_row_are_refused(read, path):
    path.write_text(HEADER + BODY + "Total,7,7\n")
    with pytest.raises(InputError, match=r"looks like totals.*`keep_all_rows`"):
        read(path)
    assert read(path, keep_all_rows=True).num_rows == 301
    path.write_text(HEADER + BODY + "Ann Le")
    with pytest.raises(InputError, match="line 302: found 1 cells"):
        read(path)


def test_two_header_rows_that_repeat_names_are_joined(read, path):
    path.write_text(",Sales,,Costs,\nid,q1,q2,q1,q2\n" + "1,2,3,4,5\n" * 4)
    assert read(path).column_names == ["id", "Sales q1", "Sales q2", "Costs q1", "Costs q2"]


@pytest.mark.parametrize(
    ("first", "is_header"),
    [("ham\tsee you at 9", False), ("eggs\tann@example.org", None), ("kind\ttext", True)],
)
def test_a_header_above_text_is_settled_or_refused(read, path, first, is_header):
    rows = (
        f"{['ham', 'spam'][n % 2]}\t{'call me' if n % 3 else 'hello'}{'!' * n}\n" for n in range(30)
    )
    path.write_text(f"{first}\n{''.join(rows)}")
    if is_header is None:
        with pytest.raises(InputError, match=r"line 1: .*`header`"):
            read(path)
    else:
        assert read(path).num_rows == 31 - is_header


def test_quotes_that_would_swallow_rows_are_settled_or_refused(read, path):
    notes = ["fine", '"Great', "fine", 'a screen of 27"', "fine"]
    text = "n\tnote\n" + "".join(f"{n}\t{note}\n" for n, note in enumerate(notes))
    path.write_text(text)
    assert read(path)["note"].to_pylist() == notes
    path.write_text(text.replace("\t", ","))
    with pytest.raises(InputError, match=r"line 3: a quote joins.*`quote`"):
        read(path)
    assert (read(path, quote="none").num_rows, read(path, quote='"').num_rows) == (5, 3)
    path.write_text('n\tnote\n1\t"Dear Ann,\nthank you"\n')
    assert read(path).num_rows == 1


@pytest.mark.parametrize(
    ("cells", "number", "expected"),
    [
        (["mild", "none"], "none", ["mild", "none"]),
        (["Mild", "None"], "None", ["Mild", "None"]),
        (["mild", "None"], "None", ["mild", None]),
        (["+", "-"], "-", ["+", "-"]),
        (["Private", "?"], "?", ["Private", None]),
        (["DE", "NA"], "NA", ["DE", "NA"]),
        (["N14228", "NA"], "NA", ["N14228", None]),
        (["YES", "NO", "NA"], "1", ["YES", "NO", None]),
        (['"red"', '"NA"', "NA"], "NA", ["red", "NA", None]),
        (['"red"', "NA"], "1", ["red", None]),
        (['"red"', '"NULL"'], '"NULL"', ["red", None]),
    ],
)
def test_a_columns_own_values_and_quotes_say_what_is_missing(read, path, cells, number, expected):
    path.write_text("v,n\n" + lines(zip(cells, [number, 2, 3], strict=False)))
    assert read(path)["v"].to_pylist() == expected


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_files_that_spell_a_name_differently_share_the_column(read, tmp_path, format):
    folder = tmp_path / "d"
    folder.mkdir()
    for name, columns in {"1": {"unit_price": 1, "y": 2}, "2": {"Unit Price": 3.5, "Y": 4}}.items():
        if format == "csv":
            (folder / name).write_text(lines([columns, columns.values()]))
        else:
            pq.write_table(pa.Table.from_pylist([columns]), folder / name)
    assert read(folder).to_pydict() == {"unit_price": [1.0, 3.5], "y": [2, 4]}


def test_names_that_differ_within_a_file_stay_apart(read, path):
    path.write_text("a,A\n1,2\n")
    assert read(path).to_pydict() == {"a": [1], "A": [2]}
