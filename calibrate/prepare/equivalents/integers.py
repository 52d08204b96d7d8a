"""Equivalents of operators on plain integers and truth values, of which TFLite Micro has few."""

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.rules.rule import FLOAT
from qtools import dtypes
from qtools.graph import Model, Op, Tensor
from qtools.graph.shaping import ShapedOps, dims, template
from qtools.text import shorten

_DEEPEST_ON_NPU = 127
_INT32 = 2  # in the schema's TensorType
# The inputs that hold data, for operators that give the same whole numbers in a wider type.
_DATA = {
    **dict.fromkeys(("GATHER", "GATHER_ND", "MIRROR_PAD", "PAD", "TRANSPOSE", "ARG_MAX", "ARG_MIN"), (0,)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "SUM", "CUMSUM"), (0,)),
    **dict.fromkeys(("FLOOR_DIV", "FLOOR_MOD", "DYNAMIC_UPDATE_SLICE"), (0, 1)),
    "FILL": (1,),
}


def narrow_integers(model: Model, context: Context) -> Remarks:
    """int64 becomes int32 throughout, inputs and outputs too, if the target lacks a kernel that it would need."""
    wide = {tensor for tensor in model.tensors() if tensor.dtype == "int64"}
    ops = [op for op in model.ops() if wide.intersection([*op.operands, *op.outputs])]
    if context.target.has_npu:  # it has this one itself
        ops = [op for op in ops if op.kind != "ARG_MAX" or op.input(0).shape[-1] > _DEEPEST_ON_NPU]
    if not any(map(context.table.lacks, ops)):
        return []
    for tensor in wide:
        if tensor.is_constant:  # beyond int32 it is a slice's open end
            tensor.data = dtypes.encode(tensor.values.clip(*dtypes.integer_limits("int32")), "int32")
        tensor.dtype = "int32"
    for op in (op for op in model.ops() if wide.intersection(op.outputs)):
        op.options |= dict.fromkeys(op.options.keys() & {"output_type", "out_type", "out_data_type"}, _INT32)
    entries = model.entry_points()
    ends = [repr(shorten(key)) for e in entries for key, t in [*e.inputs.items(), *e.outputs.items()] if t in wide]
    also = f", and so are the model's {', '.join(ends)}" if ends else ""
    return [f"{context.table.runtime} lacks int64 kernels, so those tensors are int32 now{also}."]


def in_wider_type(op: Op, ops: ShapedOps) -> Tensor | None:
    """Truth values as int32, and int32 as float32, which holds it exactly up to 2^24."""
    positions = range(len(op.inputs)) if op.kind == "PACK" else _DATA.get(op.kind)
    if not positions or not (wider := {"bool": "int32", "int32": FLOAT}.get(op.input(positions[0]).dtype)):
        return None
    result = op.outputs[0]
    inputs = [ops.cast(x, wider) if x and index in positions else x for index, x in enumerate(op.inputs)]
    like = result if op.kind in ("ARG_MAX", "ARG_MIN") else template(dims(result), wider)
    return ops.cast(ops.add(op.kind, *inputs, like=like, **op.options), result.dtype)


def _select(op: Op, ops: ShapedOps) -> Tensor | None:
    condition, first, second = op.operands
    if op.kind == "SELECT" and len(condition.shape) == 1:  # it is matched with the first axis
        condition = ops.reshape(condition, (*dims(condition), *[1] * (len(first.shape) - 1)))
    if first.dtype == "bool":
        otherwise = ops.each("LOGICAL_AND", ops.each("LOGICAL_NOT", condition), second)
        return ops.each("LOGICAL_OR", ops.each("LOGICAL_AND", condition, first), otherwise)
    return ops.each("ADD", ops.each("MUL", ops.cast(condition, first.dtype), ops.each("SUB", first, second)), second)


def _any(op: Op, ops: ShapedOps) -> Tensor:
    return ops.each(
        "LOGICAL_NOT", ops.add("REDUCE_ALL", ops.each("LOGICAL_NOT", op.input(0)), op.input(1), **op.options)
    )


def _cast(op: Op, ops: ShapedOps) -> Tensor | None:
    if op.input(0).dtype == op.outputs[0].dtype:
        return op.input(0)
    return ops.each("NOT_EQUAL", op.input(0), np.array(0)) if op.outputs[0].dtype == "bool" else None


RECIPES = {
    "ABS": lambda op, ops: ops.each("MAXIMUM", op.input(0), ops.each("SUB", 0, op.input(0))),
    "CAST": _cast,
    "NEG": lambda op, ops: ops.each("SUB", 0, op.input(0)),
    "REDUCE_ANY": _any,
    "RELU": lambda op, ops: ops.each("MAXIMUM", op.input(0), 0),
    "SELECT": _select,
    "SELECT_V2": _select,
    "ZEROS_LIKE": lambda op, ops: (
        None if op.input(0).is_dynamic else ops.constant(np.zeros(op.input(0).shape), op.input(0).dtype)
    ),
}
