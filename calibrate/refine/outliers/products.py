"""A few channels of a LayerNorm's or a GELU's result can be far larger than the rest, often in their weights too, so
that no scaling helps. A matrix product is a sum over channels: theirs is computed in float and added."""

from dataclasses import replace

import numpy as np

from calibrate.collect.extremes import collect_extremes
from calibrate.context import Context, Remarks
from calibrate.dialects.onnx.islands import keep_islands_float
from calibrate.rules.onnx import OUTLIER_CHANNELS
from calibrate.rules.rule import INT8
from qtools.dtypes import Array
from qtools.graph import Model, Op, Tensor
from qtools.graph.edit import name_uniquely, shared_constants
from qtools.graph.splice import Ops, replace_ops
from qtools.text import counted

_SAMPLES = 64
_SHARE = 64  # one channel in this many is set apart
_LEAST_GAIN = 2  # in the range of what remains


def split_outlier_channels(model: Model, context: Context) -> Remarks:
    """For ONNX, in place."""
    graph, table = model.graphs[0], context.table
    made_in_float = {tensor for op in graph.ops if table.objection(op, INT8) for tensor in op.outputs}
    shared_weights = shared_constants(model)
    readers: dict[Tensor, list[Op]] = {}
    for op in graph.ops:
        is_dense = op.kind == "Gemm" and table.layer(op) and op.input(1) not in shared_weights
        if is_dense and op.input(0) in made_in_float and len(op.input(0).shape) in (2, 3):
            readers.setdefault(op.input(0), []).append(op)
    if not readers:
        return []
    indices, names = (
        context.spread(context.fitted or range(len(context.samples)), _SAMPLES),
        {tensor.name for tensor in readers},
    )
    channels = collect_extremes(
        context.runnable(model), table, context.samples, indices, context.workers, names=names, channels_from=indices
    ).channels
    replacements: dict[Op, list[Op]] = {}
    for tensor, layers in readers.items():
        if tensor.name in channels and (outliers := _outliers(channels[tensor.name], layers)) is not None:
            shared = Ops(tensor)
            narrow = tensor.like("", shape=(*tensor.shape[:-1], int(outliers.sum())))
            narrow.shape_signature = tensor.shape_signature and (*tensor.shape_signature[:-1], narrow.shape[-1])
            ordinary_part = shared.add("Mul", tensor, ~outliers)
            outlier_part = shared.add(
                "Gather", tensor, shared.constant(np.flatnonzero(outliers), "int64"), like=narrow, axis=-1
            )
            replacements |= {op: _split(op, outliers, ordinary_part, outlier_part) for op in layers}
            replacements[layers[0]][:0] = shared
    replace_ops(graph, replacements)
    name_uniquely(model)
    keep_islands_float(graph, table)
    count = len(replacements)
    return [f"The outlier channels (1 in {_SHARE}) of {counted(count, 'layer')} stay float."] if count else []


def _outliers(extremes: Array, layers: list[Op]) -> Array | None:
    """Which channels to set apart, if that pays."""
    peaks = np.abs(extremes).max(0), np.max([np.abs(_rows(op)).max(1) for op in layers], 0)
    if len(peaks[0]) < _SHARE or not all(0 < np.median(peak) <= peak.max() < np.inf for peak in peaks):
        return None
    excess = np.max([peak / np.median(peak) for peak in peaks], 0)
    outliers = np.isin(np.arange(len(excess)), np.argsort(-excess, kind="stable")[: len(excess) // _SHARE])
    return outliers if excess.max() > _LEAST_GAIN * excess[~outliers].max() else None


def _rows(op: Op) -> Array:
    """[input channel, output channel]"""
    return op.input(1).values.T if op.options.get("transB") else op.input(1).values


def _split(op: Op, outliers: Array, ordinary_part: Tensor, outlier_part: Tensor) -> list[Op]:
    result, name = op.outputs[0], op.input(1).name
    ordinary_sum, outlier_sum = result.like(f"{result.name}/quiet"), result.like(f"{result.name}/loud")
    ordinary_weights = Tensor.constant(name, _rows(op) * ~outliers[:, None])
    outlier_weights = Tensor.constant(f"{name}/loud", _rows(op)[outliers])
    return [
        replace(op, inputs=[ordinary_part, ordinary_weights, *op.inputs[2:]], outputs=[ordinary_sum], options={}),
        Op("MatMul", [outlier_part, outlier_weights], [outlier_sum], extra={"doc": OUTLIER_CHANNELS}),
        Op("Add", [ordinary_sum, outlier_sum], [result], {"fused_activation_function": op.activation}),
    ]
