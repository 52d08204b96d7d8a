"""A stream has one scale for each channel from end to end, though its outliers move from channel to channel on the way.
Cut into sections, it has scales that suit each of them, for one more rounding at every cut."""

from collections.abc import Set

import numpy as np

from calibrate.prepare.norms.standins import affine
from calibrate.prepare.norms.streams import Stream, find_streams
from calibrate.refine.outliers.channels import excess_of
from calibrate.refine.outliers.survey import Survey
from qtools.dtypes import Array
from qtools.graph import Graph, Op, Tensor

_LEAST_GAIN = 0.02  # the share of the uncut stream's noise that a cut must save, to pay for its time


def cut_streams(graph: Graph, found: Survey, shared: Set[Tensor]) -> int:
    """Returns the number of cuts."""
    count, consumers = 0, graph.consumers()
    for stream in find_streams(graph, shared):
        norms = [op for op in graph.ops if op in stream.norms and op.input(0) in found.peaks and op in found.energies]
        sums = [_next_sum(stream, consumers[op.input(0)]) for op in norms]
        if any(sums):
            peaks = np.array([found.peaks[op.input(0)] for op in norms], np.float64)
            energies = np.array([found.energies[op][0] for op in norms])
            for index in _best_cuts(peaks, energies, [bool(ops) for ops in sums]):
                _cut(graph, norms[index].input(0), sums[index], found)
                count += 1
    return count


def _next_sum(stream: Stream, readers: list[Op]) -> list[Op]:
    """What carries the tensor on, past the norm that reads it."""
    return [op for op in readers if op in stream.inside]


def _best_cuts(peaks: Array, energies: Array, can_cut: list[bool]) -> list[int]:
    """After which of the tensors to cut. `peaks` is [tensors, channels]."""
    excess = np.array([excess_of(own) for own in peaks])

    def noise(start: int, end: int) -> float:
        """Of rounding those tensors, and the one before them once more, as shares of their smallest rows."""
        rounded = slice(max(start - 1, 0), end)
        scales = excess[rounded].max(0)
        return float(np.square(scales).sum() * (np.square(peaks[rounded] / scales).max(1) / energies[rounded]).sum())

    price = _LEAST_GAIN * noise(0, len(peaks))
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for end in (end for end in range(1, len(peaks) + 1) if can_cut[end - 1] or end == len(peaks)):
        best[end] = min((cost + noise(start, end) + price, [*cuts, end - 1]) for start, (cost, cuts) in best.items())
    return best[len(peaks)][1][:-1]


def _cut(graph: Graph, tensor: Tensor, readers: list[Op], found: Survey) -> None:
    """With a gain of 1, which the sections on both sides then change."""
    width, carried = tensor.shape[-1], tensor.like(f"{tensor.name}/rescaled")
    graph.ops.insert(graph.ops.index(readers[0]), affine(tensor, carried, np.ones(width), np.zeros(width)))
    found.peaks[carried] = found.peaks[tensor]
    for op in readers:
        op.inputs = [carried if operand is tensor else operand for operand in op.inputs]
