"""Layers in disguise: a product with a constant matrix, and a bias that is added in a step of its own."""

from collections.abc import Set

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.rules.rule import FLOAT
from calibrate.rules.tflite import RESHAPES, layer_of
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.edit import share_equal_constants, shared_constants
from qtools.graph.splice import Ops, bypass, reader_counts, replace_ops
from qtools.text import counted


def complete_layers(model: Model, context: Context) -> Remarks:
    products = factors = biases = 0
    bodies = [model.graphs[op.options["body_subgraph_index"]] for op in model.ops() if op.kind == "WHILE"]
    shared = shared_constants(model)
    for graph in model.graphs:
        dense = {op: ops for op in graph.ops if op.kind == "BATCH_MATMUL" and (ops := _as_dense(op))}
        replace_ops(graph, dense)
        products += len(dense)
        factors += _fold_factors(
            graph, shared | {ops[0].input(1) for op, ops in dense.items() if op.input(1) in shared}
        )
        biases += _fold_biases(graph, graph in bodies)
    if products:
        share_equal_constants(model)
    rewrote = f"Rewrote {products} BATCH_MATMUL by a constant as FULLY_CONNECTED, for per-channel weights."
    folded = f"Folded {counted(biases, 'constant ADD')} into the bias of the layer before."
    scaled = f"Folded {counted(factors, 'constant MUL')} into the weights of the layer before."
    return [rewrote] * bool(products) + [scaled] * bool(factors) + [folded] * bool(biases)


def _as_dense(op: Op) -> Ops | None:
    x, matrix = op.input(0), op.input(1)
    if not matrix.is_constant or matrix.dtype != FLOAT or x.is_constant or op.options.get("adj_x"):
        return None
    if not 2 <= len(matrix.shape) <= len(x.shape) or any(size != 1 for size in matrix.shape[:-2]):
        return None
    values = matrix.values.reshape(matrix.shape[-2:])
    weights = Tensor.constant(matrix.name, values if op.options.get("adj_y") else values.T)
    ops = Ops(op.outputs[0])
    ops.add("FULLY_CONNECTED", x, weights, None, keep_num_dims=len(x.shape) > 2)
    return ops.finish()


def _fold_factors(graph: Graph, shared: Set[Tensor]) -> int:
    """Such as a transformer's layer scale. The product may also add axes of size 1."""
    producers, readers = graph.producers(), reader_counts(graph)
    replacements: dict[Op, Ops] = {}
    for op in (op for op in graph.ops if op.kind == "MUL" and not op.activation and op.outputs[0].dtype == FLOAT):
        (data, factor), result = sorted(op.operands, key=lambda tensor: tensor.is_constant), op.outputs[0]
        maker = producers.get(data) if readers[data] == 1 else None
        if not (maker and maker.kind == "FULLY_CONNECTED" and factor.is_constant) or maker.activation:
            continue
        is_vector = factor.shape[-1:] == data.shape[-1:] == (factor.size,) and np.isfinite(factor.values).all()
        is_own = all(tensor.is_constant and tensor not in shared for tensor in maker.operands[1:])
        if is_vector and is_own and data.size == result.size and not data.is_dynamic:
            for index, tensor in enumerate(maker.inputs[1:], 1):
                if tensor:
                    maker.inputs[index] = Tensor.constant(tensor.name, (tensor.values.T * factor.values.ravel()).T)
            ops = replacements[op] = Ops(result)
            ops.add("RESHAPE", data, ops.constant(result.shape, "int32"))
            ops.finish()
    replace_ops(graph, replacements)
    return len(replacements)


def _fold_biases(graph: Graph, in_loop: bool) -> int:
    """Steps that are written out would each store a bias with its scales, so only a loop's passes through a sum."""
    producers, readers = graph.producers(), reader_counts(graph)
    folded: dict[Op, Tensor] = {}
    for op in graph.ops:
        if op.kind != "ADD" or op.outputs[0].dtype != FLOAT:
            continue
        data, addend = sorted(op.operands, key=lambda tensor: tensor.is_constant)
        width = (data.shape_signature or data.shape)[-1:]
        if not addend.is_constant or data.shape != op.outputs[0].shape or addend.shape[-1:] != width:
            continue
        if not width or addend.size != width[0] or not np.isfinite(addend.values).all():
            continue
        tensor = data
        while (maker := producers.get(tensor)) and readers[tensor] == 1 and tensor.shape[-1:] == width:
            if maker.kind in RESHAPES:
                tensor = maker.input(0)
                continue
            if maker.kind == "ADD" and tensor is data and not maker.activation and not op.activation and in_loop:
                tensor = next((t for t in maker.operands if t.shape == data.shape and t in producers), maker.input(0))
                continue
            layer = layer_of(maker)
            bias = maker.optional_input(layer.bias if layer else None)
            if layer and not layer.is_transposed and not maker.activation and (not bias or bias.is_constant):
                total = addend.values.ravel() + (bias.values.ravel() if bias else 0)
                maker.inputs = [*maker.inputs[: layer.bias], Tensor.constant(addend.name, total)]
                maker.options["fused_activation_function"] = op.activation
                folded[op] = data
            break
    if folded:
        bypass(graph, folded)
    return len(folded)
