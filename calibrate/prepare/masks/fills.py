"""Huge constants that only mean "ignore this" become the smallest value that does the same job."""

import math
from collections.abc import Collection, Mapping
from itertools import product

import numpy as np

from calibrate.collect import observed_ranges
from calibrate.context import Caution, Context, Remarks
from calibrate.prepare.masks.trace import SMALLEST_FILL, UNSEEN, Port, Trace, Tracer, direction, is_huge, value_ports
from calibrate.rules.rule import FLOAT, Scales
from calibrate.rules.tflite import RULES
from qtools.dtypes import EVERYTHING, Range
from qtools.graph import Activation, Graph, Model, Op, Tensor
from qtools.graph.edit import name_uniquely
from qtools.graph.splice import Ops, reader_counts, replace_ops
from qtools.text import counted

FINITE = 1e20  # masks as well as infinity, but sums of it stay finite and a fully masked row gives no NaN
_PLAINLY_A_FILL = 9e3  # a smaller constant that shows in a maximum's result may be meant to
_OWN_COPY_BELOW = 0.75  # a layer that needs less than this share of a shared mask gets its own
_SECONDS, _FEWEST_SAMPLES = 1.0, 16  # each has thousands of scores, and the fills get room for unseen ones
_NEVER_NEGATIVE = ("RELU", "RELU6", "RELU_0_TO_1", "LOGISTIC", "SOFTMAX", "ABS", "EXP", "SQUARE", "SQRT")

Fills = dict[Port, int]


def shrink_masks(model: Model, context: Context, known: Mapping[Tensor, Range]) -> Remarks:
    """`known` gives the range of the ordinary values in inputs that also hold huge ones."""
    pending: dict[Graph, tuple[Fills, Trace]] = {}
    changes: list[tuple[str, float]] = []
    remarks: Remarks = []
    for graph in model.graphs:
        _factor_out(graph)
        fills = {port: sign for op in graph.ops for port in value_ports(op) if (sign := direction(port))}
        if fills:
            trace = _settle(graph, fills, _evident_ranges(graph), {}, slack=0)
            if all(math.isfinite(need) for needs in trace.needs.values() for need in needs.values()):
                changes += _apply(graph, fills, trace)
            else:
                pending[graph] = fills, trace
    if pending:
        ranges, signs = _measure(model, context, pending)
        ranges |= known
        for graph, (fills, _) in pending.items():
            changes += _shrink(graph, fills, ranges, signs, remarks)
    if changes:
        kinds = ", ".join(sorted({kind for kind, _ in changes}))
        largest = max((value for _, value in changes), key=abs) + 0.0
        remarks.append(
            f"Replaced {counted(len(changes), 'huge mask or fill value')} before {kinds} by the smallest that does "
            f"the same job ({'the largest is now ' * (len(changes) > 1)}{largest:.3g})."
        )
    return remarks


def _factor_out(graph: Graph) -> None:
    """keep * huge - huge becomes (keep - 1) * huge, which has one constant to shrink."""
    producers, readers = graph.producers(), reader_counts(graph)
    for op in graph.ops:
        if op.kind not in ("ADD", "SUB") or op.activation or op.outputs[0].dtype != FLOAT:
            continue
        scaled, offset = op.operands
        first = producers.get(scaled)
        if not (first and first.kind == "MUL" and readers[scaled] == 1 and not first.activation):
            continue
        keep, factor = sorted(first.operands, key=lambda tensor: tensor.is_constant)
        if offset.size == factor.size == 1 and scaled.shape == op.outputs[0].shape and direction((op, 1)):
            added = offset.values.item() * (1 if op.kind == "ADD" else -1)
            if factor.is_constant and factor.values.item() == -added:
                first.inputs, op.inputs = [keep, Tensor.constant(offset.name, np.ones(factor.shape))], [scaled, factor]
                for changed, kind in ((first, "SUB"), (op, "MUL")):
                    changed.kind, changed.options, changed.options_type = kind, {}, None


def _settle(
    graph: Graph,
    fills: Fills,
    ranges: Mapping[Tensor, Range],
    signs: Mapping[Tensor, float],
    slack: float,
    through: Collection[Op] = (),
) -> Trace:
    """Drop from `fills` those that are not masks. What they touch is then ordinary data to the others."""
    while True:
        tracer = Tracer(fills, lambda t: ranges.get(t, EVERYTHING), lambda t: signs.get(t, math.nan), slack, through)
        if not (trace := tracer.trace(graph)).rejected:
            return trace
        for fill in trace.rejected:
            del fills[fill]


def _evident_ranges(graph: Graph) -> dict[Tensor, Range]:
    ranges: dict[Tensor, Range] = {}
    for op in graph.ops:
        rule = RULES.get(op.kind)
        passes = rule and rule.scales in (Scales.SELECTED, Scales.SHARED) and rule.data_inputs(op)
        if (
            op.kind in _NEVER_NEGATIVE
            or op.activation in (Activation.RELU, Activation.RELU6)
            or (passes and all(op.input(index) in ranges for index in passes))
        ):
            ranges.update(dict.fromkeys(op.outputs, (0.0, math.inf)))
    return ranges


def _measure(
    model: Model, context: Context, pending: Mapping[Graph, tuple[Fills, Trace]]
) -> tuple[dict[Tensor, Range], dict[Tensor, float]]:
    """The ranges around the masks, and the sign of each tensor that gates one (NaN if it was always 0)."""
    name_uniquely(model)
    probe = model.copy()
    wanted: set[Tensor] = set()
    gates: set[Tensor] = set()
    for graph, twin in zip(model.graphs, probe.graphs, strict=True):
        if graph not in pending:
            continue
        fills, trace = pending[graph]
        starts, ends = {op for op, _ in fills}, {op for ops in trace.ends.values() for op in ops}
        for op, copy in zip(graph.ops, list(twin.ops), strict=True):
            if op in starts or op in ends or (op.outputs[:1] and op.outputs[0] in trace.unmasked):
                wanted.update(op.operands, op.outputs)
                for index, tensor in enumerate(op.operands):
                    if (op, index) in fills and tensor.dtype == FLOAT:
                        copy.inputs[index] = Tensor.constant(tensor.name, np.clip(tensor.values, -FINITE, FINITE))
                    if tensor in trace.gates and tensor not in gates:
                        gates.add(tensor)
                        twin.ops += _gate_probe(copy.input(index))
    names = {t.name for t in wanted} | {f"{gate.name}/{part}" for gate in gates for part in ("value", "excess")}
    found = observed_ranges(context, probe, names, context.affordable(probe, context.sound, _SECONDS, _FEWEST_SAMPLES))
    ranges = {tensor: found[tensor.name] for tensor in wanted if tensor.name in found}
    signs = {}
    for gate in gates:
        low, high = ranges[gate] = found.get(f"{gate.name}/value", EVERYTHING)
        is_binary = found.get(f"{gate.name}/excess") == (0, 0) and low * high >= 0
        signs[gate] = (np.sign(low + high) or math.nan) if is_binary else 0.0
    return ranges, signs


def _gate_probe(gate: Tensor) -> Ops:
    """The gate as floats, and x * x - |x|, which is 0 only for -1, 0 and 1."""
    ops = Ops(gate.like(gate.name, dtype=FLOAT))
    value = ops.add("CAST", gate)
    excess = ops.add("SUB", ops.add("MUL", value, value), ops.add("ABS", value))
    value.name, excess.name = f"{gate.name}/value", f"{gate.name}/excess"
    return ops


def _shrink(
    graph: Graph, fills: Fills, ranges: Mapping[Tensor, Range], signs: Mapping[Tensor, float], remarks: Remarks
) -> list[tuple[str, float]]:
    """A fill that shows in a maximum's result is first followed further. A gate that was always 0 is tried with
    either sign."""
    changes = []
    showing = {op for op in graph.ops if op.outputs and np.abs(ranges.get(op.outputs[0], 0)).max() >= SMALLEST_FILL / 2}
    for through, guess in product((showing, set()), (1.0, -1.0)):
        sign = {gate: guess if math.isnan(sign) else sign for gate, sign in signs.items()}
        left = dict(fills)
        while left:
            trace = _settle(graph, left, ranges, sign, UNSEEN, through)
            shown = {fill: showing.difference(through).intersection(trace.ends[fill]) for fill in left}
            if unfit := {fill for fill in left if not _pays(fill, trace, bool(shown[fill]))}:
                left = {fill: side for fill, side in left.items() if fill not in unfit}
                continue
            remarks += [
                Caution(
                    f"{op.outputs[0].name!r} shows a huge fill where all that {op.kind} compares is masked. "
                    "The quantized model has a small value there."
                )
                for op in graph.ops
                if any(op in ops for ops in shown.values())
            ]
            changes += _apply(graph, left, trace)
            break
        fills = {fill: side for fill, side in fills.items() if fill not in left}
    return changes


def _pays(fill: Port, trace: Trace, shows: bool) -> bool:
    values = fill[0].input(fill[1]).values
    size = float(np.abs(values[is_huge(values)].astype(np.float64)).min())
    return all(need < size / 2 for need in trace.needs[fill].values()) and not (shows and size < _PLAINLY_A_FILL)


def _apply(graph: Graph, fills: Fills, trace: Trace) -> list[tuple[str, float]]:
    changes = []
    shares: dict[Port, float] = {}
    for (op, index), side in fills.items():
        tensor, needs = op.input(index), trace.needs[op, index]
        size = max(needs.values()) if tensor.dtype == FLOAT else math.ceil(max(needs.values()))
        values = np.where(is_huge(tensor.values), side * size + 0.0, tensor.values)
        op.inputs[index] = Tensor.constant(tensor.name, values, tensor.dtype)
        if op.kind == "PADV2" and index == 2 and not size:
            op.kind, op.inputs, op.options_type = "PAD", op.inputs[:2], None
        changes.append((trace.ends[op, index][0].kind, side * size))
        for entry, need in needs.items():
            if entry and size:
                shares[entry] = max(shares.get(entry, 0), need / size)
    scaled: dict[Op, list[Op]] = {}
    for (op, index), share in shares.items():
        mask = op.input(index)
        if 0 < share < _OWN_COPY_BELOW and mask.dtype == FLOAT and trace.unmasked.get(mask) == (0, 0):
            ops = Ops(mask)
            op.inputs[index] = ops.add("MUL", mask, share)
            scaled[op] = [*ops, *scaled.get(op, [op])]
    replace_ops(graph, scaled)
    return changes
