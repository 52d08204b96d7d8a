"""What the two files show without running: the weights' error, and scales that contradict each other."""

from dataclasses import dataclass

import numpy as np

from calibrate.report.pairing import Pair
from calibrate.rules.rule import Table
from calibrate.runtime.reference import decibels
from qtools.dtypes import Array
from qtools.graph import Tensor
from qtools.graph.encoding import real_values

_BEYOND_ROUNDING = 0.6  # RMS error in steps; rounding to nearest gives 0.29
_SCALE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Weights:
    sqnr_db: float
    rescaled_sqnr_db: float  # allowing a factor for each input channel and each output channel
    refitted: bool  # they are not the float weights rounded, nor a multiple of those
    per_channel: bool


@dataclass(frozen=True)
class Contradiction:
    """An operator's input scale is `ratio` times the one that its bias, or its output, was encoded for."""

    source: Tensor
    ratio: float
    weights: Tensor | None


def compare_weights(pair: Pair, table: Table) -> Weights | None:
    layer = pair.op and table.layer(pair.op)
    if not (layer and pair.op and pair.quantized_op and pair.quantized_op.kind == pair.op.kind):
        return None
    ours, theirs = pair.op.input(layer.weights), pair.quantized_op.input(layer.weights)
    if not (theirs.is_constant and theirs.is_quantized and theirs.quantization and theirs.shape == ours.shape):
        return None
    wanted, got = (
        matrix.reshape(*matrix.shape[:2], -1, ours.shape[layer.in_axis])  # [groups, out, taps, in]
        for matrix in (layer.matrix(ours.values), layer.matrix(real_values(theirs)))
    )
    if pair.is_centred:
        wanted = wanted - wanted.mean(1, keepdims=True)
    signal, steps = _power(wanted), theirs.quantization.scale
    plain = decibels(signal, _power(wanted - got))
    off = np.square(got - _scaled_to(wanted, got, (0, 1, 2, 3))).mean((2, 3)).ravel()
    refitted = bool(np.median(np.sqrt(off) / steps) > _BEYOND_ROUNDING) if steps.size in (1, off.size) else False
    for _ in range(6 if refitted else 0):
        got = _scaled_to(_scaled_to(got, wanted, (2, 3)), wanted, (1, 2))
    return Weights(plain, decibels(signal, _power(wanted - got)), refitted, steps.size > 1 or off.size == 1)


def find_contradiction(pair: Pair, table: Table) -> Contradiction | None:
    op = pair.quantized_op
    rule = op and table.get(op)
    if not (op and rule and pair.op and pair.op.kind == op.kind):
        return None
    weights = None
    if layer := table.layer(pair.op):
        source, weights = op.input(layer.data), op.input(layer.weights)
        ratios = _scales(source) * _scales(weights) / _scales(op.optional_input(layer.bias))
    elif rule.shares_encoding and rule.data and len(rule.data) == 1:
        source = op.input(rule.data[0])
        ratios = _scales(source) / _scales(op.outputs[0])
    else:
        return None
    ratio = float(np.median(ratios))
    return Contradiction(source, ratio, weights) if 0 < ratio < np.inf and abs(ratio - 1) > _SCALE_TOLERANCE else None


def _scales(tensor: Tensor | None) -> Array:
    known = tensor and tensor.is_quantized and tensor.quantization
    return np.where(known.scale > 0, known.scale.astype(np.float64), np.nan) if known else np.array([np.nan])


def _scaled_to(values: Array, target: Array, axes: tuple[int, ...]) -> Array:
    overlap, power = (values * target).sum(axes, keepdims=True), np.square(values).sum(axes, keepdims=True)
    return np.asarray(values * np.divide(overlap, power, out=np.ones_like(power), where=power > 0))


def _power(values: Array) -> float:
    return float(np.square(values).sum(dtype=np.float64))
