"""Around an operator that has no integer kernel, rounding costs accuracy and gains no speed."""

from calibrate.rules.onnx import STAYS_FLOAT
from calibrate.rules.rule import FLOAT, INT8, Scales, Table
from qtools.formats.onnx.lift import MAY_END_IN_FLOAT
from qtools.graph import Graph, Op, Tensor
from qtools.graph.splice import bypass

_LARGE_TABLE = 1 / 32  # of all the model's weights


def keep_islands_float(graph: Graph, table: Table) -> None:
    """Mark the light operators that would only lead into or out of float ones, such as the parts of a LayerNorm."""
    producers, consumers = graph.producers(), graph.consumers()
    real = [op for op in graph.ops if any(tensor.dtype == FLOAT for tensor in [*op.operands, *op.outputs])]
    integer = {op for op in real if not table.objection(op, INT8) and table.rules[op.kind].scales is not Scales.IGNORED}
    large = sum(tensor.size for tensor in graph.tensors() if tensor.is_constant) * _LARGE_TABLE
    heavy = {op for op in integer if _is_heavy(op, table, large)}

    def objection(op: Op) -> str | None:
        if op.kind == "Softmax" and _may_be_masked(op.input(0), producers, table):
            return "its input may hold an attention mask, which 8 bits cannot span"
        for tensor in (op.input(index) for index in table.rules[op.kind].data_inputs(op)):
            if tensor in producers and producers[tensor] not in integer and heavy.isdisjoint(consumers[tensor]):
                return "it follows a float operator"
        readers = [reader for tensor in op.outputs for reader in consumers[tensor]]
        is_last = any(tensor in graph.outputs or tensor.dtype != FLOAT for tensor in op.outputs)
        return "only float operators follow it" if integer.isdisjoint(readers) and not is_last else None

    remaining = None
    while remaining != len(integer):
        remaining = len(integer)
        for op in [*real, *reversed(real)]:
            if op in integer and op not in heavy and (reason := objection(op)):
                op.extra = op.extra | {STAYS_FLOAT: reason}
                integer.remove(op)


def leave_sums_unrounded(graph: Graph) -> None:
    """In a quantized graph: a matrix product that only float operators read gives them its sums as they are."""
    consumers = graph.consumers()
    conversions = {}
    for op in graph.ops:
        readers = [reader for reader in consumers[op.outputs[0]] if reader.kind != "Shape"] if op.outputs else []
        if op.kind in MAY_END_IN_FLOAT and [reader.kind for reader in readers] == ["DEQUANTIZE"]:
            result = op.outputs[0]
            if result not in graph.outputs and readers[0].outputs[0] not in graph.outputs:
                result.dtype, result.quantization = FLOAT, None
                conversions[readers[0]] = result
    bypass(graph, conversions)


def _is_heavy(op: Op, table: Table, large: float) -> bool:
    """Whether integers save it time or bytes, whatever its neighbours are."""
    rule = table.rules[op.kind]
    is_table = rule.looks_up and op.input(0).is_constant and op.input(0).size > large
    return bool(rule.layer) or op.kind == "MatMul" or is_table


def _may_be_masked(tensor: Tensor, producers: dict[Tensor, Op], table: Table) -> bool:
    """By the graph's form, not its ranges: the calibration samples may all be free of padding."""
    while (op := producers.get(tensor)) and (rule := table.get(op)):
        if rule.scales is not Scales.SELECTED:
            return op.kind in ("Add", "Mul")
        tensor = op.input(0)
    return False
