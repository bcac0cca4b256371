"""Recognises a file's format and text encoding by its content."""

import codecs
import re
from dataclasses import replace
from typing import Any

import chardet
import numpy as np
import pyarrow as pa

from fullcount.data.readers.streams import Source
from fullcount.data.readers.tfrecord import starts_with_record
from fullcount.engine.kernels.buffers import binary_array, view
from fullcount.errors import InputError

_HEAD_BYTES = 2**16
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_TELLING_BYTES = 256
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a workbook. Unzip it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"ARROW1": "an Arrow file, which is not supported. Export it as Parquet",
    b"%PDF-": "a PDF. Move it away, or name the data files with a glob",
}


def sniff_format(source: Source) -> str | None:
    """The format's name, or None for a compressed file with nothing in it."""
    head = source.head(_HEAD_BYTES)
    if not head:
        return None
    if starts_with_record(head):
        return "tfrecord"
    if head.startswith((b"PAR1", b"PARE")) and (
        len(head) < 8 or not head[4:8].decode("latin-1").isprintable()
    ):
        return "parquet"
    if head.startswith(b"Obj\x01"):
        return "avro"
    for signature, what in _UNSUPPORTED.items():
        if head.startswith(signature):
            raise InputError(f"{source.path} is {what}.")
    text = head.decode(_encoding_of_head(head), "replace").lstrip("\ufeff")
    if re.search(r"[\x00-\x08\x0e-\x19]", text[:200].replace("\x01", "")):
        for _ in source.chunks() if source.compression else ():  # A damaged stream says so itself.
            pass
        raise InputError(
            f"{source.path}, byte 0: not delimited text, TFRecord, Parquet, JSON Lines or Avro, "
            "or its start is corrupt. Move it away, or export it again."
        )
    if re.match(r'\s*\[\s*\{\s*"', text):
        raise InputError(
            f"{source.path} is one JSON array. Write one object a line, as `jq -c '.[]'` does."
        )
    # By the second line too, so that a stray first one is reported as the bad JSON it is.
    return "jsonl" if re.match(r'\s*(\{\s*["}]|[^\n"]*\n\{"[^\n]*\}\r?\n)', text) else "csv"


def with_encoding(source: Source, encoding: str | None) -> Source:
    """The source set to deliver UTF-8, from the given encoding or the one its start suggests."""
    name = codecs.lookup(encoding or _encoding_of_head(source.head(_HEAD_BYTES))).name
    return replace(source, encoding=None if name in ("utf-8", "utf-8-sig") else name)


def _encoding_of_head(head: bytes) -> str:
    return guess_encoding(head.rstrip(bytes(range(128, 256))))  # It may end inside a character.


def guess_encoding(text: bytes) -> str:
    """Goes by the first line that is not ASCII, so that a stray byte further on is a bad row."""
    line = first_accented_line(text) or text[:_TELLING_BYTES]
    guess = chardet.detect(line, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return "utf-8" if guess["encoding"] in (None, "ascii") else str(guess["encoding"])


def first_accented_line(text: Any) -> bytes:
    """The text around its first byte beyond ASCII. Empty if there is none."""
    if not (match := re.search(rb"[\x80-\xff][^\n]{0,%d}" % _TELLING_BYTES, text)):
        return b""
    return bytes(text[max(0, match.start() - _TELLING_BYTES) // 4 * 4 : match.end() + 1])


def find_invalid_utf8(data: bytes | np.ndarray) -> np.ndarray:
    """Where NULs and stray bytes are."""
    buffer = sound = view(data)
    try:
        binary_array(pa.large_string(), np.array([0, len(buffer)]), buffer).validate(full=True)
    except pa.ArrowInvalid:  # Each stray byte comes back as one question mark.
        sound = view(str(buffer.data, "utf-8", "surrogateescape").encode(errors="replace"))
    return np.flatnonzero((buffer != sound) | (buffer == 0))
