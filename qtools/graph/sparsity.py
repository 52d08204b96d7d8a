"""TFLite's sparse tensors: a tree with one level for each dimension, dense or compressed, optionally in blocks."""

import math
from typing import Any

import numpy as np

from qtools.dtypes import Array
from qtools.errors import InputError
from qtools.graph import Tensor

_DENSE = 0  # DimensionType; the other is SPARSE_CSR
_MAX_ELEMENTS = 2**31 - 1  # the runtime counts elements in an int


def densify(tensor: Tensor) -> Array:
    """A constant's values in its full shape, with 0 wherever a sparse one stores nothing, as DENSIFY gives them."""
    stored = tensor.values
    if tensor.sparsity is None:
        return stored
    try:
        positions = _positions(tensor.shape, tensor.sparsity, len(stored))
    except ValueError as error:
        raise InputError(f"The sparse constant {tensor.name!r} is damaged ({error}). Export the model again.") from None
    dense = np.zeros(tensor.size, stored.dtype)
    dense[positions] = stored[: len(positions)]
    return dense.reshape(tensor.shape)


def _positions(shape: tuple[int, ...], sparsity: Any, stored_count: int) -> Array:
    """Where each stored value lies in the flattened dense tensor."""
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError("its shape is too large")
    positions = np.zeros(1, np.int64)
    levels = _levels(shape, sparsity)
    # Each node of the tree has a stored value or a segment.
    most_nodes = max([stored_count, *(len(_index_vector(level.arraySegments)) for level, _, _ in levels)])
    for level, size, stride in levels:
        if level.format == _DENSE:
            if level.denseSize != size:
                raise ValueError("a dense dimension differs from its shape")
            if not len(positions):
                break
            if len(positions) * size > most_nodes:
                raise ValueError("it has fewer values than indices")
            positions = (positions[:, None] + np.arange(size) * stride).ravel()
            continue
        segments, indices = _index_vector(level.arraySegments), _index_vector(level.arrayIndices)
        counts = np.diff(segments)
        if len(segments) != len(positions) + 1 or segments[0] or segments[-1] > len(indices) or np.any(counts < 0):
            raise ValueError("its segments do not match its indices")
        indices = indices[: segments[-1]]
        if np.any((indices < 0) | (indices >= size)):
            raise ValueError("an index lies outside its shape")
        positions = np.repeat(positions, counts) + indices * stride
    if len(positions) > stored_count:
        raise ValueError("it has fewer values than indices")
    return positions


def _levels(shape: tuple[int, ...], sparsity: Any) -> list[tuple[Any, int, int]]:
    """Each level's record, length and stride. Dimension `rank + n` runs inside the blocks of axis `blockMap[n]`."""
    order, blocked_axes = _integers(sparsity.traversalOrder).tolist(), _integers(sparsity.blockMap).tolist()
    levels, rank = sparsity.dimMetadata or [], len(shape)
    if sorted(order) != list(range(rank + len(blocked_axes))) or len(levels) != len(order):
        raise ValueError("its traversal order does not list each dimension once")
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for dimension, axis in enumerate(blocked_axes, rank):
        block = levels[order.index(dimension)].denseSize
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            raise ValueError("its blocks do not divide its shape")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block
    return [(level, sizes[dimension], strides[dimension]) for level, dimension in zip(levels, order, strict=True)]


def _index_vector(record: Any) -> Array:
    return _integers(getattr(record, "values", None))


def _integers(vector: Any) -> Array:
    return np.asarray([] if vector is None else vector, np.int64)
