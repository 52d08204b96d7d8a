"""The table in docs/fixed-point.md of which runtime rounds how."""

import platform

import numpy as np
import pytest

import qtools
from tests.qtools.fixedpoint.integer_models import accumulate, finish, noise, on_a_boundary, run, weighted

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the table is for x86-64")


def roundings(op, rows, sums):
    """The rescaled sums under each rule."""
    pair = rows.multiplier.to_numpy(int), rows["shift"].to_numpy(int)
    x = op.inputs[2 if op.kind == "TRANSPOSE_CONV" else 0]
    x_scale, w_scale, y_scale = (tensor.quantization.scale for tensor in (x, op.inputs[1], op.outputs[0]))
    real = sums * (x_scale.astype(float) * w_scale / y_scale)
    high = qtools.saturating_rounding_doubling_high_mul(sums, pair[0])
    return {
        "double": qtools.multiply_by_quantized_multiplier(sums, *pair),
        "double, ties up": ((high >> ~pair[1]) + 1) >> 1,
        "int64": qtools.multiply_by_quantized_multiplier_int64(sums, *pair),
        "float64": np.trunc(real + np.copysign(0.5, real)),
        "float32": np.rint(sums.astype(np.float32) * (x_scale * w_scale / y_scale)),
    }


def rules_that_match(runtime, *layers):
    found = []
    for op, content in layers:
        (x,), rows = noise(np.random.default_rng(0), op), qtools.kernel_parameters(content)
        got, terms = run(runtime, content, x), rows.iloc[0]
        candidates = roundings(op, rows, accumulate(op, terms, x))
        found.append({rule for rule, steps in candidates.items() if (finish(steps, terms) == got).all()})
    return set.intersection(*found)


@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"])
@pytest.mark.parametrize(
    ("runtime", "rule"),
    [("tflm", "double"), ("reference", "double"), ("builtin", "double, ties up"), ("xnnpack", "float32")],
)
def test_int8(runtime, rule, kind):
    layers = [weighted(np.random.default_rng(1), kind, size=96)]
    if kind in ("CONV_2D", "FULLY_CONNECTED"):
        layers.append(on_a_boundary(kind, 128))
    rule = "float64" if (runtime, kind) == ("reference", "FULLY_CONNECTED") else rule
    matching = rules_that_match(runtime, *layers)
    # Only sums on a boundary tell the two float rules apart.
    assert rule in matching
    assert matching <= ({rule} if len(layers) > 1 or "double" in rule else {"float32", "float64", "int64"})


@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"])
@pytest.mark.parametrize("runtime", ["tflm", "reference", "builtin"])
def test_int16(runtime, kind):
    rule = "float64" if runtime != "tflm" and kind == "FULLY_CONNECTED" else "int64"
    assert rules_that_match(runtime, weighted(np.random.default_rng(1), kind, dtype="int16", size=96)) == {rule}
