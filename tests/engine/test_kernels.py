"""The fast paths, against Python and Arrow. Also worth running with NUMBA_BOUNDSCHECK=1."""

import csv
import io
import re
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount.data.readers.text import cells
from fullcount.data.readers.text.tokenizer import Syntax, count_lines, tokenize
from fullcount.engine.kernels import hash_table, numbers, selection
from fullcount.engine.kernels.buffers import view
from fullcount.engine.kernels.hash_table import TextIndex, count_values
from fullcount.engine.kernels.hashing import hash_cells
from fullcount.engine.kernels.packing import Packer
from fullcount.engine.kernels.selection import reordered, without_nulls

COMMAS = Syntax(ord(","))
TEXT_TYPES = [pa.string(), pa.binary(), pa.large_string(), pa.large_binary()]
# Few letters, so that values repeat, share their start, and differ only in trailing NULs.
WORDS = st.none() | st.text("a\0", max_size=3) | st.text("ab", min_size=7, max_size=26)
INTEGERS = st.integers(0, 19).flatmap(
    lambda digits: st.integers(max(-(10**digits), -(2**63)), min(10**digits, 2**63 - 1))
)


def as_csv(rows, line_end="\n"):
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerows(rows)
    return text.getvalue().replace("|\r\n", "|" + line_end).encode()


@given(
    st.lists(st.lists(st.text('ab ,"\n\r', max_size=3) | st.text("a", max_size=70)), min_size=1),
    st.sampled_from(["\n", "\r", "\r\n"]),
)
def test_cells_and_lines_are_found_across_blocks(rows, line_end):
    rows = [[*row, "|"] for row in rows]
    data = as_csv(rows, line_end)
    tokens = tokenize(view(data), COMMAS, final=True)
    assert [tokens.texts(record, COMMAS) for record in range(len(tokens.kinds))] == rows
    for start in (0, len(data) // 3):
        lines = len(re.findall(rb"\r\n?|\n", data[start:]))
        assert count_lines(view(data), start, len(data)) == lines


@given(st.integers(0, 200), st.integers(0, 70), st.integers(0, 255))
def test_a_nul_or_wide_byte_is_noticed_anywhere(before, after, byte):
    data = b"a" * before + bytes([byte]) + b"a" * after
    assert tokenize(view(data), COMMAS, final=True).is_ascii == (0 < byte < 0x80)


@given(st.text("0123456789/:a\xb0\xfa", max_size=18) | INTEGERS.map(str), st.binary(max_size=9))
def test_plain_digits_are_pythons(text, after):
    cell = text.encode("latin-1")
    expected = int(text) if re.fullmatch(rb"\d{1,16}", cell) else -1
    assert numbers.plain_digits(view(cell + after), 0, len(cell)) == expected


@given(
    st.lists(
        st.tuples(
            INTEGERS | st.sampled_from(["", "NA", "999"]),
            INTEGERS | st.sampled_from([" 7", "+7", "007"]),
            st.text('aé"', max_size=20) | st.sampled_from(["NA", "999"]),
        ),
        min_size=1,
    ),
    st.sampled_from([1, 400]),
)
def test_columns_and_evidence_are_pythons(rows, repeats):
    rows, nulls = rows * repeats, numbers.spellings(("NA", "999"))
    tokens, all_rows = tokenize(view(as_csv(rows)), COMMAS, True), np.arange(len(rows))
    kinds = [(pa.int64(), int, 3), (pa.int64(), int, 3), (pa.string(), str, 1)]
    plans = [cells.ColumnPlan(i, kind, ord("."), bits) for i, (kind, _, bits) in enumerate(kinds)]
    built = cells.build_columns(tokens, all_rows, plans, COMMAS, nulls)
    evidence = cells.gather_evidence(tokens, all_rows, 3, COMMAS.quote, nulls)
    for index, (_, convert, _) in enumerate(kinds):
        missing = ("", "NA", "999") if convert is int else ("", "NA")
        expected = [None if str(row[index]) in missing else convert(row[index]) for row in rows]
        built[index].validate(full=True)
        assert built[index].to_pylist() == expected
        if convert is int:
            assert evidence[index, cells.NUMBERS] == len(rows) - expected.count(None)
            long = any(abs(value or 0) >= 10**7 for value in expected)
            assert bool(evidence[index, cells.WITH_DOT] & numbers.BEYOND_FLOAT32) == long
    assert bool(evidence[1, cells.WITH_DOT] & numbers.LEADING_ZERO) == any(
        row[1] == "007" for row in rows
    )


@given(st.lists(st.lists(WORDS), min_size=1), st.sampled_from(TEXT_TYPES), st.booleans())
def test_counts_are_pythons(chunks, kind, weighted):
    arrays = [pa.array(["before", *chunk], kind)[1:] for chunk in chunks]
    weights = [np.arange(len(chunk)) / 4 for chunk in chunks] if weighted else None
    expected = Counter()
    for chunk in chunks:
        for row, word in enumerate(chunk):
            if word is not None:
                expected[word.encode()] += row / 4 if weighted else 1
    values, totals = count_values(arrays, weights)
    assert list(zip(values.to_pylist(), totals.tolist(), strict=True)) == list(expected.items())


@pytest.mark.parametrize("prefix", ["", "a-long-shared-prefix-"])
def test_counts_survive_the_growth_of_the_table(prefix):
    ids = np.random.default_rng(0).integers(0, 150_000, 200_000)
    words = pa.array(np.char.add(prefix, ids.astype(str)))
    values, totals = count_values([words[:999], words[999:]])
    expected = words.value_counts()
    assert values.cast(pa.string()) == expected.field(0)
    assert totals.tolist() == expected.field(1).to_pylist()


def test_long_values_with_one_key_are_told_apart():
    def key(word):
        return hash_table._long_key(view(word), 0, len(word))

    # The last eight bytes are only XORed into the key, so they can cancel any difference.
    first, start = b"a" * 16, b"b" * 8
    second = start + (key(first) ^ key(start + bytes(8))).to_bytes(8, "little")
    assert key(first) == key(second)
    values, totals = count_values([pa.array([first, second, second])])
    assert (values.to_pylist(), totals.tolist()) == ([first, second], [1, 2])
    assert TextIndex(pa.array([first]))(pa.array([second, first])).tolist() == [-1, 0]
    assert TextIndex(pa.array([first, second]))(pa.array([second, first])).tolist() == [1, 0]


@given(st.lists(st.binary(max_size=20), unique=True), st.lists(st.none() | st.binary(max_size=20)))
def test_a_text_index_finds_what_a_dict_does(tokens, others):
    positions, values = (
        {token: position for position, token in enumerate(tokens)},
        others + tokens[::-1],
    )
    indices = TextIndex(pa.array(tokens, pa.large_binary()))(pa.array(values, pa.binary()))
    assert indices.tolist() == [positions.get(value, -1) for value in values]


@given(st.lists(st.tuples(st.none() | INTEGERS, WORDS), min_size=1), st.randoms())
def test_selections_are_arrows(rows, random):
    integers, words = zip(*rows, strict=True)
    columns = [pa.array(integers, pa.int64()), *(pa.array(words, kind) for kind in TEXT_TYPES)]
    columns += [columns[0].cast(kind, safe=False) for kind in (pa.float64(), pa.int8())]
    batch = pa.RecordBatch.from_arrays(columns, list("abcdefg")).slice(random.randrange(2))
    order = np.array(random.sample(range(len(batch)), random.randint(0, len(batch))), int)
    with mock.patch.object(selection, "_FEW_ROWS", 1):
        assert reordered(batch, order) == batch.take(order)
    for column in batch.columns:
        assert without_nulls(column) == column.drop_null()


def test_bytes_under_a_null_are_neither_kept_nor_counted():
    buffers = [pa.py_buffer(b"\x05"), *pa.array(["a", "hidden", "a"]).buffers()[1:]]
    column = pa.Array.from_buffers(pa.string(), 3, buffers)
    assert without_nulls(column).to_pylist() == ["a", "a"]
    assert count_values([column])[1].tolist() == [2]


@given(st.lists(st.none() | INTEGERS | st.integers(2**53 - 2, 2**53 + 2), min_size=1))
def test_an_integer_hashes_as_its_text_does(values):
    column = pa.array(values, pa.int64())
    assert hash_cells(column).tolist() == hash_cells(column.cast(pa.string())).tolist()


def test_the_largest_unsigned_integer_does_not_hash_as_minus_one():
    largest = pa.array([2**64 - 1], pa.uint64())
    assert (
        hash_cells(largest) == hash_cells(largest.cast(pa.string())) != hash_cells(pa.array([-1]))
    )


CELLS = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300),
    pa.int8(): st.integers(-128, 127),
    pa.date32(): st.integers(-999, 99_999),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.string(): st.text() | st.sampled_from(["x" * size for size in (16, 17, 253, 254, 255, 999)]),
    pa.binary(): st.binary(),
    pa.bool_(): st.booleans(),
    pa.list_(pa.int64()): st.lists(st.integers(0, 9)),
}


@given(st.data(), st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=9))
def test_packed_rows_come_back_whole_in_any_order(data, kinds):
    rows, skipped = data.draw(st.integers(1, 6)), data.draw(st.integers(0, 9))
    cells = [data.draw(st.lists(st.none() | CELLS[k], min_size=rows, max_size=rows)) for k in kinds]
    columns = [
        pa.array(values * 60, kind)[skipped:] for values, kind in zip(cells, kinds, strict=True)
    ]
    batch = pa.record_batch(columns, [f"c{number}" for number in range(len(kinds))])
    packer, order = Packer(batch.schema), np.random.default_rng(0).permutation(len(batch))
    slices = list(packer.unpack(packer.pack(batch).take(order), data.draw(st.integers(500, 10**5))))
    unpacked = pa.Table.from_batches(slices)
    unpacked.validate(full=True)
    assert unpacked == pa.table(batch.take(order).columns, batch.schema.names)
