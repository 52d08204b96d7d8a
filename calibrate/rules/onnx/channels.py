"""Which input channel becomes which output channel, for ONNX operators that a positive scale passes through."""

import math

import numpy as np

from calibrate.rules.tflite.channels import Links, side_by_side
from qtools.graph import Op, Tensor


def channel_axis(rank: int) -> int:
    """Images and volumes are channels first; matrices and sequences have their features last."""
    return 1 if rank > 3 else rank - 1


def first_input(op: Op) -> Links:
    """For operators on [batch, channel, ...], whose channels a tensor of rank 3 does not have last."""
    return _straight(op, [0]) if len(op.input(0).shape) != 3 else None


def every_input(op: Op) -> Links:
    return _straight(op, list(range(len(op.inputs))))


def one_factor(op: Op) -> Links:
    if op.input(0) is op.input(1):
        return None
    return _straight(op, [0]) or _straight(op, [1])


def flattened(op: Op) -> Links:
    """[batch, channel, ...] to [batch, features]: each channel becomes a run of features."""
    source, result = op.input(0), op.outputs[0]
    rest = (source.shape_signature or source.shape)[1:]
    if len(source.shape) < 4 or len(result.shape) != 2 or -1 in rest or math.prod(rest) != _width(result):
        return None
    features = np.arange(_width(result))
    return {0: (features // math.prod(rest[1:]), features)}


def transposed(op: Op) -> Links:
    order = op.options.get("perm")
    return _straight(op, [0]) if order and order[channel_axis(len(order))] == channel_axis(len(order)) else None


def concatenated(op: Op) -> Links:
    rank = len(op.outputs[0].shape)
    if not rank or op.options.get("axis", 0) % rank != channel_axis(rank):
        return every_input(op)
    return side_by_side([_width(tensor) for tensor in op.operands])


def _straight(op: Op, positions: list[int]) -> Links:
    result, inputs = op.outputs[0], [op.input(index) for index in positions]
    width = _width(result)
    if not width or any((_width(tensor), len(tensor.shape)) != (width, len(result.shape)) for tensor in inputs):
        return None
    return dict.fromkeys(positions, (np.arange(width), np.arange(width)))


def _width(tensor: Tensor) -> int:
    """The number of an activation's channels; 0 for a constant, or if it is not known."""
    dims = tensor.shape_signature or tensor.shape
    return max(dims[channel_axis(len(dims))], 0) if dims and not tensor.is_constant else 0
