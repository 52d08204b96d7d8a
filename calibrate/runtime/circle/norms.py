"""Circle's INSTANCE_NORM and RMS_NORM as .tflite operators."""

from dataclasses import replace

from qtools.errors import InputError
from qtools.graph import Model, Op, Tensor
from qtools.graph.splice import Ops, replace_ops
from qtools.text import counted

_OPERANDS = {"INSTANCE_NORM": 3, "RMS_NORM": 2}


def decompose_norms(model: Model) -> list[str]:
    """In place. Returns a note on each kind of operator."""
    kinds = [op.kind for op in model.ops() if op.kind in _OPERANDS]
    for graph in model.graphs:
        replace_ops(graph, {op: _decompose(op) for op in graph.ops if op.kind in _OPERANDS})
    return [f"Decomposed {counted(kinds.count(k), f'{k} operator')} into plain arithmetic." for k in sorted(set(kinds))]


def _decompose(op: Op) -> Ops:
    if len(op.operands) != _OPERANDS[op.kind] or len(op.outputs) != 1 or len(op.input(0).shape) < 1:
        raise InputError(f"An {op.kind} operator lacks its scale or its offset. Export the model again.")
    if any(tensor.dtype != "float32" for tensor in [*op.operands, *op.outputs]):
        raise InputError(f"qtools runs {op.kind} in float32 only. Give the model as it was before it was quantized.")
    source, gamma, *offset = op.operands
    rank, ops = len(source.shape), Ops(op.outputs[0])
    if op.kind == "INSTANCE_NORM" and rank != 4:
        raise InputError(f"qtools runs INSTANCE_NORM on 4 axes, and {source.name!r} has {rank}. Reshape it to NHWC.")
    axes = [1, 2] if op.kind == "INSTANCE_NORM" else [rank - 1]
    reduced = replace(source, shape=_kept(source.shape, axes))
    reduced.shape_signature = source.shape_signature and _kept(source.shape_signature, axes)

    def mean(tensor: Tensor) -> Tensor:
        return ops.add("MEAN", tensor, ops.constant(axes, "int32"), like=reduced, keep_dims=True)

    centred = ops.add("SUB", source, mean(source)) if offset else source
    variance = ops.add("ADD", mean(ops.add("MUL", centred, centred)), op.options.get("epsilon", 0.0), like=reduced)
    scaled = ops.add("MUL", ops.add("MUL", centred, ops.add("RSQRT", variance, like=reduced)), gamma)
    if offset:
        ops.add("ADD", scaled, *offset)
    return ops.finish(op.activation)


def _kept(shape: tuple[int, ...], axes: list[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
