"""Beside float activations, FULLY_CONNECTED and EMBEDDING_LOOKUP take the most kinds of weights. Others become them."""

from dataclasses import replace

from calibrate.context import Context, Remarks
from calibrate.rules.rule import DYNAMIC
from calibrate.rules.weight_sets import looked_up
from qtools.graph import Model, Op, Tensor
from qtools.graph.splice import Ops, replace_ops

_INT32 = 2


def use_weight_kernels(model: Model, context: Context) -> Remarks:
    lookups = dense = 0
    for graph in model.graphs:
        tables = {op: _as_lookup(op) for op in graph.ops if op.kind == "GATHER" and looked_up(op, context.table)}
        pointwise = {
            op: _as_dense(op) for op in graph.ops if context.options.activations == DYNAMIC and _is_pointwise(op)
        }
        replace_ops(graph, tables | pointwise)
        lookups, dense = lookups + len(tables), dense + len(pointwise)
    return [
        *[f"Rewrote {lookups} GATHER as EMBEDDING_LOOKUP, which reads a quantized table."] * bool(lookups),
        *[f"Rewrote {dense} 1x1 CONV_2D as FULLY_CONNECTED, which finds a range for each pixel."] * bool(dense),
    ]


def _as_lookup(op: Op) -> Ops:
    (table, ids), result = op.operands, op.outputs[0]
    ops = Ops(result)
    if ids.dtype != "int32":
        ids = ops.add("CAST", ids, like=replace(ids, dtype="int32"))
    if len(ids.shape) == 1:
        ops.add("EMBEDDING_LOOKUP", ids, table)
        return ops.finish()
    flat, rows = (
        Tensor("", dtype, (ids.size, *rest), shape_signature=(-1, *rest) if ids.is_dynamic else None)
        for dtype, rest in (("int32", ()), (result.dtype, table.shape[1:]))
    )
    picked = ops.add(
        "EMBEDDING_LOOKUP", ops.add("RESHAPE", ids, ops.constant([-1], "int32"), like=flat), table, like=rows
    )
    shape = ops.constant(result.shape, "int32")
    if ids.is_dynamic:
        sizes = ops.add("SHAPE", ids, like=Tensor("", "int32", (len(ids.shape),)), out_type=_INT32)
        shape = ops.add("CONCATENATION", sizes, ops.constant(table.shape[1:], "int32"), like=shape, axis=0)
    ops.add("RESHAPE", picked, shape)
    return ops.finish()


def _is_pointwise(op: Op) -> bool:
    if op.kind != "CONV_2D" or not all(tensor.is_constant for tensor in op.operands[1:]):
        return False
    strides = (op.options.get("stride_h"), op.options.get("stride_w"))
    return op.input(1).shape[1:] == (1, 1, op.input(0).shape[-1]) and strides == (1, 1)


def _as_dense(op: Op) -> list[Op]:
    weights = replace(op.input(1), shape=op.input(1).shape[::3], shape_signature=None)
    options = {"keep_num_dims": True, "fused_activation_function": op.activation}
    return [Op("FULLY_CONNECTED", [op.input(0), weights, op.optional_input(2)], op.outputs, options, version=5)]
