from itertools import product

import numpy as np
import pytest

from calibrate import calibrate
from calibrate.load import load
from calibrate.options import Options
from calibrate.refine.baseline import make_baseline
from calibrate.refine.equalization import equalize
from qtools.formats import write_model
from tests.calibrate.support import RELU, RELU6, flatten, imbalanced, kinds
from tests.support import SAME, VALID, Builder, worst_sqnr

GAINS = np.geomspace(0.002, 1, 8)


def uneven(b, x, activation=RELU, gain=1.0, name=None):
    weights = b.weights((8, 1, 1, x.shape[3]), x.shape[3]) * GAINS[:, None, None, None] * gain
    return b.conv(x, 8, activation=activation, weights=weights, bias=GAINS / 10, name=name)


def pool(kind):
    window = {"padding": VALID, "stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
    return lambda b, x, h: b.op(kind, [h], (1, 3, 3, 8), **window)


def transposed(b, x, h):
    shape = (1, 12, 12, 4)
    operands = [shape, b.weights((4, 3, 3, 8), 72), h, b.rng.normal(size=4)]
    return b.op("TRANSPOSE_CONV", operands, shape, padding=SAME, stride_h=2, stride_w=2)


# What lies between the uneven tensor `h` and a last layer.
BETWEEN = {
    "nothing": lambda b, x, h: h,
    "residual": lambda b, x, h: b.op("ADD", [h, uneven(b, h, 0)]),
    "constant sum": lambda b, x, h: b.op("ADD", [h, GAINS / 3]),
    "gate": lambda b, x, h: b.op("MUL", [h, b.op("LOGISTIC", [b.conv(x, 8)])]),
    "max pool": pool("MAX_POOL_2D"),
    "average pool": pool("AVERAGE_POOL_2D"),
    "mean": lambda b, x, h: b.op("MEAN", [h, [1, 2]], (1, 8), keep_dims=False),
    "concatenation": lambda b, x, h: b.op("CONCATENATION", [uneven(b, x), h], (1, 6, 6, 16), axis=3),
    "channel padding": lambda b, x, h: b.op("PAD", [h, [[0, 0], [1, 0], [0, 0], [3, 1]]], (1, 7, 6, 12)),
    "flattening": lambda b, x, h: flatten(b, h),
    "grouped": lambda b, x, h: b.conv(h, 6, weights=b.weights((6, 3, 3, 4), 36), activation=RELU),
    "depthwise multiplier": lambda b, x, h: b.depthwise(h, weights=b.weights((1, 3, 3, 16), 9), activation=RELU),
    "transposed": transposed,
}

LONE = {  # behind a pool, or they would be fused
    kind.lower(): lambda b, x, h, kind=kind: b.op(kind, [pool("MAX_POOL_2D")(b, x, h)]) for kind in ("RELU", "RELU6")
}


def equalized(content, data):
    baseline = make_baseline(load(content, data, Options(jobs=1)))
    model, context = baseline.model.copy(), baseline.context
    factors = equalize(model, baseline)
    return write_model(model), factors, {"x": data["x"][context.fitted]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("between", "activation"),
    [*product(BETWEEN, [RELU]), *product(["nothing", "residual", "max pool"], [0, RELU6]), ("relu", 0), ("relu6", 0)],
)
def test_the_float_function_is_unchanged(between, activation):
    b = Builder()
    x = b.input("x", (1, 6, 6, 3))
    h = uneven(b, x, activation, gain=5, name="h")  # the widest channel runs into ReLU6's clamp
    content = b.bytes(b.dense((BETWEEN | LONE)[between](b, x, h), 4))
    after, factors, fitted = equalized(content, b.samples(24))
    assert factors["h"].max() > 3 * factors["h"].min()
    clamps = activation == RELU6 or between == "relu6"  # those are kept for values that calibration has seen
    assert worst_sqnr(content, after, fitted if clamps else {"x": 3 * b.samples(10)["x"]}) > 100


@pytest.mark.parametrize("kind", ["TANH", "HARD_SWISH", "SOFTMAX", "output"])
def test_what_a_scale_would_change_is_left_alone(kind):
    b = Builder()
    h = uneven(b, b.input("x", (1, 6, 6, 3)), name="h")
    other = h if kind == "output" else b.op(kind, [h], **({"beta": 1.0} if kind == "SOFTMAX" else {}))
    content, data = b.bytes(b.dense(h, 4), other), b.samples(24)
    after, factors, _ = equalized(content, data)
    assert "h" not in factors and worst_sqnr(content, after, data) > 100


@pytest.mark.slow
def test_an_imbalanced_depthwise_net_is_rescued():
    model, samples = imbalanced(90)
    data, unseen = samples["x"][:60], {"x": samples["x"][60:]}
    without, result = calibrate(model, data, skip=["equalization", "widening"]), calibrate(model, data)
    assert worst_sqnr(model, without.model, unseen) < 15 < 28 < worst_sqnr(model, result.model, unseen)
    assert kinds(result.model) == kinds(without.model)
