"""MediaPipe's Convolution2DTransposeBias is a TRANSPOSE_CONV under another name."""

import struct

from qtools.graph import SAME, VALID, Model, Op
from qtools.graph.shaping import ShapedOps, dims, template
from qtools.graph.splice import replace_ops

_NAME = "Convolution2DTransposeBias"
_OPTIONS = struct.Struct("<3i")  # the start of the C struct TfLiteTransposeConvParams: padding, stride_w, stride_h
_PADDINGS = {1: SAME, 2: VALID}


def standardize_transposed_convolutions(model: Model) -> list[str]:
    count = 0
    for graph in model.graphs:
        replacements = {op: ops for op in graph.ops if op.label == _NAME and (ops := _standard(op))}
        replace_ops(graph, replacements)
        count += len(replacements)
    return [f"Rewrote {count} {_NAME} as TRANSPOSE_CONV."] * bool(count)


def _standard(op: Op) -> ShapedOps | None:
    stored = bytes(op.custom_options or b"")
    if len(stored) < _OPTIONS.size or [len(t.shape) for t in [*op.operands, *op.outputs]] != [4, 4, 1, 4]:
        return None
    (x, weights, bias), (padding, stride_w, stride_h) = op.operands, _OPTIONS.unpack_from(stored)
    if padding not in _PADDINGS or min(stride_h, stride_w) < 1 or -1 in dims(op.outputs[0])[1:]:
        return None
    ops = ShapedOps(op.outputs[0])
    shape = ops.integers(op.outputs[0].shape)
    if x.is_dynamic:
        batch = ops.take(ops.add("SHAPE", x, like=template([4], "int32"), out_type=2), 0, slice(1))
        shape = ops.join([batch, ops.integers(op.outputs[0].shape[1:])], 0)
    options = {"padding": _PADDINGS[padding], "stride_h": stride_h, "stride_w": stride_w}
    result = ops.add("TRANSPOSE_CONV", shape, weights, x, bias, **options)
    ops[-1].version = 3  # the first with a bias
    return ops.give(result)
