"""Affine helpers against their definitions and the reference kernels."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qtools import dequantize, quantize, requantize, scale_and_zero_point
from qtools.dtypes import integer_limits
from qtools.graph import Tensor
from tests.qtools.fixedpoint.integer_models import one_op, run, tensor

bounds = st.floats(-(2.0**120), 2.0**120, width=32)


@settings(derandomize=True, deadline=None, database=None)
@given(bounds, bounds, st.sampled_from(["int4", "int8", "uint8", "int16"]), st.booleans())
def test_an_encoding_holds_its_range_and_zero(a, b, dtype, symmetric):
    low, high = sorted([a, b])
    scale, zero_point = scale_and_zero_point(low, high, dtype, symmetric=symmetric)
    assert np.finfo(np.float32).tiny <= scale == float(np.float32(scale))
    stored = quantize([low, 0, high], scale, zero_point, dtype)
    back = dequantize(stored, scale, zero_point)
    assert back[1] == 0
    assert np.abs(back - [low, 0, high]).max() <= 0.51 * scale
    assert not symmetric or stored.min() > integer_limits(dtype)[0]


def test_known_encodings():
    assert scale_and_zero_point(2, 255) == (1, -128)
    assert scale_and_zero_point(-255, -3, np.uint8) == (1, 255)
    assert scale_and_zero_point(-10.4, 244.6) == (1, -118)
    assert scale_and_zero_point(-254, 3, symmetric=True) == (2, 0)
    assert scale_and_zero_point(0, 0, "int16", symmetric=True) == (1, 0)


@pytest.mark.parametrize("runtime", ["tflm", "reference"])
@pytest.mark.parametrize(("dtype", "scale", "zero_point"), [("int8", 0.037, -9), ("int8", 0.25, 3), ("int16", 1e-3, 0)])
def test_equal_to_the_kernels(runtime, dtype, scale, zero_point):
    ties = np.float32(np.arange(-300, 300) / 2 * scale)
    x = np.concatenate([ties, np.nextafter(ties, 99), np.nextafter(ties, -99)])
    real, stored = Tensor("real", shape=x.shape), tensor("stored", x.shape, scale, zero_point, dtype)
    q = quantize(x, scale, zero_point, dtype)
    np.testing.assert_array_equal(q, run(runtime, one_op("QUANTIZE", [real], stored)[1], x), strict=True)
    want = run(runtime, one_op("DEQUANTIZE", [stored], real)[1], q)
    np.testing.assert_array_equal(dequantize(q, scale, zero_point), want, strict=True)
    for ratio in (0.4, 1, 4, 5.3):
        want = run(runtime, one_op("QUANTIZE", [stored], tensor("y", x.shape, scale * ratio, 7))[1], q)
        np.testing.assert_array_equal(requantize(q, scale, zero_point, scale * ratio, 7), want, strict=True)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_per_axis_is_per_tensor_on_each_slice(axis):
    x = np.random.default_rng(0).normal(size=(30, 30, 30))
    scales, zeros = np.linspace(0.01, 0.1, 30), np.arange(30)
    q = quantize(x, scales, zeros, axis=axis)
    real, again = dequantize(q, scales, zeros, axis=axis), requantize(q, scales, zeros, 0.05, 1, axis=axis)
    for i, encoding in enumerate(zip(scales, zeros, strict=True)):
        piece = q.take(i, axis)
        np.testing.assert_array_equal(piece, quantize(x.take(i, axis), *encoding))
        np.testing.assert_array_equal(real.take(i, axis), dequantize(piece, *encoding))
        np.testing.assert_array_equal(again.take(i, axis), requantize(piece, *encoding, 0.05, 1))


@pytest.mark.parametrize("dtype", ["int4", "uint8", "int16", "int32", "int64"])
def test_quantize_saturates(dtype):
    least, most = integer_limits(dtype)
    assert quantize([-np.inf, -1e300, 1e300, np.inf], 1e-30, 0, dtype).tolist() == [least, least, most, most]
    assert quantize(-np.inf, 1, 0, dtype, narrow_range=True) == least + 1


def test_biases_keep_their_low_bits():
    assert quantize(2.0**30 + 1, 1, 0, "int32") == 2**30 + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scale_and_zero_point(2, 1), "low = 2.0, high = 1.0"),
        (lambda: scale_and_zero_point(0, [1, np.nan]), "high = nan at index [1]"),
        (lambda: quantize([0, np.nan], 1, 0), "values = nan at index [1]"),
        (lambda: quantize(0, 0, 0), "scale = 0"),
        (lambda: quantize(0, 1, 200), "zero_point = 200"),
        (lambda: quantize(0, 1, 0, "float32"), "it is float32"),
        (lambda: quantize(np.ones((2, 3)), [1, 2], 0, axis=1), "does not fit axis 1"),
        (lambda: dequantize([0.5], 1, 0), "values = 0.5"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
