"""A slow, plain encoder of TFLite's sparse format."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qtools.graph import Tensor


def sparse_tensor(dense, order, compressed, blocks=None):
    """`blocks` maps an axis to its block size; `compressed` has a flag for each level of `order`."""
    blocks = blocks or {}
    split = dense.reshape([n for axis, size in enumerate(dense.shape) for n in _split(size, blocks.get(axis, 1))])
    split = split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])
    tree = split.reshape(*split.shape[: dense.ndim], *blocks.values()).transpose(order)
    nodes, levels = [tree], []
    for size, is_compressed in zip(tree.shape, compressed, strict=True):
        kept = [[i for i in range(size) if not is_compressed or node[i].any()] for node in nodes]
        nodes = [node[i] for node, indices in zip(nodes, kept, strict=True) for i in indices]
        segments = schema.Int32VectorT(np.cumsum([0, *map(len, kept)]).tolist())
        indices = schema.Uint8VectorT([i for indices in kept for i in indices])
        levels.append(
            schema.DimensionMetadataT(1, 0, 1, segments, 3, indices)
            if is_compressed
            else schema.DimensionMetadataT(0, size)
        )
    tensor = Tensor.constant("sparse", np.array(nodes), dense.dtype.name)
    tensor.shape, tensor.sparsity = dense.shape, schema.SparsityParametersT(list(order), list(blocks), levels)
    return tensor


def _split(size, block):
    return size // block, block
