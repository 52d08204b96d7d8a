"""Features of unlike size that are joined and fed to a layer: the small ones are scaled up, and their weights down."""

import numpy as np

from calibrate.collect import observed_ranges
from calibrate.context import Context, Remarks
from calibrate.rules.rule import FLOAT, HUGE
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.shaping import ShapedOps
from qtools.graph.splice import replace_ops
from qtools.text import counted

_UNLIKE, _WORTHWHILE = 16, 4


def balance_joined_features(model: Model, context: Context) -> Remarks:
    joins = {op: (graph, layers) for graph in model.graphs for op, layers in _joins(graph, context).items()}
    if not joins or not len(context.samples):
        return []
    ranges = observed_ranges(context, model, {part.name for op in joins for part in op.operands})
    count = 0
    for join, (graph, layers) in joins.items():
        spans = np.array([np.ptp([0, *ranges.get(part.name, ())]) for part in join.operands])
        widths = [part.shape[-1] for part in join.operands]
        peaks = np.max([np.abs(op.input(1).values).reshape(-1, sum(widths)).max(0) for op in layers], 0)
        weights = np.array([part.max(initial=0) for part in np.split(peaks, np.cumsum(widths)[:-1])])
        if not (spans.max() < HUGE and spans.max() > 0 and weights[spans.argmax()] > 0):
            continue
        # Half way between equal ranges and equal weights, as SmoothQuant has it.
        ratios = spans.max() / np.where(spans > 0, spans, spans.max())
        factors = np.minimum(np.sqrt(ratios * weights / weights[spans.argmax()]), ratios)
        factors[(ratios < _UNLIKE) | (factors < _WORTHWHILE)] = 1
        if (factors == 1).all():
            continue
        ops = ShapedOps(join.outputs[0])
        join.inputs = [ops.each("MUL", x, k) if k != 1 else x for x, k in zip(join.operands, factors, strict=True)]
        join.outputs = [join.outputs[0].like(f"{join.outputs[0].name}/balanced")]
        for op in layers:
            op.inputs[:2] = (
                *join.outputs,
                Tensor.constant(op.input(1).name, op.input(1).values / np.repeat(factors, widths)),
            )
        replace_ops(graph, {join: [*ops, join]})
        count += 1
    return [
        f"Brought the parts of {counted(count, 'CONCATENATION')} to like sizes, and the next weights with them."
    ] * bool(count)


def _joins(graph: Graph, context: Context) -> dict[Op, list[Op]]:
    """With the layers that read each. Where layers make all the parts, equalization does this for nothing."""
    found: dict[Op, list[Op]] = {}
    joins = [op for op in graph.ops if op.kind == "CONCATENATION" and op.outputs[0].dtype == FLOAT]
    consumers, producers = (graph.consumers(), graph.producers()) if joins else ({}, {})
    for join in joins:
        joined, layers = join.outputs[0], consumers[join.outputs[0]]
        if join.options.get("axis", 0) not in (-1, len(joined.shape) - 1) or joined in graph.outputs or not layers:
            continue
        if not all(_reads_whole_rows(op, joined, context) for op in layers):
            continue
        is_fed = any(part in graph.inputs for part in join.operands)
        all_layers = all(part in producers and context.table.layer(producers[part]) for part in join.operands)
        if is_fed or (not all_layers and layers[0].kind == "FULLY_CONNECTED"):
            found[join] = layers
    return found


def _reads_whole_rows(op: Op, tensor: Tensor, context: Context) -> bool:
    is_layer = op.kind in ("FULLY_CONNECTED", "CONV_2D") and context.table.layer(op)
    return bool(is_layer) and op.input(0) is tensor and op.input(1).shape[-1] == tensor.shape[-1]
