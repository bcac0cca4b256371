"""Reads a curated schema without TensorFlow."""

from pathlib import Path

from google.protobuf import text_format
from tensorflow_metadata.proto.v0.schema_pb2 import Schema

from fullcount.engine.storage import StrPath
from fullcount.errors import InputError

_REMEDY = "Start from a copy of the schema.pbtxt that SchemaGen wrote."


def read_schema(path: StrPath) -> Schema:
    try:
        schema = text_format.Parse(Path(path).read_text(encoding="utf-8-sig"), Schema())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check validation.schema.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. {_REMEDY}") from None
    except text_format.ParseError as error:
        line, cause = error.GetLine() or 1, str(error).partition(" : ")[2] or str(error)
        raise InputError(f"{path}, line {line}: not a schema: {cause[:200]} {_REMEDY}") from None
    if not schema.feature:
        raise InputError(f"{path} describes no features. {_REMEDY}")
    return schema
