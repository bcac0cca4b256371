"""The suite's seeded inputs and whylogs' environment, each made on first use and then kept."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.criteo_data import COLUMNS, write_criteo, write_criteo_records
from benchmarks.measure import ROOT, WHYLOGS_LOCK
from fullcount.storage.files import atomic_path

FILES = 4


@dataclass(frozen=True)
class Inputs:
    folder: Path

    def csv(self, rows: int, files: int = FILES, columns: int = len(COLUMNS)) -> Path:
        name = f"criteo-csv-{rows}"
        name += f"-{files}-files" * (files != FILES) + f"-{columns}-columns" * (
            columns != len(COLUMNS)
        )
        return write_criteo(self.folder / name, rows, files, as_csv=True, columns=columns)

    def tfrecord(self, rows: int) -> Path:
        return write_criteo_records(self.folder / f"criteo-tfrecord-{rows}", rows, FILES)

    def parquet(self, rows: int) -> Path:
        """The CSV files as DuckDB writes them, so that its own layout is the one measured."""
        import duckdb

        folder = self.folder / f"criteo-parquet-{rows}"
        types = {name: "VARCHAR" if name.startswith("C") else "BIGINT" for name in COLUMNS}
        for file in sorted(self.csv(rows).iterdir()):
            if not (target := folder / f"{file.stem}.parquet").exists():
                with atomic_path(target) as path:
                    duckdb.read_csv(str(file), header=True, dtype=types).to_parquet(str(path))
        return folder

    def whylogs_python(self) -> Path:
        return locked_python(self.folder / "whylogs-environment", WHYLOGS_LOCK)


def locked_python(folder: Path, lock: Path) -> Path:
    """Of an environment for peers that cannot share ours."""
    python, installed = folder / "bin" / "python", folder / "installed.lock"
    if not installed.exists() or installed.read_bytes() != lock.read_bytes():
        uv = shutil.which("uv") or ROOT / ".tools" / "bin" / "uv"
        for words in (
            ["venv", "--allow-existing", "--python", sys.executable, folder],
            ["pip", "sync", "--compile-bytecode", "--python", python, lock],
        ):
            subprocess.run([uv, "--quiet", *map(str, words)], check=True)
        shutil.copyfile(lock, installed)
    return python


def cached(folder: Path) -> Path:
    """Reads the files once, so that the first tool to run does not pay for the disk."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    return folder
