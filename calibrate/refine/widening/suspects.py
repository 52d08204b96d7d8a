"""From the statistics alone: tensors that one scale may not hold, in groups with the operators around them."""

from dataclasses import dataclass

import numpy as np

from calibrate.candidate import Candidate
from calibrate.plan import Encoding
from calibrate.rules.rule import FLOAT, Scales
from qtools.graph import Graph, Op, Tensor

MOST_OPERATORS = 16
_FEW_STEPS = 16
_STARVED_SHARE = 0.25  # of a tensor's channels


@dataclass(frozen=True)
class Suspect:
    graph: Graph
    tensors: list[Tensor]
    ops: list[Op]  # the integer ones that make or read them
    is_state: bool  # carried from one step or sample to the next
    is_exposed: bool  # at the model's edge, in its state or before a logarithm: where equalization cannot reach


def find_suspects(candidate: Candidate) -> list[Suspect]:
    plan, found = candidate.plan, []
    encodings, ranges = plan.encodings(), candidate.statistics.ranges()
    for graph in candidate.model.graphs:
        producers, consumers = graph.producers(), graph.consumers()
        starved = [
            t for t in graph.tensors() if t in encodings and _is_starved(candidate, t, encodings[t], producers.get(t))
        ]
        steep = []
        for op in filter(plan.is_integer, graph.ops):
            index = plan.table.rules[op.kind].nonzero_input
            if index is not None and (tensor := op.input(index)) in encodings and tensor.name in ranges:
                steep += [tensor] * (min(map(abs, ranges[tensor.name])) < 2 * encodings[tensor].scale)
        logged = {tensor for tensor in steep if any(op.kind == "LOG" for op in consumers[tensor])}
        for tensor in steep:  # grows: powers and sums of powers span as much as what they lead to
            sources = producers[tensor].operands if tensor in producers else []
            steep += [
                t
                for t in dict.fromkeys(sources)
                if t in encodings and ranges.get(t.name, (-1, 0))[0] >= 0 and t not in steep
            ]
        unseen = dict.fromkeys([*starved, *steep])
        while unseen:
            tensors = [unseen.popitem()[0]]
            ops: dict[Op, None] = {}
            for tensor in tensors:  # grows as neighbours are found
                for op in filter(
                    plan.is_integer, [*([producers[tensor]] if tensor in producers else []), *consumers[tensor]]
                ):
                    ops[op] = None
                    tensors += [t for t in [*op.operands, *op.outputs] if unseen.pop(t, False) is None]
            copies = any(plan.table.rules[op.kind].scales is Scales.COPIED for op in ops)
            is_state = copies or any(tensor.name in candidate.scheme.feedback for tensor in tensors)
            is_exposed = is_state or not {*graph.inputs, *graph.outputs, *logged}.isdisjoint(tensors)
            if 0 < len(ops) <= MOST_OPERATORS:
                found.append(Suspect(graph, tensors, [op for op in graph.ops if op in ops], is_state, is_exposed))
    return found


def leading_to(suspect: Suspect, candidate: Candidate) -> list[Op]:
    """Its operators, and every integer one before them."""
    needed, ops = {tensor for op in suspect.ops for tensor in op.outputs}, []
    for op in reversed(suspect.graph.ops):
        if needed.intersection(op.outputs):
            needed.update(op.operands)
            ops += [op] * candidate.plan.is_integer(op)
    return ops[::-1]


def _is_starved(candidate: Candidate, tensor: Tensor, encoding: Encoding, maker: Op | None) -> bool:
    channels, rule = candidate.statistics.channels.get(tensor.name), maker and candidate.plan.table.get(maker)
    if (
        channels is None
        or encoding.dtype == FLOAT
        or tensor in candidate.plan.whole.zero_points
        or (rule and rule.fixed)
    ):
        return False
    spans = channels[1].astype(np.float64) - channels[0]
    is_few = spans[spans > 0] < _FEW_STEPS * encoding.scale
    is_end = maker is None or any(tensor in graph.outputs for graph in candidate.model.graphs)
    return bool(is_few.any() and (is_end or np.mean(is_few) >= _STARVED_SHARE))
