"""Work areas that outlive an interrupted run."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fullcount.errors import LedgerError
from fullcount.storage.files import TEMPORARY_GLOB, remove_scratch

_KEPT_AREAS: set[Path] = set()


@contextmanager
def kept_work_area(parent: Path, key: str, fresh: bool = False) -> Iterator[Path]:
    """`parent/key`, with whatever an interrupted run left there unless `fresh`.

    It is removed once the block succeeds. The caller holds a lock on `parent`, whose other areas
    belong to abandoned attempts and are removed too.
    """
    folder = (parent / key).absolute()
    for other in parent.glob("[!.]*"):
        if fresh or other.name != key:
            shutil.rmtree(other, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    _sweep(folder)
    _KEPT_AREAS.add(folder)
    try:
        yield folder
    except LedgerError:  # The saved work may be what does not add up.
        shutil.rmtree(folder, ignore_errors=True)
        raise
    except BaseException:
        _sweep(folder)
        raise
    else:
        remove_scratch(folder)
    finally:
        _KEPT_AREAS.discard(folder)


def is_kept(work_dir: Path) -> bool:
    return any(work_dir.absolute().is_relative_to(area) for area in _KEPT_AREAS)


def _sweep(folder: Path) -> None:
    """Frees the room that half-written files take."""
    with suppress(OSError):
        for path in folder.rglob(TEMPORARY_GLOB):
            path.unlink(missing_ok=True)
