import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

from qtools import dtypes
from qtools.formats import write_model
from qtools.graph import Graph, Model, Op, Tensor


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("int4", [-8, 7, -1, 1]), ("uint4", [8, 7, 15, 1]), ("int2", [0, -2, -1, 1, -1, -1, 1, 0]), ("int16", [0x1F78])],
)
def test_the_first_element_is_in_the_low_bits(dtype, values):
    assert dtypes.decode(np.uint8([0x78, 0x1F]), dtype).tolist() == values


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.sampled_from([name for name in dtypes.BITS if "int" in name and name != "uint64"]))
def test_integers_survive_packing(data, dtype):
    values = data.draw(st.lists(st.integers(*dtypes.integer_limits(dtype)), min_size=1, max_size=9))
    tensor = Tensor.constant("c", values, dtype)
    assert (tensor.values.tolist(), len(tensor.data)) == (values, dtypes.byte_size(dtype, (len(values),)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_equal_ml_dtypes(dtype):
    stored = np.arange(2**16, dtype="<u2").view(np.uint8)
    want = stored.view(getattr(pytest.importorskip("ml_dtypes"), dtype)).astype(np.float32)
    np.testing.assert_array_equal(dtypes.decode(stored, dtype), want)


def test_strings_are_stored_as_the_runtime_stores_them():
    words = Tensor.constant("words", np.array([b"one", b"", b"three"], object), "string")
    picked = Tensor("picked", "string", (3,))
    op = Op("GATHER", [words, Tensor.constant("order", [2, 1, 0], "int32")], [picked])
    interpreter = Interpreter(model_content=write_model(Model([Graph([], [picked], [op])])))
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert interpreter.get_tensor(2).tolist() == words.values.tolist()[::-1] == [b"three", b"", b"one"]
