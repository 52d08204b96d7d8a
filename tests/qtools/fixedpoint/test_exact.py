"""Properties of the core, against Python's exact integers and fractions."""

import math
import re
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import tflite
from hypothesis import given, settings
from hypothesis import strategies as st

import qtools
from qtools import multiply_by_quantized_multiplier as multiply
from qtools import quantize_multiplier
from tests.support import ROOT

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
HALF = Fraction(1, 2)


def ints(low=-(2**31), high=2**31 - 1):
    """Any integer in the range, and often a neighbour of a power of two."""
    edges = {sign * 2**bit + step for bit in range(48) for step in (-1, 0, 1) for sign in (-1, 1)}
    return st.integers(low, high) | st.sampled_from(sorted(edge for edge in edges if low <= edge <= high))


def up(x):
    return math.floor(x + HALF)


def away(x):
    return up(x) if x >= 0 else -up(-x)


def fits(x):
    return -(2**31) <= x < 2**31


def assert_gives(want, function, *arguments, **options):
    """None stands for a refusal."""
    if want is None:
        with pytest.raises(ValueError, match="must fit int32"):
            function(*arguments, **options)
    else:
        assert function(*arguments, **options) == want


ties = st.builds(lambda m, e: math.ldexp(m + 0.5, e), ints(), st.integers(-70, 9))


@quick
@given(st.floats(allow_nan=False, allow_infinity=False) | ties, st.booleans())
def test_quantize_multiplier(x, single_rounding):
    shift = math.frexp(x)[1]
    multiplier = away(Fraction(x) * Fraction(2) ** (31 - shift))
    want = (2**30, shift + 1) if multiplier == 2**31 else (multiplier, shift)
    want = (0, 0) if want[1] < -31 else (2**31 - 1, 30) if single_rounding and want[1] > 30 else want
    assert quantize_multiplier(x, single_rounding=single_rounding) == want


@quick
@given(ints(2**30), st.integers(-31, 1024))
def test_dequantize_multiplier_is_exact_and_inverse(multiplier, shift):
    real = qtools.dequantize_multiplier(multiplier, shift)
    assert Fraction(real) == multiplier * Fraction(2) ** (shift - 31)
    assert quantize_multiplier(real) == (multiplier, shift)


@quick
@given(ints(), ints(), st.integers(0, 31))
def test_the_two_roundings(a, b, exponent):
    assert qtools.saturating_rounding_doubling_high_mul(a, b) == min(up(Fraction(a * b, 2**31)), 2**31 - 1)
    assert qtools.rounding_divide_by_pot(a, exponent) == away(Fraction(a, 2**exponent))


@quick
@given(ints(), ints(0), st.integers(-31, 30) | st.integers(-3, 1))
def test_multiply(x, multiplier, shift):
    shifted = x * 2 ** max(shift, 0)
    twice = away(Fraction(up(Fraction(shifted * multiplier, 2**31)), 2 ** max(-shift, 0)))
    assert_gives(twice if fits(shifted) else None, multiply, x, multiplier, shift)
    once = up(Fraction(x * multiplier, 2 ** (31 - shift)))
    assert_gives(once if fits(once) else None, multiply, x, multiplier, shift, single_rounding=True)


@quick
@given(ints(-(2**47), 2**47 - 1), ints(0), st.integers(-31, 7))
def test_multiply_int64(x, multiplier, shift):
    want = up(Fraction(x * min(up(Fraction(multiplier, 2**16)), 32767), 2 ** (15 - shift)))
    assert_gives(want if fits(want) else None, qtools.multiply_by_quantized_multiplier_int64, x, multiplier, shift)


def test_the_path_for_right_shifts_alone():
    rows = np.load(ROOT / "tests" / "golden" / "multiply_by_quantized_multiplier.npz")
    *arguments, want = (column[rows["shift"] < 0] for column in rows.values())
    np.testing.assert_array_equal(multiply(*arguments), want)


@quick
@given(st.integers(0, 30), st.integers(0, 62), st.integers(30, 62))
def test_input_radius(bits, shift, total):
    want = math.floor((2**bits - 1) * Fraction(2) ** (total - bits - shift))
    assert_gives(want if fits(want) else None, qtools.calculate_input_radius, bits, shift, total)


@quick
@given(ints(1 - 2**31), st.integers(0, 6))
def test_functions_are_near_the_real_ones(a, bits):
    real = a / 2 ** (31 - bits)
    assert qtools.tanh(a, bits) / 2**31 == pytest.approx(math.tanh(real), abs=3e-7)
    assert qtools.logistic(a, bits) / 2**31 == pytest.approx(1 / (1 + math.exp(-real)), abs=3e-7)
    assert qtools.exp_on_negative_values(-abs(a), bits) / 2**31 == pytest.approx(math.exp(-abs(real)), abs=3e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, "int64"])
def test_activation_range(dtype):
    limits = np.finfo(dtype) if dtype is np.float32 else np.iinfo(dtype)
    whole = (limits.min, limits.max)
    for name, want in {"none": whole, "relu": (0, limits.max), "relu6": (0, 6), "relu_n1_to_1": (-1, 1)}.items():
        for activation in (name, name.upper(), getattr(tflite.ActivationFunctionType, name.upper())):
            got = qtools.calculate_activation_range(activation, dtype)
            assert got == want
            assert type(got[0]) is (float if dtype is np.float32 else int)
    low, high = qtools.calculate_activation_range(["relu6", 2, "tanh"], dtype)
    assert (low.tolist(), high.tolist(), low.dtype) == ([0, -1, limits.min], [6, 1, limits.max], dtype)


def test_arguments_may_be_any_integer_type_or_a_column():
    for dtype in (np.int8, np.uint8, np.uint32, np.uint64, object):
        assert multiply(np.array([100, 7], dtype), 2**30, np.array(1, dtype)).tolist() == [100, 7]
    assert multiply(pd.Series([100, 7], dtype="Int64"), 2**30, -1).tolist() == [25, 2]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("quantize_multiplier", [[*[1.0] * 40_000, -np.inf, np.nan]], "x = -inf at index [40000]"),
        ("quantize_multiplier", [np.array([-1, 2**63 - 1]).view(np.float64)], "x = nan at index [0]"),
        ("quantize_multiplier", ["0.5"], "x = '0.5'"),
        ("quantize_multiplier", [[1, None]], "x = None at index [1]"),
        ("quantize_multiplier_smaller_than_one_exp", [1 - 2**-32], "below 1 - 2^-32"),
        ("quantize_multiplier_smaller_than_one_exp", [0], "x = 0.0"),
        ("quantize_multiplier_greater_than_one", [[[2, 3], [1, 0]]], "x = 1 at index [1, 0]"),
        ("checked_log2", [1e-50], "x = 1e-50"),
        ("calculate_input_radius", [5, 0, 4], "at least integer_bits"),
        ("preprocess_softmax_scaling", [1, 2**-26, 5], "must be above 1"),
        ("preprocess_softmax_scaling", [np.nan, 1, 5], "beta = nan"),
        ("calculate_activation_range", ["gelu", np.int32], "activation = 'gelu'"),
        ("calculate_activation_range", [6, np.int32], "activation = 6"),
        ("calculate_activation_range", [0, np.int8], "it is int8"),
        ("calculate_activation_range_quantized", [0, 0.0, 0, np.int8], "scale = 0.0"),
        ("calculate_activation_range_quantized", [0, 1.0, 128, np.int8], "zero_point = 128"),
        ("multiply_by_quantized_multiplier", [2**31, 1, 0], "x = 2147483648"),
        ("multiply_by_quantized_multiplier", [[1, 2**70], 1, 0], f"x = {2**70} at index [1]"),
        ("multiply_by_quantized_multiplier", [1.5, 1, 0], "x = 1.5"),
        ("multiply_by_quantized_multiplier", [1, [1, -1, -2], 0], "multiplier = -1 at index [1]"),
        ("multiply_by_quantized_multiplier", [1, 1, -32], "shift = -32"),
        ("multiply_by_quantized_multiplier", [[1, 2**29, 2**30], 1, 2], "x = 536870912, shift = 2 at index [1]"),
        ("multiply_by_quantized_multiplier_int64", [2**47, 1, 0], f"x = {2**47}"),
        ("rounding_divide_by_pot", [1, 32], "exponent = 32"),
        ("exp_on_negative_values", [1, 0], "a = 1"),
        ("tanh", [-(2**31), 0], "a = -2147483648"),
        ("tanh_int16", [0, 7], "integer_bits = 7"),
        ("logistic_int16", [32768, 0], "a = 32768"),
        ("one_over_one_plus_x_for_x_in_0_1", [-1], "a = -1"),
        ("get_inv_sqrt_quantized_multiplier_exp", [4, 0], "reverse_shift = 0"),
    ],
)
def test_the_first_value_outside_the_domain_is_named(name, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(qtools, name)(*arguments)


def test_importing_is_cheap():
    script = """
import sys, qtools
assert "numpy" not in sys.modules
assert qtools.quantize_multiplier(0.75) == qtools.fixedpoint.quantize_multiplier(0.75)
qtools.quantize(1, 1, 0), qtools.cast(1, "int8"), qtools.broadcast_shape([1], [2])
assert not {"pandas", "scipy", "matplotlib", "ai_edge_litert", "tflite"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == 0


def test_every_exported_name_exists():
    assert set(qtools.fixedpoint.__all__) < set(qtools.__all__) <= set(dir(qtools))
    assert all(getattr(qtools, name) for name in qtools.__all__)
    assert not hasattr(qtools, "quantise")
