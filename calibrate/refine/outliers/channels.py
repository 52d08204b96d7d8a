"""Norms whose input has a few channels, or a few rows, far larger than the rest."""

from collections.abc import Set

import numpy as np

from calibrate.prepare.norms.standins import affine, is_dense
from calibrate.prepare.norms.streams import find_streams, scale_inputs
from calibrate.refine.outliers.survey import Survey
from qtools.dtypes import Array
from qtools.graph import Graph, Op, Tensor

_WIDE_SPREAD = 32  # of the rows' sums of squares; beyond it the smallest is left with too few levels
_WIDE_SPREAD_BESIDE_OUTLIERS = 8  # outlier channels have taken most of the levels already
_KNEE_BELOW = 32  # the largest sum over the knee, which must itself be a few steps
_ORDINARY = 1.5  # a channel up to this many times the median one is left alone
_LEAST_EXCESS = 2
_HARMS_WEIGHTS = 24  # a larger scale would leave the other columns of a dense layer too few levels
_WEIGHTS_SHARE = 0.5  # the power of a channel's excess that dense layers then take on
_LEVELS = 127


def add_knees(graph: Graph, found: Survey) -> int:
    """Give a coarse first stage to each norm whose rows differ widely in size. Returns how many got one."""
    consumers, count = graph.consumers(), 0
    for op in (op for op in graph.ops if op in found.energies):
        low, high = found.energies[op]
        has_outliers = op.input(0) in found.peaks and excess_of(found.peaks[op.input(0)]).max() >= _LEAST_EXCESS
        if high > (_WIDE_SPREAD_BESIDE_OUTLIERS if has_outliers else _WIDE_SPREAD) * low:
            knee, epsilon = max(np.sqrt(low * high), high / _KNEE_BELOW), op.options["epsilon"]
            # With e = s / (s + knee) left of a sum s, (s + epsilon) / (s + knee) is share * e + 1 - share.
            share = 1 - epsilon / knee
            op.options |= {"knee": knee, "epsilon": (1 - share) / share}
            for reader in consumers[op.outputs[0]]:
                scale_inputs(reader, np.array(share**-0.5))
            count += 1
    return count


def shrink_outlier_channels(graph: Graph, found: Survey, shared: Set[Tensor]) -> int:
    """Carry them scaled down from the layers that write them to those that read them. Returns how many there were."""
    consumers, count = graph.consumers(), 0
    for stream in (stream for stream in find_streams(graph, shared) if stream.inside or stream.sources):
        peaks = [found.peaks[tensor] for tensor in stream.tensors if tensor in found.peaks]
        excess = np.max([excess_of(own) for own in peaks], 0) if peaks else np.ones(1)
        if excess.max() >= _LEAST_EXCESS:
            scales = _on_grid(excess)
            stream.shrink(scales)
            for op in stream.norms:
                _hand_on(graph, op, consumers[op.outputs[0]], scales, found)
            count += int((scales > 1).sum())
    return count


def excess_of(peaks: Array) -> Array:
    ordinary = _ORDINARY * np.median(peaks)
    return np.maximum(peaks / ordinary, 1) if ordinary else np.ones(len(peaks))


def _on_grid(scales: Array) -> Array:
    """Nearby scales that int8 holds exactly, since they are the weights of the layer that takes each row's mean."""
    unit = max(_LEVELS // scales.max(), 1)
    levels: Array = np.rint(np.interp(scales, (1, scales.max()), (unit, _LEVELS)))
    return levels / unit


def _hand_on(graph: Graph, norm: Op, readers: list[Op], scales: Array, found: Survey) -> None:
    """The norm's result is scaled as its input is. Dense layers get a copy in which they bear only part of that."""
    result = norm.outputs[0]
    dense = [op for op in readers if is_dense(op)] if scales.max() > _HARMS_WEIGHTS and result in found.peaks else []
    if dense:
        milder, copy = excess_of(found.peaks[result]) ** _WEIGHTS_SHARE, result.like(f"{result.name}/balanced")
        graph.ops.insert(graph.ops.index(norm) + 1, affine(result, copy, scales / milder, np.zeros(len(scales))))
    for op in readers:
        op.inputs[0] = copy if op in dense else result
        scale_inputs(op, milder if op in dense else scales)
