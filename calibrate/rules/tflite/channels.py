"""Which input channel becomes which output channel, for .tflite operators that a positive scale passes through."""

import numpy as np

from qtools.dtypes import Array
from qtools.graph import Op, Tensor

Links = dict[int, tuple[Array, Array]] | None


def first_input(op: Op) -> Links:
    return _straight(op, [0])


def every_input(op: Op) -> Links:
    return _straight(op, list(range(len(op.inputs))))


def first_factor(op: Op) -> Links:
    """A product scales with any one of its factors."""
    width = _width(op.outputs[0])
    wide = [index for index, tensor in enumerate(op.operands) if not tensor.is_constant and _width(tensor) == width]
    return _straight(op, wide[:1]) if wide and op.input(0) is not op.input(1) else None


def numerator(op: Op) -> Links:
    return None if op.input(0).is_constant or op.input(0) is op.input(1) else first_input(op)


def reshaped(op: Op) -> Links:
    """Flattening repeats the channels along the new last axis."""
    before, after = _width(op.input(0)), _width(op.outputs[0])
    if not before or not after or after % before:
        return None
    return {0: (np.arange(after) % before, np.arange(after))}


def reduced(op: Op) -> Links:
    axes, rank = op.input(1), len(op.input(0).shape)
    return first_input(op) if axes.is_constant and rank and rank - 1 not in axes.values.ravel() % rank else None


def padded(op: Op) -> Links:
    width, paddings, fill = _width(op.input(0)), op.input(1), op.optional_input(2)
    if not width or not paddings.is_constant or (fill and not (fill.is_constant and not fill.values.any())):
        return None
    return {0: (np.arange(width), np.arange(width) + int(paddings.values[-1, 0]))}


def transposed(op: Op) -> Links:
    order = op.input(1)
    return first_input(op) if order.is_constant and order.size and order.values[-1] == order.size - 1 else None


def concatenated(op: Op) -> Links:
    if op.options.get("axis", 0) not in (-1, len(op.outputs[0].shape) - 1):
        return every_input(op)
    return side_by_side([_width(tensor) for tensor in op.operands])


def side_by_side(widths: list[int]) -> Links:
    if not all(widths):
        return None
    return {index: (np.arange(width), np.arange(width) + sum(widths[:index])) for index, width in enumerate(widths)}


def _straight(op: Op, positions: list[int]) -> Links:
    width = _width(op.outputs[0])
    if not width or any(_width(op.input(index)) != width for index in positions):
        return None
    return dict.fromkeys(positions, (np.arange(width), np.arange(width)))


def _width(tensor: Tensor) -> int:
    """The number of channels, or 0 if it is not known."""
    return max((tensor.shape_signature or tensor.shape or (0,))[-1], 0)
