"""Make one layer of what exporters write as several nodes: Pad, Conv, BatchNormalization, Add and Relu or Clip."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibrate.rules.onnx import OUTLIER_CHANNELS, TABLE
from qtools.dtypes import Array
from qtools.formats.onnx.shapes import is_static, rank_of
from qtools.graph import CLAMPS, Graph, Op, Tensor
from qtools.graph.splice import bypass, reader_counts
from qtools.text import counted


def fuse_layers(graph: Graph) -> list[str]:
    """In place. Returns notes."""
    ends = {*graph.inputs, *graph.outputs}
    bypass(graph, {op: op.input(0) for op in graph.ops if _is_identity(op) and op.outputs[0] not in ends})
    norms = sum(op.kind == "BatchNormalization" for op in graph.ops)
    for op in graph.ops:
        _tidy_layer(op)
    _merge(graph, _absorb_pad)
    _merge(graph, _absorb_affine)
    for op in graph.ops:
        _norm_as_convolution(op)
    _merge(graph, _absorb_affine)
    _merge(graph, _absorb_clamp)
    norms -= sum(op.kind == "BatchNormalization" for op in graph.ops)
    return [f"Folded {counted(norms, 'BatchNormalization operator')} into weights."] if norms else []


def unwrap_softmaxes(graph: Graph) -> None:
    """Raising the operator set puts Flatten and Reshape around a Softmax, even one that is over the last axis."""
    producers, readers = graph.producers(), reader_counts(graph)
    for position, op in enumerate(graph.ops):
        softmax, shape = map(producers.get, op.operands) if op.kind == "Reshape" else (None, None)
        if not (softmax and shape and (softmax.kind, shape.kind) == ("Softmax", "Shape") and not shape.options):
            continue
        flatten, source = producers.get(softmax.input(0)), shape.input(0)
        if flatten and flatten.kind == "Flatten" and flatten.input(0) is source and readers[op.input(0)] == 1:
            is_last = flatten.options.get("axis", 1) in (-1, (rank_of(source) or 0) - 1)
            if is_last and softmax.options.get("axis", -1) in (-1, 1):
                graph.ops[position] = replace(softmax, inputs=[source], outputs=op.outputs, options={"axis": -1})


def respell_copies(graph: Graph) -> None:
    """Where an output needs a copy of its own, `bypass` writes it in .tflite's operators."""
    graph.ops = [
        Op("Identity", op.inputs[:1], op.outputs) if op.kind == "RESHAPE" else op
        for op in graph.ops
        if op.kind != "SHAPE"
    ]


def _merge(graph: Graph, absorb: Callable[[Op, Op], Op | None]) -> None:
    """Offer each operator with the one before it, if it is that one's only reader. `absorb` returns their union."""
    readers: Counter[Tensor] = reader_counts(graph)
    producers: dict[Tensor, Op] = {}
    ops: dict[Op, None] = {}
    for op in graph.ops:
        for before in (producers[t] for t in op.operands if t in producers and readers[t] == 1):
            if not before.activation and (union := absorb(before, op)):
                del ops[before]
                op = union
                break
        ops[op] = None
        producers.update(dict.fromkeys(op.outputs, op))
    graph.ops = list(ops)


def _is_identity(op: Op) -> bool:
    return op.kind == "Identity" or (op.kind == "Dropout" and len(op.outputs) == 1 and not op.optional_input(2))


def _tidy_layer(op: Op) -> None:
    weights, bias = op.optional_input(1), op.optional_input(2)
    if not (weights and weights.is_constant and weights.dtype == "float32") or (bias and not bias.is_constant):
        return
    if op.kind == "MatMul" and len(weights.shape) == 2 and op.extra.get("doc") != OUTLIER_CHANNELS:
        op.kind, op.extra = "Gemm", op.extra | {"any_rank": True}
    elif op.kind == "Gemm" and len(weights.shape) == 2:
        alpha, beta = op.options.pop("alpha", 1), op.options.pop("beta", 1)
        op.inputs[1] = weights if alpha == 1 else Tensor.constant(weights.name, weights.values * alpha)
        if bias:
            row = _by_channel(bias, 2, 1, weights.shape[0 if op.options.get("transB") else 1])
            op.inputs[2] = Tensor.constant(bias.name, beta * (bias.values if row is None else row))
    elif op.kind == "Conv" and op.options.get("auto_pad") == "SAME_LOWER" and is_static(op.input(0)):
        ones = [1] * (len(weights.shape) - 2)
        steps = op.options.get("strides", ones), op.options.get("dilations", ones)
        totals = [
            max((-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
            for size, kernel, stride, dilation in zip(op.input(0).shape[2:], weights.shape[2:], *steps, strict=False)
        ]
        op.options |= {"auto_pad": "NOTSET", "pads": [n - n // 2 for n in totals] + [n // 2 for n in totals]}


def _absorb_pad(pad: Op, op: Op) -> Op | None:
    if (pad.kind, op.kind) != ("Pad", "Conv") or op.input(0) is not pad.outputs[0] or pad.optional_input(3):
        return None
    amounts, fill = pad.optional_input(1), pad.optional_input(2)
    if not (amounts and amounts.is_constant) or (fill and (not fill.is_constant or fill.values.any())):
        return None
    if pad.options.get("mode", "constant") != "constant" or op.options.get("auto_pad", "").startswith("SAME"):
        return None
    sides = amounts.values.reshape(2, -1)
    if sides[:, :2].any() or (sides < 0).any():
        return None
    pads = (sides[:, 2:].ravel() + op.options.get("pads", 0)).tolist()
    return replace(op, inputs=[pad.input(0), *op.inputs[1:]], options=op.options | {"auto_pad": "NOTSET", "pads": pads})


def _absorb_affine(before: Op, op: Op) -> Op | None:
    """A layer, and then a scale or an offset for each of its channels."""
    layer = TABLE.layer(before) if op.kind in ("Add", "Mul", "BatchNormalization") else None
    if not layer:
        return None
    source, weights, bias = before.outputs[0], before.input(layer.weights), before.optional_input(layer.bias)
    channels = weights.shape[layer.out_axis]
    rank = len(weights.shape) if layer.window else (rank_of(source) or 1) if "any_rank" in before.extra else 2
    if op.kind == "BatchNormalization":
        terms = _norm_terms(op) if layer.window or rank == 2 else None
    elif (values := _by_channel(op.input(op.input(0) is source), rank, layer.channel_axis, channels)) is not None:
        terms = (np.ones(channels), values) if op.kind == "Add" else (values, np.zeros(channels))
    else:
        terms = None
    if terms is None or terms[0].shape != (channels,):
        return None
    factors, offsets = terms
    if (factors != 1).any():
        shape = [-1 if axis == layer.out_axis else 1 for axis in range(len(weights.shape))]
        weights = Tensor.constant(weights.name, weights.values * factors.reshape(shape))
    offsets = offsets + (bias.values * factors if bias else 0)
    bias = Tensor.constant(bias.name if bias else f"{op.outputs[0].name}/bias", offsets)
    return replace(before, inputs=[before.input(0), weights, bias], outputs=op.outputs)


def _by_channel(tensor: Tensor, rank: int, axis: int, channels: int) -> Array | None:
    """One value for each channel, if that is what broadcasting a constant gives."""
    if not tensor.is_constant or len(tensor.shape) > rank or not np.isfinite(tensor.values).all():
        return None
    shape = (1,) * (rank - len(tensor.shape)) + tensor.shape
    fits = tensor.size == shape[axis] and tensor.size in (1, channels)
    return np.broadcast_to(tensor.values.ravel(), channels) if fits else None


def _norm_terms(op: Op) -> tuple[Array, Array] | None:
    constants = [t.values.astype(np.float64) for t in op.operands[1:] if t.is_constant]
    if len(constants) != 4 or len(op.outputs) != 1 or op.options.get("training_mode"):
        return None
    if {values.shape for values in constants} != {(constants[0].size,)}:  # the runtime will say what is wrong
        return None
    gamma, beta, mean, variance = constants
    factors = gamma / np.sqrt(variance + op.options.get("epsilon", 1e-5))
    return factors, beta - mean * factors


def _norm_as_convolution(op: Op) -> None:
    """Where no layer comes before it, it is one itself: depthwise, with a kernel of one value."""
    if op.kind != "BatchNormalization" or len(op.input(0).shape) < 3 or op.input(0).dtype != "float32":
        return
    if terms := _norm_terms(op):
        weights = Tensor.constant(op.input(1).name, terms[0].reshape(-1, *[1] * (len(op.input(0).shape) - 1)))
        op.inputs = [op.input(0), weights, Tensor.constant(op.input(2).name, terms[1])]
        op.kind, op.options = "Conv", {"group": len(terms[0])}


def _absorb_clamp(before: Op, op: Op) -> Op | None:
    if op.kind not in ("Relu", "Clip") or op.input(0) is not before.outputs[0] or op.input(0).dtype != "float32":
        return None
    if before.kind not in ("Conv", "ConvTranspose", "Gemm", "Add", "Mul") or not all(
        bound.is_constant and bound.size == 1 for bound in op.operands[1:]
    ):
        return None
    ends = ((op.optional_input(1), -math.inf if op.kind == "Clip" else 0.0), (op.optional_input(2), math.inf))
    bounds = tuple(bound.values.item() if bound else default for bound, default in ends)
    activation = next((activation for activation, clamp in CLAMPS.items() if clamp == bounds), None)
    options = before.options | {"fused_activation_function": activation}
    return replace(before, outputs=op.outputs, options=options) if activation else None
