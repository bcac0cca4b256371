"""Settings that override what the readers would guess. Light enough to load for `--help`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fullcount.errors import suggestion

FORMATS = ("csv", "tfrecord", "parquet", "jsonl", "avro")
COLUMN_TYPES = ("int", "float", "string", "bool", "date", "time", "duration")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# The prescan keeps one bit for each null value.
_MAX_NULL_VALUES = 62
# The settings that only delimited text has.
TEXT_SETTINGS = (
    *("delimiter", "quote", "escape", "trim", "header", "skip_rows", "columns", "decimal"),
    *("null_values", "keep_all_rows"),
)


@dataclass(frozen=True)
class ReadOptions:
    """How to read input files. None means "work it out from the data, and say so".

    The manual describes each field.
    """

    format: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    escape: str | None = None
    trim: bool | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    columns: Sequence[str] | None = None
    decimal: str | None = None
    null_values: Sequence[str] | None = None
    keep_all_rows: bool | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    on_bad_row: str = "fail"
    expected_rows: int | None = None
    inference: str = "lossless"
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter in _DELIMITER_NAMES:
            object.__setattr__(self, "delimiter", _DELIMITER_NAMES[self.delimiter])
        if self.format == "tsv":
            object.__setattr__(self, "format", "csv")
            object.__setattr__(self, "delimiter", self.delimiter or "\t")

    def problems(self) -> list[str]:
        problems = []
        choices = [
            ("format", self.format, FORMATS),
            ("on_bad_row", self.on_bad_row, ("fail", "quarantine")),
            ("decimal", self.decimal, (".", ",")),
            ("date_order", self.date_order, ("dmy", "mdy")),
            ("inference", self.inference, ("lossless", "stock")),
            *((f"types.{name}", kind, COLUMN_TYPES) for name, kind in self.types.items()),
        ]
        for key, value, allowed in choices:
            if value is not None and value not in allowed:
                problems.append(f"{key} cannot be {value!r}. {suggestion(str(value), allowed)}")
        for key in ("delimiter", "quote", "escape"):
            value = getattr(self, key)
            if value is None or (key, value) == ("quote", "none"):
                continue
            if len(value) != 1 or not value.isascii() or value in "\r\n":
                problems.append(f"{key} must be one ASCII character, not {value!r}.")
        for key in ("skip_rows", "expected_rows"):
            if (getattr(self, key) or 0) < 0:
                problems.append(f"{key} cannot be negative.")
        if len(self.null_values or ()) > _MAX_NULL_VALUES:
            problems.append(f"null_values can hold at most {_MAX_NULL_VALUES} spellings.")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            problems.append(f"encoding {self.encoding!r} is unknown. Try utf-8, utf-16 or cp1252.")
        return problems
