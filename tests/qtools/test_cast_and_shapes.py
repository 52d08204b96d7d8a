"""`cast` against LiteRT's CAST kernel, and `broadcast_shape` against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qtools import broadcast_shape, cast
from qtools.graph import Tensor
from tests.qtools.fixedpoint.integer_models import one_op, run

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
TYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64"]
EDGES = np.array([sign * 2**bit + step for bit in range(63) for step in (-1, 0, 1) for sign in (-1, 1)])
shapes = st.lists(st.integers(0, 3), max_size=4)


@pytest.mark.parametrize("target", TYPES)
@pytest.mark.parametrize("source", TYPES)
def test_cast_equals_the_kernel_wherever_c_defines_it(source, target):
    if source in ("bool", *INTEGERS):
        values = EDGES.astype(source)
    else:
        with np.errstate(over="ignore"):
            values = np.concatenate([EDGES, EDGES + 0.5, EDGES * 0.9, [np.nan, np.inf]]).astype(source)
        if source == "complex64":
            values += 2j
        if target in INTEGERS:
            whole = np.trunc(values.real.astype(np.float64))
            values = values[(whole >= np.iinfo(target).min) & (whole < np.iinfo(target).max + 1)]
    _, content = one_op("CAST", [Tensor("x", source, values.shape)], Tensor("y", target, values.shape))
    np.testing.assert_array_equal(cast(values, target), run("builtin", content, values), strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_cast_saturates_where_c_is_undefined(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert cast([np.nan, -np.inf, -1e30, most + 1.0, np.inf], dtype).tolist() == [0, least, least, most, most]


def test_cast_of_scalars_and_of_text():
    assert (cast(-1.9, np.int8), cast(200, np.int8)) == (-1, -56)
    assert cast(0.1, bool) is True
    with pytest.raises(ValueError, match="array = '1'"):
        cast(["1"], np.int8)


@settings(derandomize=True, deadline=None, database=None)
@given(shapes, shapes)
def test_broadcast_equals_numpy(a, b):
    hidden = {"a": [-1] * len(a), "b": [-1, *b[1:]] if b else [], "runtime_a": a, "runtime_b": b}
    try:
        want = np.broadcast_shapes(tuple(a), tuple(b))
    except ValueError:
        with pytest.raises(ValueError, match="do not broadcast"):
            broadcast_shape(**hidden)
    else:
        assert broadcast_shape(a, b) == broadcast_shape(**hidden) == want


def test_unknown_dimensions():
    assert broadcast_shape([-1, -1, -1, -1], [1, -1, 5]) == (-1, -1, -1, 5)
    for runtime in ([2, 4], [2]):
        with pytest.raises(ValueError, match="only where it has -1"):
            broadcast_shape([-1, 3], [1], runtime_a=runtime)
    with pytest.raises(ValueError, match="a = -2"):
        broadcast_shape([-2], [1])
