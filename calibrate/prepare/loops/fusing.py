"""A loop whose body is an LSTM cell, as the fused operator."""

from calibrate.prepare.loops.cells import find_cell
from calibrate.prepare.loops.counting import CountedLoop
from qtools.graph import Op, Tensor
from qtools.graph.shaping import ShapedOps, template


def fused_lstm(loop: CountedLoop, wanted: list[int]) -> tuple[list[Op], dict[int, Tensor]] | None:
    """The operators, and what stands for each wanted result of the loop."""
    body, carried = loop.body, zip(loop.op.operands, loop.body.inputs, loop.body.outputs, strict=True)
    from_zero = {after: before for first, before, after in carried if first.is_constant and not first.values.any()}
    cells = (find_cell(loop.producers, hidden) for hidden in from_zero)
    if not wanted or not (
        cell := next((c for c in cells if c and c.before and c.before is from_zero.get(c.cell)), None)
    ):
        return None
    x = cell.source(from_zero[cell.hidden])
    if not x or not (read := loop.rows_read(loop.producers.get(loop.origin(x)))):
        return None
    (sequence, rows), ops = read, ShapedOps(loop.op.outputs[wanted[0]])
    if rows not in (forward := list(range(sequence.shape[0])), forward[::-1]) or x.shape[0] != cell.hidden.shape[0]:
        return None
    sequence = ops.reshape(sequence, (len(rows), *x.shape))
    if rows != forward:
        sequence = ops.add("REVERSE_V2", sequence, ops.integers([0]), like=template(sequence.shape))
    outputs, results = cell.fused(ops, sequence, x, from_zero[cell.hidden]), {}
    for position in wanted:
        after, written = body.outputs[position], loop.rows_written(position)
        if (
            written
            and loop.origin(written[0].input(1)) is cell.hidden
            and written[1] == list(range(after.shape[0])) == forward
        ):
            results[position] = ops.reshape(outputs, after.shape)
        elif loop.origin(written[0].input(1) if written and after.shape[0] == 1 else after) is cell.hidden:
            results[position] = ops.reshape(ops.take(outputs, 0, slice(-1, None)), after.shape)
        else:
            return None
    return ops, results
