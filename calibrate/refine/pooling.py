"""Take the coarse rounding out of a global AVERAGE_POOL_2D.

The kernel must round its result as coarsely as its input, though a mean is far smaller than the values that it is
taken of. In a ResNet that one rounding loses more than all the others together. A MEAN has a range of its own. Where
that is slow or missing, the pool averages parts of its input and the next layer's weights finish the average: the
errors of n parts average out, for n times the weights in that one layer.
"""

import numpy as np

from calibrate.candidate import Candidate
from calibrate.refine.baseline import measure
from calibrate.rules.rule import Table
from calibrate.rules.weight_sets import weight_sets
from qtools.graph import VALID, Graph, Model, Op, Tensor
from qtools.graph.edit import name_uniquely

_GROWTH = {"default": 0.04, "max": 0.16}  # of the model's weights
_LARGEST_SHARE_OF_POSITIONS = 0.25  # smaller windows gain little: the input's own rounding takes over


def refine_global_pools(candidate: Candidate) -> Candidate:
    context = candidate.context
    if context.options.statistics or not any(map(_is_global_pool, candidate.model.ops())):
        return candidate
    return _as_means(candidate) if context.format == "tflite" and not context.target.is_micro else _as_parts(candidate)


def _as_means(candidate: Candidate) -> Candidate:
    model, notes = candidate.model.copy(), []
    for pool in filter(_is_global_pool, model.ops()):
        pool.kind, pool.options, pool.options_type = "MEAN", {"keep_dims": True}, None
        pool.inputs.append(Tensor.constant(f"{pool.outputs[0].name}/axes", [1, 2], "int32"))
        notes.append(f"AVERAGE_POOL_2D {pool.outputs[0].name!r} became a MEAN, whose result has a range of its own.")
    name_uniquely(model)
    if candidate.choices.unmatched:  # a recipe may give either type
        return Candidate.of(candidate.context, model, candidate.statistics, [*candidate.remarks, *notes])
    return candidate.with_model(model, candidate.statistics, notes)


def _as_parts(candidate: Candidate) -> Candidate:
    context, model, notes = candidate.context, candidate.model.copy(), []
    sets = weight_sets(model, context.table)
    allowance = sum(own.weights.size for own in set(sets.values()) if own.layers) * _GROWTH[context.options.effort]
    for graph in model.graphs:
        readers = graph.consumers()
        for pool in filter(_is_global_pool, graph.ops):
            path = _path_to_layer(graph, readers, pool, context.table)
            if not path or sets[path[-1]].is_shared:
                continue
            if (parts := _parts(pool.input(0), 1 + allowance / path[-1].input(1).size)) != (1, 1):
                allowance -= (parts[0] * parts[1] - 1) * path[-1].input(1).size
                _split(pool, path[:-1], path[-1], parts)
                notes.append(
                    f"AVERAGE_POOL_2D {pool.outputs[0].name!r} averages {parts[0]}x{parts[1]} parts, "
                    "and the next layer averages those."
                )
    name_uniquely(model)
    return candidate.with_model(model, measure(context, model), notes) if notes else candidate


def split_pools_like(model: Model, quantized: Model, table: Table) -> None:
    """Split what is split in a model that was made from this one, so that their tensors can be compared."""
    grids = {op.outputs[0].name: op.outputs[0].shape[1:3] for op in quantized.ops() if op.kind == "AVERAGE_POOL_2D"}
    for graph in model.graphs:
        for pool in filter(_is_global_pool, graph.ops):
            grid, sizes = grids.get(pool.outputs[0].name, ()), pool.input(0).shape[1:3]
            divides = len(grid) == 2 and all(n and size % n == 0 for size, n in zip(sizes, grid, strict=True))
            if divides and grid != (1, 1) and (path := _path_to_layer(graph, graph.consumers(), pool, table)):
                _split(pool, path[:-1], path[-1], (grid[0], grid[1]))


def _is_global_pool(op: Op) -> bool:
    if op.kind != "AVERAGE_POOL_2D" or op.activation or len(op.input(0).shape) != 4:
        return False
    source, window = op.input(0), (op.options.get("filter_height"), op.options.get("filter_width"))
    is_static = -1 not in (source.shape_signature or ())[1:]
    return is_static and window == source.shape[1:3] and op.outputs[0].shape[1:3] == (1, 1)


def _path_to_layer(graph: Graph, readers: dict[Tensor, list[Op]], pool: Op, table: Table) -> list[Op]:
    """At most one RESHAPE, then the layer, each the only reader of what comes before it."""
    path: list[Op] = []
    tensor, channels = pool.outputs[0], pool.outputs[0].shape[-1]
    while len(readers[tensor]) == 1 and tensor not in graph.outputs and (op := readers[tensor][0]).input(0) is tensor:
        if op.kind == "RESHAPE" and not path and op.outputs[0].shape == (tensor.shape[0], channels):
            path.append(op)
            tensor = op.outputs[0]
            continue
        if table.layer(op) and op.input(1).shape[1:] in ((channels,), (1, 1, channels)):
            keeps_pool_axes = op.options.get("keep_num_dims") and not path
            return [*path, op] if op.kind in ("FULLY_CONNECTED", "CONV_2D") and not keeps_pool_axes else []
        break
    return []


def _parts(source: Tensor, most: float) -> tuple[int, int]:
    height, width = source.shape[1:3]
    most = max(min(most, height * width * _LARGEST_SHARE_OF_POSITIONS), 1)
    rows, columns = ([n for n in range(1, size + 1) if size % n == 0] for size in (height, width))
    grids = [(r, c) for r in rows for c in columns if r * c <= most]
    return max(grids, key=lambda grid: (grid[0] * grid[1], -abs(grid[0] - grid[1])))


def _split(pool: Op, reshapes: list[Op], layer: Op, parts: tuple[int, int]) -> None:
    _, height, width, channels = pool.input(0).shape
    count, window = parts[0] * parts[1], (height // parts[0], width // parts[1])
    pool.options |= dict(zip(("filter_height", "filter_width", "stride_h", "stride_w"), window * 2, strict=True))
    pool.options["padding"] = VALID
    _resize(pool.outputs[0], (*parts, channels))
    for reshape in reshapes:
        _resize(reshape.outputs[0], (count * channels,))
        reshape.inputs[1:] = [Tensor.constant(f"{reshape.outputs[0].name}/shape", [-1, count * channels], "int32")]
        reshape.options, reshape.options_type = {}, ""
    weights = layer.input(1)
    tiled = np.tile(weights.values / count, (1, count) if layer.kind == "FULLY_CONNECTED" else (1, *parts, 1))
    layer.inputs[1] = Tensor.constant(weights.name, tiled)
    if layer.kind == "CONV_2D":
        layer.options |= {"padding": VALID, "dilation_h_factor": 1, "dilation_w_factor": 1}


def _resize(tensor: Tensor, after_batch: tuple[int, ...]) -> None:
    tensor.shape = (tensor.shape[0], *after_batch)
    tensor.shape_signature = tensor.shape_signature and (tensor.shape_signature[0], *after_batch)
