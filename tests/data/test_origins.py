"""A value that a later step refuses is placed in the user's files, and not in an artifact's."""

import pandas as pd
import pytest

import fullcount
from tests.features.support import MATERIALIZED, configure, refusal

ROWS = pd.DataFrame({"x": range(90), "k": [0, 1, 2] * 30, "y": [0.5] * 89 + [1e40]})
CAUSE = "label 'y' holds 1e+40"


@pytest.mark.parametrize(
    "sections", [{}, MATERIALIZED, {"tables": {"t": {"path": "lookup.csv", "by": "k"}}}]
)
def test_the_error_names_the_input_through_any_steps_between(tmp_path, capfd, sections):
    (tmp_path / "lookup.csv").write_text("k,z\n0,5\n1,6\n2,7\n")
    message = refusal(capfd, "run", configure(tmp_path, ROWS, **sections))
    assert message.startswith(f"{tmp_path / 'data'}: {CAUSE}")


def test_several_files_are_named_by_the_first_and_the_last(tmp_path, capfd):
    (folder := tmp_path / "data").mkdir()
    for number in range(3):
        ROWS[number::3].to_csv(folder / f"{number}.csv", index=False)
    message = refusal(capfd, "run", configure(tmp_path, None))
    assert message.startswith(f"{folder / '0.csv'} to {folder / '2.csv'}: {CAUSE}")


def test_a_data_frame_is_named_as_such():
    with pytest.raises(fullcount.InputError) as raised:
        fullcount.fit(ROWS, "y")
    assert str(raised.value).startswith(f"the data: {CAUSE}")
