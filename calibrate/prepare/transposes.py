"""Models from PyTorch turn a convolution's result channels-first, only to turn it back. In between, the channels are
not on the last axis, where the steps that scale them look for them."""

from collections.abc import Mapping

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.rules.tflite import RESHAPES
from qtools.dtypes import Array
from qtools.graph import Model, Op, Tensor
from qtools.graph.splice import Ops, reader_counts, replace_ops
from qtools.text import counted

_BLIND_TO_ORDER = ("GELU", "LOGISTIC", "TANH", "HARD_SWISH", "ELU", "RELU", "RELU6", "LEAKY_RELU")


def cancel_transposes(model: Model, context: Context) -> Remarks:
    count = 0
    for graph in model.graphs:
        readers = reader_counts(graph)
        private = {tensor: op for tensor, op in graph.producers().items() if readers[tensor] == 1}
        replacements: dict[Op, list[Op]] = {}
        for last in (op for op in graph.ops if op.kind == "TRANSPOSE"):
            if (chain := _round_trip(last, private)) and replacements.keys().isdisjoint(chain):
                replacements |= {op: [] for op in chain} | {last: _without_moves(chain)}
                count += sum(op.kind == "TRANSPOSE" for op in chain)
        replace_ops(graph, replacements)
    return [f"Removed {counted(count, 'TRANSPOSE')} that undo each other."] if count else []


def _round_trip(last: Op, producers: Mapping[Tensor, Op]) -> list[Op]:
    """The operators from an earlier TRANSPOSE up to `last`, if together they leave every value in its place."""
    chain: list[Op] = []
    op: Op | None = last
    while op and _is_static(op) and (op.kind in (*RESHAPES, *_BLIND_TO_ORDER, "TRANSPOSE")):
        chain.insert(0, op)
        if op is not last and op.kind == "TRANSPOSE" and _keeps_order(chain):
            return chain
        op = producers.get(op.input(0))
    return []


def _is_static(op: Op) -> bool:
    return all(t.is_constant for t in op.operands[1:]) and not any(t.is_dynamic for t in (*op.operands, *op.outputs))


def _keeps_order(chain: list[Op]) -> bool:
    places = np.arange(chain[0].input(0).size, dtype=np.int32)
    moved: Array = places
    for op in (op for op in chain if op.kind == "TRANSPOSE"):
        moved = moved.reshape(op.input(0).shape).transpose(op.input(1).values)
    return bool(np.array_equal(moved.ravel(), places))


def _without_moves(chain: list[Op]) -> list[Op]:
    ops, values = Ops(chain[-1].outputs[0]), chain[0].input(0)
    for op in (op for op in chain if op.kind in _BLIND_TO_ORDER):
        ops.append(Op(op.kind, [values], [values := values.like(op.outputs[0].name)], op.options))
    ops.add("RESHAPE", values, ops.constant(ops.stem.shape, "int32"))
    return ops.finish()
