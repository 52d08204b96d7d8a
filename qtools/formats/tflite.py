"""The .tflite format, read and written with the runtime's own schema so that no field is lost."""

from pathlib import Path

import ai_edge_litert

from qtools.formats import Content
from qtools.formats.flatbuffer.layout import unknown_generated_code
from qtools.formats.flatbuffer.reader import read_flatbuffer
from qtools.formats.flatbuffer.schema import Schema
from qtools.formats.flatbuffer.writer import write_flatbuffer
from qtools.graph import Model

try:
    from ai_edge_litert import schema_py_generated
except ImportError as error:
    raise unknown_generated_code(ai_edge_litert, str(error)) from None

SCHEMA = Schema("tflite", b"TFL3", 3, schema_py_generated)


def read(content: Content, folder: Path | None = None) -> Model:
    return read_flatbuffer(content, SCHEMA)


def write(model: Model) -> bytes:
    return write_flatbuffer(model, SCHEMA)
