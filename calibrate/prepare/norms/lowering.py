"""The one way in which a norm is spelled out, in operators whose integer kernels lose little.

Rows are laid out as [1, rows, 1, channels]. In that shape BATCH_MATMUL sums each row's squares in a wide accumulator,
and a 1x1 DEPTHWISE_CONV_2D applies a factor to each channel with a single rounding.
"""

from collections.abc import Sequence

import numpy as np

from calibrate.context import Context
from calibrate.prepare.norms.algebra import dims
from calibrate.prepare.norms.standins import AFFINE, NORM
from qtools.dtypes import Array
from qtools.graph import VALID, Graph, Op, Tensor
from qtools.graph.splice import Ops, replace_ops

_WIDEST_DOT = 2**15  # more products of 8-bit values than this can overflow int32
_INT32 = 2


def lower_norms(graph: Graph, context: Context) -> dict[Tensor, Tensor]:
    """Replace the stand-ins. Returns the sum of squares, with its epsilon, behind each NORM's result."""
    replacements: dict[Op, Ops] = {}
    as_rows: dict[Tensor, Tensor] = {}
    energies: dict[Tensor, Tensor] = {}
    for op in (op for op in graph.ops if op.kind in (NORM, AFFINE)):
        source, result = op.input(0), op.outputs[0]
        ops = replacements[op] = _RowOps(result, context)
        rows = as_rows.get(source) or ops.add("RESHAPE", source, ops.shape((1, -1, 1, source.shape[-1])), like=ops.wide)
        if op.kind == NORM:
            as_rows[result], energies[result] = ops.norm(rows, **op.options)
        else:
            as_rows[result] = ops.by_channel(rows, **op.options)
        shape: Tensor = ops.shape(dims(result))
        if dims(result).count(-1) > 1:
            shape = ops.add("SHAPE", source, like=Tensor("", "int32", (len(source.shape),)), out_type=_INT32)
        ops.add("RESHAPE", as_rows[result], shape)
        ops.finish()
    replace_ops(graph, replacements)
    return energies


class _RowOps(Ops):
    def __init__(self, stem: Tensor, context: Context) -> None:
        super().__init__(stem)
        self.context, self.width = context, stem.shape[-1]
        self.wide, self.narrow = (
            Tensor(
                "", shape=(1, stem.size // self.width, 1, n), shape_signature=(1, -1, 1, n) if stem.is_dynamic else None
            )
            for n in (self.width, 1)
        )

    def shape(self, sizes: Sequence[int]) -> Tensor:
        return self.constant(sizes, "int32")

    def norm(
        self, rows: Tensor, centred: bool, epsilon: float, scales: Array, knee: float = 0
    ) -> tuple[Tensor, Tensor]:
        """With a knee, rows whose sum of squares is above it are first brought down to about the same size."""
        if centred:
            rows = self.add("SUB", rows, self.mean(rows, scales), like=self.wide)
        if not knee:
            energy = self.energy(rows, scales, epsilon)
            return self.times(rows, self.add("RSQRT", energy, like=self.narrow)), energy
        coarse = self.add("RSQRT", self.energy(rows, scales, knee), like=self.narrow)
        energy = self.energy(self.times(rows, coarse), scales, epsilon)
        fine = self.add("RSQRT", energy, like=self.narrow)
        return self.times(rows, self.add("MUL", coarse, fine, like=self.narrow)), energy

    def times(self, rows: Tensor, factors: Tensor) -> Tensor:
        return self.add("MUL", rows, factors, like=self.wide)

    def mean(self, rows: Tensor, scales: Array) -> Tensor:
        if (scales == 1).all():
            return self.add("MEAN", rows, self.shape([3]), like=self.narrow, keep_dims=True)
        return self.dense(self.dense(rows, scales[None] / self.width), 1 / scales[:, None])

    def dense(self, rows: Tensor, weights: Array, bias: list[float] | None = None) -> Tensor:
        like = self.narrow if len(weights) == 1 else self.wide
        return self.add("FULLY_CONNECTED", rows, weights, bias, like=like, keep_num_dims=True)

    def energy(self, rows: Tensor, scales: Array, epsilon: float) -> Tensor:
        if (scales != 1).any():
            rows = self.by_channel(rows, scales, np.zeros(self.width))
        dot = Op("BATCH_MATMUL", [rows, rows], [self.narrow], {"adj_y": True})
        if self.width > _WIDEST_DOT or self.context.table.objection(
            dot, "int8"
        ):  # not SUM: one of its kernels is wrong
            return self.dense(self.times(rows, rows), np.ones((1, self.width)), [epsilon])
        total = self.add(dot.kind, rows, rows, like=self.narrow, **dot.options)
        return self.add("ADD", total, epsilon, like=self.narrow) if epsilon else total

    def by_channel(self, rows: Tensor, gain: Array, offset: Array, **options: int) -> Tensor:
        options |= {"padding": VALID, "stride_h": 1, "stride_w": 1, "depth_multiplier": 1}
        return self.add("DEPTHWISE_CONV_2D", rows, gain.reshape(1, 1, 1, -1), offset, like=self.wide, **options)
