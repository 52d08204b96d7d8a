"""Operators with no integer kernel on the target, rewritten as operators that have one and compute the same."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from calibrate.context import Context, Remarks
from calibrate.rules.rule import FLOAT, INT8, INT16
from qtools.graph import Activation, Graph, Model, Op, Tensor
from qtools.graph.splice import Ops, bypass, reader_counts, replace_ops

_LONGEST_CUMSUM = 256  # the matrix grows with the square
_MOST_TILES = 16


def lower_operators(model: Model, context: Context) -> Remarks:
    precision = INT16 if context.options.activations == INT16 else INT8

    def lower(op: Op, needed: bool = True) -> list[Op] | None:
        """Operators that all have a kernel, or None."""
        if needed and not context.table.objection(op, precision):
            return [op]
        ops = Ops(op.outputs[0])
        _RECIPES.get(op.kind, lambda op, ops: None)(op, ops)
        parts = [lower(new) for new in ops.finish(op.activation)] if ops else [None]
        return None if None in parts else [new for part in parts for new in part or []]

    counts: Counter[str] = Counter()
    for graph in model.graphs:
        counts += _remove_trivial(graph)
        if not context.table.objection(Op("RSQRT", [Tensor("")], [Tensor("")]), precision):
            counts += _use_reciprocal_roots(graph)
        replacements = {}
        for op in graph.ops:
            if op.kind in _RECIPES and op.outputs[0].dtype == FLOAT:
                # MUL is quicker and more exact than DIV even where both have a kernel.
                ops = lower(op, needed=op.kind != "DIV")
                if ops and ops != [op]:
                    replacements[op] = ops
                    counts[f"{op.kind} as {' and '.join(dict.fromkeys(new.kind for new in ops))}"] += 1
        replace_ops(graph, replacements)
    return ["Rewrote " + "; ".join(f"{count} {what}" for what, count in counts.items()) + "."] if counts else []


def _remove_trivial(graph: Graph) -> Counter[str]:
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


def _use_reciprocal_roots(graph: Graph) -> Counter[str]:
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


def _power(op: Op, ops: Ops) -> None:
    x, exponent, base = op.input(0), _exponent(op), _exponent(op, 0)
    if exponent in (0.5, -0.5):
        ops.add("SQRT" if exponent == 0.5 else "RSQRT", x)
    elif exponent == 1.5:
        ops.add("MUL", x, ops.add("SQRT", x))
    elif exponent in (-1, -2, 2, 3, 4):
        power = x if exponent == -1 else ops.add("MUL", x, x)
        if exponent in (3, 4):
            ops.add("MUL", power, x if exponent == 3 else power)
        elif exponent in (-1, -2):
            ops.add("DIV", 1.0, power)
    elif base and 0 < base < math.inf:
        ops.add("EXP", ops.add("MUL", op.input(1), math.log(base)))


def _divide(op: Op, ops: Ops) -> None:
    divisor = op.input(1)
    if divisor.is_constant and (np.abs(divisor.values) > 1e-30).all():
        ops.add("MUL", op.input(0), 1 / divisor.values)


def _add_all(op: Op, ops: Ops) -> None:
    terms = op.operands
    while len(terms) > 1:  # pairwise, so that each term is rounded the fewest times
        terms = [*terms[2:], ops.add("ADD", *terms[:2])]


def _select(op: Op, ops: Ops) -> None:
    condition, rank = op.input(0), len(op.input(1).shape)
    if len(condition.shape) == 1 and rank > 1:  # SELECT matches it with the first axis, SELECT_V2 with the last
        ones = (1,) * (rank - 1)
        signature = condition.shape_signature and (*condition.shape_signature, *ones)
        column = condition.like("", shape=(*condition.shape, *ones), shape_signature=signature)
        condition = ops.add("RESHAPE", condition, ops.constant([-1, *ones], "int32"), like=column)
    ops.add("SELECT_V2", condition, *op.operands[1:])


def _squared_difference(op: Op, ops: Ops) -> None:
    difference = ops.add("SUB", *op.operands)
    ops.add("MUL", difference, difference)


def _hard_swish(op: Op, ops: Ops) -> None:
    gate = ops.add("ADD", op.input(0), 3.0, fused_activation_function=Activation.RELU6)
    ops.add("MUL", op.input(0), ops.add("MUL", gate, 1 / 6))


def _elu(op: Op, ops: Ops) -> None:
    below = ops.add("SUB", ops.add("EXP", ops.add("MINIMUM", op.input(0), 0.0)), 1.0)
    ops.add("ADD", ops.add("RELU", op.input(0)), below)


def _gelu(op: Op, ops: Ops) -> None:
    """Only the tanh form has an equivalent: (1 + tanh(u)) / 2 is the logistic function of 2u."""
    if op.options.get("approximate"):
        x, factor = op.input(0), 2 * math.sqrt(2 / math.pi)
        near = ops.add("MINIMUM", ops.add("MAXIMUM", x, -5.0), 5.0)  # the gate is 0 or 1 beyond; the cube stays small
        slope = ops.add("ADD", ops.add("MUL", ops.add("MUL", near, near), 0.044715 * factor), factor)
        ops.add("MUL", x, ops.add("LOGISTIC", ops.add("MUL", near, slope)))


def _l2_pool(op: Op, ops: Ops) -> None:
    squares = ops.add("MUL", op.input(0), op.input(0), like=op.input(0))
    mean = ops.add("AVERAGE_POOL_2D", squares)
    ops[-1].options = op.options | {"fused_activation_function": Activation.NONE}
    root = ops.add("SQRT", mean)
    if op.activation:
        ops.add("MUL", root, 1.0)


def _cumulative_sum(op: Op, ops: Ops) -> None:
    x, axis = op.input(0), op.input(1)
    length, rank = (x.shape_signature or x.shape)[-1], len(x.shape)
    if axis.is_constant and axis.values.item() % rank == rank - 1 and 0 < length <= _LONGEST_CUMSUM:
        ones = np.tri(length, k=-int(op.options.get("exclusive", 0)))
        ops.add("FULLY_CONNECTED", x, ones.T if op.options.get("reverse") else ones, None, keep_num_dims=True)


def _tile(op: Op, ops: Ops) -> None:
    x, repeats = op.input(0), op.input(1)
    if repeats.is_constant and not x.is_dynamic and all(0 < count <= _MOST_TILES for count in repeats.values):
        for axis, count in enumerate(repeats.values.tolist()):
            if count > 1:
                shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
                x = ops.add("CONCATENATION", *[x] * count, like=Tensor("", shape=shape), axis=axis)


def _move_blocks(op: Op, ops: Ops) -> None:
    x, result, block = op.input(0), op.outputs[0], op.options.get("block_size", 1)
    if not x.is_dynamic:
        batch, height, width, depth = (x if op.kind == "DEPTH_TO_SPACE" else result).shape
        shapes = [(batch * height, width, block, depth // block), (batch * height, block, width, depth // block)]
        before, after = shapes if op.kind == "DEPTH_TO_SPACE" else shapes[::-1]
        x = ops.add("RESHAPE", x, ops.constant(before, "int32"), like=Tensor("", shape=before))
        x = ops.add("TRANSPOSE", x, ops.constant([0, 2, 1, 3], "int32"), like=Tensor("", shape=after))
        ops.add("RESHAPE", x, ops.constant(result.shape, "int32"))


# Each appends the equivalent operators, or none if this very operator has no equivalent.
_RECIPES: dict[str, Callable[[Op, Ops], object]] = {
    "ADD_N": _add_all,
    "CUMSUM": _cumulative_sum,
    "DEPTH_TO_SPACE": _move_blocks,
    "DIV": _divide,
    "ELU": _elu,
    "EMBEDDING_LOOKUP": lambda op, ops: ops.add("GATHER", op.input(1), op.input(0), axis=0),
    "GELU": _gelu,
    "HARD_SWISH": _hard_swish,
    "L2_POOL_2D": _l2_pool,
    "NEG": lambda op, ops: ops.add("MUL", op.input(0), -1.0),
    "POW": _power,
    "RELU_0_TO_1": lambda op, ops: ops.add("MINIMUM", ops.add("RELU", op.input(0)), 1.0),
    "RELU_N1_TO_1": lambda op, ops: ops.add("MINIMUM", ops.add("MAXIMUM", op.input(0), -1.0), 1.0),
    "SELECT": _select,
    "SPACE_TO_DEPTH": _move_blocks,
    "SQUARE": lambda op, ops: ops.add("MUL", op.input(0), op.input(0)),
    "SQUARED_DIFFERENCE": _squared_difference,
    "TILE": _tile,
    "ZEROS_LIKE": lambda op, ops: ops.add("MUL", op.input(0), 0.0),
}
