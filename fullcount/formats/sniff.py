"""Recognises a file's format and text encoding by its content."""

import codecs
import re
from dataclasses import replace

import numpy as np

from fullcount.errors import InputError
from fullcount.formats.kernels import kernel, view
from fullcount.formats.streams import Source
from fullcount.formats.tfrecord.framing import starts_with_record

_HEAD_BYTES = 2**16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a workbook. Unzip it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"%PDF-": "a PDF. Move it away, or name the data files with a glob",
}


def sniff_format(source: Source) -> str | None:
    """The format's name, or None for a compressed file with nothing in it."""
    head = source.head(_HEAD_BYTES)
    if not head:
        return None
    if starts_with_record(head):
        return "tfrecord"
    if head.startswith(b"PAR1") and (
        len(head) < 8 or not head[4:8].decode("latin-1").isprintable()
    ):
        return "parquet"
    if head.startswith(b"Obj\x01"):
        return "avro"
    for signature, what in _UNSUPPORTED.items():
        if head.startswith(signature):
            raise InputError(f"{source.path} is {what}.")
    text = head.decode(_wide_encoding(head) or "utf-8", "replace").lstrip("\ufeff")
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
    if encoding is None:
        head = source.head(_HEAD_BYTES)
        encoding = _wide_encoding(head)
        if encoding is None:
            # The sample may end inside a character.
            _, invalid, valid = find_invalid_utf8(head[:-3] if len(head) == _HEAD_BYTES else head)
            encoding = "cp1252" if invalid > valid else "utf-8"
    name = codecs.lookup(encoding).name
    return replace(source, encoding=None if name in ("utf-8", "utf-8-sig") else name)


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if re.match(rb"([\t\n\r -\xff]\x00){3}", head):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\x00[\t\n\r -\xff]){3}", head) else None


def find_invalid_utf8(data: bytes | np.ndarray) -> tuple[np.ndarray, int, int]:
    """Where NULs and stray bytes are, and the counts of stray bytes and valid wide characters."""
    buffer = view(data)
    if not len(buffer) or (buffer.max() < 0x80 and buffer.min() > 0):
        return np.empty(0, np.int32), 0, 0
    positions = np.empty(len(buffer), np.int32)
    found, invalid, valid = _scan_utf8(buffer, positions)
    return positions[:found], invalid, valid


@kernel
def _scan_utf8(data: np.ndarray, positions: np.ndarray) -> tuple[int, int, int]:
    found = invalid = valid = at = 0
    while at < len(data):
        lead = data[at]
        if 0 < lead < 0x80:
            at += 1
            continue
        width = 2 if 0xC2 <= lead <= 0xDF else 3 if 0xE0 <= lead <= 0xEF else 4
        # The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        good = 0xC2 <= lead <= 0xF4 and at + width <= len(data) and low <= data[at + 1] <= high
        for later in range(2, width):
            good = good and 0x80 <= data[at + later] <= 0xBF
        if good:
            valid += 1
            at += width
        else:
            invalid += lead != 0
            positions[found] = at
            found += 1
            at += 1
    return found, invalid, valid
