"""Operators that the target lacks, or has no integer kernel for, rewritten as operators that compute the same."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from calibrate.context import Context, Remarks
from calibrate.prepare.equivalents import convolutions, functions, integers, layout
from calibrate.rules.rule import FLOAT, INT8, INT16, Table
from qtools.graph import Model, Op, Tensor
from qtools.graph.shaping import ShapedOps
from qtools.graph.splice import replace_ops

# It appends the equivalent operators and returns their result; None if this very operator has no equivalent.
Recipe = Callable[[Op, ShapedOps], Tensor | None]

_RECIPES: dict[str, Recipe] = functions.RECIPES | layout.RECIPES | convolutions.RECIPES
_ALWAYS = ("DIV",)  # MUL is quicker and more exact even where both have a kernel
_DEEPEST = 6


def lower_operators(model: Model, context: Context) -> Remarks:
    counts: Counter[str] = Counter()
    for graph in model.graphs:
        counts += functions.remove_trivial(graph)
        if not context.table.objection(Op("RSQRT", [Tensor("")], [Tensor("")]), _precision(context)):
            counts += functions.use_reciprocal_roots(graph)
    return _lower(model, context, lambda op: op.kind not in convolutions.RECIPES, counts)


def lower_convolutions(model: Model, context: Context) -> Remarks:
    """Ahead of the others, so that the layers that it makes can take up their biases."""
    return _lower(model, context, lambda op: op.kind in convolutions.RECIPES, Counter())


def _lower(model: Model, context: Context, is_due: Callable[[Op], bool], counts: Counter[str]) -> Remarks:
    lowering = _Lowering(context.table, _precision(context), context.target.avoids)
    for graph in model.graphs:
        replacements = {op: ops for op in graph.ops if is_due(op) and (ops := lowering.replacement(op))}
        for op, ops in replacements.items():
            kinds = " and ".join(dict.fromkeys(new.kind for new in ops))
            counts[f"{op.kind} as {kinds}{functions.inexactness(op)}"] += 1
        replace_ops(graph, replacements)
    return ["Rewrote " + "; ".join(f"{count} {what}" for what, count in counts.items()) + "."] if counts else []


def _precision(context: Context) -> str:
    return INT16 if context.options.activations == INT16 else INT8


@dataclass(frozen=True)
class _Lowering:
    table: Table
    precision: str
    avoided: frozenset[str]

    def replacement(self, op: Op) -> list[Op] | None:
        """One on the NPU is better than one in integers, and that is better than one that merely runs."""
        for suits in (self.is_preferred, self.is_integer, self.runs):
            if suits(op) and op.kind not in _ALWAYS:
                return None
            if ops := self.lowered(op, suits, 0):
                return ops
            if suits(op):
                return None
        return None

    def is_preferred(self, op: Op) -> bool:
        return op.kind not in self.avoided and self.is_integer(op)

    def is_integer(self, op: Op) -> bool:
        is_real = op.kind not in self.table.conversions and _is_real(op)
        return not (self.table.objection(op, self.precision) if is_real else self.table.lacks(op))

    def runs(self, op: Op) -> bool:
        return not self.table.lacks(op) or self.is_integer(op) or (_is_real(op) and not self.table.objection(op, INT8))

    def lowered(self, op: Op, suits: Callable[[Op], bool], depth: int) -> list[Op] | None:
        if len(op.outputs) != 1 or depth > _DEEPEST:
            return None
        recipes: list[Recipe | None] = [_RECIPES.get(op.kind)]
        if self.table.lacks(op):
            recipes.append(functions.LAST_RESORTS.get(op.kind))
        if not _is_real(op) or op.kind == "CAST":
            if not self.table.lacks(op):
                return None
            recipes = [integers.RECIPES.get(op.kind), layout.RECIPES.get(op.kind), integers.in_wider_type]
        for recipe in filter(None, recipes):
            ops = ShapedOps(op.outputs[0])
            if not (result := recipe(op, ops)):
                continue
            ops.give(result)
            parts = [[new] if suits(new) else self.lowered(new, suits, depth + 1) for new in ops]
            if None not in parts:
                return [new for part in parts for new in part or []]
        return None


def _is_real(op: Op) -> bool:
    return any(tensor.dtype == FLOAT for tensor in [*op.operands, *op.outputs])
