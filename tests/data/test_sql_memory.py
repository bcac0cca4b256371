"""SQL that builds large values is evaluated in pieces, or refused."""

import pyarrow as pa
import pytest

from fullcount import InputError
from fullcount.data import sql_memory
from fullcount.data.sql import compiled
from fullcount.data.sql_evaluation import Operand, evaluate

pytestmark = pytest.mark.old_pyarrow
COLUMNS = {"n": pa.array([at % 8 + 1 for at in range(2000)]), "s": pa.array(["a-b"] * 2000)}


def values(sql):
    operands = {name: Operand(column) for name, column in COLUMNS.items()}
    return evaluate(compiled("input.derive.z", sql, COLUMNS), operands, 2000).values.to_pylist()


def test_rows_that_fit_a_few_at_a_time_give_their_values():
    assert values("len(range(n * 5000))") == [5000 * n for n in COLUMNS["n"].to_pylist()]
    with pytest.raises(InputError, match=r"input\.derive\.z: .*TRY"):
        values("repeat(s, n)::INT")


@pytest.mark.parametrize("sql", ["len(range(n * 10000000))", "repeat(s, 100000)"])
def test_larger_values_are_refused(sql):
    with pytest.raises(InputError, match=r"input\.derive\.z: it takes over 128 MiB"):
        values(sql)


def test_everyday_sql_needs_no_process(monkeypatch):
    monkeypatch.setattr(sql_memory, "_watched", None)
    for sql in [
        "n > 3 AND -n / 2 % 3 < ln(n) OR s LIKE 'a%' OR n IN (1, 2)",
        "CASE WHEN n > 1 THEN upper(s) || '!' ELSE replace(s, '-', '') END",
        "year(make_date(2024, n, 1) - INTERVAL 3 DAY) + len(string_split(s, '-'))",
    ]:
        assert len(values(sql)) == 2000
