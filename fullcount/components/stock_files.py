"""Lets TFX's launcher keep a pipeline root in S3, which TensorFlow cannot without tensorflow-io."""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tfx.dsl.io import filesystem
from tfx.dsl.io.filesystem_registry import DEFAULT_FILESYSTEM_REGISTRY

from fullcount.storage import locations, objects
from fullcount.storage.client import locate
from fullcount.storage.paths import Url

_PREFIX = "s3://"


def register_s3() -> None:
    if "s3" not in tf.io.gfile.get_registered_schemes() and importlib.util.find_spec("s3fs"):
        DEFAULT_FILESYSTEM_REGISTRY.register(_S3, priority=-1)


def exit_before_tensorflow_io() -> None:
    """Its S3 client aborts the process in a C++ destructor, after Python has ended in order."""
    if "tensorflow_io" in sys.modules and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc["_exit"], None)


def _as_tfx_fails(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **settings: Any) -> Any:
        try:
            return method(*args, **settings)
        except FileNotFoundError as error:
            raise filesystem.NotFoundError(str(error)) from None

    return staticmethod(call)


class _S3(filesystem.Filesystem):
    SUPPORTED_SCHEMES = (_PREFIX,)

    @_as_tfx_fails
    def open(name: Any, mode: str = "r") -> Any:
        return locate(name)[0].open(name, mode)

    @_as_tfx_fails
    def copy(src: Any, dst: Any, overwrite: bool = False) -> None:
        if not overwrite and locations.is_file(dst):
            raise FileExistsError(dst)
        objects.copy(src, dst)

    @_as_tfx_fails
    def exists(path: Any) -> bool:
        return locate(path)[0].exists(path)

    @_as_tfx_fails
    def glob(pattern: Any) -> list[str]:
        return [_PREFIX + name for name in locate(pattern)[0].glob(pattern)]

    @_as_tfx_fails
    def isdir(path: Any) -> bool:
        return locate(path)[0].isdir(path)

    @_as_tfx_fails
    def listdir(path: Any) -> list[str]:
        return objects.children(Url(path))

    @_as_tfx_fails
    def makedirs(path: Any) -> None:
        """A store has no folders to make."""

    mkdir = makedirs

    @_as_tfx_fails
    def remove(path: Any) -> None:
        objects.remove([path])

    @_as_tfx_fails
    def rmtree(path: Any) -> None:
        locations.discard([path])

    @staticmethod
    def walk(top: Any, topdown: bool = True, onerror: Any = None) -> Iterator[Any]:
        for folder, folders, files in locate(top)[0].walk(top, topdown=topdown):
            yield _PREFIX + folder, folders, files
