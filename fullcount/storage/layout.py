"""Where things are: in a pipeline root, and in each of TFX's artifacts."""

import re
from pathlib import Path

from fullcount.errors import InputError
from fullcount.storage.locations import children
from fullcount.storage.paths import Location, StrPath, location_of

CACHE_FOLDER = ".cache"
# By step, the results of single work units.
UNITS_FOLDER = f"{CACHE_FOLDER}/.units"
DIGESTS_FILE = f"{CACHE_FOLDER}/digests.json"
SERVING_FOLDER = "Format-Serving"
PLAN_FOLDER = "plan"
# Beside a plan, its target encodings without each fold of the training rows.
FOLDS_FOLDER = "folds"
# In a refit model, the one that was judged.
JUDGED_FOLDER = "judged"
SCHEMA_FILE = "schema.pbtxt"
STATISTICS_FILE = "FeatureStats.pb"
ANOMALIES_FILE = "SchemaDiff.pb"
PARTITIONS_FILE = "_partitions.json"
SPLIT_NAME = re.compile(r"[A-Za-z0-9_-]+")
# The formats of an Examples artifact, with their files' endings.
SUFFIXES = {"parquet": ".parquet", "tfrecord": ".gz"}
DELTA_LOG = "_delta_log"
_SPLIT_PREFIX = "Split-"
VERSION_NAME = re.compile("0|[1-9][0-9]*")


def output_folder(root: Location, step: str, key: str, execution: int) -> Location:
    return root / step / key / str(execution)


def root_of(output: StrPath) -> Location:
    """The pipeline root of an `output_folder`. For any other folder, its parent."""
    folder = location_of(output).absolute()
    root = folder.parent.parent.parent
    is_deep = root != folder.parent.parent and root != Path("/")
    return root if folder.name.isdigit() and is_deep else folder.parent


def moved_output(output: str, root: Location) -> Location | None:
    """Where an `output_folder` of any root is in this one. None if this one has no such step."""
    if len(parts := Path(output).parts[-3:]) < 3 or not parts[2].isdigit():
        return None
    step = root / parts[0] / parts[1]
    if str(here := step / parts[2]) == output:  # This saves a request for each artifact.
        return here
    has_step = step.is_dir() if isinstance(step, Path) else children(step)
    return here if has_step else None


def split_folder(uri: StrPath, split: str) -> Path:
    return Path(uri, _SPLIT_PREFIX + split)


def split_of(folder: Path) -> str | None:
    """The split's name, or None if the folder is not a `split_folder`."""
    is_split = folder.name.startswith(_SPLIT_PREFIX)
    return folder.name.removeprefix(_SPLIT_PREFIX) if is_split else None


def split_folders(uri: StrPath) -> dict[str, Path]:
    return {split: folder for folder in sorted(Path(uri).glob("*")) if (split := split_of(folder))}


def data_path(uri: StrPath, split: str, index: int, format: str) -> Path:
    return split_folder(uri, split) / f"part-{index:05d}{SUFFIXES[format]}"


def data_files(uri: StrPath) -> list[Path]:
    """The files of all splits, without hidden and marker files."""
    return [file for folder in split_folders(uri).values() for file in folder.glob("[!._]*")]


def is_data_file(path: Path) -> bool:
    return split_of(path.parent) is not None and not path.name.startswith((".", "_"))


def plan_in(transform_graph: Path | None) -> Path | None:
    """The folder of a TransformGraph artifact's plan, if it has one."""
    return (
        folder if transform_graph and (folder := transform_graph / PLAN_FOLDER).is_dir() else None
    )


def graph_in(transform_graph: Path | None) -> Path | None:
    """The TransformGraph artifact's folder, or None if it has a plan and no graph."""
    has_graph = not plan_in(transform_graph) or Path(str(transform_graph), "transform_fn").is_dir()
    return transform_graph if has_graph else None


def only_file(uri: StrPath) -> Path:
    """The file of a Schema or HyperParameters artifact, whatever its producer named it."""
    if len(files := list(Path(uri).glob("*"))) != 1:
        raise InputError(f"{uri} holds {len(files)} files, where this artifact must hold one.")
    return files[0]


def version_numbers(pushed_to: StrPath) -> list[int]:
    """The versions in a folder that models are pushed to, oldest first."""
    names = (path.name for path in Path(pushed_to).glob("*") if path.is_dir())
    return sorted(int(name) for name in names if VERSION_NAME.fullmatch(name))


def serving_folder(model: StrPath) -> Path:
    """The folder with the files of a Model artifact, a pushed version, or the newest version."""
    if (inner := Path(model, SERVING_FOLDER)).is_dir():
        return inner
    return Path(model, *map(str, version_numbers(model)[-1:]))
