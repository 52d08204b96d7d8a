"""What kernels work out once, before they run: clamps, softmax's scaling, and power-of-two tests."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qtools.dtypes import EVERYTHING, Array, integer_limits
from qtools.elementwise import Numbers, integers, positive_float32, reals, require, result, type_name
from qtools.fixedpoint.multipliers import quantize_multiplier
from qtools.fixedpoint.rounding import round_away
from qtools.graph import CLAMPS, Activation

_BOUNDS = np.array([CLAMPS.get(activation, EVERYTHING) for activation in Activation], np.float32)


def checked_log2(x: ArrayLike) -> tuple[Numbers, Numbers]:
    """(is_power_of_two, log2), both as TFLite finds them in float32: x may be 0.07 % off a power of two."""
    # Narrowing a float64 log gives the same on every CPU; NumPy's float32 log does not.
    log2 = np.log(positive_float32("x", x), dtype=np.float64).astype(np.float32) * np.float32(1 / math.log(2))
    rounded = round_away(log2)
    return result(abs(log2 - rounded) < np.float32(1e-3), np.bool_), result(rounded)


def calculate_input_radius(
    integer_bits: ArrayLike, left_shift: ArrayLike, total_signed_bits: ArrayLike = 31
) -> Numbers:
    """The largest input difference that, shifted left, still fits a number with `integer_bits` integer bits."""
    bits, shift = integers("integer_bits", integer_bits, 0, 30), integers("left_shift", left_shift, 0, 62)
    total = integers("total_signed_bits", total_signed_bits, 0, 62)
    named = {"integer_bits": bits, "total_signed_bits": total}
    require(total >= bits, "total_signed_bits must be at least integer_bits", **named)
    radius = ((1 << bits) - 1) << (total - bits) >> shift
    require(radius < 2**31, "The radius must fit int32", **named, left_shift=shift)
    return result(radius)


def preprocess_softmax_scaling(
    beta: ArrayLike, input_scale: ArrayLike, input_integer_bits: ArrayLike, *, single_rounding: bool = False
) -> tuple[Numbers, Numbers]:
    """(multiplier, left_shift) that take a difference of inputs to exp's argument. Kernels use 5 integer bits."""
    beta, scale = reals("beta", beta).astype(np.float64), reals("input_scale", input_scale).astype(np.float64)
    bits = integers("input_integer_bits", input_integer_bits, 0, 30)
    with np.errstate(over="ignore", invalid="ignore"):
        real = np.minimum(beta * scale * (1 << (31 - bits)), 2**30 - 1 if single_rounding else 2**31 - 1)
    rule = "beta * input_scale * 2^(31 - input_integer_bits) must be above 1"
    require(real > 1, rule, beta=beta, input_scale=scale, input_integer_bits=bits)
    return quantize_multiplier(real, single_rounding=single_rounding)


def calculate_activation_range(activation: ArrayLike, dtype: DTypeLike) -> tuple[Numbers, Numbers]:
    """(min, max) of a fused activation in float32, int32 or int64. A side with no bound is the type's finite limit."""
    name = type_name(dtype, ("float32", "int32", "int64"))
    limits = np.finfo(name) if name == "float32" else np.iinfo(name)
    low, high = (
        result(np.where(np.isinf(bound), np.array(limit, name), _finite(bound).astype(name)), name)
        for bound, limit in zip(_bounds(activation), (limits.min, limits.max), strict=True)
    )
    return low, high


def calculate_activation_range_quantized(
    activation: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, dtype: DTypeLike, *, narrow_range: bool = False
) -> tuple[Numbers, Numbers]:
    """(min, max) of a fused activation as stored int8, uint8 or int16 values.

    `narrow_range` is onert-micro's convention: the signed types start at -127 and -32767.
    """
    least, most = integer_limits(type_name(dtype, ("int8", "uint8", "int16")))
    low, high = _bounds(activation)
    scale, zero_point = positive_float32("scale", scale), integers("zero_point", zero_point, least, most)
    with np.errstate(over="ignore"):
        low_steps, high_steps = round_away(low / scale), round_away(high / scale)
    # No activation's lower bound is further from zero than its upper one.
    require(np.isinf(high) | (high_steps < 2**31), "The activation's bound over scale must fit int32", scale=scale)
    least += narrow_range and least < 0
    return result(np.maximum(low_steps + zero_point, least)), result(np.minimum(high_steps + zero_point, most))


def _bounds(activation: ArrayLike) -> tuple[Array, Array]:
    """Real bounds for names, in any case, or for the schema's codes. TANH and SIGN_BIT clamp nothing, as in TFLite."""
    given = np.asarray(activation)
    if given.dtype.kind in "UO":
        words = np.strings.upper(given.astype(str))[..., None]
        matches = (words == [a.name for a in Activation]) | (words == [str(a.value) for a in Activation])
        require(matches.any(-1), f"activation must be one of {', '.join(Activation.__members__)}", activation=given)
        given = matches.argmax(-1)
    bounds = _BOUNDS[integers("activation", given, 0, len(Activation) - 1)]
    return bounds[..., 0], bounds[..., 1]


def _finite(bound: Array) -> Array:
    return np.where(np.isinf(bound), 0, bound)
