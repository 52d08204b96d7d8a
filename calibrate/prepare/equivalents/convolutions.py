"""Convolutions over three axes, as convolutions over two whose input has neighbouring frames in its channels."""

import numpy as np

from qtools.dtypes import Array
from qtools.graph import SAME, Op, Tensor
from qtools.graph.shaping import ShapedOps, dims, product, template

_OF_TWO_AXES = ("padding", "stride_h", "stride_w", "fused_activation_function")


def _is_plain(op: Op, x: Tensor, bias: Tensor | None) -> bool:
    return op.input(1).is_constant and (not bias or bias.is_constant) and len(x.shape) == 5 and -1 not in dims(x)[1:]


def _stacked(ops: ShapedOps, x: Tensor, starts: list[int], count: int, step: int) -> Tensor:
    """[batch * count, height, width, taps * channels]: for each tap, `count` frames from its start. Others are zero."""
    batch, depth, height, width, channels = dims(x)
    before, after = max(-min(starts), 0), max(max(starts) + (count - 1) * step + 1 - depth, 0)
    frames = ops.pad(
        ops.reshape(x, (batch, depth, height * width, channels)), [(0, 0), (before, after), (0, 0), (0, 0)]
    )
    taps = [ops.take(frames, 1, slice(before + s, before + s + (count - 1) * step + 1, step)) for s in starts]
    return ops.reshape(ops.join(taps, 3), (product([batch, count]), height, width, len(starts) * channels))


def _flat_weights(op: Op, values: Array) -> Tensor:
    """From [out, height, width, taps, in]."""
    return Tensor.constant(op.input(1).name, values.reshape(*values.shape[:3], -1))


def _convolve(op: Op, ops: ShapedOps) -> Tensor | None:
    x, bias, options = op.input(0), op.optional_input(2), op.options
    if not _is_plain(op, x, bias):
        return None
    weights, (_, count, *plane) = op.input(1).values, op.outputs[0].shape
    step, dilation = options.get("stride_d", 1), options.get("dilation_d_factor", 1)
    reach = (count - 1) * step + (len(weights) - 1) * dilation + 1
    before = max(reach - x.shape[1], 0) // 2 if options.get("padding", SAME) == SAME else 0
    frames = _stacked(ops, x, [tap * dilation - before for tap in range(len(weights))], count, step)
    kept = {key: options[key] for key in (*_OF_TWO_AXES, "dilation_h_factor", "dilation_w_factor") if key in options}
    operands = frames, _flat_weights(op, weights.transpose(4, 1, 2, 0, 3)), bias or np.zeros(plane[-1])
    result = ops.add("CONV_2D", *operands, like=template((dims(frames)[0], *plane)), **kept)
    return ops.reshape(result, (dims(x)[0], count, *plane))


def _convolve_transposed(op: Op, ops: ShapedOps) -> Tensor | None:
    """With a stride of n, every n-th output frame takes the same taps: each such phase is one TRANSPOSE_CONV."""
    x, bias, options = op.input(2), op.optional_input(3), op.options
    if not _is_plain(op, x, bias) or any(options.get(f"dilation_{axis}_factor", 1) != 1 for axis in "dhw"):
        return None
    weights, (_, depth, *plane) = op.input(1).values, op.outputs[0].shape
    if -1 in dims(op.outputs[0])[1:]:
        return None
    batch, step = dims(x)[0], options.get("stride_d", 1)
    count, reach = -(-depth // step), (x.shape[1] - 1) * step + len(weights)
    before = max(reach - depth, 0) // 2 if options.get("padding", SAME) == SAME else 0
    phases = []
    for phase in range(step):
        taps = list(range((phase + before) % step, len(weights), step))
        values = weights[taps] if taps else np.zeros_like(weights[:1])
        frames = _stacked(ops, x, [(phase + before - tap) // step for tap in taps] or [0], count, 1)
        sizes = (dims(frames)[0], *plane)
        shape = ops.integers(sizes)
        if batch < 0:
            found = ops.add("SHAPE", frames, like=template([4], "int32"), out_type=2)
            shape = ops.join([ops.take(found, 0, slice(1)), ops.integers(plane)], 0)
        operands = shape, _flat_weights(op, values.transpose(3, 1, 2, 0, 4)), frames, *([bias] if bias else [])
        result = ops.add(
            "TRANSPOSE_CONV", *operands, like=template(sizes), **{k: options[k] for k in _OF_TWO_AXES if k in options}
        )
        phases.append(ops.reshape(result, (batch, count, product(plane[:2]), plane[2])))
    joined = ops.reshape(ops.join(phases, 2), (batch, count * step, product(plane[:2]), plane[2]))
    return ops.reshape(ops.take(joined, 1, slice(depth)), (batch, depth, *plane))


RECIPES = {"CONV_3D": _convolve, "CONV_3D_TRANSPOSE": _convolve_transposed}
