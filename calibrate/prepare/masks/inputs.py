"""An additive mask that the caller feeds, huge values and all, is clamped where it enters."""

import math
from dataclasses import replace

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.prepare.masks.fills import shrink_masks
from calibrate.prepare.masks.trace import SMALLEST_FILL, Tracer, is_huge, span_of
from calibrate.rules.rule import FLOAT
from qtools.dtypes import EVERYTHING, Range
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.splice import Ops, bypass


def shrink_all_masks(model: Model, context: Context) -> Remarks:
    """Each such input gets MAXIMUM with a huge constant, which then shrinks like any other fill."""
    clamps: dict[Op, Graph] = {}
    ordinary: dict[Tensor, Range] = {}
    for index in dict.fromkeys(entry.graph for entry in model.entry_points()):
        graph = model.graphs[index]
        for tensor in graph.inputs:
            if _may_be_mask(graph, tensor) and (span := _ordinary_range(context, index, tensor)):
                graph.ops, ordinary[tensor] = _clamped(graph, tensor), span
                clamps[graph.ops[0]] = graph
    remarks = shrink_masks(model, context, ordinary)
    for op, graph in clamps.items():
        tensor, low = op.input(0), float(op.input(1).values)
        if low == -math.inf:
            bypass(graph, {op: tensor})
        else:
            remarks.append(f"Input {tensor.name!r} is a mask: values below {low:.3g} are read as {low:.3g}.")
    return remarks


def _clamped(graph: Graph, tensor: Tensor) -> list[Op]:
    ops = Ops(tensor)
    clamped = ops.add("MAXIMUM", tensor, -math.inf)
    for op in graph.ops:
        ops.append(
            replace(op, inputs=[clamped if t is tensor else t for t in op.inputs]) if tensor in op.inputs else op
        )
    return list(ops)


def _may_be_mask(graph: Graph, tensor: Tensor) -> bool:
    if tensor.dtype != FLOAT:
        return False
    trial = replace(graph, ops=_clamped(graph, tensor))
    fill = (trial.ops[0], 1)
    trace = Tracer({fill: -1}, lambda _: EVERYTHING, lambda _: 0, 0).trace(trial)
    return not trace.rejected and all(op.kind.endswith("SOFTMAX") for op in trace.ends[fill])


def _ordinary_range(context: Context, graph: int, tensor: Tensor) -> Range | None:
    """Of the samples' values that are not huge, if there are huge negative ones and they stand well apart."""
    indices = [index for index in context.sound if context.samples.graph_of(index) == graph]
    values = np.unique(np.concatenate([[0], *(np.unique(s.feed[tensor.name]) for s in context.samples.read(indices))]))
    huge, others = values[is_huge(values)], values[~is_huge(values)]
    return span_of(others) if huge.size and huge.max() <= -max(SMALLEST_FILL, 10 * np.abs(others).max()) else None
