"""Recognises a file's format and text encoding by its content."""

import codecs
import re
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from fullcount.data.readers.streams import CHUNK_BYTES, Source
from fullcount.data.readers.tfrecord import starts_with_record
from fullcount.engine.kernels.buffers import binary_array, view
from fullcount.errors import InputError, naming

_HEAD_BYTES = 2**16
# What spreadsheets and databases write.
_ENCODINGS = (
    *(
        "utf-8",
        "utf-16",
        "utf-16-le",
        "utf-16-be",
        "utf-32",
        "cp1252",
        "cp1250",
        "cp1251",
        "cp1253",
    ),
    *(
        "cp1254",
        "cp1255",
        "cp1256",
        "cp932",
        "euc_jp",
        "gb18030",
        "big5",
        "cp949",
        "mac_roman",
        "cp850",
    ),
)
_TELLING_WORDS = 1000
# A long word is cut, but not inside a letter of UTF-8.
_ACCENTED_WORD = re.compile(rb"[\x80-\xff][@-\xff]{0,40}[\x80-\xbf]{0,3}")
# Below this confidence chardet has seen no language, and the commonest code page is the likeliest.
_FAINT = 0.015
_BEYOND_ASCII = bytes(range(128, 256))
# Hive separates its columns with \x01.
_CONTROL = re.compile(r"[\x00\x02-\x08\x0e-\x19]")
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a workbook. Unzip it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"ARROW1": "an Arrow file, which is not supported. Export it as Parquet",
    b"%PDF-": "a PDF. Move it away, or name the data files with a glob",
}


def sniff_format(source: Source) -> str | None:
    """The format's name, or None for a file with nothing in it but blank lines."""
    head = source.head(_HEAD_BYTES)
    if len(head) < _HEAD_BYTES and not head.removeprefix(codecs.BOM_UTF8).strip(b"\r\n"):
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
    text = head.decode(guess_encoding(head[:256]) if _is_wide(head) else "utf-8", "replace").lstrip(
        "\ufeff"
    )
    if _is_binary(text):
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


def _is_binary(text: str) -> bool:
    """A control character in one early row is that row's own affair, as it is in any later one."""
    if not _CONTROL.search(text[:200]):
        return False
    has_control = [bool(_CONTROL.search(line)) for line in text.split("\n")]
    return has_control[0] or 2 * sum(has_control) > len(has_control)


def with_encoding(source: Source, encoding: str | None) -> Source:
    """The source set to deliver UTF-8, from the given encoding or the one its start suggests."""
    with naming(source.path):
        name = codecs.lookup(encoding or _encoding_of(source)).name
    return replace(source, encoding=None if name in ("utf-8", "utf-8-sig") else name)


def _encoding_of(source: Source) -> str:
    if _is_wide(head := source.head(_HEAD_BYTES)):
        return guess_encoding(head[:256])
    if len(find_invalid_utf8(head.rstrip(_BEYOND_ASCII))):  # The last letter may be cut.
        return guess_encoding(accented_words(source.head(CHUNK_BYTES)))
    return "utf-8"


def _is_wide(head: bytes) -> bool:
    """Whether it may be UTF-16 or UTF-32, in which every comma and line break has a NUL."""
    has_nuls = b"\0" in head[:256] and 2 * head.count(b"\0") > head.count(b"\n")
    return has_nuls or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def guess_encoding(sample: bytes) -> str:
    """Text that is mostly UTF-8 is UTF-8, so that a stray byte in it is a bad row."""
    accented = len(sample) - len(sample.translate(None, _BEYOND_ASCII))
    stray = len(sample) - len(sample.decode(errors="ignore").encode())
    if 2 * stray <= accented and not _is_wide(sample):
        return "utf-8"
    import chardet

    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS)
    scores = {codecs.lookup(g["encoding"] or "utf-8").name: g["confidence"] for g in guesses}
    best = max(scores, key=scores.__getitem__)
    if "cp1252" in scores and not _is_wide(sample) and (accented < 4 or scores[best] < _FAINT):
        return "cp1252"
    rivals = [name for name, score in scores.items() if 2 * score > scores[best]]
    if best != "cp1252" and len({sample.decode(name, "replace") for name in rivals}) > 1:
        raise InputError(
            f"the text is not UTF-8, and may be {' or '.join(rivals[:3])}. Set `encoding`, or save "
            "the file as UTF-8."
        )
    return best


def accented_words(text: Any) -> bytes:
    """The first different words that are not ASCII. Numbers around them would blur a guess."""
    matches = islice(_ACCENTED_WORD.finditer(text), _TELLING_WORDS)
    words = (
        re.split(rb"[^A-Za-z]", bytes(text[max(0, match.start() - 20) : match.start()]))[-1]
        + match[0]
        for match in matches
    )
    return b"".join(b" %s " % word for word in dict.fromkeys(words))


def find_invalid_utf8(data: bytes | np.ndarray) -> np.ndarray:
    """Where NULs and stray bytes are."""
    buffer = sound = view(data)
    try:
        binary_array(pa.large_string(), np.array([0, len(buffer)]), buffer).validate(full=True)
    except pa.ArrowInvalid:  # Each stray byte comes back as one question mark.
        sound = view(str(buffer.data, "utf-8", "surrogateescape").encode(errors="replace"))
    return np.flatnonzero((buffer != sound) | (buffer == 0))
