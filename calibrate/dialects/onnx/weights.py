"""How an ONNX file holds weights: a tied table once, and with the sign that suits their kernels."""

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.rules.onnx import TABLE
from calibrate.rules.weight_sets import looked_up
from calibrate.runtime.signs import flip
from qtools.formats.onnx.stored import AT_LOAD, stored_weights
from qtools.graph import Graph, Model, Op, Tensor


def tie_tables(model: Model, context: Context) -> Remarks:
    """A language model's last MatMul reads its embedding table transposed, which export or folding made a copy of."""
    tables = {table.shape[::-1]: table for op in model.ops() if (table := looked_up(op, TABLE))}
    remarks = []
    for op in (op for op in model.ops() if op.kind == "Gemm" and TABLE.layer(op) and not op.options.get("transB")):
        table, weights = tables.get(op.input(1).shape), op.input(1).values
        if table and all(np.array_equal(weights[:, :rows], table.values[:rows].T) for rows in (1, None)):
            op.inputs[1], op.options["transB"] = table, 1
            remarks.append(f"The table {table.name!r} is also a layer's weights, and is stored once.")
    return remarks


def sign_weights(graph: Graph, storage: str) -> None:
    """In a graph that is all uint8: back to int8 for the weights that no kernel needs unsigned."""

    def may_be_signed(op: Op, tensor: Tensor) -> bool:
        if op.options.get(AT_LOAD) or (op.kind == "Gather" and stored_weights(op)):
            return True
        rule = TABLE.get(op)
        return storage != "uint8" and bool(rule and rule.layer and op.input(rule.layer(op).weights) is tensor)

    constants = {t: readers for t, readers in graph.consumers().items() if t.is_constant and t.dtype == "uint8"}
    flip([t for t, readers in constants.items() if readers and all(may_be_signed(op, t) for op in readers)])
