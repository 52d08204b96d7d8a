"""The reader learns the format from LiteRT's generated code, which a new release may change."""

from types import SimpleNamespace

import pytest
from ai_edge_litert import schema_py_generated as api

from qtools.errors import QtoolsError
from qtools.formats.flatbuffer.schema import Schema


def schema_with(**changes):
    return Schema("tflite", b"TFL3", 3, SimpleNamespace(**vars(api) | changes))


def test_every_table_of_the_installed_release_is_understood():
    tables = [name for name in vars(api) if hasattr(api, name + "T")]
    assert len(tables) > 150
    assert all(schema_with().layout(table).record is getattr(api, table + "T") for table in tables)


@pytest.mark.parametrize(
    "changes",
    [
        {"TensorT": type("TensorT", (), {"__slots__": ()})},
        {"TensorT": type("TensorT", (), {})},
        {"TensorT": lambda: SimpleNamespace(is_variable=False)},
        {"Tensor": type("Tensor", (api.Tensor,), {"Name": lambda self: "text"})},
        {"Tensor": type("Tensor", (api.Tensor,), {"Buffer": api.Tensor.Type})},
        {"BuiltinOperator": SimpleNamespace(Conv2d=3)},
    ],
)
def test_a_change_gives_the_release_to_install(changes):
    with pytest.raises(QtoolsError, match="pip install 'ai-edge-litert=="):
        schema_with(**changes).layout("Tensor")
