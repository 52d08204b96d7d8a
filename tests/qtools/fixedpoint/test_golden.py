"""Every function against results recorded from the upstream C++."""

from functools import partial

import numpy as np
import pytest
import tflite

import qtools
from tests.support import ROOT

GOLDEN = ROOT / "tests" / "golden"
SPECIAL = {"checked_log2", "calculate_activation_range_quantized"}
PLAIN = sorted({path.stem for path in GOLDEN.glob("*.npz")} - SPECIAL)
TYPES = {tflite.TensorType.UINT8: np.uint8, tflite.TensorType.INT16: np.int16, tflite.TensorType.INT8: np.int8}


def load(name):
    with np.load(GOLDEN / f"{name}.npz") as file:
        return dict(file)


def case(name):
    """The function, its arguments and its results. A file's columns are the arguments in order, then the results."""
    function = getattr(qtools, name.removesuffix("_single_rounding"))
    if name.endswith("_single_rounding"):
        function = partial(function, single_rounding=True)
    columns = load(name)
    arrays, results = list(columns.values()), 1 if {"result", "radius"} & set(columns) else 2
    return function, arrays[:-results], arrays[-results:]


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def test_every_file_is_here():
    assert len(PLAIN) + len(SPECIAL) == 23


@pytest.mark.parametrize("name", PLAIN)
def test_arrays_match(name):
    function, arguments, wanted = case(name)
    for got, want in zip(as_tuple(function(*arguments)), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", PLAIN)
def test_scalars_match_as_python_numbers(name):
    function, arguments, wanted = case(name)
    for row in [*range(40), *range(40, 3000, 37)]:
        got = as_tuple(function(*(column[row].item() for column in arguments)))
        assert got == tuple(column[row] for column in wanted)
        assert {type(value) for value in got} == {int}


@pytest.mark.parametrize("name", PLAIN)
def test_layout_does_not_matter(name):
    """Several blocks long, transposed, big-endian, with the other arguments broadcast; and empty."""
    function, (first, *others), wanted = case(name)
    tiled = np.tile(first, (13, 1)).astype(first.dtype.newbyteorder(">")).T
    for got, want in zip(as_tuple(function(tiled, *(column[:, None] for column in others))), wanted, strict=True):
        np.testing.assert_array_equal(got, np.tile(want, (13, 1)).T)
    assert {got.shape for got in as_tuple(function([], *(column[0] for column in others)))} == {(0,)}


def test_checked_log2():
    rows = load("checked_log2")
    is_power, log2 = qtools.checked_log2(rows["x"])
    np.testing.assert_array_equal(is_power, rows["is_power_of_two"], strict=True)
    # On this one float32, glibc's logf is not the correctly rounded logarithm.
    assert rows["x"][log2 != rows["log2_result"]].tolist() == [float.fromhex("0x1.6a09f6p-31")]


@pytest.mark.parametrize("code", TYPES)
def test_activation_range_quantized(code):
    rows = load("calculate_activation_range_quantized")
    arguments = [rows[key] for key in ("activation", "scale", "zero_point")]
    valid = (rows["tensor_type"] == code) & rows["ok"]
    low, high = qtools.calculate_activation_range_quantized(*(a[valid] for a in arguments), TYPES[code])
    np.testing.assert_array_equal(low, rows["act_min"][valid], strict=True)
    np.testing.assert_array_equal(high, rows["act_max"][valid], strict=True)
    for row in np.flatnonzero((rows["tensor_type"] == code) & ~rows["ok"]):
        with pytest.raises(ValueError, match="must fit int32"):
            qtools.calculate_activation_range_quantized(*(a[row] for a in arguments), TYPES[code])


def test_narrow_range_moves_the_rows_that_onert_micro_moves():
    rows, moved = load("calculate_activation_range_quantized"), 0
    for code, dtype in TYPES.items():
        valid = (rows["tensor_type"] == code) & rows["ok"]
        arguments = [rows[key][valid] for key in ("activation", "scale", "zero_point")]
        low, high = qtools.calculate_activation_range_quantized(*arguments, dtype, narrow_range=True)
        np.testing.assert_array_equal(high, rows["act_max"][valid])
        moved += (low - rows["act_min"][valid]).sum()
    assert moved == 353
