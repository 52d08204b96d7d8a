"""Which operators may be raised, what that costs, and how their neighbours follow."""

from collections.abc import Iterable

from calibrate.candidate import Candidate
from calibrate.plan.cost import op_cost, plan_cost
from calibrate.plan.records import Override, Plan, op_name
from calibrate.rules.rule import DYNAMIC, FLOAT, INT8, INT16, Scales
from calibrate.targets.costs import measures
from qtools.graph import Op, Tensor

Assignment = dict[Op, str]  # the raised operators, each with its new precision

WEIGHTS_ONLY = "int8 weights alone"
_ORDER = (INT8, DYNAMIC, INT16, WEIGHTS_ONLY, FLOAT)  # by accuracy
_width = _ORDER.index


class Assignments:
    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.table, self.target = candidate, candidate.context.table, candidate.context.target
        self.base = {op: _level_of(candidate.plan, op) for op in candidate.plan.precision}
        graphs = candidate.model.graphs
        self.producers = {t: op for graph in graphs for t, op in graph.producers().items()}
        self.readers = {t: ops for graph in graphs for t, ops in graph.consumers().items()}
        self.outputs = {t for graph in graphs for t in graph.outputs}
        self.free = [op for op in self.base if self._is_free(op)]
        self.followers = {op for op in self.free if self._only_moves(op)}
        self.levels = tuple(level for level in _ladder(candidate) if self.everything(level)) or _ladder(candidate)
        self.work = {op: measures(op, self.table)[1] for op in self.base}
        self.total_time = plan_cost(candidate.plan, self.target) + 1
        self.total_work = sum(self.work.values()) + 1
        self.total_bytes = sum(t.size for t in candidate.model.tensors() if t.is_constant) + 1

    def candidates(self, level: str) -> list[Op]:
        """The operators that are worth measuring, in order of execution."""
        return [op for op in self.everything(level) if op not in self.followers]

    def everything(self, level: str) -> Assignment:
        return {op: level for op in self.free if self._can_promote(op, level)}

    def build(self, assignment: Assignment) -> Candidate:
        return self.candidate.with_overrides(
            {op_name(op): self.override(level, "trial") for op, level in assignment.items()}
        )

    def override(self, level: str, reason: str) -> Override:
        if level not in (DYNAMIC, WEIGHTS_ONLY):
            return Override.to(level, reason)
        changes: dict[str, object] = {"activations": DYNAMIC if level == DYNAMIC else FLOAT}
        options = self.candidate.context.options
        return Override(
            changes | ({"weights": INT8, "block": 0} if options.weights != INT8 and not options.max_size else {}),
            reason,
        )

    def below(self, level: str) -> Assignment:
        """Everything at the level before."""
        position = self.levels.index(level)
        return self.everything(self.levels[position - 1]) if position else {}

    def cost(self, op: Op, level: str) -> float:
        """The time that it adds on the target, with its conversions, and the growth of the file: each as a share."""
        constants = sum(t.size for t in op.operands if t.is_constant and t.dtype == FLOAT)
        growth = 3 * constants if level == FLOAT else 0 if self.table.layer(op) else constants
        before, after = (
            op_cost(op, FLOAT if own == WEIGHTS_ONLY else own, self.target) for own in (self.base[op], level)
        )
        conversions = self.target.costs.of_conversion(self._elements(op), INT8, INT16 if level == INT16 else FLOAT)
        return (max(after - before, 0) + conversions) / self.total_time + growth / self.total_bytes

    def total_cost(self, candidate: Candidate) -> float:
        return plan_cost(candidate.plan, self.target) / self.total_time + len(candidate.content) / self.total_bytes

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
        level = max((own for own in (INT8, *self.levels) if _width(own) <= width), key=_width)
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
        return not is_table and not (
            override and (override.by_recipe or (override.is_binding and "activations" in override.changes))
        )

    def _can_promote(self, op: Op, level: str) -> bool:
        return _width(level) > _width(self.base[op]) and (level != INT16 or not self.table.objection(op, level))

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


def _ladder(candidate: Candidate) -> tuple[str, ...]:
    """The levels to raise operators to. A CPU has slow int16 kernels, and a microcontroller nothing but them."""
    context, scheme = candidate.context, candidate.scheme
    floats = () if context.options.strict or context.options.max_size else (FLOAT,)
    has_dynamic = context.format != "circle" and any(rule.dynamic for rule in context.table.rules.values())
    if context.target.is_micro or context.options.strict or scheme.io != FLOAT or not has_dynamic:
        return (INT16, *floats)
    return (DYNAMIC, WEIGHTS_ONLY, *floats)


def _level_of(plan: Plan, op: Op) -> str:
    if op in plan.stored and plan.stored[op].dtype in ("int4", "int2"):
        return INT8  # the lowest
    return WEIGHTS_ONLY if op in plan.stored and plan.precision[op] == FLOAT else plan.precision[op]


def _activations(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t.dtype == FLOAT and not t.is_constant and not t.is_variable]
