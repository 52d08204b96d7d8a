"""A few neurons of a feed-forward block can be far larger than the rest, and no scale passes through GELU or SiLU.

The block is a sum over its neurons, so these outliers can run as a small block of their own, with their own ranges.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np

from calibrate.prepare.norms.algebra import dims
from calibrate.prepare.norms.standins import NORM, bias_of, is_dense, set_constant, with_width
from calibrate.refine.outliers.survey import Survey
from qtools.dtypes import Array
from qtools.graph import Graph, Op, Tensor
from qtools.graph.splice import Ops, replace_ops

_CURVES = ("GELU", "LOGISTIC", "TANH", "HARD_SWISH", "ELU")
_ELEMENTWISE = (*_CURVES, "ADD", "SUB", "MUL", "SQUARE", "RELU")
_SHARES = (64, 32, 16, 8)  # the outlier neurons are one in this many
_LEAST_GAIN = 4  # in the power of the rounding noise
_HUGE_ROW, _KNEE_BELOW = 16, 32  # the largest row's sum of squares over the smallest's, and over that of one levelled
_NEGLIGIBLE = 1e-4  # epsilon, which does notice a factor on a row, over the smallest variance


@dataclass
class Block:
    ups: list[Op]  # dense layers; a gated block has two
    between: list[Op]
    down: Op

    @property
    def hidden(self) -> Tensor:
        return self.down.input(0)


def find_blocks(graph: Graph, shared: Set[Tensor]) -> list[Block]:
    producers, consumers = graph.producers(), graph.consumers()
    blocks = []
    for down in (op for op in graph.ops if is_dense(op) and not op.activation):
        inside = [down.input(0)]
        for tensor in inside:  # grows as tensors are found
            if (op := producers.get(tensor)) and op.kind in _ELEMENTWISE:
                inside += [
                    t for t in dict.fromkeys(op.operands) if t not in inside and (t.size > 1 or not t.is_constant)
                ]
        ops = [op for op in graph.ops if op.outputs and op.outputs[0] in inside]
        block = Block([op for op in ops if is_dense(op)], [op for op in ops if op.kind in _ELEMENTWISE], down)
        known = len(block.ups + block.between) == len(inside) and not any(up.input(0) in inside for up in block.ups)
        private = all(t not in graph.outputs and set(consumers[t]) <= {*ops, down} for t in inside)
        private &= all(op.input(1) not in shared for op in [*block.ups, down])
        if known and private and len({t.shape for t in inside}) == 1 and any(op.kind in _CURVES for op in ops):
            blocks.append(block)
    return blocks


def split_blocks(graph: Graph, blocks: list[Block], found: Survey) -> int:
    """Returns how many of the blocks had outlier neurons."""
    count = 0
    for block in (block for block in blocks if block.hidden in found.peaks):
        peaks = found.peaks[block.hidden]
        if (outliers := _outlier_neurons(peaks)).any():
            count += 1
            ordinary_ops, outlier_ops = _part(block, ~outliers, "quiet"), _part(block, outliers, "loud")
            set_constant(outlier_ops[-1], 2, 0 * bias_of(block.down))
            total = Ops(block.down.outputs[0])
            total.add("ADD", *ordinary_ops[-1].outputs, *outlier_ops[-1].outputs)
            gone: dict[Op, list[Op]] = {op: [] for op in block.ups + block.between}
            replace_ops(graph, gone | {block.down: ordinary_ops + outlier_ops + total.finish()})
            _level_rows(graph, total[0], outlier_ops[-1], peaks[outliers], found)
    return count


def _outlier_neurons(peaks: Array) -> Array:
    """Which to set apart, if that pays. Rounding noise goes with the square of the largest value in a tensor."""
    order = np.argsort(-peaks, kind="stable")
    powers, width = np.square(peaks[order], dtype=np.float64), len(peaks)
    noise, count = min((n * powers[0] + (width - n) * powers[n], n) for n in (width // share for share in _SHARES))
    return np.isin(np.arange(width), order[: count if noise * _LEAST_GAIN < width * powers[0] else 0])


def _level_rows(graph: Graph, total: Op, down: Op, peaks: Array, found: Survey) -> None:
    """If the outliers make a few rows huge, and only a norm reads the residual sum, shrink those rows before they
    are summed. A norm does not notice a factor on a row."""
    consumers, hidden = graph.consumers(), down.input(0)
    chain = [total]
    while (
        len(chain) < 3
        and len(readers := consumers[chain[-1].outputs[0]]) == 1
        and chain[-1].outputs[0] not in graph.outputs
    ):
        chain += readers
    if [op.kind for op in chain] != ["ADD", "ADD", NORM] or chain[1].activation or chain[2] not in found.energies:
        return
    _, residual, norm = chain
    low, high = found.energies[norm]
    reach = np.square(down.input(1).values).sum(0)  # what each neuron's square adds to a row's sum of squares
    largest = reach * np.square(peaks)
    pays = high > _HUGE_ROW * low and largest.sum() > high / 4 and norm.options["epsilon"] < _NEGLIGIBLE * low
    if not pays or dims(hidden)[:-1] != dims(norm.input(0))[:-1] or residual.inputs[0] is residual.inputs[1]:
        return
    knee, narrow = max(high, largest.max()) / _KNEE_BELOW, with_width(hidden, "", 1)
    ops = Ops(norm.input(0))
    squares = ops.add("MUL", hidden, hidden, like=hidden)
    energy = ops.add("FULLY_CONNECTED", squares, reach[None] / knee, [1.0], like=narrow, keep_num_dims=True)
    factor = ops.add("RSQRT", energy, like=narrow)
    down.inputs[0] = ops.add("MUL", hidden, factor, like=hidden)
    ops.append(down)
    rest = ops.add("ADD", *(total.input(0) if tensor in total.outputs else tensor for tensor in residual.operands))
    ops.add("ADD", ops.add("MUL", rest, factor), *down.outputs)
    replace_ops(graph, {down: [], total: [], residual: ops.finish()})
    del found.energies[norm]  # no longer true


def _part(block: Block, neurons: Array, label: str) -> list[Op]:
    """A copy of the block with only those neurons."""
    twins: dict[Tensor, Tensor] = {}
    ops = []
    for op in [*block.ups, *block.between, block.down]:
        old = op.outputs[0]
        twins[old] = with_width(old, f"{old.name}/{label}", old.shape[-1] if op is block.down else int(neurons.sum()))
        inputs = [tensor and twins.get(tensor, tensor) for tensor in op.inputs]
        ops.append(replace(op, inputs=inputs, outputs=[twins[old]], options=dict(op.options)))
        if op is block.down:
            set_constant(ops[-1], 1, op.input(1).values[:, neurons])
        elif op in block.ups:
            set_constant(ops[-1], 1, op.input(1).values[neurons])
            set_constant(ops[-1], 2, bias_of(op)[neurons])
    return ops
