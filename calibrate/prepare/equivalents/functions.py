"""Equivalents of arithmetic, and of functions of one value."""

import math
from collections import Counter

import numpy as np

from calibrate.rules.rule import FLOAT
from qtools.graph import Activation, Graph, Op, Tensor
from qtools.graph.shaping import ShapedOps
from qtools.graph.splice import Ops, bypass, reader_counts, replace_ops

_LONGEST_CUMSUM = 256  # the matrix grows with the square


def remove_trivial(graph: Graph) -> Counter[str]:
    counts: Counter[str] = Counter()
    identities = {}
    for op in graph.ops:
        if op.kind == "POW" and _exponent(op) == 1:
            identities[op] = op.input(0)
            counts["POW by 1 as nothing"] += 1
        elif op.kind == "ZEROS_LIKE" and op.outputs[0].dtype == FLOAT and not op.input(0).is_dynamic:
            identities[op] = Tensor.constant(op.outputs[0].name, np.zeros(op.input(0).shape))
            counts["ZEROS_LIKE as a constant"] += 1
    if identities:
        bypass(graph, identities)
    return counts


def use_reciprocal_roots(graph: Graph) -> Counter[str]:
    producers, readers = graph.producers(), reader_counts(graph)
    replacements: dict[Op, list[Op]] = {}
    for op in graph.ops:
        root = producers.get(op.input(1)) if op.kind == "DIV" and op.outputs[0].dtype == FLOAT else None
        if (
            root
            and readers[op.input(1)] == 1
            and (root.kind == "SQRT" or (root.kind == "POW" and _exponent(root) == 0.5))
        ):
            ops = Ops(op.outputs[0])
            ops.add("MUL", op.input(0), ops.add("RSQRT", root.input(0), like=op.input(1)))
            replacements |= {root: [], op: ops.finish(op.activation)}
    replace_ops(graph, replacements)
    return Counter(["SQRT and DIV as RSQRT and MUL"] * (len(replacements) // 2))


def _exponent(op: Op, index: int = 1) -> float | None:
    """The one value of a constant operand that does not widen the result."""
    constant, other = op.input(index), op.input(1 - index)
    if not (constant.is_constant and constant.size and other.shape == op.outputs[0].shape):
        return None
    first = constant.values.flat[0]
    return float(first) if (constant.values == first).all() and (constant.size == 1 or not other.is_dynamic) else None


def inexactness(op: Op) -> str:
    """For the note on its rewrite."""
    is_exact_gelu = op.kind == "GELU" and not op.options.get("approximate")
    return " (the tanh form, which is within 0.0005 of it)" if is_exact_gelu else ""


def _power(op: Op, ops: ShapedOps) -> Tensor | None:
    x, exponent, base = op.input(0), _exponent(op), _exponent(op, 0)
    if exponent in (0.5, -0.5):
        return ops.add("SQRT" if exponent == 0.5 else "RSQRT", x)
    if exponent == 1.5:
        return ops.add("MUL", x, ops.add("SQRT", x))
    if exponent in (-1, -2, 2, 3, 4):
        power = x if exponent == -1 else ops.add("MUL", x, x)
        if exponent in (3, 4):
            return ops.add("MUL", power, x if exponent == 3 else power)
        return power if exponent == 2 else ops.add("DIV", 1.0, power)
    if base and 0 < base < math.inf:
        return ops.add("EXP", ops.add("MUL", op.input(1), math.log(base)))
    return None


def _power_by_logarithm(op: Op, ops: ShapedOps) -> Tensor | None:
    """With a fraction for an exponent, the base cannot be negative."""
    if not (exponent := _exponent(op)) or not math.isfinite(exponent):
        return None
    x, is_whole = op.input(0), exponent.is_integer()
    size = ops.add(
        "EXP", ops.add("MUL", ops.add("LOG", ops.add("ABS", x) if is_whole else x), exponent - (exponent % 2 == 1))
    )
    return ops.add("MUL", size, x) if exponent % 2 == 1 else size


def _divide(op: Op, ops: ShapedOps) -> Tensor | None:
    divisor = op.input(1)
    if not (divisor.is_constant and (np.abs(divisor.values) > 1e-30).all()):
        return None
    return ops.add("MUL", op.input(0), 1 / divisor.values, fused_activation_function=op.activation)


def _add_all(op: Op, ops: ShapedOps) -> Tensor:
    terms = op.operands
    while len(terms) > 1:  # pairwise, so that each term is rounded the fewest times
        terms = [*terms[2:], ops.add("ADD", *terms[:2])]
    return terms[0]


def _select(op: Op, ops: ShapedOps) -> Tensor:
    condition, rank = op.input(0), len(op.input(1).shape)
    if len(condition.shape) == 1 and rank > 1:  # SELECT matches it with the first axis, SELECT_V2 with the last
        condition = ops.reshape(condition, (-1, *[1] * (rank - 1)))
    return ops.add("SELECT_V2", condition, *op.operands[1:])


def _sign(op: Op, ops: ShapedOps) -> Tensor:
    above, below = (ops.cast(ops.each(kind, op.input(0), 0.0), FLOAT) for kind in ("GREATER", "LESS"))
    return ops.add("SUB", above, below)


def _squared_difference(op: Op, ops: ShapedOps) -> Tensor:
    difference = ops.add("SUB", *op.operands)
    return ops.add("MUL", difference, difference)


def _hard_swish(op: Op, ops: ShapedOps) -> Tensor:
    gate = ops.add("ADD", op.input(0), 3.0, fused_activation_function=Activation.RELU6)
    return ops.add("MUL", op.input(0), ops.add("MUL", gate, 1 / 6))


def _elu(op: Op, ops: ShapedOps) -> Tensor:
    below = ops.add("SUB", ops.add("EXP", ops.add("MINIMUM", op.input(0), 0.0)), 1.0)
    return ops.add("ADD", ops.add("RELU", op.input(0)), below)


def _gelu(op: Op, ops: ShapedOps) -> Tensor:
    """The tanh form: (1 + tanh(u)) / 2 is the logistic function of 2u."""
    x, factor = op.input(0), 2 * math.sqrt(2 / math.pi)
    near = ops.add("MINIMUM", ops.add("MAXIMUM", x, -5.0), 5.0)  # the gate is 0 or 1 beyond; the cube stays small
    slope = ops.add("ADD", ops.add("MUL", ops.add("MUL", near, near), 0.044715 * factor), factor)
    return ops.add("MUL", x, ops.add("LOGISTIC", ops.add("MUL", near, slope)))


def _l2_pool(op: Op, ops: ShapedOps) -> Tensor:
    squares = ops.add("MUL", op.input(0), op.input(0), like=op.input(0))
    mean = ops.add("AVERAGE_POOL_2D", squares)
    ops[-1].options = op.options | {"fused_activation_function": Activation.NONE}
    root = ops.add("SQRT", mean)
    return ops.add("MUL", root, 1.0, fused_activation_function=op.activation) if op.activation else root


def _cumulative_sum(op: Op, ops: ShapedOps) -> Tensor | None:
    x, axis = op.input(0), op.input(1)
    length, rank = (x.shape_signature or x.shape)[-1], len(x.shape)
    if not (axis.is_constant and axis.values.item() % rank == rank - 1 and 0 < length <= _LONGEST_CUMSUM):
        return None
    ones = np.tri(length, k=-int(op.options.get("exclusive", 0)))
    return ops.add("FULLY_CONNECTED", x, ones.T if op.options.get("reverse") else ones, None, keep_num_dims=True)


RECIPES = {
    "ADD_N": _add_all,
    "CUMSUM": _cumulative_sum,
    "DIV": _divide,
    "ELU": _elu,
    "GELU": _gelu,
    "HARD_SWISH": _hard_swish,
    "L2_POOL_2D": _l2_pool,
    "NEG": lambda op, ops: ops.add("MUL", op.input(0), -1.0),
    "POW": _power,
    "RELU_0_TO_1": lambda op, ops: ops.add("MINIMUM", ops.add("RELU", op.input(0)), 1.0),
    "RELU_N1_TO_1": lambda op, ops: ops.add("MINIMUM", ops.add("MAXIMUM", op.input(0), -1.0), 1.0),
    "SELECT": _select,
    "SQUARE": lambda op, ops: ops.add("MUL", op.input(0), op.input(0)),
    "SQUARED_DIFFERENCE": _squared_difference,
    "ZEROS_LIKE": lambda op, ops: ops.add("MUL", op.input(0), 0.0),
}
# These are worse than the operator in float, where there is one.
LAST_RESORTS = {"POW": _power_by_logarithm, "SIGN": _sign}
