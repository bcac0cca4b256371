import itertools

import pyarrow as pa
import pytest

from fullcount.artifacts.writer import ExamplesWriter


@pytest.fixture(scope="session")
def write_files(tmp_path_factory):
    """Writes files of the given row counts. Column `id` numbers the rows across all of them."""

    def write(sizes, format="parquet"):
        folder = tmp_path_factory.mktemp("files")
        edges = itertools.accumulate(sizes, initial=0)
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            ids = pa.array(range(start, end), pa.int64())
            names = pa.array([f"row {i}" for i in range(start, end)], pa.string())
            batch = pa.record_batch([ids, names], ["id", "name"])
            if format == "csv":
                lines = [f"{i},row {i}\n" for i in range(start, end)]
                (folder / f"{number:03d}.csv").write_text("id,name\n" + "".join(lines))
                continue
            name = f"{number:03d}.{'parquet' if format == 'parquet' else 'gz'}"
            writer = ExamplesWriter(folder / name, format, batch.schema)
            writer.write(batch)
            writer.close()
        return folder

    return write
