"""Equivalents of operators that move values, from simpler ones of lower rank and with fewer inputs."""

from itertools import groupby

import numpy as np

from calibrate.rules.tflite.micro import MOST_JOINED
from qtools.graph import Op, Tensor
from qtools.graph.shaping import ShapedOps, dims, product, slices_of, template

_MOST_PIECES = 128  # of one tensor, each cut out or joined by an operator


def _can_reshape(*tensors: Tensor) -> bool:
    return all(-1 not in dims(tensor)[1:] for tensor in tensors)


def _merge_broadcast_axes(op: Op, ops: ShapedOps) -> Tensor | None:
    """Neighbouring axes that every operand either has or lacks become one."""
    result = op.outputs[0]
    if not _can_reshape(result, *op.operands):
        return None
    shapes = [(1,) * (len(result.shape) - len(tensor.shape)) + dims(tensor) for tensor in op.operands]
    axes = [axis for axis, size in enumerate(dims(result)) if size != 1]
    runs = [list(run) for _, run in groupby(axes, lambda axis: [shape[axis] == 1 for shape in shapes])]
    if len(runs) >= len(result.shape):
        return None
    merged = ([product([shape[axis] for axis in run]) for run in runs] for shape in shapes)
    operands = [ops.reshape(tensor, sizes) for tensor, sizes in zip(op.operands, merged, strict=True)]
    return ops.reshape(ops.each(op.kind, *operands, **op.options), dims(result))


def _join_in_stages(op: Op, ops: ShapedOps) -> Tensor | None:
    parts, axis = op.operands, op.options.get("axis", 0)
    if len(op.outputs[0].shape) > 4 and not op.outputs[0].is_dynamic:
        flat = [ops.around(part, axis % len(part.shape)) for part in parts]
        return ops.reshape(ops.join(flat, 1), op.outputs[0].shape)
    if len(parts) <= MOST_JOINED:
        return None
    while len(parts) > 1:
        parts = [ops.join(parts[start : start + MOST_JOINED], axis) for start in range(0, len(parts), MOST_JOINED)]
    return parts[0]


def _slice_by_axis(op: Op, ops: ShapedOps) -> Tensor | None:
    x, index = op.input(0), slices_of(op)
    if index is None or x.is_dynamic or not op.outputs[0].size:
        return None
    sizes = list(x.shape)
    for axis, entry in enumerate(entry for entry in index if entry is not None):
        part = entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)
        if range(sizes[axis])[part] != range(sizes[axis]):
            x = ops.take(ops.around(ops.reshape(x, sizes), axis), 1, part)
            sizes[axis] = x.shape[1]
    return ops.reshape(x, op.outputs[0].shape)


def _pad_by_axis(op: Op, ops: ShapedOps) -> Tensor | None:
    x = op.input(0)
    if not op.input(1).is_constant or x.is_dynamic or len(x.shape) <= 4:
        return None
    sizes = list(x.shape)
    for axis, widths in enumerate(op.input(1).values.tolist()):
        if any(widths):
            x, sizes[axis] = ops.around(ops.reshape(x, sizes), axis), sizes[axis] + sum(widths)
            like = template((x.shape[0], sizes[axis], x.shape[2]), x.dtype)
            x = ops.add(op.kind, x, ops.integers([[0, 0], widths, [0, 0]]), *op.inputs[2:], like=like, **op.options)
    return ops.reshape(x, sizes)


def _permute(ops: ShapedOps, x: Tensor, sizes: list[int], order: list[int]) -> Tensor:
    """Transpose `x`, seen with those sizes, by swaps of rank 4. The result's shape is left to the caller."""
    now, order = ([axis for axis in axes if sizes[axis] != 1] for axes in (range(len(sizes)), order))
    for place in range(len(order)):
        start = end = now.index(order[place])
        while end < len(now) and now[end] == order[place + end - start]:
            end += 1
        if start > place:
            blocks = now[:place], now[place:start], now[start:end], now[end:]
            x = ops.transpose(ops.reshape(x, [product([sizes[a] for a in block]) for block in blocks]), (0, 2, 1, 3))
            now = [*blocks[0], *blocks[2], *blocks[1], *blocks[3]]
    return x


def _transpose_in_steps(op: Op, ops: ShapedOps) -> Tensor | None:
    x = op.input(0)
    if not op.input(1).is_constant or x.is_dynamic or len(x.shape) <= 4:
        return None
    return ops.reshape(
        _permute(ops, x, list(x.shape), (op.input(1).values % len(x.shape)).tolist()), op.outputs[0].shape
    )


def _move_blocks(op: Op, ops: ShapedOps) -> Tensor | None:
    x, result, block = op.input(0), op.outputs[0], op.options.get("block_size", 1)
    if x.is_dynamic:
        return None
    batch, height, width, depth = (x if op.kind == "DEPTH_TO_SPACE" else result).shape
    middle = (width, block) if op.kind == "DEPTH_TO_SPACE" else (block, width)
    x = ops.transpose(ops.reshape(x, (batch * height, *middle, depth // block)), (0, 2, 1, 3))
    return ops.reshape(x, result.shape)


def _pad_first(op: Op, ops: ShapedOps) -> Tensor | None:
    """SPACE_TO_BATCH_ND."""
    x, blocks, widths = op.operands
    if not (widths.is_constant and widths.values.any()):
        return None
    padded = ops.pad(x, [(0, 0), *widths.values.tolist(), *[(0, 0)] * (len(x.shape) - 1 - len(widths.values))])
    return ops.add(op.kind, padded, blocks, ops.integers(np.zeros(widths.shape)))


def _repeat(ops: ShapedOps, x: Tensor, counts: list[int]) -> Tensor | None:
    if not all(0 < count <= _MOST_PIECES for count in counts):
        return None
    for axis, count in enumerate(counts):
        x = ops.join([x] * count, axis)
    return x


def _tile(op: Op, ops: ShapedOps) -> Tensor | None:
    return _repeat(ops, op.input(0), op.input(1).values.tolist()) if op.input(1).is_constant else None


def _broadcast(op: Op, ops: ShapedOps) -> Tensor | None:
    x, shape = op.input(0), op.outputs[0].shape
    if x.is_dynamic or not op.input(1).is_constant or not x.size:
        return None
    x = ops.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return _repeat(ops, x, [size // own for size, own in zip(shape, x.shape, strict=True)])


def _pick(ops: ShapedOps, x: Tensor, axis: int, indices: list[int]) -> Tensor | None:
    """As [before, picked, after], from a slice for each run of neighbours."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    if x.is_dynamic or x.is_constant or not 0 < len(runs) <= _MOST_PIECES or min(indices) < 0:
        return None
    x = ops.around(x, axis % len(x.shape))
    return ops.join([ops.take(x, 1, slice(run[0], run[-1] + 1)) for run in runs], 1)


def _gather(op: Op, ops: ShapedOps) -> Tensor | None:
    if not op.input(1).is_constant or op.options.get("batch_dims"):
        return None
    picked = _pick(ops, op.input(0), op.options.get("axis", 0), op.input(1).values.ravel().tolist())
    return picked and ops.reshape(picked, op.outputs[0].shape)


def _reverse(op: Op, ops: ShapedOps) -> Tensor | None:
    x, axes = op.operands
    if not axes.is_constant:
        return None
    if (axes.values < 0).any():
        return ops.add(op.kind, x, ops.integers(axes.values % len(x.shape)))
    for axis in axes.values.ravel().tolist():
        if not (picked := _pick(ops, x, axis, list(reversed(range(x.shape[axis]))))):
            return None
        x = ops.reshape(picked, x.shape)
    return x


def _by_rows(op: Op, ops: ShapedOps) -> Tensor | None:
    x = op.input(0)
    if len(x.shape) <= 2 or not _can_reshape(x):
        return None
    rows = ops.reshape(x, (-1, x.shape[-1]))
    return ops.reshape(ops.add(op.kind, rows, like=rows, **op.options), dims(x))


def _multiply_along(op: Op, ops: ShapedOps) -> Tensor | None:
    """REDUCE_PROD."""
    x, axes = op.operands
    if not axes.is_constant or x.is_dynamic or not x.size:
        return None
    for axis in (axes.values.ravel() % max(len(x.shape), 1)).tolist():
        odd = []
        while (half := x.shape[axis] // 2) > 0:
            odd += [ops.take(x, axis, slice(-1, None))] if x.shape[axis] % 2 else []
            x = ops.each("MUL", ops.take(x, axis, slice(half)), ops.take(x, axis, slice(half, 2 * half)))
        for factor in odd:
            x = ops.each("MUL", x, factor)
    return ops.reshape(x, op.outputs[0].shape)


def _one_hot(op: Op, ops: ShapedOps) -> Tensor | None:
    indices, depth, on, off = op.operands
    if not depth.is_constant or not _can_reshape(indices):
        return None
    rank = len(indices.shape) + 1
    axis, sizes = op.options.get("axis", -1) % rank, list(dims(indices))
    classes = np.arange(depth.values.item()).reshape(-1, *[1] * (rank - 1 - axis))
    is_hot = ops.each("EQUAL", ops.reshape(indices, [*sizes[:axis], 1, *sizes[axis:]]), classes)
    return ops.each("SELECT_V2", is_hot, on, off)


def _one_step(op: Op, ops: ShapedOps) -> Tensor | None:
    """The single-step LSTM, as a sequence of one."""
    x, result = op.input(0), op.outputs[0]
    if op.options.get("kernel_type") or x.is_dynamic:
        return None
    options = {
        key: op.options[key] for key in ("fused_activation_function", "cell_clip", "proj_clip") if key in op.options
    }
    inputs = [ops.reshape(x, (x.shape[0], 1, x.shape[1])), *op.inputs[1:], *[None] * (24 - len(op.inputs))]
    like = template((result.shape[0], 1, result.shape[1]))
    return ops.reshape(ops.add("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, like=like, **options), result.shape)


def _reshape(op: Op, ops: ShapedOps) -> Tensor | None:
    return ops.reshape(op.input(0), dims(op.outputs[0])) if _can_reshape(op.outputs[0]) else None


def _known(op: Op, ops: ShapedOps) -> Tensor | None:
    x = op.input(0)
    return None if x.is_dynamic else ops.constant(len(x.shape) if op.kind == "RANK" else x.shape, op.outputs[0].dtype)


RECIPES = {
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), _move_blocks),
    **dict.fromkeys(("PAD", "PADV2"), _pad_by_axis),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _slice_by_axis),
    "BROADCAST_TO": _broadcast,
    "CONCATENATION": _join_in_stages,
    "EMBEDDING_LOOKUP": lambda op, ops: ops.add("GATHER", op.input(1), op.input(0), axis=0),
    "EXPAND_DIMS": _reshape,
    "GATHER": _gather,
    "L2_NORMALIZATION": _by_rows,
    "LSTM": _one_step,
    "ONE_HOT": _one_hot,
    "PRELU": _merge_broadcast_axes,
    "RANK": _known,
    "REDUCE_PROD": _multiply_along,
    "REVERSE_V2": _reverse,
    "SPACE_TO_BATCH_ND": _pad_first,
    "TILE": _tile,
    "TRANSPOSE": _transpose_in_steps,
}
