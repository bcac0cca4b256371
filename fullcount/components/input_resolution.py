"""From ExampleGen's `input_base`, `input_config` and `range_config` to paths and a span."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

from tfx.components.example_gen import driver, input_processor, utils

from fullcount.errors import InputError
from fullcount.formats.files import list_files
from fullcount.formats.remote import is_remote
from fullcount.reuse.digests import file_state


def split_path(input_base: str, pattern: str) -> str:
    """The default pattern means all of `input_base`, which may then be a file or a glob too."""
    return input_base if pattern == "*" else os.path.join(input_base, pattern)


class _Processor(input_processor.FileBasedInputProcessor):
    """Finds spans as stock does. Its fingerprint also sees nested folders and in-place edits."""

    def resolve_span_and_version(self) -> tuple[int, int | None]:
        has_spans = self._is_match_span or self._is_match_date
        if has_spans and is_remote(self._input_base_uri):
            raise InputError(
                f"{self._input_base_uri}: TFX cannot look for spans in an object store. Put the "
                "span's number in the pattern."
            )
        return super().resolve_span_and_version() if has_spans else (0, None)

    def get_input_fingerprint(self, span: int, version: int | None) -> str:
        digest = hashlib.sha256()
        for split in self._splits:
            pattern = self.get_pattern_for_span_version(split.pattern, span, version)
            for file in list_files(split_path(self._input_base_uri, pattern), quiet=True):
                digest.update(repr((file, file_state(file))).encode())
        return digest.hexdigest()


class Driver(driver.Driver):
    """Resolves the input before TFX looks in its cache, so that new data is not taken for old."""

    def get_input_processor(
        self, splits: Iterable[Any], range_config: Any = None, input_base_uri: str | None = None
    ) -> input_processor.InputProcessor:
        return _Processor(input_base_uri, splits, range_config)

    def resolve_exec_properties(self, exec_properties: dict[str, Any], *_: Any, **__: Any) -> Any:
        try:
            return super().resolve_exec_properties(exec_properties, None, None)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"{exec_properties['input_base']}: {error} Check `input_config` and `range_config`."
            ) from None


def resolved(exec_properties: dict[str, Any]) -> dict[str, Any]:
    """The properties with spans filled in, also under an orchestrator that ran no driver."""
    if utils.SPAN_PROPERTY_NAME in exec_properties:
        return {utils.VERSION_PROPERTY_NAME: None, **exec_properties}
    return Driver(None).resolve_exec_properties(dict(exec_properties))
