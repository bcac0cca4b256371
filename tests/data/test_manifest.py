import shutil
from pathlib import Path

import pytest

from fullcount import LedgerError
from fullcount.data.examples import open_examples
from tests.features.support import run


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "were written"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "was altered"),
        (
            lambda path: shutil.copy(path, path.with_name("part-1")),
            "not in the artifact's manifest",
        ),
    ],
)
def test_the_next_stage_checks_its_input_against_the_manifest(tmp_path, damage, fault):
    text = "x,y\n" + "".join(f"{row},{row % 2}\n" for row in range(100))
    uri = run(tmp_path, text, "--until", "ExampleGen")["examples"]
    damage(next(uri.glob("Split-train/*")))
    with pytest.raises(LedgerError, match=f"Split-train/part.*{fault}"):
        open_examples(uri).dataset("train")
