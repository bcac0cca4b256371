"""A result replaces an earlier result, and no other file."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fullcount import InputError, generate_statistics_from_csv
from fullcount.cli import main
from fullcount.storage import outputs
from tests.evaluation.support import shoppers
from tests.features.support import configure, run

COMMANDS = {
    "a.page": ["stats", "data", "--html"],
    "a.stats": ["stats", "data", "--output"],
    "a.jsonl": ["stats", "data", "--quarantine"],
    "a.py": ["compile", "t.yaml", "--target=airflow", "--to"],
    "a.yaml": ["compile", "t.yaml", "--target=kubeflow", "--to"],
}


def test_each_result_replaces_its_own_kind_and_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    configure(tmp_path, "x,y\n1,0\n2,1\n3,1,extra\n4,0\n", input={"on_bad_row": "quarantine"})
    pq.write_table(pa.table({"x": [1]}), "b.parquet")
    others = [b"x,y\n1,2\n", b"\nx\n1\n", b'{"version": 1}\n', b"import os\n", b"name: t\n"]
    others.append((tmp_path / "b.parquet").read_bytes())
    commands = {
        name: [*command, name, *["--on-bad-row=quarantine"] * (command[0] == "stats")]
        for name, command in COMMANDS.items()
    }
    for command in commands.values():
        assert [main(command), main(command)] == [0, 0]
    results = {name: (tmp_path / name).read_bytes() for name in commands}
    commands["b.page"] = ["report", "t.yaml", "--to", "b.page"]
    for name, command in commands.items():
        for content in (*others, *(results[n] for n in results if n[1:] != name[1:])):
            (tmp_path / name).write_bytes(content)
            assert main(command) == 2
            assert f"{name} exists and is not" in capsys.readouterr().err
            assert (tmp_path / name).read_bytes() == content


def test_one_file_cannot_take_two_results_nor_a_device_any(tmp_path, capsys):
    (data := tmp_path / "a.csv").write_text("x\n1\n")
    assert main(["stats", str(data), f"--html={tmp_path}/b", f"--output={tmp_path}/b"]) == 2
    assert "named for two results" in capsys.readouterr().err
    with pytest.raises(InputError, match="a folder or a device"):
        outputs.output_file("/dev/null", outputs.PAGE)


def test_tfdvs_record_of_statistics_is_recognised(tmp_path):
    (data := tmp_path / "a.csv").write_text("x\n" + "1\n" * 20)
    generate_statistics_from_csv(str(data), output_path=str(tmp_path / "b"))
    assert outputs.output_file(tmp_path / "b", outputs.STATISTICS_RECORD) == tmp_path / "b"
    with pytest.raises(InputError, match="is not a TFRecord of statistics"):
        outputs.output_file(data, outputs.STATISTICS_RECORD)


def test_an_object_in_a_store_is_guarded_too(s3):
    page, rows = s3.put("guard/page", b"<!doctype html>"), s3.put("guard/a.csv", b"x\n1\n")
    assert outputs.output_file(page, outputs.PAGE) == page
    with pytest.raises(InputError, match="is not a web page"):
        outputs.output_file(rows, outputs.PAGE)


def test_predictions_replace_only_predictions_and_are_never_read_as_rows(tmp_path, capsys):
    run(tmp_path, rows := shoppers(300), trainer={"trees": 2})
    (inbox := tmp_path / "inbox").mkdir()
    rows.to_csv(inbox / "a.csv", index=False)

    def predict(to, *flags):
        status = main(["predict", str(tmp_path / "t.yaml"), str(inbox), f"--to={to}", *flags])
        return status, capsys.readouterr().err

    (reviewed := tmp_path / "reviewed.csv").write_text("id,prediction,note\n1,0,wrong\n")
    assert "is not a file of predictions" in predict(reviewed)[1]
    reviewed.write_text("id,prediction\n"), reviewed.chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(reviewed)
    assert [predict(link, "--explain")[0] for _ in range(2)] == [0, 0] and link.is_symlink()
    assert reviewed.read_text().count("\n") == 301 and reviewed.stat().st_mode & 0o777 == 0o600

    (tmp_path / "alias").symlink_to("data")
    assert "inside input.path" in predict(tmp_path / "alias" / "scores.csv")[1]
    assert predict(inbox / "monday.csv", *(f"--keep={name}" for name in rows))[0] == 0
    assert "monday.csv holds predictions" in predict(inbox / "tuesday.csv")[1]
