"""A WHILE whose number of steps is fixed, and what its counters hold at each of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calibrate.rules.tflite import RESHAPES
from qtools.dtypes import Array
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.edit import has_side_effects
from qtools.graph.splice import reader_counts

Known = dict[Tensor, Array]

_MOST_STEPS = 4096
_COUNTING = ("int32", "int64", "bool")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "NOT_EQUAL": np.not_equal,
    "LOGICAL_AND": np.logical_and,
    **dict.fromkeys(("CAST", *RESHAPES), lambda values, *_: values),
    **dict.fromkeys(("PACK", "CONCATENATION"), lambda *parts: np.concatenate([part.ravel() for part in parts])),
}


@dataclass(frozen=True)
class CountedLoop:
    op: Op
    body: Graph
    steps: list[Known]  # for each: the body's integers that do not depend on the data

    @cached_property
    def producers(self) -> dict[Tensor, Op]:
        return self.body.producers()

    def origin(self, tensor: Tensor) -> Tensor:
        """What it is a reshape of."""
        while (op := self.producers.get(tensor)) and op.kind in RESHAPES:
            tensor = op.input(0)
        return tensor

    def unchanged(self, tensor: Tensor) -> Tensor | None:
        """The operand that this input of the body holds at every step."""
        pairs = zip(self.body.inputs, self.body.outputs, self.op.operands, strict=True)
        return next((operand for before, after, operand in pairs if tensor is before is after), None)

    def rows_read(self, op: Op | None) -> tuple[Tensor, list[int]] | None:
        """If the operator takes one row of an unchanging operand: that operand, and the row at each step."""
        if not op or op.kind != "GATHER" or op.options.get("axis") or op.input(1).size != 1:
            return None
        sequence, rows = self.unchanged(op.input(0)), self._values(op.input(1))
        return (sequence, [int(row.item()) for row in rows]) if sequence and rows else None

    def rows_written(self, position: int) -> tuple[Op, list[int]] | None:
        """If a carried tensor only has one row set at each step: the operator that does so, and those rows."""
        carried, after, readers = self.body.inputs[position], self.body.outputs[position], reader_counts(self.body)
        op = self.producers.get(after)
        if not op or op.kind != "DYNAMIC_UPDATE_SLICE" or op.input(0) is not carried:
            return None
        starts = self._values(op.input(2))
        if readers[carried] + readers[after] > 2 or op.input(1).shape != (1, *carried.shape[1:]) or not starts:
            return None
        return op, [int(np.clip(start[0], 0, carried.shape[0] - 1)) for start in starts]  # as the kernel clips them

    def _values(self, tensor: Tensor) -> list[Array]:
        if tensor.is_constant:
            return [tensor.values] * len(self.steps)
        return [step[tensor] for step in self.steps] if all(tensor in step for step in self.steps) else []


def count_steps(model: Model, op: Op) -> CountedLoop | None:
    condition, body = (model.graphs[op.options[f"{part}_subgraph_index"]] for part in ("cond", "body"))
    if any(t.is_dynamic or t.is_variable for t in [*op.operands, *body.tensors()]):
        return None
    if any(map(has_side_effects, [*condition.ops, *body.ops])):
        return None
    carried = [t.values if t.is_constant and t.dtype in _COUNTING else None for t in op.operands]
    steps: list[Known] = []
    while len(steps) <= _MOST_STEPS:
        goes_on = _evaluate(condition, carried).get(condition.outputs[0])
        if goes_on is None or not goes_on.all():
            return CountedLoop(op, body, steps) if goes_on is not None and steps else None
        steps.append(_evaluate(body, carried))
        carried = [steps[-1].get(tensor) for tensor in body.outputs]
    return None


def _evaluate(graph: Graph, inputs: list[Array | None]) -> Known:
    known = {tensor: values for tensor, values in zip(graph.inputs, inputs, strict=True) if values is not None}
    for op in graph.ops:
        result = op.outputs[0]
        if op.kind in _ARITHMETIC and result.dtype in _COUNTING and not op.activation:
            operands = [t.values if t.is_constant else known.get(t) for t in op.operands]
            is_flat = op.kind not in ("PACK", "CONCATENATION") or len(result.shape) == 1
            if is_flat and all(values is not None for values in operands):
                values = np.asarray(_ARITHMETIC[op.kind](*operands), result.dtype)
                if values.size == result.size:
                    known[result] = values.reshape(result.shape)
    return known
