"""Recognize a loop's body as an LSTM cell, and write the loop as the fused operator, whose cell state has 16 bits."""

from itertools import permutations

import numpy as np

from calibrate.prepare.loops.counting import CountedLoop
from calibrate.prepare.loops.state import fresh_state
from qtools.dtypes import Array
from qtools.graph import Activation, Op, Tensor
from qtools.graph.shaping import ShapedOps, slices_of, template

# A linear function of tensors [batch, n]: a matrix [out, n] for each, and under None the bias as [out, 1].
Linear = dict[Tensor | None, Array]

_GATES = ("input", "forget", "cell", "output")


def fused_lstm(loop: CountedLoop, wanted: list[int]) -> tuple[list[Op], dict[int, Tensor]] | None:
    """The operators, and what stands for each wanted result of the loop."""
    body, count = loop.body, len(loop.steps)
    carried = zip(loop.op.operands, body.inputs, body.outputs, strict=True)
    states = [
        (before, after)
        for first, before, after in carried
        if first.is_constant and len(first.shape) == 2 and not first.values.any()
    ]
    for (hidden_before, hidden), (cell_before, cell) in permutations(states, 2):
        gates = _gates(loop, hidden, cell, cell_before)
        sources = {tensor for gate in gates for tensor in gate if tensor and tensor is not hidden_before}
        if len(sources) == 1 and (read := loop.rows_read(loop.producers.get(loop.origin(x := sources.pop())))):
            break
    else:
        return None
    (sequence, rows), (batch, cells) = read, hidden.shape
    if rows not in (forward := list(range(sequence.shape[0])), forward[::-1]) or x.shape[0] != batch:
        return None
    ops = ShapedOps(loop.op.outputs[wanted[0] if wanted else 0])
    sequence = ops.reshape(sequence, (count, *x.shape))
    sequence = (
        sequence
        if rows == forward
        else ops.add("REVERSE_V2", sequence, ops.integers([0]), like=template(sequence.shape))
    )

    def constants(source: Tensor | None, name: str) -> list[Tensor]:
        shape = (cells, source.shape[1]) if source else (cells,)
        return [
            Tensor.constant(f"{hidden.name}/{label}_gate/{name}", gate.get(source, np.zeros(shape)).reshape(shape))
            for label, gate in zip(_GATES, gates, strict=True)
        ]

    weights = [*constants(x, "weights"), *constants(hidden_before, "recurrent_weights")]
    operands = [
        sequence,
        *weights,
        *[None] * 3,
        *constants(None, "bias"),
        None,
        None,
        fresh_state(hidden),
        fresh_state(cell),
    ]
    options = {"fused_activation_function": Activation.TANH, "time_major": True}
    outputs = ops.add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, *[None] * 4, like=template((count, batch, cells)), **options
    )
    results = {}
    for position in wanted:
        after, written = body.outputs[position], loop.rows_written(position)
        if written and loop.origin(written[0].input(1)) is hidden and written[1] == list(range(after.shape[0])):
            results[position] = ops.reshape(outputs, after.shape)
        elif loop.origin(written[0].input(1) if written and after.shape[0] == 1 else after) is hidden:
            results[position] = ops.reshape(ops.take(outputs, 0, slice(-1, None)), after.shape)
        else:
            return None
    return ops, results


def _gates(loop: CountedLoop, hidden: Tensor, cell: Tensor, cell_before: Tensor) -> list[Linear]:
    """Empty unless cell = s(forget) * cell_before + s(input) * tanh(cell gate) and hidden = s(output) * tanh(cell)."""

    def operands(tensor: Tensor, kind: str) -> list[Tensor]:
        op = loop.producers.get(tensor)
        is_plain = op and op.kind == kind and not op.activation and all(t.shape == hidden.shape for t in op.operands)
        return op.operands if op and is_plain else []

    def gated(tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        pairs = permutations(operands(tensor, "MUL"))
        return [(operands(pair[0], "LOGISTIC")[0], pair[1]) for pair in pairs if pair and operands(pair[0], "LOGISTIC")]

    output = [gate for gate, value in gated(hidden) if operands(value, "TANH") == [cell]]
    terms = [pair for term in operands(cell, "ADD") for pair in gated(term)]
    forget = [gate for gate, value in terms if value is cell_before]
    new = [(gate, *operands(value, "TANH")) for gate, value in terms if operands(value, "TANH")]
    return (
        [_linear(loop, gate) for gate in (new[0][0], forget[0], new[0][1], output[0])]
        if output and forget and new
        else []
    )


def _linear(loop: CountedLoop, tensor: Tensor) -> Linear:
    """As far back as it is linear."""
    op, width = loop.producers.get(tensor), (tensor.shape or (1,))[-1]
    itself: Linear = {tensor: np.eye(width, dtype=np.float32)}
    if not op or op.activation or len(tensor.shape) != 2:
        return itself
    if op.kind == "ADD":
        terms: list[Linear] = []
        for term in op.operands:
            if term.is_constant and term.size == (term.shape or (1,))[-1]:
                terms.append({None: np.broadcast_to(term.values.reshape(-1, 1), (width, 1))})
            else:
                terms.append(_linear(loop, term) if term.shape == tensor.shape else {})
        return _sum(*terms) if all(terms) else itself
    source = op.input(op.kind == "SPLIT")
    if len(source.shape) != 2 or source.shape[0] != tensor.shape[0]:
        return itself
    if op.kind == "FULLY_CONNECTED" and all(t.is_constant for t in op.operands[1:]):
        product = {key: op.input(1).values @ matrix for key, matrix in _linear(loop, source).items()}
        return _sum(product, {None: bias.values.reshape(-1, 1)} if (bias := op.optional_input(2)) else {})
    columns: slice | int | None = None
    if op.kind in ("SPLIT", "SPLIT_V") and len(op.outputs) > 1:
        start = sum(part.shape[1] for part in op.outputs[: op.outputs.index(tensor)])
        columns = slice(start, start + width) if width < source.shape[1] else None
    elif op.kind in ("SLICE", "STRIDED_SLICE") and (index := slices_of(op)) and isinstance(rows := index[0], slice):
        columns = index[1] if rows.step in (None, 1) else None
    return (
        {key: matrix[columns] for key, matrix in _linear(loop, source).items()}
        if isinstance(columns, slice)
        else itself
    )


def _sum(first: Linear, second: Linear) -> Linear:
    return first | second | {key: first[key] + second[key] for key in first.keys() & second.keys()}
