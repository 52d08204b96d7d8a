"""Which operators may be raised, what that costs, and how their neighbours follow."""

from collections.abc import Iterable

from calibrate.candidate import Candidate
from calibrate.plan.records import Override, op_name
from calibrate.rules.rule import FLOAT, INT8, INT16, Scales
from qtools.graph import Op, Tensor

Assignment = dict[Op, str]  # the raised operators, each with its new precision

_ORDER = (INT8, INT16, FLOAT)
_width = _ORDER.index
_OVERHEAD = 0.25  # of an average operator's cost: what raising even the smallest one costs


class Assignments:
    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.table, self.base = candidate, candidate.context.table, candidate.plan.precision
        graphs = candidate.model.graphs
        self.producers = {t: op for graph in graphs for t, op in graph.producers().items()}
        self.readers = {t: ops for graph in graphs for t, ops in graph.consumers().items()}
        self.outputs = {t for graph in graphs for t in graph.outputs}
        self.levels = (INT16,) if candidate.context.options.strict else (INT16, FLOAT)
        self.free = [op for op in self.base if self._is_free(op)]
        self.followers = {op for op in self.free if self._only_moves(op)}
        self.work = {op: self._work(op) for op in self.base}
        self.total_work = sum(self.work.values()) + 1
        self.total_bytes = sum(t.size for t in candidate.model.tensors() if t.is_constant) + 1

    def candidates(self, level: str) -> list[Op]:
        """The operators that are worth measuring, in order of execution."""
        return [op for op in self.everything(level) if op not in self.followers]

    def everything(self, level: str) -> Assignment:
        return {op: level for op in self.free if self._can_promote(op, level)}

    def build(self, assignment: Assignment) -> Candidate:
        return self.candidate.with_overrides({op_name(op): Override.to(assignment[op], "trial") for op in assignment})

    def cost(self, op: Op, level: str) -> float:
        """Its share of the model's arithmetic, plus the growth of the file as a share of the int8 file."""
        constants = sum(t.size for t in op.operands if t.is_constant and t.dtype == FLOAT)
        growth = 3 * constants if level == FLOAT else 0 if self.table.layer(op) else constants
        return (
            _width(level) * (self.work[op] / self.total_work + _OVERHEAD / len(self.base)) + growth / self.total_bytes
        )

    def total_cost(self, assignment: Assignment) -> float:
        return sum(self.cost(op, level) for op, level in assignment.items())

    def settle(self, chosen: Assignment) -> Assignment:
        """Without pointless conversions: small operators between raised ones rise too, and idle ones drop back."""
        assignment = {op: level for op, level in chosen.items() if op not in self.followers}
        for op in self.free:
            if op not in self.followers and self.work[op] <= self._elements(op) and not self.table.layer(op):
                self._promote(
                    assignment, op, min([*self._before(op, assignment), *self._after(op, assignment)], default=0)
                )
        for op in [op for op, level in assignment.items() if level == INT16 and not self._gains_alone(op)]:
            if not any([*self._before(op, assignment), *self._after(op, assignment)]):
                del assignment[op]
        for op in self.followers:
            self._promote(
                assignment,
                op,
                min(max(self._before(op, assignment), default=0), max(self._after(op, assignment), default=0)),
            )
        return {op: assignment[op] for op in self.free if op in assignment}

    def _promote(self, assignment: Assignment, op: Op, width: int) -> None:
        level = _ORDER[min(width, _width(self.levels[-1]))]
        if _width(level) > _width(assignment.get(op, INT8)) and self._can_promote(op, level):
            assignment[op] = level

    def _before(self, op: Op, assignment: Assignment) -> list[int]:
        """The width in which each input is made, looking through operators that only move values."""
        widths = []
        for tensor in _activations(op.operands):
            while (source := self.producers.get(tensor)) in self.followers:
                tensor = _activations(source.operands)[0]
            widths.append(self._width_of(source, assignment))
        return widths

    def _after(self, op: Op, assignment: Assignment) -> list[int]:
        widths, tensors = [], _activations(op.outputs)
        for tensor in tensors:  # grows through operators that only move values
            widths += [self._width_of(None, assignment)] * (tensor in self.outputs)
            for reader in self.readers[tensor]:
                if reader in self.followers:
                    tensors += _activations(reader.outputs)
                else:
                    widths.append(self._width_of(reader, assignment))
        return widths

    def _width_of(self, op: Op | None, assignment: Assignment) -> int:
        """None stands for the model's inputs and outputs."""
        level = self.candidate.scheme.io if op is None else assignment.get(op, self.base.get(op, FLOAT))
        return _width(level) if level in _ORDER else 0

    def _is_free(self, op: Op) -> bool:
        rule = self.table.get(op)
        if not rule or self.base[op] == FLOAT or rule.scales is Scales.IGNORED:
            return False
        is_table = rule.looks_up and not _activations(op.operands)
        override = self.candidate.scheme.overrides.get(op_name(op))
        return not is_table and not (override and (override.by_recipe or override.is_binding))

    def _can_promote(self, op: Op, level: str) -> bool:
        return _width(level) > _width(self.base[op]) and (level == FLOAT or not self.table.objection(op, level))

    def _only_moves(self, op: Op) -> bool:
        rule = self.table.rules[op.kind]
        return rule.scales is Scales.SELECTED and len(rule.data_inputs(op)) == len(_activations(op.operands)) == 1

    def _gains_alone(self, op: Op) -> bool:
        """Whether int16 helps it even between int8 neighbours."""
        rule = self.table.rules[op.kind]
        has_constants = any(op.input(index).is_constant for index in rule.data_inputs(op))
        narrow_weights = bool(rule.layer) and self.candidate.scheme.config(op).weights != INT8
        return bool(rule.fixed) or rule.scales is not Scales.FREE or has_constants or narrow_weights

    def _elements(self, op: Op) -> int:
        return sum(t.size for t in _activations([*op.operands, *op.outputs]))

    def _work(self, op: Op) -> int:
        """Multiply-accumulates or, for other operators, values touched."""
        rule = self.table.get(op)
        if rule and rule.layer and self.base[op] != FLOAT:
            layer = rule.layer(op)
            weights = op.input(layer.weights)
            return op.outputs[0].size * weights.size // max(weights.shape[layer.out_axis], 1)
        if rule and rule.recurrent:
            steps = op.input(0).size // max(op.input(0).shape[-1], 1)
            return steps * sum(t.size for t in op.operands if t.is_constant)
        if op.kind in ("BATCH_MATMUL", "MatMul") and len(shape := op.input(0).shape) > 1:
            return op.outputs[0].size * shape[-2 if op.options.get("adj_x") else -1]
        return self._elements(op)


def _activations(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t.dtype == FLOAT and not t.is_constant and not t.is_variable]
