"""Quantized one-operator models, the runtimes that run them, and kernels written with the public core alone."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from numpy.lib.stride_tricks import sliding_window_view

import qtools
from qtools import multiply_by_quantized_multiplier as multiply
from qtools.formats import write_model
from qtools.graph import Graph, Model, Op, Quantization, Tensor
from tests.support import KERNELS, SAME, VALID

OPTIONS = {
    "CONV_2D": {"padding": SAME, "stride_h": 2, "stride_w": 2},
    "DEPTHWISE_CONV_2D": {"padding": SAME, "stride_h": 1, "stride_w": 1, "depth_multiplier": 1},
    "TRANSPOSE_CONV": {"padding": SAME, "stride_h": 1, "stride_w": 1},
}


def tensor(name, shape, scale, zero_point=0, dtype="int8"):
    return Tensor(name, dtype, tuple(shape), quantization=Quantization.of(scale, zero_point))


def one_op(kind, inputs, output, **options):
    op = Op(kind, inputs, [output], options)
    return op, write_model(Model([Graph([t for t in inputs if not t.is_constant], [output], [op])]))


def noise(rng, op):
    """Values for each input that is not constant, over its whole type."""
    limits = [(t, np.iinfo(t.dtype)) for t in op.inputs if not t.is_constant]
    return [rng.integers(type_.min, type_.max, t.shape, t.dtype, endpoint=True) for t, type_ in limits]


def weighted(rng, kind, *, per_channel=True, activation=0, dtype="int8", size=24):
    """Small weights keep the shifts small, so that the ways of rounding often disagree."""
    x, weights, y, axis = {
        "CONV_2D": ((1, size, size, 2), (8, 3, 3, 2), (1, size // 2, size // 2, 8), 0),
        "DEPTHWISE_CONV_2D": ((1, size, size, 8), (1, 3, 3, 8), (1, size, size, 8), 3),
        "TRANSPOSE_CONV": ((1, size, size, 4), (8, 1, 1, 4), (1, size, size, 8), 0),
        "FULLY_CONNECTED": ((size * size, 16), (8, 16), (size * size, 8), 0),
    }[kind]
    wide, offset = dtype == "int16", 128 * (dtype == "uint8")
    x_scale, y_scale = rng.uniform(0.04, 0.08, 2) / (256 if wide else 1)
    x_zero, y_zero = (0, 0) if wide else rng.integers(-20, 20, 2) + offset
    scales = rng.uniform(0.05, 0.15, 8 if per_channel else 1)
    encoding = Quantization.of(scales, offset, axis * per_channel)
    w = Tensor.constant("w", rng.integers(-3, 4, weights) + offset, "uint8" if offset else "int8", encoding)
    bias_type = "int64" if wide else "int32"
    bias = Tensor.constant("b", rng.integers(-99, 99, 8), bias_type, Quantization.of(scales * x_scale))
    inputs = [tensor("x", x, x_scale, x_zero, dtype), w, bias]
    if kind == "TRANSPOSE_CONV":
        inputs = [Tensor.constant("shape", y, "int32"), w, inputs[0], bias]
    options = OPTIONS.get(kind, {}) | {"fused_activation_function": activation}
    return one_op(kind, inputs, tensor("y", y, y_scale, y_zero, dtype), **options)


def on_a_boundary(kind, channels):
    """A layer whose biases are 128 neighbours around a rounding boundary. It shows a multiplier's last bits."""
    x_scale, w_scale, y_scale = np.float32([0.0123, 0.0457, 4321]).astype(float)
    sums = round(120.5 * y_scale / (x_scale * w_scale)) + np.arange(-64, 64)
    rank, scales = (1, 1, 1) if kind == "CONV_2D" else (1,), np.full(channels, w_scale)
    weights = Tensor.constant("w", np.ones((128, *rank)), "int8", Quantization.of(scales))
    bias = Tensor.constant("b", sums, "int32", Quantization.of(scales * x_scale))
    options = {"padding": VALID, "stride_h": 1, "stride_w": 1} if kind == "CONV_2D" else {}
    x, y = tensor("x", (*rank, 1), x_scale), tensor("y", (*rank, 128), y_scale)
    return one_op(kind, [x, weights, bias], y, **options)


def run(runtime, content, *inputs):
    """The first output as stored, from "tflm" or one of LiteRT's kernel sets."""
    if runtime == "tflm":
        micro = pytest.importorskip("tflite_micro").runtime.Interpreter.from_bytes(content, arena_size=2**22)
        for index, values in enumerate(inputs):
            micro.set_input(values, index)
        micro.invoke()
        return micro.get_output(0).copy()
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=KERNELS[runtime])
    interpreter.allocate_tensors()
    for detail, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], values)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def accumulate(op, terms, x):
    """A weighted operator's exact sums. `terms` is a row of `kernel_parameters`."""
    x = x.astype(np.int64) - terms.input_zero_point
    weights, bias = op.inputs[1].values.astype(np.int64) - terms.input2_zero_point, op.inputs[-1].values
    if op.kind in ("FULLY_CONNECTED", "TRANSPOSE_CONV"):  # the latter with a 1 x 1 kernel only
        return x @ weights.reshape(len(weights), -1).T + bias
    stride, window = op.options["stride_h"], weights.shape[1]
    padding = max((op.outputs[0].shape[1] - 1) * stride + window - x.shape[1], 0)
    padded = np.pad(x, [(0, 0), *[(padding // 2, padding - padding // 2)] * 2, (0, 0)])
    patches = sliding_window_view(padded, (window, window), (1, 2))[:, ::stride, ::stride]
    return np.einsum("nyxihw,ohwi->nyxo" if op.kind == "CONV_2D" else "nyxihw,ohwi->nyxi", patches, weights) + bias


def finish(steps, terms):
    return np.clip(steps + terms.output_zero_point, terms.activation_min, terms.activation_max)


def recompute(op, rows, *inputs, rescale=multiply):
    """An operator's output from its rows of `kernel_parameters`. No scale is read."""
    terms = rows.iloc[0]
    if op.kind in ("ADD", "SUB", "MUL", "BATCH_MATMUL"):
        a, b = inputs[0].astype(int) - terms.input_zero_point, inputs[1].astype(int) - terms.input2_zero_point
        if op.kind in ("ADD", "SUB"):
            a = rescale(a << terms.left_shift, terms.input_multiplier, terms.input_shift)
            b = rescale(b << terms.left_shift, terms.input2_multiplier, terms.input2_shift)
        total = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "BATCH_MATMUL": np.matmul}[op.kind](a, b)
    else:
        total = accumulate(op, terms, *inputs)
    return finish(rescale(total, rows.multiplier, rows["shift"]), terms)


def softmax(terms, x):
    """int8 SOFTMAX along the last axis."""
    difference = x.astype(np.int64) - x.max(-1, keepdims=True)
    near = difference >= -terms.input_radius
    scaled = multiply(difference * near, terms.input_multiplier, terms.input_shift)
    exp = qtools.exp_on_negative_values(scaled, 5) * near
    total = qtools.rounding_divide_by_pot(exp, 12).sum(-1, keepdims=True)
    length = np.frexp(total)[1]
    reciprocal = qtools.one_over_one_plus_x_for_x_in_0_1((total << (32 - length)) - 2**31)
    share = qtools.saturating_rounding_doubling_high_mul(reciprocal, exp)
    return np.minimum(qtools.rounding_divide_by_pot(share, length + 3) - 128, 127)
