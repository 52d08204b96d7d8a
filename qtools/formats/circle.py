"""The .circle format of Samsung's ONE: TFLite's schema, with additions and some slots and tags of its own."""

from functools import cache
from pathlib import Path
from struct import Struct
from types import ModuleType, SimpleNamespace

from qtools.errors import import_extra
from qtools.formats import Content
from qtools.formats.flatbuffer.layout import Field
from qtools.formats.flatbuffer.reader import read_flatbuffer
from qtools.formats.flatbuffer.schema import Schema
from qtools.formats.flatbuffer.writer import write_flatbuffer
from qtools.graph import Model


@cache
def schema() -> Schema:
    package = import_extra("circle_schema", "circle", "A .circle model").circle
    modules = [module for module in vars(package).values() if isinstance(module, ModuleType)]
    classes = {name: value for module in modules for name, value in vars(module).items() if isinstance(value, type)}
    return Schema(
        "circle",
        b"CIR0",
        0,
        SimpleNamespace(**classes),
        renamed={"adjointLhs": "adjX", "adjointRhs": "adjY"},
        retired={"SubGraph": Field("dataFormat", 5, "scalar", Struct("<b"))},  # 1 is channels first
    )


def read(content: Content, folder: Path | None = None) -> Model:
    return read_flatbuffer(content, schema())


def write(model: Model) -> bytes:
    return write_flatbuffer(model, schema())
