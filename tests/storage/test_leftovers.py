"""What a killed command leaves is removed by the next one, and what a live one holds is not."""

import subprocess
import sys
import tempfile

from fullcount.storage.files import work_area
from fullcount.storage.locations import written_to

HOLDER = """
import sys
from pathlib import Path
from fullcount.storage.files import work_area
from fullcount.storage.locations import written_to
with work_area() as folder, written_to(Path("out.csv").absolute()) as path:
    (folder / "part").write_text("rows")
    print(flush=True)
    sys.stdin.read()
"""


def test_scratch_and_a_partial_result_go_once_their_process_has(tmp_path, monkeypatch):
    def left_after_a_command():
        with work_area(), written_to(tmp_path / "other.csv") as path:
            path.write_text("whole")
        return len([*tmp_path.glob("fullcount-*/part"), *tmp_path.glob(".*out.csv")])

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (tmp_path / "fullcount-of-the-user").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        assert left_after_a_command() == 2
        holder.kill()
    assert left_after_a_command() == 0
    assert sorted(p.name for p in tmp_path.iterdir()) == ["fullcount-of-the-user", "other.csv"]
