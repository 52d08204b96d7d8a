"""Whole numbers that a model holds in float tensors, such as token ids and class ids. They have to stay exact."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from calibrate.rules.rule import FLOAT, INT8, INT16, Scales, Table
from qtools.dtypes import Range, integer_limits
from qtools.graph import Graph, Model, Op, Tensor
from qtools.text import shorten

DETECTION = "TFLite_Detection_PostProcess"


@dataclass
class WholeNumbers:
    zero_points: dict[Tensor, int] = field(default_factory=dict)  # of those that get a scale of 1
    floating: set[Tensor] = field(default_factory=set)  # even as the model's input or output
    float_ops: dict[Op, str] = field(default_factory=dict)  # with the reason


def find_whole_numbers(model: Model, table: Table, ranges: Mapping[str, Range], dtype: str) -> WholeNumbers:
    found = WholeNumbers()
    for graph in model.graphs if dtype in (INT8, INT16) else []:
        producers, whole = graph.producers(), whole_tensors(graph, table)
        indices = [op.input(0) for op in graph.ops if _casts(op, table) and "int" in op.outputs[0].dtype]
        fed = whole_tensors(graph, table, graph.inputs) if indices else set()
        rounded = [op.outputs[0] for op in graph.ops if (rule := table.get(op)) and rule.rounds is not None]
        for end in dict.fromkeys([*indices, *graph.outputs, *rounded]):
            if end.dtype != FLOAT or not (end in whole or (end in indices and end in fed)):
                continue
            trail = _trail(end, producers, table, whole | fed if end in indices else whole)
            # No sample need show the largest id that a caller will feed.
            is_fed = any(tensor in graph.inputs for tensor in trail)
            points = {t: _zero_point(ranges.get(t.name, (0, 0)), _largest(t, producers), dtype) for t in trail}
            if not is_fed and None not in points.values():
                found.zero_points |= {tensor: point for tensor, point in points.items() if point is not None}
            elif is_fed or set(rounded).isdisjoint(trail):
                found.floating.update(trail)
                reason = f"{shorten(end.name)!r} holds whole numbers, which {dtype} would not keep exact"
                found.float_ops |= {producers[tensor]: reason for tensor in trail if tensor in producers}
    return found


def whole_tensors(graph: Graph, table: Table, given: list[Tensor] | None = None) -> set[Tensor]:
    """The float activations that hold only whole numbers, provided that those `given` do."""
    whole = set(given or ())
    for op in graph.ops:
        rule = table.get(op)
        if op.label == DETECTION:
            whole.update(op.outputs[1::2])  # the classes and the count
        elif (_casts(op, table) and "int" in op.input(0).dtype) or (rule and rule.rounds is not None):
            whole.update(op.outputs)
        elif whole and (sources := _sources(op, table)) and not whole.isdisjoint(sources):
            others = (t.is_constant and np.array_equal(t.values, np.rint(t.values)) for t in sources if t not in whole)
            whole.update(op.outputs if all(others) else ())
    return {tensor for tensor in whole if tensor.dtype == FLOAT}


def _casts(op: Op, table: Table) -> bool:
    return op.kind in table.conversions and not any(tensor.is_quantized for tensor in [*op.operands, *op.outputs])


def _sources(op: Op, table: Table) -> list[Tensor]:
    """The inputs whose being whole makes the result so."""
    rule = table.get(op)
    if rule and (rule.scales is Scales.SELECTED or rule.adds or rule.clamps):
        return [op.input(index) for index in rule.data_inputs(op)]
    return op.operands if op.kind in ("SUB", "Sub", "FLOOR_DIV", "FLOOR_MOD", "Mod") else []


def _trail(end: Tensor, producers: Mapping[Tensor, Op], table: Table, whole: set[Tensor]) -> list[Tensor]:
    trail = [end]
    for tensor in trail:  # grows while walking back
        if op := producers.get(tensor):
            is_rounding = (rule := table.get(op)) and rule.rounds is not None
            trail += [t for t in (op.operands if is_rounding else _sources(op, table)) if t in whole and t not in trail]
    return trail


def _largest(tensor: Tensor, producers: Mapping[Tensor, Op]) -> int:
    """The last class, where the graph tells it: the samples may show only the first few."""
    op = producers.get(tensor)
    if op and op.label == DETECTION:
        return op.input(1).shape[-1] - 1 if tensor is op.outputs[1] else op.outputs[1].size
    while op and op.operands and op.kind.upper().replace("_", "") not in ("ARGMAX", "ARGMIN", "TOPKV2", "TOPK"):
        op = producers.get(op.input(0)) if op.input(0).dtype != FLOAT else None
    if not op or not op.operands:
        return 0
    return (op.input(0).shape[-1] if len(op.outputs) > 1 else op.input(0).size // max(op.outputs[0].size, 1)) - 1


def _zero_point(observed: Range, largest: int, dtype: str) -> int | None:
    """With a scale of 1; None if they do not fit."""
    (least, most), low, high = integer_limits(dtype), min(observed[0], 0), max(observed[1], largest)
    if not high - low <= most - least:
        return None
    if dtype == INT16:
        return 0 if least <= low and high <= most else None
    return least if low == 0 else max(min(0, most - math.ceil(high)), least - math.floor(low))
