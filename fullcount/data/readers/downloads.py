"""Downloads large remote text once, since both the prescan and the parser read all of it."""

import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from fullcount.engine import Parallelism
from fullcount.engine.unit_cache import new_files
from fullcount.storage import objects
from fullcount.storage.digests import digest_of
from fullcount.storage.paths import StrPath
from fullcount.storage.remote import RemoteFile

# A smaller input is not worth a copy: the first request has already brought most of it.
_SMALLEST_BYTES = 2**20
# The work area has to hold the rows twice more.
_SHARE_OF_FREE_DISK = 1 / 5
_TEXT_NAME = re.compile(r"\.(csv|tsv|txt|jsonl?)(\.\w+)?$", re.IGNORECASE)


def named_as_text(files: Iterable[str]) -> list[str]:
    """These can be downloaded before their format is known. A wrong guess costs only time."""
    return list(filter(_TEXT_NAME.search, files))


@contextmanager
def downloading(
    files: Iterable[str], parallelism: Parallelism, work_dir: StrPath
) -> Iterator[None]:
    """Downloads while the block runs, and waits at its end. Later reads use the copies.

    It leaves out what earlier runs have read, and everything if the disk has too little room.
    """
    remote = [file for file in files if isinstance(file, RemoteFile) and not file.has_copy]
    large = [file for file in remote if file.size >= _SMALLEST_BYTES]
    wanted = new_files(large, work_dir) if parallelism.is_local else []
    folder = Path(work_dir, "input")
    if wanted and not _has_room(folder, sum(file.size for file in wanted)):
        wanted = []

    def download(file: RemoteFile) -> None:
        if not (path := folder / digest_of([file, file.version])).exists():
            objects.download(file, path, max(1, objects.TRANSFERS_AT_ONCE // len(wanted)))
        file.copy = str(path)

    pool = ThreadPoolExecutor(objects.TRANSFERS_AT_ONCE)
    try:
        downloads = pool.map(download, wanted)
        yield
        list(downloads)
    finally:
        pool.shutdown(cancel_futures=True)


def _has_room(folder: Path, size: int) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    return size <= _SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free
