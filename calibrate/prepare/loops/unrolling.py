"""Write out each step of a loop. The steps share their weights."""

from dataclasses import replace

from calibrate.prepare.loops.counting import CountedLoop
from qtools.graph import Op, Tensor
from qtools.graph.shaping import ShapedOps, template


def unrolled(loop: CountedLoop, wanted: list[int]) -> tuple[list[Op], dict[int, Tensor]]:
    """The operators, and what stands for each wanted result of the loop."""
    body, ops = loop.body, ShapedOps(loop.op.outputs[wanted[0] if wanted else 0])
    read = {op: found for op in body.ops if (found := loop.rows_read(op))}
    read |= _layers_on_whole_sequences(loop, ops)
    written = {position: how for position in range(len(body.inputs)) if (how := loop.rows_written(position))}
    setters = {op: (position, rows) for position, (op, rows) in written.items()}
    stored: dict[int, dict[int, Tensor]] = {position: {} for position in written}
    carried = loop.op.operands
    for step, known in enumerate(loop.steps):
        now = dict(zip(body.inputs, carried, strict=True))
        for op in body.ops:
            result = op.outputs[0]
            if result in known:
                now[result] = Tensor.constant(result.name, known[result], result.dtype)
            elif op in read:
                sequence, row = read[op][0], read[op][1][step]
                now[result] = ops.reshape(_row(ops, sequence, row), result.shape)
            elif op in setters:
                position, rows = setters[op]
                stored[position][rows[step]], now[result] = now.get(op.input(1), op.input(1)), now[op.input(0)]
            else:
                inputs = [tensor and now.get(tensor, tensor) for tensor in op.inputs]
                now |= {tensor: tensor.like(f"{_short(tensor.name)}/{step}") for tensor in op.outputs}
                ops.append(replace(op, inputs=inputs, outputs=[now[t] for t in op.outputs], options=dict(op.options)))
        carried = [now.get(tensor, tensor) for tensor in body.outputs]
    results = {position: carried[position] for position in wanted}
    for position in stored.keys() & results.keys():
        first = carried[position]
        results[position] = ops.join([stored[position].get(n) or _row(ops, first, n) for n in range(first.shape[0])], 0)
    return ops, results


def _layers_on_whole_sequences(loop: CountedLoop, ops: ShapedOps) -> dict[Op, tuple[Tensor, list[int]]]:
    """A dense layer on each row of a sequence runs once, before the steps, which then read rows of its result."""
    found = {}
    for op in loop.body.ops:
        is_dense = op.kind == "FULLY_CONNECTED" and all(tensor.is_constant for tensor in op.operands[1:])
        if is_dense and (read := loop.rows_read(loop.producers.get(loop.origin(op.input(0))))):
            (sequence, rows), (units, width) = read, op.input(1).shape
            like, options = template((sequence.size // width, units)), op.options | {"keep_num_dims": False}
            whole = ops.add(op.kind, ops.reshape(sequence, (-1, width)), *op.inputs[1:], like=like, **options)
            found[op] = (ops.reshape(whole, (sequence.shape[0], -1)), rows)
    return found


def _row(ops: ShapedOps, sequence: Tensor, row: int) -> Tensor:
    if sequence.is_constant:
        return ops.constant(sequence.values[row : row + 1], sequence.dtype)
    return ops.take(sequence, 0, slice(row, row + 1))


def _short(name: str) -> str:
    """Converters join the names of all that they fused, and each step would store that again."""
    return name.partition(";")[0].rpartition("/")[2]
