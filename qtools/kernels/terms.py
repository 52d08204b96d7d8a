"""The integers that TFLite Micro's kernels derive from one operator's scales. All of it is done in float64."""

from collections.abc import Callable

import numpy as np

from qtools import fixedpoint
from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.graph import Op, Tensor

Terms = dict[str, int | list[int]]  # `multiplier` and `shift` are lists, with one entry or one for each channel

_STORED_TYPES = ("int8", "uint8", "int16")
_SOFTMAX_INTEGER_BITS, _SIGMOID_INTEGER_BITS = 5, 4


def kernel_terms(op: Op) -> Terms | None:
    """None for an operator that is not covered here, or that does not work on quantized values."""
    x = op.optional_input(2 if op.kind == "TRANSPOSE_CONV" else 0)
    if op.kind not in _DERIVATIONS or x is None or not op.outputs:
        return None
    y = op.outputs[0]
    if not all(tensor.is_quantized and tensor.dtype in _STORED_TYPES for tensor in (x, y)):
        return None
    terms = _DERIVATIONS[op.kind](op, x, y)
    return terms and {"input_zero_point": _zero_point(x), "output_zero_point": _zero_point(y), **terms}


def _weighted(op: Op, x: Tensor, y: Tensor) -> Terms:
    weights = _second_input(op)
    real = _scale(x) * _scales(weights) / _scale(y)
    if "CONV" in op.kind and real.size == 1 and y.shape:  # these kernels keep a pair for each channel regardless
        real = real.repeat(y.shape[-1])
    return {"input2_zero_point": _zero_point(weights), **_rescale(real), **_clamp(op.activation, y)}


def _add(op: Op, x: Tensor, y: Tensor) -> Terms:
    """Both inputs are shifted left, then brought to twice the coarser scale, so that their sum cannot overflow."""
    other = _second_input(op)
    left_shift = 15 if y.dtype == "int16" else 20
    common = 2 * max(_scale(x), _scale(other))
    terms: Terms = {"input2_zero_point": _zero_point(other), "left_shift": left_shift}
    for name, tensor in (("input", x), ("input2", other)):
        terms[f"{name}_multiplier"], terms[f"{name}_shift"] = fixedpoint.quantize_multiplier(_scale(tensor) / common)
    return terms | _rescale(common / (2**left_shift * _scale(y))) | _clamp(op.activation, y)


def _mul(op: Op, x: Tensor, y: Tensor) -> Terms:
    other = _second_input(op)
    real = _scale(x) * _scale(other) / _scale(y)
    return {"input2_zero_point": _zero_point(other), **_rescale(real), **_clamp(op.activation, y)}


def _softmax(op: Op, x: Tensor, y: Tensor) -> Terms:
    beta = float(op.options.get("beta", 0))
    if x.dtype == "int16":  # a table of exp over [-10, 0], indexed by 16 bits
        multiplier, shift = fixedpoint.quantize_multiplier(_scale(x) * beta / (10 / 65535))
        return {"input_multiplier": multiplier, "input_shift": shift}
    return _input_scaling(*fixedpoint.preprocess_softmax_scaling(beta, _scale(x), _SOFTMAX_INTEGER_BITS))


def _sigmoid(op: Op, x: Tensor, y: Tensor) -> Terms | None:
    if x.dtype == "int16":
        return None
    multiplier, shift = fixedpoint.quantize_multiplier(_scale(x) * 2 ** (31 - _SIGMOID_INTEGER_BITS))
    return _input_scaling(multiplier, shift, _SIGMOID_INTEGER_BITS)


def _input_scaling(multiplier: int, shift: int, integer_bits: int = _SOFTMAX_INTEGER_BITS) -> Terms:
    radius = fixedpoint.calculate_input_radius(integer_bits, shift)
    return {"input_multiplier": multiplier, "input_shift": shift, "input_radius": radius}


def _rescale(real: float | Array) -> Terms:
    multiplier, shift = fixedpoint.quantize_multiplier(np.atleast_1d(real))
    return {"multiplier": multiplier.tolist(), "shift": shift.tolist()}


def _clamp(activation: int | str, y: Tensor) -> Terms:
    low, high = fixedpoint.calculate_activation_range_quantized(activation, _scale(y), _zero_point(y), y.dtype)
    return {"activation_min": low, "activation_max": high}


def _second_input(op: Op) -> Tensor:
    tensor = op.optional_input(1)
    if tensor is None or not tensor.is_quantized:
        raise InputError("Its first input is quantized, but its second is not.")
    return tensor


def _scales(tensor: Tensor) -> Array:
    assert tensor.quantization is not None
    scales = tensor.quantization.scale.astype(np.float64)
    if not (np.isfinite(scales) & (scales >= 0)).all():  # converters do give a channel of zeros the scale 0
        raise InputError(f"Tensor '{tensor.name}' has a scale that is negative or not finite.")
    return scales


def _scale(tensor: Tensor) -> float:
    scales = _scales(tensor)
    if scales.size > 1 or scales[0] == 0:
        raise InputError(f"Tensor '{tensor.name}' needs exactly one scale, above 0.")
    return float(scales[0])


def _zero_point(tensor: Tensor) -> int:
    assert tensor.quantization is not None
    return int(tensor.quantization.zero_point[:1].sum())


_DERIVATIONS: dict[str, Callable[[Op, Tensor, Tensor], Terms | None]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"), _weighted),
    **dict.fromkeys(("ADD", "SUB"), _add),
    **dict.fromkeys(("LOGISTIC", "TANH"), _sigmoid),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), lambda op, x, y: _clamp(op.activation, y)),
    **dict.fromkeys(("QUANTIZE", "MEAN", "SUM"), lambda op, x, y: _rescale(_scale(x) / _scale(y))),
    "MUL": _mul,
    "RELU": lambda op, x, y: _rescale(_scale(x) / _scale(y)) | _clamp("RELU", y),
    "SOFTMAX": _softmax,
}
