"""New .tflite operators whose results get their shapes from their inputs. A size of -1 is a dynamic one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qtools.graph import Op, Tensor
from qtools.graph.splice import Ops
from qtools.shapes import broadcast_shape

Dims = Sequence[int]

_GIVE_BOOL = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def dims(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape_signature or tensor.shape


def product(sizes: Dims) -> int:
    return -1 if -1 in sizes else math.prod(sizes)


def template(sizes: Dims, dtype: str = "float32") -> Tensor:
    signature = tuple(int(size) if size >= 0 else -1 for size in sizes)
    return Tensor("", dtype, tuple(map(abs, signature)), shape_signature=signature if -1 in signature else None)


def slices_of(op: Op) -> list[slice | int | None] | None:
    """A SLICE or STRIDED_SLICE with constant operands as NumPy's index, with an entry for every axis."""
    if not all(tensor.is_constant for tensor in op.operands[1:]):
        return None
    rank, operands = len(op.input(0).shape), [tensor.values.ravel().tolist() for tensor in op.operands[1:]]
    if op.kind == "SLICE":
        return [slice(start, None if size < 0 else start + size) for start, size in zip(*operands, strict=True)]

    def has(mask: str, position: int) -> bool:
        return bool(op.options.get(f"{mask}_mask", 0) >> position & 1)

    index: list[slice | int | None] = []
    rest = None
    for position, (start, end, step) in enumerate(zip(*operands, strict=True)):
        end += start * bool(op.options.get("offset"))
        if has("ellipsis", position):
            rest = len(index)
        elif has("new_axis", position) or has("shrink_axis", position):
            index.append(None if has("new_axis", position) else 0 if has("begin", position) else start)
        else:
            index.append(slice(None if has("begin", position) else start, None if has("end", position) else end, step))
    rest = len(index) if rest is None else rest
    index[rest:rest] = [slice(None)] * (rank - sum(entry is not None for entry in index))
    return index


class ShapedOps(Ops):
    """A method that would change nothing adds no operator, and returns its input."""

    def integers(self, values: Any) -> Tensor:
        return self.constant(values, "int32")

    def each(self, kind: str, *inputs: Any, **options: Any) -> Tensor:
        """An elementwise operator. Numbers become constants of the type of the last tensor among the inputs."""
        dtype = [x for x in inputs if isinstance(x, Tensor)][-1].dtype
        operands = [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in inputs]
        shape: tuple[int, ...] = ()
        for tensor in operands:
            shape = broadcast_shape(np.array(shape, int), np.array(dims(tensor), int))
        return self.add(kind, *operands, like=template(shape, "bool" if kind in _GIVE_BOOL else dtype), **options)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.is_constant:
            return self.constant(x.values.astype(dtype), dtype)
        return x if x.dtype == dtype else self.add("CAST", x, like=template(dims(x), dtype))

    def reshape(self, x: Tensor, sizes: Dims) -> Tensor:
        """At most one size may be dynamic."""
        sizes = tuple(sizes)
        if not x.is_dynamic and -1 in sizes:
            sizes = tuple(x.size // -math.prod(sizes) if size < 0 else size for size in sizes)
        if x.is_constant:
            return self.constant(x.values.reshape(sizes), x.dtype)
        maker = next((op for op in self[-8:] if op.kind == "RESHAPE" and op.outputs[0] is x), None)
        x = maker.input(0) if maker else x
        return x if dims(x) == sizes else self.add("RESHAPE", x, self.integers(sizes), like=template(sizes, x.dtype))

    def transpose(self, x: Tensor, order: Dims) -> Tensor:
        sizes, moved = [dims(x)[axis] for axis in order], [axis for axis in order if dims(x)[axis] != 1]
        if moved == sorted(moved) and sizes.count(-1) < 2:
            return self.reshape(x, sizes)
        return self.add("TRANSPOSE", x, self.integers(order), like=template(sizes, x.dtype))

    def take(self, x: Tensor, axis: int, part: slice) -> Tensor:
        """Along an axis of fixed size."""
        sizes, rank = list(dims(x)), len(x.shape)
        taken = range(sizes[axis])[part]
        if taken == range(sizes[axis]):
            return x
        starts, ends, steps = [0] * rank, list(x.shape), [1] * rank
        starts[axis], ends[axis], steps[axis], sizes[axis] = taken.start, max(taken.stop, 0), taken.step, len(taken)
        whole = sum(1 << other for other in range(rank) if sizes[other] < 0)
        operands = map(self.integers, (starts, ends, steps))
        masks = {"begin_mask": whole, "end_mask": whole | (taken.stop < 0) << axis}
        return self.add("STRIDED_SLICE", x, *operands, like=template(sizes, x.dtype), **masks)

    def join(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        sizes, along = list(dims(parts[0])), [dims(part)[axis] for part in parts]
        sizes[axis] = -1 if -1 in along else sum(along)
        return self.add("CONCATENATION", *parts, like=template(sizes, parts[0].dtype), axis=axis)

    def pad(self, x: Tensor, widths: Sequence[Dims], fill: Tensor | None = None) -> Tensor:
        if not np.any(widths):
            return x
        sizes = [size if size < 0 else size + sum(pair) for size, pair in zip(dims(x), widths, strict=True)]
        operands = [x, self.integers(widths), *([fill] if fill else [])]
        return self.add("PADV2" if fill else "PAD", *operands, like=template(sizes, x.dtype))

    def around(self, x: Tensor, axis: int) -> Tensor:
        """As [all before the axis, the axis, all after it]."""
        sizes = dims(x)
        return self.reshape(x, (product(sizes[:axis]), sizes[axis], product(sizes[axis + 1 :])))

    def give(self, result: Tensor) -> "ShapedOps":
        """Make the stem hold `result`, and drop what does not lead to it."""
        if not self or result is not self[-1].outputs[0]:
            sizes = dims(self.stem)
            fits = sizes.count(-1) < 2
            shape = (
                self.integers(sizes)
                if fits
                else self.add("SHAPE", result, like=template([len(sizes)], "int32"), out_type=2)
            )
            self.add("RESHAPE", result, shape)
        self.finish()
        needed, kept = {self.stem}, []
        for op in reversed(self):
            if needed.intersection(op.outputs):
                needed.update(op.operands)
                kept.append(op)
        self[:] = kept[::-1]
        return self
