"""Mish, softplus and SELU are converted to an EXP whose result 8 bits cannot span. These forms stay bounded."""

from collections import Counter

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.rules.rule import FLOAT, INT8, INT16
from calibrate.rules.tflite import RESHAPES
from qtools.graph import Graph, Model, Op, Tensor
from qtools.graph.edit import drop_dead_ops
from qtools.graph.shaping import ShapedOps
from qtools.graph.splice import replace_ops

# log(1 + exp(-t)) is within 0.0005 of height * logistic(offset - slope * t), for every t >= 0.
_HEIGHT, _SLOPE, _OFFSET = 2.4928, 0.986, -0.955


def bound_exponentials(model: Model, context: Context) -> Remarks:
    precision = INT16 if context.options.activations == INT16 else INT8
    has_logarithm = not context.table.objection(Op("LOG", [Tensor("")], [Tensor("")]), precision)
    counts: Counter[str] = Counter()
    for graph in model.graphs:
        if any(op.kind == "EXP" for op in graph.ops):
            counts += _Patterns(graph, context, has_logarithm).rewrite()
    return [f"Rewrote {count} {what}." for what, count in counts.items()]


class _Patterns:
    def __init__(self, graph: Graph, context: Context, has_logarithm: bool) -> None:
        self.graph, self.context, self.has_logarithm = graph, context, has_logarithm
        self.producers = graph.producers()

    def rewrite(self) -> Counter[str]:
        found: dict[Op, tuple[str, ShapedOps]] = {}
        for op in self.graph.ops:
            if op.kind in ("TANH", "LOG", "SELECT", "SELECT_V2") and op.outputs[0].dtype == FLOAT:
                ops = ShapedOps(op.outputs[0])
                if what := {"TANH": self.mish, "LOG": self.softplus}.get(op.kind, self.exponential_unit)(op, ops):
                    found[op] = what, ops
        replace_ops(self.graph, {op: ops for op, (_, ops) in found.items()})
        drop_dead_ops(self.graph)
        return Counter(what for what, ops in found.values() if ops[-1] in self.graph.ops)

    def maker(self, tensor: Tensor | None, *kinds: str) -> Op | None:
        op = tensor and self.producers.get(tensor)
        return op if op and op.kind in kinds and not op.activation else None

    def exponent(self, logarithm: Op | None, ops: ShapedOps) -> Tensor | None:
        """x, if the operator is log(1 + exp(x)). Converters move reshapes into the middle of that."""
        total = logarithm and self.maker(logarithm.input(0), "ADD")
        if not total:
            return None
        power, one = sorted(total.operands, key=lambda tensor: tensor.is_constant)
        if not (one.is_constant and np.all(one.values == 1) and power.shape == total.outputs[0].shape):
            return None
        reshape = self.maker(power, *RESHAPES)
        if not (exponential := self.maker(reshape.input(0) if reshape else power, "EXP")):
            return None
        x = exponential.input(0)
        return ops.add(reshape.kind, x, *reshape.inputs[1:], like=power, **reshape.options) if reshape else x

    def mish(self, op: Op, ops: ShapedOps) -> str | None:
        """tanh(softplus(x)) = (1 - s^2) / (1 + s^2), where s = logistic(-x)."""
        if not (x := self.exponent(self.maker(op.input(0), "LOG"), ops)):
            return None
        below = ops.add("LOGISTIC", ops.add("MUL", x, -1.0))
        square = ops.add("MUL", below, below)
        if self.context.table.objection(Op("DIV", [x, x], [x]), INT8) or "DIV" in self.context.target.avoids:
            root = ops.add("RSQRT", ops.add("ADD", square, 1.0))
            ops.give(ops.add("MUL", ops.add("MUL", ops.add("SUB", 1.0, square), root), root))
        else:
            ops.give(ops.add("DIV", ops.add("SUB", 1.0, square), ops.add("ADD", square, 1.0)))
        return "Mish with LOGISTIC in place of EXP and LOG"

    def softplus(self, op: Op, ops: ShapedOps) -> str | None:
        """log(1 + exp(x)) = relu(x) + log(1 + exp(-|x|))."""
        if not (x := self.exponent(op, ops)):
            return None
        size = ops.add("ABS", x)
        if self.has_logarithm:
            rest = ops.add("LOG", ops.add("ADD", ops.add("EXP", ops.add("MUL", size, -1.0)), 1.0))
        else:
            rest = ops.add("MUL", ops.add("LOGISTIC", ops.add("ADD", ops.add("MUL", size, -_SLOPE), _OFFSET)), _HEIGHT)
        ops.give(ops.add("ADD", ops.add("RELU", x), rest))
        return "softplus " + ("so that EXP stays below 1" if self.has_logarithm else "with LOGISTIC, to within 0.0005")

    def exponential_unit(self, op: Op, ops: ShapedOps) -> str | None:
        """select(x > 0, a * x, b * (exp(x) - 1)) = a * relu(x) + b * elu(min(x, 0))."""
        test = self.maker(op.input(0), "GREATER", "GREATER_EQUAL")
        (above, slope), (below, depth) = self.scaled(op.input(1)), self.scaled(op.input(2))
        if not test or test.input(0) is not above or _number(test.input(1)) != 0 or above.shape != op.outputs[0].shape:
            return None
        lowered = self.maker(below, "SUB", "ADD")
        if not lowered or _number(lowered.input(1)) != (1 if lowered.kind == "SUB" else -1):
            return None
        if not (exponential := self.maker(lowered.input(0), "EXP")) or exponential.input(0) is not above:
            return None
        negative = ops.add("MUL", ops.add("ELU", ops.add("MINIMUM", above, 0.0)), depth)
        ops.give(ops.add("ADD", ops.add("MUL", ops.add("RELU", above), slope), negative))
        return "SELU with ELU in place of EXP"

    def scaled(self, tensor: Tensor) -> tuple[Tensor, float]:
        product = self.maker(tensor, "MUL")
        factor = product and _number(product.input(1))
        return (product.input(0), factor) if product and factor else (tensor, 1.0)


def _number(tensor: Tensor) -> float | None:
    return float(tensor.values.item()) if tensor.is_constant and tensor.size == 1 else None
