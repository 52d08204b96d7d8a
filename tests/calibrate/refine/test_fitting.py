"""One routine serves every layer, so each kind must be the matrix product that it is taken for."""

import numpy as np
import pytest

from calibrate import calibrate
from calibrate.methods.gptq import Hessian
from calibrate.options import STEPS
from calibrate.refine.fitting.integer import _steady_error
from calibrate.refine.fitting.patches import Patches
from calibrate.targets import target_for
from qtools.formats import read_model
from tests.support import SAME, VALID, Builder, run_litert

# kind, weights, output, options; the input is [1, 9, 8, 4]
LAYERS = {
    "conv": ("CONV_2D", (6, 3, 3, 4), (9, 8, 6), {}),
    "strided": ("CONV_2D", (6, 3, 3, 4), (5, 4, 6), {"stride_h": 2, "stride_w": 2}),
    "valid": ("CONV_2D", (6, 2, 3, 4), (8, 3, 6), {"padding": VALID, "stride_w": 2}),
    "grouped": ("CONV_2D", (6, 3, 3, 2), (9, 8, 6), {}),
    "dilated": ("CONV_2D", (6, 3, 2, 4), (9, 8, 6), {"dilation_h_factor": 2, "dilation_w_factor": 3}),
    "depthwise": ("DEPTHWISE_CONV_2D", (1, 3, 3, 4), (5, 8, 4), {"depth_multiplier": 1, "stride_h": 2}),
    "multiplier": ("DEPTHWISE_CONV_2D", (1, 3, 3, 12), (9, 8, 12), {"depth_multiplier": 3}),
    "transposed": ("TRANSPOSE_CONV", (6, 3, 3, 4), (18, 16, 6), {"stride_h": 2, "stride_w": 2}),
    "transposed valid": ("TRANSPOSE_CONV", (6, 4, 3, 4), (20, 10, 6), {"padding": VALID, "stride_h": 2}),
    "dense": ("FULLY_CONNECTED", (6, 288), (6,), {}),
    "dense rows": ("FULLY_CONNECTED", (16, 4), (9, 8, 16), {"keep_num_dims": True}),
}


@pytest.fixture(params=LAYERS)
def case(request):
    kind, shape, output, options = LAYERS[request.param]
    b = Builder()
    x, weights, output = b.input("x", (1, 9, 8, 4)), b.rng.normal(size=shape), (1, *output)
    inputs = [output, weights, x] if kind == "TRANSPOSE_CONV" else [x, weights, np.zeros(output[-1])]
    window = {} if kind == "FULLY_CONNECTED" else {"padding": SAME, "stride_h": 1, "stride_w": 1}
    y = b.op(kind, inputs, output, **window | options)
    # Alike within a sample, as real inputs are: independent ones leave nothing to compensate with.
    data = b.rng.normal(size=(200, 1, 1, 1)) + b.rng.normal(size=(200, 9, 8, 4)) / 8
    return b, y, data.astype(np.float32)


def as_product(b, y, data):
    op, inputs = b.ops[0], list(data[:, None])
    layer = target_for("tflite").table.layer(op)
    patches = Patches.choose(b.model(y), op, layer, inputs, 10**9).gather(inputs)
    matrix = layer.matrix(op.input(1).values)
    assert np.array_equal(layer.from_matrix(matrix, op.input(1).shape), op.input(1).values)
    return patches, matrix


def test_matrix_times_patches_is_litert_s_output(case):
    b, y, data = case
    patches, matrix = as_product(b, y, data[:3])
    (expected,) = run_litert(b.bytes(y), {"x": data[:3]})
    np.testing.assert_allclose(np.einsum("gri,goi->rgo", patches, matrix).reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.slow
def test_compensated_rounding_beats_nearest_on_unseen_inputs(case):
    b, y, data = case
    (fitted, matrix), (unseen, _) = as_product(b, y, data[:150]), as_product(b, y, data[150:])
    weights = matrix / np.abs(matrix).max(-1, keepdims=True) * 127
    rounded = Hessian(fitted).round(weights, (-127, 127))
    assert np.array_equal(rounded, np.clip(np.rint(rounded), -127, 127))
    ours, nearest = (np.square(unseen @ (w - weights).swapaxes(1, 2)).sum() for w in (rounded, np.rint(weights)))
    assert ours < 0.8 * nearest


@pytest.mark.slow
def test_the_rounded_weights_reach_the_file(case, always_refined):
    b, y, data = case
    result = calibrate(b.bytes(y), data[:60], skip=set(STEPS) - {"rounding"})
    op = next(op for op in read_model(result.model).ops() if op.kind == b.ops[0].kind)
    (unseen, exact), layer = as_product(b, y, data[150:]), target_for("tflite").table.layer(b.ops[0])
    scales = op.input(1).quantization.scale.reshape(layer.groups, -1, 1)
    plain_scales = np.abs(exact).max(-1, keepdims=True) / 127
    stored, nearest = layer.matrix(op.input(1).values) * scales, np.rint(exact / plain_scales) * plain_scales
    ours, plain = (np.square(unseen @ (w - exact).swapaxes(1, 2)).sum() for w in (stored, nearest))
    assert ours < 0.8 * plain


def test_the_bias_takes_only_the_error_that_is_seen_and_steady():
    rng, counts = np.random.default_rng(0), np.full(20, 50)
    is_open = rng.random((1, 1000, 64)) < 0.3
    steady = _steady_error(np.where(is_open, 0.5, -9) + rng.normal(size=is_open.shape), is_open, counts)
    assert np.abs(steady - 0.5).max() < 0.2
    by_chance = rng.normal(size=(1, 20, 64)).repeat(50, axis=1)
    plain = by_chance.mean(1)
    assert np.square(_steady_error(by_chance, is_open, counts)).sum() < 0.1 * np.square(plain).sum()
